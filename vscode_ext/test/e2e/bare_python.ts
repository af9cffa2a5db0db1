import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import { readdirSync, symlinkSync } from "node:fs";
import * as path from "node:path";

import { VENV_PYTHON } from "../places";

const LEFT_OUT = ["saferepr", "cloudpickle", "platformdirs", "debugpy"];

function sitePackages(python: string): string {
  const code = "import sysconfig; print(sysconfig.get_path('purelib'))";
  return execFileSync(python, ["-c", code], { encoding: "utf8" }).trim();
}

/** An interpreter that has the project's torch, and nothing that the extension must bring. */
export function makeBarePython(folder: string): string {
  execFileSync(VENV_PYTHON, ["-m", "venv", "--without-pip", folder]);
  const python = path.join(folder, "bin", "python");
  const [from, to] = [sitePackages(VENV_PYTHON), sitePackages(python)];
  for (const name of readdirSync(from)) {
    if (!LEFT_OUT.some((left) => name.includes(left))) {
      symlinkSync(path.join(from, name), path.join(to, name));
    }
  }
  for (const name of LEFT_OUT) {
    const { stderr } = spawnSync(python, ["-c", `import ${name}`], {
      cwd: folder,
      encoding: "utf8",
    });
    assert.match(stderr, /ModuleNotFoundError/);
  }
  return python;
}
