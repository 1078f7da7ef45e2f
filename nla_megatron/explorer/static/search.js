// Finding words in the explanations.

import { $, element, fill, set } from "./dom.js";
import { bind, onChange, state } from "./state.js";
import { nameOf, selectOne } from "./view.js";

const MOST_LISTED = 100;
const CONTEXT_CHARACTERS = 60;

/** Each record whose explanation holds the search's text, in either case, and where. */
export function matches() {
  const sought = state.search.trim();
  if (!sought || !state.view) return [];
  const pattern = new RegExp(sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu");
  return state.view.records
    .map(({ explanation = "" }, index) => ({ index, found: pattern.exec(explanation) }))
    .filter(({ found }) => found);
}

function line({ index, found }) {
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
  const name = element("code", {}, nameOf(index));
  return element("button", { onclick: () => selectOne(index) }, name, excerpt);
}

bind($("search"), "search");

onChange(() => {
  const all = matches();
  const listed = all.slice(0, MOST_LISTED);
  const count = all.length === 1 ? "1 explanation matches" : `${all.length} explanations match`;
  const more = all.length > listed.length ? `. These are the first ${MOST_LISTED}.` : "";
  $("found").hidden = !state.search.trim();
  set($("found-count"), { textContent: count + more });
  fill($("matches"), [state.view, state.search, all.length], () => listed.map(line));
});
