"""Say whether a pair is any good: figures with intervals, beside the floors that it must beat."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from nla_megatron.cli.checks import check_at_least, check_goes_with, given
from nla_megatron.cli.labeller_flags import (
    ENDPOINT_SETTINGS,
    add_endpoint_arguments,
    labeller_from,
)
from nla_megatron.data.precedence import Overrides
from nla_megatron.errors import InputError
from nla_megatron.evaluation.evaluate import Evaluation, EvaluationSettings
from nla_megatron.evaluation.explanations import VerbalizerChoice
from nla_megatron.evaluation.judge import JudgeChoice
from nla_megatron.flags import (
    add_layout_arguments,
    add_pair_arguments,
    add_sidecar_arguments,
    layout_from,
    overrides_from,
)
from nla_megatron.generation.requests import Decoding
from nla_megatron.labelling.asking import answers_beside
from nla_megatron.weights.model_source import open_model

SAMPLING: dict[str, Any] = {"temperature": 0.0, "top_p": 1.0, "max_new_tokens": 256, "seed": 0}
JUDGE_ROWS, JUDGE_MAX_TOKENS = 500, 1024


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="held-out vectors with their texts; DATA@[a:b] takes a slice")
    add("--reconstructor", metavar="MODEL", required=True, help="a model, checkpoint or adapter")
    add("--verbalizer", metavar="MODEL", help="without one, DATA's own explanations are judged")
    add("--output", type=Path, metavar="DIR", required=True, help="the folder for the report")
    add("--against", type=Path, metavar="DIR", help="an earlier report on DATA, to compare with")
    add("--base-model", metavar="MODEL", help="the subject (default: the one in the sidecars)")

    add = (group := parser.add_argument_group("the verbalizer's settings")).add_argument
    add("--temperature", type=float, metavar="T", help=f"0 is greedy ({SAMPLING['temperature']:g})")
    add("--top-p", type=float, metavar="P", help=f"({SAMPLING['top_p']:g})")
    add("--max-new-tokens", type=int, metavar="N", help=f"({SAMPLING['max_new_tokens']})")
    add("--seed", type=int, help=f"({SAMPLING['seed']})")
    add_sidecar_arguments(group)

    add = parser.add_argument_group("the tests that need a judge").add_argument
    add("--judge", metavar="MODEL", help="a local model, or with --api-base a hosted one")
    add("--judge-rows", type=int, metavar="N", help=f"how many rows it sees ({JUDGE_ROWS})")
    add("--judge-max-tokens", type=int, metavar="N", help=f"of one answer ({JUDGE_MAX_TOKENS})")
    add("--answers", type=Path, metavar="FILE", help="keeps its answers (DIR.answers.sqlite)")
    add_endpoint_arguments(parser)
    add_pair_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    check_at_least(args, max_new_tokens=1, judge_rows=1, judge_max_tokens=1)
    check_goes_with(args, "verbalizer", *SAMPLING)
    judge_settings = ("judge_rows", "judge_max_tokens", "answers", "api_base", *ENDPOINT_SETTINGS)
    check_goes_with(args, "judge", *judge_settings)
    if args.verbalizer is None and overrides_from(args) != Overrides():
        raise InputError(
            "the --nla- flags for injection go with --verbalizer. Add it, or drop them."
        )
    settings = EvaluationSettings(
        data=args.data,
        output=args.output.resolve(),
        reconstructor=open_model(args.reconstructor, args.nla_adapter_base, fp8=args.nla_fp8),
        verbalizer=None if args.verbalizer is None else _verbalizer(args),
        base_model=args.base_model,
        adapter_base=args.nla_adapter_base,
        against=args.against,
        judge=None if args.judge is None else _judge(args),
        layout=layout_from(args),
    )
    Evaluation(settings).run()


def _verbalizer(args: Namespace) -> VerbalizerChoice:
    decoding = Decoding(**SAMPLING | given(args, *SAMPLING))
    source = open_model(args.verbalizer, args.nla_adapter_base, fp8=args.nla_fp8)
    return VerbalizerChoice(source, overrides_from(args), decoding)


def _judge(args: Namespace) -> JudgeChoice:
    limit = args.judge_max_tokens or JUDGE_MAX_TOKENS
    # Sampled, since several hosted models refuse any other temperature.
    decoding = Decoding(max_new_tokens=limit, seed=0)
    labeller = labeller_from(args, "judge", decoding, beside_a_pair=True)
    answers = args.answers or answers_beside(args.output)
    return JudgeChoice(labeller, answers, args.judge_rows or JUDGE_ROWS)
