// Scores, and their legend. Chance depends on the other tokens, so a view is scored as a whole.

import { result } from "./api.js";
import { $, set } from "./dom.js";
import { live, onChange, state } from "./state.js";
import { isExplained, placeOf, viewTask } from "./view.js";

const scoring = viewTask();
let latest = Promise.resolve();

const explained = ({ records }) => [...records.keys()].filter((i) => isExplained(records[i]));

/** A view's explanations only ever grow in number. */
const isStale = (view) => explained(view).length !== (view.scoredCount ?? 0);

async function scoreView(view, signal) {
  const indices = explained(view);
  const claims = indices.map((index) => {
    const { explanation, status } = view.records[index];
    return { place: placeOf(index), explanation, status };
  });
  const { rows, shades, ...whole } = await result("score", { source: view.source, claims }, signal);
  indices.forEach((index, i) => {
    Object.assign(view.records[index], rows[i]);
    view.shades[index] = shades[i];
  });
  Object.assign(view, whole, { scoredCount: indices.length });
}

/** Bring the view's scores up to date. The promise ends when they are, or cannot be. */
export function rescore() {
  const { view } = state;
  if (live.server?.scores && view?.source && !scoring.isRunning) {
    latest = scoring.run(async (signal) => {
      while (isStale(view)) await scoreView(view, signal);
    });
  }
  return latest;
}

/** Give each of `answers` its score as an explanation of the record at `index`. */
export async function scoreAnswers(answers, index, signal) {
  const claims = answers.map(({ explanation }) => ({ place: placeOf(index), explanation }));
  const { rows } = await result("score", { source: state.view.source, claims }, signal);
  rows.forEach(({ cosine, mse }, i) => Object.assign(answers[i], { cosine, mse }));
}

onChange(() => {
  const { best = null, words = "" } = state.view ?? {};
  $("legend").hidden = best === null;
  $("legend").ariaBusy = scoring.isRunning;
  set($("best"), { textContent: `+${best?.toFixed(2)}` });
  set($("figures"), { textContent: words });
});
