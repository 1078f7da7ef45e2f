"""The choices of a `/v1/completions` reply, whole or in chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nla_megatron.compat.types import SamplingParams
from nla_megatron.generation.transcript import Transcript
from nla_megatron.generation.vocabulary import Vocabulary
from nla_megatron.serving.answer import Answer, Scored, scored


@dataclass(frozen=True)
class CompletionStyle:
    vocabulary: Vocabulary
    params: SamplingParams
    echo: bool

    kind = chunk_kind = "text_completion"
    continues = True

    def choice(self, answer: Answer) -> dict[str, Any]:
        record, (text, tokens) = answer.record, answer.take()
        if self.echo:
            text, tokens = (
                self._echo(answer) + text,
                self._prompt(answer) + self._past(answer, tokens),
            )
        if (log_probs := self._log_probs(tokens)) and not self.params.top_n_logprobs:
            log_probs["top_logprobs"] = None
        choice = {
            "text": text,
            "logprobs": log_probs,
            "finish_reason": answer.finish_reason,
            "prompt_token_ids": record["prompt_tokens"],
            "generation_token_ids": answer.transcript.ids,
            **{key: record.get(key) for key in ("acceptance_step_lengths", "ttft", "tpot")},
        }
        if record.get("payload_offloaded"):
            return choice | {"logprobs": None}
        return choice | {"generation_log_probs": answer.log_probs}

    def opening(self, answer: Answer) -> Iterator[dict[str, Any]]:
        if self.echo:
            yield {"text": self._echo(answer), "logprobs": self._log_probs(self._prompt(answer))}

    def chunks(self, answer: Answer) -> Iterator[dict[str, Any]]:
        text, tokens = answer.take()
        if text or tokens:
            tokens = self._past(answer, tokens) if self.echo else tokens
            yield {"text": text, "logprobs": self._log_probs(tokens)}

    def closing(self, answer: Answer) -> dict[str, Any]:
        return {"text": "", "finish_reason": answer.finish_reason}

    def _echo(self, answer: Answer) -> str:
        prompt = answer.prompt
        if prompt.text is not None:
            return prompt.text
        return self.vocabulary.text(prompt.ids, continues=False, special=True)

    def _past(self, answer: Answer, tokens: list[Scored]) -> list[Scored]:
        """Count their offsets from the start of the echo."""
        length = len(self._echo(answer)) if tokens else 0
        return [replace(token, offset=length + token.offset) for token in tokens]

    def _prompt(self, answer: Answer) -> list[Scored]:
        if not self.params.return_log_probs:
            return []
        transcript = Transcript(self.vocabulary, continues=False)
        transcript.add(answer.prompt.ids)
        log_probs = answer.record.get("prompt_log_probs") or []
        tops = answer.record.get("prompt_top_n_logprobs") or []
        pairs = enumerate(zip(transcript.ids, transcript.offsets, strict=True), -1)
        return [scored(token, offset, log_probs, tops, at) for at, (token, offset) in pairs]

    def _log_probs(self, tokens: list[Scored]) -> dict[str, Any] | None:
        if not self.params.return_log_probs:
            return None
        return {
            "tokens": [self._name(token.token) for token in tokens],
            "token_logprobs": [token.log_prob for token in tokens],
            "text_offset": [token.offset for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
        }

    def _top(self, token: Scored) -> dict[str, float] | None:
        """The token that was drawn is always among them."""
        if token.log_prob is None or not self.params.top_n_logprobs:
            return None
        top, names = token.top | {token.token: token.log_prob}, {self._name(token.token)}
        named = {}
        for other, log_prob in top.items():
            name = self._name(other)
            if other != token.token and name in names:  # SentencePiece has each letter twice
                name = f"token_id:{other}"
            names.add(name)
            named[name] = log_prob
        return named

    def _name(self, token: int) -> str:
        spelling = self.vocabulary.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
