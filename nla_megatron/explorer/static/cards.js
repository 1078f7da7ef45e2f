// A card for each selected token: its explanation, its scores, and what made them.

import { $, button, element, figure, fill, note, set, showWords, statusMark, words } from "./dom.js";
import { draftOf } from "./explaining.js";
import { marksOf } from "./marks.js";
import { isExplained, originOf } from "./provenance.js";
import { live, onChange, state } from "./state.js";
import { nameOf, selectOne, selected } from "./view.js";

/** Nobody scrolls through more, and drawing a whole text's would make each frame slow. */
const MOST_CARDS = 200;

const QUOTE_MEANING = "The score of a plain quote of the text's end, as long as this explanation.";

function card(index) {
  const { row, token } = state.view.records[index];
  const title = note(`${token === undefined ? "Row" : "Token"} ${row} `, element("code", {}, nameOf(index)));
  const score = element("span", { className: "note score" });
  const heading = element("div", { className: "row" }, button(title, () => selectOne(index)), score);
  const notes = ["flag", "origin"].map((name) => element("p", { className: `note ${name}` }));
  return element("article", { className: "card" }, heading, words({}), ...notes);
}

function scores({ cosine, shuffled_cosine: shuffled }, quote) {
  const meanings = live.server?.meanings ?? {};
  return [
    ["cosine", cosine, meanings.cosine],
    ["shuffled", shuffled, meanings.shuffled_cosine],
    ["quote", cosine == null ? null : quote, QUOTE_MEANING],
  ]
    .filter(([, value]) => value != null)
    .map(([name, value, title]) => element("span", { className: name, title }, `${name} ${figure(value)}`));
}

function flagOf({ outlier, n_raw_tokens: length }) {
  if (length === 1) {
    return "This is the first token. Models park their attention on it, so its vector says little about the text.";
  }
  return outlier ? "This vector is far longer or shorter than the others, so it may be misread." : "";
}

function paint(node, index) {
  const record = state.view.records[index];
  const [marks, draft] = [marksOf(index), draftOf(index)];
  showWords(node.querySelector(".words"), isExplained(record) ? record : (draft ?? {}), marks?.runs);
  const quote = marks?.quote?.cosine;
  const figures = [record.cosine, record.shuffled_cosine, quote];
  fill(node.querySelector(".score"), figures, () => scores(record, quote));
  set(node.querySelector(".flag"), { textContent: flagOf(record) });
  const origin = isExplained(record) ? originOf(record, index) : { words: draft ? "" : "Not explained." };
  fill(node.querySelector(".origin"), [origin.words, origin.isOld], () =>
    origin.isOld ? [statusMark("old"), " ", origin.words] : [origin.words],
  );
}

onChange(() => {
  const all = selected();
  const indices = all.slice(0, MOST_CARDS);
  $("hint").hidden = all.length > 0;
  fill($("cards"), [state.view, indices[0], indices.length], () => {
    document.querySelector("aside").scrollTop = 0;
    return indices.map(card);
  });
  indices.forEach((index, i) => paint($("cards").children[i], index));
  const textContent = `These are the first ${MOST_CARDS} of ${all.length}.`;
  set($("more-cards"), { textContent, hidden: all.length === indices.length });
});
