/** The HTML of a fault file's report. It has no script, and all that the file says is escaped. */

import type { Shown } from "./answers";

export const PAGE_COMMANDS = ["saferepr.replayFile", "saferepr.goToCulprit"] as const;

const WHEN = new Map([
  ["culprit", "as they were at the culprit"],
  ["now", "as they were when the file was saved"],
]);

const STYLE = `
  body { padding: 8px 24px 24px; }
  h1 { font-size: 1.4em; } h2 { font-size: 1.15em; margin-top: 1.8em; } h3 { font-size: 1em; }
  pre, td { font-family: var(--vscode-editor-font-family); }
  pre { padding: 12px; overflow-x: auto; background: var(--vscode-textCodeBlock-background); }
  td { padding: 1px 16px 1px 0; vertical-align: top; }
  td:first-child { color: var(--vscode-debugTokenExpression-name); white-space: nowrap; }
  a.button { display: inline-block; margin-right: 8px; padding: 5px 14px; border-radius: 2px;
    text-decoration: none; color: var(--vscode-button-foreground);
    background: var(--vscode-button-background); }
  small { color: var(--vscode-descriptionForeground); }`;

function escaped(text: string): string {
  return text.replace(/[&<>"']/g, (letter) => `&#${letter.charCodeAt(0)};`);
}

function button(label: string, command: (typeof PAGE_COMMANDS)[number], given: unknown): string {
  // The workbench decodes a command's arguments twice.
  const query = encodeURIComponent(encodeURIComponent(JSON.stringify([given])));
  return `<a class="button" href="${escaped(`command:${command}?${query}`)}">${label}</a>`;
}

function page(body: string[]): string {
  return `<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">
    <meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
    <style>${STYLE}</style></head><body>${body.join("\n")}</body></html>`;
}

export function failurePage(reason: string): string {
  return page(["<h1>This fault file cannot be shown</h1>", `<p>${escaped(reason)}</p>`]);
}

export function reportPage(shown: Shown, file: string, shorten: (file: string) => string): string {
  const culprit = shown.diagnosis?.user;
  const belowHeadline = shown.report?.split("\n").slice(2).join("\n");
  const body = [
    `<h1>${escaped(shown.headline ?? "Nothing was wrong when this file was saved")}</h1>`,
    "<p>",
    button("Replay on CPU", "saferepr.replayFile", file),
    culprit ? button("Go to culprit", "saferepr.goToCulprit", file) : "",
    "<small>A replay runs code from this file. Replay only files that you trust.</small></p>",
    belowHeadline ? `<pre>${escaped(belowHeadline)}</pre>` : "",
  ];
  shown.frames.forEach(({ location: at, when, variables }, index) => {
    if (when !== shown.frames[index - 1]?.when) {
      body.push(`<h2>Variables ${escaped(WHEN.get(when) ?? when)}</h2>`);
    }
    const rows = Object.entries(variables).map(
      ([name, value]) => `<tr><td>${escaped(name)}</td><td>${escaped(value)}</td></tr>`,
    );
    body.push(
      `<h3>${escaped(`${shorten(at.file)}:${at.line} in ${at.function}`)}</h3>`,
      `<table>${rows.join("")}</table>`,
    );
  });
  return page(body);
}
