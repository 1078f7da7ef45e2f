// The text as tokens, and choosing among them with the mouse or the keyboard.

import { $, element, fill } from "./dom.js";
import { isExplained } from "./provenance.js";
import { matching } from "./search.js";
import { changed, onChange, state } from "./state.js";
import { cellNumberOf, onSelect, select, selected } from "./view.js";

const text = $("text");
/** The cells where a drag began and where it is. It selects nothing until it ends. */
let drag = null;

function token(cell, number) {
  const parts = cell.text.split(/(\n)/);
  const nodes = parts.map((p) => (p === "\n" ? element("span", { className: "break" }, p) : p));
  const className = cell.indices.length > 1 ? "token split" : "token";
  const made = element("span", { className, role: "option", id: `cell-${number}` }, ...nodes);
  made.dataset.number = number;
  return made;
}

function numberAt(event) {
  const found = event.target.closest(".token");
  return found && Number(found.dataset.number);
}

/** The selection from one cell to another, with all of both. */
function span(from, to) {
  const [start, end] = [from, to].map((number) => state.view.cells[number].indices);
  return from <= to
    ? { anchor: start[0], head: end.at(-1) }
    : { anchor: start.at(-1), head: end[0] };
}

text.onmousedown = (event) => {
  const number = numberAt(event);
  if (event.button !== 0) return;
  if (number === null) return select(null);
  const from = event.shiftKey && state.selection ? cellNumberOf(state.selection.anchor) : number;
  drag = { from, to: number, view: state.view };
  changed();
};
text.onmouseover = (event) => {
  if (!drag) return;
  drag.to = numberAt(event) ?? drag.to;
  changed();
};
addEventListener("mouseup", () => {
  const ended = drag;
  drag = null;
  if (ended) select(ended.view === state.view ? span(ended.from, ended.to) : null);
});

/** The cell that is nearest to cell `number` on the next line down (1) or up (-1). */
function onNextLine(number, direction) {
  const centre = (node) => {
    const { x, y, width, height } = [...node.getClientRects()].at(-1);
    return { x: x + width / 2, y: y + height / 2, height };
  };
  const from = centre(text.children[number]);
  const distances = [...text.children].map(centre).map(({ x, y }) => {
    const drop = (y - from.y) * direction;
    return drop > from.height / 2 ? drop * 1000 + Math.abs(x - from.x) : Infinity;
  });
  const least = Math.min(...distances);
  return least === Infinity ? number : distances.indexOf(least);
}

const MOVES = {
  ArrowLeft: (number) => Math.max(number - 1, 0),
  ArrowRight: (number) => Math.min(number + 1, text.children.length - 1),
  ArrowUp: (number) => onNextLine(number, -1),
  ArrowDown: (number) => onNextLine(number, 1),
  Home: () => 0,
  End: () => text.children.length - 1,
};

text.onkeydown = (event) => {
  const move = MOVES[event.key];
  if (event.key === "Escape") select(null);
  if (!move || event.altKey || event.metaKey) return;
  event.preventDefault();
  const { selection } = state;
  const to = selection || event.key === "End" ? move(selection && cellNumberOf(selection.head)) : 0;
  select(span(event.shiftKey && selection ? cellNumberOf(selection.anchor) : to, to));
};

// Once it is drawn: in a narrow window, the explanations may have come up over the token.
onSelect(() =>
  requestAnimationFrame(() => {
    const head = state.selection && text.children[cellNumberOf(state.selection.head)];
    head?.scrollIntoView({ block: "nearest" });
  }),
);

/** How each cell was last drawn. Restyling thousands that have not changed would slow a click. */
let looks = [];

onChange(() => {
  const { view } = state;
  $("view").hidden = !view;
  if (!view) return;
  fill(text, [view.cells], () => {
    looks = [];
    return view.cells.map(token);
  });
  const isDragging = drag?.view === view;
  // The explanations get out of the way, since in a narrow window they lie over the text.
  document.querySelector("aside").classList.toggle("passed", isDragging);
  const selection = isDragging ? span(drag.from, drag.to) : state.selection;
  const chosen = new Set(selected(selection));
  view.cells.forEach(({ indices }, number) => {
    const shade = view.shades[indices.at(-1)]?.toFixed(2) ?? "";
    const isChosen = indices.some((index) => chosen.has(index));
    const isMatch = indices.some((index) => matching.has(index));
    const hasWords = isExplained(view.records[indices.at(-1)]);
    const look = `${shade} ${isChosen} ${isMatch} ${hasWords}`;
    if (look === looks[number]) return;
    looks[number] = look;
    const node = text.children[number];
    node.ariaSelected = isChosen;
    node.classList.toggle("match", isMatch);
    node.classList.toggle("explained", hasWords);
    node.classList.toggle("scored", shade !== "");
    node.style.setProperty("--shade", shade);
  });
  const head = selection ? `cell-${cellNumberOf(selection.head)}` : "";
  text.setAttribute("aria-activedescendant", head);
});
