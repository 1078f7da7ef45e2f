"""Everything that a training run needs besides Megatron's flags, checked before any rank starts."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from nla_megatron.errors import InputError
from nla_megatron.formats.activations import open_activations
from nla_megatron.formats.check import check_samples
from nla_megatron.formats.checkpoint_folder import (
    holds_checkpoint,
    hugging_face_files,
    tokenizer_location,
)
from nla_megatron.formats.prompts import load_tokenizer
from nla_megatron.formats.samples import Samples
from nla_megatron.formats.sidecar import Sidecar, find_sidecar, load_sidecar
from nla_megatron.injection.plan import rescale
from nla_megatron.models.architecture import Architecture
from nla_megatron.runtime.settings import check_widths, settle_injection, sidecar_from_flags
from nla_megatron.runtime.source import ModelSource, open_model
from nla_megatron.training.dataset import Rows

DEFAULT_SPLIT = "98,2"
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
    loads_source: bool = False
    """Whether we fill in the weights. Otherwise Megatron does, from `--load` or at random."""

    @property
    def is_reconstructor(self) -> bool:
        return self.sidecar.role == "ar"


def open_job(args: Namespace) -> Job:
    """Open the model and the data that the flags name, and check every row."""
    resumed = next(filter(holds_checkpoint, [args.load, args.pretrained_checkpoint]), None)
    source = _open_source(args, resumed)
    files = [open_activations(path) for path in (args.nla_data, args.nla_valid_data) if path]
    sidecar, architecture = _settle(args, source, resumed)

    tokenizer_name = _tokenizer_name(args, source, sidecar)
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
    train, valid = _split(args, parts)

    sidecar = replace(parts[0].sidecar, kind="model", stage=None, row_count=None, provenance=None)
    if sidecar.role == "ar" and sidecar.fve_baseline is None:
        sidecar = replace(sidecar, fve_baseline=_variance(train, sidecar.mse_scale))
    longest = max(int(samples.lengths().max()) for samples in parts)
    loads_source = source is not None and resumed is None
    return Job(sidecar, train, valid, longest, tokenizer_name, source, architecture, loads_source)


def _settle(
    args: Namespace, source: ModelSource | None, resumed: str | None
) -> tuple[Sidecar, Architecture | None]:
    """Return the sidecar to train by, and the architecture that its role calls for."""
    architecture = source.architecture if source else None
    if not (width := architecture.width if architecture else args.hidden_size):
        raise InputError("no model is given. Pass --nla-hf-model NAME, or --load a checkpoint.")
    flags = sidecar_from_flags(args, width)
    of_data = find_sidecar(args.nla_data) if args.nla_sidecar else load_sidecar(args.nla_data)
    of_run = find_sidecar(resumed) if resumed else None
    of_model = of_run or (source.sidecar if source else None)
    check_widths(width, flags, of_model, of_data)

    # A reconstructor may start from a verbalizer, so the starting model has no say in the role.
    if (args.nla_role or flags.over(of_run).over(of_data).role) == "ar":
        return _reconstructor(flags.over(of_model).over(of_data), architecture)
    if architecture and architecture.has_value_head:
        raise InputError("the model is a reconstructor, which has no LM head. Add --nla-role ar.")
    return replace(settle_injection(flags, of_model, of_data, width=width), role="av"), architecture


def _open_source(args: Namespace, resumed: str | None) -> ModelSource | None:
    if resumed and hugging_face_files(Path(resumed)):
        return open_model(resumed)
    name = args.nla_hf_model or (None if args.hidden_size else resumed)
    source = open_model(name) if name else None
    if source and source.architecture.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. Training takes decoder-only ones.")
    return source


def _tokenizer_name(args: Namespace, source: ModelSource | None, sidecar: Sidecar) -> str:
    if args.tokenizer_type in (None, "HuggingFaceTokenizer") and args.tokenizer_model:
        return args.tokenizer_model
    if name := source.tokenizer_name if source else sidecar.base_model:
        return tokenizer_location(name)
    raise InputError(
        "nothing names the data's tokenizer. Pass --nla-hf-model NAME, or "
        "--tokenizer-type HuggingFaceTokenizer --tokenizer-model NAME."
    )


def _reconstructor(sidecar: Sidecar, whole: Architecture | None) -> tuple[Sidecar, Architecture]:
    if whole is None:
        raise InputError("a reconstructor is cut from a model. Pass --nla-hf-model NAME.")
    if (layer := sidecar.extract_layer) is None:
        raise InputError("no sidecar says which layer the vectors are. Pass --nla-extract-layer.")
    if sidecar.mse_scale is None and not sidecar.mse_is_raw:
        sidecar = replace(sidecar, mse_scale=whole.width**0.5)
    return replace(sidecar, role="ar", d_model=whole.width), whole.up_to(layer)


def _split(args: Namespace, parts: list[Samples]) -> tuple[Rows, Rows | None]:
    train, *held_out = (
        Rows(samples, range(len(samples)), int(samples.activations.counts.max()))
        for samples in parts
    )
    if held_out or not (args.eval_iters and (args.split or args.eval_interval)):
        return train, held_out[0] if held_out else None

    from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split

    _, share, unused = parse_and_normalize_split(args.split or DEFAULT_SPLIT)
    rows = train.numbers[: round(len(train.numbers) * (1 - unused))]
    if not share:
        return replace(train, numbers=rows), None
    held = max(2, round(len(train.numbers) * share))  # the shuffled control needs two
    if held >= len(rows):
        raise InputError(
            f"holding out {held} of {args.nla_data}'s {len(rows)} rows leaves none to train on. "
            "Pass --nla-valid-data, or --eval-iters 0."
        )
    return replace(train, numbers=rows[:-held]), replace(train, numbers=rows[-held:])


def _variance(rows: Rows, scale: float | None) -> float:
    """Return FVE's denominator: the error of always predicting the mean vector."""
    numbers = rows.numbers[:: -(-len(rows.numbers) // BASELINE_ROWS)]
    vectors = torch.from_numpy(np.concatenate([rows.samples[n].vectors for n in numbers]))
    if not (variance := rescale(vectors, scale).var(0, correction=0).mean().item()):
        raise InputError("all training vectors are the same, so there is nothing to reconstruct.")
    return variance
