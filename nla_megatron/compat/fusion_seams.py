"""Places for our kernels in Megatron's layers. What a kernel does not cover stays Megatron's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from nla_megatron.compat.patching import override, overriding, wrap
from nla_megatron.compat.types import Config, Context, Model

_UNUSUAL_MLP = """activation_func_clamp_value activation_func_tanh_clamp_scale add_bias_linear
glu_linear_offset num_moe_experts activation_func_fp8_input_store cpu_offloading""".split()
_UNUSUAL_ROPE = ["rotary_interleaved", "multi_latent_attention", "mrope_section"]


def fuse_swiglu(model: Model, swiglu: Callable[[Tensor], Tensor]) -> None:
    """Call `swiglu` between the two projections of each dense MLP, if it is a plain SwiGLU."""

    def forward(mlp: MLP, hidden: Tensor, **unused: Any) -> Any:
        return mlp.linear_fc2(swiglu(mlp.linear_fc1(hidden)[0]))

    config = model.config
    is_swiglu = config.activation_func is F.silu and config.gated_linear_unit
    if is_swiglu and not any(getattr(config, name) for name in _UNUSUAL_MLP):
        for module in model.modules():
            if type(module) is MLP:
                override(module, forward=partial(forward, module))


@functools.cache
def fuse_rope(rotate: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> None:
    """Call `rotate(heads, angles, bounds)` where Megatron would apply plain RoPE in torch."""

    def apply(original: Any, heads: Tensor, angles: Tensor, *args: Any, **given: Any) -> Tensor:
        config, bounds, longest = map(given.get, ("config", "cu_seqlens", "max_seqlen"))
        is_own = config and not config.apply_rope_fusion and "inverse" not in given
        is_packed_plainly = bounds is None or (longest and given["cp_group"].size() == 1)
        if not (is_own and is_packed_plainly and _is_plain(config, heads, angles, given)):
            return original(heads, angles, *args, **given)
        # A table that is longer than any sequence has a row for each packed token.
        return rotate(heads, angles, None if longest and len(angles) > longest else bounds)

    wrap("megatron.core.transformer.attention:apply_rotary_pos_emb", apply)


@functools.cache
def fuse_biases() -> None:
    """Megatron's own linear layers add theirs in a second pass over the output."""

    def linear(original: Any, values: Tensor, weight: Tensor, bias: Any, dtype: Any) -> Tensor:
        if bias is None or dtype not in (None, values.dtype) or bias.dtype != values.dtype:
            return original(values, weight, bias, dtype)
        return F.linear(values, weight, bias)

    wrap("megatron.core.tensor_parallel.layers:_linear_forward", linear)


@contextlib.contextmanager
def fused_caching(model: Model, rotate_into_cache: Callable[..., Tensor]) -> Iterator[None]:
    """Take each layer of a dynamic engine from its projection to its attention in one call."""

    def adjust(layer: SelfAttention, context: Context, *inputs: Any, **options: Any) -> Any:
        query, key, value, (angles, _) = *inputs[:3], inputs[3] or (None, None)
        scale = {"mscale": layer._yarn_concentration_factor}
        if angles is None or not _is_plain(layer.config, key, angles, scale):
            query = query.reshape(len(query), 1, -1, key.shape[-1])
            stock = type(layer)._adjust_key_value_for_inference
            return stock(layer, context, query, *inputs[1:], **options)
        number = layer.layer_number - layer._get_pp_layer_offset_for_inference()
        keys, values, block_table = context.key_value_cache(number)
        query = rotate_into_cache(
            query.view(len(key), key.shape[2], -1, key.shape[3]),
            *(key[:, 0], value[:, 0], keys, values),
            angles=angles,
            positions=context.gpu_view.token_to_position_in_request,
            blocks=context.gpu_view.token_to_block_idx,
            spare_block=context.kv_block_allocator.dummy_block_idx,
        )
        return query[:, None], keys, values, None, AttnMaskType.no_mask, block_table

    with contextlib.ExitStack() as stack:
        for block in model.decoder.layers:
            if isinstance(layer := getattr(block, "self_attention", None), SelfAttention):
                adjusting = partial(adjust, layer)
                stack.enter_context(overriding(layer, _adjust_key_value_for_inference=adjusting))
                is_whole = layer.config.num_query_groups >= layer.world_size
                if is_whole and not (layer._has_qk_norm() or layer.config.attention_output_gate):
                    projecting = partial(_project, layer)
                    stack.enter_context(overriding(layer, get_query_key_value_tensors=projecting))
        yield


def plain_angles(model: Model, length: int) -> Tensor | None:
    """Return RoPE's table `[length, 1, 1, d]`, if `attending_with` can take all of the blocks."""
    config, layers = model.config, [block.self_attention for block in model.decoder.layers]
    is_plain = all(type(layer) is SelfAttention for layer in layers) and not config.no_rope_freq
    is_plain &= config.softmax_type == "vanilla" and not config.attention_output_gate
    if not is_plain or model.position_embedding_type not in ("rope", "yarn"):
        return None
    table = model.rotary_pos_emb(length)
    angles = table[0] if isinstance(table, tuple) else table
    scale = {"mscale": layers[0]._yarn_concentration_factor}
    return angles if _is_plain(config, torch.empty(config.kv_channels), angles, scale) else None


@contextlib.contextmanager
def attending_with(model: Model, attend: Callable[..., Tensor]) -> Iterator[None]:
    """Between each block's projections, call `attend(layer, query, key, value, angles)`.

    The query is `[t, g, n, d]`, the key and the value are `[t, g, d]`, and it returns `[t, h, d]`.
    """

    def forward(layer: SelfAttention, hidden: Tensor, rotary_pos_emb: Tensor, **unused: Any) -> Any:
        project = type(layer).get_query_key_value_tensors if layer._has_qk_norm() else _project
        query, key, value = (part[:, 0] for part in project(layer, hidden))
        query = query.view(*key.shape[:2], -1, key.shape[2])
        return layer.linear_proj(
            attend(layer, query, key, value, rotary_pos_emb).flatten(1)[:, None]
        )

    with contextlib.ExitStack() as stack:
        for layer in (block.self_attention for block in model.decoder.layers):
            stack.enter_context(overriding(layer, forward=partial(forward, layer)))
        yield


def _project(layer: SelfAttention, hidden: Tensor, *args: Any, **options: Any) -> Any:
    """Megatron's would copy the queries together, and the kernel reads them where they are."""
    mixed, widths = type(layer).get_query_key_value_tensors(layer, hidden, split_qkv=False)
    return mixed.split(widths, -1)


def _is_plain(config: Config, heads: Tensor, angles: Tensor, options: dict[str, Any]) -> bool:
    is_whole = angles.shape[1:] == (1, 1, heads.shape[-1]) and angles.dtype == torch.float32
    is_unusual = any(getattr(config, name) for name in _UNUSUAL_ROPE)
    return is_whole and options.get("mscale", 1) == 1 and not is_unusual
