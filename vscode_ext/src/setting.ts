import * as vscode from "vscode";

export function modeSetting(folder: vscode.WorkspaceFolder | undefined): string {
  return vscode.workspace.getConfiguration("saferepr", folder).get("mode", "auto");
}
