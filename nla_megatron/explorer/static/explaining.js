// Explaining the selected tokens, or all, and the cards in which their explanations appear.

import { events } from "./api.js";
import { $, element, figure, fill, note, set, showWords, words } from "./dom.js";
import { rescore } from "./scoring.js";
import { onChange, state } from "./state.js";
import {
  isExplained,
  nameOf,
  onSelect,
  placeOf,
  selectOne,
  selected,
  show,
  viewTask,
} from "./view.js";

/** Scoring a view takes time from explaining it, so a long run is scored only this often. */
const RESCORE_MS = 2000;

const some = viewTask();
const all = viewTask();
/** The text so far of the selected tokens' explanations, by index. */
let drafts = new Map();

export const sampling = () => ({
  temperature: state.temperature,
  max_new_tokens: state.explanationTokens,
});

const unexplained = (indices) => indices.filter((i) => !isExplained(state.view.records[i]));

async function explain(indices, signal, unfinished) {
  const { source, records } = state.view;
  const body = { source, places: indices.map(placeOf), sampling: sampling() };
  let scoredAt = performance.now();
  try {
    for await (const turn of events("explain", body, signal)) {
      for (const { index, ...answer } of turn) {
        const record = records[indices[index]];
        if (answer.status === "writing") unfinished?.set(indices[index], answer.explanation);
        // A click may have got there first, and what is being read should not change.
        else if (!isExplained(record)) {
          Object.assign(record, answer, { temperature: body.sampling.temperature });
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
  if (indices.length === 0 || !state.view.source) return some.stop();
  drafts = new Map();
  some.start((signal) => explain(indices, signal, drafts));
});

$("explain-all").onclick = () => {
  if (all.isRunning) return all.stop();
  const indices = unexplained([...state.view.records.keys()]);
  all.start((signal) => explain(indices, signal));
};

$("clear").onclick = () => {
  const { source, cells, models, prompt_length } = state.view;
  const records = state.view.records.map(
    ({ explanation, status, cosine, shuffled_cosine, mse, temperature, ...rest }) => rest,
  );
  show({ source, cells, models, prompt_length, records, shades: records.map(() => null) });
};

function card(index) {
  const { row, token } = state.view.records[index];
  const name = element("code", {}, nameOf(index));
  const title = note(`${token === undefined ? "Row" : "Token"} ${row} `, name);
  const choose = element("button", { onclick: () => selectOne(index) }, title);
  const score = element("span", { className: "note score" });
  const heading = element("div", { className: "row" }, choose, score);
  return element("article", { className: "card" }, heading, words({}));
}

function paintCard(node, index) {
  const record = state.view.records[index];
  const draft = some.isRunning ? { explanation: drafts.get(index), status: "writing" } : {};
  showWords(node.querySelector(".words"), isExplained(record) ? record : draft);
  const { cosine, shuffled_cosine: shuffled } = record;
  const beside = shuffled == null ? "" : ` · shuffled ${figure(shuffled)}`;
  const textContent = cosine == null ? "" : `cosine ${figure(cosine)}${beside}`;
  set(node.querySelector(".score"), { textContent });
}

onChange(() => {
  const indices = selected();
  $("hint").hidden = indices.length > 0;
  fill($("cards"), [state.view, indices[0], indices.length], () => indices.map(card));
  indices.forEach((index, i) => paintCard($("cards").children[i], index));
  if (!state.view) return;

  const { records, source } = state.view;
  const [value, max] = [records.filter(isExplained).length, records.length];
  const disabled = !all.isRunning && (value === max || !source);
  set($("explain-all"), { textContent: all.isRunning ? "Stop" : "Explain all", disabled });
  $("clear").hidden = value === 0 || all.isRunning || !source;
  set($("progress"), { max, value, hidden: !all.isRunning });
  set($("count"), { textContent: `${value} of ${max} explained` });
});
