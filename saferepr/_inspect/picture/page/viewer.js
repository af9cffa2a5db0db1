/* exported showPicture, showStill */

const KEYS = "Wheel or + and - zoom, 0 fits, 1 shows numbers. Drag or arrow keys move.";

/**
 * Fills `root` with a picture and its controls. Without `fetchTile` its plane is fixed.
 * @param {HTMLElement} root
 * @param {Summary} summary
 * @param {FetchTile} [fetchTile]
 */
function showPicture(root, summary, fetchTile) {
  const { shape, marked } = summary;
  const readout = element("output", { ariaLive: "polite" });
  const canvas = element("canvas", { tabIndex: 0, ariaLabel: `Heat map. ${KEYS}` });
  const map = new HeatMap(canvas, summary, fetchTile, (text) => (readout.textContent = text));
  const dimensions = element("span", {});
  let nextMarked = 0;

  /** @param {number[]} position */
  const select = (position) => {
    map.select(position);
    dimensions.querySelectorAll("input").forEach((box) => {
      box.valueAsNumber = position[Number(box.name)];
    });
  };
  /** @type {HeatMap["choose"]} */
  const choose = (rows, columns, channels) => {
    const focused = document.activeElement?.ariaLabel;
    map.choose(rows, columns, channels);
    if (fetchTile) dimensions.replaceChildren(...dimensionControls(map, choose, select));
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
    map.zoomTo(Infinity);
  };
  const [rows, columns] = [null, null, ...shape.keys()].slice(-2);
  const asImage = element("input", { type: "checkbox" });
  asImage.onchange = () => {
    const [height, width] = [...shape.keys()].slice(-3).filter((axis) => axis !== summary.channels);
    if (asImage.checked) choose(height, width, summary.channels);
    else choose(rows, columns, null);
  };
  const controls = element(
    "nav",
    {},
    dimensions,
    fetchTile && summary.channels !== null ? element("label", {}, asImage, "Image") : "",
    element("button", { onclick: () => map.zoomTo(map.zoom * ZOOM_STEP) }, "Zoom in"),
    element("button", { onclick: () => map.zoomTo(map.zoom / ZOOM_STEP) }, "Zoom out"),
    element("button", { onclick: () => map.zoomTo(1) }, "Fit"),
    marked.length > 0 ? element("button", { onclick: showNextMarked }, "Next marked (n)") : "",
  );
  const help = element(
    "small",
    {},
    `${KEYS} Where a cell covers several values, it shows their mean.`,
  );
  root.classList.add("saferepr-picture");
  root.replaceChildren(headerOf(summary), controls, readout, canvas, help);
  choose(rows, columns, null);
  listenTo(map, select, showNextMarked);
  if (summary.bad > 0) showNextMarked();
  return map;
}

/**
 * A list for each side of the picture, and a box for the index of every other dimension.
 * @param {HeatMap} map
 * @param {HeatMap["choose"]} choose
 * @param {(position: number[]) => void} select
 */
function dimensionControls(map, choose, select) {
  const { shape } = map.summary;
  const axes = [map.down.axis, map.across.axis];
  const titles = shape.length < 2 || map.channels !== null ? [] : ["Rows", "Columns"];
  const lists = titles.map((title, side) => {
    const options = shape.map((size, axis) => new Option(`dim ${axis} (${size})`));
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
      if (!box.value || !box.checkValidity()) return;
      select(map.cursor.map((index, at) => (at === axis ? box.valueAsNumber : index)));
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
  map.zoomTo(Infinity);
}
