// The text or chat that is being written, the model's answer to it, and reading it.

import { Task, events, result } from "./api.js";
import { $, element, fill, set } from "./dom.js";
import { rescore } from "./scoring.js";
import { bind, changed, live, onChange, state } from "./state.js";
import { show } from "./view.js";

const ROLES = ["system", "user", "assistant"];
const reading = new Task();
const answering = new Task();

const isChat = () => state.isChat && live.server?.chats;
const input = () => (isChat() ? { chat: state.chat } : { text: state.text });

export const continuation = () => ({
  temperature: state.temperature,
  max_new_tokens: state.continuationTokens,
});

function read() {
  answering.stop();
  reading.start(async (signal) => {
    const view = await result("read", input(), signal);
    inherit(view, state.view);
    show(view);
    rescore();
    requestAnimationFrame(() => $("text").focus({ preventScroll: true })); // once it is drawn
  });
}

/** A vector depends only on the tokens up to its own, so a common start keeps its explanations. */
function inherit(view, old) {
  if (JSON.stringify(old?.models) !== JSON.stringify(view.models)) return;
  if (old.source.subject !== view.source.subject) return;
  const fork = view.source.ids.findIndex((id, position) => id !== old.source.ids[position]);
  view.records = view.records.map((record, index) => {
    const isSame = fork < 0 || record.n_raw_tokens <= fork;
    return isSame ? { ...old.records[index], ...record } : record;
  });
}

/** The answer becomes part of the input, where it can be changed or replied to. */
function answer() {
  const body = { ...structuredClone(input()), sampling: continuation() };
  const turn = { role: "assistant", content: "" };
  answering.start(async (signal) => {
    for await (const { text } of events("answer", body, signal)) {
      if (body.chat) {
        turn.content = text;
        if (!state.chat.includes(turn)) state.chat.push(turn);
      } else {
        state.text = body.text + text;
      }
    }
    read();
  });
}

function turnRow(turn) {
  const options = ROLES.map((role) => new Option(role, role, false, role === turn.role));
  const role = element("select", { ariaLabel: "Role" }, ...options);
  const content = element("textarea", { ariaLabel: "Message", dir: "auto", rows: 2 });
  const remove = element("button", { type: "button", className: "quiet" }, "×");
  remove.ariaLabel = "Remove this turn";
  role.oninput = content.oninput = () => {
    Object.assign(turn, { role: role.value, content: content.value });
    changed();
  };
  remove.onclick = () => {
    state.chat = state.chat.filter((other) => other !== turn);
    changed();
  };
  return element("div", { className: "turn" }, role, content, remove);
}

bind($("input"), "text");
$("answer").onclick = () => (answering.isRunning ? answering.stop() : answer());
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
  const readOnly = answering.isRunning;
  $("kinds").hidden = !live.server?.chats;
  $(chats ? "as-chat" : "as-text").checked = true;
  set($("input"), { hidden: chats, value: state.text, readOnly });
  $("turns").hidden = $("add-turn").hidden = !chats;
  fill($("turns"), [...state.chat], () => state.chat.map(turnRow));
  $("turns").querySelectorAll("textarea").forEach((content, index) => {
    set(content, { value: state.chat[index].content, readOnly });
  });
  set($("read"), { textContent: reading.isRunning ? "Reading…" : "Read" });
  const offer = chats ? "Let the model answer" : "Let the model continue";
  set($("answer"), { textContent: answering.isRunning ? "Stop" : offer });
});
