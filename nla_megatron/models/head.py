"""The output layer: run only where it is needed, and never on padded vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from nla_megatron.compat.layer_seams import replace_head, scale_logits
from nla_megatron.compat.types import Model
from nla_megatron.kernels.log_probs import log_probs


def whole_sequence(model: Model, hidden: Tensor) -> Tensor:
    """Return `[S, B, d]`, of which `hidden` is a shard under sequence parallelism."""
    if not model.config.sequence_parallel:
        return hidden
    group = model.pg_collection.tp
    return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=group)


def head_at(model: Model, hidden: Tensor, rows: Tensor, *, gather: bool) -> Tensor:
    """Return the output layer's `[n, 1, out]` at `rows` of the flattened `[S, B]` positions.

    Under sequence parallelism, `n` must be a multiple of the tensor-parallel size.
    """
    if model.config.sequence_parallel:
        # The layer gathers its input, so each rank hands it an equal share of the rows.
        group = model.pg_collection.tp
        rows = rows.view(group.size(), -1)[group.rank()]
    chosen = whole_sequence(model, hidden).flatten(0, 1).index_select(0, rows).unsqueeze(1)
    tied = model.share_embeddings_and_output_weights
    weight = model.shared_embedding_or_output_weight() if tied else None
    output, _ = model.output_layer(chosen, weight=weight, runtime_gather_output=gather)
    return scale_logits(model, output)


def log_probs_at(model: Model, hidden: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """Return `[n]`: the log-probability of each label at its row, as in `head_at`."""
    logits = head_at(model, hidden, rows, gather=False)
    if logits.is_cuda:
        return log_probs(logits.squeeze(1), labels, model.pg_collection.tp)
    return -model.compute_language_model_loss(labels[None], logits)[0]


def cap_logits(model: Model, cap: float) -> None:
    """Squash the logits softly into `(-cap, cap)`."""
    model.output_layer.register_forward_hook(
        lambda _, inputs, output: ((output[0] / cap).tanh() * cap, output[1])
    )


def mask_padded_vocabulary(model: Model, vocab_size: int) -> None:
    """Keep the rows that only pad the vocabulary out of the softmax.

    Left at logit 0, they would change the loss with the tensor-parallel size.
    """
    if not model.post_process or model.vocab_size == vocab_size:
        return

    def mask(layer: Any, inputs: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        logits, bias = output
        width = logits.shape[-1]
        first = 0 if width == model.vocab_size else layer.tp_group.rank() * width
        real = min(max(vocab_size - first, 0), width)
        lowest = torch.finfo(logits.dtype).min
        return F.pad(logits[..., :real], (0, width - real), value=lowest), bias

    model.output_layer.register_forward_hook(mask)


def use_value_head(model: Model) -> None:
    """Make `model` a reconstructor: no final norm, and a `[d, d]` identity for an output layer."""
    if not model.post_process:
        return
    config, group = model.config, model.pg_collection.tp
    head = tensor_parallel.ColumnParallelLinear(
        config.hidden_size,
        config.hidden_size,
        config=config,
        init_method=config.init_method,
        bias=False,
        tp_group=group,
    )
    with torch.no_grad():
        identity = torch.eye(config.hidden_size)
        head.weight.copy_(identity.chunk(group.size())[group.rank()])
    replace_head(model, head)
