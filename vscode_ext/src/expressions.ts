/** The Python expressions that are evaluated in a debuggee, and their answers. */

type Argument = string | number;

/** The extension asks only a package whose version begins with these numbers. */
export const RELEASE = "0.3";

/** The interpreter has a saferepr of another release than the extension's. */
export class Misfit extends Error {
  constructor(installed: string) {
    const isBehind = installed.localeCompare(RELEASE, "en", { numeric: true }) < 0;
    super(
      `the extension is for saferepr ${RELEASE}, but this interpreter has ${installed}. ` +
        `Upgrade ${isBehind ? "saferepr in this interpreter" : "the extension"}.`,
    );
  }
}

/** Escapes nearly everything: debugpy also rewrites some plain text, such as `@LINE@`. */
export function literal(value: Argument): string {
  if (typeof value === "number") return String(value);
  const escape = (letter: string) =>
    `\\U${(letter.codePointAt(0) ?? 0).toString(16).padStart(8, "0")}`;
  return `"${value.replace(/[^\w/.-]/gu, escape)}"`;
}

/** Uses no name that the frame may have rebound, and binds none. */
export function question(bundle: string, request: string, ...rest: Argument[]): string {
  const sys = '__import__("sys")';
  // A folder that is merely called saferepr has a spec too, but no loader's origin.
  const spec = '__import__("importlib.util").util.find_spec("saferepr")';
  const isInstalled = `(${spec} and ${spec}.origin)`;
  // The bundle goes last on the path, so that whatever the interpreter has wins.
  const append = `${sys}.path.append(${literal(bundle)})`;
  const editor = '__import__("saferepr._hosts.editor", fromlist=["_"])';
  const ask = `${editor}.ask(${[request, ...rest].map(literal).join(", ")})`;
  const version = '__import__("saferepr").__version__';
  const answer = `${ask} if ${version}.startswith("${RELEASE}.") else "version:" + ${version}`;
  return `(${isInstalled} or ${append}, ${answer})[1] if ${sys}.version_info >= (3, 10) else None`;
}

/**
 * debugpy would let the program start in mid-evaluate. But it handles each request under one lock,
 * so while that is held the request that starts the program has to wait.
 * The result is None, since debugpy prints any other value of a frameless expression.
 */
export function holdingTheProgram(expression: string): string {
  const lock = '__import__("pydevd").get_global_debugger()._main_lock';
  return `exec(${literal(`with ${lock}: ${expression}`)}, {})`;
}

export function answerIn(value: string): unknown {
  const installed = /^'?version:([\w.+]+)'?$/.exec(value)?.[1];
  if (installed) throw new Misfit(installed);
  const encoded = /^'?1:([A-Za-z0-9+/=]+)'?$/.exec(value)?.[1];
  if (encoded === undefined) {
    throw new Error(
      value === "None" ? "Python 3.10 or later is needed" : `unexpected answer: ${value}`,
    );
  }
  const answer = JSON.parse(Buffer.from(encoded, "base64").toString()) as { failure?: string };
  if (answer.failure !== undefined) throw new Error(answer.failure);
  return answer;
}
