"""Improve a verbalizer and a reconstructor together by GRPO. The same command resumes a run."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from nla_megatron.compat.devices import prepare_machine
from nla_megatron.compat.version import require_megatron
from nla_megatron.flags import (
    TINY,
    add_layout_arguments,
    add_lora_arguments,
    add_sidecar_arguments,
    layout_from,
    number,
    overrides_from,
)
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.rl.settings import (
    GAP_LIMITS,
    LENGTH_MARGIN,
    LORA_LR,
    LR,
    MAX_REQUESTS,
    RlSettings,
)
from nla_megatron.runtime.failure import watch_other_ranks
from nla_megatron.training.optimization import Optimization

TAKES_FLAG_FILES = True
_LOGGER = ("tensorboard_dir", "wandb_project", "wandb_exp_name", "wandb_save_dir", "wandb_entity")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--nla-verbalizer", required=True, metavar="MODEL", help="as supervised training left it")
    add("--nla-reconstructor", required=True, metavar="MODEL")
    add("--nla-data", required=True, metavar="PATH", help="vectors, such as label's rl.parquet")
    add("--nla-valid-data", metavar="PATH", help="(its _held_out file, or else its last rows)")
    add("--save", required=True, type=Path, metavar="RUN")

    add = _numbers(parser.add_argument_group("a step"))
    add("--global-batch-size", int, 1, "vectors")
    add("--nla-group-size", int, 2, "explanations of each")
    add("--nla-max-new-tokens", int, 1)
    add("--nla-shortest-cut", int, 1, "cut each group's answers at a random length, from N up")
    add("--nla-kl-coef", float, 0, "the weight of the KL to the supervised verbalizer")
    add("--nla-length-penalty", float, 0, f"for each of the last {LENGTH_MARGIN} tokens allowed")
    add("--nla-unsupported-penalty", float, 0, "for each name, number or quotation not in the text")
    limits = "{} in bf16, {} in fp32".format(*GAP_LIMITS.values())
    add("--nla-max-logprob-gap", float, TINY, f"stop above it ({limits})")
    add("--nla-patience", int, 1, "stop after so many steps in a row that teach nothing")
    add("--seed", int, 0)
    parser.add_argument(
        "--nla-reward",
        metavar="FILE.py:FUNCTION",
        help="adds FUNCTION(rollouts, rewards), a number for each rollout. Also MODULE:FUNCTION",
    )

    add = _numbers(group := parser.add_argument_group("optimization"))
    add("--train-iters", int, 1, "(one epoch)")
    add(
        "--nla-minutes", float, TINY, "end after so long if those take longer, and fit the schedule"
    )
    add("--lr", float, 0, f"({LR:g}, or {LORA_LR:g} with LoRA)")
    add("--nla-reconstructor-lr", float, 0, "(--lr)")
    add("--lr-warmup-iters", int, 0)
    add("--min-lr", float, 0)
    add("--weight-decay", float, 0)
    add("--clip-grad", float, 0)
    add("--micro-batch-size", int, 1, "explanations in one pass")
    group.add_argument("--lr-decay-style", choices=["constant", "linear", "cosine"])
    group.add_argument("--use-distributed-optimizer", action="store_true")
    group.add_argument("--recompute-granularity", choices=["full"])
    add_lora_arguments(group)
    group.add_argument(
        "--nla-continue-adapters",
        action="store_true",
        help="go on training the adapters that both halves are, and add no new ones",
    )

    add = _numbers(group := parser.add_argument_group("following and saving"))
    add("--eval-interval", int, 1, "steps")
    add("--nla-eval-rows", int, 2, "the most held-out vectors to explain")
    add("--save-interval", int, 1, "steps. Each of these checkpoints is kept")
    add("--nla-save-minutes", float, TINY, "without that, save this often and keep the latest")
    for name in _LOGGER:
        group.add_argument(f"--{name.replace('_', '-')}")

    add = _numbers(parser.add_argument_group("engine"))
    at_once = "at once ({cuda}, or {cpu} on CPU)".format(**MAX_REQUESTS)
    add("--inference-dynamic-batching-max-requests", int, 1, at_once)
    add("--inference-dynamic-batching-buffer-size-gb", float, TINY, "K/V cache")
    add_sidecar_arguments(group := parser.add_argument_group("the verbalizer's settings"))
    group.add_argument("--nla-inject", action="store_true", help="as for train; it is always on")
    add_layout_arguments(parser)


def settings_from(args: Namespace) -> RlSettings:
    given = {name.removeprefix("nla_"): v for name, v in vars(args).items() if v is not None}

    def among(kind: Any) -> dict[str, Any]:
        return {field.name: given.pop(field.name) for field in fields(kind) if field.name in given}

    return RlSettings(
        **among(RlSettings),
        optimization=among(Optimization),
        logger={name: given[name] for name in _LOGGER if name in given},
        layout=layout_from(args),
        overrides=overrides_from(args),
        recompute=bool(args.recompute_granularity),
        engine=EngineOptions(
            max_requests=args.inference_dynamic_batching_max_requests,
            cache_gb=args.inference_dynamic_batching_buffer_size_gb,
        ),
    )


def run(args: Namespace) -> None:
    prepare_machine()
    require_megatron("rl")
    from nla_megatron.rl.job import open_rl_job
    from nla_megatron.rl.loop import reinforce

    job = open_rl_job(settings_from(args))
    watch_other_ranks()  # a rank answers SIGTERM by finishing its step, which needs the others
    reinforce(job)


def _numbers(group: Any) -> Any:
    def add(flag: str, kind: type, least: float, note: str = "") -> None:
        name = flag.removeprefix("--").removeprefix("nla-").replace("-", "_")
        default = getattr(RlSettings, name, getattr(Optimization, name, None))
        shown = note if default is None else f"{note} ({default:g})".lstrip()
        group.add_argument(flag, type=number(kind, least), metavar="N", help=shown)

    return add
