/** Gives each test a workspace, a server and a browser page of its own. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import * as path from "node:path";
import { after, before, test } from "node:test";
import { type Browser, chromium } from "playwright-core";

import { CASES } from "../places";
import { STEP_MS } from "./processes";
import { Server } from "./server";
import { Workbench } from "./workbench";

interface Workspace {
  name?: string;
  files?: Record<string, string>;
  launch?: object;
  settings?: object;
  isTrusted?: boolean;
}

export interface Scene {
  server: Server;
  /** A fresh folder, in which the workspace's is made. */
  home: string;
  open: (workspace: Workspace) => Promise<Workbench>;
}

const BROWSER_FLAGS = [
  ...["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"],
  ...["--disable-component-update", "--disable-sync"],
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

let root: string, server: Server, browser: Browser;

before(async () => {
  root = fs.realpathSync(fs.mkdtempSync(path.join(tmpdir(), "vsix-")));
  server = new Server(root);
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
  browser = await chromium.launch({ executablePath, args: BROWSER_FLAGS });
});

after(async () => {
  await browser.close();
  fs.rmSync(root, { recursive: true, force: true, maxRetries: 5 });
});

export function caseOf(name: string): string {
  return fs.readFileSync(path.join(CASES, name), "utf8");
}

export function lineOf(source: string, text: string): number {
  const index = source.split("\n").findIndex((line) => line.includes(text));
  assert.ok(index >= 0, `no line has ${text}`);
  return index + 1;
}

/** The program that most tests debug, with what saferepr must find in it. */
const MARKED = caseOf("small_embedding.py");
export const TRAIN = MARKED.replace("  # CULPRIT", "");
export const CULPRIT = lineOf(MARKED, "# CULPRIT");
export const SURFACED = lineOf(TRAIN, "imgs = imgs.to(device)");
export const HEADLINE = "index 1420 is out of range for Captioner.embed, which has 1000 rows";

export function write(folder: string, files: Record<string, string>): void {
  for (const [name, text] of Object.entries(files)) {
    fs.mkdirSync(path.dirname(path.join(folder, name)), { recursive: true });
    fs.writeFileSync(path.join(folder, name), text);
  }
}

export function scenario(title: string, play: (scene: Scene) => Promise<void>): void {
  test(title, { timeout: 5 * STEP_MS }, async () => {
    const context = await browser.newContext({
      viewport: { width: 1800, height: 960 },
      permissions: ["clipboard-read", "clipboard-write"],
    });
    context.setDefaultTimeout(STEP_MS);
    const workbench = new Workbench(await context.newPage());
    const home = fs.mkdtempSync(path.join(root, "home-"));
    fs.writeFileSync(server.log, "");
    for (const name of server.leftovers()) {
      fs.rmSync(path.join(server.temporary, name), { recursive: true });
    }
    const open = async ({ name = "captioner", files, launch, settings, isTrusted }: Workspace) => {
      const folder = path.join(home, name);
      const train = { name: "Train", type: "debugpy", request: "launch", program: "train.py" };
      write(folder, {
        ...files,
        ".vscode/launch.json": JSON.stringify({ configurations: [{ ...train, ...launch }] }),
        ".vscode/settings.json": JSON.stringify(settings ?? {}),
      });
      const address = await server.start(isTrusted ?? true);
      await workbench.page.goto(`${address}/?folder=${encodeURIComponent(folder)}`);
      await workbench.file("train.py").waitFor();
      return workbench;
    };
    try {
      await play({ server, home, open });
    } catch (error) {
      await workbench.screenshot(`failed-${title.replace(/\W+/g, "-").slice(0, 50)}`);
      throw error;
    } finally {
      server.stop();
      await context.close();
    }
  });
}
