import assert from "node:assert/strict";
import { test } from "node:test";

import { marksOf, withoutLinks } from "../../src/wording";

const at = (line: number) => ({ file: "train.py", line, function: "train" });

test("only a culprit is blamed", () => {
  const blamed = (user: number | undefined) => {
    const diagnosis = { user: user ? at(user) : null, after: at(1), before: at(9) };
    return marksOf({ diagnosis, headline: "", report: "" }).map((m) => [m.at.line, m.blames]);
  };
  assert.deepEqual(blamed(5), [[5, true]]);
  assert.deepEqual(blamed(undefined), [
    [1, false],
    [9, false],
  ]);
});

test("a program's text cannot put a link into a notification, and reads the same", () => {
  const text = "KeyError: [a](command:one) [b](https://example.com)";
  assert.doesNotMatch(withoutLinks(text), /\]\(/);
  assert.equal(withoutLinks(text).replaceAll("\u2060", ""), text);
});
