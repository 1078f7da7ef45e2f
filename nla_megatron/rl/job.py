"""The two halves and the data of an RL run, checked against each other before any weights load."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nla_megatron.compat.types import Model
from nla_megatron.data.activations import Activations, open_activations
from nla_megatron.data.paths import held_out_file
from nla_megatron.data.precedence import settle_injection
from nla_megatron.data.row_readers import LAYER, TEXT
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar
from nla_megatron.errors import InputError
from nla_megatron.generation.generator import check_generates
from nla_megatron.models.lora_settings import Lora
from nla_megatron.prompts.markers import NO_MARKER
from nla_megatron.prompts.samples import Samples, check_samples
from nla_megatron.prompts.templates import wrap_explanation
from nla_megatron.rl.agreement import check_agreement
from nla_megatron.rl.settings import LORA_LR, LR, RlSettings
from nla_megatron.roles.reconstructor import Reader
from nla_megatron.runtime.layout import Layout, check_world_size
from nla_megatron.runtime.pace import Pace
from nla_megatron.training.job import as_models, variance_of
from nla_megatron.training.optimization import Optimization
from nla_megatron.training.sample_stream import HELD_OUT_SHARE, Rows, epoch_order
from nla_megatron.training.training_flags import check_experts
from nla_megatron.weights.loading import load_model, share_bases
from nla_megatron.weights.lora_checkpoint import LoraRecord
from nla_megatron.weights.model_source import ModelSource, open_model
from nla_megatron.weights.unmerged import copy_into, settings_of


@dataclass(frozen=True)
class Start:
    """The verbalizer or the reconstructor, as it starts and as it is to be trained."""

    source: ModelSource
    sidecar: Sidecar
    adapters: LoraRecord | None
    """Those that are trained: new ones on top of `source`, or with `continues` its own."""
    continues: bool
    optimization: Optimization

    def load(self, layout: Layout, injection: Sidecar | None, **flags: Any) -> Model:
        source, lora = self.source, self.adapters.lora if self.adapters else None
        if not self.continues:
            return load_model(source, layout, injection, lora=lora, **flags)
        assert source.adapter and lora
        below = replace(source, adapter=source.adapter.head_alone)
        model = load_model(below, layout, injection, lora=lora, **flags)
        copy_into(source.adapter, model, source.architecture, lora)
        return model


@dataclass(frozen=True)
class RlJob:
    settings: RlSettings
    verbalizer: Start
    reconstructor: Start
    reader: Reader
    train: Rows
    held_out: Rows
    longest: int
    """A prompt and its answer."""
    pace: Pace

    @property
    def steps(self) -> int:
        return self.pace.steps

    def batch(self, consumed: int) -> list[int]:
        """Return the rows that follow the first `consumed`. Only the seed decides their order."""
        numbers, seed = self.train.numbers, self.settings.seed
        places = range(consumed, consumed + self.settings.global_batch_size)
        turns = (divmod(place, len(numbers)) for place in places)
        return [numbers[epoch_order(seed, epoch, len(numbers))[at]] for epoch, at in turns]

    def cuts(self, seed: int) -> list[int] | None:
        """Return where each group of a step stops. All of a group's answers get the same room."""
        settings = self.settings
        if settings.shortest_cut is None:
            return None
        bounds = settings.shortest_cut, settings.max_new_tokens + 1
        return np.random.default_rng(seed).integers(*bounds, settings.global_batch_size).tolist()


