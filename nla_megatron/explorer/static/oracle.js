// Questions to an activation oracle about the selected tokens. The last of them keeps the answer.

import { events } from "./api.js";
import { bind } from "./controls.js";
import { $, element, fill, set, words } from "./dom.js";
import { sampling } from "./explaining.js";
import { canWrite, originOf, placeOf, stamp } from "./provenance.js";
import { live, onChange, state } from "./state.js";
import { selected, viewTask } from "./view.js";

const task = viewTask();

function ask() {
  const { view, question } = state;
  const indices = selected();
  const places = indices.map((index) => placeOf(index));
  const body = { source: view.source, places, question, sampling: sampling() };
  const [first, last] = [indices[0], indices.at(-1)].map((index) => view.records[index]);
  const made = stamp("verbalizer", places.at(-1), body.sampling);
  const asked = { first_row: first.row, question, made };

  task.start(async (signal) => {
    try {
      for await (const [{ explanation, status }] of events("explain", body, signal)) {
        if (!asked.status) (last.questions ??= []).push(asked);
        Object.assign(asked, { explanation, status });
      }
    } finally {
      if (asked.status === "writing") asked.status = "unfinished";
    }
  });
}

/** The questions that were about any selected token. */
function relevant() {
  const indices = selected();
  if (indices.length === 0) return [];
  const { records } = state.view;
  const about = ({ row, questions = [] }, index) =>
    questions.map((asked) => ({ ...asked, last_row: row, origin: originOf(asked, index).words }));
  return records
    .flatMap((record, index) => (index < indices[0] ? [] : about(record, index)))
    .filter((asked) => asked.first_row <= records[indices.at(-1)].row)
    .reverse();
}

function exchange(asked) {
  const { first_row: first, last_row: last } = asked;
  const about = first === last ? `Token ${first}: ` : `Tokens ${first} to ${last}: `;
  const heading = element("h2", {}, about, element("bdi", {}, asked.question));
  const origin = element("p", { className: "note origin" }, asked.origin);
  return element("div", {}, heading, words(asked), origin);
}

bind($("question"), "question");
$("asking").onsubmit = (event) => {
  event.preventDefault();
  ask();
};
$("stop-asking").onclick = () => task.stop();

onChange(() => {
  const questions = relevant();
  const canAsk = live.server?.is_oracle && state.selection && canWrite();
  $("asking").hidden = !canAsk;
  set($("stop-asking"), { hidden: !task.isRunning });
  $("oracle").hidden = !canAsk && questions.length === 0;
  fill($("answers"), [JSON.stringify(questions)], () => questions.map(exchange));
});
