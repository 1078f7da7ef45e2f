"""Checks of flags that argparse has already read."""

from argparse import Namespace
from typing import Any

from nla_megatron.errors import InputError


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_at_least(args: Namespace, **least: int) -> None:
    for name, bound in least.items():
        if (value := getattr(args, name)) is not None and value < bound:
            raise InputError(f"{flag_of(name)} is {value}, and must be at least {bound}.")


def given(args: Namespace, *names: str) -> dict[str, Any]:
    """Return those of these flags that were typed. Their defaults must be None."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def check_goes_with(args: Namespace, main: str, *names: str) -> None:
    """Refuse a flag that would have no effect, because `main` is missing."""
    if getattr(args, main) is None:
        for name in given(args, *names):
            raise InputError(f"{flag_of(name)} goes with {flag_of(main)}. Add that, or drop it.")
