"""Labels that also say how the subject itself goes on from a vector's token."""

from typing import Any

import torch

from nla_megatron.data.row_readers import IDS
from nla_megatron.extraction.picking import with_continuation
from nla_megatron.generation.engine_options import EngineOptions, has_recurrent_states
from nla_megatron.generation.engine_tokenizer import EngineTokenizer
from nla_megatron.generation.generator import Generator
from nla_megatron.generation.requests import Completion, Decoding, Request
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import ModelSource

GPU_REQUESTS = 1024
"""Short texts need little cache, from which the engine would infer a small batch."""


def text_generator(source: ModelSource, layout: Layout, length: int) -> Generator:
    """Load the subject, to continue many texts to at most `length` tokens."""
    model = load_model(source, layout)
    has_room = torch.cuda.is_available() and not has_recurrent_states(model)
    options = EngineOptions(max_length=length, max_requests=GPU_REQUESTS if has_room else None)
    return Generator(model, EngineTokenizer(source), options)


class Continuer:
    def __init__(self, source: ModelSource, layout: Layout, context: int, tokens: int) -> None:
        """It writes `tokens` after at most `context`, as far as the model has positions."""
        self._tokenizer, self._tokens = source.tokenizer, tokens
        self._length = min(context + tokens, source.architecture.positions)
        self._generator = text_generator(source, layout, self._length)

    def extend(self, rows: list[dict[str, Any]]) -> None:
        """Add the greedy continuation to each row's label."""
        rows = [row for row in rows if len(row[IDS]) < self._length]
        requests = [
            Request(ids, max_new_tokens=min(self._tokens, self._length - len(ids)))
            for ids in (row[IDS].tolist() for row in rows)
        ]
        # Unlike `generate`, a stream leaves each copy of the model to its own rows.
        for turn in self._generator.stream(requests, Decoding(temperature=0, seed=0)):
            for index, answer in turn.items():
                if isinstance(answer, Completion):
                    label, ids = rows[index]["label"], answer.answer_ids
                    rows[index]["label"] = with_continuation(self._tokenizer, label, ids)
