// Scores, and their legend. Chance depends on the other tokens, so a view is scored as a whole.

import { result } from "./api.js";
import { $, counted, element, figure, fill, set } from "./dom.js";
import { canScore, editsOf, isExplained, isFinished, isScored, maker, placeOf } from "./provenance.js";
import { live, onChange, state } from "./state.js";
import { focused, onSelect, viewTask } from "./view.js";

const FIGURES = [
  ["cosine", "Cosine"],
  ["shuffled_cosine", "Shuffled"],
  ["fve", "FVE"],
];

const explained = ({ records }) => [...records.keys()].filter((i) => isExplained(records[i]));

/** Return the scores of `answers` as explanations of the records at `indices`. */
async function score(view, answers, indices, signal) {
  const claims = answers.map(({ explanation = "", status, layer }, i) => {
    return { place: placeOf(indices[i], view), explanation, status, layer };
  });
  const scored_by = maker("reconstructor", view);
  return { ...(await result("score", { source: view.source, claims }, signal)), scored_by };
}

/** A view's explanations only ever grow in number, so their count says if it is up to date. */
async function scoreExplanations(view, signal) {
  for (let indices; (indices = explained(view)).length !== (view.scoredCount ?? 0); ) {
    const records = indices.map((index) => view.records[index]);
    const { rows, shades, scored_by, ...whole } = await score(view, records, indices, signal);
    indices.forEach((index, i) => {
      Object.assign(records[i], rows[i], { scored_by });
      view.shades[index] = shades[i];
    });
    Object.assign(view, whole, { scoredCount: indices.length });
  }
}

/** Yield what lacks a score. An edit goes by itself, since it may be too long to have one. */
function* unscored({ records, source }) {
  for (const index of [focused() ?? 0, ...records.keys()]) {
    const record = records[index];
    const layers = record.layers?.filter(({ layer }) => source.ids && live.server.scored_layers.includes(layer));
    for (const group of [record.samples ?? [], layers ?? [], ...editsOf(record).map((e) => [e]).reverse()]) {
      const answers = group.filter((answer) => isFinished(answer) && !isScored(answer));
      if (answers.length) yield { index, answers };
    }
  }
}

async function scoreSamplesAndEdits(view, signal) {
  for (let next; (next = unscored(view).next().value); ) {
    const { index, answers } = next;
    const { rows, scored_by } = await score(view, answers, answers.map(() => index), signal);
    rows.forEach(({ cosine, mse }, i) => Object.assign(answers[i], { cosine, mse, scored_by }));
    const rank = (sample) => sample.cosine ?? -2;
    view.records[index].samples?.sort((a, b) => rank(b) - rank(a));
  }
}

const jobs = [scoreExplanations, scoreSamplesAndEdits].map((work) => ({ work, task: viewTask() }));

export const isScoring = () => jobs.some(({ task }) => task.isRunning);

/** Bring the view's scores up to date. The promise ends when they are, or cannot be. */
export function rescore() {
  const { view } = state;
  for (const job of canScore() ? jobs : []) {
    if (!job.task.isRunning) job.done = job.task.run((signal) => job.work(view, signal));
  }
  return Promise.all(jobs.map((job) => job.done));
}

onSelect(rescore);

function figureRows(figures) {
  return FIGURES.filter(([name]) => figures[name] != null).flatMap(([name, title]) => [
    element("dt", { id: `figure-${name}` }, `${title} `, element("b", {}, figure(figures[name]))),
    element("dd", {}, live.server?.meanings[name] ?? ""),
  ]);
}

onChange(() => {
  const { best = null, figures = {}, records = [] } = state.view ?? {};
  const count = records.filter((record) => record.cosine != null).length;
  $("legend").hidden = count === 0;
  $("legend").ariaBusy = isScoring();
  $("colours").hidden = best === null;
  $("no-colours").hidden = best !== null || isScoring();
  set($("colour-meaning"), { textContent: live.server?.meanings.colour ?? "" });
  set($("best"), { textContent: best === null ? "" : `+${best.toFixed(2)}` });
  $("summary").hidden = best === null || figures.cosine == null;
  const { outliers = 0 } = figures;
  const apart = outliers ? `, leaving out ${outliers} whose vector is unusual` : "";
  set($("summary-title"), { textContent: `Over ${counted(count - outliers, "token")}${apart}` });
  fill($("figures"), [JSON.stringify(figures), live.server], () => figureRows(figures));
});
