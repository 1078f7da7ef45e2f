"""Asking a finished scan one question."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import pandas as pd

from nla_megatron.auditing.detectors import Detector, Pattern
from nla_megatron.auditing.exports import write_hits
from nla_megatron.auditing.rates import ALPHA, cautions_of, differences_of, rates_of
from nla_megatron.auditing.scan_folder import FinishedScan
from nla_megatron.auditing.tally import Hits
from nla_megatron.console import say
from nla_megatron.errors import InputError
from nla_megatron.pages.search_page import Example, write_search_page
from nla_megatron.results.records import print_records

DOCUMENTS_SHOWN, TOKENS_SHOWN, MOST_SHOWN = 20, 10, 200
"""A page has so many documents of each group, hits in each document, and documents in all."""

GROUPS_SAID = 10


@dataclass(frozen=True, kw_only=True)
class Search:
    scan: FinishedScan
    documents: pd.DataFrame
    """As `documents_by_group` gives them."""
    by: str | None
    min_samples: int
    page: Path | None
    hits_file: Path | None

    def __post_init__(self) -> None:
        if self.min_samples > (samples := self.scan.samples):
            raise InputError(f"--min-samples is {self.min_samples}, but the scan drew {samples}.")

    def contrast(self) -> None:
        """Find the words that mark the groups, and then `run` a search for the best of them."""
        from nla_megatron.auditing.contrast import Contrast, pattern_of  # scikit-learn is slow

        contrast = Contrast(self.scan, self.documents)
        record = contrast.record()
        marking = [f"{w['word']} ({w['group']})" for w in record["words"] if w["p"] < ALPHA]
        say(
            f"the explanations give the group of {record['accuracy']:.1%} of held-out documents "
            f"({record['low']:.1%} to {record['high']:.1%}; chance is {record['chance']:.1%})."
        )
        say(f"words that mark a group beyond chance: {', '.join(marking) or 'none'}.")
        say(f"the rates below are for the best word, {(best := record['words'][0]['word'])!r}.")
        self.run(Pattern(pattern_of(best)), {"contrast": record}, contrast.tries)

    def run(self, detector: Detector, more: dict[str, Any] | None = None, tries: int = 1) -> None:
        hits = Hits(self.scan, detector, self.min_samples)
        documents = self.documents.join(hits.by_document())
        groups = rates_of(documents, self.scan.samples)
        question = detector.record()
        result = {
            "scan": str(self.scan.folder),
            **question,
            "by": self.by,
            "samples": self.scan.samples,
            "min_samples": self.min_samples,
            "groups": groups,
            "differences": differences_of(groups, tries),
            **(more or {}),
            "cautions": [*cautions_of(documents, groups), *self._gaps(question)],
        }
        print_records([result])
        for sentence in _in_words(result):
            say(sentence)
        if self.hits_file:
            write_hits(hits, documents, self.hits_file)
        if self.page:
            examples = list(self._examples(hits, documents))
            write_search_page(result, examples, self.scan.summary, self.page)
        for path in filter(None, (self.hits_file, self.page)):
            say(f"wrote the hits to {path}")

    def _gaps(self, question: dict[str, Any]) -> Iterator[str]:
        for reason, found in self.scan.summary["omissions"].items():
            yield f"In the scan, {found['documents']:,} document(s) {reason}."
        for kind, verdicts in question.get("verdicts", {}).items():
            if verdicts["unquoted"] or verdicts["unclear"]:
                yield (
                    f"Of the judge's {sum(verdicts.values()):,} answers on {kind}, "
                    f"{verdicts['unquoted']:,} said yes without a true quote, and "
                    f"{verdicts['unclear']:,} were missing, cut off or unclear. None is a hit."
                )

    def _examples(self, hits: Hits, documents: pd.DataFrame) -> Iterator[Example]:
        """They are drawn at random, so that the page is a fair sample of the hits."""
        shuffled = documents[documents["hit"]].sample(frac=1, random_state=0)
        each = max(min(DOCUMENTS_SHOWN, MOST_SHOWN // documents["group"].nunique()), 1)
        shown = shuffled.groupby("group").head(each).head(MOST_SHOWN).sort_index()
        for part in shown["part"].unique():
            table = self.scan.documents(part, ["doc_index", "text"]).to_pydict()
            texts = dict(zip(table["doc_index"], table["text"], strict=True))
            found = hits.rows(part, shown.index[shown["part"] == part].tolist())
            for index, rows in groupby(found, itemgetter("doc_index")):
                tokens = (list(samples) for _, samples in groupby(rows, itemgetter("position")))
                about = shown.loc[index]
                yield Example(
                    name=about["doc_id"],
                    group=about["group"],
                    is_unspoken=bool(about["unspoken"]),
                    text=texts[index],
                    hit_tokens=int(about["hit_tokens"]),
                    tokens=list(islice(tokens, TOKENS_SHOWN)),
                )


def _in_words(result: dict[str, Any]) -> Iterator[str]:
    for name, group in islice(result["groups"].items(), GROUPS_SAID):
        yield (
            f"{name}: {group['hits']:,} of {group['documents']:,} documents have a hit, "
            f"{group['rate']:.1%} ({group['low']:.1%} to {group['high']:.1%}). Unspoken: "
            f"{group['unspoken_rate']:.1%}. In the text itself: {group['text_rate']:.1%}."
        )
    for pair in sorted(result["differences"], key=itemgetter("p"))[:GROUPS_SAID]:
        yield (
            f"{pair['first']} less {pair['second']}: {pair['difference']:+.1%} ({pair['low']:+.1%} "
            f"to {pair['high']:+.1%}), p = {pair['p']:.2g}."
        )
    yield from (f"warning: {caution}" for caution in result["cautions"])
