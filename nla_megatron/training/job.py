"""Everything that a training run needs besides Megatron's flags, checked before any rank starts."""

from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from nla_megatron.console import say
from nla_megatron.data.activations import open_activations
from nla_megatron.data.checkpoint_folder import (
    holds_checkpoint,
    hugging_face_files,
    tokenizer_location,
)
from nla_megatron.data.paths import held_out_file
from nla_megatron.data.precedence import check_widths, merge_sidecars, settle_injection
from nla_megatron.data.row_readers import LAYER
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar, load_sidecar
from nla_megatron.errors import InputError
from nla_megatron.flags import asks_for_lora, lora_from, overrides_from
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.megatron_args import is_typed
from nla_megatron.prompts.samples import Samples, check_samples
from nla_megatron.prompts.tokenizing import load_tokenizer
from nla_megatron.roles.metrics import VarianceByLayer, at_norm
from nla_megatron.training.cuts import Cuts
from nla_megatron.training.resuming import (
    ROLE,
    check_settings,
    resumed_adapters,
    settings_of,
    step_to_resume,
)
from nla_megatron.training.run_folder import TRAIN_RECORD, Record, read_record
from nla_megatron.training.sample_stream import HELD_OUT_SHARE, Rows
from nla_megatron.weights.lora_checkpoint import LoraRecord
from nla_megatron.weights.model_source import ModelSource, open_model

BASELINE_ROWS = 10_000


@dataclass(frozen=True)
class Job:
    sidecar: Sidecar
    """Settled: what is used in training, and saved with each checkpoint."""
    train: Rows
    valid: Rows | None
    longest: int
    tokenizer_name: str | None = None
    source: ModelSource | None = None
    """None where Megatron's flags alone describe the model."""
    architecture: Architecture | None = None
    weights: ModelSource | None = None
    """What we fill the model from. The rest is Megatron's to fill, from `--load` or at random."""
    adapters: LoraRecord | None = None
    frozen_embeddings: bool = False
    record: Record = field(default_factory=dict)
    """Saved with each checkpoint, for a resumed run to be checked against."""
    counts_valid_once: bool = False
    """Rows of no weight then fill the last held-out batch, which not every script can take."""
    cuts: Cuts | None = None

    @property
    def is_reconstructor(self) -> bool:
        return self.sidecar.role == "ar"

    @property
    def injection(self) -> Sidecar | None:
        return None if self.is_reconstructor else self.sidecar


def open_job(args: Namespace, *, built_in: bool = False) -> Job:
    """Open the model and the data that the flags name, and check every row.

    `built_in` says that the job is for `train`, and not for a user's script.
    """
    loaded = next(filter(holds_checkpoint, [args.load, args.pretrained_checkpoint]), None)
    source, data = _open_source(args, loaded), open_activations(args.nla_data)
    of_data = (find_sidecar if args.nla_sidecar or args.nla_oracle else load_sidecar)(args.nla_data)
    record = _record(args, source, of_data, finds_held_out=built_in)
    sidecar, architecture = _settle(args, source, loaded, of_data)
    valid_data = args.nla_valid_data
    if built_in and args.eval_iters and not (valid_data or record["split"]):
        valid_data = held_out_file(args.nla_data)
    files = [data, open_activations(valid_data)] if valid_data else [data]
    _check_held_out(args.nla_data, valid_data)
    if loaded:
        adapters = resumed_adapters(args, loaded, source)
        weights = source.base if source and adapters else None
    else:
        adapters, weights = new_adapters(args, source, architecture), source

    names_tokenizer = args.tokenizer_type in (None, "HuggingFaceTokenizer")
    tokenizer_name = (names_tokenizer and args.tokenizer_model) or _tokenizer_name(source, sidecar)
    tokenizer = load_tokenizer(tokenizer_name)
    known = architecture.vocab_size if architecture else args.vocab_size
    if known and tokenizer.vocab_size > known:
        raise InputError(
            f"the tokenizer {tokenizer_name} has {tokenizer.vocab_size} tokens, but the model's "
            f"vocabulary has {known}. Use the model's own tokenizer."
        )
    parts = [Samples(file, tokenizer, sidecar) for file in files]
    for samples in parts:
        check_samples(samples, max_length=args.seq_length)
    train, valid = _split(parts, record["split"])

    if cuts := args.nla_cut_explanations and Cuts(parts[0], args.nla_cut_explanations):
        cuts.check()

    sidecar = as_models(parts[0].sidecar)
    if sidecar.role == "ar" and sidecar.fve_baseline is None:
        sidecar = replace(sidecar, fve_baseline=variance_of(train, sidecar.mse_scale))
    longest = max(int(samples.lengths().max()) for samples in parts)
    return Job(
        *(sidecar, train, valid, longest, tokenizer_name, source, architecture),
        weights=weights,
        adapters=adapters,
        frozen_embeddings=args.nla_freeze_embeddings,
        record=record,
        counts_valid_once=built_in,
        cuts=cuts,
    )


