"""One batch through Megatron's pipeline schedule, with gradients or without."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import unwrap_model

from nla_megatron.compat.layer_seams import configured
from nla_megatron.compat.types import Model
from nla_megatron.errors import InputError
from nla_megatron.models.injector import sidecar_of
from nla_megatron.prompts.samples import Sample
from nla_megatron.runtime.host_threads import one_host_thread
from nla_megatron.runtime.ranks import use_layout
from nla_megatron.training.forward_step import ForwardStep
from nla_megatron.training.objectives import Objective
from nla_megatron.training.sample_stream import Batch, as_batch


def run_pass(
    model: Model,
    samples: Sequence[Sample],
    objective: Objective,
    micro_batch_size: int,
    *,
    backward: bool,
) -> dict[str, float]:
    """Return the objective's figures. For `backward`, the model is wrapped in Megatron's DDP.

    Every rank passes the whole batch, and gets the figures. Replicas share the work.
    """
    chunk = unwrap_model(model)
    with set_to_train(chunk), torch.set_grad_enabled(backward), one_host_thread():
        batches = micro_batches(chunk, samples, micro_batch_size)
        reports = get_forward_backward_func()(
            forward_step_func=ForwardStep(objective),
            data_iterator=iter(batches),
            model=model,
            num_microbatches=len(batches),
            seq_length=batches[0]["tokens"].shape[1],
            micro_batch_size=micro_batch_size,
            forward_only=not backward,
        )
    return _means(reports, chunk.pg_collection)


@contextlib.contextmanager
def set_to_train(model: Model) -> Iterator[None]:
    use_layout(model.config)
    with configured(
        model,
        training=True,
        calculate_per_token_loss=True,  # or a token's weight would depend on its micro-batch
        variable_seq_lengths=True,
        finalize_model_grads_func=finalize_model_grads,
    ):
        yield


def micro_batches(model: Model, samples: Sequence[Sample], size: int) -> list[Batch]:
    replicas, sidecar = model.pg_collection.dp, sidecar_of(model)
    if not samples or len(samples) % replicas.size():
        raise InputError(
            f"a batch of {len(samples)} samples does not split over {replicas.size()} "
            "data-parallel replica(s). Give each as many, and at least one."
        )
    length = max(len(sample.tokens) for sample in samples)
    vectors = max(len(sample.vectors) for sample in samples)
    scale = sidecar.injection_scale if sidecar else None
    share = len(samples) // replicas.size()  # of neighbours, which may have one prompt
    mine = range(replicas.rank() * share, (replicas.rank() + 1) * share)
    return [
        as_batch([samples[number] for number in numbers], numbers, length, vectors, scale)
        for numbers in batched(mine, size)
    ]


def _means(reports: list[dict[str, torch.Tensor]], groups: Any) -> dict[str, float]:
    """Only the last stage has `reports`: for each micro-batch, each figure's sum and count."""
    means: list[dict[str, float]] = [{}]
    if reports:
        totals = torch.stack([torch.stack(list(r.values())) for r in reports]).sum(0)
        dist.all_reduce(totals, group=groups.dp)
        means = [dict(zip(reports[0], (totals[:, 0] / totals[:, 1]).tolist(), strict=True))]
    if groups.pp.size() > 1:
        dist.broadcast_object_list(means, group=groups.pp, group_src=groups.pp.size() - 1)
    return means[0]
