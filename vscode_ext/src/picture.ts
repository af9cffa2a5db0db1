/** View Tensor: a panel whose requests go to the paused program. */

import * as vscode from "vscode";

import { Debuggee } from "./debuggee";
import { picturePage } from "./picture_page";
import { selectionIn } from "./selection";
import { reasonOf } from "./wording";

/** What the menu of the Variables view passes. */
export interface VariableTarget {
  sessionId?: string;
  variable?: { name: string; evaluateName?: string };
}

interface Request {
  request?: number;
  window?: object;
}

export async function viewTensor(target: VariableTarget | undefined): Promise<void> {
  const debuggee = Debuggee.byId.get(
    target?.sessionId ?? vscode.debug.activeDebugSession?.id ?? "",
  );
  if (!debuggee) throw new Error("there is no paused Python program");
  const expression =
    target?.variable?.evaluateName ??
    target?.variable?.name ??
    (await vscode.window.showInputBox({ prompt: "A tensor, or an expression that gives one" }));
  if (expression) await showPicture(debuggee, expression);
}

/** The empty expression stands for the guilty tensor. */
export async function showPicture(debuggee: Debuggee, expression: string): Promise<void> {
  if (debuggee.mode === "off")
    throw new Error("saferepr is off in this session (see saferepr.mode)");
  const { frameId } = await selectionIn(debuggee);
  const summary = await vscode.window.withProgress(
    { location: vscode.ProgressLocation.Window, title: "Reading the tensor" },
    () => debuggee.ask(frameId, "picture", expression),
  );
  const panel = vscode.window.createWebviewPanel(
    "saferepr.picture",
    summary.name,
    vscode.ViewColumn.Beside,
    { enableScripts: true, localResourceRoots: [], retainContextWhenHidden: true },
  );
  const { webview } = panel;
  const listening = vscode.Disposable.from(
    webview.onDidReceiveMessage(async ({ request, window }: Request) => {
      await webview.postMessage(
        request ? { request, ...(await tileOf(debuggee, expression, window)) } : { summary },
      );
    }),
    Debuggee.onStop(async (stopped) => {
      if (stopped === debuggee) await webview.postMessage(await readAgain(debuggee, expression));
    }),
    Debuggee.onEnd(async (ended) => {
      if (ended === debuggee) await webview.postMessage({ notice: "The debug session has ended." });
    }),
  );
  panel.onDidDispose(() => void listening.dispose());
  webview.html = picturePage();
}

async function tileOf(debuggee: Debuggee, expression: string, window: unknown): Promise<object> {
  try {
    const frame = await debuggee.frame();
    return { tile: await debuggee.ask(frame, "tile", expression, JSON.stringify(window)) };
  } catch (error) {
    return { failure: reasonOf(error) };
  }
}

/** A call might change the program, so only a plain path is evaluated unasked. */
async function readAgain(debuggee: Debuggee, expression: string): Promise<object> {
  const notice = "This picture is from an earlier stop.";
  if (expression.includes("(")) return { notice };
  try {
    return { summary: await debuggee.ask(await debuggee.frame(), "picture", expression) };
  } catch (error) {
    return { notice: `${notice} Here, ${reasonOf(error)}` };
  }
}
