import { type ChildProcess, execFileSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";

export const STEP_MS = 120_000;

/** Retries until `check` stops throwing, and fails with its last error. */
export async function eventually<T>(check: () => T | Promise<T>): Promise<T> {
  const deadline = Date.now() + STEP_MS;
  for (;;) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > deadline) throw error;
      await sleep(200);
    }
  }
}

/** The first group of `pattern` in what the process prints. */
export function printedBy(child: ChildProcess, pattern: RegExp): Promise<string> {
  let output = "";
  return new Promise((resolve, reject) => {
    const read = (chunk: Buffer) => {
      output += chunk.toString();
      const found = pattern.exec(output)?.[1];
      if (found) resolve(found);
    };
    child.stdout?.on("data", read);
    child.stderr?.on("data", read);
    child.on("error", reject);
    child.on("exit", () =>
      reject(new Error(`ended without printing ${pattern.source}: ${output}`)),
    );
  });
}

export function descendantsOf({ pid }: ChildProcess): { pid: number; command: string }[] {
  const rows = execFileSync("ps", ["-ww", "-eo", "pid=,ppid=,args="], { encoding: "utf8" });
  const all = [...rows.matchAll(/^ *(\d+) +(\d+) (.*)$/gm)];
  const below = (parent: number | undefined): { pid: number; command: string }[] =>
    all
      .filter((row) => Number(row[2]) === parent)
      .flatMap((row) => [{ pid: Number(row[1]), command: row[3] ?? "" }, ...below(Number(row[1]))]);
  return below(pid);
}

/** A debuggee has a process group of its own, so each process is ended by its id. */
export function endTree(child: ChildProcess): void {
  if (child.exitCode !== null || child.signalCode !== null) return;
  for (const { pid } of descendantsOf(child)) {
    try {
      process.kill(pid, "SIGKILL");
    } catch {
      // It ended by itself.
    }
  }
  child.kill("SIGKILL");
}
