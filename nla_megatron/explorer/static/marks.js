// What to believe in the selected token's explanation. It follows from the view, and is not stored.

import { result } from "./api.js";
import { $, element, figure, fill, signed } from "./dom.js";
import { canWrite, isExplained, isFinished, placeOf } from "./provenance.js";
import { live, onChange, state } from "./state.js";
import { focused, focusedRecord, onSelect, textUpTo, viewTask } from "./view.js";

const task = viewTask();
/** What the last request was about, and each record's last reply. */
let asked = [];
const found = new WeakMap();

export function marksOf(index) {
  const marks = index === focused() ? found.get(focusedRecord()) : null;
  return marks?.server === live.server ? marks : null;
}

function request(record, index) {
  const { server } = live;
  const samples = (record.samples ?? []).filter(isFinished).map((s) => s.explanation ?? "");
  const isSampling = record.samples?.some((sample) => sample.status === "writing");
  const about = [record, server, samples.length];
  if (about.every((part, i) => part === asked[i]) || (isSampling && record === asked[0])) return;
  asked = about;
  if (marksOf(index)?.samples === samples.length) return task.stop();
  const { explanation } = record;
  const source = canWrite() ? state.view.source : null;
  const body = { source, place: placeOf(index), explanation, text: textUpTo(index), samples };
  task.run(async (signal) => {
    const marks = await result("marks", body, signal);
    found.set(record, { ...marks, server, samples: samples.length, hasText: Boolean(body.text) });
  });
}

function detailLines({ details, hasText }) {
  if (!hasText) return [["This row has no text, so its names and numbers cannot be looked up."]];
  const listed = (verdict) => {
    const texts = new Set(details.filter((d) => d.verdict === verdict).map((d) => d.text));
    const items = [...texts].map((text) => element("bdi", { className: verdict }, text));
    return items.flatMap((item, i) => [item, i < items.length - 1 ? ", " : "."]);
  };
  const lines = [
    ["Not in the text up to here: ", ...listed("unsupported")],
    ["Not in the text, but the model would write it next: ", ...listed("predicted")],
    ["In the text: ", ...listed("supported")],
  ].filter((line) => line.length > 1);
  return lines.length ? lines : [["It has no names, numbers or quotations to look up in the text."]];
}

function quoteLines({ quote }, { cosine }) {
  if (!quote || cosine == null) return [];
  const verdict = cosine > quote.cosine ? "better" : "no better";
  const scores = `${figure(cosine)} against ${figure(quote.cosine)}`;
  return [[`It scores ${verdict} than a quote of the text's end, of the same length: ${scores}.`]];
}

function sentenceRows({ sentences, samples }) {
  const cell = (className, text) => element("td", { className }, text);
  return sentences.map(({ text, adds, shared_by: count }) =>
    element(
      "tr",
      { className: samples && !count ? "alone" : "" },
      cell("words", text.trim()),
      cell("adds", adds === undefined ? "" : signed(adds)),
      cell("shared", samples ? `${count} of ${samples}` : ""),
    ),
  );
}

// So that a click tries again after an error.
onSelect(() => (asked = []));

onChange(() => {
  const [record, index] = [focusedRecord(), focused()];
  const hasWords = Boolean(live.server && record && isExplained(record) && record.explanation);
  if (hasWords) request(record, index);
  const marks = hasWords ? marksOf(index) : null;
  $("trust").hidden = !hasWords;
  $("trust").ariaBusy = hasWords && task.isRunning;
  $("checking").hidden = Boolean(marks) || !task.isRunning;
  fill($("findings"), [marks, record?.cosine], () => {
    const lines = marks ? [...detailLines(marks), ...quoteLines(marks, record)] : [];
    return lines.map((line) => element("li", {}, ...line));
  });
  const isScored = marks?.sentences[0].adds !== undefined;
  $("sentences").hidden = !isScored && !marks?.samples;
  for (const node of document.querySelectorAll(".if-scored")) node.hidden = !isScored;
  for (const node of document.querySelectorAll(".if-sampled")) node.hidden = !marks?.samples;
  $("sample-advice").hidden = !marks || marks.samples > 0 || !canWrite();
  fill($("sentence-rows"), [marks], () => (marks ? sentenceRows(marks) : []));
});
