"""Every choice that `make` makes. Each field is also a flag, and each default stands here."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from nla_megatron.errors import InputError
from nla_megatron.evaluation.intervals import FEWEST_DOCUMENTS
from nla_megatron.prompts.templates import DEFAULT_AR_TEMPLATE

SMALL, MEDIUM = 1e9, 4e9
"""In parameters."""


def _choice(default: Any, note: str, least: float = 0, most: float = math.inf, **more: Any) -> Any:
    return field(default=default, metadata={"help": note, "least": least, "most": most} | more)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are those for a small model on a GPU."""

    texts: int = _choice(24_576, "the most texts to use", 256)
    text_tokens: int = _choice(64, "of each", 12)
    vectors_per_text: int = _choice(16, "at each layer", 1)

    shortest_label: int = _choice(2, "tokens of the text's end", 1)
    longest_label: int = _choice(10, "tokens of the text's end", 1)
    continuation_share: float = _choice(0.0, "of the labels also say what comes next", most=1)
    continuation_tokens: int = _choice(3, "of what comes next", 1)
    continuation_from: str = _choice("subject", "who wrote those", choices=("subject", "text"))
    labelled_rows: int = _choice(20_000, "the most that a --labeller is asked for", 1)
    reconstructor_template: str = _choice("... {explanation}", "as for extract")
    injection_scale: str = _choice("", "as --nla-injection-scale; empty is the median norm")

    lora_rank: int = _choice(64, "0 trains all weights")
    train_batch: int = _choice(1024, "rows in a step of train", 1)
    train_verbalizer_lr: float = _choice(2e-3, "at its peak")
    train_reconstructor_lr: float = _choice(1e-3, "at its peak")
    train_steps: int = _choice(100_000, "the most, if time is left", 1)
    verbalizer_epochs: float = _choice(3.0, "the most. The time that this saves goes to rl")
    reconstructor_epochs: float = _choice(0.5, "the most")

    rl_rows_share: float = _choice(0.1, "of the texts, which train leaves to rl", 0.01, 0.5)
    rl_batch: int = _choice(128, "vectors in a step of rl", 1)
    group_size: int = _choice(8, "explanations of each", 2)
    rl_verbalizer_lr: float = _choice(3e-4, "at its peak")
    rl_reconstructor_lr: float = _choice(5e-4, "at its peak")
    rl_schedule: str = _choice("linear", "of both rates", choices=("constant", "linear", "cosine"))
    rl_steps: int = _choice(100_000, "the most, if time is left. 0 leaves rl out")
    rl_adapters: str = _choice("same", "as train's, or on top of them", choices=("same", "new"))
    explanation_tokens: int = _choice(18, "the most, between the tags", 1)
    shortest_cut: int = _choice(0, "train on explanations cut at random, from so many tokens up")
    unsupported_penalty: float = _choice(0.5, "for each name or number that the text lacks")
    kl_weight: float = _choice(0.01, "of the KL to the supervised verbalizer")
    checkpoint: str = _choice("last", "which of rl's is judged", choices=("last", "best"))

    micro_batch: int = _choice(2048, "the most rows in one pass, if they fit", 1)
    writing_share: float = _choice(0.08, "the most of the time that writing texts takes", most=1)
    train_share: float = _choice(0.5, "of the time for train and rl, train's", most=1)
    report_rows: int = _choice(3000, "held-out vectors to judge, at each layer", 16)
    report_seconds: float = _choice(20.0, "kept for each report, besides its arithmetic")

    @classmethod
    def of(
        cls,
        chosen: dict[str, Any],
        parameters: int,
        *,
        layers: int,
        on_gpu: bool,
        has_corpus: bool,
        has_labeller: bool,
    ) -> Self:
        """Return the recipe for such a job, with the user's `chosen` fields."""
        recipe = cls(vectors_per_text=max(cls.vectors_per_text // layers, 2))
        if not on_gpu:  # its batches are small
            recipe = replace(recipe, lora_rank=32)._with_rates((1.5e-3, 1.5e-3), (1e-4, 5e-4))
        if parameters > SMALL or layers > 1:
            recipe = replace(recipe, report_rows=1000)
        if parameters > SMALL:
            lr = 6e-4 if parameters <= MEDIUM else 3e-4
            recipe = replace(recipe, texts=102_400, train_batch=256, report_seconds=60.0)
            recipe = recipe._with_rates((lr, lr), (1e-4, 3e-4))
        if chosen.get("lora_rank") == 0:
            rates = (3e-4, 1e-4) if parameters <= SMALL else (2e-5, 2e-5)
            recipe = recipe._with_rates(rates, (1.4e-5, 7e-5))
        if not on_gpu:
            recipe = replace(recipe, texts=2048, train_batch=32, rl_batch=16, micro_batch=32)
            recipe = replace(recipe, report_rows=128, report_seconds=5.0)
            recipe = replace(recipe, vectors_per_text=min(recipe.vectors_per_text, 10))
        if has_corpus:
            recipe = replace(recipe, text_tokens=256)
        if has_labeller:
            # A description does not end in its vector's token, so there is more to learn.
            recipe = replace(recipe, reconstructor_template=DEFAULT_AR_TEMPLATE)
            recipe = replace(recipe, explanation_tokens=200, reconstructor_epochs=2.0)
            recipe = replace(recipe, unsupported_penalty=0.1)  # a long one has many details
        recipe = replace(recipe, **chosen)
        recipe._check(has_labeller)
        return recipe

    def _with_rates(self, train: tuple[float, float], rl: tuple[float, float]) -> Self:
        """Each has the verbalizer's rate, then the reconstructor's."""
        return replace(
            self,
            train_verbalizer_lr=train[0],
            train_reconstructor_lr=train[1],
            rl_verbalizer_lr=rl[0],
            rl_reconstructor_lr=rl[1],
        )

    def _check(self, has_labeller: bool) -> None:
        if self.shortest_label > self.longest_label:
            raise InputError(
                f"--shortest-label {self.shortest_label} is over --longest-label "
                f"{self.longest_label}."
            )
        if self.report_rows < (least := FEWEST_DOCUMENTS * self.vectors_per_text):
            raise InputError(
                f"a report needs the vectors of {FEWEST_DOCUMENTS} texts. Raise --report-rows to "
                f"{least}, or lower --vectors-per-text."
            )
        if self.shortest_cut > self.explanation_tokens:
            raise InputError(
                f"--shortest-cut {self.shortest_cut} is over --explanation-tokens "
                f"{self.explanation_tokens}."
            )
        continuation = bool(self.continuation_share) * (1 + self.continuation_tokens)
        longest = self.longest_label + continuation
        if longest > self.explanation_tokens and not (has_labeller or self.shortest_cut):
            raise InputError(
                f"a label may have {longest} tokens, and rl would punish the verbalizer for more "
                f"than --explanation-tokens {self.explanation_tokens}. Raise that, or lower "
                "--longest-label."
            )
