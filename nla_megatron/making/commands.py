"""Each step of `make`, as the command that it is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from nla_megatron.data.checkpoint_folder import iteration_in
from nla_megatron.evaluation.intervals import FEWEST_DOCUMENTS
from nla_megatron.extraction.extract import Corpus
from nla_megatron.making.costs import Costs
from nla_megatron.making.recipe import Recipe
from nla_megatron.making.row_split import RowSplit
from nla_megatron.prompts.templates import wrap_explanation
from nla_megatron.runtime.alarm import SAVE_MINUTES
from nla_megatron.runtime.layout import Layout
from nla_megatron.training.run_folder import RL_RECORD, read_record
from nla_megatron.weights.model_source import ModelSource

type Command = list[str]

LAYERS_TEMPLATE = "Explain this vector of block {layer}: <concept>{injection_char}</concept>"
WARMUP_STEPS = 10
RL_EVALUATIONS = 100
"""Steps from one of rl's evaluations to the next."""
EVALUATED_ROWS = 1024
"""By `train` and `rl`, to follow their progress."""
_PRECISIONS = {torch.bfloat16: "--bf16", torch.float32: "--nla-fp32"}


@dataclass(frozen=True, kw_only=True)
class Order:
    """What the user asked for."""

    source: ModelSource
    adapter_bases: Sequence[str]
    corpus: Corpus | None
    output: Path
    layers: Sequence[int]
    minutes: float
    seed: int
    labeller: str | None
    api_base: str | None
    recipe: Recipe
    layout: Layout
    more_flags: Mapping[str, Sequence[str]]
    """By command. They come last, so they beat the recipe's."""


