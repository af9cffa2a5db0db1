/** Notifications, and the output panel that holds their long forms. */

import * as vscode from "vscode";

import { reasonOf, withoutLinks } from "./wording";

export type Buttons = Record<string, () => unknown>;

export const panel = vscode.window.createOutputChannel("saferepr");

const SHOW = {
  information: vscode.window.showInformationMessage,
  warning: vscode.window.showWarningMessage,
  error: vscode.window.showErrorMessage,
};

export function notify(level: keyof typeof SHOW, text: string, buttons: Buttons = {}): void {
  void SHOW[level](withoutLinks(text), ...Object.keys(buttons)).then(
    explained((choice) => choice && buttons[choice]?.()),
  );
}

/** Wraps what the user asked for, so that its failure is one line. */
export function explained<Arguments extends unknown[]>(
  action: (...given: Arguments) => unknown,
): (...given: Arguments) => Promise<void> {
  return async (...given) => {
    try {
      await action(...given);
    } catch (error) {
      log("failed", error);
      notify("error", `saferepr: ${reasonOf(error)}`);
    }
  };
}

export function showText(text: string): void {
  panel.appendLine(`${text}\n`);
  panel.show(true);
}

/** For failures of what the user did not ask for, which must not disturb the session. */
export function log(what: string, error: unknown): void {
  panel.appendLine(`saferepr: ${what}: ${error instanceof Error ? error.message : String(error)}`);
}
