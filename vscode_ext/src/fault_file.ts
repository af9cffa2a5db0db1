/** A `.fault` file in the editor: its report, and its replay. */

import { execFile } from "node:child_process";
import * as path from "node:path";
import { promisify } from "node:util";
import * as vscode from "vscode";

import type { Shown } from "./answers";
import { BUNDLE, PROGRAM } from "./bundle";
import { interpreterFor } from "./interpreter";
import { notify } from "./messages";
import { failurePage, PAGE_COMMANDS, reportPage } from "./report_page";
import { inSecondSession } from "./second_session";
import { withProgress } from "./waiting";
import { lastLineOf } from "./wording";

export const faultEditor: vscode.CustomReadonlyEditorProvider = {
  openCustomDocument: (uri) => ({ uri, dispose: () => undefined }),

  async resolveCustomEditor({ uri }, { webview }) {
    webview.options = { enableCommandUris: PAGE_COMMANDS, localResourceRoots: [] };
    webview.html = await pageOf(uri);
  },
};

async function pageOf(file: vscode.Uri): Promise<string> {
  const python = await interpreterFor(file);
  try {
    const { stdout } = await promisify(execFile)(python, [PROGRAM, "show", "--json", file.fsPath], {
      cwd: BUNDLE, // Windows would look for the interpreter in the working folder first
      env: { ...process.env, PYTHONIOENCODING: "utf-8" },
      maxBuffer: 256 << 20,
      timeout: 60_000,
    });
    const shorten = (name: string) => vscode.workspace.asRelativePath(name);
    return reportPage(JSON.parse(stdout) as Shown, file.fsPath, shorten);
  } catch (error) {
    const { code, stderr, message } = error as { code?: unknown; stderr?: string; message: string };
    const reason = lastLineOf(stderr || message);
    return failurePage(
      code === 2
        ? reason
        : `${path.basename(file.fsPath)} could not be read with ${python}: ${reason}. ` +
            "Select an interpreter with Python 3.10 or later, then open the file again.",
    );
  }
}

/** The explorer passes a URI, the report's button a path, and the command palette nothing. */
export async function replayFile(given: vscode.Uri | string | undefined): Promise<void> {
  const open = vscode.window.tabGroups.activeTabGroup.activeTab?.input;
  const chosen = given ?? (open instanceof vscode.TabInputCustom ? open.uri : undefined);
  if (!chosen) throw new Error("open a .fault file first");
  if (!vscode.workspace.isTrusted) {
    notify("warning", "saferepr: a replay runs the file's code, so it needs a trusted workspace", {
      "Manage Workspace Trust": () => vscode.commands.executeCommand("workbench.trust.manage"),
    });
    return;
  }
  const file = typeof chosen === "string" ? vscode.Uri.file(chosen) : chosen;
  const folder =
    vscode.workspace.getWorkspaceFolder(file) ?? vscode.workspace.workspaceFolders?.[0];
  await withProgress((waiting) =>
    inSecondSession(folder, { file: file.fsPath, program: PROGRAM }, waiting),
  );
}
