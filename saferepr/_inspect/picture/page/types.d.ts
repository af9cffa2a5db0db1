/** What Python sends: `summary.py`, `scale.py` and `tiles.py` describe each key. */

interface Summary {
  name: string;
  /** In a debugger, whose tensor it is. */
  place?: string;
  shape: number[];
  dtype: string;
  device: string;
  source: string;
  range: [string, string] | null;
  nans: number;
  infinities: number;
  bad: number;
  marked: number[][];
  channels: number | null;
}

type Scaling = "auto" | "full" | "log";

interface Clipped {
  count: number;
  farthest: string;
}

interface Scale {
  range: [string, string] | null;
  below: Clipped | null;
  above: Clipped | null;
  histogram: number[];
  sampled: boolean;
}

interface Extent {
  axis: number | null;
  start: number;
  stop: number;
  step: number;
}

interface TileWindow {
  rows: Extent;
  columns: Extent;
  indices: number[];
  scaling: Scaling;
  channels: number | null;
}

interface Tile {
  window: TileWindow;
  planes: string[];
  texts: string[] | null;
  scale: Scale;
}

type FetchTile = (window: TileWindow) => Promise<Tile>;

declare function acquireVsCodeApi(): { postMessage(message: unknown): void };
