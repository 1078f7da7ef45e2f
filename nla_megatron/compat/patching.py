"""How this package changes another library. A symbol that is missing is an error that names it.

A target is written `module`, `module:function` or `module:Class.attribute`. Megatron's are all
listed, with their signatures, in tests/compat/seams.txt.
"""

import contextlib
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nla_megatron.errors import InputError

type Patch = contextlib.AbstractContextManager[None]
type Wrapper = Callable[..., Any]
"""Called as `wrapper(original, *args, **kwargs)`.

What it takes by position reaches it so, even if a caller passes that argument by name.
"""


def find(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise _missing(f"{target} ({error})") from error


def wrap(target: str, wrapper: Wrapper) -> None:
    """Send all calls of `target` through `wrapper`, also where it was imported by name."""
    owner, name = _split(target)
    wrapped = _wrapped(original := find(target), wrapper)
    setattr(owner, name, wrapped)
    if inspect.ismodule(owner):
        for importer in list(sys.modules.values()):
            if getattr(importer, "__dict__", {}).get(name) is original:
                setattr(importer, name, wrapped)


def skip(target: str) -> None:
    """Make `target` do nothing."""
    wrap(target, lambda original, *args, **kwargs: None)


def wrapping(target: str, wrapper: Wrapper) -> Patch:
    """Like `wrap`, but for one `with` block, and only for the name in `target`'s own module."""
    owner, name = _split(target)
    return overriding(owner, **{name: _wrapped(find(target), wrapper)})


def override(owner: object, **attributes: object) -> None:
    """Replace attributes that an object, a class or a module already has."""
    require(owner, *attributes)
    for name, value in attributes.items():
        setattr(owner, name, value)


def overriding(owner: object, **attributes: object) -> Patch:
    """Like `override`, but for one `with` block."""
    require(owner, *attributes)
    return adding(owner, **attributes)


@contextlib.contextmanager
def adding(owner: object, **attributes: object) -> Iterator[None]:
    """Like `overriding`, for optional attributes, which Megatron looks for with `hasattr`."""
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


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise _missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")


def _missing(symbol: str) -> InputError:
    return InputError(
        f"nla-megatron builds on {symbol}, which is missing here. Install megatron-core 0.21."
    )


def _split(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    parent, _, name = path.rpartition(".")
    return find(f"{module}:{parent}"), name


def _wrapped(original: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    leading = _positional_names(original)[: len(_positional_names(wrapper)) - 1]

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        while len(args) < len(leading) and leading[len(args)] in kwargs:
            args += (kwargs.pop(leading[len(args)]),)
        return wrapper(original, *args, **kwargs)

    return wrapped


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
