/** A replay's temporary files, which can be gigabytes. */

import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import * as path from "node:path";

import { log } from "./messages";

const PREFIX = "saferepr-";

export function newFolder(): Promise<string> {
  return mkdtemp(path.join(tmpdir(), PREFIX));
}

/** The debuggee names some of them, so nothing with another name is ever removed. */
export function remove(temporary: string): void {
  if (!path.basename(temporary).startsWith(PREFIX)) return;
  rm(temporary, { recursive: true, force: true, maxRetries: 3 }).catch((error: unknown) =>
    log("a temporary file was left", error),
  );
}
