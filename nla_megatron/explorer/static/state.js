// All that a tab shows. It lives in the tab's own storage, so a reload keeps it and no other sees it.

const FORMAT_VERSION = 1;
const SLOT = `nla-megatron-explore-${FORMAT_VERSION}`;

export const state = {
  isChat: false,
  text: "",
  chat: [{ role: "user", content: "" }],
  temperature: 0,
  explanationTokens: 256,
  continuationTokens: 64,
  /** The text or file that was read: its `records`, their `cells`, and their vectors' `source`. */
  view: null,
  /** Indices of records. The `head` is the end that moves. */
  selection: null,
  search: "",
  question: "",
  strength: 1,
  after: "token",
  ...JSON.parse(sessionStorage.getItem(SLOT)),
};

/** What a reload starts afresh. */
export const live = { server: null, message: "", needsKey: false };

/** An answer that is still being written will get no further in a copy. */
export const frozen = (value) =>
  JSON.stringify(value, (name, v) => (name === "status" && v === "writing" ? "cut_off" : v));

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

export function tell(message) {
  live.message = message;
  changed();
}

/** Keep a control and `state[name]` equal. A number counts only while it is valid. */
export function bind(control, name) {
  control.value = state[name];
  control.addEventListener("input", () => {
    if (control.type !== "number") state[name] = control.value;
    else if (control.value && control.validity.valid) state[name] = control.valueAsNumber;
    changed();
  });
}

let isTooLarge = false;

function store() {
  timer = null;
  try {
    sessionStorage.setItem(SLOT, frozen(state));
    isTooLarge = false;
  } catch {
    if (!isTooLarge) tell("This is more than the browser keeps over a reload. Save it first.");
    isTooLarge = true;
  }
}

addEventListener("pagehide", store);
addEventListener("beforeunload", (event) => isTooLarge && event.preventDefault());
