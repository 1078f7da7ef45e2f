"""Settling how a model that is served takes its vectors."""

from nla_megatron.errors import InputError
from nla_megatron.formats.prompts import Tokenizer, check_tokenizer, complete_sidecar
from nla_megatron.formats.sidecar import Sidecar
from nla_megatron.runtime.settings import settle_injection
from nla_megatron.serving.contract import NO_MARKER


def serving_sidecar(
    flags: Sidecar, recorded: Sidecar | None, tokenizer: Tokenizer | None, *, width: int
) -> Sidecar:
    """Return `flags` over the model's `recorded` sidecar, checked and ready to inject with."""
    merged = flags.over(recorded)
    if merged.marker is None and merged.injection_char is None:
        raise InputError(NO_MARKER)
    sidecar = settle_injection(flags, recorded, width=width)
    if tokenizer is not None:
        sidecar = complete_sidecar(tokenizer, sidecar)
        check_tokenizer(tokenizer, sidecar)
    if sidecar.marker is None:
        raise InputError(NO_MARKER)
    return sidecar
