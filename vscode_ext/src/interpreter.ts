/** The Python that reads a fault file. Any from 3.10 on will do: reading needs no torch. */

import * as vscode from "vscode";

import { log } from "./messages";

interface PythonExtension {
  environments: {
    getActiveEnvironmentPath(resource: vscode.Uri): object;
    resolveEnvironment(path: object): Promise<{ executable: { uri?: vscode.Uri } } | undefined>;
  };
}

export async function interpreterFor(file: vscode.Uri): Promise<string> {
  // An untrusted workspace could name any program as its interpreter.
  const selected = vscode.workspace.isTrusted ? await selectedFor(file) : undefined;
  return selected ?? (process.platform === "win32" ? "python" : "python3");
}

async function selectedFor(file: vscode.Uri): Promise<string | undefined> {
  try {
    const api = await vscode.extensions
      .getExtension<PythonExtension>("ms-python.python")
      ?.activate();
    const active = api?.environments.getActiveEnvironmentPath(file);
    return active && (await api?.environments.resolveEnvironment(active))?.executable.uri?.fsPath;
  } catch (error) {
    log("the Python extension named no interpreter", error);
    return undefined;
  }
}
