"""Which adapters a run trains: a resumed run's own, or those that the flags ask for."""

from dataclasses import replace
from pathlib import Path

from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.lora_settings import Lora, LoraOptions
from nla_megatron.weights.lora_checkpoint import LoraRecord
from nla_megatron.weights.model_source import ModelSource


def new_adapters(
    options: LoraOptions, base: ModelSource | None, architecture: Architecture | None, seed: int
) -> LoraRecord | None:
    """`architecture` is what is built of `base`: all of it, or a reconstructor's blocks."""
    if options == LoraOptions():
        return None
    if base is None or architecture is None:
        raise InputError("LoRA needs a trained model to adapt. Pass --nla-hf-model MODEL.")
    lora = Lora.of(options, architecture, seed)
    return LoraRecord(lora, base.name_as_base, base.weights_checksum) if lora else None


def resumed_adapters(
    options: LoraOptions, run: Path, source: ModelSource | None, *, continues: bool
) -> LoraRecord | None:
    """Return those of the checkpoint in `run`, which `source` is, unless a flag says otherwise."""
    record = LoraRecord.load(run)
    anew = f"To start from its weights, pass --nla-hf-model {run} and --save elsewhere."
    if record is None and options == LoraOptions():
        return None
    if not continues:
        raise InputError(f"with LoRA, Megatron can load {run} only to resume it. {anew}")
    if record is None:
        raise InputError(f"{run} holds a run that trains all weights, and no adapters. {anew}")
    assert source and source.base
    was = record.lora
    typed = LoraOptions(
        rank=options.rank or was.rank,
        alpha=options.alpha or was.alpha,
        targets=options.targets or was.targets,
    )
    if (now := Lora.of(typed, source.architecture)) != was:
        raise InputError(f"{run} holds {was}, but the flags say {now}. {anew}")
    return replace(record, base=source.base.name_as_base)
