/* exported Side */

/** One side of the picture: which dimension it shows, and which part of that is in view. */
class Side {
  /**
   * @param {number | null} axis
   * @param {number} size
   * @param {number} largestCell in pixels
   */
  constructor(axis, size, largestCell) {
    this.axis = axis;
    this.size = size;
    this.largestCell = largestCell;
    this.pixels = 1;
    this.cell = 1;
    this.start = 0;
  }

  get fittingCell() {
    return Math.min(this.pixels / this.size, this.largestCell);
  }

  /**
   * Gives the side another length, and keeps the same element in its middle.
   * @param {number} pixels
   */
  setLength(pixels) {
    this.start += (this.pixels - pixels) / this.cell / 2;
    this.pixels = pixels;
  }

  /**
   * The element at `pixel` stays where it is.
   * @param {number} cell
   * @param {number} pixel
   */
  resize(cell, pixel) {
    const anchor = this.start + pixel / this.cell;
    this.cell = Math.min(cell, this.largestCell);
    this.moveTo(anchor - pixel / this.cell);
  }

  /**
   * A side that does not fit can move until its ends are in the middle, so any cell can be there.
   * @param {number} start
   */
  moveTo(start) {
    const shown = this.pixels / this.cell;
    const fits = this.size <= shown + 1e-6;
    this.start = fits ? 0 : Math.max(-shown / 2, Math.min(start, this.size - shown / 2));
  }

  /** @param {number} index */
  centre(index) {
    this.moveTo(index + 0.5 - this.pixels / this.cell / 2);
  }

  /** @param {number} index */
  reveal(index) {
    if (this.pixelOf(index) < 0 || this.pixelOf(index + 1) > this.pixels) this.centre(index);
  }

  /** @param {number} index */
  pixelOf(index) {
    return (index - this.start) * this.cell;
  }

  /** @param {number} pixel */
  indexAt(pixel) {
    return Math.floor(this.start + pixel / this.cell);
  }

  /**
   * The indices to label: round numbers, at least `gap` pixels apart.
   * @param {number} gap
   */
  ticks(gap) {
    const least = Math.max(1, gap / this.cell);
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
    const first = Math.ceil(Math.max(0, this.start) / step - 1e-9) * step;
    const count = this.axis === null ? 0 : Math.ceil((this.inView.stop - first) / step);
    return Array.from({ length: count }, (_, n) => first + n * step);
  }

  /** @returns {Extent} */
  get inView() {
    // A cell of the picture is at least two pixels across.
    const step = Math.ceil(2 / this.cell);
    const start = Math.floor(Math.max(0, this.start) / step) * step;
    const stop = Math.min(this.size, this.indexAt(this.pixels) + 1);
    return { axis: this.axis, start, stop, step };
  }

  /**
   * @param {number} index
   * @returns {Extent}
   */
  only(index) {
    return { axis: this.axis, start: index, stop: index + 1, step: 1 };
  }
}
