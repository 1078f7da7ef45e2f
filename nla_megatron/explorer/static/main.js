// The page's frame: meeting the server, its key, the settings and the message.

import "./composer.js";
import "./editing.js";
import "./explaining.js";
import "./files.js";
import "./oracle.js";
import "./samples.js";
import "./tokens.js";
import { Task, result, useKey } from "./api.js";
import { $, set } from "./dom.js";
import { rescore } from "./scoring.js";
import { bind, live, onChange, state, tell } from "./state.js";
import { select } from "./view.js";

const meeting = new Task();

function meet() {
  meeting.start(async (signal) => {
    live.server = await result("describe", {}, signal);
    // Go on with whatever a reload cut short.
    select(state.selection);
    rescore();
  });
}

bind($("temperature"), "temperature");
bind($("explanation-tokens"), "explanationTokens");
bind($("continuation-tokens"), "continuationTokens");
$("dismiss").onclick = () => tell("");
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value);
  meet();
};

onChange(() => {
  const { server, message, needsKey } = live;
  const file = state.view?.models.vectors.data;
  const about = [server && `${server.subject}, block ${server.layer}`, file && `showing ${file}`];
  set($("subject"), { textContent: about.filter(Boolean).join(" · ") });
  set($("message"), { textContent: message });
  $("notice").hidden = !message;
  $("unlock").hidden = !needsKey;
  document.querySelector("main").hidden = !server && (needsKey || meeting.isRunning);
});

meet();
