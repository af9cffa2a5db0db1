import assert from "node:assert/strict";
import * as fs from "node:fs";
import * as path from "node:path";
import { test } from "node:test";

import { BUILT_BUNDLE, EXTENSION, PROJECT } from "../places";

const read = (...parts: string[]) => fs.readFileSync(path.join(...parts), "utf8");

test("the extension has the version of the saferepr that it bundles", () => {
  const { version } = JSON.parse(read(EXTENSION, "package.json")) as { version: string };
  assert.ok(read(BUILT_BUNDLE, "saferepr", "__init__.py").includes(`__version__ = "${version}"`));
});

test("each of saferepr's dependencies is bundled, with its licence", () => {
  const listed = /^dependencies = \[(.*?)\]/ms.exec(read(PROJECT, "pyproject.toml"))?.[1] ?? "";
  const needed = [...listed.matchAll(/"(\w+)[^"]*"/g)].map((found) => found[1]);
  const bundled = fs.readdirSync(BUILT_BUNDLE).filter((name) => name.endsWith(".dist-info"));
  assert.deepEqual(
    bundled.map((name) => name.split("-")[0]),
    needed.sort(),
  );
  for (const name of bundled) {
    assert.match(read(BUILT_BUNDLE, name, "licenses", "LICENSE"), /Copyright/);
  }
});
