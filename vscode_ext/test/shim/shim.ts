/** Starts real debugpy as Microsoft's extensions do, and logs what it sends for the tests. */

import { appendFileSync } from "node:fs";
import * as vscode from "vscode";

const { SHIM_PYTHON = "", SHIM_DEBUGPY = "", SHIM_RIG = "", SHIM_LOG = "" } = process.env;

export function activate(): object {
  vscode.debug.registerDebugConfigurationProvider("debugpy", {
    resolveDebugConfigurationWithSubstitutedVariables(folder, given) {
      const defaults = {
        python: SHIM_PYTHON,
        console: "integratedTerminal",
        cwd: folder?.uri.fsPath,
      };
      return given.request === "launch" ? { ...defaults, ...given } : given;
    },
  });
  vscode.debug.registerDebugAdapterDescriptorFactory("debugpy", {
    createDebugAdapterDescriptor({ configuration }) {
      const address = configuration.connect as { host: string; port: number } | undefined;
      // The extension host drops LD_PRELOAD, so the adapter is put back on the rig.
      return address
        ? new vscode.DebugAdapterServer(address.port, address.host)
        : new vscode.DebugAdapterExecutable(SHIM_RIG, [
            SHIM_PYTHON,
            `${SHIM_DEBUGPY}/debugpy/adapter`,
          ]);
    },
  });
  vscode.debug.onDidReceiveDebugSessionCustomEvent(async ({ event, body, session }) => {
    if (event !== "debugpyAttach") return;
    await vscode.debug.startDebugging(session.workspaceFolder, body as vscode.DebugConfiguration, {
      parentSession: session,
      lifecycleManagedByParent: true,
    });
  });
  vscode.debug.registerDebugAdapterTrackerFactory("debugpy", {
    createDebugAdapterTracker: () => ({
      onDidSendMessage: (message) => appendFileSync(SHIM_LOG, `${JSON.stringify(message)}\n`),
    }),
  });
  return {
    environments: {
      getActiveEnvironmentPath: () => ({ path: SHIM_PYTHON }),
      resolveEnvironment: ({ path }: { path: string }) =>
        Promise.resolve({ executable: { uri: vscode.Uri.file(path) } }),
    },
  };
}