def new_adapters(
    args: Namespace, base: ModelSource | None, architecture: Architecture | None
) -> LoraRecord | None:
    """`architecture` is what is built of `base`: all of it, or a reconstructor's blocks."""
    if base and architecture and (lora := lora_from(args, architecture)):
        return LoraRecord(lora, base.name_as_base, base.weights_checksum)
    if asks_for_lora(args):
        raise InputError("LoRA needs a trained model to adapt. Pass --nla-hf-model MODEL.")
    return None


def as_models(sidecar: Sidecar) -> Sidecar:
    """Return a sidecar to save with a model: without what only describes a data file."""
    return replace(sidecar, kind="model", stage=None, row_count=None, provenance=None)


def _record(
    args: Namespace, source: ModelSource | None, of_data: Sidecar | None, *, finds_held_out: bool
) -> Record:
    """Return what the run starts from, and as `split`, the shares that hold out its last rows."""
    evaluates = args.eval_interval
    if step_to_resume(args) is not None and (run := find_sidecar(args.load)):
        record = check_settings(args, read_record(Path(args.load, TRAIN_RECORD)), run, of_data)
    else:
        model, checksum = (source.name, source.checksum) if source else (None, None)
        record = {"data": settings_of(of_data), "model": model, "checksum": checksum}
        if finds_held_out:
            is_asked = evaluates or is_typed(args, "eval_iters")
            evaluates = is_asked and not held_out_file(args.nla_data)
    if args.nla_valid_data:
        return record | {"split": None}
    if args.eval_iters and args.split:
        return record | {"split": args.split}
    usual = f"{1 - HELD_OUT_SHARE},{HELD_OUT_SHARE}" if args.eval_iters and evaluates else None
    return {"split": usual} | record if finds_held_out else record | {"split": usual}


def _check_held_out(data: str, held_out: str | None) -> None:
    sidecars = [find_sidecar(path) if path else None for path in (data, held_out)]
    layers = [sidecar.extract_layer if sidecar else None for sidecar in sidecars]
    if None not in layers and layers[0] != layers[1]:
        raise InputError(
            f"{data} has block {layers[0]}'s vectors, but {held_out} has block {layers[1]}'s. "
            "Hold out rows of the same extraction."
        )


def _settle(
    args: Namespace, source: ModelSource | None, loaded: str | None, of_data: Sidecar | None
) -> tuple[Sidecar, Architecture | None]:
    """Return the sidecar to train by, and the architecture that its role calls for."""
    architecture = source.architecture if source else None
    overrides = overrides_from(args)
    if not (width := architecture.width if architecture else args.hidden_size):
        raise InputError("no model is given. Pass --nla-hf-model NAME, or --load a checkpoint.")
    of_run = find_sidecar(loaded) if loaded else None
    of_model = of_run or (source.sidecar if source else None)
    if of_model and of_data and step_to_resume(args) is None:
        of_model = _on_new_data(of_model, of_data, merge_sidecars(overrides, width=width))
    merged = merge_sidecars(overrides, of_model, of_data, width=width)
    check_widths(width, merged, of_model, of_data)

    # A reconstructor may start from a verbalizer, so the starting model has no say in the role.
    if merge_sidecars(overrides, of_run, of_data, width=width).role == "ar":
        sidecar, cut = _reconstructor(merged, architecture)
        if loaded and architecture and cut.flags != architecture.flags:
            raise InputError(
                f"Megatron cannot load {loaded} as a reconstructor of block "
                f"{sidecar.extract_layer}. Start from it with --nla-hf-model, in place of --load."
            )
        return sidecar, cut
    if architecture and architecture.has_value_head:
        raise InputError("the model is a reconstructor, which has no LM head. Add --nla-role ar.")
    sidecar = settle_injection(overrides, of_model, of_data, width=width)
    return replace(sidecar, role="av"), architecture


