// Text from users and models reaches the page only through these, and so only ever as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Writing what is already there would drop the reader's selection or caret. */
export function set(node, properties) {
  for (const [name, value] of Object.entries(properties)) {
    if (node[name] !== value) node[name] = value;
  }
}

const drawnFrom = new WeakMap();

/** Give `node` the children that `build` returns, unless `inputs` are those of the last time. */
export function fill(node, inputs, build) {
  const last = drawnFrom.get(node);
  if (last?.length === inputs.length && inputs.every((input, i) => input === last[i])) return;
  drawnFrom.set(node, inputs);
  node.replaceChildren(...build());
}

export const button = (label, onclick, className = "") =>
  element("button", { type: "button", onclick, className }, label);

export const statusMark = (status = "") =>
  element("mark", { className: "status" }, status.replace("_", " "));

/** Show an explanation or an answer, and how it stands. `runs` are its parts, to be marked. */
export function showWords(node, { explanation = "", status = "complete" }, runs) {
  node.classList.toggle("writing", status === "writing");
  fill(node, [explanation, status, runs], () => {
    const marked = ({ text, verdict }) => (verdict ? element("span", { className: verdict }, text) : text);
    const said = element("span", { className: "said" }, ...(runs?.map(marked) ?? [explanation]));
    return ["complete", "writing"].includes(status) ? [said] : [said, " ", statusMark(status)];
  });
  return node;
}

export const words = (answer) => showWords(element("p", { className: "words" }), answer);

export const note = (...children) => element("span", { className: "note" }, ...children);

export const figure = (value) => value?.toFixed(3) ?? "";

export const signed = (value) => `${value < 0 ? "−" : "+"}${figure(Math.abs(value))}`;

export const counted = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;
