// Several explanations of one token, the best first.

import { events } from "./api.js";
import { $, element, fill, set } from "./dom.js";
import { candidate, editable } from "./editing.js";
import { sampling } from "./explaining.js";
import { canWrite, originOf, placeOf, stamp } from "./provenance.js";
import { rescore } from "./scoring.js";
import { onChange, state } from "./state.js";
import { focused, focusedRecord, viewTask } from "./view.js";

const COUNT = 5;
const task = viewTask();

function sample() {
  const [record, place] = [focusedRecord(), placeOf(focused())];
  // At temperature 0 they would all be the same.
  const drawn = { ...sampling(), temperature: state.temperature || 1 };
  const fresh = Array.from({ length: COUNT }, () => ({ made: stamp("verbalizer", place, drawn) }));
  const body = { source: state.view.source, places: fresh.map(() => place), sampling: drawn };
  task.start(async (signal) => {
    try {
      for await (const turn of events("explain", body, signal)) {
        for (const { index, ...answer } of turn) {
          if (!fresh[index].status) (record.samples ??= []).push(fresh[index]);
          Object.assign(fresh[index], answer);
        }
      }
    } finally {
      for (const each of fresh) if (each.status === "writing") each.status = "unfinished";
      rescore();
    }
  });
}

/** What made a sample is said under the last of those that it made in a row. */
function items(samples, origins) {
  return samples.map((each, i) => {
    const origin = element("p", { className: "note origin" }, origins[i]);
    return origins[i] === origins[i + 1] ? candidate(each) : candidate(each, origin);
  });
}

$("sample").onclick = () => (task.isRunning ? task.stop() : sample());

onChange(() => {
  const record = focusedRecord();
  const samples = record?.samples ?? [];
  const origins = samples.map((each) => originOf(each, focused()).words);
  $("sampling").hidden = !record || !(canWrite() || samples.length);
  set($("sample"), { textContent: task.isRunning ? "Stop" : `Sample ${COUNT}`, hidden: !canWrite() });
  const inputs = [JSON.stringify([samples, origins]), editable()];
  fill($("samples"), inputs, () => items(samples, origins));
});