def open_rl_job(settings: RlSettings) -> RlJob:
    began = time.monotonic()
    _check_layout(settings)
    verbalizer, reconstructor = _open_halves(settings)
    check_generates(verbalizer)
    if verbalizer.architecture.is_encoder_decoder:
        raise InputError(f"{verbalizer.name} is an encoder-decoder. RL takes decoder-only models.")
    for source in (verbalizer, reconstructor):
        check_experts(source.architecture.flags.get("num_experts"), settings.layout)
    reader, valid = Reader(reconstructor), settings.valid_data or held_out_file(settings.data)
    paths = [settings.data, valid] if valid else [settings.data]
    files = {path: open_activations(path) for path in paths}
    check_agreement(settings.overrides, verbalizer, reconstructor, files)

    width = verbalizer.architecture.width
    of_data = find_sidecar(settings.data)
    injection = settle_injection(settings.overrides, verbalizer.sidecar, of_data, width=width)
    if injection.marker is None and injection.injection_char is None:
        raise InputError(f"{verbalizer.name}: {NO_MARKER}")
    parts = [_prompts(files[path], verbalizer, replace(injection, role="av")) for path in paths]
    train, held_out = _split(settings, parts)
    longest = max(int(part.lengths().max()) for part in parts) + settings.max_new_tokens
    if longest > (limit := verbalizer.architecture.positions):
        raise InputError(
            f"a prompt and its answer may have {longest} tokens, and {verbalizer.name} has {limit} "
            "positions. Lower --nla-max-new-tokens."
        )

    _check_cuts(settings, verbalizer)
    if settings.unsupported_penalty:
        _check_column(
            train, TEXT, lambda x: isinstance(x, str), "--nla-unsupported-penalty needs its text"
        )
    if layers := reader.sidecar.layers:
        for rows in (train, held_out):
            _check_column(rows, LAYER, layers.__contains__, "this pair needs one of its layers")

    reading = replace(
        reader.sidecar,
        extract_layer=reconstructor.layer,
        d_model=width,
        mse_scale=reader.norm,
        fve_baseline=variance_of(train, reader.norm),
    )
    steps = settings.train_iters or -(-len(train.numbers) // settings.global_batch_size)
    lr = (LORA_LR if settings.trains_adapters else LR) if settings.lr is None else settings.lr
    its_lr = lr if settings.reconstructor_lr is None else settings.reconstructor_lr
    halves = (
        _start(settings, verbalizer, parts[0].sidecar, steps, lr),
        _start(settings, reconstructor, reading, steps, its_lr),
    )
    pace = Pace(steps, settings.minutes, began)
    return RlJob(settings, *halves, reader, train, held_out, longest, pace)


def _open_halves(settings: RlSettings) -> tuple[ModelSource, ModelSource]:
    names = settings.verbalizer, settings.reconstructor
    av, ar = (open_model(name, settings.adapter_base) for name in names)
    if settings.trains_adapters:
        # Beside the halves stand the frozen reconstructor, and a continued verbalizer's reference.
        av, ar, *_ = share_bases(av, ar, ar, av if settings.continue_adapters else None)
    return av, ar


def _start(
    settings: RlSettings, source: ModelSource, sidecar: Sidecar, steps: int, lr: float
) -> Start:
    options: dict[str, Any] = {"adam_beta2": 0.95} | settings.optimization
    optimization = Optimization(lr=lr, train_iters=steps, **options)
    if optimization.lr_warmup_iters >= steps or optimization.min_lr > lr:
        raise InputError(
            f"--lr-warmup-iters must be below the run's {steps} steps, and --min-lr at most {lr:g}."
        )
    adapters = _adapters(settings, source)
    return Start(source, as_models(sidecar), adapters, settings.continue_adapters, optimization)


def _adapters(settings: RlSettings, source: ModelSource) -> LoraRecord | None:
    shape = settings.lora_rank, settings.lora_alpha, settings.lora_targets
    if not settings.continue_adapters:
        lora = Lora.of(source.architecture, *shape, settings.seed)
        return LoraRecord(lora, source.name_as_base, source.weights_checksum) if lora else None
    if any(value is not None for value in shape):
        raise InputError(
            "--nla-continue-adapters takes the rank, alpha and targets from each half. Drop "
            "--nla-lora-rank, --nla-lora-alpha and --nla-lora-targets."
        )
    # A folder that holds both an adapter and its base could not be named as the base alone.
    if not (source.adapter and (base := source.base) and base.name != source.name):
        raise InputError(
            f"--nla-continue-adapters needs two adapters, and {source.name} has weights of its "
            "own. Put new adapters on top of it, with --nla-lora-rank."
        )
    lora = settings_of(source.adapter, source.architecture)
    return LoraRecord(lora, base.name_as_base, base.weights_checksum)


def _check_layout(settings: RlSettings) -> None:
    layout = settings.layout
    sizes = (layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size)
    check_world_size(*sizes)
    if layout.expert_model_parallel_size != 1:
        raise InputError("rl does not take --expert-model-parallel-size. Drop it.")
    if layout.dtype == torch.float16:
        raise InputError("steps in fp16 would need loss scaling. Use --bf16 or --nla-fp32.")
    copies = int(os.getenv("WORLD_SIZE", 1)) // (sizes[0] * sizes[1])
    if settings.rollouts % copies:
        raise InputError(
            f"{settings.global_batch_size} vectors in groups of {settings.group_size} do not split "
            f"over {copies} copies of the model. Change --global-batch-size."
        )


def _check_cuts(settings: RlSettings, verbalizer: ModelSource) -> None:
    if (cut := settings.shortest_cut) is None:
        return
    opening = wrap_explanation("\0").partition("\0")[0]
    least = len(verbalizer.tokenizer.encode(opening, add_special_tokens=False)) + 1
    if not least <= cut < settings.max_new_tokens:
        raise InputError(
            f"--nla-shortest-cut is {cut}. It must be at least {least}, which is the opening tag "
            f"and one more token, and below --nla-max-new-tokens, {settings.max_new_tokens}."
        )


def _check_column(rows: Rows, column: str, is_good: Callable[[Any], bool], need: str) -> None:
    data = rows.samples.activations
    for row in rows.numbers:
        if not is_good(data.value(column, row)):
            raise data.error(row, f"{need}, in a column {column}.")


def _prompts(data: Activations, verbalizer: ModelSource, injection: Sidecar) -> Samples:
    for row in np.flatnonzero(data.counts != 1)[:1]:
        raise data.error(int(row), f"it has {data.counts[row]} vectors, and RL reconstructs one.")
    check_samples(samples := Samples(data, verbalizer.tokenizer, injection, responses=False))
    return samples


def _split(settings: RlSettings, parts: list[Samples]) -> tuple[Rows, Rows]:
    rows = range(len(parts[0]))
    if len(parts) > 1:
        train, rest = rows, range(len(parts[1]))
    else:
        count = min(settings.eval_rows, max(2, round(len(rows) * HELD_OUT_SHARE)))
        train, rest = rows[:-count], rows[-count:]
    if min(len(train), len(rest)) < 2:
        raise InputError(
            f"there are {len(train)} row(s) to train on and {len(rest)} to hold out. Each side "
            "needs at least 2."
        )
    # Neighbours come from one document, so the rows that are read are spread over the file.
    count = min(len(rest), settings.eval_rows)
    spread = [rest[place * len(rest) // count] for place in range(count)]
    return Rows(parts[0], train, 1), Rows(parts[-1], spread, 1)
