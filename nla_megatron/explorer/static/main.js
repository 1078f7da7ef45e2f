// The page's frame: meeting the server, its key, the settings and the message.

import "./cards.js";
import "./composer.js";
import "./editing.js";
import "./files.js";
import "./layers.js";
import "./old_views.js";
import "./oracle.js";
import "./samples.js";
import "./steering.js";
import "./tokens.js";
import { Task, describe, isWorking, useKey } from "./api.js";
import { bind } from "./controls.js";
import { $, element, fill, set } from "./dom.js";
import { shortName } from "./provenance.js";
import { live, onChange, state, tell } from "./state.js";
import { select } from "./view.js";

const meeting = new Task();

function meet() {
  meeting.start(async (signal) => {
    await describe(signal);
    select(state.selection); // goes on with whatever a reload cut short
  });
}

function modelLine({ vectors, verbalizer, reconstructor }, file) {
  const name = ({ model }) => element("b", { title: model }, shortName(model));
  return [
    ...["Verbalizer ", name(verbalizer), ` reads block ${vectors.layer} of `, name(vectors)],
    ...(reconstructor ? [" · reconstructor ", name(reconstructor)] : []),
    ...(file ? [" · showing ", element("bdi", {}, file)] : []),
  ];
}

bind($("temperature"), "temperature");
bind($("explanation-tokens"), "explanationTokens");
bind($("continuation-tokens"), "continuationTokens");
$("dismiss").onclick = () => tell("");
$("undo").onclick = () => live.undo?.();
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value);
  meet();
};

onChange(() => {
  const { server, message, undo, needsKey } = live;
  const file = state.view?.models.vectors.data;
  fill($("models"), [server, file], () => (server ? modelLine(server.models, file) : []));
  set($("message"), { textContent: message });
  $("notice").hidden = !message;
  $("undo").hidden = !undo;
  $("unlock").hidden = !needsKey;
  $("no-scores").hidden = !server || server.scores;
  const main = document.querySelector("main");
  main.hidden = !server && (needsKey || meeting.isRunning);
  main.dataset.working = isWorking();
});

meet();
