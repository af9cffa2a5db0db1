/** Finds a line again in a file that has been edited. */

const MOST_COMPARISONS = 4_000_000;
const ALIKE = 0.4;

/** The index in `now` of the line that had `index` in `then`, or undefined if that line is gone. */
export function lineAfterEdits(then: string, now: string, index: number): number | undefined {
  const [old = [], edited = []] = [then, now].map((text) => text.split("\n").map((l) => l.trim()));
  const pairs = matchingLines(old, edited);
  const same = pairs.find(([from]) => from === index);
  if (same) return same[1];
  const start = (pairs.filter(([from]) => from < index).at(-1)?.[1] ?? -1) + 1;
  const stop = pairs.find(([from]) => from > index)?.[1] ?? edited.length;
  // Among the lines that have taken its place, the one that is most like it is its new form.
  const scores = edited.slice(start, stop).map((line) => likeness(old[index] ?? "", line));
  const best = scores.reduce((highest, score) => Math.max(highest, score), 0);
  return best >= ALIKE ? start + scores.indexOf(best) : undefined;
}

/** The indices of the lines that the two share, in order: a longest common subsequence. */
function matchingLines(old: string[], edited: string[]): [number, number][] {
  const [head, tail] = sharedEnds(old, edited);
  const [height, width] = [old.length - head - tail, edited.length - head - tail];
  const pairs = Array.from({ length: head }, (_, n): [number, number] => [n, n]);
  if (height * width <= MOST_COMPARISONS) {
    const lengths = new Uint16Array((height + 1) * (width + 1));
    const after = (row: number, column: number) => lengths[row * (width + 1) + column] ?? 0;
    const isSame = (row: number, column: number) => old[head + row] === edited[head + column];
    for (let row = height - 1; row >= 0; row--) {
      for (let column = width - 1; column >= 0; column--) {
        lengths[row * (width + 1) + column] = isSame(row, column)
          ? after(row + 1, column + 1) + 1
          : Math.max(after(row + 1, column), after(row, column + 1));
      }
    }
    for (let [row, column] = [0, 0]; row < height && column < width;) {
      if (isSame(row, column)) pairs.push([head + row++, head + column++]);
      else if (after(row + 1, column) >= after(row, column + 1)) row++;
      else column++;
    }
  }
  for (let n = tail; n > 0; n--) pairs.push([old.length - n, edited.length - n]);
  return pairs;
}

/** How many items the two share at their beginning, and how many more at their end. */
function sharedEnds(one: ArrayLike<string>, other: ArrayLike<string>): [number, number] {
  const shortest = Math.min(one.length, other.length);
  let [head, tail] = [0, 0];
  while (head < shortest && one[head] === other[head]) head++;
  while (head + tail < shortest && one[one.length - 1 - tail] === other[other.length - 1 - tail]) {
    tail++;
  }
  return [head, tail];
}

/** The share of the shorter line that the other has at its ends too. */
function likeness(one: string, other: string): number {
  const [head, tail] = sharedEnds(one, other);
  return (head + tail) / Math.max(1, Math.min(one.length, other.length), one.length / 2);
}
