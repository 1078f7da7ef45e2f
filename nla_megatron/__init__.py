"""Exact activation injection for Megatron-LM.

The names in `__all__` are the whole public API. Each loads on first use, so importing this package
imports neither torch nor Megatron, and patches nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nla_megatron.auditing.nla import NLA
    from nla_megatron.data.sidecar_files import load_sidecar
    from nla_megatron.errors import InjectionError, InputError
    from nla_megatron.generation.engine_sampler import use_triton_sampler
    from nla_megatron.injection.drop_ins import (
        inject_at_marked_positions,
        karvonen_inject_in_residual,
    )
    from nla_megatron.plugin import install
    from nla_megatron.roles.extractor import Extractor
    from nla_megatron.roles.reconstructor import Reconstructor
    from nla_megatron.roles.verbalizer import Verbalizer
    from nla_megatron.sampling import sample, top_p_sampling_from_probs
    from nla_megatron.serving.client import Client

__version__ = "0.1.0"

__all__ = [
    "NLA",
    "Client",
    "Extractor",
    "InjectionError",
    "InputError",
    "Reconstructor",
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
    "NLA": "auditing.nla",
    "Client": "serving.client",
    "Extractor": "roles.extractor",
    "InjectionError": "errors",
    "InputError": "errors",
    "Reconstructor": "roles.reconstructor",
    "Verbalizer": "roles.verbalizer",
    "inject_at_marked_positions": "injection.drop_ins",
    "install": "plugin",
    "karvonen_inject_in_residual": "injection.drop_ins",
    "load_sidecar": "data.sidecar_files",
    "sample": "sampling",
    "top_p_sampling_from_probs": "sampling",
    "use_triton_sampler": "generation.engine_sampler",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
