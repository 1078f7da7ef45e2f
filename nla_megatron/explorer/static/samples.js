// Several explanations of one token, the best first.

import { events } from "./api.js";
import { $, element, figure, fill, note, words } from "./dom.js";
import { edit } from "./editing.js";
import { sampling } from "./explaining.js";
import { scoreAnswers } from "./scoring.js";
import { live, onChange, state } from "./state.js";
import { focused, placeOf, viewTask } from "./view.js";

const COUNT = 5;
const task = viewTask();

$("sample").onclick = () => {
  const index = focused();
  const { source, records } = state.view;
  const fresh = Array.from({ length: COUNT }, () => ({ explanation: "", status: "writing" }));
  // At temperature 0 they would all be the same.
  const drawn = { ...sampling(), temperature: state.temperature || 1 };
  const body = { source, places: fresh.map(() => placeOf(index)), sampling: drawn };
  const record = records[index];
  record.samples = [...(record.samples ?? []), ...fresh];

  task.start(async (signal) => {
    try {
      for await (const turn of events("explain", body, signal)) {
        for (const { index: i, ...answer } of turn) Object.assign(fresh[i], answer);
      }
    } finally {
      record.samples = record.samples.filter((sample) => sample.status !== "writing");
    }
    if (!live.server.scores) return;
    await scoreAnswers(record.samples, index, signal);
    record.samples.sort((a, b) => b.cosine - a.cosine);
  });
};

function item(sample) {
  if (sample.cosine === undefined) return element("li", {}, words(sample));
  const use = element("button", { className: "quiet", title: "Copy to the edit" }, "Use");
  use.onclick = () => edit(sample.explanation);
  use.hidden = !live.server?.scores;
  return element("li", {}, note(figure(sample.cosine)), words(sample), use);
}

onChange(() => {
  const record = state.view?.records[focused()];
  const samples = record?.samples ?? [];
  $("sampling").hidden = !record;
  $("sample").disabled = task.isRunning || !state.view?.source;
  fill($("samples"), [JSON.stringify(samples), live.server], () => samples.map(item));
});
