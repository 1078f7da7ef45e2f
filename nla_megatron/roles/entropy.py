"""How unsure a model is of its next token, at chosen positions of many sequences."""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nla_megatron.compat.devices import device, to_device
from nla_megatron.compat.types import Model
from nla_megatron.errors import InputError, not_finite
from nla_megatron.models.forward import Rows, run_stage
from nla_megatron.models.token_batches import TokenBatch, batch_rows

POSITIONS_AT_ONCE = 512
"""Each has a whole row of logits in float32."""


def entropies_at(model: Model, sequences: Rows, positions: Rows) -> Tensor:
    """Return `[n]`, in nats, on CPU. All ranks of one copy of the model make the same call."""
    found = dict[int, Tensor]()
    lengths = {row: max(wanted) + 1 for row, wanted in enumerate(positions) if wanted}
    for rows in batch_rows(lengths, model.config):
        batch = TokenBatch.of([sequences[row][: lengths[row]] for row in rows], model.config)
        places = batch.places([positions[row] for row in rows])
        values = torch.zeros(len(places), device=device())
        run_stage(model, batch, read=partial(_measure, model, to_device(places), values))
        if (stages := model.pg_collection.pp).size() > 1:
            dist.all_reduce(values, group=stages)  # only the last stage has them
        sizes = [len(positions[row]) for row in rows]
        found.update(zip(rows, values.detach().cpu().split(sizes), strict=True))
    entropies = torch.cat([torch.empty(0), *(found[row] for row in sorted(found))])
    if not entropies.isfinite().all():
        raise InputError(not_finite(model.config.params_dtype))
    return entropies


def _measure(model: Model, places: Tensor, values: Tensor, hidden: Tensor) -> Tensor:
    from nla_megatron.models.head import head_at

    for start in range(0, len(places), POSITIONS_AT_ONCE):
        some = places[start : start + POSITIONS_AT_ONCE]
        # Spares, so that tensor-parallel ranks can take equal shares.
        even = F.pad(some, (0, -len(some) % model.config.tensor_model_parallel_size))
        logits = head_at(model, hidden, even, gather=True)[: len(some), 0]
        values[start : start + len(some)] = torch.special.entr(logits.float().softmax(-1)).sum(-1)
    return hidden
