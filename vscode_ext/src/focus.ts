/** Brings a session to the front, which VS Code does not do while another one is stopped. */

import { setTimeout as sleep } from "node:timers/promises";
import * as vscode from "vscode";

import { Debuggee } from "./debuggee";

const SPARE_STEPS = 8; // the consoles of ended sessions are in the cycle too
const STEP_MS = 2000;

let isSwitching = false;

/** No API selects a session, but selecting its debug console does. The newest comes last. */
export async function bringToFront(debuggee: Debuggee): Promise<void> {
  isSwitching = true;
  try {
    await cycleTo(debuggee);
  } finally {
    isSwitching = false;
  }
}

async function cycleTo(debuggee: Debuggee): Promise<void> {
  const active = () => vscode.debug.activeDebugSession?.id;
  for (let steps = Debuggee.byId.size + SPARE_STEPS; steps > 0; steps--) {
    const before = active();
    if (before === debuggee.session.id || debuggee.hasEnded) return;
    await vscode.commands.executeCommand("workbench.action.debug.prevConsole");
    for (let waited = 0; waited < STEP_MS && active() === before; waited += 20) await sleep(20);
  }
}

/** VS Code hands the toolbar to the paused program whenever a step of its replay takes a while. */
export async function keepReplayInFront(): Promise<void> {
  const stepping = [...Debuggee.byId.values()].find((each) => each.isReplay && each.isOnItsWay);
  if (stepping && !isSwitching) await bringToFront(stepping);
}
