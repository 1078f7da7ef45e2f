"""How context parallelism deals out packed sequences, as Megatron and Transformer Engine do.

Each sequence is cut into `2 * cp_size` equal chunks. Rank r takes the r-th from the front and the
r-th from the back, which evens out causal attention's work. Nothing here waits for the GPU.

`bounds` is Megatron's `cu_seqlens`: where each sequence starts, then `total`, where the last ends.
"""

import torch
from torch import Tensor


def chunk_positions(bounds: Tensor, total: int, chunks: range, *, of: int) -> Tensor:
    """Cut every sequence into `of` equal chunks, and return the positions in `chunks` of them."""
    bounds = bounds.long()
    kept_bounds = bounds // of * len(chunks)
    kept = torch.arange(total // of * len(chunks), device=bounds.device)
    sequence = torch.searchsorted(kept_bounds, kept, right=True) - 1
    start = bounds[:-1] + bounds.diff() // of * chunks.start
    return kept + (start - kept_bounds[:-1])[sequence]


def rank_chunks(cp_rank: int, cp_size: int) -> tuple[int, int]:
    return cp_rank, 2 * cp_size - 1 - cp_rank


def rank_positions(bounds: Tensor, total: int, cp_rank: int, cp_size: int) -> Tensor:
    """Return the positions that a rank holds, in its order."""
    if cp_size == 1:
        return torch.arange(total, device=bounds.device)
    halves = [
        chunk_positions(bounds, total, range(chunk, chunk + 1), of=2 * cp_size)
        for chunk in rank_chunks(cp_rank, cp_size)
    ]
    return torch.cat(halves).sort().values
