"""Exact activation injection for Megatron-LM.

The names in `__all__` are the whole public API. Each loads on first use, so importing this package
imports neither torch nor Megatron, and patches nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nla_megatron.errors import InjectionError
    from nla_megatron.injection.injectors import (
        inject_at_marked_positions,
        karvonen_inject_in_residual,
    )

__version__ = "0.1.0"

__all__ = [
    "InjectionError",
    "inject_at_marked_positions",
    "karvonen_inject_in_residual",
]

_HOMES = {
    "InjectionError": "errors",
    "inject_at_marked_positions": "injection.injectors",
    "karvonen_inject_in_residual": "injection.injectors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
