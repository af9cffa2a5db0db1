import assert from "node:assert/strict";
import { test } from "node:test";

import { marksOf, pathAt, withoutLinks } from "../../src/wording";

const at = (line: number) => ({ file: "train.py", line, function: "train" });

test("only a culprit is blamed", () => {
  const blamed = (user: number | undefined) => {
    const diagnosis = { kind: "", user: user ? at(user) : null, after: at(1), before: at(9) };
    return marksOf({ diagnosis, headline: "", report: "" }).map((m) => [m.at.line, m.blames]);
  };
  assert.deepEqual(blamed(5), [[5, true]]);
  assert.deepEqual(blamed(undefined), [
    [1, false],
    [9, false],
  ]);
});

test("the path under the pointer ends with the word that is under it", () => {
  const line = "größe = self.embed(batch.ids[0]).T + 2";
  const under = (word: string) => {
    const span = pathAt(line, line.indexOf(word));
    return span && line.slice(...span);
  };
  const words = ["ß", "self", "embed", "ids", "T", "+"];
  assert.deepEqual(words.map(under), [
    "größe",
    "self",
    "self.embed",
    "batch.ids",
    undefined,
    undefined,
  ]);
});

test("a program's text cannot put a link into a notification, and reads the same", () => {
  const text = "KeyError: [a](command:one) [b](https://example.com)";
  assert.doesNotMatch(withoutLinks(text), /\]\(/);
  assert.equal(withoutLinks(text).replaceAll("\u2060", ""), text);
});
