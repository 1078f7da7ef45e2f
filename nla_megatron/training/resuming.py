"""Whether a command may go on with a supervised run, and with which adapters."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from nla_megatron.data.checkpoint_folder import holds_checkpoint, tracked_step
from nla_megatron.data.precedence import merge_sidecars
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.flags import asks_for_lora, overrides_from
from nla_megatron.models.lora_settings import Lora
from nla_megatron.training.run_folder import Record
from nla_megatron.weights.lora_checkpoint import LoraRecord
from nla_megatron.weights.model_source import ModelSource, open_model

_ROLES = {"av": "a verbalizer", "ar": "a reconstructor", None: None}
ROLE, _LAYER = "the role", "the vectors' layer"


def step_to_resume(args: Namespace) -> int | None:
    """Return the steps that the run in `--load` has taken, unless only its weights are wanted."""
    if args.finetune or not holds_checkpoint(args.load):
        return None
    return args.ckpt_step or tracked_step(Path(args.load))


def how_to_start_anew(run: str | Path) -> str:
    return f"To start anew from its weights, pass --nla-hf-model {run} and --save elsewhere."


def check_settings(args: Namespace, record: Record, run: Sidecar, data: Sidecar | None) -> Record:
    """Refuse a flag, changed data or another starting model that contradicts the `run`.

    Returns its `record`, whose `data` is what the data's sidecar said when the run began.
    """
    flags = merge_sidecars(overrides_from(args), width=run.d_model)
    trained, typed, now = settings_of(run), settings_of(flags), settings_of(data)
    # A run that has no record may have had flags that beat its data, but hardly on the layer.
    record = {"data": now | {_LAYER: trained.get(_LAYER)}, "model": None, "checksum": None} | record
    changes = [
        f"{name} is {was!r}, but the {'flags say' if name in typed else 'data says'} {new!r}"
        for name, was in trained.items()
        if (new := typed.get(name, now.get(name, was))) != was
        and (name in typed or new != record["data"].get(name))
    ]
    # Under its old name it need not be there any more, and under a new one it may have been moved.
    model, checksum = args.nla_hf_model, record["checksum"]
    is_renamed = model not in (None, record["model"], args.load)
    if checksum and is_renamed and open_model(model, args.nla_adapter_base).checksum != checksum:
        changes.append(f"the starting model is {record['model']!r}, but the flags say {model!r}")
    if changes:
        raise InputError(
            f"{args.load} holds a run in which {'; '.join(changes)}. Repeat its data and flags to "
            f"resume it. {how_to_start_anew(args.load)}"
        )
    return record


def settings_of(sidecar: Sidecar | None) -> dict[str, Any]:
    """Return the settings that a sidecar records, by their names in a message."""
    sidecar = sidecar or Sidecar()
    scale = (sidecar.injection_scale or "raw") if sidecar.scale_is_set else None
    settings = {
        ROLE: _ROLES[sidecar.role],
        _LAYER: [*sidecar.layers] if sidecar.layers else sidecar.extract_layer,
        "the vectors' base model": sidecar.base_model,
        "the mode": sidecar.mode,
        "the injection layer": sidecar.inject_layer,
        "the injection scale": None if sidecar.mode == "add" else scale,
        "the verbalizer's template": sidecar.av_template,
        "the reconstructor's template": sidecar.ar_template,
    }
    return {name: value for name, value in settings.items() if value is not None}


def resumed_adapters(args: Namespace, run: str, source: ModelSource | None) -> LoraRecord | None:
    """Return those of the checkpoint in `run`, which `source` is, unless a flag says otherwise."""
    record, anew = LoraRecord.load(Path(run)), how_to_start_anew(run)
    if record is None and not asks_for_lora(args):
        return None
    if step_to_resume(args) is None:
        raise InputError(f"with LoRA, Megatron can load {run} only to resume it. {anew}")
    if record is None:
        raise InputError(f"{run} holds a run that trains all weights, and no adapters. {anew}")
    assert source and source.base
    was = record.lora
    now = Lora.of(
        source.architecture,
        was.rank if args.nla_lora_rank is None else args.nla_lora_rank,
        was.alpha if args.nla_lora_alpha is None else args.nla_lora_alpha,
        args.nla_lora_targets or was.targets,
    )
    if now != was:
        raise InputError(f"{run} holds {was}, but the flags say {now}. {anew}")
    return replace(record, base=source.base.name_as_base)
