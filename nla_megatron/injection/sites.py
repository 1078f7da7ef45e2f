"""Where vectors go: the neighbour rule that tells a site from a stray marker."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Marker:
    """The token that stands for a vector, and the tokens on either side of it in a prompt."""

    token_id: int
    left_id: int
    right_id: int


def find_sites(input_ids: Tensor, marker: Marker, *, runs: bool = False) -> Tensor:
    """Return a mask, shaped like `input_ids` `[..., S]`, of each M in `L M R`.

    With `runs`, each M in `L M ... M R` is a site too.
    """
    length = input_ids.shape[-1]
    is_marker = input_ids == marker.token_id
    position = torch.arange(length, device=input_ids.device).expand_as(input_ids)
    if runs:
        before = position.masked_fill(is_marker, -1).cummax(-1).values
        after = position.masked_fill(is_marker, length).flip(-1).cummin(-1).values.flip(-1)
    else:
        before, after = position - 1, position + 1
    left = input_ids.gather(-1, before.clamp(min=0)) == marker.left_id
    right = input_ids.gather(-1, after.clamp(max=length - 1)) == marker.right_id
    return is_marker & left & right & (before >= 0) & (after < length)


def prompt_sites(prompt_ids: Sequence[int], marker: Marker) -> list[int]:
    """Return the positions of the sites in one prompt, runs included.

    Datasets and admission call this before a response is appended or samples are packed, so
    neither a response nor the seam between two samples can make a site.
    """
    mask = find_sites(torch.tensor(prompt_ids, dtype=torch.long), marker, runs=True)
    return mask.nonzero().flatten().tolist()
