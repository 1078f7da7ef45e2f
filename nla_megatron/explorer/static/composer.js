// The text or chat that is being written, the model's answer to it, and reading it.

import { events, result } from "./api.js";
import { bind } from "./controls.js";
import { $, button, element, fill, set, statusMark } from "./dom.js";
import { contextAt, isOld, placeOf, workIn } from "./provenance.js";
import { composerWith, loading, setAside } from "./shelf.js";
import { changed, copyOf, live, onChange, state } from "./state.js";
import { show } from "./view.js";

const ROLES = ["system", "user", "assistant"];
const EXAMPLE = "The Eiffel Tower opened in 1889, and for 41 years it was the tallest building in the";

const isChat = () => state.isChat && live.server?.chats;
const input = () => copyOf(isChat() ? { chat: state.chat } : { text: state.text });
const isOpen = (turn) => turn?.role === "assistant" && ["cut_off", "unfinished"].includes(turn.status);
const lastTurn = () => state.chat.findLast((turn) => turn.content.trim());

export const continuation = () => ({
  temperature: state.temperature,
  max_new_tokens: state.continuationTokens,
});

/** `keepsWork` is false to start afresh, with nothing that the view before had. */
export function read(body = input(), keepsWork = true) {
  loading.start(async (signal) => {
    const view = await result("read", body, signal);
    const old = state.view;
    const kept = keepsWork && old ? inheriting(view, old) : view;
    if (workIn(kept) < workIn(old)) {
      const cause = isOld(old) ? "The models have changed" : "The text has changed";
      setAside(`${cause}, so the earlier work is set aside.`, { composer: composerWith(old.input) });
    }
    show(kept);
    requestAnimationFrame(() => $("text").focus({ preventScroll: true })); // once it is drawn
  }, "reading");
}

/** A vector depends only on the tokens up to its own, so a common start keeps its results. */
function inheriting(view, old) {
  if (!old.source?.ids || old.source.subject !== view.source.subject) return view;
  const contextOf = (each, index) => contextAt(placeOf(index, each), each);
  const { records, makers, shades, best, figures, words, scoredCount } = copyOf(old);
  const byContext = new Map(records.map((record, index) => [contextOf(old, index), record]));
  const heir = {
    ...view,
    makers,
    records: view.records.map((own, index) => ({ ...byContext.get(contextOf(view, index)), ...own })),
  };
  if (workIn(heir) === workIn(old)) {
    heir.shades = heir.records.map((_, index) => shades[index] ?? null);
    return { ...heir, best, figures, words, scoredCount };
  }
  // Chance was taken over tokens that are gone.
  for (const record of heir.records) delete record.shuffled_cosine;
  // A part of an old view would only keep the new text from being explained.
  return isOld(old) ? view : heir;
}

/** The answer becomes part of the input, where it can be changed or replied to. */
function answer() {
  const body = { ...input(), sampling: continuation() };
  const turn = body.chat && isOpen(lastTurn()) ? lastTurn() : { role: "assistant", content: "" };
  const start = turn.content;
  loading.start(async (signal) => {
    try {
      for await (const { text, status } of events("answer", body, signal)) {
        if (body.chat) {
          Object.assign(turn, { content: start + text, status });
          if (!state.chat.includes(turn)) state.chat.push(turn);
        } else {
          state.text = body.text + text;
        }
      }
    } finally {
      if (turn.status === "writing") turn.status = "unfinished";
    }
    read();
  }, "answering");
}

function turnRow(turn) {
  const roles = new Set([...ROLES, turn.role]);
  const options = [...roles].map((role) => new Option(role, role, false, role === turn.role));
  const role = element("select", { ariaLabel: "Role" }, ...options);
  const content = element("textarea", { ariaLabel: "Message", dir: "auto", rows: 2 });
  role.oninput = content.oninput = () => {
    Object.assign(turn, { role: role.value, content: content.value });
    changed();
  };
  const remove = button("×", () => {
    loading.stop();
    if (turn.content.trim()) setAside("The turn is removed.", { view: null });
    state.chat = state.chat.filter((other) => other !== turn);
    changed();
  }, "quiet");
  remove.ariaLabel = "Remove this turn";
  const ending = element("p", { className: "note ending" });
  return element("div", { className: "turn" }, role, content, remove, ending);
}

function paintTurn(row, turn, readOnly) {
  set(row.querySelector("textarea"), { value: turn.content, readOnly });
  const ending = row.querySelector(".ending");
  ending.hidden = !isOpen(turn);
  const isLast = turn === lastTurn();
  const meaning = isLast ? "so it is read with no end token" : "but the turn after it does";
  fill(ending, [turn.status, isLast], () => [
    statusMark(turn.status),
    ` The model did not end this answer, ${meaning}.`,
  ]);
}

bind($("input"), "text");
$("answer").onclick = () => (loading.doing === "answering" ? loading.stop() : answer());
$("example").onclick = () => {
  Object.assign(state, { isChat: false, text: EXAMPLE });
  read();
};
$("kinds").oninput = () => {
  state.isChat = $("as-chat").checked;
  changed();
};
$("add-turn").onclick = () => {
  state.chat.push({ role: state.chat.at(-1)?.role === "user" ? "assistant" : "user", content: "" });
  changed();
};
$("composer").onsubmit = (event) => {
  event.preventDefault();
  read();
};
$("composer").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) read();
};

onChange(() => {
  const chats = Boolean(isChat());
  const isAnswering = loading.doing === "answering";
  $("kinds").hidden = !live.server?.chats;
  $(chats ? "as-chat" : "as-text").checked = true;
  set($("input"), { hidden: chats, value: state.text, readOnly: isAnswering });
  $("turns").hidden = $("add-turn").hidden = !chats;
  fill($("turns"), [...state.chat], () => state.chat.map(turnRow));
  state.chat.forEach((turn, index) => paintTurn($("turns").children[index], turn, isAnswering));
  set($("read"), { textContent: loading.doing === "reading" ? "Reading…" : "Read" });
  const goesOn = !chats || isOpen(lastTurn());
  const offer = goesOn ? "Let the model continue" : "Let the model answer";
  set($("answer"), { textContent: isAnswering ? "Stop" : offer });
  $("welcome").hidden = Boolean(state.view);
  $("example").hidden = state.text.trim() !== "";
});
