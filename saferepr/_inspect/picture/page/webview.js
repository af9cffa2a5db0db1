/* exported connectToEditor */

/**
 * In VS Code, the extension passes each request on to the paused program.
 * @param {HTMLElement} root
 */
function connectToEditor(root) {
  const editor = acquireVsCodeApi();
  /** @type {Map<number, {resolve: (tile: Tile) => void, reject: (error: Error) => void}>} */
  const waiting = new Map();
  const notice = element("p", { role: "status" }, "Reading the tensor…");
  let requests = 0;
  /** @type {HeatMap | undefined} */
  let map;
  /** @type {FetchTile} */
  const fetchTile = (window) =>
    new Promise((resolve, reject) => {
      waiting.set(++requests, { resolve, reject });
      editor.postMessage({ request: requests, window });
    });
  root.before(notice);
  addEventListener("message", ({ data }) => {
    if (data.request) {
      const { resolve, reject } = waiting.get(data.request) ?? {};
      waiting.delete(data.request);
      if (data.tile) resolve?.(data.tile);
      else reject?.(new Error(data.failure));
      return;
    }
    notice.textContent = data.notice ?? "";
    if (!data.summary) return;
    map = showPicture(root, data.summary, fetchTile, map);
    if (document.hasFocus()) map.canvas.focus();
  });
  editor.postMessage({});
}