def _on_new_data(model: Sidecar, data: Sidecar, typed: Sidecar) -> Sidecar:
    """Return what a trained model recorded, corrected by the data that it will now be trained on.

    The data says where its vectors come from and how they are prompted. The model keeps its scales
    only for vectors of its own layer.
    """
    names = ["extract_layer", "layers", "base_model", "av_template", "ar_template"]
    if data.extract_layer is not None and model.extract_layer not in (None, data.extract_layer):
        names += ["injection_scale", "scale_is_set", "mse_scale", "mse_is_raw"]
    facts = Sidecar(**{name: getattr(data, name) for name in names})
    corrected = facts.over(replace(model, fve_baseline=None))
    was, now, used = settings_of(model), settings_of(data), settings_of(corrected)
    for name in was:
        if now.get(name, was[name]) != was[name] and name not in {*settings_of(typed), ROLE}:
            winner = "data's" if used.get(name) == now[name] else "model's"
            values = f"{was[name]!r} in the model, and {now[name]!r} in the data"
            say(f"{name} is {values}. This run uses the {winner}.")
    return corrected


def _open_source(args: Namespace, loaded: str | None) -> ModelSource | None:
    """`loaded` is the folder of the checkpoint that Megatron will load, if there is one."""
    if loaded and LoraRecord.load(Path(loaded)):
        return open_model(loaded, args.nla_adapter_base)
    if loaded and hugging_face_files(Path(loaded)):
        return open_model(loaded)
    name = args.nla_hf_model or (None if args.hidden_size else loaded)
    source = open_model(name, args.nla_adapter_base) if name else None
    if source:
        source.architecture.require("train", model=source.name)
    return source


def _tokenizer_name(source: ModelSource | None, sidecar: Sidecar) -> str:
    if name := source.tokenizer_name if source else sidecar.base_model:
        return tokenizer_location(name)
    raise InputError(
        "nothing names the data's tokenizer. Pass --nla-hf-model NAME, or "
        "--tokenizer-type HuggingFaceTokenizer --tokenizer-model NAME."
    )


def _reconstructor(sidecar: Sidecar, whole: Architecture | None) -> tuple[Sidecar, Architecture]:
    if whole is None:
        raise InputError("a reconstructor is cut from a model. Pass --nla-hf-model NAME.")
    if (layer := sidecar.deepest_layer) is None:
        raise InputError("no sidecar says which layer the vectors are. Pass --nla-extract-layer.")
    if sidecar.mse_scale is None and not sidecar.mse_is_raw:
        sidecar = replace(sidecar, mse_scale=whole.width**0.5)
    return replace(sidecar, role="ar", d_model=whole.width), whole.up_to(layer)


def _split(parts: list[Samples], split: str | None) -> tuple[Rows, Rows | None]:
    train, *held_out = (
        Rows(samples, range(len(samples)), int(samples.activations.counts.max()))
        for samples in parts
    )
    if held_out or split is None:
        return train, held_out[0] if held_out else None

    from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split

    _, share, unused = parse_and_normalize_split(split)
    count = len(train.numbers)
    used = replace(train, numbers=train.numbers[: round(count * (1 - unused))])
    # The control with shuffled vectors needs two rows.
    return used.without_last(max(2, round(count * share))) if share else (used, None)


def variance_of(rows: Rows, scale: float | None) -> float:
    """Return FVE's denominator: the error of always predicting the mean vector."""
    numbers = rows.numbers[:: -(-len(rows.numbers) // BASELINE_ROWS)]
    vectors = torch.from_numpy(np.concatenate([rows.samples[n].vectors for n in numbers]))
    data, are_several = rows.samples.activations, rows.samples.sidecar.layers
    layers = [data.value(LAYER, n) for n in numbers] if are_several else [None] * len(vectors)
    (by_layer := VarianceByLayer()).add(at_norm(vectors, scale), layers)
    if not (variance := by_layer.value):
        raise InputError("all training vectors are the same, so there is nothing to reconstruct.")
    return variance
