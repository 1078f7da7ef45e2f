"""Exact activation injection for Megatron-LM.

The names in `__all__` are the whole public API. Each loads on first use, so importing this package
imports neither torch nor Megatron, and patches nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nla_megatron.errors import InjectionError, InputError
    from nla_megatron.formats.sidecar import load_sidecar
    from nla_megatron.injection.injectors import (
        inject_at_marked_positions,
        karvonen_inject_in_residual,
    )
    from nla_megatron.plugin import install
    from nla_megatron.sampling import sample, top_p_sampling_from_probs
    from nla_megatron.serving.client import Client
    from nla_megatron.serving.sampler import use_triton_sampler
    from nla_megatron.serving.verbalizer import Verbalizer

__version__ = "0.1.0"

__all__ = [
    "Client",
    "InjectionError",
    "InputError",
    "Verbalizer",
    "inject_at_marked_positions",
    "install",
    "karvonen_inject_in_residual",
    "load_sidecar",
    "sample",
    "top_p_sampling_from_probs",
    "use_triton_sampler",
]

_HOMES = {
    "Client": "serving.client",
    "InjectionError": "errors",
    "InputError": "errors",
    "Verbalizer": "serving.verbalizer",
    "inject_at_marked_positions": "injection.injectors",
    "install": "plugin",
    "karvonen_inject_in_residual": "injection.injectors",
    "load_sidecar": "formats.sidecar",
    "sample": "sampling",
    "top_p_sampling_from_probs": "sampling",
    "use_triton_sampler": "serving.sampler",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
