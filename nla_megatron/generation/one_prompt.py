"""Continuing one prompt, with any model: one that takes vectors, or one that has no sidecar."""

import numpy as np

from nla_megatron.data.activations import open_activations
from nla_megatron.data.precedence import Overrides, merge_sidecars
from nla_megatron.data.vectors import check_rows
from nla_megatron.generation.contract import match_sites
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.generation.generator import load_generator
from nla_megatron.generation.requests import Decoding, Request
from nla_megatron.prompts.markers import encode_prompt, marker_text, settle_marker
from nla_megatron.prompts.templates import INJECT
from nla_megatron.prompts.tokenizing import encode_texts
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import ModelSource


def continue_prompt(
    source: ModelSource,
    text: str,
    vector_file: str | None,
    overrides: Overrides,
    decoding: Decoding,
    layout: Layout,
    *,
    chat: bool,
) -> str:
    """Return the new text. With `chat`, the prompt is a user's turn."""
    tokenizer, width = source.tokenizer, source.architecture.width
    sidecar = merge_sidecars(overrides, source.sidecar, width=width)
    vectors = _read_vectors(vector_file, width) if vector_file else np.empty((0, width), np.float32)
    placeholders = text.count(INJECT)
    if injects := bool(len(vectors) or placeholders):
        sidecar = settle_marker(overrides, source.sidecar, tokenizer, width=width)
        text = text.replace(INJECT, marker_text(tokenizer, sidecar))
    ids = encode_prompt(tokenizer, text, sidecar) if chat else encode_texts(tokenizer, [text])[0]
    match_sites(ids, sidecar, len(vectors), placeholders=placeholders, tokenizer=tokenizer)

    length = min(len(ids) + max(decoding.max_new_tokens, 1), source.architecture.positions)
    options = EngineOptions(max_length=length, max_requests=1)
    generator = load_generator(source, layout, sidecar if injects else None, options)
    [completion] = generator.generate([Request(ids, vectors if injects else None)], decoding)
    return tokenizer.decode(completion.answer_ids, skip_special_tokens=True)


def _read_vectors(path: str, width: int) -> np.ndarray:
    file = open_activations(path)
    rows = np.concatenate([file.vectors(row, width=width) for row in range(len(file))])
    return check_rows(rows, width)
