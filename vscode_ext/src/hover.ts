/** Hovering over a name on the culprit's line gives its value at the culprit. */

import * as vscode from "vscode";

import { Debuggee } from "./debuggee";
import { culpritOf } from "./marks";
import { log } from "./messages";
import { pathAt } from "./wording";

function pathUnder(document: vscode.TextDocument, { line, character }: vscode.Position) {
  const span = pathAt(document.lineAt(line).text, character);
  return span && new vscode.Range(line, span[0], line, span[1]);
}

/** In a replay, and anywhere but on the culprit's line, there is no such value. */
async function valueAtCulprit(document: vscode.TextDocument, path: vscode.Range) {
  const debuggee = Debuggee.byId.get(vscode.debug.activeDebugSession?.id ?? "");
  const at = debuggee && culpritOf(debuggee.session.id);
  if (at?.line !== path.start.line + 1) return undefined;
  if (vscode.Uri.file(at.file).toString() !== document.uri.toString()) return undefined;
  try {
    const answer = await debuggee?.ask(await debuggee.frame(), "values");
    return new Map(Object.entries(answer?.values ?? {})).get(document.getText(path));
  } catch (error) {
    log("no value at the culprit", error);
    return undefined;
  }
}

const hovers: vscode.HoverProvider = {
  async provideHover(document, position) {
    const path = pathUnder(document, position);
    const value = path && (await valueAtCulprit(document, path));
    if (value === undefined) return undefined;
    const label = new vscode.MarkdownString("**At the culprit:**");
    return new vscode.Hover(
      label.appendCodeblock(`${document.getText(path)} = ${value}`, "text"),
      path,
    );
  },
};

/** The debugger's own hover would show today's value. Without an expression, it gives way. */
const expressions: vscode.EvaluatableExpressionProvider = {
  async provideEvaluatableExpression(document, position) {
    const path = pathUnder(document, position);
    const isOurs = path && (await valueAtCulprit(document, path)) !== undefined;
    return path && !isOurs ? new vscode.EvaluatableExpression(path) : undefined;
  },
};

/** A provider of expressions replaces VS Code's own way, so it serves only the culprit's file. */
export function offerHovers(file: string): vscode.Disposable {
  const uri = vscode.Uri.file(file);
  const name = (uri.path.split("/").at(-1) ?? "").replace(/[*?[\]{}]/g, "?");
  const selector = { pattern: new vscode.RelativePattern(vscode.Uri.joinPath(uri, ".."), name) };
  return vscode.Disposable.from(
    vscode.languages.registerHoverProvider(selector, hovers),
    vscode.languages.registerEvaluatableExpressionProvider(selector, expressions),
  );
}
