/* exported showPicture, showStill */

const KEYS = "Wheel or + and - zoom, 0 fits, 1 shows numbers. Drag or arrow keys move.";
/** @type {[Scaling, string][]} */
const SCALINGS = [
  ["auto", "Clip outliers"],
  ["full", "Full range"],
  ["log", "Log scale"],
];

/**
 * Fills `root` with a picture and its controls. Without `fetchTile` its plane is fixed.
 * @param {HTMLElement} root
 * @param {Summary} summary
 * @param {FetchTile} [fetchTile]
 * @param {HeatMap} [earlier] the same picture before its tensor was read again
 */
function showPicture(root, summary, fetchTile, earlier) {
  const { shape, marked } = summary;
  const readout = element("output", { ariaLive: "polite" });
  const canvas = element("canvas", { tabIndex: 0, ariaLabel: `Heat map. ${KEYS}` });
  const legend = element("footer", {});
  const map = new HeatMap(
    canvas,
    summary,
    fetchTile,
    (text) => (readout.textContent = text),
    legend,
  );
  const dimensions = element("span", {});
  const refusal = element("p", { role: "alert" });
  let nextMarked = 0;

  /** @param {number[]} position */
  const select = (position) => {
    map.select(position);
    refusal.textContent = "";
    dimensions.querySelectorAll("input").forEach((box) => {
      box.valueAsNumber = position[Number(box.name)];
    });
  };
  /** @type {HeatMap["choose"]} */
  const choose = (rows, columns, channels) => {
    const focused = document.activeElement?.ariaLabel;
    map.choose(rows, columns, channels);
    if (fetchTile) dimensions.replaceChildren(...dimensionControls(map, choose, select, refusal));
    dimensions
      .querySelectorAll("select")
      .forEach((list) => list.ariaLabel === focused && list.focus());
    select(map.cursor);
  };
  const reachable = marked.filter(
    (at) => fetchTile ?? at.slice(0, -2).every((index, axis) => index === marked[0][axis]),
  );
  const showNextMarked = () => {
    if (reachable.length === 0) return;
    select(reachable[nextMarked++ % reachable.length]);
    map.closeIn();
  };
  const [rows, columns] = [null, null, ...shape.keys()].slice(-2);
  const asImage = element("input", { type: "checkbox" });
  asImage.onchange = () => {
    const [height, width] = [...shape.keys()].slice(-3).filter((axis) => axis !== summary.channels);
    if (asImage.checked) choose(height, width, summary.channels);
    else choose(rows, columns, null);
  };
  const scalings = element("select", { ariaLabel: "Scale" });
  scalings.append(...SCALINGS.map(([value, text]) => new Option(text, value)));
  scalings.onchange = () => map.scaleBy(SCALINGS[scalings.selectedIndex][0]);
  /** @type {(text: string, title: string, onclick: () => void) => HTMLElement} */
  const button = (text, title, onclick) =>
    element("button", { title, ariaLabel: title, onclick }, text);
  const help = `${KEYS} Where a cell covers several values, it shows their mean.`;
  const controls = element(
    "nav",
    {},
    dimensions,
    fetchTile && summary.channels !== null ? element("label", {}, asImage, "Image") : "",
    fetchTile ? scalings : "",
    button("+", "Zoom in", () => map.zoomTo(map.zoom * ZOOM_STEP)),
    button("\u2212", "Zoom out", () => map.zoomTo(map.zoom / ZOOM_STEP)),
    button("Fit", "Fit the whole plane", () => map.zoomTo(1)),
    marked.length > 0 ? button("Next", "Next marked element (n)", showNextMarked) : "",
  );
  root.classList.add("saferepr-picture");
  const header = headerOf(summary);
  header.append(button("?", help, () => (readout.textContent = help)));
  root.replaceChildren(header, controls, refusal, readout, canvas, legend);
  listenTo(map, select, showNextMarked);
  if (earlier?.cursor.length === shape.length) {
    scalings.value = map.scaling = earlier.scaling;
    asImage.checked = earlier.channels !== null && earlier.channels === summary.channels;
    map.cursor = earlier.cursor.map((index, axis) => Math.min(index, shape[axis] - 1));
    choose(earlier.down.axis, earlier.across.axis, asImage.checked ? summary.channels : null);
    map.lookAs(earlier);
  } else {
    choose(rows, columns, null);
    if (summary.bad > 0) showNextMarked();
  }
  return map;
}

/**
 * A list for each side of the picture, and a box for the index of every other dimension.
 * @param {HeatMap} map
 * @param {HeatMap["choose"]} choose
 * @param {(position: number[]) => void} select
 * @param {HTMLElement} refusal
 */
function dimensionControls(map, choose, select, refusal) {
  const { shape } = map.summary;
  const axes = [map.down.axis, map.across.axis];
  const titles = shape.length < 2 || map.channels !== null ? [] : ["Rows", "Columns"];
  const lists = titles.map((title, side) => {
    const options = shape.map((size, axis) => new Option(`dim ${axis}`));
    const list = element("select", { ariaLabel: title }, ...options);
    list.selectedIndex = axes[side] ?? 0;
    list.onchange = () => {
      const other = axes[1 - side] === list.selectedIndex ? axes[side] : axes[1 - side];
      if (side === 0) choose(list.selectedIndex, other, null);
      else choose(other, list.selectedIndex, null);
    };
    return element("label", {}, title, list);
  });
  const boxes = shape.flatMap((size, axis) => {
    if ([...axes, map.channels].includes(axis)) return [];
    const box = element("input", {
      type: "number",
      name: String(axis),
      min: "0",
      max: String(size - 1),
    });
    box.oninput = () => {
      if (box.value && box.checkValidity()) {
        select(map.cursor.map((index, at) => (at === axis ? box.valueAsNumber : index)));
      } else {
        const range = `dim ${axis} has the indices 0 to ${size - 1}`;
        refusal.textContent = `${range}; the picture still shows ${map.cursor[axis]}.`;
      }
    };
    return [element("label", {}, `dim ${axis} at`, box, `of ${size}`)];
  });
  return [...lists, ...boxes];
}

/**
 * For a notebook, whose tiles come with the page.
 * @param {HTMLElement} root
 * @param {Summary} summary
 * @param {Tile[]} tiles
 */
function showStill(root, summary, tiles) {
  const map = showPicture(root, summary);
  const { rows } = tiles[0].window;
  map.canvas.style.height = `${Math.min(240, rows.stop * ROW_PIXELS + RULER.top + 2)}px`;
  map.layers = tiles.map((tile) => new Layer(tile));
  map.select(tiles[0].window.indices);
  map.closeIn();
}
