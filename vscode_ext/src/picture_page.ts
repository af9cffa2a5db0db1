/** The HTML of a picture. Its scripts are the package's, which notebooks use too. */

import { randomUUID } from "node:crypto";
import { readdirSync, readFileSync } from "node:fs";
import * as path from "node:path";

import { PICTURE_FOLDER } from "./bundle";

const LAYOUT = `
  body { display: flex; flex-direction: column; box-sizing: border-box; height: 100vh; padding: 4px 8px; }
  main { flex: 1; } main.saferepr-picture canvas { min-height: 120px; } p:empty { display: none; }
  body > p { margin: 0 0 4px; color: var(--vscode-editorWarning-foreground); }`;

function joined(extension: string): string {
  return readdirSync(PICTURE_FOLDER)
    .filter((name) => path.extname(name) === extension)
    .map((name) => readFileSync(path.join(PICTURE_FOLDER, name), "utf8"))
    .join("\n");
}

/** It holds nothing of the user's: all that comes later, in messages. */
export function picturePage(): string {
  const nonce = randomUUID();
  const policy = `default-src 'none'; style-src 'nonce-${nonce}'; script-src 'nonce-${nonce}'`;
  return `<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">
    <meta http-equiv="Content-Security-Policy" content="${policy}">
    <style nonce="${nonce}">${LAYOUT}${joined(".css")}</style></head><body><main></main>
    <script nonce="${nonce}">${joined(".js")}
    connectToEditor(document.querySelector("main"));</script></body></html>`;
}
