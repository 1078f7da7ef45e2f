"""The two ways that this package patches anything: for good, or for a while."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from nla_megatron.errors import InputError


def wrap(target: str, wrapper: Callable[..., Any]) -> None:
    """Make `module:function` or `module:Class.method` call `wrapper(original, *args, **kwargs)`.

    Modules that already imported the function by name, the user's script among them, get the
    wrapped one too. What `wrapper` takes by position reaches it so, even if a caller names it.
    """
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    try:
        owner = functools.reduce(getattr, parents, import_module(module))
        original = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"this Megatron has no usable {target}, which nla-megatron builds on ({error}). "
            "Install megatron-core 0.21."
        ) from error

    leading = _positional_names(original)[: len(_positional_names(wrapper)) - 1]

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        while len(args) < len(leading) and leading[len(args)] in kwargs:
            args += (kwargs.pop(leading[len(args)]),)
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
    if not parents:
        for importer in list(sys.modules.values()):
            if getattr(importer, "__dict__", {}).get(name) is original:
                setattr(importer, name, wrapped)


def skip(target: str) -> None:
    """Make `target` do nothing."""
    wrap(target, lambda original, *args, **kwargs: None)


@contextlib.contextmanager
def overriding(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give an object, class or module these attributes, and afterwards exactly those it had."""
    own = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in own:
                setattr(owner, name, own[name])
            else:
                delattr(owner, name)


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
