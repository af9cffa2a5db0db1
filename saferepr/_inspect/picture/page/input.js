/* exported listenTo */

const LEAP = 10;

/**
 * The mouse and the keyboard.
 * @param {HeatMap} map
 * @param {(position: number[]) => void} select
 * @param {() => void} showNextMarked
 */
function listenTo(map, select, showNextMarked) {
  const { canvas } = map;
  /** @param {MouseEvent} event */
  const pointOf = (event) => [event.offsetX - RULER.left, event.offsetY - RULER.top];
  /** @param {MouseEvent} event */
  const under = (event) => {
    const [x, y] = pointOf(event);
    const [row, column] = [map.down.indexAt(y), map.across.indexAt(x)];
    const isInside =
      Math.min(x, y, row, column) >= 0 && row < map.down.size && column < map.across.size;
    return isInside ? map.positionOf(row, column) : undefined;
  };

  canvas.addEventListener("wheel", (event) => {
    // Until it is clicked, the wheel scrolls the notebook.
    if (!map.fetchTile && document.activeElement !== canvas) return;
    event.preventDefault();
    const [x, y] = pointOf(event);
    map.zoomTo(map.zoom * ZOOM_STEP ** (-event.deltaY / 200), x, y);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (event.buttons === 1) {
      map.isCentred = false;
      map.across.moveTo(map.across.start - event.movementX / map.across.cell);
      map.down.moveTo(map.down.start - event.movementY / map.down.cell);
      map.refresh();
    } else {
      void map.describe(under(event) ?? map.cursor);
    }
  });
  canvas.addEventListener("pointerleave", () => void map.describe(map.cursor));
  canvas.addEventListener("click", (event) => select(under(event) ?? map.cursor));
  canvas.addEventListener("keydown", (event) => {
    /** @type {(down: number, across: number) => () => void} */
    const moving = (down, across) => () => {
      const [row, column] = [map.down, map.across].map((side, n) => {
        const step = side.inView.step * (event.shiftKey ? LEAP : 1);
        return map.cursorOn(side) + [down, across][n] * step;
      });
      select(map.positionOf(row, column));
    };
    /** @type {Record<string, (() => void) | undefined>} */
    const actions = {
      ArrowUp: moving(-1, 0),
      ArrowDown: moving(1, 0),
      ArrowLeft: moving(0, -1),
      ArrowRight: moving(0, 1),
      "+": () => map.zoomTo(map.zoom * ZOOM_STEP),
      "=": () => map.zoomTo(map.zoom * ZOOM_STEP),
      "-": () => map.zoomTo(map.zoom / ZOOM_STEP),
      0: () => map.zoomTo(1),
      1: () => map.zoomTo(Infinity),
      n: showNextMarked,
    };
    const action = actions[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  });
  new ResizeObserver(() => map.refit()).observe(canvas);
}
