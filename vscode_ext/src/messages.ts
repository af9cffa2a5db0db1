/** Notifications, and the output panel that holds their long forms. */

import { setTimeout as sleep } from "node:timers/promises";
import * as vscode from "vscode";

import { reasonOf, withoutLinks } from "./wording";

export type Buttons = Record<string, () => unknown>;

export const panel = vscode.window.createOutputChannel("saferepr");

const SHOW = {
  information: vscode.window.showInformationMessage,
  warning: vscode.window.showWarningMessage,
  error: vscode.window.showErrorMessage,
};

const TOAST_MS = 400;

let withdrawals = Promise.resolve();

/** A notification that appears during a withdrawal would be closed in the other's place. */
export function afterWithdrawals(): Promise<void> {
  return withdrawals;
}

/** Returns what takes the notification away again. */
export function notify(
  level: keyof typeof SHOW,
  text: string,
  buttons: Buttons = {},
): () => Promise<void> {
  const show = () => SHOW[level](withoutLinks(text), ...Object.keys(buttons));
  let isOpen = true;
  void withdrawals.then(show).then(
    explained((choice) => {
      isOpen = false;
      return choice && buttons[choice]?.();
    }),
  );
  return () =>
    (withdrawals = withdrawals
      .then(() => (isOpen ? withdraw(show) : undefined))
      .catch((error: unknown) => log("a notification was left", error)));
}

/** No API closes a notification. But the same one shown again replaces it, and is then the first. */
async function withdraw(show: () => Thenable<unknown>): Promise<void> {
  void show();
  await sleep(TOAST_MS);
  await vscode.commands.executeCommand("notifications.focusToasts");
  await vscode.commands.executeCommand("notification.clear");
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
