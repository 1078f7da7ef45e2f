// Keeping a control and a part of the state equal.

import { changed, live, state, tell } from "./state.js";

export function bind(control, name) {
  if (control.type === "number") return bindNumber(control, name);
  const property = control.type === "checkbox" ? "checked" : "value";
  control[property] = state[name];
  control.addEventListener("input", () => {
    state[name] = control[property];
    changed();
  });
}

/** On its way to 5000 a number passes 500, so a bad one brings back the value from before. */
function bindNumber(control, name) {
  let before = (control.value = state[name]);
  let complaint = null;
  const isSound = () => control.value !== "" && control.validity.valid;

  function complain() {
    const label = control.labels[0].textContent.trim();
    const kind = control.step === "any" ? "a number" : "a whole number";
    complaint = `“${label}” must be ${kind} from ${control.min} to ${control.max}.`;
    tell((complaint += ` It is still ${before}.`));
  }

  control.addEventListener("input", () => {
    state[name] = isSound() ? control.valueAsNumber : before;
    if (isSound() && live.message === complaint) tell("");
    // What is too low, or no number yet, may be only the start of a good one.
    if (control.validity.rangeOverflow) complain();
    changed();
  });
  control.addEventListener("blur", () => {
    if (!isSound()) complain();
    before = control.value = state[name];
  });
}
