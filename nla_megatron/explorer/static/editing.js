// Changing an explanation: what that does to its score, and to the model when it is steered so.

import { events } from "./api.js";
import { continuation } from "./composer.js";
import { $, figure, set } from "./dom.js";
import { scoreAnswers } from "./scoring.js";
import { bind, live, onChange, state } from "./state.js";
import { focused, isExplained, onSelect, placeOf, viewTask } from "./view.js";

const TYPING_PAUSE_MS = 200;
const scoring = viewTask();
const steering = viewTask();

/** The record that can be edited, if one is selected. */
function editable() {
  const record = state.view?.records[focused()];
  const canScore = live.server?.scores && state.view?.source;
  return canScore && record && isExplained(record) ? record : null;
}

export function edit(explanation) {
  const record = editable();
  if (!record) return;
  record.edit = explanation === record.explanation ? undefined : { explanation };
  scoreEdit();
}

function scoreEdit() {
  const [edited, index] = [editable()?.edit, focused()];
  if (!edited || edited.cosine !== undefined) return scoring.stop();
  scoring.start(async (signal) => {
    await new Promise((resume) => setTimeout(resume, TYPING_PAUSE_MS));
    signal.throwIfAborted();
    await scoreAnswers([edited], index, signal);
  });
}

function steer() {
  const { source, prompt_length: promptLength } = state.view;
  const [record, place, { strength, after }] = [editable(), placeOf(focused()), state];
  const toward = (record.edit ?? record).explanation;
  const length = Math.max(place + 1, after === "prompt" ? promptLength : 0);
  const change = { original: record.explanation, edited: toward, strength };
  const body = { source, place, length, ...change, sampling: continuation() };
  const outcome = { toward, strength, after, original: "", steered: "" };
  steering.start(async (signal) => {
    for await (const text of events("steer", body, signal)) {
      record.steering = Object.assign(outcome, text);
    }
  });
}

function scoreLine({ cosine, edit: edited }) {
  if (edited?.cosine === undefined) return edited && scoring.isRunning ? "scoring…" : "";
  const change = cosine === undefined ? null : edited.cosine - cosine;
  const beside = change === null ? "" : ` (${change < 0 ? "−" : "+"}${figure(Math.abs(change))})`;
  return `cosine ${figure(edited.cosine)}${beside}`;
}

bind($("strength"), "strength");
bind($("after"), "after");
onSelect(scoreEdit);
$("edit").oninput = () => edit($("edit").value);
$("revert").onclick = () => edit(editable().explanation);
$("steer-form").onsubmit = (event) => {
  event.preventDefault();
  if (steering.isRunning) steering.stop();
  else steer();
};

onChange(() => {
  const record = editable();
  $("editing").hidden = !record;
  $("steering").hidden = !record || !state.view.source.ids;
  if (!record) return;
  set($("edit"), { value: (record.edit ?? record).explanation });
  set($("edit-score"), { textContent: scoreLine(record) });
  $("revert").hidden = !record.edit;
  set($("steer"), {
    textContent: steering.isRunning ? "Stop" : "Steer",
    disabled: !record.edit && !steering.isRunning,
    title: record.edit ? "" : "Edit the explanation first",
  });

  const { original = "", steered = "", strength } = record.steering ?? {};
  $("continuations").hidden = !record.steering;
  set($("original"), { textContent: original });
  set($("steered"), { textContent: steered });
  set($("steered-title"), { textContent: `Steered × ${strength}` });
});
