"""Building a model, with its injector, from a `Blueprint`.

`pretrain()` builds its own, and takes the same two steps around that: `choose_layers`, `complete`.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from nla_megatron.compat.devices import device
from nla_megatron.compat.types import Model
from nla_megatron.console import silenced
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture, Traits
from nla_megatron.models.families import FAMILIES
from nla_megatron.models.injector import Injector
from nla_megatron.models.lora_settings import Lora
from nla_megatron.models.megatron_args import checking_flags, megatron_args
from nla_megatron.runtime.layout import Layout


@dataclass(frozen=True)
class Blueprint:
    architecture: Architecture
    layout: Layout = field(default_factory=Layout)
    injection: Sidecar | None = None
    """Settled: how the model takes vectors. Without it, the model reads plain text."""
    frozen_embeddings: bool = False
    lora: Lora | None = None
    hollow: bool = False
    """Megatron's matrices of one shape all get the same memory, for the caller to replace."""
    flags: Mapping[str, Any] = field(default_factory=dict)
    """Any others of Megatron's, that say how the model is run."""


def build_model(blueprint: Blueprint) -> Model:
    """Start the ranks, and return this one's stage of the model, in eval mode."""
    args = megatron_args(blueprint.architecture, blueprint.layout, **blueprint.flags)
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training.argument_utils import model_config_from_args

    from nla_megatron.models.layer_specs import choose_layers
    from nla_megatron.models.t5_model import build_t5

    groups, traits = ProcessGroupCollection.use_mpu_process_groups(), Traits.among(vars(args))
    hollow = _one_matrix_of_each_shape() if blueprint.hollow else contextlib.nullcontext()
    with checking_flags(), silenced(), hollow:
        if blueprint.architecture.is_encoder_decoder:
            model = build_t5(args, groups)
        else:
            model_config = model_config_from_args(args)
            choose_layers(model_config, traits)
            model = model_config.get_builder_cls()(model_config).build_model(groups)
    complete(model, blueprint)
    return model.to(device(), args.params_dtype).eval()


def complete(model: Model, blueprint: Blueprint) -> None:
    """Give a chunk that Megatron has just built what its flags could not ask for."""
    from nla_megatron.models.causal_attention import accept_shared_rows
    from nla_megatron.models.head import cap_logits, mask_padded_vocabulary, use_value_head
    from nla_megatron.models.lora import add_adapters

    architecture = blueprint.architecture
    if torch.cuda.is_available():
        use_our_kernels(model)
    accept_shared_rows(model)
    if (family := architecture.traits.layers) and (edit_model := FAMILIES[family].edit_model):
        edit_model(model, architecture.all_flags)
    if model.pre_process and (scale := architecture.traits.embedding_scale):
        # Hugging Face rounds the scale to the model's precision, and Gemma was trained so.
        rounded = torch.tensor(scale, dtype=model.config.params_dtype).item()
        model.embedding.word_embeddings.register_forward_hook(lambda _, ids, out: out * rounded)
    if blueprint.lora:  # before the value head, which is trained too
        add_adapters(model, blueprint.lora)
    if architecture.has_value_head:
        use_value_head(model)
    else:
        if model.post_process and (cap := architecture.traits.logit_cap):
            cap_logits(model, cap)  # before the mask, which a cap would lift
        if architecture.flags.get("vocab_size"):
            mask_padded_vocabulary(model, architecture.vocab_size)
    if blueprint.injection:  # after the scale, which must not reach a vector
        _check_is_heard(blueprint.injection, architecture)
        Injector(model, blueprint.injection)
    if blueprint.frozen_embeddings or blueprint.lora:
        _freeze_embeddings(model)


def use_our_kernels(model: Model) -> None:
    from nla_megatron.compat.fusion_seams import fuse_biases, fuse_rope, fuse_swiglu
    from nla_megatron.kernels.rope import rotate
    from nla_megatron.kernels.swiglu import swiglu

    fuse_biases()
    fuse_rope(rotate)
    fuse_swiglu(model, swiglu)


def _check_is_heard(injection: Sidecar, architecture: Architecture) -> None:
    layer, last = injection.inject_layer or 0, architecture.last_mixing_block
    # A decoder reads all of its encoder's output. The injector refuses a block that is not there.
    is_unheard = last <= layer < architecture.blocks and not architecture.is_encoder_decoder
    if injection.mode == "add" and is_unheard:
        raise InputError(
            f"a vector added at block {layer} would reach no later token: in this model, no block "
            f"after {last} passes anything from one token to the next. Give a lower "
            "--nla-inject-layer."
        )


@contextlib.contextmanager
def _one_matrix_of_each_shape() -> Iterator[None]:
    """Megatron's layers allocate on the GPU whatever torch's default device, so `meta` won't do."""
    firsts: dict[object, torch.UntypedStorage] = {}

    @torch.no_grad()
    def reuse(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        if parameter.ndim > 1:
            kind = parameter.shape, parameter.dtype, parameter.device
            memory = firsts.setdefault(kind, parameter.untyped_storage())
            parameter.set_(memory, 0, parameter.shape, parameter.stride())

    with register_module_parameter_registration_hook(reuse):
        yield


def _freeze_embeddings(model: Model) -> None:
    if model.pre_process:
        model.embedding.requires_grad_(False)
        # A recomputed block has a backward pass only if its input asks for a gradient.
        model.embedding.register_forward_hook(lambda _, ids, out: out.detach().requires_grad_())
    elif model.post_process and model.share_embeddings_and_output_weights:
        model.output_layer.requires_grad_(False)
