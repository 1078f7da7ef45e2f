"""Run the encoder once, then the decoder a chunk at a time."""

import torch
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.generation.encoder_decoder.decoder_cache import Cache, Half
from nla_megatron.injection.plan import Plan
from nla_megatron.models.injector import injecting
from nla_megatron.models.t5_attention import Chunk, additive


@torch.no_grad()
def prepare(model: Model, sources: Tensor, padding: Tensor, plan: Plan | None = None) -> Half:
    """Return the memory of `sources` `[m, s]`, with `plan` injected. `padding` is true on pads."""
    _check_tokens(sources, padding)
    if padding.all(dim=1).any():
        raise ValueError("a source is all padding")
    with injecting(model, plan):
        mask = padding[:, None, None]
        encoded = model(sources, None, mask, None, None, output_encoder_hidden_only=True)

    layers = model.decoder.layers
    shape = (len(layers), 2, len(sources), layers[0].cross_attention.heads, sources.shape[1])
    keys_values = encoded.new_empty(*shape, model.config.kv_channels)
    for layer, place in zip(layers, keys_values, strict=True):
        place.copy_(layer.cross_attention.keys_values(encoded))
    return Half(keys_values, padding.clone())


def decode(cache: Cache, tokens: Tensor, padding: Tensor | None = None) -> Tensor:
    """Append `tokens` `[rows, n]` to `cache`, and return their logits `[rows, n, vocabulary]`.

    Padding takes up a position, as in Megatron's uncached pass, but nothing attends to it.
    """
    padding = torch.zeros_like(tokens, dtype=torch.bool) if padding is None else padding
    _check_tokens(tokens, padding)
    rows, count = tokens.shape
    if rows != cache.past.rows:
        raise ValueError(f"batch: the chunk has {rows} rows, but the cache has {cache.past.rows}")
    with cache.extending(count) as past:
        positions = torch.arange(cache.length, cache.length + count, device=tokens.device)
        past.padding[:, positions] = padding
        return run_chunk(cache.model, cache.memory, past, tokens, positions)


@torch.no_grad()
def run_chunk(model: Model, memory: Half, past: Half, tokens: Tensor, positions: Tensor) -> Tensor:
    """Write `past` at `positions` and return the logits. A CUDA graph can capture this."""
    dtype = past.keys_values.dtype
    distance = positions[:, None] - torch.arange(past.capacity, device=positions.device)
    hidden_keys = (distance < 0) | past.padding[:, None, None]
    hidden = model.decoder(
        model.embedding(tokens, positions.expand_as(tokens)),
        attention_mask=additive(hidden_keys, _position_bias(model, distance), dtype),
        context_mask=additive(memory.padding[:, None, None], None, dtype),
        inference_context=Chunk(positions, past.keys_values, memory.keys_values),
    )
    tied = model.share_embeddings_and_output_weights
    weight = model.shared_embedding_or_output_weight() if tied else None
    logits, _ = model.output_layer(hidden, weight=weight, runtime_gather_output=True)
    return logits.transpose(0, 1)


def _position_bias(model: Model, distance: Tensor) -> Tensor | None:
    """Return this rank's `[heads, n, capacity]`, for keys `distance` behind their queries."""
    if model.position_embedding_type == "learned_absolute":
        return None
    if model.position_embedding_type != "relative":
        raise ValueError("position_embedding_type must be relative or learned_absolute")
    # Only the distance matters, so the bias of every query on key 0 is the whole table.
    table = model.decoder_relative_pos_emb(distance.shape[1], 1)[0, :, :, 0]
    group = model.decoder.layers[0].self_attention.tp_group
    return table.chunk(group.size())[group.rank()][:, distance.clamp(min=0)]


def _check_tokens(tokens: Tensor, padding: Tensor) -> None:
    if tokens.ndim != 2 or not tokens.numel():
        raise ValueError(f"tokens must be [rows, n] and not empty, got {list(tokens.shape)}")
    if (padding.dtype, padding.shape) != (torch.bool, tokens.shape):
        raise ValueError(
            f"padding must be bool {list(tokens.shape)}, true on pads, "
            f"got {padding.dtype} {list(padding.shape)}"
        )
