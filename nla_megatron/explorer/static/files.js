// Opening a file of explanations, and saving the view.

import { Task, events, result } from "./api.js";
import { $, element } from "./dom.js";
import { rescore } from "./scoring.js";
import { onChange, state, tell } from "./state.js";
import { show } from "./view.js";

/** The server's limit. It hangs up on a larger body, which would look as if it had gone. */
const MAX_MIB = 64;
const opening = new Task();
const saving = new Task();

function open(file) {
  if (file.size > MAX_MIB * 2 ** 20) {
    return tell(`${file.name} is over the limit of ${MAX_MIB} MiB. Open a part of it.`);
  }
  opening.start(async (signal) => {
    show(await result(`open?${new URLSearchParams({ name: file.name })}`, file, signal));
    rescore();
  });
}

function save(format) {
  saving.start(async (signal) => {
    await rescore();
    const { source, records, models, figures } = state.view;
    const parts = [];
    for await (const event of events(format, { source, records, models, figures }, signal)) {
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
