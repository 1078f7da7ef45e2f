"""The forward pass: a borrowed model run on batches, without gradients or a cache.

All ranks of one copy of the model make the same calls, and each gets the whole result.
Shapes: B rows, S positions, n chosen positions, d the model's width.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nla_megatron.compat.devices import device, to_device
from nla_megatron.compat.types import Model
from nla_megatron.errors import InputError, not_finite
from nla_megatron.injection.plan import NO_SITE, Plan, rescale
from nla_megatron.models.injector import injecting, sidecar_of
from nla_megatron.models.token_batches import TokenBatch, batch_rows, sequence_shards
from nla_megatron.models.turns import use_model
from nla_megatron.prompts.samples import Sample

type Rows = Sequence[Sequence[int]]

type Queued[Result] = Callable[[], Result]
"""Work that the GPU has been given. Call it, on any thread, to wait for the result."""


def queue_states_at(
    model: Model, sequences: Rows, positions: Rows, blocks: Sequence[int]
) -> Queued[Tensor]:
    """Queue float32 `[n, L, d]` on CPU: L blocks' outputs at each position of each sequence."""
    from nla_megatron.models.head import whole_sequence

    def run(batch: TokenBatch, places: Tensor, states: Tensor, rows: list[int]) -> None:
        def keep(column: int, block: Any, inputs: Any, output: Any) -> None:
            hidden = output[0] if isinstance(output, tuple) else output
            states[:, column] = whole_sequence(model, hidden).flatten(0, 1)[places]

        here = {block.layer_number - 1: block for block in model.decoder.layers}
        with contextlib.ExitStack() as hooks:
            for column, number in enumerate(blocks):
                if number in here:
                    hooks.enter_context(here[number].register_forward_hook(partial(keep, column)))
            run_stage(model, batch, read=lambda hidden: hidden)

    shape = (len(blocks), model.config.hidden_size)
    return partial(_joined, model, _queue(model, sequences, positions, run, shape), shape)


def values_at(model: Model, sequences: Rows, positions: Rows) -> Tensor:
    """Return `[n, d]`: the output of a value head at each position of each sequence."""
    from nla_megatron.models.head import head_at

    def run(batch: TokenBatch, places: Tensor, values: Tensor, rows: list[int]) -> None:
        run_stage(
            model, batch, read=lambda h: values.copy_(head_at(model, h, places, gather=True)[:, 0])
        )

    shape = (model.config.hidden_size,)
    return _joined(model, _queue(model, sequences, positions, run, shape), shape)


def log_probs(model: Model, samples: Sequence[Sample]) -> list[Tensor]:
    """Return the log-probability of each sample's response tokens, with its vectors injected."""
    from nla_megatron.models.head import log_probs_at

    def run(batch: TokenBatch, places: Tensor, values: Tensor, rows: list[int]) -> None:
        chosen = [samples[row] for row in rows]
        answers = [token for s in chosen for token in s.tokens[s.prompt_length :]]
        labels = to_device(F.pad(torch.tensor(answers), (0, len(places) - len(answers))))
        plan = _plan(model, chosen, batch)
        run_stage(
            model, batch, plan, lambda h: values.copy_(log_probs_at(model, h, places, labels))
        )

    positions = [range(s.prompt_length - 1, len(s.tokens) - 1) for s in samples]
    found = _queue(model, [sample.tokens for sample in samples], positions, run, ())()
    return [found.get(row, torch.empty(0)) for row in range(len(samples))]


def run_forward(model: Model, tokens: Tensor, plan: Plan | None = None) -> Tensor:
    """Run `tokens` `[B, S]` through all pipeline stages, and return the head's `[B, S, ...]`."""
    batch = TokenBatch.padded(tokens.cpu(), model.config)
    if plan is not None:
        padding = (0, batch.tokens.shape[1] - tokens.shape[1])
        plan = Plan(F.pad(plan.slots.to(device()), padding, value=NO_SITE), plan.vectors)
    # Even under no_grad, Megatron marks some outputs as needing a gradient.
    output = run_stage(model, batch, plan).detach()
    return _from_last_stage(output, model.pg_collection.pp)[:, : tokens.shape[1]]


