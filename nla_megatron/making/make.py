"""The whole of `make`: refuse what cannot work, then take each step that is left in its time."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import islice

import torch

from nla_megatron.compat.devices import device
from nla_megatron.console import say
from nla_megatron.data.paths import split_slice
from nla_megatron.data.report_file import read_report
from nla_megatron.errors import InputError
from nla_megatron.extraction.extract import Corpus
from nla_megatron.generation.generator import check_generates
from nla_megatron.making.commands import Command, Commands, Order
from nla_megatron.making.costs import START_SECONDS, Costs, Machine
from nla_megatron.making.ledger import Ledger
from nla_megatron.making.own_corpus import write_corpus
from nla_megatron.making.standby import Standby, standing_by
from nla_megatron.making.verdict import verdict
from nla_megatron.models.megatron_args import megatron_args
from nla_megatron.runtime.memory import release_memory
from nla_megatron.runtime.ranks import by_first_rank, use_layout
from nla_megatron.training.training_flags import check_experts

FEWEST_TEXTS = 256
_ROLES = ("ar", "av")
"""The reconstructor needs less time, and leaves the rest to the verbalizer."""
_FREE_TO_CHANGE = ("micro_batch", "writing_share", "train_share", "report_seconds")


class Maker:
    """All ranks make one, which writes nothing, and then `run` it."""

    def __init__(self, order: Order, run: Callable[[str, list[str]], None], began: float) -> None:
        """`run` runs a command in this process, which started at `time.monotonic()` `began`."""
        self._order, self._run = order, run
        source, recipe = order.source, order.recipe
        _check_model(order)
        machine = Machine.measure(order.layout.params_dtype)
        costs = self._costs = Costs(source.architecture, recipe, order.layout, machine)
        costs.check_fits(source.name)
        self._commands = Commands(order, costs)
        readable = costs.texts_in(60 * order.minutes * recipe.writing_share)
        texts = max(min(recipe.texts, readable), FEWEST_TEXTS)
        self._ledger = Ledger(order.output, _origin(order), texts, began)
        if self._ledger.is_new:
            self._check_budget()
        if order.corpus and self._is_left("extract"):
            self._paths = _first_texts(order.corpus, self._ledger.record.texts)

    def run(self) -> None:
        order, commands, ledger = self._order, self._commands, self._ledger
        if not ledger.is_new:
            done = ", ".join(ledger.record.done) or "nothing"
            say(f"going on in {order.output}, after {ledger.spent / 60:.1f} minutes. Done: {done}.")
        ledger.save()
        # `pretrain()` leaves a process changed, and two processes can share a GPU.
        roles = [role for role in _ROLES if self._is_left(role)]
        together = self._costs.trains_side_by_side and len(roles) > 1
        with standing_by(len(roles), shares_cores=together) as processes:
            self._make_data()
            self._train(dict(zip(roles, processes, strict=True)), together=together)
        if order.recipe.rl_steps and self._is_left("rl"):
            # Its last evaluation and its last save come after its time.
            ending = START_SECONDS[device().type] / 3 + self._costs.rl_step_seconds
            self._step("rl", commands.rl(self._time_to_learn() - ending))
        for layer in order.layers:
            if self._is_left(name := f"evaluate {layer}"):
                self._step(name, commands.evaluate(layer))
        reports = {layer: read_report(commands.report(layer)) for layer in order.layers}
        say(f"took {ledger.spent / 60:.1f} of {order.minutes:g} minutes. To read with this pair:")
        self._show(commands.explore())
        for line in verdict(reports):
            say(line)

    def _make_data(self) -> None:
        order, recipe, commands = self._order, self._order.recipe, self._commands
        if not order.corpus and self._is_left("write"):
            texts = self._ledger.record.texts
            say(f"{order.source.name} writes up to {texts:,} texts, in {commands.texts}")
            write_corpus(
                order.source,
                order.layout,
                commands.texts,
                texts=texts,
                tokens=min(recipe.text_tokens, order.source.architecture.positions - 1),
                seed=order.seed,
                seconds=60 * order.minutes * recipe.writing_share,
            )
            self._finish("write")
        # Its folder appears whole, and a kill may have come just after that.
        if self._is_left("extract") and not by_first_rank(commands.data.exists):
            if order.corpus:
                paths, texts = self._paths
            else:
                paths = [str(commands.texts)]
                texts = sum(
                    path.read_bytes().count(b"\n") for path in commands.texts.glob("*.jsonl")
                )
            self._step("extract", commands.extract(paths, texts))
        if order.labeller and self._is_left("label"):
            self._step("label", commands.label())

    def _train(self, processes: dict[str, Standby], *, together: bool) -> None:
        recipe, ledger = self._order.recipe, self._ledger
        if not processes:
            return
        # Counted from the data's end, so that a continued run keeps the same shares.
        data_end = max(
            (at for step, at in ledger.record.done.items() if step not in _ROLES), default=0
        )
        so_far = ledger.spent - data_end
        share = recipe.train_share if recipe.rl_steps else 1
        end = data_end + share * (self._time_to_learn() + so_far)
        turns = [list(processes)] if together else [[role] for role in processes]
        for taken, roles in enumerate(turns):
            for role in roles:
                processes[role].wait_until_ready()
            seconds = (end - ledger.spent) / (len(turns) - taken)
            for role in roles:
                self._show(command := self._commands.train(role, seconds))
                processes[role].start(command)
            for role in roles:
                processes[role].wait()
                self._finish(role)

    def _step(self, name: str, command: Command) -> None:
        self._show(command)
        self._run(command[0], command[1:])
        self._finish(name)

    def _finish(self, name: str) -> None:
        release_memory()
        self._ledger.save(name)

    def _is_left(self, step: str) -> bool:
        return step not in self._ledger.record.done

    def _time_to_learn(self) -> float:
        """Return the seconds from now until the reports must begin."""
        reports = len(self._order.layers) * self._costs.report_seconds
        return 60 * self._order.minutes - self._ledger.spent - reports

    def _show(self, command: Command) -> None:
        say(f"$ nla-megatron {shlex.join(command)}")

    def _check_budget(self) -> None:
        order = self._order
        least = self._ledger.spent + self._costs.least_seconds(len(order.layers))
        if least > 60 * order.minutes:
            raise InputError(
                f"--minutes {order.minutes:g} is too little to learn anything: here, loading "
                f"{order.source.name}, a few steps of training and the report take about "
                f"{least / 60:,.1f} minutes. Give at least {math.ceil(2 * least / 60):,}."
            )


def _check_model(order: Order) -> None:
    source, layout = order.source, order.layout
    check_generates(source)
    if source.architecture.is_encoder_decoder:
        raise InputError(f"{source.name} is an encoder-decoder. make takes decoder-only models.")
    source.architecture.require("train", "extract", model=source.name)
    for layer in order.layers:
        if not 0 <= layer < (blocks := source.architecture.blocks):
            raise InputError(
                f"--layer {layer} is not one of the model's blocks, 0 to {blocks - 1}."
            )
    if layout.expert_model_parallel_size != 1:
        raise InputError("make does not take --expert-model-parallel-size. Drop it.")
    if layout.dtype == torch.float16:
        raise InputError("steps in fp16 would need loss scaling. Use --bf16 or --nla-fp32.")
    check_experts(source.architecture.flags.get("num_experts"), layout)
    use_layout(layout)
    for architecture in (source.architecture, source.architecture.up_to(max(order.layers))):
        megatron_args(architecture, layout)  # refuses a layout that either half can't take


def _origin(order: Order) -> dict[str, object]:
    recipe = {n: value for n, value in asdict(order.recipe).items() if n not in _FREE_TO_CHANGE}
    return {
        "the model's checksum": order.source.checksum,
        "the corpus": list(order.corpus.paths) if order.corpus else "the model's own",
        "--layer": list(order.layers),
        "--seed": order.seed,
        "--labeller": order.labeller,
    } | {f"--{name.replace('_', '-')}": value for name, value in recipe.items()}


def _first_texts(corpus: Corpus, most: int) -> tuple[Sequence[str], int]:
    """Return slices of the corpus's paths that share about `most` texts, and how many they have."""
    paths, total = [], 0
    for taken, path in enumerate(corpus.paths):
        share = max((most - total) // (len(corpus.paths) - taken), 1)
        count = sum(1 for _ in islice(corpus.read(path), share))
        name, rows = split_slice(path)
        paths.append(f"{name}@[{rows.start or 0}:{(rows.start or 0) + count}]")
        total += count
    if total < FEWEST_TEXTS:
        raise InputError(
            f"the corpus has {total:,} documents, and make needs at least {FEWEST_TEXTS}. Give "
            "more, cut them smaller with --document, or give none: the model then writes its own."
        )
    return paths, total
