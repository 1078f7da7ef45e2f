// Nothing that a reader made disappears: what another view would replace is set aside.

import { Task } from "./api.js";
import { $, button, counted, element, fill, note, set } from "./dom.js";
import { workIn } from "./provenance.js";
import { changed, copyOf, onChange, shelf, state, tell } from "./state.js";
import { show } from "./view.js";

const EXCERPT_CHARACTERS = 80;

/** Whatever will change the view or the composer. There is one, so the last that was asked wins. */
export const loading = new Task();

const composerNow = () => ({ isChat: state.isChat, text: state.text, chat: state.chat });

/** A composer as it is, but for holding a view's `input`. */
export function composerWith(input, composer = composerNow()) {
  return input ? { ...composer, ...copyOf(input), isChat: Boolean(input.chat) } : composer;
}

/** Whether putting `next` in the composer would write over words that `kept` does not have. */
function overwrites(next, kept) {
  const text = (composer) => composer?.text?.trim() ?? "";
  const chat = (composer) => JSON.stringify(composer?.chat?.filter((t) => t.content.trim()) ?? []);
  return [text, chat].some((words) => ![null, next, kept].map(words).includes(words(state)));
}

/** Keep a copy of the composer, and of the view unless `view` is null. */
export function setAside(message, { view = state.view, composer = composerNow() } = {}) {
  const entry = copyOf({ view, composer, selection: view && state.selection });
  shelf.entries = [...shelf.entries, entry];
  tell(message, () => restore(entry));
}

/** Show `view` and `composer`, and set aside what they take the place of. */
export function replace(view, composer, message, selection = null) {
  // What a scan holds can be opened again, and browsing one would otherwise fill the shelf.
  const { scanned = 0, input } = state.view ?? {};
  const losesWork = view !== null && workIn(state.view) > scanned;
  if (losesWork || overwrites(composer, scanned ? input : null)) {
    setAside(message, { view: view && state.view });
  }
  Object.assign(state, composer);
  if (view) show(view, selection);
  changed();
}

function restore(entry) {
  loading.stop();
  tell("");
  forget(entry);
  const { view, composer, selection } = copyOf(entry);
  replace(view, composer, "It is back, and what it replaced is set aside.", selection);
}

function forget(entry) {
  shelf.entries = shelf.entries.filter((other) => other !== entry);
  changed();
}

function item(entry) {
  const { view, composer } = entry;
  const typed = composer.isChat ? composer.chat.map((t) => t.content).join(" / ") : composer.text;
  const text = [...(view?.cells.map((cell) => cell.text).join("") ?? typed)];
  const excerpt = text.slice(0, EXCERPT_CHARACTERS).join("");
  const about = [view ? counted(workIn(view), "result") : "Not read", view?.models.vectors.data];
  const bringBack = button("Bring back", () => {
    $("shelf").hidePopover();
    restore(entry);
  });
  const drop = button("Forget", () => {
    if (!confirm("Forget this work? That cannot be undone.")) return;
    forget(entry);
    tell("");
  }, "quiet");
  return element(
    "li",
    {},
    element("bdi", {}, excerpt, text.length > EXCERPT_CHARACTERS ? "…" : ""),
    element("div", { className: "row" }, note(about.filter(Boolean).join(" · ")), bringBack, drop),
  );
}

onChange(() => {
  const { entries } = shelf;
  set($("show-shelf"), { hidden: !entries.length, textContent: `Set aside (${entries.length})` });
  if (!entries.length) $("shelf").hidePopover();
  fill($("shelved"), [entries], () => entries.map(item).reverse());
});
