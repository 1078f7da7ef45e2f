// Requests to the server, which answers each with JSON Lines as its events come.

import { changed, frozen, live, tell } from "./state.js";

const KEY_SLOT = "nla-megatron-key";
const GONE = "The server does not answer. Your work is kept: start it again, and go on.";

export const useKey = (key) => sessionStorage.setItem(KEY_SLOT, key);

export async function* events(route, body, signal) {
  const key = sessionStorage.getItem(KEY_SLOT);
  const response = await fetch(`api/${route}`, {
    method: "POST",
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    body: body instanceof Blob ? body : frozen(body),
    signal,
  }).catch(gone);
  live.needsKey = response.status === 401;
  if (live.needsKey) throw new Error(key ? "That is not the server's key." : "");
  if (!response.ok) throw new Error((await response.json().catch(gone)).error.message);

  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(gone);
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      signal.throwIfAborted();
      if (event.error) throw new Error(event.error.message);
      yield event;
      changed();
    }
  }
}

/** Return the one event of a request that has no more. */
export async function result(route, body, signal) {
  const [only] = await Array.fromAsync(events(route, body, signal));
  return only;
}

function gone() {
  throw new Error(GONE);
}

/** One kind of work. Starting it ends the run before, and an error becomes the page's message. */
export class Task {
  #controller = null;

  get isRunning() {
    return this.#controller !== null;
  }

  stop() {
    this.#controller?.abort();
    this.#controller = null;
    changed();
  }

  /** For what the user asked for, which makes an earlier message old. */
  start(work) {
    tell("");
    return this.run(work);
  }

  async run(work) {
    this.stop();
    const controller = (this.#controller = new AbortController());
    try {
      await work(controller.signal);
    } catch (error) {
      if (!controller.signal.aborted) tell(error.message);
    } finally {
      if (this.#controller === controller) this.#controller = null;
      changed();
    }
  }
}
