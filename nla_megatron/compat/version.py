"""Which Megatron versions each part of the package was run against."""

import runpy
from importlib.util import find_spec
from pathlib import Path

from nla_megatron.errors import InputError

SCRIPT_VERSIONS = ("0.19", "0.20", "0.21")
"""`--nla-inject` on a pretrain script, which runs against its own checkout's Megatron."""

COMMAND_VERSIONS = ("0.21",)
"""The built-in commands, and serving."""


def megatron_version() -> str:
    """Read the version without importing Megatron, which an unsupported one may not survive."""
    info = runpy.run_path(str(_core_folder() / "package_info.py"))
    return f"{info['MAJOR']}.{info['MINOR']}"


def require_megatron(feature: str, versions: tuple[str, ...] = COMMAND_VERSIONS) -> None:
    if (found := megatron_version()) not in versions:
        raise InputError(
            f"{feature} needs Megatron {' or '.join(versions)}, but {_core_folder()} is {found}. "
            "Check out a supported release, or: pip install 'megatron-core==0.21.*'"
        )


def _core_folder() -> Path:
    spec = find_spec("megatron") and find_spec("megatron.core")
    if spec is None or spec.origin is None:
        raise InputError("Megatron is not installed. Run: pip install 'megatron-core==0.21.*'")
    return Path(spec.origin).parent


def attention_cap(config: object) -> float | None:
    """Return the cap on attention's logits, which a config has only from Megatron 0.21 on."""
    return getattr(config, "attn_logit_softcapping", None)
