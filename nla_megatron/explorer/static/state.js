// All that a tab shows. It lives in the tab's own storage, so a reload keeps it and no other sees it.

const FORMAT_VERSION = 2;
const slot = (version) => `nla-megatron-explore-${version}`;
const SHELF_SLOT = `${slot(FORMAT_VERSION)}-shelf`;

const stored = (name) => JSON.parse(sessionStorage.getItem(name));

/** Version 1 recorded no makers, so its results are like those of a file that names none. */
function fromVersion1() {
  const old = stored(slot(1));
  if (old?.view) {
    const { source, models } = old.view;
    Object.assign(old.view, { input: null, makers: {} });
    if (source?.ids) models.vectors.id = source.subject;
  }
  return old;
}

export const emptyComposer = () => ({ isChat: false, text: "", chat: [{ role: "user", content: "" }] });

export const state = {
  ...emptyComposer(),
  temperature: 0,
  explanationTokens: 256,
  continuationTokens: 64,
  /** The text or file that was read: its `records`, their `cells`, and their vectors' `source`. */
  view: null,
  /** Indices of records. The `head` is the end that moves. */
  selection: null,
  search: "",
  wholeWords: false,
  pattern: "",
  question: "",
  strength: 1,
  after: "token",
  ...(stored(slot(FORMAT_VERSION)) ?? fromVersion1()),
};

/** Work that was set aside, the latest last. The list is replaced, and never changed. */
export const shelf = { entries: stored(SHELF_SLOT) ?? [] };

/** What a reload starts afresh. */
export const live = { server: null, message: "", undo: null, needsKey: false };

/** An answer that is still being written will get no further in a copy. */
export const frozen = (value) =>
  JSON.stringify(value, (name, v) => (v === "writing" && name.endsWith("status") ? "unfinished" : v));

export const copyOf = (value) => JSON.parse(frozen(value));

const painters = [];
let frame = null;
let timer = null;

export const onChange = (paint) => painters.push(paint);

export function changed() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    for (const paint of painters) paint();
  });
  timer ??= setTimeout(store, 1000);
}

/** Show a message. `undo` takes back what it tells of. */
export function tell(message, undo = null) {
  Object.assign(live, { message, undo });
  changed();
}

let storedEntries = shelf.entries;
let isTooLarge = false;

function fits(name, value) {
  try {
    sessionStorage.setItem(name, frozen(value));
    return true;
  } catch {
    return false;
  }
}

function store() {
  clearTimeout(timer);
  timer = null;
  sessionStorage.removeItem(slot(1));
  let isWhole = fits(slot(FORMAT_VERSION), state);
  if (!isWhole) {
    // What is shown comes first.
    sessionStorage.removeItem(SHELF_SLOT);
    storedEntries = null;
    isWhole = fits(slot(FORMAT_VERSION), state);
  }
  if (storedEntries !== shelf.entries && fits(SHELF_SLOT, shelf.entries)) {
    storedEntries = shelf.entries;
  }
  isWhole &&= storedEntries === shelf.entries;
  if (!isWhole && !isTooLarge) {
    const advice = "Save it, or forget some that was set aside.";
    tell(`This is more work than the browser keeps over a reload. ${advice}`, live.undo);
  }
  isTooLarge = !isWhole;
}

addEventListener("pagehide", store);
addEventListener("beforeunload", (event) => {
  store();
  if (isTooLarge) event.preventDefault();
});
