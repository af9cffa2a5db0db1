import assert from "node:assert/strict";
import { test } from "node:test";

import { lineAfterEdits } from "../../src/edits";

const CULPRIT = "words = embed(ids)";
const THEN = ["def f(ids):", "x = 1", CULPRIT, "x = 1", "return words"];

test("a line is followed through edits around it and in it, and not beyond its deletion", () => {
  const found = (...now: string[]) => lineAfterEdits(THEN.join("\n"), now.join("\r\n"), 2);
  assert.equal(found(...THEN), 2);
  assert.equal(found("import os", "", ...THEN, "f(1)"), 4);
  assert.equal(found("def g(ids):", "try:", `    ${CULPRIT}`, "finally: pass"), 2);
  assert.equal(found(CULPRIT, ...THEN, CULPRIT), 3);
  assert.equal(found("def f(ids):", "x = 1", "print(ids)", "words = embed(ids % 9)", "x = 1"), 3);
  assert.equal(found(...THEN.filter((line) => line !== CULPRIT)), undefined);
  assert.equal(found(...THEN.map((line) => (line === CULPRIT ? "log(x)" : line))), undefined);
});
