/** Replays a fault file in a debug session of its own. */

import { mkdirSync, rmSync } from "node:fs";
import { readFile } from "node:fs/promises";
import * as path from "node:path";
import * as vscode from "vscode";

import type { Result } from "./answers";
import { Debuggee } from "./debuggee";
import type { Configuration } from "./environment";
import { explained } from "./messages";
import { newFolder, remove, takeOver } from "./temporary";
import { type Waiting, withProgress } from "./waiting";
import { lastLineOf, missingResult } from "./wording";

interface Replay {
  file: string;
  program: string;
  python?: string;
  isTemporary?: boolean;
  like?: Configuration;
}

// VS Code expands ${...} anywhere in a configuration, even in a file's name, and that can run
// commands. So the real keys travel under this one, encoded, until expansion is over.
const SEALED = "safereprReplay";
const RESULT = "result.json";

/** The whole configuration of a replay; undefined for any other. */
export function unsealed(
  configuration: vscode.DebugConfiguration,
): vscode.DebugConfiguration | undefined {
  const sealed: unknown = configuration[SEALED];
  if (typeof sealed !== "string") return undefined;
  return { ...configuration, ...(JSON.parse(Buffer.from(sealed, "hex").toString()) as object) };
}

export async function inSecondSession(
  folder: vscode.WorkspaceFolder | undefined,
  { file, program, python, isTemporary, like }: Replay,
  waiting: Waiting,
): Promise<void> {
  const into = newFolder();
  if (isTemporary) takeOver(file);
  const keys = { ...like, python, program, args: ["replay", file, "--into", into] };
  const sealed = Buffer.from(JSON.stringify(keys)).toString("hex");
  const { seen, close } = follow(sealed, into, isTemporary ? [into, file] : [into]);
  try {
    if (waiting.isCancelled()) return;
    waiting.step = "starting a debug session";
    const hasStarted = await vscode.debug.startDebugging(folder, {
      type: "debugpy",
      request: "launch",
      name: "Replay on CPU",
      console: "internalConsole",
      subProcess: false,
      [SEALED]: sealed,
    });
    const { replay } = seen;
    if (!hasStarted || !replay) {
      throw new Error("the replay did not start; it needs the Python Debugger extension");
    }
    await awaitOutcome(replay, into, waiting);
  } finally {
    close();
  }
}

async function awaitOutcome(replay: Debuggee, into: string, waiting: Waiting): Promise<void> {
  waiting.step = "running";
  const result = await waiting.until(() => resultOf(replay, into));
  if (result && !replay.willRestart) await waiting.present(result, replay);
  if (waiting.isCancelled()) await vscode.debug.stopDebugging(replay.session);
}

/**
 * Finds the session, and gives the outcome of each restart. It removes `temporary` once the session
 * has ended and nobody waits for an outcome.
 */
function follow(sealed: string, into: string, temporary: string[]) {
  const seen: { replay?: Debuggee } = {};
  let waiters = 1;
  const removeIfUnused = () => {
    if (waiters > 0 || (seen.replay && (!seen.replay.hasEnded || seen.replay.willRestart))) return;
    listening.dispose();
    temporary.forEach(remove);
  };
  const close = () => {
    waiters--;
    removeIfUnused();
  };
  const awaitRestart = explained(async (replay: Debuggee) => {
    waiters++;
    try {
      mkdirSync(into, { recursive: true, mode: 0o700 }); // The last run may have removed it.
      rmSync(path.join(into, RESULT), { force: true });
      await withProgress((waiting) => awaitOutcome(replay, into, waiting));
    } finally {
      close();
    }
  });
  const listening = vscode.Disposable.from(
    Debuggee.onEnd(removeIfUnused),
    Debuggee.onStart((started) => {
      if (started.session.configuration[SEALED] !== sealed) return;
      if (seen.replay) void awaitRestart(started);
      seen.replay = started;
      started.isReplay = true;
    }),
  );
  return { seen, close };
}

async function resultOf(replay: Debuggee, into: string): Promise<Result | undefined> {
  const hadEnded = replay.hasEnded;
  const text = await readFile(path.join(into, RESULT), "utf8").catch(() => undefined);
  if (text) return JSON.parse(text) as Result;
  if (!hadEnded) return undefined;
  if (hasRefusedFile(replay)) throw new Error(replay.lastError);
  return unfinished(replay);
}

/** The replayed code can exit with 2 as well, but then the last line is not saferepr's. */
function hasRefusedFile({ exitCode, lastError }: Debuggee): boolean {
  return exitCode === 2 && /(^|\n)saferepr: .*$/.test(lastError.trim());
}

function unfinished({ exitCode, lastError }: Debuggee): Result {
  const status = exitCode === undefined ? "unfinished" : `with status ${exitCode}`;
  const notes = [`the replay's process ended ${status}`];
  // The last message may be a mere warning, so it is not given as the reason.
  if (lastError.trim()) notes.push(`its last message was: ${lastLineOf(lastError)}`);
  return missingResult("unsupported", "The replay did not finish.", notes);
}
