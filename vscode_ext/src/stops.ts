/** At each stop, asks whether there is a fault and shows the answer. */

import { hostname } from "node:os";
import * as vscode from "vscode";

import type { Status } from "./answers";
import { Debuggee } from "./debuggee";
import { Misfit } from "./expressions";
import { offerHovers } from "./hover";
import { culpritOf, goTo, reveal, setMarks } from "./marks";
import { type Buttons, log, notify, showText } from "./messages";
import { showPicture } from "./picture";
import { replayFrame } from "./replay";
import { selectionIn } from "./selection";
import { type Mark, marksOf } from "./wording";

const announced = new WeakMap<Debuggee, string>();
const misfits = new Set<string>();

export async function lookForFault(debuggee: Debuggee): Promise<void> {
  if (!debuggee.isWatched) return;
  try {
    const status = await debuggee.ask(await debuggee.frame(), "status");
    await show(debuggee, status);
  } catch (error) {
    if (error instanceof Misfit) {
      if (!misfits.has(error.message)) notify("warning", `saferepr: ${error.message}`);
      misfits.add(error.message);
    } else if (debuggee.stoppedThread !== undefined) {
      log(`no status of "${debuggee.session.name}"`, error);
    }
  }
}

export function offerCommands(): void {
  const debuggee = Debuggee.byId.get(vscode.debug.activeDebugSession?.id ?? "");
  void vscode.commands.executeCommand("setContext", "saferepr.canReplay", !!debuggee?.usesTorch);
  const canView = !!debuggee && (debuggee.usesTorch || debuggee.isReplay);
  void vscode.commands.executeCommand("setContext", "saferepr.canView", canView);
}

async function show(debuggee: Debuggee, status: Status): Promise<void> {
  debuggee.usesTorch = status.torch;
  debuggee.isOnThisMachine =
    debuggee.configuration.request === "launch" || status.host === hostname();
  offerCommands();
  const marks = await Promise.all(
    marksOf(status).map(async (mark) => {
      const { text: source } = await debuggee.ask(await debuggee.frame(), "source", mark.at.file);
      const file = status.files[mark.at.file] ?? mark.at.file;
      return { ...mark, source, at: { ...mark.at, file } };
    }),
  );
  if (debuggee.hasEnded) return;
  setMarks(debuggee.session.id, marks);
  const culprit = marks.find((mark) => mark.blames);
  const fault = JSON.stringify([status.headline, culprit]);
  if (status.diagnosis && announced.get(debuggee) !== fault) announce(debuggee, status, culprit);
  announced.set(debuggee, fault);
}

function announce(debuggee: Debuggee, status: Status, culprit: Mark | undefined): void {
  const kind = status.diagnosis?.kind ?? "";
  const buttons: Buttons = {
    ...(culprit && { "Go to culprit": () => goTo(culpritOf(debuggee.session.id)) }),
    ...(!["device-mismatch", "out-of-memory"].includes(kind) && {
      "Replay on CPU": async () => replayFrame(await selectionIn(debuggee)),
    }),
    ...(["bad-operand", "non-finite"].includes(kind) && {
      "View Tensor": () => showPicture(debuggee, ""),
    }),
    Report: () => showText(status.report ?? ""),
  };
  let text = `saferepr: ${status.headline ?? ""}`;
  if (culprit) text += ` (${vscode.workspace.asRelativePath(culprit.at.file)}:${culprit.at.line})`;
  else if (status.late) text += ". To find the culprit, attach before the fault happens.";
  debuggee.whenEnded(notify("error", text, buttons));
  if (!culprit) return;
  const hovers = offerHovers(culprit.at.file);
  debuggee.whenEnded(() => void hovers.dispose());
  const at = culpritOf(debuggee.session.id);
  if (at) reveal(at).catch((error: unknown) => log("the culprit was not shown", error));
}
