import * as path from "node:path";

export const EXTENSION = path.resolve(__dirname, "..", "..");
export const PROJECT = path.dirname(EXTENSION);
export const BUILT_BUNDLE = path.join(EXTENSION, "dist", "bundle");
export const CASES = path.join(PROJECT, "tests", "cases");
export const RIG = path.join(PROJECT, "tests", "cudarig", "run");
export const VENV = path.join(PROJECT, ".venv");
export const VENV_PYTHON = path.join(VENV, "bin", "python");
export const DEBUGPY = path.join(VENV, "debuggers", "debugpy-1.8.23");
