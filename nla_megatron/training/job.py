"""Everything that a training run needs besides Megatron's flags, checked before any rank starts."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from nla_megatron.data.activations import open_activations
from nla_megatron.data.checkpoint_folder import hugging_face_files, tokenizer_location
from nla_megatron.data.precedence import Overrides, check_widths, merge_sidecars, settle_injection
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar, load_sidecar
from nla_megatron.errors import InputError
from nla_megatron.injection.plan import rescale
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.lora_settings import LoraOptions
from nla_megatron.prompts.samples import Samples, check_samples
from nla_megatron.prompts.tokenizing import load_tokenizer
from nla_megatron.training.adapting import new_adapters, resumed_adapters
from nla_megatron.training.origin import Origin, check_resume
from nla_megatron.training.sample_stream import Rows
from nla_megatron.weights.lora_checkpoint import LoraRecord
from nla_megatron.weights.model_source import ModelSource, open_model

BASELINE_ROWS = 10_000


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    data: str
    valid_data: str | None
    split: str | None
    """Megatron's shares of `data` to train on, hold out and leave, if some is to be held out."""
    model: str | None
    resumed: str | None
    """A folder that holds a checkpoint, which Megatron will load."""
    continues: bool
    """Whether that is a run to go on with, and not just weights to start from."""
    overrides: Overrides
    tokenizer: str | None
    width: int | None
    vocab_size: int | None
    """These two describe a model that has no other source than Megatron's flags."""
    max_length: int | None
    frozen_embeddings: bool
    lora: LoraOptions
    adapter_base: str | None
    seed: int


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
    origin: Origin | None = None
    counts_valid_once: bool = False
    """Rows of no weight then fill the last held-out batch, which not every script can take."""

    @property
    def is_reconstructor(self) -> bool:
        return self.sidecar.role == "ar"

    @property
    def injection(self) -> Sidecar | None:
        return None if self.is_reconstructor else self.sidecar


def open_job(settings: JobSettings) -> Job:
    """Open the model and the data that the settings name, and check every row."""
    source = _open_source(settings)
    files = [open_activations(path) for path in (settings.data, settings.valid_data) if path]
    find = find_sidecar if settings.overrides.sidecar or settings.overrides.oracle else load_sidecar
    of_data = find(settings.data)
    origin = _origin(settings, source, of_data)
    sidecar, architecture = _settle(settings, source, of_data)
    _check_held_out(settings, of_data)
    adapters, weights = _start(settings, source, architecture)

    tokenizer_name = settings.tokenizer or _tokenizer_name(source, sidecar)
    tokenizer = load_tokenizer(tokenizer_name)
    known = architecture.vocab_size if architecture else settings.vocab_size
    if known and tokenizer.vocab_size > known:
        raise InputError(
            f"the tokenizer {tokenizer_name} has {tokenizer.vocab_size} tokens, but the model's "
            f"vocabulary has {known}. Use the model's own tokenizer."
        )
    parts = [Samples(file, tokenizer, sidecar) for file in files]
    for samples in parts:
        check_samples(samples, max_length=settings.max_length)
    train, valid = _split(settings, parts)

    sidecar = replace(parts[0].sidecar, kind="model", stage=None, row_count=None, provenance=None)
    if sidecar.role == "ar" and sidecar.fve_baseline is None:
        sidecar = replace(sidecar, fve_baseline=variance_of(train, sidecar.mse_scale))
    longest = max(int(samples.lengths().max()) for samples in parts)
    return Job(
        *(sidecar, train, valid, longest, tokenizer_name, source, architecture),
        weights=weights,
        adapters=adapters,
        frozen_embeddings=settings.frozen_embeddings,
        origin=origin,
    )


def _start(
    settings: JobSettings, source: ModelSource | None, architecture: Architecture | None
) -> tuple[LoraRecord | None, ModelSource | None]:
    """Return the adapters to train, and the weights that Megatron will not load itself."""
    if settings.resumed is None:
        return new_adapters(settings.lora, source, architecture, settings.seed), source
    run = Path(settings.resumed)
    adapters = resumed_adapters(settings.lora, run, source, continues=settings.continues)
    return adapters, source.base if source and adapters else None


def _origin(settings: JobSettings, source: ModelSource | None, of_data: Sidecar | None) -> Origin:
    if not (settings.continues and settings.resumed and (run := find_sidecar(settings.resumed))):
        return Origin.of(of_data, source)
    flags = merge_sidecars(settings.overrides, width=run.d_model)
    return check_resume(
        Path(settings.resumed), run, flags, of_data, settings.model, settings.adapter_base
    )


