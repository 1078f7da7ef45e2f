// Opening a file of explanations, and saving the view.

import { Task, events, result } from "./api.js";
import { $, element } from "./dom.js";
import { canWrite, trialsOf, whyOld } from "./provenance.js";
import { showHits } from "./scan.js";
import { rescore } from "./scoring.js";
import { composerWith, loading, replace } from "./shelf.js";
import { copyOf, onChange, state, tell } from "./state.js";

/** The server's limit. It hangs up on a larger body, which would look as if it had gone. */
const MAX_MIB = 64;
const saving = new Task();

function open(file) {
  if (file.size > MAX_MIB * 2 ** 20) {
    return tell(`${file.name} is over the limit of ${MAX_MIB} MiB. Open a part of it.`);
  }
  loading.start(async (signal) => {
    const view = await result(`open?${new URLSearchParams({ name: file.name })}`, file, signal);
    if (view.hits) return showHits(view.hits, file.name);
    replace(view, composerWith(view.input), "The earlier work is set aside.");
  });
}

/** A saved page has no script, so each pair takes along why it is old. */
function toSave(view) {
  const { source, records, models, makers, input, figures } = copyOf(view);
  records.forEach((record, index) => {
    for (const trial of trialsOf(record)) trial.old = whyOld(trial, index, view);
  });
  return { source, records, models, makers, input, figures, is_current: canWrite(view) };
}

function save(format) {
  const { view } = state;
  saving.start(async (signal) => {
    await rescore();
    const parts = [];
    for await (const event of events(format, toSave(view), signal)) {
      if (event.warning) tell(event.warning);
      else parts.push(event.text);
    }
    const href = URL.createObjectURL(new Blob(parts));
    element("a", { href, download: `explanations.${format}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
}

$("open").onclick = () => $("file").click();
$("file").onchange = ({ target }) => {
  open(target.files[0]);
  target.value = ""; // so that the same file can be opened again
};
$("save-html").onclick = () => save("html");
$("save-jsonl").onclick = () => save("jsonl");

onChange(() => {
  $("save-html").disabled = $("save-jsonl").disabled = !state.view || saving.isRunning;
});
