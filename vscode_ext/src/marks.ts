/** Each session's marks: beside the line in the editor, and in Problems. */

import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import * as vscode from "vscode";

import type { Location } from "./answers";
import type { Mark } from "./wording";

const SETTLING_MS = 700;
const LONGEST_WAIT_MS = 5000;

const problems = vscode.languages.createDiagnosticCollection("saferepr");
const culpritStyle = style("editorError.foreground");
const spanStyle = style("editorInfo.foreground");
const bySession = new Map<string, Mark[]>();

export const markResources = [problems, culpritStyle, spanStyle];

function style(color: string): vscode.TextEditorDecorationType {
  return vscode.window.createTextEditorDecorationType({
    isWholeLine: true,
    overviewRulerColor: new vscode.ThemeColor(color),
    after: { color: new vscode.ThemeColor(color), margin: "0 0 0 2em", fontStyle: "italic" },
  });
}

function rangeOf({ line }: Location): vscode.Range {
  const index = Math.max(line - 1, 0);
  // With exactly this end, the editor underlines the code and not its indentation.
  return new vscode.Range(index, 0, index, Number.MAX_VALUE);
}

function problemOf({ at, text, blames }: Mark): vscode.Diagnostic {
  const { Error, Information } = vscode.DiagnosticSeverity;
  const problem = new vscode.Diagnostic(rangeOf(at), text, blames ? Error : Information);
  problem.source = "saferepr";
  return problem;
}

/** Every rank of a distributed run may mark the same line. */
function distinctMarks(): Mark[] {
  const marks = [...bySession.values()].flat();
  return [...new Map(marks.map((mark) => [JSON.stringify(mark), mark])).values()];
}

export function setMarks(sessionId: string, marks: Mark[]): void {
  if (marks.length > 0) bySession.set(sessionId, marks);
  else if (!bySession.delete(sessionId)) return;
  problems.clear();
  problems.set(distinctMarks().map((mark) => [vscode.Uri.file(mark.at.file), [problemOf(mark)]]));
  decorate();
}

export function decorate(): void {
  for (const editor of vscode.window.visibleTextEditors) {
    const here = distinctMarks().filter(
      ({ at }) => vscode.Uri.file(at.file).toString() === editor.document.uri.toString(),
    );
    for (const blames of [true, false]) {
      editor.setDecorations(
        blames ? culpritStyle : spanStyle,
        here
          .filter((mark) => mark.blames === blames)
          .map(({ at, text }) => ({
            range: rangeOf(at),
            renderOptions: { after: { contentText: text } },
          })),
      );
    }
  }
}

/** Brings a line into view, once VS Code has shown the stop and its exception in its own way. */
export async function reveal(at: Location): Promise<void> {
  for (let waited = 0; waited < LONGEST_WAIT_MS; waited += SETTLING_MS) {
    const hasShownTheStop = vscode.debug.activeStackItem instanceof vscode.DebugStackFrame;
    await sleep(SETTLING_MS);
    if (hasShownTheStop) break;
  }
  if (!existsSync(at.file)) return;
  const editor = await vscode.window.showTextDocument(vscode.Uri.file(at.file), {
    preserveFocus: true,
  });
  editor.revealRange(rangeOf(at), vscode.TextEditorRevealType.InCenterIfOutsideViewport);
}

export async function goTo(at: Location): Promise<void> {
  const { start } = rangeOf(at);
  if (!existsSync(at.file)) throw new Error(`${at.file} is not on this machine`);
  await vscode.window.showTextDocument(vscode.Uri.file(at.file), {
    selection: new vscode.Range(start, start),
  });
}
