"""Computing the start that a micro-batch's rows have in common once, and not once a row.

A row leaves out the tokens up to where it first differs from the row before it, and attends to that
row's keys and values in their place. Autograd then sums their gradients. All rows share the prompt
up to the marker, and the rollouts of one vector share all of it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.console import say
from nla_megatron.injection.plan import NO_SITE
from nla_megatron.models.packing import obstacle
from nla_megatron.training.sample_stream import Batch


def say_if_unshared(model: Model) -> None:
    if reason := obstacle(model):
        say(f"the prompt is computed for each row, and not once for all: {reason}.")


def shared_lengths(batch: Batch) -> Tensor:
    """Return `[B]`: how many positions each row takes from the row before it."""
    tokens, slots, vectors = batch["tokens"], batch["nla_slots"], batch["nla_vectors"]
    # One more column answers for the positions that are no site.
    same_vector = F.pad((vectors[1:] == vectors[:-1]).all(-1), (0, 1), value=True)
    same = (tokens[1:] == tokens[:-1]) & (slots[1:] == slots[:-1])
    same &= same_vector.gather(1, slots[1:].masked_fill(slots[1:] == NO_SITE, vectors.shape[1]))
    # A row keeps its last position, and those that carry its loss.
    lengths, positions = batch["nla_length"][:, None], torch.arange(tokens.shape[1])
    same &= (
        (positions < lengths[:-1]) & (positions < lengths[1:] - 1) & (batch["loss_mask"][1:] == 0)
    )
    return F.pad(same.cumprod(1).sum(1), (1, 0))
