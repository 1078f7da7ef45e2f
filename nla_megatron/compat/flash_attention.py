"""Megatron's dynamic engine attends only through flash-attn. This seam lets another kernel in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nla_megatron.compat.devices import is_before_ampere
from nla_megatron.compat.patching import override, wrap
from nla_megatron.compat.types import Context
from nla_megatron.compat.version import attention_cap
from nla_megatron.errors import InputError


@functools.cache
def stand_in_for_flash_attention(attend: Callable[..., Tensor]) -> None:
    """Call `attend`, shaped like `paged_attention`, where no flash-attn takes the K/V cache."""
    from megatron.core.transformer import attention
    from megatron.core.transformer.utils import is_layer_window_attention

    gpu_has_flash = not is_before_ampere()
    has_version_2 = bool(attention.flash_attn_varlen_func) and attention.is_fa_min_version("2.7.3")

    def flash_takes(layer: attention.Attention, keys: Tensor) -> bool:
        is_version_3_or_4 = any(layer._resolve_flash_version())  # a flag may ask for an older one
        fits = is_version_3_or_4 or (has_version_2 and keys.shape[1] % 256 == 0)
        return fits and gpu_has_flash and keys.is_cuda and keys.dtype != torch.float32

    def decode_and_prefill(
        original: Any, layer: attention.Attention, *args: Any, **kwargs: Any
    ) -> Tensor:
        query, keys, values, longest_query, _, query_bounds, _, key_lengths, block_table, _ = args
        if flash_takes(layer, keys):
            return original(layer, *args, **kwargs)
        config = layer.config
        has_sinks = kwargs.get("softmax_offset") is not None
        if has_sinks or config.multi_latent_attention:
            raise InputError(
                "attention sinks and latent attention need flash-attn 3 or 4, on a GPU in half "
                "precision."
            )
        windowed = is_layer_window_attention(
            config.window_size, config.window_attn_skip_freq, layer.layer_number
        )
        return attend(
            *(query.squeeze(1), keys, values, query_bounds, key_lengths, block_table),
            longest_query=longest_query,
            scale=layer.get_softmax_scale(query),
            look_back=config.window_size[0] if windowed else -1,
            cap=attention_cap(config),
        ).unsqueeze(1)

    wrap(
        "megatron.core.transformer.attention:Attention.flash_decode_and_prefill", decode_and_prefill
    )
    # On the way to that method, Megatron asserts that flash-attn is there.
    override(attention, is_fa_min_version=lambda version: True)


def leave_new_blocks_uncleared(context: Context) -> None:
    """Megatron waits for the GPU to clear each, since flash-attn reads past a request's end."""
    from megatron.core.transformer import attention

    if not (attention.flash_attn_varlen_func or attention.HAVE_FA3 or attention.HAVE_FA4):
        override(context, _initialize_mha_value_pages=lambda blocks: None)
