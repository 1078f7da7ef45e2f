"""Changes to Megatron's layers that it has no option for. Each touches one model, not a class."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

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


def divert(module: nn.Module, other: Callable[..., Any], when: Callable[..., bool]) -> None:
    """Hand `other` the calls of `module` whose keyword arguments `when` accepts."""
    own = module.forward
    module.forward = lambda *args, **kwargs: (other if when(**kwargs) else own)(*args, **kwargs)
