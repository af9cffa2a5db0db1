/** Python's answers as short texts for the editor. */

import type { Finding, Location, Result } from "./answers";

export interface Mark {
  at: Location;
  text: string;
  blames: boolean;
}

/** The culprit's line or, for a fault that has none, the ends of the span in which it lies. */
export function marksOf({ diagnosis, headline }: Finding): Mark[] {
  if (!diagnosis) return [];
  if (diagnosis.user) return [{ at: diagnosis.user, text: headline ?? "", blames: true }];
  const ends = [
    { at: diagnosis.after, text: "the CUDA fault came after this line" },
    { at: diagnosis.before, text: "the CUDA fault came no later than this line" },
  ];
  return ends.flatMap(({ at, text }) => (at ? [{ at, text, blames: false }] : []));
}

export function summaryOf({ summary, error, notes }: Result): string {
  const news = notes.filter((note) => !summary.toLowerCase().includes(note.toLowerCase()));
  const reasons = [...(error ? [`${error.type}: ${error.message}`] : []), ...news];
  return `saferepr: ${summary}${reasons.length > 0 ? ` (${reasons.join("; ")})` : ""}`;
}

/** A result for a replay that has given none of its own. */
export function missingResult(outcome: string, summary: string, notes: string[]): Result {
  const text = [`saferepr: ${summary}`, ...notes].join("\n");
  const stopping = { ending: null, stops: false, attached: false };
  return { outcome, summary, notes, text, error: null, is_good: false, ...stopping };
}

/** A notification turns `[text](command:...)` into a link. An invisible joiner prevents that. */
export function withoutLinks(text: string): string {
  return text.replaceAll("](", "]\u2060(");
}

/** The span of the dotted name that ends with the word at `column`, as VS Code's hover takes it. */
export function pathAt(line: string, column: number): [number, number] | undefined {
  const before = /[\p{ID_Continue}.]*$/u.exec(line.slice(0, column))?.[0] ?? "";
  const after = /^\p{ID_Continue}*/u.exec(line.slice(column))?.[0] ?? "";
  const isName = /^[\p{ID_Start}_].*(?<!\.)$/u.test(before + after);
  return isName ? [column - before.length, column + after.length] : undefined;
}

export function lastLineOf(text: string): string {
  return (text.trim().split("\n").at(-1) ?? "").replace(/^saferepr: /, "");
}

export function reasonOf(error: unknown): string {
  return lastLineOf(error instanceof Error ? error.message : String(error));
}
