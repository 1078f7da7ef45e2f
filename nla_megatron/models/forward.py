"""The forward pass: a borrowed model run on batches, without gradients or a cache.

All ranks of one copy of the model make the same calls, and each gets the whole result.
Shapes: B rows, S positions, n chosen positions, d the model's width.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nla_megatron.compat.devices import device
from nla_megatron.errors import InputError, not_finite
from nla_megatron.injection.plan import NO_SITE, Plan, rescale
from nla_megatron.models.injector import injecting, sidecar_of
from nla_megatron.prompts.samples import Sample
from nla_megatron.runtime.ranks import use_layout

BATCH_TOKENS = 8192


def states_at(
    model: Any,
    sequences: Sequence[Sequence[int]],
    positions: Sequence[Sequence[int]],
    blocks: Sequence[int],
) -> Tensor:
    """Return float32 `[n, L, d]` on CPU: L blocks' outputs at each position of each sequence."""
    from nla_megatron.models.head import whole_sequence

    shape = (len(blocks), model.config.hidden_size)

    def run(tokens: Tensor, rows: Tensor) -> Tensor:
        states = torch.zeros(len(rows), *shape, device=device())

        def keep(column: int, block: Any, inputs: Any, output: Any) -> None:
            hidden = output[0] if isinstance(output, tuple) else output
            states[:, column] = whole_sequence(model, hidden).flatten(0, 1)[rows]

        here = {block.layer_number - 1: block for block in model.decoder.layers}
        with contextlib.ExitStack() as hooks:
            for column, number in enumerate(blocks):
                if number in here:
                    hooks.enter_context(here[number].register_forward_hook(partial(keep, column)))
            run_forward(model, tokens, read=lambda hidden: hidden.new_zeros(1))
        if (stages := model.pg_collection.pp).size() > 1:
            dist.all_reduce(states, group=stages)  # each block is on one stage
        return states

    return _vectors_at(model, sequences, positions, run, shape)


def values_at(
    model: Any, sequences: Sequence[Sequence[int]], positions: Sequence[Sequence[int]]
) -> Tensor:
    """Like `states_at`, for the output of a value head: `[n, d]`."""
    from nla_megatron.models.head import head_at

    def run(tokens: Tensor, rows: Tensor) -> Tensor:
        return run_forward(model, tokens, read=partial(head_at, model, rows=rows, gather=True))[
            :, 0
        ]

    return _vectors_at(model, sequences, positions, run, (model.config.hidden_size,))


def log_probs(model: Any, samples: Sequence[Sample]) -> list[Tensor]:
    """Return the log-probability of each sample's response tokens, with its vectors injected."""
    from nla_megatron.models.head import log_probs_at

    found = [torch.empty(0)] * len(samples)
    lengths = {i: len(s.tokens) for i, s in enumerate(samples) if len(s.tokens) > s.prompt_length}
    for rows in _batches(lengths):
        batch = [samples[row] for row in rows]
        tokens = _padded([sample.tokens for sample in batch])
        positions = [range(s.prompt_length - 1, len(s.tokens) - 1) for s in batch]
        places = _places(model, positions)
        labels = tokens.roll(-1, 1).T.flatten().to(device())[places]
        read = partial(log_probs_at, model, rows=places, labels=labels)
        values = run_forward(model, tokens, _plan(model, batch, tokens), read=read)
        for row, part in zip(rows, _by_row(values, positions), strict=True):
            found[row] = part
    return found


