/* exported element, headerOf */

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
 * The facts of a tensor, with its histogram, which is also the legend of the colours.
 * @param {Summary} summary
 */
function headerOf(summary) {
  const { name, shape, dtype, device, source } = summary;
  const counts = [summary.infinities, summary.nans, summary.bad];
  const kinds = KINDS.flatMap(({ label, colour }, n) => {
    const swatch = element("i", {});
    swatch.style.background = `rgb(${colour.join()})`;
    return counts[n]
      ? [element("span", {}, swatch, `${label}: ${counts[n].toLocaleString("en")}`)]
      : [];
  });
  const title = element(
    "div",
    {},
    element("b", {}, name),
    ` [${shape.join(", ")}] ${dtype} ${device}`,
  );
  const facts = element(
    "div",
    {},
    title,
    element("div", {}, `source: ${source}`),
    ...kinds.reverse(),
  );
  return element("header", {}, facts, histogramOf(summary));
}

/** @param {Summary} summary */
function histogramOf({ histogram, range, sampled, dtype }) {
  if (!range) return "no finite values";
  const tallest = Math.max(...histogram);
  const bars = histogram.map((count, bin) => {
    const bar = element("i", { title: count.toLocaleString("en") });
    const level = Math.round(((bin + 0.5) / histogram.length) * HIGHEST_LEVEL);
    bar.style.height = count ? `max(2px, ${(100 * count) / tallest}%)` : "0";
    bar.style.borderBottomColor = `rgb(${colourOf(level).join()})`;
    return bar;
  });
  const what = dtype.includes("complex") ? "magnitudes " : "";
  const caption = `${what}from ${range[0]} to ${range[1]}${sampled ? " (bars: a sample)" : ""}`;
  const chart = element("div", { role: "img", ariaLabel: "histogram" }, ...bars);
  return element("figure", {}, chart, element("figcaption", {}, caption));
}
