"""Which Megatron versions each part of the package was run against."""

from nla_megatron.errors import InputError

SCRIPT_VERSIONS = ("0.19", "0.20", "0.21")
"""`--nla-inject` on a pretrain script, which runs against its own checkout's Megatron."""

COMMAND_VERSIONS = ("0.21",)
"""The built-in commands, and serving."""


def megatron_version() -> str:
    from megatron.core.package_info import MAJOR, MINOR

    return f"{MAJOR}.{MINOR}"


def require_megatron(feature: str, versions: tuple[str, ...] = COMMAND_VERSIONS) -> None:
    import megatron.core

    if (found := megatron_version()) not in versions:
        raise InputError(
            f"{feature} needs Megatron {' or '.join(versions)}, but {megatron.core.__path__[0]} "
            f"is {found}. Check out a supported release, or: pip install 'megatron-core==0.21.*'"
        )
