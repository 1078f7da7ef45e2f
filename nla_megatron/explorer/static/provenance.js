// What made each result. Whether it is current or old follows from that, and from nothing else.

import { live, state } from "./state.js";

const running = (role) => live.server?.models[role];

/** The end of a path is what tells a model from its neighbours. */
export const shortName = (path) => path.split("/").filter(Boolean).slice(-2).join("/");

export const isExplained = (record) => record.explanation !== undefined;

export const isFinished = ({ status }) => status !== "writing" && status !== "unfinished";

export const editsOf = ({ edit, earlier_edits = [] }) => [...earlier_edits, ...(edit ? [edit] : [])];

/** A token's steered pairs, the latest last. */
export const trialsOf = ({ steering, earlier_steering = [] }) =>
  steering ? [...earlier_steering, steering] : earlier_steering;

/** All that is said of a token: by the verbalizer, and by the reader. */
export const answersOf = (record) => [
  ...(isExplained(record) ? [record] : []),
  ...(record.samples ?? []),
  ...(record.layers ?? []),
  ...editsOf(record),
  ...(record.questions ?? []),
];

export const workIn = (view) =>
  (view?.records ?? []).reduce((sum, r) => sum + answersOf(r).length + trialsOf(r).length, 0);

/** Where the server finds the vector of the record at `index`. */
export const placeOf = (index, view = state.view) =>
  view.source?.ids ? view.records[index].n_raw_tokens - 1 : index;

/** The last place of the prompt that the model goes on from, when it is steered at `index`. */
export function promptEnd(index, after, view = state.view) {
  return Math.max(placeOf(index, view), after === "prompt" ? view.prompt_length - 1 : 0);
}

const contexts = new WeakMap();

/** A checksum (64-bit FNV-1a) of the token ids up to `place`. A file's own vectors have none. */
export function contextAt(place, view = state.view) {
  const ids = view.source?.ids;
  if (!ids) return undefined;
  if (!contexts.has(ids)) {
    let hash = 0xcbf29ce484222325n;
    const next = (id) => (hash = BigInt.asUintN(64, (hash ^ BigInt(id)) * 0x100000001b3n));
    contexts.set(ids, ids.map((id) => next(id).toString(16)));
  }
  return contexts.get(ids)[place];
}

/** Return the id of the running model in `role`, which the view can then name. */
export function maker(role, view = state.view) {
  const model = running(role);
  view.makers[model.id] = model;
  return model.id;
}

/** The record of a result that the model in `role` is about to make from the tokens to `place`. */
export function stamp(role, place, settings) {
  const subject = state.view.models.vectors.id;
  return { subject, [role]: maker(role), context: contextAt(place), ...settings };
}

/** Name a model, and say how it differs from `other` if their names do not. */
function named(model = {}, other = {}) {
  if (!model.model) return "an unnamed model";
  const name = shortName(model.model);
  if (name !== shortName(other.model ?? "")) return name;
  const setting = Object.keys(model).find(
    (key) => !["id", "model", "data"].includes(key) && model[key] !== other[key],
  );
  return setting ? `${name} (${setting.replace("_", " ")} ${model[setting]})` : `${name} (${model.id})`;
}

export function subjectName(model, other = {}) {
  if (model.layer === undefined) return named(model, other);
  const isSameBlock = model.layer === other.layer;
  return `block ${model.layer} of ${named(model, isSameBlock ? other : {})}`;
}

/** Whether `id` names the running model in `role`. The first scans gave only a name and settings. */
function isRunning(role, id, view = state.view) {
  const [own, model] = [running(role), view.makers[id]];
  if (!model || model.id) return id === own.id;
  return "prompt" in model && Object.entries(model).every(([key, value]) => own[key] === value);
}

const changes = new WeakMap();

/** For each role, a sentence if the view's results come from another model than the running one. */
export function changesIn(view = state.view) {
  const { server } = live;
  if (!view || !server) return {};
  // Only the running models add to a view, so the answer holds as long as they do.
  if (changes.get(view)?.server !== server) changes.set(view, { server, found: compare(view) });
  return changes.get(view).found;
}

function compare(view) {
  const found = {};
  const [was, now] = [view.models.vectors, running("vectors")];
  if ([was.id, view.source?.subject].some((id) => id && id !== now.id)) {
    found.subject = `These vectors are from ${subjectName(was, now)}, and the server reads ${subjectName(now, was)}.`;
  }
  const answers = view.records.flatMap(answersOf);
  for (const [role, work, idOf] of [
    ["verbalizer", "explanations", (answer) => answer.made?.verbalizer],
    ["reconstructor", "scores", (answer) => answer.scored_by],
  ]) {
    const own = running(role);
    const id = own && [...new Set(answers.map(idOf))].find((x) => x && !isRunning(role, x, view));
    if (!id) continue;
    const other = view.makers[id];
    found[role] = `These ${work} are by ${named(other, own)}, and the server's ${role} is ${named(own, other)}.`;
  }
  return found;
}

/** An old view can be read, searched and saved. Nothing is added to it, so nothing is mixed. */
export const isOld = (view = state.view) => Object.keys(changesIn(view)).length > 0;

export const canWrite = (view = state.view) => Boolean(live.server && view?.source && !isOld(view));

export const canScore = (view = state.view) => canWrite(view) && live.server.scores;

export const isScored = (answer) => answer.scored_by === running("reconstructor").id;

/** Say what wrote an explanation of the record at `index`, and whether that makes it old. */
export function originOf({ made }, index) {
  if (!made?.verbalizer) return { words: "From a file that does not name its verbalizer." };
  const own = running("verbalizer");
  const isOther = Boolean(own) && !isRunning("verbalizer", made.verbalizer);
  const context = contextAt(placeOf(index));
  const isMisplaced = Boolean(made.context && context) && made.context !== context;
  const writer = named(state.view.makers[made.verbalizer], isOther ? own : {});
  return {
    words: `${made.by_scan || made.verbalizer === "scan" ? "From a scan by" : "By"} ${writer}, at temperature ${made.temperature}${isMisplaced ? ", for another text" : ""}.`,
    isOld: isOther || isMisplaced || "subject" in changesIn(),
  };
}

/** Say why a steered pair is not what steering the record at `index` would now give, if so. */
export function whyOld({ made = {}, toward, after }, index, view = state.view) {
  const record = view.records[index];
  const context = contextAt(promptEnd(index, after, view), view);
  const own = running("reconstructor");
  const reasons = [
    made.context && context && made.context !== context && "The prompt has changed since.",
    toward !== (record.edit ?? record).explanation && "The edit has changed since.",
    own && made.reconstructor && made.reconstructor !== own.id &&
      `Its reconstructor was ${named(view.makers[made.reconstructor], own)}.`,
  ];
  return reasons.filter(Boolean).join(" ") || undefined;
}
