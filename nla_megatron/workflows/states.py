"""A model's vectors at chosen tokens, with the work dealt over its data-parallel copies."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from nla_megatron.console import is_first_rank
from nla_megatron.errors import InputError

BATCH_TOKENS = 8192


def states_at(
    model: Any,
    sequences: Sequence[Sequence[int]],
    positions: Sequence[Sequence[int]],
    *,
    output: Literal["head", "hidden"],
) -> Tensor:
    """Return float32 `[n, d]` on CPU: the vector at each position of each sequence, in order."""
    from nla_megatron.runtime.forward import run_forward

    found = [torch.empty(0, model.config.hidden_size)] * len(sequences)
    lengths = {row: max(wanted) + 1 for row, wanted in enumerate(positions) if wanted}
    for rows in _batches(lengths):
        tokens = [torch.tensor(sequences[row][: lengths[row]]) for row in rows]
        states = run_forward(model, pad_sequence(tokens, batch_first=True), output=output)
        for row, state in zip(rows, states, strict=True):
            found[row] = state[list(positions[row])].float().cpu()
    vectors = torch.cat(found)
    if not vectors.isfinite().all():
        raise InputError(
            f"the model gave a vector that is not finite in {model.config.params_dtype}. "
            "Use --bf16 or --nla-fp32, or check its weights."
        )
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


def share_out[Job, Result](work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """`map`, with each job run by one copy of the model. Every rank gets every result.

    The copies meet after each job, so none waits long enough for a collective to time out.
    """
    from megatron.core import parallel_state

    # Ranks that share experts must run together, so they count as one copy.
    copies = parallel_state.get_expert_data_parallel_group()
    for turn in batched(jobs, copies.size()):
        results: list[Any] = [None] * copies.size()
        mine = work(turn[copies.rank()]) if copies.rank() < len(turn) else None
        dist.all_gather_object(results, mine, group=copies)
        yield from results[: len(turn)]


def leads_its_copy() -> bool:
    """True on one rank of each copy of the model."""
    from megatron.core import parallel_state

    return parallel_state.get_expert_tensor_model_pipeline_parallel_group().rank() == 0


def progress(label: str, total: int, unit: str, *, done: int = 0) -> tqdm:
    """Return a bar that shows on one rank, and only if the work takes a while."""
    hidden = not is_first_rank()
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=f" {unit}",
        delay=3,
        mininterval=2,
        disable=hidden,
    )
