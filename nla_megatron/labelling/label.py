"""The whole of `label`: split the documents, ask for the missing answers, write the files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nla_megatron import __version__
from nla_megatron.console import say
from nla_megatron.data.atomic import atomic_folder, remove_abandoned
from nla_megatron.data.row_readers import TEXT
from nla_megatron.errors import InputError
from nla_megatron.labelling.asking import Asker
from nla_megatron.labelling.instruction import Instruction, Reply, Status
from nla_megatron.labelling.labelled_files import check_output_folder, write_portion
from nla_megatron.labelling.labeller import Labeller
from nla_megatron.labelling.split import Portion, Split, allot, extractions_in

FORMAT_VERSION = 1
SHOWN_LABELS = 3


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
    with closing(Asker(labeller, instruction, answers, "--max-new-tokens")) as asker:
        portions = [portion for portion in chain(*layers.values()) if portion.needs_labels]
        try:
            asker.ask(lambda: _texts(portions), f"{sum(map(len, portions)):,} rows need a label.")
            _report(asker, portions)
            check_output_folder(output, answers)  # again, as hours may have passed
            remove_abandoned(output.resolve())
            with atomic_folder(output, overwrite=True) as folder:
                written = [
                    f"{rows:>9,} rows in {output / layer / portion.name}"
                    for layer in layers
                    for portion in layers[layer]
                    if (rows := _write(asker, split, portion, folder / layer / portion.name))
                ]
        except InputError as error:
            raise type(error)(f"{error} {asker.store.kept()}") from None
    say("\n".join(["wrote", *written]))
    say(f"the answers stay in {answers}, so that no later run asks for them again.")


def _report(asker: Asker, portions: Sequence[Portion]) -> None:
    counts: Counter[Status] = Counter()
    examples: dict[Status, Reply] = {}
    for reply in map(asker.reply, _texts(portions)):
        counts[status := asker.instruction.label_in(reply)[0]] += 1
        examples.setdefault(status, reply)
    total, labelled = counts.total(), counts.pop("labelled", 0)
    for status, count in counts.most_common():
        say(f"left out {count:,} of {total:,} rows. {asker.why(examples[status])}")
    if total and not labelled:
        raise InputError("no answer had a label, so nothing was written.")
    step = -(-labelled // SHOWN_LABELS) or 1
    for text in islice(filter(asker.label, _texts(portions)), 0, None, step):
        say(f"{text[-60:]!r} -> {asker.label(text)!r}")


def _write(asker: Asker, split: Split, portion: Portion, path: Path) -> int:
    """Return the number of rows. Without any, there is no file."""
    history: dict[str, Any] = {
        "created_by": f"nla-megatron {__version__} label",
        "split": {"format_version": FORMAT_VERSION, **asdict(split)},
    }
    rows = len(portion)
    if portion.needs_labels:
        history |= _account_of(asker, portion)
        rows = history["labels"]["rows"].get("labelled", 0)
    if rows:
        write_portion(portion, path, asker.label, history)
    else:
        say(f"warning: {portion.name} would have no rows, and is not written.")
    return rows


def _account_of(asker: Asker, portion: Portion) -> dict[str, Any]:
    counts: Counter[Status] = Counter()
    models, labeller, instruction = set(), asker.labeller, asker.instruction
    for reply in map(asker.reply, _texts([portion])):
        counts[instruction.label_in(reply)[0]] += 1
        models.add(reply.model)
    details = {"answered_by": sorted(filter(None, models)), "stop": instruction.stop}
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
            "max_tokens": labeller.decoding.max_new_tokens,
            "temperature": labeller.decoding.temperature,
            "instruction_prompt": instruction.template,
        },
    }


def _texts(portions: Sequence[Portion]) -> Iterator[str]:
    """A row's text ends with its vector's token, and nothing else of a document is ever sent."""
    return (row[TEXT] for portion in portions for row in portion.rows(TEXT))