@torch.no_grad()
def run_forward(
    model: Any,
    tokens: Tensor,
    plan: Plan | None = None,
    *,
    read: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Run one batch through all pipeline stages, and return the head's output, `[B, S, ...]`.

    Rows of `tokens` `[B, S]` may be padded on the right, where causal attention hides them. `read`
    takes the head's place: it gets the last stage's hidden states, in Megatron's order.
    """
    if hasattr(model, "encoder"):
        raise InputError("this command needs a decoder-only model, not an encoder-decoder.")
    config, stages = model.config, model.pg_collection.pp
    use_layout(config)
    batch, length = tokens.shape
    shards = config.tensor_model_parallel_size if config.sequence_parallel else 1
    padding = (0, -length % shards)
    tokens = F.pad(tokens.to(device()), padding)
    positions = torch.arange(tokens.shape[1], device=device()).clamp(max=length - 1)
    if plan is not None:
        plan = Plan(F.pad(plan.slots.to(device()), padding, value=NO_SITE), plan.vectors)

    if not model.pre_process:
        shape = (tokens.shape[1] // shards, batch, config.hidden_size)
        received = torch.empty(shape, dtype=config.params_dtype, device=device())
        dist.recv(received, group=stages, group_src=stages.rank() - 1)
        model.set_input_tensor(received)
    with injecting(model, plan):
        result = model(
            tokens,
            positions.expand_as(tokens),
            None,
            runtime_gather_output=True,
            output_processor=read and (lambda hidden_states, **unused: read(hidden_states)),
        )
    if not model.post_process:
        dist.send(result.contiguous(), group=stages, group_dst=stages.rank() + 1)
    # Even under no_grad, Megatron marks some outputs as needing a gradient.
    result = _from_last_stage(result.detach(), stages)
    return result if read else result[:, :length]


def _vectors_at(
    model: Any,
    sequences: Sequence[Sequence[int]],
    positions: Sequence[Sequence[int]],
    run: Callable[[Tensor, Tensor], Tensor],
    shape: tuple[int, ...],
) -> Tensor:
    found = [torch.empty(0, *shape)] * (len(sequences) + 1)
    for rows in _batches({row: max(wanted) + 1 for row, wanted in enumerate(positions) if wanted}):
        wanted = [positions[row] for row in rows]
        tokens = _padded([sequences[row][: max(positions[row]) + 1] for row in rows])
        states = run(tokens, _places(model, wanted))
        for row, part in zip(rows, _by_row(states, wanted), strict=True):
            found[row] = part
    vectors = torch.cat(found)
    if not vectors.isfinite().all():
        raise InputError(not_finite(model.config.params_dtype))
    return vectors


def _batches(lengths: dict[int, int]) -> Iterator[list[int]]:
    """Group rows of like length: at most a quarter of a batch is padding."""
    rows: list[int] = []
    for row in sorted(lengths, key=lengths.__getitem__, reverse=True):
        longest = lengths[rows[0]] if rows else 0
        if longest * (len(rows) + 1) > BATCH_TOKENS or lengths[row] < 0.75 * longest:
            yield rows
            rows = []
        rows.append(row)
    if rows:
        yield rows


def _padded(sequences: Sequence[Sequence[int]]) -> Tensor:
    return pad_sequence([torch.tensor(ids, dtype=torch.long) for ids in sequences], True)


def _places(model: Any, positions: Sequence[Sequence[int]]) -> Tensor:
    """Count each row's positions through Megatron's `[S, B]`, with spares to shard them evenly."""
    places = [at * len(positions) + row for row, wanted in enumerate(positions) for at in wanted]
    spares = [0] * (-len(places) % model.config.tensor_model_parallel_size)
    return torch.tensor(places + spares, device=device())


def _by_row(values: Tensor, positions: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
    counts = [len(wanted) for wanted in positions]
    return values[: sum(counts)].float().cpu().split(counts)


def _plan(model: Any, samples: Sequence[Sample], tokens: Tensor) -> Plan | None:
    if not any(sample.sites for sample in samples):
        return None
    sites = torch.zeros_like(tokens, dtype=torch.bool)
    for row, sample in zip(sites, samples, strict=True):
        row[sample.sites] = True
    raw = torch.cat([torch.tensor(sample.vectors) for sample in samples if sample.sites])
    sidecar = sidecar_of(model)
    return Plan.from_sites(sites, rescale(raw, sidecar.injection_scale if sidecar else None))


def _from_last_stage(result: Tensor, stages: dist.ProcessGroup) -> Tensor:
    if (last := stages.size() - 1) == 0:
        return result
    outline: list[Any] = [result.shape, result.dtype]
    dist.broadcast_object_list(outline, group=stages, group_src=last)
    shape, dtype = outline
    result = result.contiguous() if stages.rank() == last else result.new_empty(shape, dtype=dtype)
    dist.broadcast(result, group=stages, group_src=last)
    return result
