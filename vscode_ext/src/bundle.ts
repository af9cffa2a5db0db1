/** The copy of saferepr and its dependencies that `build` puts into the extension. */

import * as path from "node:path";

export const BUNDLE = path.resolve(__dirname, "..", "..", "bundle");
export const PLUGIN_FOLDER = path.join(BUNDLE, "saferepr", "_ide");
export const PICTURE_FOLDER = path.join(BUNDLE, "saferepr", "_inspect", "picture", "page");
export const PROGRAM = path.join(BUNDLE, "saferepr", "__main__.py");
