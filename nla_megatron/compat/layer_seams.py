"""Changes to Megatron's layers that it has no option for. Each touches one model, not a class."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from nla_megatron.compat.patching import override, overriding
from nla_megatron.compat.types import Model


@contextlib.contextmanager
def configured(model: Model, *, training: bool, **settings: Any) -> Iterator[None]:
    """Put `model` in training or eval mode, with these settings in its config, for a while."""
    was_training = model.training
    with overriding(model.config, **settings):
        model.train(training)
        try:
            yield
        finally:
            model.train(was_training)


def replace_head(model: Model, head: nn.Module) -> None:
    """Make `head` read the last block's output, in place of the final norm and the LM head."""
    if hasattr(model.decoder, "final_norm"):  # a HybridModel's name for it
        override(model.decoder, final_norm=None, post_layer_norm=False)
    else:
        override(model.decoder, final_layernorm=None, post_layer_norm=False)
    override(model, output_layer=head)


def scale_logits(model: Model, logits: Tensor) -> Tensor:
    """Apply the model's own scale, which it has under muP."""
    return model._scale_logits(logits)


def remove_head_bias(model: Model) -> None:
    """Megatron gives a T5's tied head one, whatever the flags say."""
    override(model.output_layer, bias=None)


def mark_parameter(parameter: Tensor, **marks: bool) -> None:
    """Megatron's optimizers and gradient sums learn of a parameter from attributes on it."""
    vars(parameter).update(marks)


def is_whole_linear(layer: Any) -> bool:
    """Whether it is one of Megatron's own linear layers, and exchanges nothing with other ranks."""
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    is_megatrons = type(layer) in (ColumnParallelLinear, RowParallelLinear)
    return is_megatrons and layer.config.tensor_model_parallel_size == 1


def multiply_with(layer: Any, product: Callable[[Tensor, Tensor | None], Tensor]) -> None:
    """Make a whole linear layer's output `product(hidden, bias)`."""
    override(layer, forward=partial(_multiply, layer, product=product))


def replace_weight(layer: Any, weight: nn.Parameter) -> None:
    override(layer, weight=weight)


def product_of(layer: Any) -> Any:
    """Return what `multiply_with` was given for this layer, if anything."""
    return getattr(layer.forward, "keywords", {}).get("product")


def _multiply(layer: Any, hidden: Tensor, *, product: Callable[..., Tensor]) -> tuple[Tensor, Any]:
    added, returned = (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)
    return product(hidden, added), returned


def divert(module: nn.Module, other: Callable[..., Any], when: Callable[..., bool]) -> None:
    """Hand `other` the calls of `module` whose keyword arguments `when` accepts."""
    own = module.forward
    module.forward = lambda *args, **kwargs: (other if when(**kwargs) else own)(*args, **kwargs)
