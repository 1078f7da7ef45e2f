"""What to believe in one explanation: `evaluate`'s checks, laid on its sentences and words."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from nla_megatron.evaluation.wording import (
    Detail,
    details_of,
    located_details,
    quote_of,
    sentences_of,
    shares,
)
from nla_megatron.explorer.judge import Judge
from nla_megatron.explorer.protocol import Mark
from nla_megatron.explorer.subject import Subject
from nla_megatron.explorer.worker import Turns


def marks_of(subject: Subject, judge: Judge | None, body: Mark) -> Turns[dict[str, Any]]:
    explanation, text, source = body.explanation, body.text, body.source
    sentences = sentences_of(explanation)
    marks: dict[str, Any] = {
        "sentences": [
            {"text": each, "shared_by": sum(shares(sample, each) for sample in body.samples)}
            for each in sentences
        ]
    }

    if judge and source:
        [vector] = subject.vectors(source, [body.place])
        without = ("".join(sentences[:n] + sentences[n + 1 :]) for n in range(len(sentences)))
        quote = quote_of(judge.tokenizer, text or "", explanation)
        texts = [explanation, judge.reader.as_label(quote), *without]
        whole, floor, *rest = yield from judge.cosines(texts, vector)
        for sentence, cosine in zip(marks["sentences"], rest, strict=True):
            sentence["adds"] = whole - cosine
        if quote:
            marks["quote"] = {"text": quote, "cosine": floor}

    details, next_words = [], ""
    if text:
        is_doubtful = any(d.verdict == "unsupported" for d in details_of(explanation, text))
        if is_doubtful and source and source.ids:
            next_words = yield from subject.next_words(source.ids[: body.place + 1])
        details = sorted(located_details(explanation, text, next_words), key=lambda d: d[0].start)
    return marks | {
        "details": [vars(detail) for _, detail in details],
        "runs": list(_runs(explanation, details)),
        "next_words": next_words,
    }


def _runs(explanation: str, details: Sequence[tuple[range, Detail]]) -> Iterator[dict[str, Any]]:
    """Cut the explanation at its details. Offsets would not do: a browser counts in UTF-16."""
    verdicts = {at: detail.verdict for span, detail in details for at in span}
    for verdict, run in groupby(enumerate(explanation), lambda pair: verdicts.get(pair[0])):
        yield {"text": "".join(character for _, character in run), "verdict": verdict}
