"""Splicing: putting another vector in the place of a block's output, and running the rest.

All ranks of one copy of the model make the same calls, and each gets the whole result.
Shapes: n texts, C candidates for each, T tokens, V the vocabulary, d the model's width.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nla_megatron.compat.devices import device, to_device
from nla_megatron.compat.types import Model
from nla_megatron.errors import InputError, not_finite
from nla_megatron.models.forward import Rows, run_forward, run_stage
from nla_megatron.models.token_batches import BATCH_TOKENS, TokenBatch, batch_rows

TEXTS_A_BATCH = 64
"""Each candidate has a whole row of logits in float32, so short texts must not fill a batch."""


def spliced_logits(
    model: Model, ids: Sequence[int], layer: int, positions: Sequence[int], vectors: Tensor
) -> Tensor:
    """Return the logits `[T, V]`, with `vectors` as block `layer`'s output at `positions`."""
    with _replacing(model, layer, torch.tensor(positions, dtype=torch.long), vectors):
        return run_forward(model, torch.tensor([ids]))[0]


def divergences(model: Model, texts: Rows, layer: int, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Put each of `candidates` `[n, C, d]` at its text's last token, as block `layer`'s output.

    Return KL(true ‖ new) of the next token, `[n, C]`, and the vectors that were replaced, `[n, d]`.
    Where the model allows, a text is run once, and each candidate costs one more token.
    """
    from nla_megatron.models.packing import obstacle

    count, shares = candidates.shape[1], obstacle(model) is None
    tokens = (len(ids) + count if shares else len(ids) * (1 + count) for ids in texts)
    costs = {row: max(cost, BATCH_TOKENS // TEXTS_A_BATCH) for row, cost in enumerate(tokens)}
    found = torch.empty(len(texts), count + candidates.shape[2])
    for rows in batch_rows(costs, model.config):
        chosen = [texts[row] for row in rows]
        found[rows] = _run_batch(model, chosen, layer, candidates[rows], shares=shares).cpu()
    if not found.isfinite().all():
        raise InputError(not_finite(model.config.params_dtype))
    return found[:, :count], found[:, count:]


def _run_batch(
    model: Model, texts: Rows, layer: int, candidates: Tensor, *, shares: bool
) -> Tensor:
    """Return `[n, C + d]`. Each text has a row as it is, and then one for each candidate."""
    from nla_megatron.models.head import head_at, whole_sequence

    config, count = model.config, candidates.shape[1]
    rows = [ids for ids in texts for _ in range(1 + count)]
    if shares:
        shared = [length for ids in texts for length in [0] + [len(ids) - 1] * count]
        batch = TokenBatch.packed(rows, config, shared)
    else:
        batch = TokenBatch.of(rows, config)
    places = batch.places([[len(ids) - 1] for ids in rows]).view(len(texts), -1)
    # Spares, so that tensor-parallel ranks can take equal shares.
    even = F.pad(places.flatten(), (0, -len(rows) % config.tensor_model_parallel_size))
    found = torch.zeros(len(texts), count + config.hidden_size, device=device())

    def keep_own(block: Any, inputs: Any, output: Any) -> None:
        states = whole_sequence(model, _hidden_of(output)).flatten(0, 1)
        found[:, count:] = states[to_device(places[:, 0])]

    def compare(hidden: Tensor) -> Tensor:
        logits = head_at(model, hidden, to_device(even), gather=True)[: len(rows), 0]
        # Padded vocabulary has the lowest float, whose differences would not be finite.
        log_probs = logits.float().log_softmax(-1).clamp(min=-1e4).unflatten(0, places.shape)
        true, new = log_probs[:, :1], log_probs[:, 1:]
        found[:, :count] = (true.exp() * (true - new)).sum(-1)
        return hidden

    with contextlib.ExitStack() as hooks:
        for block in _blocks_here(model, layer):
            hooks.enter_context(block.register_forward_hook(keep_own))
        with _replacing(model, layer, places[:, 1:].flatten(), candidates.flatten(0, 1)):
            run_stage(model, batch, read=compare)
    if (stages := model.pg_collection.pp).size() > 1:
        dist.all_reduce(found, group=stages)  # each value is on one stage
    return found.detach()


@contextlib.contextmanager
def _replacing(model: Model, layer: int, places: Tensor, vectors: Tensor) -> Iterator[None]:
    """`places` count through Megatron's `[S, B]` order, as those of a `TokenBatch` do."""

    def write(block: Any, inputs: Any, output: Any) -> None:
        hidden = _hidden_of(output)
        length, rows = hidden.shape[:2]
        shard = model.pg_collection.tp.rank() if model.config.sequence_parallel else 0
        positions = places // rows - shard * length
        here = (positions >= 0) & (positions < length)
        where = to_device(positions[here]), to_device(places[here] % rows)
        hidden[where] = to_device(vectors[here]).to(hidden.dtype)

    with contextlib.ExitStack() as hooks:
        for block in _blocks_here(model, layer):
            hooks.enter_context(block.register_forward_hook(write))
        yield


def _blocks_here(model: Model, layer: int) -> list[Any]:
    """Return block `layer`, or nothing if another pipeline stage has it."""
    assert 0 <= layer < model.config.num_layers
    return [block for block in model.decoder.layers if block.layer_number == layer + 1]


def _hidden_of(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
