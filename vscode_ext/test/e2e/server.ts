/** code-server on the rig, with the built extension and the shim installed. */

import assert from "node:assert/strict";
import { type ChildProcess, execFileSync, spawn } from "node:child_process";
import * as fs from "node:fs";
import * as path from "node:path";

import { DEBUGPY, EXTENSION, RIG, VENV_PYTHON } from "../places";
import { makeBarePython } from "./bare_python";
import { endTree, printedBy } from "./processes";

const SETTINGS = {
  "telemetry.telemetryLevel": "off",
  "update.mode": "none",
  "extensions.autoCheckUpdates": false,
  "extensions.autoUpdate": false,
  "extensions.ignoreRecommendations": true,
  "workbench.enableExperiments": false,
  "workbench.startupEditor": "none",
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "workbench.colorTheme": "Default Dark Modern",
  "chat.disableAIFeatures": true,
  "remote.autoForwardPorts": false,
  "workbench.hover.delay": 1e6,
  "git.enabled": false,
  "json.schemaDownload.enable": false,
  "debug.openDebug": "openOnDebugBreak",
  "editor.minimap.enabled": false,
  "window.commandCenter": false,
  "security.workspace.trust.startupPrompt": "never",
};

/** Spaces, both quotes and other scripts. */
export const ODD = `it's "odd" Проект 模型`;

export class Server {
  readonly python: string;
  readonly temporary: string;
  readonly log: string;
  readonly extensions: string;
  process: ChildProcess | undefined;
  private readonly command: string[];
  private readonly env: NodeJS.ProcessEnv;

  constructor(readonly root: string) {
    const { CODE_SERVER } = process.env;
    assert.ok(CODE_SERVER, "set CODE_SERVER to code-server's conda prefix, as ./check does");
    this.python = makeBarePython(path.join(root, "python"));
    this.temporary = path.join(root, "tmp");
    this.log = path.join(root, "debugpy.log");
    this.extensions = path.join(root, `extensions ${ODD}`);
    // Not bin/code-server, which takes whatever Node.js is on the PATH.
    this.command = [
      path.join(CODE_SERVER, "bin", "node"),
      path.join(CODE_SERVER, "share", "code-server", "out", "node", "entry.js"),
      ...["--user-data-dir", path.join(root, "data"), "--extensions-dir", this.extensions],
      ...["--disable-telemetry", "--disable-update-check"],
    ];
    this.env = {
      ...process.env,
      XDG_CONFIG_HOME: path.join(root, "config"),
      XDG_DATA_HOME: path.join(root, "share"),
      TMPDIR: this.temporary,
      EXTENSIONS_GALLERY: "{}",
      CUDARIG_PYTHON: VENV_PYTHON,
      SAFEREPR: undefined,
      SHIM_PYTHON: this.python,
      SHIM_DEBUGPY: DEBUGPY,
      SHIM_RIG: RIG,
      SHIM_LOG: this.log,
    };
    fs.mkdirSync(this.temporary);
    fs.mkdirSync(path.join(root, "data", "User"), { recursive: true });
    fs.writeFileSync(path.join(root, "data", "User", "settings.json"), JSON.stringify(SETTINGS));
    this.install();
  }

  private install(): void {
    const built = fs.readdirSync(EXTENSION).find((name) => /^saferepr-.*\.vsix$/.test(name));
    assert.ok(built, "run ./build first");
    const shim = path.join(this.root, "shim");
    fs.cpSync(path.join(EXTENSION, "out/test/shim/shim.js"), path.join(shim, "shim.js"));
    fs.cpSync(path.join(EXTENSION, "test/shim/package.json"), path.join(shim, "package.json"));
    execFileSync(
      path.join(EXTENSION, "node_modules", ".bin", "vsce"),
      [
        "package",
        "--no-dependencies",
        "--allow-missing-repository",
        "--skip-license",
        "-o",
        "s.vsix",
      ],
      { cwd: shim },
    );
    const packages = [path.join(EXTENSION, built), path.join(shim, "s.vsix")];
    const [node = "", ...rest] = this.command;
    execFileSync(node, [...rest, ...packages.flatMap((file) => ["--install-extension", file])], {
      env: this.env,
    });
  }

  /** Returns the workbench's address. */
  start(isTrusted: boolean): Promise<string> {
    const flags = ["--bind-addr", "127.0.0.1:0", "--auth", "none", "--disable-proxy"];
    flags.push("--disable-getting-started-override", "--ignore-last-opened");
    if (isTrusted) flags.push("--disable-workspace-trust");
    this.process = spawn(RIG, [...this.command, ...flags], { env: this.env });
    return printedBy(this.process, /listening on (http:\/\/127\.0\.0\.1:\d+)/);
  }

  stop(): void {
    if (this.process) endTree(this.process);
  }

  /** All that debugpy has sent to the editor. */
  messages(): { event?: string; command?: string; body?: Record<string, unknown> }[] {
    const lines = fs.readFileSync(this.log, "utf8").split("\n").slice(0, -1);
    return lines.map((line) => JSON.parse(line) as object);
  }

  leftovers(): string[] {
    return fs.readdirSync(this.temporary).filter((name) => name.startsWith("saferepr-"));
  }
}
