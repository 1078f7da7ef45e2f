// The text or file that is shown, and which of its tokens are selected.

import { Task } from "./api.js";
import { changed, state } from "./state.js";

/** What tells a record's vector from the others. The rest of a record is results. */
const PLACE = "row doc_id n_raw_tokens token detokenized_text_truncated name sign added_to outlier".split(" ");

const tasks = [];
const listeners = [];

/** A task about the view, which ends when another is shown. */
export function viewTask() {
  tasks.push(new Task());
  return tasks.at(-1);
}

export function show(view, selection = null) {
  for (const task of tasks) task.stop();
  state.view = view;
  select(selection);
}

/** The same tokens, with these `records` and no figures, which hold only for a whole view. */
export function withRecords(view, records) {
  const { source, input, cells, models, makers, prompt_length } = view;
  const shades = records.map(() => null);
  return { source, input, cells, models, makers: { ...makers }, prompt_length, records, shades };
}

/** The same tokens, with nothing said of them. */
export function emptied(view) {
  const bare = (record) => Object.fromEntries(PLACE.map((name) => [name, record[name]]));
  return withRecords(view, view.records.map(bare));
}

const cellNumbers = new WeakMap();

/** The number of the cell that holds the record at `index`. */
export function cellNumberOf(index) {
  const { cells } = state.view;
  if (!cellNumbers.has(cells)) {
    cellNumbers.set(cells, cells.flatMap(({ indices }, number) => indices.map(() => number)));
  }
  return cellNumbers.get(cells)[index];
}

export function nameOf(index) {
  const cell = state.view.cells[cellNumberOf(index)];
  return cell.names[index - cell.indices[0]];
}

/** What the subject had read, up to and including the record at `index`. Null if it is unknown. */
export function textUpTo(index) {
  const { records } = state.view;
  const { token, detokenized_text_truncated: text } = records[index];
  if (text !== undefined || token === undefined) return text ?? null;
  return records.slice(0, index + 1).map((record) => record.token).join("");
}

/** The selected records' indices, in order. */
export function selected(selection = state.selection) {
  if (!selection) return [];
  const { anchor, head } = selection;
  const first = Math.min(anchor, head);
  return Array.from({ length: Math.abs(head - anchor) + 1 }, (_, i) => first + i);
}

/** The index that samples, edits and steering are about: the last of one cell's, or null. */
export function focused() {
  if (!state.selection) return null;
  const { anchor, head } = state.selection;
  return cellNumberOf(anchor) === cellNumberOf(head) ? Math.max(anchor, head) : null;
}

export const focusedRecord = () => state.view?.records[focused()];

export const onSelect = (listener) => listeners.push(listener);

export function select(selection) {
  state.selection = selection;
  changed();
  for (const listener of listeners) listener();
}

export const selectOne = (index) => select({ anchor: index, head: index });
