"""One request's trip to the engine and back. If its client leaves, the engine drops the work."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import orjson
from megatron.core.inference.inference_client import InferenceClient, InferenceRequestError
from megatron.core.inference.inference_request import unwrap_serialized_tensors
from megatron.core.inference.text_generation_server.dynamic_text_gen_server.endpoints import common
from quart import Response
from werkzeug.exceptions import HTTPException, abort

from nla_megatron.compat.types import SamplingParams
from nla_megatron.generation.contract import NOT_FINITE, Contract
from nla_megatron.serving.answer import Answer
from nla_megatron.serving.chat_reply import ChatStyle
from nla_megatron.serving.completion_reply import CompletionStyle
from nla_megatron.serving.gate import error_body

type Style = ChatStyle | CompletionStyle


@dataclass(frozen=True)
class Exchange:
    client: InferenceClient
    contract: Contract
    model: str
    style: Style
    jobs: list[tuple[Answer, SamplingParams]]
    """Each answer to come, with its `SamplingParams`."""

    async def whole(self) -> Response:
        with contextlib.ExitStack() as cleanup:
            futures = []
            for request_id, future in self._submit(self.client.add_request_with_id):
                cleanup.callback(self.client.abort_request, request_id)
                futures.append(future)
            try:
                replies = [self._checked(await future) for future in futures]
            except InferenceRequestError as error:
                abort(500, str(error))
        records, reply_id, staged = common.unwrap_batch(replies)
        choices = []
        for (answer, params), record in zip(self.jobs, records, strict=True):
            answer.finish(record, with_offsets=params.return_log_probs)
            choices.append(choice := {"index": answer.index} | self.style.choice(answer))
            common.add_moe_routing_to_choice(choice, record, common.reply_prompt_length(record))
        reply = common.build_response(reply_id, self.style.kind, choices, self._usage(), staged)
        return Response(orjson.dumps(reply | {"model": self.model}), mimetype="application/json")

    def stream(self, *, with_usage: bool) -> Response:
        response = Response(self._events(with_usage), content_type="text/event-stream")
        response.timeout = None
        return response

    async def _events(self, with_usage: bool) -> AsyncGenerator[bytes]:
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": self.style.chunk_kind}
        envelope = head | {"created": int(time.time()), "model": self.model}
        try:
            async with contextlib.aclosing(self._frames()) as frames:
                async for answer, frame in frames:
                    blank = {"index": answer.index, "logprobs": None, "finish_reason": None}
                    for chunk in self._chunks(answer, frame):
                        yield _event(envelope | {"choices": [blank | chunk]})
        except HTTPException as error:
            yield _event(error_body(error.code or 500, str(error.description)))
            return
        if with_usage:
            yield _event(envelope | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    async def _frames(self) -> AsyncGenerator[tuple[Answer, dict[str, Any]]]:
        """Yield what the engine sends for any of the answers, as it comes."""
        arrivals: asyncio.Queue[tuple[Answer, Any]] = asyncio.Queue()

        async def forward(answer: Answer, stream: Any) -> None:
            try:
                async for frame in stream:
                    arrivals.put_nowait((answer, frame))
            except InferenceRequestError as error:
                arrivals.put_nowait((answer, error))

        with contextlib.ExitStack() as cleanup:
            streams = self._submit(self.client.add_request_streaming)
            for (answer, _), stream in zip(self.jobs, streams, strict=True):
                cleanup.callback(self.client.abort_request, stream.request_id)
                cleanup.callback(asyncio.create_task(forward(answer, stream)).cancel)
            unfinished = len(self.jobs)
            while unfinished:
                answer, frame = await arrivals.get()
                if isinstance(frame, Exception):
                    abort(500, str(frame))
                unfinished -= "final" in frame
                yield answer, frame

    def _chunks(self, answer: Answer, frame: dict[str, Any]) -> Iterator[dict[str, Any]]:
        is_first = not answer.record
        if "final" in frame:
            record = unwrap_serialized_tensors(self._checked(frame["final"]))
            answer.finish(record, with_offsets=True)
        else:
            answer.add(frame["partial"])
        if is_first:
            yield from self.style.opening(answer)
        yield from self.style.chunks(answer)
        if answer.is_finished:
            yield self.style.closing(answer) | {
                "generation_token_ids": answer.transcript.ids,
                "generation_log_probs": answer.log_probs,
                "generated_text": answer.transcript.text,
                "generated_length": len(answer.transcript.ids),
            }

    def _submit(self, add: Callable[..., Any]) -> Iterator[Any]:
        for answer, params in self.jobs:
            try:
                yield add(answer.prompt.ids, params, offload_params=answer.prompt.offload_params)
            except (OverflowError, ValueError) as error:
                abort(400, f"offload_params cannot be sent to the engine: {error}")

    def _checked(self, record: dict[str, Any]) -> dict[str, Any]:
        if failure := common.failed_requests_response([record], record.get("prompt_length")):
            abort(failure[1], failure[0])
        if record["finish_reason"] == NOT_FINITE:
            abort(500, self.contract.not_finite)
        return record

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many answers it has."""
        answers = [answer for answer, _ in self.jobs]
        prompts = cached = 0
        for _, group in groupby(answers, lambda answer: id(answer.prompt)):
            records = [answer.record for answer in group]
            prompts += common.reply_prompt_length(records[0])
            cached += max(record.get("num_cached_tokens", 0) for record in records)
        return common.build_usage([prompts], sum(len(a.transcript.ids) for a in answers), [cached])


def _event(payload: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(payload)
