// Finding words in the explanations, the samples, the edits and an oracle's answers.

import { bind } from "./controls.js";
import { $, button, counted, element, fill, note, set } from "./dom.js";
import { answersOf } from "./provenance.js";
import { onChange, state } from "./state.js";
import { nameOf, selectOne } from "./view.js";

const MOST_LISTED = 100;
const CONTEXT_CHARACTERS = 60;
/** Chinese and Japanese put no space between words, so none of their characters is inside one. */
const LETTER = String.raw`[[\p{L}\p{N}\p{M}]--[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}]]`;

/** The indices of the records that matched, as of this frame. */
export let matching = new Set();

function patternOf(sought) {
  const text = sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const edge = `(?:(?<!${LETTER})|(?!${LETTER}))`;
  return new RegExp(state.wholeWords ? `${edge}${text}${edge}` : text, "iv");
}

function kindOf(answer, record) {
  if (answer === record) return "";
  if (record.samples?.includes(answer)) return "sample";
  if ("layer" in answer) return `block ${answer.layer}`;
  return "question" in answer ? "answer" : "edit";
}

/** Each answer that holds the search's text, in either case, and where. */
function matches() {
  const sought = state.search.trim();
  if (!sought || !state.view) return [];
  const pattern = patternOf(sought);
  return state.view.records.flatMap((record, index) =>
    answersOf(record).flatMap((answer) => {
      const found = pattern.exec(answer.explanation ?? "");
      return found ? [{ index, found, kind: kindOf(answer, record) }] : [];
    }),
  );
}

function line({ index, found, kind }) {
  const before = [...found.input.slice(0, found.index)];
  const after = [...found.input.slice(found.index + found[0].length)];
  const excerpt = element(
    "bdi",
    {},
    before.length > CONTEXT_CHARACTERS ? "…" : "",
    before.slice(-CONTEXT_CHARACTERS).join(""),
    element("mark", {}, found[0]),
    after.slice(0, CONTEXT_CHARACTERS).join(""),
    after.length > CONTEXT_CHARACTERS ? "…" : "",
  );
  const made = button(element("code", {}, nameOf(index)), () => selectOne(index));
  made.append(excerpt, note(kind));
  return made;
}

bind($("search"), "search");
bind($("whole-words"), "wholeWords");

onChange(() => {
  const all = matches();
  const listed = all.slice(0, MOST_LISTED);
  const isSearching = state.search.trim() !== "";
  matching = new Set(all.map((match) => match.index));
  const count = `${counted(all.length, "match", "matches")} at ${counted(matching.size, "token")}`;
  set($("found-count"), { textContent: isSearching ? (all.length ? count : "No match") : "" });
  $("found").hidden = !all.length;
  const textContent = `These are the first ${MOST_LISTED}.`;
  set($("more-matches"), { textContent, hidden: all.length === listed.length });
  const texts = listed.flatMap(({ index, found }) => [index, found.index, found.input]);
  fill($("matches"), [state.view, state.search, ...texts], () => listed.map(line));
});
