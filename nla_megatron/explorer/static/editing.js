// Changing an explanation, and what that does to its score.

import { $, button, element, figure, fill, note, set, signed, words } from "./dom.js";
import { canScore, isExplained } from "./provenance.js";
import { isScoring, rescore } from "./scoring.js";
import { changed, onChange } from "./state.js";
import { focusedRecord } from "./view.js";

const TYPING_PAUSE_MS = 200;
let pause = null;

/** The record that can be edited, if one is selected. */
export function editable() {
  const record = focusedRecord();
  return record && isExplained(record) && canScore() ? record : null;
}

function write(record, explanation) {
  record.edit = explanation === record.explanation ? undefined : { explanation };
  clearTimeout(pause);
  pause = setTimeout(() => {
    pause = null;
    rescore();
    changed();
  }, TYPING_PAUSE_MS);
  changed();
}

/** Put other words in the box. The edit that was there joins the earlier ones. */
function use(explanation) {
  const record = editable();
  const earlier = [...(record.earlier_edits ?? []), ...(record.edit ? [record.edit] : [])];
  const kept = new Map(earlier.map((edit) => [edit.explanation, edit]));
  kept.delete(explanation);
  record.earlier_edits = kept.size ? [...kept.values()] : undefined;
  write(record, explanation);
}

/** A line of a list of samples or edits. */
export function candidate(answer, ...more) {
  const copy = button("Use", () => use(answer.explanation ?? ""), "quiet");
  set(copy, { title: "Copy to the edit", hidden: !editable() || answer.status === "writing" });
  const score = answer.cosine == null ? [] : [note(figure(answer.cosine))];
  return element("li", {}, ...score, element("div", {}, words(answer), ...more), copy);
}

function scoreLine({ cosine, scored_by: scorer, edit }) {
  if (edit?.cosine == null) return edit && (pause || isScoring()) ? "scoring…" : "";
  // Two reconstructors' scores have no common scale.
  const isComparable = cosine != null && scorer === edit.scored_by;
  return `cosine ${figure(edit.cosine)}${isComparable ? ` (${signed(edit.cosine - cosine)})` : ""}`;
}

$("edit").oninput = () => editable() && write(editable(), $("edit").value);
$("revert").onclick = () => use(editable().explanation);

onChange(() => {
  const record = focusedRecord();
  const [canEdit, earlier] = [Boolean(editable()), record?.earlier_edits ?? []];
  $("editing").hidden = !(canEdit || record?.edit || earlier.length);
  if ($("editing").hidden) return;
  set($("edit"), { value: (record.edit ?? record).explanation ?? "", readOnly: !canEdit });
  set($("edit-score"), { textContent: scoreLine(record) });
  $("revert").hidden = !record.edit || !canEdit;
  $("earlier").hidden = !earlier.length;
  fill($("earlier-edits"), [JSON.stringify(earlier), canEdit], () =>
    earlier.map((edit) => candidate(edit)).reverse(),
  );
});
