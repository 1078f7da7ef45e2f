"""Changes to Megatron's layers that it has no option for. Each touches one model, not a class."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from nla_megatron.compat.patching import overriding


@contextlib.contextmanager
def configured(model: Any, *, training: bool, **settings: Any) -> Iterator[None]:
    """Put `model` in training or eval mode, with these settings in its config, for a while."""
    was_training = model.training
    with overriding(model.config, **settings):
        model.train(training)
        try:
            yield
        finally:
            model.train(was_training)


def replace_head(model: Any, head: nn.Module) -> None:
    """Make `head` read the last block's output, in place of the final norm and the LM head."""
    # A GPTModel's name for the norm, and a HybridModel's.
    model.decoder.final_layernorm = model.decoder.final_norm = None
    model.decoder.post_layer_norm = False
    model.output_layer = head


def remove_head_bias(model: Any) -> None:
    """Megatron gives a T5's tied head one, whatever the flags say."""
    model.output_layer.bias = None


def mark_parameter(parameter: Tensor, **marks: bool) -> None:
    """Megatron's optimizers and gradient sums learn of a parameter from attributes on it."""
    vars(parameter).update(marks)


def fuse_rope(context: Any, model: Any, rotate: Callable[[Tensor, Tensor, Tensor], None]) -> None:
    """Call `rotate(heads, angles, positions)` for queries and keys, if RoPE is plain."""
    config = model.config
    if config.rotary_interleaved or config.multi_latent_attention:
        return
    kind = model.position_embedding_type
    is_plain = kind == "rope" or (
        kind == "yarn" and config.yarn_mscale == config.yarn_mscale_all_dim
    )
    if not is_plain:
        return

    def apply(heads: Tensor, angles: Tensor, *args: Any, mscale: float = 1.0) -> Tensor:
        assert mscale == 1, "the kernel only rotates"
        rotate(heads.squeeze(1), angles, context.gpu_view.token_to_position_in_request)
        return heads

    context.apply_rotary_emb_query = context.apply_rotary_emb_key = apply


@contextlib.contextmanager
def fused_swiglu(model: Any, swiglu: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Call `swiglu` between the two projections of each dense MLP, if it is a plain SwiGLU."""
    from megatron.core.transformer.mlp import MLP

    config = model.config
    clamps = config.activation_func_clamp_value or config.activation_func_tanh_clamp_scale
    unusual = clamps or config.add_bias_linear or config.glu_linear_offset or config.num_moe_experts
    is_plain = config.activation_func is F.silu and config.gated_linear_unit and not unusual

    def forward(mlp: Any, hidden: Tensor, **unused: Any) -> Any:
        return mlp.linear_fc2(swiglu(mlp.linear_fc1(hidden)[0]))

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if is_plain and type(module) is MLP:
                stack.enter_context(overriding(module, forward=partial(forward, module)))
        yield
