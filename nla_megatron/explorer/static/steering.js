// What an edit does to the model. Every pair is kept, and says what made it.

import { events } from "./api.js";
import { continuation } from "./composer.js";
import { bind } from "./controls.js";
import { $, element, fill, set, statusMark, words } from "./dom.js";
import { editable } from "./editing.js";
import { placeOf, promptEnd, stamp, trialsOf, whyOld } from "./provenance.js";
import { onChange, state } from "./state.js";
import { focused, focusedRecord, textUpTo, viewTask } from "./view.js";

const PROMPT_CHARACTERS = 60;
const task = viewTask();

/** The last words of the text up to `place`. */
function wordsBefore(place) {
  const index = state.view.records.findLastIndex((record) => record.n_raw_tokens <= place + 1);
  const text = [...textUpTo(index)];
  return (text.length > PROMPT_CHARACTERS ? "…" : "") + text.slice(-PROMPT_CHARACTERS).join("");
}

function steer() {
  const [record, index, { view, strength, after }] = [editable(), focused(), state];
  const [toward, end, sampling] = [record.edit.explanation, promptEnd(index, after), continuation()];
  const change = { original: record.explanation, edited: toward, strength };
  const body = { source: view.source, place: placeOf(index), length: end + 1, ...change, sampling };
  const trial = {
    ...{ toward, strength, after, prompt_end: wordsBefore(end) },
    ...{ original: "", original_status: "writing", steered: "", steered_status: "writing" },
    made: stamp("reconstructor", end, sampling),
  };
  task.start(async (signal) => {
    try {
      for await (const { seed, ...half } of events("steer", body, signal)) {
        if (record.steering !== trial) {
          if (record.steering) record.earlier_steering = trialsOf(record);
          record.steering = trial;
          trial.made.seed = seed;
        }
        Object.assign(trial, half);
      }
    } finally {
      for (const name of ["original_status", "steered_status"]) {
        if (trial[name] === "writing") trial[name] = "unfinished";
      }
    }
  });
}

function pair(trial, old) {
  const { toward, strength, after, prompt_end: prompt, made } = trial;
  const line = (className, ...parts) => element("p", { className: `note ${className}` }, ...parts);
  const half = (name, title) => {
    const said = words({ explanation: trial[name], status: trial[`${name}_status`] });
    return element("div", { className: name }, element("h2", {}, title), said);
  };
  const from = prompt === undefined ? [] : [": ", element("bdi", { className: "prompt" }, prompt)];
  return element(
    "article",
    { className: old ? "trial old" : "trial" },
    ...(old ? [line("why", statusMark("old"), " ", old)] : []),
    line("", "Toward: ", element("bdi", { className: "toward" }, toward)),
    line("", made ? `At temperature ${made.temperature}, after the ${after}` : `After the ${after}`, ...from),
    element("div", { className: "pair" }, half("original", "As it was"), half("steered", `Steered × ${strength}`)),
  );
}

bind($("strength"), "strength");
bind($("after"), "after");
$("steer-form").onsubmit = (event) => {
  event.preventDefault();
  if (task.isRunning) task.stop();
  else steer();
};

onChange(() => {
  const record = focusedRecord();
  const trials = record ? trialsOf(record).map((trial) => [trial, whyOld(trial, focused())]) : [];
  const canSteer = Boolean(editable() && state.view.source.ids);
  $("steering").hidden = !canSteer && !trials.length;
  $("steer-form").hidden = !canSteer;
  set($("steer"), {
    textContent: task.isRunning ? "Stop" : "Steer",
    disabled: !record?.edit && !task.isRunning,
  });
  $("steer-advice").hidden = !canSteer || trials.length > 0;
  fill($("trials"), [JSON.stringify(trials)], () => trials.map((each) => pair(...each)).reverse());
});
