"""What Megatron's inference engines need on CPU, beyond what training does."""

import functools
from typing import Any
from unittest import mock

import torch

from nla_megatron.compat.engine_seams import CONTROLLER
from nla_megatron.compat.patching import override, skip, wrap


@functools.cache
def run_engines_on_cpu() -> None:
    from megatron.core.inference.contexts import dynamic_context

    # Without its Triton kernel, the context appends to the cache by indexing.
    override(dynamic_context, triton_append_key_value_cache=None)
    # Padding a step to 64 tokens is free on a GPU. Here it would be most of a small batch's work.
    override(dynamic_context.DynamicInferenceContext, TOKEN_ROUNDER=1)
    skip("megatron.core.inference.communication_utils:_is_cuda")
    wrap(f"{CONTROLLER}.__init__", _with_cpu_generator)


def _with_cpu_generator(original: Any, *args: Any, **kwargs: Any) -> None:
    # Only for this call: elsewhere, `torch.Generator` must stay a type.
    with mock.patch.object(torch, "Generator", return_value=torch.Generator()):
        original(*args, **kwargs)
