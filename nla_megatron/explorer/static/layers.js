// With a pair for several layers: one token's explanations, from the first block to the last.

import { events } from "./api.js";
import { $, element, figure, fill, set, words } from "./dom.js";
import { sampling } from "./explaining.js";
import { canWrite, originOf, placeOf, stamp } from "./provenance.js";
import { rescore } from "./scoring.js";
import { live, onChange, state } from "./state.js";
import { focused, focusedRecord, viewTask } from "./view.js";

const task = viewTask();
/** The record that is being explained, and the text so far at each block. Only finished ones are kept. */
let writing = { record: null, drafts: new Map() };

const byLayer = (a, b) => a.layer - b.layer;

/** The blocks that the server could still explain this record at. A file's own vectors are of one. */
function missing(record) {
  if (!canWrite() || !state.view.source.ids) return [];
  return live.server.layers.filter((layer) => !record.layers?.some((each) => each.layer === layer));
}

function explain() {
  const [record, place] = [focusedRecord(), placeOf(focused())];
  const [layers, drafts] = [missing(record), new Map()];
  const body = { source: state.view.source, places: layers.map(() => place), layers, sampling: sampling() };
  const made = stamp("verbalizer", place, body.sampling);
  writing = { record, drafts };
  task.start(async (signal) => {
    try {
      for await (const turn of events("explain", body, signal)) {
        for (const { index, ...answer } of turn) {
          const found = { layer: layers[index], ...answer, made };
          drafts.delete(index);
          if (answer.status === "writing") drafts.set(index, found);
          else record.layers = [...(record.layers ?? []), found].sort(byLayer);
        }
      }
    } finally {
      rescore();
    }
  });
}

/** What made an explanation is said under the last of those that it made in a row. */
function items(answers, origins) {
  return answers.map((answer, i) => {
    const label = element("span", { className: "note block" }, `Block ${answer.layer}`);
    const origin = origins[i] === origins[i + 1] ? [] : [element("p", { className: "note origin" }, origins[i])];
    const score = element("span", { className: "note cosine", title: "cosine" }, figure(answer.cosine));
    return element("li", {}, label, element("div", {}, words(answer), ...origin), score);
  });
}

$("explain-layers").onclick = () => (task.isRunning ? task.stop() : explain());

onChange(() => {
  const record = focusedRecord();
  const drafts = task.isRunning && writing.record === record ? writing.drafts.values() : [];
  const answers = [...(record?.layers ?? []), ...drafts].sort(byLayer);
  const canAdd = Boolean(record) && missing(record).length > 0;
  $("layering").hidden = !canAdd && !answers.length;
  const textContent = task.isRunning ? "Stop" : "Explain at every block";
  set($("explain-layers"), { textContent, hidden: !canAdd && !task.isRunning });
  const origins = answers.map((answer) => originOf(answer, focused()).words);
  fill($("layers"), [JSON.stringify([answers, origins])], () => items(answers, origins));
});
