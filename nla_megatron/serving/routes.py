"""The routes that generate: each checks a request, hands its prompts to the engine, and replies."""

import asyncio
import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from megatron.core.inference.text_generation_server.dynamic_text_gen_server.endpoints import common
from quart import Response, request
from werkzeug.exceptions import BadRequest

from nla_megatron.compat.chat_endpoint import ChatRequestOptions
from nla_megatron.compat.types import SamplingParams
from nla_megatron.data.vectors import from_json
from nla_megatron.errors import InputError
from nla_megatron.generation.contract import Contract
from nla_megatron.generation.requests import leaves_one_token, seed_of
from nla_megatron.generation.rules import Rules
from nla_megatron.generation.vocabulary import Vocabulary
from nla_megatron.prompts.markers import NO_MARKER
from nla_megatron.prompts.templates import av_prompt
from nla_megatron.serving.answer import Answer
from nla_megatron.serving.chat_prompt import ChatPrompt
from nla_megatron.serving.chat_reply import ChatStyle
from nla_megatron.serving.completion_reply import CompletionStyle
from nla_megatron.serving.exchange import Exchange, Style
from nla_megatron.serving.prompt_reader import Prompt, PromptReader
from nla_megatron.serving.request_body import Body, ChatBody, CompletionBody, ExplainBody, Nla


class Routes:
    """`config` is that of Megatron's app: its client, its tokenizer and a script's choices."""

    def __init__(self, contract: Contract, name: str, config: Mapping[str, Any]) -> None:
        self._contract, self._name, self._config = contract, name, config
        self._vocabulary = Vocabulary(config["tokenizer"])
        self._reader = PromptReader(contract, config["tokenizer"])
        # Chats are rendered on another thread, and a tokenizer is for one.
        spare = config["tokenizer_copy"]
        self._for_chats = PromptReader(contract, spare), Vocabulary(spare)

    async def completions(self) -> Response:
        values = await _json()
        body = CompletionBody.read(values)
        params = self._params(values, body, chat=False, returns_prompt=True)
        prompts = [self._reader.read(prompt, body) for prompt in body.prompts]
        style = CompletionStyle(self._vocabulary, params, bool(body.echo))
        return await self._reply(body, prompts, style)

    async def chat(self) -> Response:
        values = await _json()
        body = ChatBody.read(values)
        style = self._chat_style(values, body)
        return await self._reply(body, [await self._chat_prompt(values, body, style)], style)

    async def explain(self) -> Response:
        sidecar = self._contract.sidecar
        if sidecar is None or sidecar.d_model is None:
            raise InputError(NO_MARKER)
        values = ExplainBody.asking(av_prompt(sidecar), await _json())
        body = ExplainBody.read(values)
        assert body.nla is not None
        vectors = from_json(body.nla.vectors, sidecar.d_model)
        style = self._chat_style(values, body)
        with_one = body.model_copy(update={"nla": Nla(vectors=body.nla.vectors[:1])})
        first = await self._chat_prompt(values, with_one, style)
        return await self._reply(body, [first.carrying(row[None]) for row in vectors], style)

    def warm_up(self) -> None:
        """Pay for what a first request would: imports, compiling the template, and caches."""
        values = {"messages": [{"role": "user", "content": "Hello"}]}
        body = ChatBody.read(values)
        with contextlib.suppress(InputError):  # the template may refuse this chat
            ChatPrompt(*self._for_chats, self._chat_style(values, body)).read(values, body)
        self._vocabulary.text(self._reader.tokenizer.tokenize("0"), continues=True)

    def _chat_style(self, values: dict[str, Any], body: ChatBody) -> ChatStyle:
        given = {field: value for field, value in values.items() if value is not None}
        options = ChatRequestOptions.from_request(given, self._config)
        returns_prompt = bool(options.return_tokenized_data or options.return_raw_text)
        params = self._params(values, body, chat=True, returns_prompt=returns_prompt)
        return ChatStyle(self._vocabulary, params, options, self._config["parsers"])

    async def _chat_prompt(
        self, values: dict[str, Any], body: ChatBody, style: ChatStyle
    ) -> Prompt:
        read = ChatPrompt(*self._for_chats, style).read
        thread = self._config["tokenize_executor"]
        return await asyncio.get_running_loop().run_in_executor(thread, read, values, body)

    def _params(
        self, values: dict[str, Any], body: Body, *, chat: bool, returns_prompt: bool
    ) -> SamplingParams:
        """Return Megatron's `SamplingParams`, with a script's defaults for what is left out."""
        ours: dict[str, Any] = {"seed": None, "stop": None}
        if body.top_p is not None and leaves_one_token(body.top_p):
            ours["top_k"] = 1
        if chat and body.max_completion_tokens is not None:  # Megatron takes its 0 for no limit
            ours["max_tokens"] = body.max_completion_tokens
        try:
            params, _ = common.parse_sampling_params(
                values | ours,
                self._config,
                self._config["tokenizer"],
                completions_mode=not chat,
                return_prompt_tokens=returns_prompt,
            )
        except ValueError as error:
            raise InputError(f"{error}.") from None
        return params

    def _rules(self, body: Body, style: Style) -> Rules:
        biases = [(int(token), bias) for token, bias in (body.logit_bias or {}).items()]
        if any(token >= self._contract.vocab_size for token, _ in biases):
            raise InputError(f"logit_bias takes ids from 0 to {self._contract.vocab_size - 1}.")
        rules = Rules(
            continues=style.continues,
            stops=body.stops,
            keep_stop=style.params.detokenize_stop_sequence,
            logit_bias=[(token, bias) for token, bias in biases if bias],
            frequency_penalty=body.frequency_penalty or 0.0,
            presence_penalty=body.presence_penalty or 0.0,
        )
        if rules.shifts_logits and self._contract.speculative:
            raise InputError(
                "logit_bias, frequency_penalty and presence_penalty need an engine without "
                "speculative decoding."
            )
        return rules

    async def _reply(self, body: Body, prompts: list[Prompt], style: Style) -> Response:
        self._contract.check_settings(style.params)
        rules = self._rules(body, style)
        rules.attach_to(style.params)
        jobs: list[tuple[Answer, SamplingParams]] = []
        for prompt in prompts:
            for index in range(len(jobs), len(jobs) + body.choices):
                params: SamplingParams = copy.copy(style.params)
                params.seed = seed_of(body.seed, index)
                if wanted := params.num_tokens_to_generate:  # the engine would, with a warning each
                    params.num_tokens_to_generate = self._contract.new_tokens(prompt.ids, wanted)
                jobs.append((Answer(index, prompt, rules.transcript(self._vocabulary)), params))
        exchange = Exchange(self._config["client"], self._contract, self._name, style, jobs)
        if body.stream:
            return exchange.stream(
                with_usage=bool((body.stream_options or {}).get("include_usage"))
            )
        return await exchange.whole()


async def _json() -> Any:
    try:
        return await request.get_json(force=True)
    except (BadRequest, RecursionError, UnicodeDecodeError):
        raise InputError("the body is not valid JSON.") from None
