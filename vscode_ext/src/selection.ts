/** Which frame the user means. */

import * as vscode from "vscode";

import { Debuggee } from "./debuggee";

export interface Selection {
  debuggee: Debuggee;
  threadId: number | undefined;
  frameId: number;
}

/** What the call stack's menu passes as a command's second argument. */
export interface MenuTarget {
  sessionId?: string;
  frameId?: string;
}

export async function selectionOf(target: MenuTarget | undefined): Promise<Selection> {
  const debuggee = Debuggee.byId.get(
    target?.sessionId ?? vscode.debug.activeDebugSession?.id ?? "",
  );
  if (!debuggee) throw new Error("there is no Python debug session to replay");
  // A right click does not select its frame, and names it only by the workbench's own id.
  const clicked = /^stackframe:thread:[^:]+:(\d+):(\d+):/.exec(target?.frameId ?? "");
  if (!clicked) return selectionIn(debuggee);
  const threadId = Number(clicked[1]);
  return { debuggee, threadId, frameId: await debuggee.frame(threadId, Number(clicked[2])) };
}

/** The selected frame if it is one of this session's, else the frame that stopped. */
export async function selectionIn(debuggee: Debuggee): Promise<Selection> {
  if (debuggee.hasEnded) throw new Error("that debug session has ended");
  const item = vscode.debug.activeStackItem;
  const isSelected =
    item instanceof vscode.DebugStackFrame && item.session.id === debuggee.session.id;
  if (isSelected) return { debuggee, threadId: item.threadId, frameId: item.frameId };
  return { debuggee, threadId: debuggee.stoppedThread, frameId: await debuggee.frame() };
}
