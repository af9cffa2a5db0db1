/**
 * Replay on CPU. It is a session of its own, which Restart and Stop affect alone. For a program on
 * another machine it has to be a child of that program.
 */

import { existsSync } from "node:fs";

import type { Result } from "./answers";
import { Debuggee } from "./debuggee";
import { log } from "./messages";
import { inSecondSession } from "./second_session";
import type { Selection } from "./selection";
import { type Waiting, withProgress } from "./waiting";
import { missingResult } from "./wording";

const SAVING = "copying the frame's inputs";

const busy = new WeakSet<Debuggee>();

export async function replayFrame(selection: Selection): Promise<void> {
  const { debuggee } = selection;
  if (debuggee.isReplay) throw new Error("this session is already a replay");
  if (!debuggee.isWatched) throw new Error("saferepr is off in this session (see saferepr.mode)");
  if (busy.has(debuggee)) return;
  busy.add(debuggee);
  try {
    await withProgress(async (waiting) => {
      const needsChild = !debuggee.isOnThisMachine && debuggee.configuration.subProcess !== false;
      const isDone = needsChild && (await inChild(selection, waiting));
      if (!isDone) await fromSavedFile(selection, waiting);
    });
  } finally {
    busy.delete(debuggee);
  }
}

/** False if the child had something to stop at, but no debugger. */
async function inChild({ debuggee, frameId }: Selection, waiting: Waiting): Promise<boolean> {
  const seen: { child?: Debuggee } = {};
  // The program is paused, so a child that appears now is the replay.
  const listening = Debuggee.onStart((started) => {
    if (seen.child || started.session.parentSession?.id !== debuggee.session.id) return;
    seen.child = started;
    started.isReplay = true;
    started.session.name = "Replay on CPU";
  });
  try {
    waiting.step = SAVING;
    const { replay } = await debuggee.ask(frameId, "replay");
    waiting.step = "running";
    const result = await waiting.until(() => resultOf(debuggee, replay, seen.child));
    if (result?.stops && !result.attached) return false;
    if (result) await waiting.present(result, seen.child);
    if (waiting.isCancelled()) await discard(debuggee, replay);
    else seen.child?.whenEnded(() => discard(debuggee, replay));
    return true;
  } finally {
    listening.dispose();
  }
}

async function resultOf(
  parent: Debuggee,
  replay: number,
  child: Debuggee | undefined,
): Promise<Result | undefined> {
  const { stops } = parent;
  try {
    const result = await parent.ask(await parent.frame(), "progress", replay);
    return result.outcome === "running" ? undefined : result;
  } catch (error) {
    if (parent.hasEnded) throw new Error("the program ended before its replay", { cause: error });
    if (parent.stops !== stops) return undefined; // the user stepped, and took the frame away
    if (parent.stoppedThread !== undefined) throw error;
    // A running program cannot be asked, but the replay prints its outcome too.
    if (!child?.stops && !child?.hasEnded) return undefined;
    const summary = "The program has moved on; the replay's outcome is in its output.";
    return { ...missingResult("unknown", summary, []), is_good: true, stops: true, attached: true };
  }
}

/** Ends the child and removes its files. A program that cannot be asked does so as it exits. */
async function discard(parent: Debuggee, replay: number): Promise<void> {
  if (parent.stoppedThread === undefined) return;
  try {
    await parent.ask(await parent.frame(), "cancel", replay);
  } catch (error) {
    if (!parent.hasEnded) log("the replay was not ended", error);
  }
}

async function fromSavedFile({ debuggee, frameId }: Selection, waiting: Waiting): Promise<void> {
  waiting.step = SAVING;
  const saved = await debuggee.ask(frameId, "save");
  if (!existsSync(saved.file)) {
    throw new Error(
      `the program runs on another machine, and its children do not attach. ` +
        `Its fault file is ${saved.file} there; copy it here and open it`,
    );
  }
  const { cwd, justMyCode, pathMappings } = debuggee.configuration;
  const like = { env: saved.env, cwd, justMyCode, pathMappings };
  const replay = { ...saved, isTemporary: true, like };
  await inSecondSession(debuggee.session.workspaceFolder, replay, waiting);
}
