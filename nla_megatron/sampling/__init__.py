"""Exact temperature, top-k and top-p sampling. Depends on torch and Triton alone."""

from nla_megatron.sampling.api import (
    processed_log_probs,
    sample,
    sample_requests,
    top_p_sampling_from_probs,
)

__all__ = ["processed_log_probs", "sample", "sample_requests", "top_p_sampling_from_probs"]
