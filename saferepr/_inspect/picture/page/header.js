/* exported element, headerOf, legendOf */

/**
 * Strings among the children stay text.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {object} properties
 * @param {(Node | string)[]} children
 */
function element(tag, properties, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  made.append(...children);
  return made;
}

/**
 * @param {number} level
 * @param {string} text
 */
function swatchOf(level, text) {
  const swatch = element("i", {});
  swatch.style.background = `rgb(${colourOf(level).join()})`;
  return element("span", { className: "swatch" }, swatch, text);
}

/**
 * The facts of the whole tensor.
 * @param {Summary} summary
 */
function headerOf(summary) {
  const { name, shape, dtype, device, source, range, place } = summary;
  const counts = /** @type {const} */ ([
    [BAD, summary.bad],
    [NAN, summary.nans],
    [INFINITY, summary.infinities],
  ]);
  const what = dtype.includes("complex") ? "magnitudes" : "values";
  return element(
    "header",
    {},
    element("span", {}, element("b", {}, name), place ? ` ${place}` : ""),
    element("span", {}, `[${shape.join(", ")}] ${dtype} ${device}`),
    element("span", {}, `source: ${source}`),
    range ? element("span", {}, `${what} ${range[0]} to ${range[1]}`) : "",
    ...counts.flatMap(([level, count]) =>
      count ? [swatchOf(level, `${LABELS.get(level)}: ${count.toLocaleString("en")}`)] : [],
    ),
  );
}

/**
 * The colours of the plane in view, under its histogram, and what they leave out.
 * @param {Tile} tile
 * @returns {(Node | string)[]}
 */
function legendOf({ scale: { range, below, above, histogram, sampled }, window }) {
  if (!range) return ["This plane has no finite values."];
  const isImage = window.channels !== null;
  const tallest = Math.max(...histogram);
  const bars = histogram.map((count, bin) => {
    const bar = element("i", {
      title: `${count.toLocaleString("en")}${sampled ? " in a sample" : ""}`,
    });
    const share = (bin + 0.5) / histogram.length;
    const colour = isImage ? [0, 1, 2].map(() => share * 255) : colourOf(share * HIGHEST_LEVEL);
    bar.style.height = count ? `max(1px, ${12 * Math.sqrt(count / tallest)}px)` : "0";
    bar.style.borderBottomColor = `rgb(${colour.join()})`;
    return bar;
  });
  /** @type {(clipped: Clipped | null, level: number, side: string, way: string) => Node | string} */
  const noteOf = (clipped, level, side, way) => {
    if (!clipped) return "";
    const text = `${clipped.count.toLocaleString("en")} clipped ${side}, ${way} to ${clipped.farthest}`;
    return isImage ? element("span", {}, text) : swatchOf(level, text);
  };
  const chart = element("div", { role: "img", ariaLabel: "histogram" }, ...bars);
  return [
    element("figure", {}, range[0], chart, range[1], window.scaling === "log" ? " (log)" : ""),
    noteOf(below, BELOW, "below", "down"),
    noteOf(above, ABOVE, "above", "up"),
  ];
}
