"""What we add to Megatron's OpenAI-compatible app: the `nla` field, and checks on the others.

Megatron's own routes still parse, tokenize and answer. We read the body before them, and check
each tokenized prompt on its way from them to the engine.
"""

import gc
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from quart import Quart, Response, g, jsonify, request
from werkzeug.exceptions import BadRequest

from nla_megatron.data.textfiles import is_unicode
from nla_megatron.data.vectors import from_json
from nla_megatron.errors import InputError
from nla_megatron.generation.contract import Contract, match_sites
from nla_megatron.generation.engine_tokenizer import hugging_face_tokenizer
from nla_megatron.generation.requests import as_offload_params
from nla_megatron.prompts.markers import NO_MARKER, marker_text
from nla_megatron.prompts.templates import INJECT, av_prompt
from nla_megatron.prompts.tokenizing import encode_chat
from nla_megatron.serving.gate import guard, refusal
from nla_megatron.serving.request_body import MAX_ANSWERS, Body, ChatBody

_CHARACTERS_PER_TOKEN = 64
"""More than any real text averages, so that a huge prompt is refused before it is tokenized."""


def extend_app(contract: Contract, api_key: str | None, app: Quart) -> None:
    guard(app, api_key)
    app.config["client"] = front_end = FrontEnd(contract, app)
    app.add_url_rule("/v1/nla", view_func=front_end.describe)
    app.before_request(front_end.read_request)
    app.after_request(_restore_refusal)
    # Finished requests leave cycles, which Python lets pile up in proportion to all the objects
    # that it tracks. Most of those came with importing Megatron, so stop tracking them.
    gc.freeze()
    gc.collect()


@dataclass
class _Injection:
    """What one HTTP request asked for."""

    vectors: np.ndarray | None = None
    placeholders: int = 0


class FrontEnd:
    """Also stands where the routes expect Megatron's `InferenceClient`, and passes calls on."""

    def __init__(self, contract: Contract, app: Quart) -> None:
        self._contract, self._client = contract, app.config["client"]
        self._sidecar = sidecar = contract.sidecar
        self._tokenizer = tokenizer = hugging_face_tokenizer(app.config["tokenizer"])
        self._marker = None
        if sidecar is not None and sidecar.marker is not None:
            self._marker = sidecar.injection_char or (
                marker_text(tokenizer, sidecar)
                if tokenizer
                else app.config["tokenizer"].detokenize([sidecar.marker.token_id])
            )
        self._chats_start_with_bos = False
        if tokenizer is not None:
            probe = encode_chat(tokenizer, [{"role": "user", "content": "?"}])
            self._chats_start_with_bos = probe[0] == tokenizer.bos_token_id

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def describe(self) -> Response:
        if self._sidecar is None:
            raise InputError(NO_MARKER)
        return jsonify(d_model=self._sidecar.d_model, prompt=av_prompt(self._sidecar))

    async def read_request(self) -> None:
        if request.method != "POST" or request.url_rule is None:
            return
        if request.blueprint in ("completions_api", "chat_completions_api"):
            self._read_body(await _json(), chat=request.blueprint != "completions_api")
        elif await request.get_data():
            raise InputError(f"{request.path} takes no body.")
        elif request.blueprint == "profile_api" and not torch.cuda.is_available():
            raise InputError("the CUDA profiler needs a GPU.")

    def add_request_with_id(self, ids: list[int], params: Any, **options: Any) -> Any:
        return self._client.add_request_with_id(ids, params, **self._admit(ids, params, options))

    def add_request_streaming(self, ids: list[int], params: Any, **options: Any) -> Any:
        return self._client.add_request_streaming(ids, params, **self._admit(ids, params, options))

    def _read_body(self, body: Any, *, chat: bool) -> None:
        """Take the vectors out of `body`, and write the marker in. The routes read it next."""
        g.injection = injection = _Injection()
        checked = (ChatBody if chat else Body).read(body)
        body.pop("nla", None)
        if checked.nla is not None:
            if self._sidecar is None or self._sidecar.d_model is None:
                raise InputError(NO_MARKER)
            injection.vectors = from_json(checked.nla.vectors, self._sidecar.d_model)
        if chat:
            texts = _texts_of_chat(body["messages"])
            self._check_size(sum(1 + len(holder[key]) for holder, key in texts))
            for holder, key in texts:
                holder[key] = self._mark(holder[key])
            # Megatron strips the BOS unless told otherwise, and the model was trained with it.
            if body.get("add_BOS") is None:
                body["add_BOS"] = self._chats_start_with_bos
        elif prompt := body.get("prompt"):
            is_batch = isinstance(prompt, list) and isinstance(prompt[0], list | str)
            prompts = prompt if is_batch else [prompt]
            if len(prompts) > (MAX_ANSWERS if injection.vectors is None else 1):
                raise InputError(f"send one prompt with vectors, or up to {MAX_ANSWERS} without.")
            body["prompt"] = [self._read_prompt(prompt) for prompt in prompts]

    def _read_prompt(self, prompt: Any) -> Any:
        if isinstance(prompt, str):
            self._check_size(len(prompt))
            return self._mark(prompt)
        if not isinstance(prompt, list):
            raise InputError("a prompt must be text, or a list of token ids.")
        self._contract.check_length(prompt)
        self._contract.check_ids(prompt)
        return prompt

    def _check_size(self, characters: int) -> None:
        if characters > _CHARACTERS_PER_TOKEN * self._contract.max_length:
            raise InputError(
                f"the prompt is far over the maximum context length, {self._contract.max_length} "
                "tokens."
            )

    def _mark(self, text: str) -> str:
        if not is_unicode(text):
            raise InputError("the prompt is not valid Unicode.")
        injection = g.injection
        injection.placeholders += text.count(INJECT)
        return text.replace(INJECT, self._marker or INJECT)

    def _admit(self, ids: list[int], params: Any, options: dict[str, Any]) -> dict[str, Any]:
        vectors, placeholders = g.injection.vectors, g.injection.placeholders
        count = 0 if vectors is None else len(vectors)
        try:
            self._contract.check(ids, params)
            match_sites(
                ids, self._sidecar, count, placeholders=placeholders, tokenizer=self._tokenizer
            )
        except InputError as error:
            g.refusal = str(error)
            raise
        if wanted := params.num_tokens_to_generate:  # the engine would too, with a warning each
            params.num_tokens_to_generate = self._contract.new_tokens(ids, wanted)
        if count:
            # Added only now: on a chat with history, the route would take it for a stored prefix.
            options["offload_params"] = (options["offload_params"] or {}) | as_offload_params(
                vectors
            )
        return options


async def _json() -> Any:
    try:
        return await request.get_json(force=True)
    except (BadRequest, RecursionError, UnicodeDecodeError):
        raise InputError("the body is not valid JSON.") from None


def _texts_of_chat(messages: list[dict[str, Any]]) -> list[tuple[dict[str, Any], str]]:
    """Return where each text of a chat is, as (object, key)."""
    texts = []
    for turn in messages:
        if isinstance(content := turn.get("content"), list):
            texts += [(part, "text") for part in content]
        elif content is not None:
            texts.append((turn, "content"))
    return texts


async def _restore_refusal(response: Response) -> Response:
    """The routes answer 500 to whatever their client raises, or the model's chat template."""
    if "refusal" in g:
        return refusal(400, g.refusal)
    if response.status_code == 500:
        text = await response.get_data(as_text=True)
        if isinstance(text, str) and text.startswith("Error processing 'messages'"):
            return refusal(400, text)
    return response
