/* exported LABELS, Layer, colourOf */

/** A cell's byte is its level on the scale, or one of the codes above that. */
const [HIGHEST_LEVEL, BELOW, ABOVE, INFINITY, NAN, BAD] = [250, 251, 252, 253, 254, 255];
const LABELS = new Map([
  [INFINITY, "infinity"],
  [NAN, "NaN"],
  [BAD, "breaks the rule"],
]);
const COLOURS = new Map([
  [BELOW, [72, 72, 72]],
  [ABOVE, [255, 255, 255]],
  [INFINITY, [255, 140, 0]],
  [NAN, [255, 0, 255]],
  [BAD, [255, 30, 30]],
]);
const RAMP = [
  [24, 32, 84],
  [30, 96, 150],
  [42, 160, 150],
  [150, 210, 130],
  [245, 245, 190],
];
const MARKER = 9;
const MOST_MARKERS = 3000;

/** @param {number} level */
function colourOf(level) {
  const special = COLOURS.get(level);
  if (special) return special;
  const place = (level / HIGHEST_LEVEL) * (RAMP.length - 1);
  const below = Math.min(Math.floor(place), RAMP.length - 2);
  return RAMP[below].map((from, n) => from + (RAMP[below + 1][n] - from) * (place - below));
}

const PALETTE = Array.from({ length: 256 }, (_, level) => colourOf(level));

/** A tile, ready to be painted at any zoom. */
class Layer {
  /** @param {Tile} tile */
  constructor(tile) {
    const { window, planes, texts } = tile;
    const { rows, columns } = window;
    this.tile = tile;
    this.window = window;
    this.texts = texts;
    this.width = Math.ceil((columns.stop - columns.start) / columns.step);
    this.height = Math.ceil((rows.stop - rows.start) / rows.step);
    this.planes = planes.map((plane) => Uint8Array.from(atob(plane), (c) => c.charCodeAt(0)));
    /** @type {number[]} */
    this.marked = [];
    const image = new ImageData(this.width, this.height);
    for (let cell = 0; cell < this.width * this.height; cell++) {
      if (this.kindOf(cell)) this.marked.push(cell);
      image.data.set(this.colourAt(cell), cell * 4);
      image.data[cell * 4 + 3] = 255;
    }
    this.bitmap = new OffscreenCanvas(this.width, this.height);
    this.bitmap.getContext("2d")?.putImageData(image, 0, 0);
  }

  /** @param {number} cell */
  levelOf(cell) {
    return this.planes.reduce((highest, plane) => Math.max(highest, plane[cell]), 0);
  }

  /** @param {number} cell */
  colourAt(cell) {
    const level = this.levelOf(cell);
    if (this.window.channels === null || level > HIGHEST_LEVEL) return PALETTE[level];
    return [0, 1, 2].map((n) => (this.planes[n % this.planes.length][cell] * 255) / HIGHEST_LEVEL);
  }

  /**
   * The cell that holds an element, or undefined.
   * @param {number} row
   * @param {number} column
   */
  cellOf(row, column) {
    const { rows, columns } = this.window;
    if (row < rows.start || row >= rows.stop) return undefined;
    if (column < columns.start || column >= columns.stop) return undefined;
    const down = Math.floor((row - rows.start) / rows.step);
    return down * this.width + Math.floor((column - columns.start) / columns.step);
  }

  /** @param {number} cell */
  kindOf(cell) {
    return LABELS.get(this.levelOf(cell));
  }

  /**
   * @param {CanvasRenderingContext2D} pen
   * @param {Side} down
   * @param {Side} across
   */
  paint(pen, down, across) {
    const { rows, columns } = this.window;
    const [left, top] = [across.pixelOf(columns.start), down.pixelOf(rows.start)];
    const [width, height] = [across.cell * columns.step, down.cell * rows.step];
    /** @param {number} cell */
    const centreOf = (cell) => [
      left + ((cell % this.width) + 0.5) * width,
      top + (Math.floor(cell / this.width) + 0.5) * height,
    ];
    pen.imageSmoothingEnabled = false;
    pen.drawImage(this.bitmap, left, top, this.width * width, this.height * height);
    const [wide, high] = [Math.max(width, MARKER), Math.max(height, MARKER)];
    // So many stand out without help.
    for (const cell of this.marked.length <= MOST_MARKERS ? this.marked : []) {
      const [x, y] = centreOf(cell);
      pen.fillStyle = `rgb(${this.colourAt(cell).join()})`;
      pen.strokeStyle = "white";
      pen.fillRect(x - wide / 2, y - high / 2, wide, high);
      pen.strokeRect(x - wide / 2 + 0.5, y - high / 2 + 0.5, wide - 1, high - 1);
    }
    if (width < across.largestCell * 0.7 || height < 14 || this.window.channels !== null) return;
    this.texts?.forEach((text, cell) => {
      const [x, y] = centreOf(cell);
      if (x < -width || y < -height || x > across.pixels + width || y > down.pixels + height)
        return;
      const [red, green, blue] = this.colourAt(cell);
      pen.fillStyle = 0.3 * red + 0.6 * green + 0.1 * blue > 130 ? "black" : "white";
      pen.fillText(text, x, y, width - 4);
    });
  }
}