def _check_held_out(settings: JobSettings, of_data: Sidecar | None) -> None:
    held_out = find_sidecar(settings.valid_data) if settings.valid_data else None
    layers = [sidecar.extract_layer if sidecar else None for sidecar in (of_data, held_out)]
    if None not in layers and layers[0] != layers[1]:
        raise InputError(
            f"{settings.data} has block {layers[0]}'s vectors, but {settings.valid_data} has block "
            f"{layers[1]}'s. Hold out rows of the same extraction."
        )


def _settle(
    settings: JobSettings, source: ModelSource | None, of_data: Sidecar | None
) -> tuple[Sidecar, Architecture | None]:
    """Return the sidecar to train by, and the architecture that its role calls for."""
    architecture, overrides = source.architecture if source else None, settings.overrides
    if not (width := architecture.width if architecture else settings.width):
        raise InputError("no model is given. Pass --nla-hf-model NAME, or --load a checkpoint.")
    of_run = find_sidecar(settings.resumed) if settings.resumed else None
    of_model = of_run or (source.sidecar if source else None)
    if of_model and of_data and not settings.continues:
        # Where the vectors come from is the data's to say, whatever the model has learnt before.
        facts = Sidecar(extract_layer=of_data.extract_layer, base_model=of_data.base_model)
        of_model = facts.over(of_model)
    merged = merge_sidecars(overrides, of_model, of_data, width=width)
    check_widths(width, merged, of_model, of_data)

    # A reconstructor may start from a verbalizer, so the starting model has no say in the role.
    if merge_sidecars(overrides, of_run, of_data, width=width).role == "ar":
        sidecar, cut = _reconstructor(merged, architecture)
        if settings.resumed and architecture and cut.flags != architecture.flags:
            raise InputError(
                f"Megatron cannot load {settings.resumed} as a reconstructor of block "
                f"{sidecar.extract_layer}. Start from it with --nla-hf-model, in place of --load."
            )
        return sidecar, cut
    if architecture and architecture.has_value_head:
        raise InputError("the model is a reconstructor, which has no LM head. Add --nla-role ar.")
    sidecar = settle_injection(overrides, of_model, of_data, width=width)
    return replace(sidecar, role="av"), architecture


def _open_source(settings: JobSettings) -> ModelSource | None:
    if settings.resumed and LoraRecord.load(Path(settings.resumed)):
        return open_model(settings.resumed, settings.adapter_base)
    if settings.resumed and hugging_face_files(Path(settings.resumed)):
        return open_model(settings.resumed)
    name = settings.model or (None if settings.width else settings.resumed)
    source = open_model(name, settings.adapter_base) if name else None
    if source and source.architecture.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. Training takes decoder-only ones.")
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
    if (layer := sidecar.extract_layer) is None:
        raise InputError("no sidecar says which layer the vectors are. Pass --nla-extract-layer.")
    if sidecar.mse_scale is None and not sidecar.mse_is_raw:
        sidecar = replace(sidecar, mse_scale=whole.width**0.5)
    return replace(sidecar, role="ar", d_model=whole.width), whole.up_to(layer)


def _split(settings: JobSettings, parts: list[Samples]) -> tuple[Rows, Rows | None]:
    train, *held_out = (
        Rows(samples, range(len(samples)), int(samples.activations.counts.max()))
        for samples in parts
    )
    if held_out or settings.split is None:
        return train, held_out[0] if held_out else None

    from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split

    _, share, unused = parse_and_normalize_split(settings.split)
    rows = train.numbers[: round(len(train.numbers) * (1 - unused))]
    if not share:
        return replace(train, numbers=rows), None
    held = max(2, round(len(train.numbers) * share))  # the shuffled control needs two
    if held >= len(rows):
        raise InputError(
            f"holding out {held} of {settings.data}'s {len(rows)} rows leaves none to train on. "
            "Pass --nla-valid-data, or --eval-iters 0."
        )
    return replace(train, numbers=rows[:-held]), replace(train, numbers=rows[-held:])


def variance_of(rows: Rows, scale: float | None) -> float:
    """Return FVE's denominator: the error of always predicting the mean vector."""
    numbers = rows.numbers[:: -(-len(rows.numbers) // BASELINE_ROWS)]
    vectors = torch.from_numpy(np.concatenate([rows.samples[n].vectors for n in numbers]))
    if not (variance := rescale(vectors, scale).var(0, correction=0).mean().item()):
        raise InputError("all training vectors are the same, so there is nothing to reconstruct.")
    return variance
