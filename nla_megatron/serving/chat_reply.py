"""The choices of a `/v1/chat/completions` reply, whole or in chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nla_megatron.compat import chat_endpoint as stock
from nla_megatron.compat.types import SamplingParams
from nla_megatron.generation.vocabulary import Vocabulary
from nla_megatron.serving.answer import Answer, Scored


@dataclass(frozen=True)
class ChatStyle:
    vocabulary: Vocabulary
    params: SamplingParams
    options: Any
    """Megatron's reading of the fields that are not sampling settings."""
    parsers: list[str] | None
    """The names of Megatron's tool and reasoning parsers that a script asked for."""
    _parsing: dict[int, Any] = field(default_factory=dict)
    _text_sent: dict[int, str] = field(default_factory=dict)

    kind, chunk_kind = "chat.completion", "chat.completion.chunk"
    continues = False

    def choice(self, answer: Answer) -> dict[str, Any]:
        options, record, (text, tokens) = self.options, answer.record, answer.take()
        message, reason = self.message(text), answer.finish_reason
        if reason == "stop" and "tool_calls" in message and not options.is_named_tool_choice:
            reason = "tool_calls"
        if record.get("payload_offloaded"):
            return {"message": message, "logprobs": None, "finish_reason": reason}
        if options.return_tokenized_data:
            message["prompt_token_ids"] = record["prompt_tokens"]
            message["generation_token_ids"] = answer.transcript.ids
            message["generation_log_probs"] = (
                answer.log_probs if self.params.return_log_probs else None
            )
        if options.return_raw_text:
            prompt = self.vocabulary.text(record["prompt_tokens"], continues=False, special=True)
            message["raw_text"] = prompt + text
        log_probs = self._log_probs(answer, tokens)
        return {"message": message, "logprobs": log_probs, "finish_reason": reason}

    def message(self, text: str) -> dict[str, Any]:
        if not self.parsers:
            return {"role": "assistant", "content": text}
        options = self.options
        content, found = stock.apply_parsers(
            text, options.tools, self.parsers, options.tools_requested, options.chat_template_kwargs
        )
        message = {"role": "assistant", "content": content or ""}
        if "reasoning" in found:
            message |= {"content": content or None, "reasoning_content": found["reasoning"]}
        if calls := found.get("tool_calls"):
            is_forced = options.is_named_tool_choice or options.tool_choice == "required"
            message["content"] = "" if is_forced else content or ""
            message["tool_calls"] = calls if options.parallel_tool_calls else calls[:1]
        return message

    def opening(self, answer: Answer) -> Iterator[dict[str, Any]]:
        if self.parsers:
            [parser] = stock.streaming_chat_parsers(self.parsers, self.options, 1)
            self._parsing[answer.index], self._text_sent[answer.index] = parser, ""
        yield {"delta": {"role": "assistant", "content": ""}}

    def chunks(self, answer: Answer) -> Iterator[dict[str, Any]]:
        text, tokens = answer.take()
        deltas = [{"content": text}] if text else []
        if parser := self._parsing.get(answer.index):
            self._text_sent[answer.index] += text
            deltas = parser.parse(self._text_sent[answer.index], finished=answer.is_finished)
        if tokens:
            first = deltas.pop(0) if deltas else {"content": ""}
            yield {"delta": first, "logprobs": self._log_probs(answer, tokens)}
        yield from ({"delta": delta} for delta in deltas)

    def closing(self, answer: Answer) -> dict[str, Any]:
        reason = answer.finish_reason
        if parser := self._parsing.get(answer.index):
            reason = parser.finish_reason({"finish_reason": reason})
        return {"delta": {}, "finish_reason": reason}

    def _log_probs(self, answer: Answer, tokens: list[Scored]) -> dict[str, Any] | None:
        if not self.params.return_log_probs:
            return None

        def entry(token: int, log_prob: float | None, continues: bool) -> dict[str, Any]:
            spelling = self.vocabulary.spelling(token, continues=continues)
            return {
                "token": spelling.decode(errors="backslashreplace"),
                "logprob": log_prob,
                "bytes": [] if answer.transcript.hides(token) else list(spelling),
            }

        content = [
            entry(drawn.token, drawn.log_prob, drawn.continues)
            | {"top_logprobs": [entry(*pair, drawn.continues) for pair in drawn.top.items()]}
            for drawn in tokens
        ]
        return {"content": content}
