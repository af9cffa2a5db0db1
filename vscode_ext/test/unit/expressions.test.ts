import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import * as path from "node:path";
import { after, test } from "node:test";

import type { Status } from "../../src/answers";
import { answerIn, holdingTheProgram, literal, question } from "../../src/expressions";
import { BUILT_BUNDLE, VENV_PYTHON } from "../places";

const AWKWARD = [
  "with spaces",
  `it's "quoted" '''thrice"""`,
  "C:\\Users\\new\\x41\\",
  "Проект 模型 مشروع 🙂",
  "two\nlines @LINE@ {braces} %s",
  '"); raise SystemExit(1) #',
];

const root = fs.mkdtempSync(path.join(tmpdir(), "vsix-"));
after(() => fs.rmSync(root, { recursive: true }));

/** Without site-packages, so nothing is installed. */
function printed(code: string): string {
  return execFileSync(VENV_PYTHON, ["-BS", "-c", code], { cwd: root, encoding: "utf8" }).trim();
}

for (const text of AWKWARD) {
  test(`Python reads ${JSON.stringify(text)} as it was given`, () => {
    assert.equal(JSON.parse(printed(`import json; print(json.dumps(${literal(text)}))`)), text);
    assert.match(literal(text), /^"[\w/.\\-]*"$/);
  });

  test(`a bundle in a folder called ${JSON.stringify(text)} answers`, () => {
    const bundle = path.join(root, text);
    fs.symlinkSync(BUILT_BUNDLE, bundle);
    const status = answerIn(printed(`print(repr(${question(bundle, "status")}))`)) as Status;
    assert.deepEqual([status.torch, status.diagnosis], [false, null]);
  });
}

test("a question neither needs nor leaves a name, and adds the bundle once and last", () => {
  const ask = question(BUILT_BUNDLE, "status");
  const code = `
import sys
before, names = sys.path[:], dict.fromkeys(["sys", "saferepr", "importlib", "getattr", "str"])
for _ in range(2):
    eval(${literal(ask)}, {}, names)
print(len(names), sys.path == [*before, ${literal(BUILT_BUNDLE)}])`;
  assert.equal(printed(code), "5 True");
});

test("a folder that is only called saferepr does not count as an installed copy", () => {
  fs.mkdirSync(path.join(root, "saferepr"));
  const status = answerIn(printed(`print(${question(BUILT_BUNDLE, "status")})`)) as Status;
  assert.equal(status.diagnosis, null);
});

test("an old Python is left as it is, and the answer says why", () => {
  const ask = question(BUILT_BUNDLE, "status");
  const code = `import sys; sys.version_info, n = (3, 9), len(sys.path); print(${ask}, len(sys.path) - n)`;
  assert.equal(printed(code), "None 0");
  assert.throws(() => answerIn("None"), /Python 3.10 or later/);
});

test("a package of another release is not asked, and the answer says which to upgrade", () => {
  const older = { "0.2.0": "saferepr in this interpreter", "0.30.1": "the extension" };
  for (const [version, which] of Object.entries(older)) {
    const code = `
import sys; sys.path.append(${literal(BUILT_BUNDLE)})
import saferepr; saferepr.__version__ = "${version}"
print(repr(${question(BUILT_BUNDLE, "status")}))`;
    assert.throws(() => answerIn(printed(code)), new RegExp(`has ${version}. Upgrade ${which}`));
  }
});

test("Python's failure is thrown with its text", () => {
  const answer = printed(`print(${question(BUILT_BUNDLE, "replay")})`);
  assert.throws(() => answerIn(answer), /for programs that use torch/);
});

test("a question that holds the program has the debugger's lock, and no value", () => {
  const code = `
import sys, threading, types
lock = threading.Lock()
debugger = types.SimpleNamespace(_main_lock=lock)
sys.modules["pydevd"] = types.SimpleNamespace(get_global_debugger=lambda: debugger, lock=lock)
print(${holdingTheProgram('print(__import__("pydevd").lock.locked())')}, lock.locked())`;
  assert.equal(printed(code), "True\nNone False");
});
