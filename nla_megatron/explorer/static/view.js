// The text or file that is shown, and which of its tokens are selected.

import { Task } from "./api.js";
import { changed, state } from "./state.js";

const tasks = [];
const listeners = [];

/** A task about the view, which ends when another is shown. */
export function viewTask() {
  tasks.push(new Task());
  return tasks.at(-1);
}

export function show(view) {
  for (const task of tasks) task.stop();
  Object.assign(state, { view, selection: null });
  changed();
}

/** Where the server finds the vector of the record at `index`. */
export const placeOf = (index) =>
  state.view.source.ids ? state.view.records[index].n_raw_tokens - 1 : index;

export const isExplained = (record) => record.explanation !== undefined;

export const cellOf = (index) => state.view.cells.findLast((cell) => cell.indices[0] <= index);

export function nameOf(index) {
  const cell = cellOf(index);
  return cell.names[index - cell.indices[0]];
}

/** The selected records' indices, in order. */
export function selected() {
  if (!state.selection) return [];
  const { anchor, head } = state.selection;
  const first = Math.min(anchor, head);
  return Array.from({ length: Math.abs(head - anchor) + 1 }, (_, i) => first + i);
}

/** The index that samples, edits and steering are about: the last of one cell's, or null. */
export function focused() {
  const indices = selected();
  const isOneCell = indices.length > 0 && cellOf(indices[0]) === cellOf(indices.at(-1));
  return isOneCell ? indices.at(-1) : null;
}

export const onSelect = (listener) => listeners.push(listener);

/** Mark a selection that is still being dragged. */
export function mark(selection) {
  state.selection = selection;
  changed();
}

export function select(selection) {
  mark(selection);
  for (const listener of listeners) listener();
}

export const selectOne = (index) => select({ anchor: index, head: index });