class Commands:
    def __init__(self, order: Order, costs: Costs) -> None:
        self._order, self._recipe, self._costs = order, order.recipe, costs
        self.texts, self.data = order.output / "texts", order.output / "data"
        self.labelled = order.output / "labelled" if order.labeller else self.data
        self._bases = [f"--nla-adapter-base={base}" for base in order.adapter_bases]
        opening, _, closing = wrap_explanation("\0").partition("\0")
        self._opening, closing_tokens = (
            len(order.source.tokenizer.encode(tag, add_special_tokens=False))
            for tag in (opening, closing)
        )
        self.new_tokens = self._opening + self._recipe.explanation_tokens + closing_tokens + 1

    def extract(self, paths: Sequence[str], texts: int) -> Command:
        order, recipe, corpus = self._order, self._recipe, self._order.corpus
        # With a margin, since each text falls on its side by chance.
        wanted = max(1.5 * recipe.report_rows / recipe.vectors_per_text, 4 * FEWEST_DOCUMENTS)
        held_out = min(wanted / texts, 0.2)
        flags = {
            "output": self.data,
            "nla-extract-layer": ",".join(map(str, order.layers)),
            "prompt-template": LAYERS_TEMPLATE if len(order.layers) > 1 else None,
            "positions-per-document": recipe.vectors_per_text,
            "max-context": min(recipe.text_tokens, order.source.architecture.positions),
            "held-out": held_out,
            "shortest-label": recipe.shortest_label,
            "label-tokens": recipe.longest_label,
            "show-whitespace": True,
            "reconstructor-template": recipe.reconstructor_template,
            "nla-injection-scale": recipe.injection_scale or None,
            "seed": order.seed,
        }
        if recipe.continuation_share and not order.labeller:
            flags |= {
                "continuation-tokens": recipe.continuation_tokens,
                "continuation-share": recipe.continuation_share,
                "continuation-from": recipe.continuation_from,
            }
        if corpus:
            flags |= {"document": corpus.unit, "text-column": corpus.text_column}
            flags |= {"dataset-config": corpus.config, "split": corpus.split}
            flags |= {"id-column": corpus.id_column}
        return self._command("extract", order.source.name, *paths, **flags)

    def label(self) -> Command:
        order, recipe = self._order, self._recipe
        flags = {
            "output": self.labelled,
            "labeller": order.labeller,
            "api-base": order.api_base,
            "limit": recipe.labelled_rows,
            "max-new-tokens": self.new_tokens,
            "seed": order.seed,
        }
        return self._command("label", self.data, **flags)

    def train(self, role: str, seconds: float) -> Command:
        recipe, (batch, micro_batch) = self._recipe, self._costs.train_batches()
        is_reconstructor = role == "ar"
        split = self._split(f"{role}_sft.parquet")
        epochs = recipe.reconstructor_epochs if is_reconstructor else recipe.verbalizer_epochs
        steps = max(min(recipe.train_steps, math.ceil(epochs * len(split.rest) / batch)), 1)
        flags = {
            "nla-hf-model": self._order.source.name,
            **split.flags(split.rest),
            "save": self._order.output / role,
            "nla-lora-rank": recipe.lora_rank or None,
            "nla-cut-explanations": (is_reconstructor and recipe.shortest_cut) or None,
            "global-batch-size": batch,
            "micro-batch-size": micro_batch,
            "lr": recipe.train_reconstructor_lr if is_reconstructor else recipe.train_verbalizer_lr,
            "lr-warmup-iters": min(WARMUP_STEPS, steps - 1),
            "lr-decay-style": "cosine",
            "train-iters": steps,
            "eval-iters": math.ceil(EVALUATED_ROWS / batch),
            "eval-interval": steps + 1,
            **self._timed(seconds),
        }
        return self._command("train", **flags)

    def rl(self, seconds: float) -> Command:
        recipe, (batch, micro_batch) = self._recipe, self._costs.rl_batches()
        output, continues = self._order.output, recipe.rl_adapters == "same"
        split = self._split("rl.parquet" if self._order.labeller else "av_sft.parquet")
        flags = {
            "nla-verbalizer": output / "av",
            "nla-reconstructor": output / "ar",
            **split.flags(split.unseen or split.rest),
            "save": output / "rl",
            "nla-continue-adapters": bool(recipe.lora_rank and continues) or None,
            "nla-lora-rank": None if continues else recipe.lora_rank or None,
            "global-batch-size": batch,
            "nla-group-size": recipe.group_size,
            "micro-batch-size": micro_batch,
            "nla-max-new-tokens": self.new_tokens,
            "nla-shortest-cut": self._opening + recipe.shortest_cut
            if recipe.shortest_cut
            else None,
            "nla-unsupported-penalty": recipe.unsupported_penalty or None,
            "nla-kl-coef": recipe.kl_weight,
            "lr": recipe.rl_verbalizer_lr,
            "nla-reconstructor-lr": recipe.rl_reconstructor_lr,
            "lr-decay-style": recipe.rl_schedule,
            "train-iters": recipe.rl_steps,
            "eval-interval": RL_EVALUATIONS,
            "nla-eval-rows": min(batch * recipe.group_size, EVALUATED_ROWS),
            **self._timed(seconds),
        }
        return self._command("rl", **flags)

    def evaluate(self, layer: int) -> Command:
        """Its rows are `extract`'s held-out ones, which no other step reads."""
        verbalizer, reconstructor = self.pair()
        rows = self._of_layer(self.data, layer) / "av_sft_held_out.parquet"
        flags = {"verbalizer": verbalizer, "reconstructor": reconstructor}
        more = {"output": self.report(layer), "max-new-tokens": self.new_tokens}
        return self._command("evaluate", f"{rows}@[:{self._recipe.report_rows}]", **flags, **more)

    def explore(self) -> Command:
        (verbalizer, reconstructor), layers = self.pair(), self._order.layers
        command = ["explore", str(verbalizer), "--reconstructor", str(reconstructor)]
        command += ["--nla-extract-layer", str(layers[len(layers) // 2])] * (len(layers) > 1)
        return command + self._bases

    def report(self, layer: int) -> Path:
        return self._of_layer(self._order.output / "report", layer)

    def pair(self) -> tuple[Path, Path]:
        output, recipe = self._order.output, self._recipe
        halves = output / "rl" / "verbalizer", output / "rl" / "reconstructor"
        if recipe.rl_steps and recipe.checkpoint == "last":
            return halves
        best = read_record(output / "rl" / RL_RECORD).get("best", {}).get("step")
        if not best:
            return output / "av", output / "ar"
        return iteration_in(halves[0], best), iteration_in(halves[1], best)

    def _split(self, name: str) -> RowSplit:
        """`label` has already given rl documents of its own."""
        share = (
            0 if self._order.labeller or not self._recipe.rl_steps else self._recipe.rl_rows_share
        )
        return RowSplit.of(self.labelled / name, unseen_share=share)

    def _of_layer(self, folder: Path, layer: int) -> Path:
        return folder / f"layer-{layer}" if len(self._order.layers) > 1 else folder

    def _timed(self, seconds: float) -> dict[str, float]:
        minutes = max(round(seconds / 60, 2), 0.01)
        between_saves = min(math.ceil(minutes / 5), SAVE_MINUTES)
        return {
            "nla-minutes": minutes,
            "nla-save-minutes": between_saves,
            "seed": self._order.seed + 1,
        }

    def _command(self, name: str, /, *arguments: object, **flags: object) -> Command:
        words = [name, *map(str, arguments)]
        for flag, value in (flags | _layout_flags(self._order.layout)).items():
            if value is not None:
                text = f"{value:.4g}" if isinstance(value, float) else str(value)
                words += [f"--{flag}"] if value is True else [f"--{flag}", text]
        if dtype := self._order.layout.dtype:
            words.append(_PRECISIONS[dtype])
        is_hosted = name == "label" and self._order.api_base
        return [*words, *([] if is_hosted else self._bases), *self._order.more_flags.get(name, ())]


def _layout_flags(layout: Layout) -> dict[str, object]:
    usual = vars(Layout()) | {"dtype": layout.dtype}
    return {k.replace("_", "-"): value for k, value in vars(layout).items() if value != usual[k]}
