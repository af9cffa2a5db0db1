/** What Python sends: `summary.py` and `tiles.py` describe each key. */

interface Summary {
  name: string;
  shape: number[];
  dtype: string;
  device: string;
  source: string;
  range: [string, string] | null;
  histogram: number[];
  sampled: boolean;
  nans: number;
  infinities: number;
  bad: number;
  marked: number[][];
  channels: number | null;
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
  channels: number | null;
}

interface Tile {
  window: TileWindow;
  planes: string[];
  texts: string[] | null;
}

type FetchTile = (window: TileWindow) => Promise<Tile>;

declare function acquireVsCodeApi(): { postMessage(message: unknown): void };
