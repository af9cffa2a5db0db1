/** A replay's temporary files, which can be gigabytes. */

import { mkdtempSync, rmSync } from "node:fs";
import { rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import * as path from "node:path";

import { log } from "./messages";

const PREFIX = "saferepr-";
const WHOLLY = { recursive: true, force: true, maxRetries: 3 };

const held = new Set<string>();

export function newFolder(): string {
  const folder = mkdtempSync(path.join(tmpdir(), PREFIX));
  takeOver(folder);
  return folder;
}

/** The debuggee names some of the files, so nothing with another name is ever removed. */
export function takeOver(temporary: string): void {
  if (path.basename(temporary).startsWith(PREFIX)) held.add(temporary);
}

export function remove(temporary: string): void {
  if (!held.has(temporary)) return;
  rm(temporary, WHOLLY).then(
    () => held.delete(temporary),
    (error: unknown) => log("a temporary file was left", error),
  );
}

/** For a window that is closed or reloaded, whose sessions never get to tell of their end. */
export function removeAll(): void {
  for (const temporary of held) rmSync(temporary, WHOLLY);
}
