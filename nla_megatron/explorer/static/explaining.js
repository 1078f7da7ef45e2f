// Explaining the selected tokens, or all of them.

import { events } from "./api.js";
import { $, set } from "./dom.js";
import { canWrite, isExplained, isOld, placeOf, stamp, workIn } from "./provenance.js";
import { rescore } from "./scoring.js";
import { setAside } from "./shelf.js";
import { onChange, state, tell } from "./state.js";
import { emptied, onSelect, selected, show, viewTask } from "./view.js";

/** Scoring a view takes time from explaining it, so a long run is scored only this often. */
const RESCORE_MS = 2000;

const some = viewTask();
const all = viewTask();
/** The text so far of the selected tokens' explanations, by index. */
let drafts = new Map();

/** What stands in for an explanation that is being written. Only a finished one is kept. */
export const draftOf = (index) =>
  some.isRunning ? { explanation: drafts.get(index), status: "writing" } : null;

export const sampling = () => ({
  temperature: state.temperature,
  max_new_tokens: state.explanationTokens,
});

const unexplained = (indices) => indices.filter((i) => !isExplained(state.view.records[i]));

async function explain(indices, signal, unfinished) {
  const { source, records } = state.view;
  const body = { source, places: indices.map((index) => placeOf(index)), sampling: sampling() };
  const stamps = body.places.map((place) => stamp("verbalizer", place, body.sampling));
  let scoredAt = performance.now();
  try {
    for await (const turn of events("explain", body, signal)) {
      for (const { index, ...answer } of turn) {
        const [record, made] = [records[indices[index]], stamps[index]];
        if (answer.status === "writing") unfinished?.set(indices[index], answer.explanation);
        // A click may have got there first, and what is being read should not change.
        else if (!isExplained(record)) {
          Object.assign(record, answer, { made, temperature: made.temperature });
        }
      }
      if (performance.now() - scoredAt > RESCORE_MS) {
        rescore();
        scoredAt = performance.now();
      }
    }
  } finally {
    rescore();
  }
}

onSelect(() => {
  const indices = unexplained(selected());
  if (indices.length === 0 || !canWrite()) return some.stop();
  drafts = new Map();
  some.run((signal) => explain(indices, signal, drafts));
});

$("explain-all").onclick = () => {
  if (all.isRunning) return all.stop();
  if (isOld()) return tell("The models have changed, and their results are never mixed.");
  const indices = unexplained([...state.view.records.keys()]);
  all.start((signal) => explain(indices, signal));
};

$("clear").onclick = () => {
  setAside("The results are cleared.");
  show(emptied(state.view));
};

onChange(() => {
  if (!state.view) return;
  const { records, source } = state.view;
  const [value, max] = [records.filter(isExplained).length, records.length];
  const disabled = !all.isRunning && (value === max || !source);
  set($("explain-all"), { textContent: all.isRunning ? "Stop" : "Explain all", disabled });
  $("clear").hidden = all.isRunning || !canWrite() || workIn(state.view) === 0;
  set($("progress"), { max, value, hidden: !all.isRunning });
  set($("count"), { textContent: `${value} of ${max} explained` });
});
