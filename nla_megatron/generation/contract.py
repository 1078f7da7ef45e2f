"""Which requests an engine can take. Megatron ends the whole engine on some of the others."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nla_megatron.compat.types import SamplingParams
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError, not_finite
from nla_megatron.generation.requests import check_sampling
from nla_megatron.injection.sites import prompt_sites
from nla_megatron.prompts.markers import NO_MARKER, explain_sites
from nla_megatron.prompts.templates import INJECT
from nla_megatron.prompts.tokenizing import Tokenizer

MAX_TOP_LOG_PROBS = 20

NOT_FINITE = "not_finite"
"""The `finish_reason` of a request whose logits overflowed."""

# Nearly every request has the sidecar's own prompt.
_cached_sites = functools.lru_cache(maxsize=64)(prompt_sites)


def match_sites(
    ids: Sequence[int],
    sidecar: Sidecar | None,
    vectors: int,
    *,
    placeholders: int = 0,
    tokenizer: Tokenizer = None,
) -> list[int]:
    """Return a prompt's sites, which must be one for each vector and each `<INJECT>` it had."""
    if sidecar is None or sidecar.marker is None:
        if vectors or placeholders:
            raise InputError(NO_MARKER)
        return []
    sites = _cached_sites(tuple(ids), sidecar.marker) if sidecar.marker.token_id in ids else []
    if len(sites) == vectors >= placeholders:
        return sites
    if len(sites) < placeholders:
        problem = f"the prompt has {placeholders} {INJECT}, of which {len(sites)} became sites."
    else:
        problem = f"the prompt has {len(sites)} marker(s), but {vectors} vector(s) came with it."
    if tokenizer is not None and len(sites) < max(vectors, placeholders):
        problem += f" {explain_sites(tokenizer, list(ids), sidecar)}"
    raise InputError(problem)


@dataclass(frozen=True, kw_only=True)
class Contract:
    """Small and picklable, so that a front end can refuse a request before it starts to stream."""

    sidecar: Sidecar | None
    vocab_size: int
    max_length: int
    dtype: str
    log_probs: bool = True
    prompt_log_probs: bool = False
    speculative: bool = False

    @property
    def not_finite(self) -> str:
        """What to say of a request that ended as `NOT_FINITE`."""
        return not_finite(self.dtype)

    def check(self, ids: Sequence[int], params: SamplingParams) -> None:
        """Raise `InputError` unless the engine can run `ids` with these `SamplingParams`."""
        self.check_length(ids)
        self.check_ids(ids)
        self.check_settings(params)

    def check_settings(self, params: SamplingParams) -> None:
        self.check_ids(params.stop_token_ids or ())
        check_sampling(
            params.temperature, params.top_k, params.top_p, params.num_tokens_to_generate
        )
        if params.return_log_probs:
            self._check_log_probs(params)

    def check_length(self, ids: Sequence[Any]) -> None:
        if not ids:
            raise InputError("the prompt has no tokens.")
        if len(ids) >= self.max_length:
            raise InputError(
                f"the prompt has {len(ids)} tokens, but the maximum context length, answer "
                f"included, is {self.max_length}."
            )

    def check_ids(self, ids: Sequence[Any]) -> None:
        if ids and not ({*map(type, ids)} == {int} and 0 <= min(ids) <= max(ids) < self.vocab_size):
            raise InputError(f"token ids must be from 0 to {self.vocab_size - 1}.")

    def new_tokens(self, ids: Sequence[int], wanted: int) -> int:
        """Return how many of the `wanted` tokens fit after the prompt."""
        return max(0, min(wanted, self.max_length - len(ids)))

    def _check_log_probs(self, params: SamplingParams) -> None:
        if not self.log_probs:
            raise InputError("logprobs need whole logits. Serve without --nla-shard-logits.")
        if not (params.skip_prompt_log_probs or self.prompt_log_probs):
            raise InputError("this engine gives logprobs for new tokens only, not for the prompt.")
        most = min(MAX_TOP_LOG_PROBS, self.vocab_size)
        if not 0 <= params.top_n_logprobs <= most:
            raise InputError(f"ask for the logprobs of 0 to {most} top tokens.")
