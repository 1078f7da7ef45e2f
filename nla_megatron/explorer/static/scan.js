// A scan's transcripts, or a search's hits among them, and opening one at a token.

import { Task, result } from "./api.js";
import { bind } from "./controls.js";
import { $, button, counted, element, fill, note, set } from "./dom.js";
import { isExplained, shortName, workIn } from "./provenance.js";
import { composerWith, loading, replace } from "./shelf.js";
import { changed, emptyComposer, live, onChange, state, tell } from "./state.js";

const listing = new Task();
/** `next` is where the rest of the list starts, and `regex` or `file` is what gave its hits. */
let listed = { transcripts: [], next: null };
let listedFor = null;

function list(regex, start = 0) {
  listing.run(async (signal) => {
    const { transcripts, next } = await result("transcripts", { regex, start }, signal);
    listed = { transcripts: [...(start ? listed.transcripts : []), ...transcripts], next, regex };
  });
}

/** List the hits in a file that `search --hits` wrote. */
export function showHits(transcripts, file) {
  if (!live.server.scan) {
    return tell("This is a file of hits. To open them, start the server with --scan and their scan.");
  }
  listing.stop();
  listed = { transcripts, next: null, file };
  $("scan").open = true;
  changed();
}

function open({ doc_id, doc_index, hits }, hit = hits[0]) {
  const body = { doc_id, doc_index, position: hit?.position, explanation: hit?.explanation };
  loading.start(async (signal) => {
    const { tokens_left_out: leftOut, ...view } = await result("transcript", body, signal);
    const isWanted = (record) => (hit ? record.n_raw_tokens === hit.position + 1 : isExplained(record));
    const index = view.records.findIndex(isWanted);
    view.scanned = workIn(view);
    const selection = index < 0 ? null : { anchor: index, head: index };
    replace(view, composerWith(view.input, emptyComposer()), "The earlier work is set aside.", selection);
    if (leftOut) tell(`Its last ${counted(leftOut, "token")} are past the page's limit.`, live.undo);
    if (hit && !selection) {
      const why = `This hit is at ${hit.token}, which the tokenizer adds and the page does not show.`;
      tell(`${why} It says: ${hit.explanation}`, live.undo);
    }
  });
}

function item(transcript) {
  const { doc_id, about, excerpt, hits, more_hits: more } = transcript;
  const name = button(element("bdi", {}, doc_id), () => open(transcript), "name");
  const token = (hit) => {
    const made = button(element("code", {}, hit.token.trim() || "␣"), () => open(transcript, hit), "hit");
    made.append(" ", element("mark", {}, hit.quote));
    made.title = `Token ${hit.position}`;
    return made;
  };
  const rest = more ? [note(`and ${more} more`)] : [];
  return element(
    "li",
    {},
    element("div", { className: "row" }, name, note(about), ...hits.map(token), ...rest),
    element("p", { className: "note excerpt" }, excerpt ?? ""),
  );
}

function heading({ transcripts, next, regex, file }) {
  if (!regex && !file) return "";
  const count = `${next === null ? "" : "The first "}${counted(transcripts.length, "transcript")}`;
  return `${count} with a hit ${file ? `in ${file}` : `for ${regex}`}`;
}

bind($("pattern"), "pattern");
$("find-form").onsubmit = (event) => {
  event.preventDefault();
  tell("");
  list(state.pattern);
};
$("more-transcripts").onclick = () => list(listed.regex, listed.next);

onChange(() => {
  const scan = live.server?.scan;
  $("scan").hidden = !scan;
  if (!scan) return;
  if (listedFor !== scan) list(state.pattern);
  listedFor = scan;
  const textContent = `Scan ${shortName(scan.name)}: ${counted(scan.documents, "transcript")}`;
  set($("scan-title"), { textContent });
  set($("listed"), { textContent: listing.isRunning ? "Looking…" : heading(listed) });
  fill($("transcripts"), [listed], () => listed.transcripts.map(item));
  $("more-transcripts").hidden = listed.next === null;
});
