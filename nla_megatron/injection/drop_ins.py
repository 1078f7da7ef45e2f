"""The two public injectors: find the sites, then apply the plan."""

from torch import Tensor

from nla_megatron.errors import InjectionError
from nla_megatron.injection.plan import Plan
from nla_megatron.injection.sites import Marker, find_sites


def inject_at_marked_positions(
    input_ids: Tensor,
    embeddings: Tensor,
    vectors: Tensor,
    inj_id: int,
    left_id: int,
    right_id: int,
    seq_slice: tuple[int, int] | None = None,
) -> Tensor:
    """Return a copy of `embeddings` in which each site holds its vector.

    A site is an `inj_id` between `left_id` and `right_id` in one row.

    Args:
        input_ids: The whole token stream, `[B, S]` or packed `[1, T]`.
        embeddings: `[B, S, d]`, or `[B, end - start, d]` with `seq_slice`.
        vectors: `[N, d]`, one for each site of the whole stream, in row-major order.
        seq_slice: `(start, end)` of the sequence-parallel shard that `embeddings` holds.
            A site outside it uses up its vector and writes nothing.

    Raises:
        InjectionError: The stream does not hold exactly `N` sites.
        ValueError: The shapes disagree.
    """
    plan = _plan(input_ids, embeddings, vectors, Marker(inj_id, left_id, right_id), seq_slice)
    return plan.apply(embeddings, "replace")


def karvonen_inject_in_residual(
    input_ids: Tensor,
    resid: Tensor,
    vectors: Tensor,
    inj_id: int,
    left_id: int,
    right_id: int,
    seq_slice: tuple[int, int] | None = None,
) -> Tensor:
    """Return a copy of `resid` in which each site's `h` is `h + ‖h‖ · v / (‖v‖ + 1e-9)`.

    This is equation 1 of Karvonen et al. (2025), with norms in fp32 or better. Arguments and
    errors are those of `inject_at_marked_positions`.
    """
    plan = _plan(input_ids, resid, vectors, Marker(inj_id, left_id, right_id), seq_slice)
    return plan.apply(resid, "add")


def _plan(
    input_ids: Tensor,
    hidden: Tensor,
    vectors: Tensor,
    marker: Marker,
    seq_slice: tuple[int, int] | None,
) -> Plan:
    if input_ids.ndim != 2:
        raise ValueError(f"input_ids must be [B, S] or [1, T], not {list(input_ids.shape)}")
    batch, length = input_ids.shape
    start, end = (0, length) if seq_slice is None else seq_slice
    if not 0 <= start <= end <= length:
        raise ValueError(f"seq_slice={seq_slice} is not a part of the {length} positions")
    if hidden.shape[:-1] != (batch, end - start):
        raise ValueError(
            f"the hidden states are {list(hidden.shape)}, but input_ids {[batch, length]} with "
            f"seq_slice={seq_slice} need [{batch}, {end - start}, d]. Transpose Megatron's "
            "[S, B, d], and pass seq_slice for a sequence-parallel shard."
        )
    if vectors.shape[1:] != hidden.shape[2:]:
        raise ValueError(f"vectors must be [N, {hidden.shape[2]}], not {list(vectors.shape)}")

    sites = find_sites(input_ids, marker)
    if (found := int(sites.sum())) != len(vectors):
        raise InjectionError(
            f"found {found} injection sites, expected {len(vectors)} (one for each vector). Token "
            f"{marker.token_id} occurs {int((input_ids == marker.token_id).sum())} times, and is a "
            f"site only between {marker.left_id} and {marker.right_id}. Likely causes: another "
            "prompt template or tokenizer, truncation, a response that repeats the marker, or "
            "input_ids that are a shard and not the whole stream."
        )
    return Plan.from_sites(sites.to(hidden.device), vectors).shard(start, end)
