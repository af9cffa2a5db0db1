import assert from "node:assert/strict";
import { test } from "node:test";

import { failurePage, reportPage } from "../../src/report_page";

const MARKUP = `"><img src=x><a href='command:other'>`;

test("nothing that a fault file says becomes markup", () => {
  const location = { file: MARKUP, line: MARKUP as unknown as number, function: MARKUP };
  const shown = {
    diagnosis: { kind: MARKUP, user: location, after: null, before: null },
    culprit_now: location,
    headline: MARKUP,
    report: `saferepr: ${MARKUP}\n\n${MARKUP}`,
    frames: [{ location, when: MARKUP, variables: { [MARKUP]: MARKUP } }],
  };
  const html = reportPage(shown, MARKUP, String);
  assert.doesNotMatch(html + failurePage(MARKUP), /<img|href='/);
  assert.deepEqual(
    [...html.matchAll(/<a [^>]*href="command:([\w.]+)\?[^"]*">/g)].map((link) => link[1]),
    ["saferepr.replayFile", "saferepr.goToCulprit"],
  );
});

test("a file without a fault can be replayed, and has no culprit to go to", () => {
  const html = reportPage(
    { diagnosis: null, culprit_now: null, headline: null, report: null, frames: [] },
    "a",
    String,
  );
  assert.match(html, /Nothing was wrong[^]*Replay on CPU/);
  assert.doesNotMatch(html, /Go to culprit/);
});
