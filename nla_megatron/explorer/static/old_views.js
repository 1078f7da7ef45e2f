// A view that other models made: saying so, and going on from it with those that are running.

import { read } from "./composer.js";
import { $, element, fill, set } from "./dom.js";
import { answersOf, changesIn, isOld, subjectName } from "./provenance.js";
import { setAside } from "./shelf.js";
import { copyOf, live, onChange, state } from "./state.js";
import { emptied, show, withRecords } from "./view.js";

function unscored(view) {
  const { records } = copyOf(view);
  for (const answer of records.flatMap(answersOf)) {
    for (const name of ["cosine", "shuffled_cosine", "mse", "scored_by"]) delete answer[name];
  }
  return withRecords(view, records);
}

$("renew").onclick = () => {
  const { view, selection } = state;
  const { subject, verbalizer } = changesIn();
  if (subject) return read(view.input ?? undefined, false);
  setAside("What the other models made is set aside.");
  show(verbalizer ? emptied(view) : unscored(view), selection);
};

/** Say so if a file's vectors are not ones that the running subject can make again. */
function fileNote({ source, models, input }) {
  if (!live.server || source?.ids || isOld()) return "";
  if (!source) return `${models.vectors.data} has no vectors, so it can only be read.`;
  const subject = subjectName(live.server.models.vectors);
  const whose = input ? `, not those that ${subject} gives for this text` : "";
  return `These are the vectors in ${models.vectors.data}${whose}. They cannot be steered.`;
}

onChange(() => {
  const changes = changesIn();
  const sentences = Object.values(changes);
  $("changes").hidden = !sentences.length;
  fill($("changed"), sentences, () => sentences.map((sentence) => element("li", {}, sentence)));
  const afresh = changes.subject || changes.verbalizer;
  set($("renew"), { textContent: afresh ? "Start afresh" : "Score again" });
  const textContent = state.view ? fileNote(state.view) : "";
  set($("file-note"), { textContent, hidden: !textContent });
});
