/** What `saferepr/_hosts/editor.py` answers. */

export interface Location {
  file: string;
  line: number;
  function: string;
}

export interface Diagnosis {
  kind: string;
  user: Location | null;
  after: Location | null;
  before: Location | null;
}

export interface Finding {
  diagnosis: Diagnosis | null;
  headline: string | null;
  report: string | null;
}

export interface Status extends Finding {
  late: boolean;
  torch: boolean;
  /** The debuggee's paths as the editor knows them, after `pathMappings`. */
  files: Record<string, string>;
  host: string;
}

export interface Result {
  outcome: string;
  error: { type: string; message: string } | null;
  notes: string[];
  summary: string;
  is_good: boolean;
  /** How a replay under the debugger has ended, once it has. */
  ending: string | null;
  /** Whether the replay has a place to stop at. */
  stops: boolean;
  /** Whether it also has a debugger, and so will stop. */
  attached: boolean;
  text: string;
}

export interface Saved {
  file: string;
  python: string;
  program: string;
  env: Record<string, string>;
}

export interface Answers {
  status: Status;
  replay: { replay: number; folder: string };
  progress: Result;
  outcome: Partial<Result>;
  cancel: object;
  save: Saved;
  source: { text: string };
  values: { values: Record<string, string> };
  picture: { name: string; frame: string };
  tile: object;
}

/** What `saferepr show --json` prints. */
export interface Shown extends Finding {
  /** Where the culprit's line is after edits and moves of the project. */
  culprit_now: Location | null;
  frames: { location: Location; when: string; variables: Record<string, string> }[];
}
