import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import * as path from "node:path";

import { PROJECT, VENV_PYTHON } from "../places";
import { eventually } from "./processes";
import { CULPRIT, HEADLINE, scenario, TRAIN } from "./scenario";

const WITHOUT_TORCH = `import sys

import vocabulary

sizes = [vocabulary.SIZE, 2]
breakpoint()
sizes.append(3)
with open("done.txt", "w") as done:
    print(sizes, sys.customised, "torch" in sys.modules, file=done)
`;

scenario("a program without torch is unaffected, and keeps its terminal's path", async (scene) => {
  const editor = await scene.open({
    files: {
      "train.py": WITHOUT_TORCH,
      "lib/vocabulary.py": "SIZE = 1000",
      "lib/sitecustomize.py": "import sys; sys.customised = True",
    },
    settings: { "terminal.integrated.env.linux": { PYTHONPATH: "${workspaceFolder}/lib" } },
  });
  await editor.startDebugging();
  await editor.variable("sizes", /^\[1000, 2\]$/);
  await editor.toolbar("Step Over").click();
  await editor.variable("sizes", /^\[1000, 2, 3\]$/);

  const names = ["special variables", "sizes", "sys", "vocabulary"];
  assert.deepEqual(await editor.variableNames(), names);
  await editor.evaluate("'saferepr' in sys.modules", "True");
  assert.equal(await editor.toolbar("Replay on CPU").count(), 0);
  assert.deepEqual(await editor.notifications(), []);

  await editor.toolbar("Continue").click();
  await eventually(() => {
    const done = readFileSync(path.join(scene.home, "captioner", "done.txt"), "utf8");
    assert.equal(done, "[1000, 2, 3] True False\n");
  });
});

for (const console of ["integratedTerminal", "internalConsole"]) {
  scenario(`with ${console}, only the program's output is shown`, async ({ open }) => {
    const editor = await open({
      files: { "train.py": 'import sys\nprint("hello", "saferepr" in sys.modules)\n' },
      launch: { console },
      settings: { "terminal.integrated.gpuAcceleration": "off" },
    });
    await editor.startDebugging();
    const inTerminal = console === "integratedTerminal";
    await eventually(async () => {
      const lines = await (inTerminal ? editor.terminal() : editor.debugConsole());
      // A terminal also shows the command that started the program, and a prompt after it.
      // The command wraps at any letter, depending on the length of the checkout's path.
      const upTo = lines.map((_, row) => lines.slice(0, row + 1).join(""));
      const command = upTo.map((text) => text.endsWith("train.py")).lastIndexOf(true);
      assert.deepEqual(inTerminal ? lines.slice(command + 1, -1) : lines, ["hello True"]);
    });
    await editor.screenshot(console);
    if (inTerminal) assert.deepEqual(await editor.debugConsole(), []);
  });
}

scenario("an installed copy wins, and guard mode stops at the culprit", async ({ open }) => {
  const editor = await open({
    files: { "train.py": TRAIN },
    launch: { python: VENV_PYTHON, console: "internalConsole" },
    settings: { "saferepr.mode": "guard" },
  });
  await editor.startDebugging();

  await editor.stoppedIn("forward", "train.py", CULPRIT);
  await editor.page.locator(".exception-widget", { hasText: "BadOperandError" }).waitFor();
  await editor.variable("captions", /^Tensor\[11, 1\] int64 cuda:0 = /);
  await eventually(async () => assert.equal((await editor.marks())[0]?.[1], HEADLINE));
  await editor.screenshot("guard");
  await editor.evaluate("saferepr.__path__[0]", `'${path.join(PROJECT, "saferepr")}'`);
  await editor.evaluate("[p for p in __import__('sys').path if p.endswith('bundle')]", "[]");
});

scenario("a package of another release gets one notification", async ({ open }) => {
  const files = {
    "train.py": "first = 1\nbreakpoint()\nsecond = 2\nthird = 3\n",
    "lib/saferepr/__init__.py": '__version__ = "0.2.0"',
  };
  const settings = { "terminal.integrated.env.linux": { PYTHONPATH: "${workspaceFolder}/lib" } };
  const editor = await open({ files, settings });
  await editor.startDebugging();
  await editor.notification(/has 0\.2\.0\. Upgrade saferepr in this interpreter/).waitFor();
  await editor.toolbar("Step Over").click();
  await editor.variable("second", /^2$/);
  assert.equal((await editor.notifications()).length, 1);
});

scenario("with the setting off, the session is left alone", async ({ open }) => {
  const editor = await open({
    files: { "train.py": TRAIN },
    launch: { console: "internalConsole" },
    settings: { "saferepr.mode": "off" },
  });
  await editor.startDebugging();

  await editor.variable("loss", /^<torch\.Tensor object at /);
  await editor.evaluate("'saferepr' in __import__('sys').modules", "False");
  assert.deepEqual([await editor.notifications(), await editor.problems()], [[], []]);
  assert.equal(await editor.toolbar("Replay on CPU").count(), 0);
  await editor.command("saferepr: Replay on CPU");
  await editor.notification(/saferepr is off in this session/).waitFor();
});