def _queue(
    model: Model,
    sequences: Rows,
    positions: Rows,
    run: Callable[[TokenBatch, Tensor, Tensor, list[int]], None],
    shape: tuple[int, ...],
) -> Queued[dict[int, Tensor]]:
    """Give the GPU every batch, and wait for none. The result has each row that has positions.

    `run(batch, places, values, rows)` fills this stage's share of `values`, `[n, *shape]`.
    """
    config, stages, found = model.config, model.pg_collection.pp, dict[int, Tensor]()
    lengths = {row: max(wanted) + 1 for row, wanted in enumerate(positions) if wanted}
    for rows in batch_rows(lengths, config):
        batch = TokenBatch.of([sequences[row][: lengths[row]] for row in rows], config)
        places = batch.places([positions[row] for row in rows])
        # Spares, so that tensor-parallel ranks can take equal shares.
        even = to_device(F.pad(places, (0, -len(places) % config.tensor_model_parallel_size)))
        values = torch.zeros(len(even), *shape, dtype=torch.float32, device=device())
        with _last_mlp_only_at(model, even):
            run(batch, even, values, rows)
        if stages.size() > 1:
            dist.all_reduce(values, group=stages)  # each value is on one stage
        arriving = values.detach()[: len(places)].to("cpu", non_blocking=True)
        found.update(zip(rows, arriving.split([len(positions[row]) for row in rows]), strict=True))
    arrived = torch.cuda.current_stream().record_event() if torch.cuda.is_available() else None

    def wait() -> dict[int, Tensor]:
        if arrived is not None:
            arrived.synchronize()
        return found

    return wait


def _joined(model: Model, queued: Queued[Mapping[int, Tensor]], shape: tuple[int, ...]) -> Tensor:
    found = queued()
    # In NumPy, since waking torch's threads can take longer than the copy.
    rows = (found[row].numpy() for row in sorted(found))
    vectors = np.concatenate([np.empty((0, *shape), np.float32), *rows])
    if not np.isfinite(vectors).all():
        raise InputError(not_finite(model.config.params_dtype))
    return torch.from_numpy(vectors)


@torch.no_grad()
def run_stage(
    model: Model,
    batch: TokenBatch,
    plan: Plan | None = None,
    read: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`read` takes the head's place: it gets the last stage's hidden states, `[S, B, d]`."""
    if hasattr(model, "encoder"):
        raise InputError("this command needs a decoder-only model, not an encoder-decoder.")
    config, stages = model.config, model.pg_collection.pp
    use_model(model)
    if not model.pre_process:
        rows, length = batch.tokens.shape
        shape = (length // sequence_shards(config), rows, config.hidden_size)
        received = torch.empty(shape, dtype=config.params_dtype, device=device())
        dist.recv(received, group=stages, group_src=stages.rank() - 1)
        model.set_input_tensor(received)
    from nla_megatron.models.packing import rotating

    positions = to_device(batch.positions)
    with injecting(model, plan), rotating(model, batch.packing, positions):
        result = model(
            to_device(batch.tokens),
            positions,
            None,
            packed_seq_params=batch.packing,
            runtime_gather_output=True,
            output_processor=read and (lambda hidden_states, **unused: read(hidden_states)),
        )
    if not model.post_process:
        dist.send(result.contiguous(), group=stages, group_dst=stages.rank() + 1)
    return result


@contextlib.contextmanager
def _last_mlp_only_at(model: Model, places: Tensor) -> Iterator[None]:
    """No token attends to the last block's output, so its MLP can skip those that are not read."""
    from megatron.core.transformer.mlp import MLP

    config = model.config
    mlp = getattr(model.decoder.layers[-1], "mlp", None) if model.post_process else None
    if not isinstance(mlp, MLP) or config.sequence_parallel or config.fp8 or config.fp4:
        yield
        return
    shapes: list[torch.Size] = []

    def choose(mlp: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        shapes.append(inputs[0].shape)
        return inputs[0].flatten(0, 1)[places, None], *inputs[1:]

    def spread(mlp: Any, inputs: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        chosen, bias = output
        whole = chosen.new_zeros(shapes.pop())
        whole.flatten(0, 1).index_copy_(0, places, chosen[:, 0])
        return whole, bias

    with mlp.register_forward_pre_hook(choose), mlp.register_forward_hook(spread):
        yield


def _plan(model: Model, samples: Sequence[Sample], batch: TokenBatch) -> Plan | None:
    if not any(sample.sites for sample in samples):
        return None
    sites = torch.zeros(batch.tokens.numel(), dtype=torch.bool)
    sites[batch.places([sample.sites for sample in samples])] = True
    raw = torch.cat([torch.tensor(sample.vectors) for sample in samples if sample.sites])
    sidecar = sidecar_of(model)
    vectors = rescale(raw, sidecar.injection_scale if sidecar else None)
    plan = Plan.from_sites(sites.view(-1, len(batch.tokens)).T, vectors)
    return Plan(to_device(plan.slots), to_device(plan.vectors))


def _from_last_stage(result: Tensor, stages: dist.ProcessGroup) -> Tensor:
    if (last := stages.size() - 1) == 0:
        return result
    outline: list[Any] = [result.shape, result.dtype]
    dist.broadcast_object_list(outline, group=stages, group_src=last)
    shape, dtype = outline
    result = result.contiguous() if stages.rank() == last else result.new_empty(shape, dtype=dtype)
    dist.broadcast(result, group=stages, group_src=last)
    return result
