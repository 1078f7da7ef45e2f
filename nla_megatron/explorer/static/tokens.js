// The text as tokens, and choosing among them with the mouse or the keyboard.

import { $, element, fill } from "./dom.js";
import { matches } from "./search.js";
import { onChange, state } from "./state.js";
import { cellOf, isExplained, mark, onSelect, select, selected } from "./view.js";

const text = $("text");
/** The number of the cell where a drag began, while it lasts. */
let dragStart = null;

function token(cell, number) {
  const parts = cell.text.split(/(\n)/);
  const nodes = parts.map((p) => (p === "\n" ? element("span", { className: "break" }, p) : p));
  const className = cell.indices.length > 1 ? "token split" : "token";
  const made = element("span", { className, role: "option", id: `cell-${number}` }, ...nodes);
  made.dataset.number = number;
  return made;
}

const numberOf = (index) => state.view.cells.indexOf(cellOf(index));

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
  dragStart = event.shiftKey && state.selection ? numberOf(state.selection.anchor) : number;
  mark(span(dragStart, number));
};
text.onmouseover = (event) => {
  if (dragStart !== null && numberAt(event) !== null) mark(span(dragStart, numberAt(event)));
};
addEventListener("mouseup", () => {
  if (dragStart !== null) select(state.selection);
  dragStart = null;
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
  const to = selection || event.key === "End" ? move(selection && numberOf(selection.head)) : 0;
  select(span(event.shiftKey && selection ? numberOf(selection.anchor) : to, to));
};

// Once it is drawn: in a narrow window, the explanations may have come up over the token.
onSelect(() =>
  requestAnimationFrame(() => {
    const { selection } = state;
    if (selection) text.children[numberOf(selection.head)].scrollIntoView({ block: "nearest" });
  }),
);

onChange(() => {
  const { view, selection } = state;
  $("view").hidden = !view;
  if (!view) return;
  fill(text, [view.cells], () => view.cells.map(token));
  const chosen = new Set(selected());
  const found = new Set(matches().map((match) => match.index));
  view.cells.forEach(({ indices }, number) => {
    const node = text.children[number];
    const shade = view.shades[indices.at(-1)];
    node.ariaSelected = indices.some((index) => chosen.has(index));
    node.classList.toggle("match", indices.some((index) => found.has(index)));
    node.classList.toggle("explained", isExplained(view.records[indices.at(-1)]));
    node.classList.toggle("scored", shade !== null);
    node.style.setProperty("--shade", shade?.toFixed(2) ?? "");
  });
  text.setAttribute("aria-activedescendant", selection ? `cell-${numberOf(selection.head)}` : "");
});
