"""The whole of `label`: split the documents, ask for the missing answers, write the files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nla_megatron import __version__
from nla_megatron.console import progress, say
from nla_megatron.data.atomic import atomic_folder, remove_abandoned
from nla_megatron.errors import InputError
from nla_megatron.workflows.labelling.allotment import TEXT, Portion, Split, allot, extractions_in
from nla_megatron.workflows.labelling.answer_store import AnswerStore
from nla_megatron.workflows.labelling.instruction import Instruction, Reply, Status
from nla_megatron.workflows.labelling.labelled_files import check_output_folder, write_portion
from nla_megatron.workflows.labelling.labeller import Labeller

FORMAT_VERSION = 1
SHOWN_LABELS = 3

HOPELESS = 100
"""So many answers in a row without a label end a run, before it has paid for thousands."""

_REMEDIES: dict[Status, str] = {
    "cut_off": "A higher --max-new-tokens asks again for these alone.",
    "untagged": "Name no <explanation> tags in the instruction to take answers as they are.",
    "failed": "Repeat the command to ask again for these.",
}


def label(
    data: Path,
    output: Path,
    answers: Path,
    split: Split,
    instruction: Instruction,
    labeller: Labeller,
) -> None:
    """Write `output` from the folder `data`. The file `answers` outlives it, for later runs."""
    layers = {home.relative_to(data): allot(home, split) for home in extractions_in(data)}
    check_output_folder(output, answers)
    decoding = labeller.decoding
    identity = {"model": labeller.identity, "temperature": decoding.temperature, **labeller.options}
    with closing(AnswerStore(answers, identity, decoding.max_new_tokens)) as store:
        run = _Run(store, instruction, labeller, split)
        portions = [portion for portion in chain(*layers.values()) if portion.needs_labels]
        try:
            run.ask(portions)
            run.report(portions)
            check_output_folder(output, answers)  # again, as hours may have passed
            remove_abandoned(output.resolve())
            with atomic_folder(output, overwrite=True) as folder:
                written = [
                    f"{rows:>9,} rows in {output / layer / portion.name}"
                    for layer in layers
                    for portion in layers[layer]
                    if (rows := run.write(portion, folder / layer / portion.name))
                ]
        except InputError as error:
            raise type(error)(f"{error} {store.kept()}") from None
    say("\n".join(["wrote", *written]))
    say(f"the answers stay in {answers}, so that no later run asks for them again.")


class _Run:
    def __init__(
        self, store: AnswerStore, instruction: Instruction, labeller: Labeller, split: Split
    ) -> None:
        self._store, self._instruction = store, instruction
        self._labeller, self._split = labeller, split

    def ask(self, portions: Sequence[Portion]) -> None:
        def unanswered() -> Iterator[str]:
            seen = set()
            for text in _texts(portions):
                prompt = self._instruction.prompt(text)
                if (key := self._store.key(prompt)) not in seen:
                    seen.add(key)
                    if not (self._store.is_settled(prompt) or self._label(text)):
                        yield prompt

        missing, in_vain = sum(1 for _ in unanswered()), 0

        def keep(answers: list[tuple[str, Reply]]) -> None:
            nonlocal in_vain
            self._store.add(answers)
            bar.update(len(answers))
            for _, reply in answers:
                status, label = self._instruction.label_in(reply)
                in_vain = 0 if label else in_vain + 1
            if in_vain >= HOPELESS:
                raise InputError(f"{in_vain} answers in a row had no label. {_why(status, reply)}")

        rows = sum(map(len, portions))
        say(f"{rows:,} rows need a label. {self._labeller.name} is asked for {missing:,} answers.")
        if missing:
            with progress("Labelling", missing, "answers") as bar:
                self._labeller.answer(unanswered, keep)

    def report(self, portions: Sequence[Portion]) -> None:
        counts: Counter[Status] = Counter()
        examples: dict[Status, Reply] = {}
        for reply in map(self._reply, _texts(portions)):
            counts[status := self._instruction.label_in(reply)[0]] += 1
            examples.setdefault(status, reply)
        total, labelled = counts.total(), counts.pop("labelled", 0)
        for status, count in counts.most_common():
            say(f"left out {count:,} of {total:,} rows. {_why(status, examples[status])}")
        if total and not labelled:
            raise InputError("no answer had a label, so nothing was written.")
        step = -(-labelled // SHOWN_LABELS) or 1
        for text in islice(filter(self._label, _texts(portions)), 0, None, step):
            say(f"{text[-60:]!r} -> {self._label(text)!r}")

    def write(self, portion: Portion, path: Path) -> int:
        """Return the number of rows. Without any, there is no file."""
        history: dict[str, Any] = {
            "created_by": f"nla-megatron {__version__} label",
            "split": {"format_version": FORMAT_VERSION, **asdict(self._split)},
        }
        rows = len(portion)
        if portion.needs_labels:
            history |= self._account_of(portion)
            rows = history["labels"]["rows"].get("labelled", 0)
        if rows:
            write_portion(portion, path, self._label, history)
        else:
            say(f"warning: {portion.name} would have no rows, and is not written.")
        return rows

    def _account_of(self, portion: Portion) -> dict[str, Any]:
        counts: Counter[Status] = Counter()
        models = set()
        for reply in map(self._reply, _texts([portion])):
            counts[self._instruction.label_in(reply)[0]] += 1
            models.add(reply.model)
        labeller, decoding = self._labeller, self._labeller.decoding
        details = {"answered_by": sorted(filter(None, models)), "stop": self._instruction.stop}
        return {
            "labels": {
                "origin": "model-labelled",
                "rows": dict(counts),
                **{name: value for name, value in details.items() if value},
                **labeller.options,
            },
            # The reference implementation's key, whose reader takes these four and no others.
            "api_summaries": {
                "model": labeller.name,
                "max_tokens": decoding.max_new_tokens,
                "temperature": decoding.temperature,
                "instruction_prompt": self._instruction.template,
            },
        }

    def _reply(self, text: str) -> Reply:
        return self._store[self._instruction.prompt(text)]

    def _label(self, text: str) -> str:
        return self._instruction.label_in(self._reply(text))[1]


def _texts(portions: Sequence[Portion]) -> Iterator[str]:
    """A row's text ends with its vector's token, and nothing else of a document is ever sent."""
    return (row[TEXT] for portion in portions for row in portion.rows(TEXT))


def _why(status: Status, example: Reply) -> str:
    cause = f"{status.replace('_', ' ').capitalize()}, as in {example.text[:200]!r}."
    return f"{cause} {_REMEDIES.get(status, '')}".rstrip()
