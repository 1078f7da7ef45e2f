"""What Hugging Face computes for the workflows, one text at a time."""

import torch

from tests.reference import blocks_of


@torch.no_grad()
def block_output(model, ids, layer):
    """Return `[S, d]`, from a hook on the block: for the last one, before the final norm."""
    seen = []
    with blocks_of(model)[layer].register_forward_hook(lambda _, inputs, out: seen.append(out)):
        model(torch.tensor([ids]))
    return (seen[0][0] if isinstance(seen[0], tuple) else seen[0])[0]
