// Questions to an activation oracle about the selected tokens. The last of them keeps the answer.

import { events } from "./api.js";
import { $, element, fill, words } from "./dom.js";
import { sampling } from "./explaining.js";
import { bind, live, onChange, state } from "./state.js";
import { placeOf, selected, viewTask } from "./view.js";

const task = viewTask();

bind($("question"), "question");
$("asking").onsubmit = (event) => {
  event.preventDefault();
  const { view, question } = state;
  const indices = selected();
  const body = { source: view.source, places: indices.map(placeOf), question, sampling: sampling() };
  const [first, last] = [indices[0], indices.at(-1)].map((index) => view.records[index]);
  const asked = { first_row: first.row, question };

  task.start(async (signal) => {
    try {
      for await (const [{ explanation, status }] of events("explain", body, signal)) {
        if (!asked.status) (last.questions ??= []).push(asked);
        Object.assign(asked, { explanation, status });
      }
    } finally {
      if (asked.status === "writing") asked.status = "cut_off";
    }
  });
};

/** The questions that were about any selected token. */
function relevant() {
  const indices = selected();
  if (indices.length === 0) return [];
  const { records } = state.view;
  return records
    .slice(indices[0])
    .flatMap(({ row, questions = [] }) => questions.map((asked) => ({ ...asked, last_row: row })))
    .filter((asked) => asked.first_row <= records[indices.at(-1)].row)
    .reverse();
}

function exchange(asked) {
  const { first_row: first, last_row: last } = asked;
  const about = first === last ? `Token ${first}: ` : `Tokens ${first} to ${last}: `;
  const heading = element("h2", {}, about, element("bdi", {}, asked.question));
  return element("div", {}, heading, words(asked));
}

onChange(() => {
  const questions = relevant();
  const canAsk = live.server?.is_oracle && state.selection && state.view.source;
  $("asking").hidden = !canAsk;
  $("oracle").hidden = !canAsk && questions.length === 0;
  fill($("answers"), [JSON.stringify(questions)], () => questions.map(exchange));
});
