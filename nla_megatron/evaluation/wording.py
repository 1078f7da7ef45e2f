"""What an explanation's words say about its text, by rules that need no model."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from nla_megatron.prompts.tokenizing import Tokenizer

COPIED_RUN = 3
"""So many words in a row, shared with the text, count as copied."""

MOST_SENTENCES = 8
"""Later sentences count as part of this one, since each costs a pass of the reconstructor."""

SHORT_WORD = 3
"""The most letters that a word such as "the" or "and" has."""

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese: each character is a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+(?:\.\d+)?(?!\d)|\d+(?:\.\d+)?")
_QUOTATION = re.compile(
    r'"([^"\n]+)"|“([^”\n]+)”|«([^»\n]+)»|「([^」\n]+)」|`([^`\n]+)`'
    r"|(?<!\w)['‘](\S(?:[^\n]*?\S)??)['’](?!\w)"
)
_LIST_NUMBER = re.compile(r"^\s*\(?\d{1,2}[.)]\s", re.MULTILINE)
_ABBREVIATION = r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\bMrs\.)(?<!\.[a-z]\.)(?<!^\d\.)"
_SENTENCE_END = re.compile(
    rf"(?:(?<=[.!?]){_ABBREVIATION}|(?<=[.!?][\"”')]))\s+(?=\S)|(?<=[。！？])|\n", re.MULTILINE
)

type Kind = Literal["name", "number", "quotation"]
type Verdict = Literal["supported", "predicted", "unsupported"]


@dataclass(frozen=True)
class Detail:
    """Something in an explanation that can be looked up in the text."""

    kind: Kind
    text: str
    verdict: Verdict


def details_of(explanation: str, text: str, continuation: str = "") -> list[Detail]:
    """Look each detail up in the text, and then in what the subject would write after it."""
    return [detail for _, detail in located_details(explanation, text, continuation)]


def located_details(
    explanation: str, text: str, continuation: str = ""
) -> list[tuple[range, Detail]]:
    """`details_of`, each with its characters in the explanation."""
    if not (details := list(_details(explanation))):
        return []
    sources: dict[Verdict, _Source] = {
        "supported": _Source(text),
        "predicted": _Source(text + continuation),
    }

    def detail(kind: Kind, found: str) -> Detail:
        verdicts = (name for name, source in sources.items() if source.has(kind, found))
        return Detail(kind, found, next(verdicts, "unsupported"))

    return [
        (range(start, start + len(found)), detail(kind, found)) for kind, start, found in details
    ]


def shares(sample: str, sentence: str) -> bool:
    """Whether another explanation makes this sentence's claim, as far as words can tell.

    It must have all of the sentence's names, numbers and quotations, and half of its other words.
    Short words are mostly grammar, so they count only where there are no others.
    """
    words = set(words_of(sentence))
    words = {word for word in words if len(word) > SHORT_WORD} or words
    has_details = all(detail.verdict == "supported" for detail in details_of(sentence, sample))
    return has_details and 2 * len(words.intersection(words_of(sample))) >= max(len(words), 1)


def copied_words(explanation: str, text: str) -> tuple[int, int]:
    """Return how many of an explanation's words lie in runs that the text has, and all of them."""
    words, source = words_of(explanation), words_of(text)
    size = min(COPIED_RUN, len(words))
    runs = {tuple(source[at : at + size]) for at in range(len(source))}
    starts = (at for at in range(len(words) - size + 1) if tuple(words[at : at + size]) in runs)
    return len({at + step for at in starts for step in range(size)}), len(words)


def overlap(first: str, second: str) -> float:
    """Return the share of two texts' distinct words that both have."""
    counts = Counter([*set(words_of(first)), *set(words_of(second))])
    return sum(count == 2 for count in counts.values()) / max(len(counts), 1)


def quote_of(tokenizer: Tokenizer, text: str, explanation: str) -> str:
    """Return the end of `text`, as many tokens long as `explanation`."""
    return last_tokens(text, token_spans(tokenizer, text), len(token_spans(tokenizer, explanation)))


def token_spans(tokenizer: Tokenizer, text: str) -> list[tuple[int, int]]:
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return found["offset_mapping"]


def last_tokens(text: str, spans: list[tuple[int, int]], count: int) -> str:
    return text[spans[-count:][0][0] :] if count and spans else ""


def first_tokens(text: str, spans: list[tuple[int, int]], count: int) -> str:
    return text[: spans[count - 1][1]] if count < len(spans) else text


def sentences_of(explanation: str) -> list[str]:
    """Split at full stops and line breaks. Each sentence keeps the space that follows it."""
    ends = [found.end() for found in _SENTENCE_END.finditer(explanation)]
    starts = [0]
    for end in ends:
        if explanation[starts[-1] : end].strip() and explanation[end:].strip():
            starts.append(end)
    starts = starts[:MOST_SENTENCES]
    return [explanation[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]


def words_of(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


class _Source:
    """A text, as details are looked up in it. Case, spacing and punctuation do not count."""

    def __init__(self, text: str) -> None:
        words = words_of(text)
        self._text, self._words, self._line = text, set(words), " ".join(words)
        self._numbers = {number.replace(",", "") for number in _NUMBER.findall(text)}

    def has(self, kind: Kind, detail: str) -> bool:
        if kind == "number":
            return detail.replace(",", "") in self._numbers
        if kind == "name":
            return self._words.issuperset(words_of(detail))
        if not words_of(detail):
            return detail.strip() in self._text
        return all(" ".join(words_of(part)) in self._line for part in re.split(r"…|\.\.\.", detail))


def _details(explanation: str) -> Iterator[tuple[Kind, int, str]]:
    """Yield each with its start. A name or a number inside a quotation is part of the quotation."""
    for quoted in _QUOTATION.finditer(explanation):
        yield "quotation", quoted.start() + 1, quoted[0][1:-1]
    # What is blanked out keeps its length, so that the rest stays in its place.
    rest = _QUOTATION.sub(lambda quoted: "_".ljust(len(quoted[0]), ","), explanation)
    rest = _LIST_NUMBER.sub(lambda number: "\n" * len(number[0]), rest)
    for number in _NUMBER.finditer(rest):
        yield "number", number.start(), number[0]
    start = 0
    for sentence in _SENTENCE_END.split(rest):
        for clause in sentence.split(":"):
            start = rest.index(clause, start)
            yield from (("name", start + at, name) for at, name in _names(clause))
            start += len(clause)


def _names(clause: str) -> Iterator[tuple[int, str]]:
    """Yield runs of capitalised words. The first word has its capital anyway, so it is skipped."""
    run: list[re.Match[str]] = []
    for word in list(re.finditer(r"\w+", clause))[1:]:
        is_name = word[0][0].isupper() and len(word[0]) > 1
        if run and not (is_name and clause[run[-1].end() : word.start()] in (" ", "-")):
            yield run[0].start(), clause[run[0].start() : run[-1].end()]
            run = []
        run += [word] * is_name
    if run:
        yield run[0].start(), clause[run[0].start() : run[-1].end()]
