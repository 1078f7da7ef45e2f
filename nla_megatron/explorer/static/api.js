// Requests to the server, which answers each with JSON Lines as its events come.

import { changed, frozen, live, tell } from "./state.js";

const KEY_SLOT = "nla-megatron-key";
const GONE = "The server does not answer. Your work is kept: start it again, and go on.";
const MODELS_CHANGED = 409;

export const useKey = (key) => sessionStorage.setItem(KEY_SLOT, key);

export async function* events(route, body, signal) {
  const key = sessionStorage.getItem(KEY_SLOT);
  // The server refuses the request unless it has the models that the result will be credited to.
  const models = route !== "describe" && live.server?.identity;
  const response = await fetch(`api/${route}`, {
    method: "POST",
    headers: {
      ...(key && { Authorization: `Bearer ${key}` }),
      ...(models && { "X-NLA-Models": models }),
    },
    body: body instanceof Blob ? body : frozen(body),
    signal,
  }).catch(gone);
  if (live.message === GONE) tell("");
  live.needsKey = response.status === 401;
  if (live.needsKey) throw new Error(key ? "That is not the server's key." : "");
  if (!response.ok) {
    const { error } = await response.json().catch(gone);
    if (response.status === MODELS_CHANGED) await describe(signal);
    throw new Error(error.message);
  }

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
  signal.throwIfAborted();
  return only;
}

export async function describe(signal) {
  const server = await result("describe", {}, signal);
  if (server.identity !== live.server?.identity) live.server = server;
}

function gone() {
  throw new Error(GONE);
}

let working = 0;

export const isWorking = () => working > 0;

/** One kind of work. Starting it ends the run before, and an error becomes the page's message. */
export class Task {
  #run = null;

  get isRunning() {
    return this.#run !== null;
  }

  /** The name that the run in progress was given. */
  get doing() {
    return this.#run?.name;
  }

  stop() {
    this.#run?.controller.abort();
    this.#run = null;
    changed();
  }

  /** For what the user asked for, which makes an earlier message old. */
  start(work, name) {
    tell("");
    return this.run(work, name);
  }

  async run(work, name) {
    this.stop();
    const run = (this.#run = { controller: new AbortController(), name });
    const { signal } = run.controller;
    working += 1;
    try {
      await work(signal);
    } catch (error) {
      if (!signal.aborted) tell(error.message);
    } finally {
      working -= 1;
      if (this.#run === run) this.#run = null;
      changed();
    }
  }
}
