"""Which words of the explanations tell the groups apart, and whether they do better than chance."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.stats import hypergeom
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline

from nla_megatron.auditing.rates import share
from nla_megatron.auditing.scan_folder import FinishedScan
from nla_megatron.errors import InputError

FOLDS, WORDS_LISTED, FEWEST_USES, DOCUMENTS_A_WORD = 5, 20, 3, 30
MOST_DOCUMENTS = 20_000
"""Of a larger scan, so many are drawn at random, which bounds the time and the memory."""


class Contrast:
    """A document is the set of words in its explanations. Its own text is the control."""

    def __init__(self, scan: FinishedScan, documents: pd.DataFrame) -> None:
        sizes = documents["group"].value_counts()
        if len(sizes) < 2 or sizes.min() < FOLDS:
            raise InputError(
                f"--contrast needs --by a column with two or more groups, of {FOLDS} or more "
                f"documents each. There are {len(sizes)}, and {sizes.idxmin()!r} has {sizes.min()}."
            )
        shuffled = documents.sample(frac=1, random_state=0)
        turn = shuffled.groupby("group").cumcount()
        most = max(MOST_DOCUMENTS // len(sizes), FOLDS)
        # In groups of one size, a classifier gains nothing by always naming the largest.
        drawn = shuffled.assign(is_even=turn < sizes.min())[turn < most].sort_index()
        self._scan, self._drawn, self._groups = scan, drawn, drawn["group"].to_numpy(str)

        self._words, self._said = _word_sets(self._explanations())
        if not self._words:
            raise InputError(f"no word is in the explanations of {FEWEST_USES} documents.")
        self._text_words, self._in_text = _word_sets(self._texts())
        self.tries = len(self._words) * len(sizes)
        """How many pairs of a word and a group were tested."""

    def record(self) -> dict[str, Any]:
        accuracy, low, high = self._accuracy(self._said)
        return {
            "documents": len(self._drawn),
            "accuracy": accuracy,
            "low": low,
            "high": high,
            "chance": 1 / len(set(self._groups)),
            "text_accuracy": self._accuracy(self._in_text)[0] if self._text_words else None,
            "words": self._marking_words(),
        }

    def _marking_words(self) -> list[dict[str, Any]]:
        """Rank them by Fisher's test of one group against the rest, corrected for `tries`."""
        names, sizes = np.unique(self._groups, return_counts=True)
        members = (self._groups == names[:, None]).astype(np.int32)
        counts = members @ self._said
        in_text = members @ self._in_text if self._text_words else counts[:, :0]
        chances = hypergeom.sf(counts - 1, sizes.sum(), counts.sum(0), sizes[:, None])
        lead = counts / sizes[:, None] - counts.sum(0) / sizes.sum()

        def rates(of: np.ndarray, column: int | None) -> dict[str, float]:
            shares = np.zeros(len(names)) if column is None else of[:, column] / sizes
            return dict(zip(names.tolist(), shares.tolist(), strict=True))

        words, found = sorted(self._words, key=self._words.__getitem__), []
        best = np.lexsort((-lead.ravel(), chances.ravel()))[:WORDS_LISTED]
        for group, column in zip(*np.unravel_index(best, counts.shape), strict=True):
            word, p = words[column], min(float(chances[group, column]) * self.tries, 1.0)
            text_rates = rates(in_text, self._text_words.get(word))
            about = {"word": word, "group": str(names[group]), "p": p}
            found.append(about | {"rates": rates(counts, int(column)), "text_rates": text_rates})
        return found

    def _accuracy(self, word_sets: Any) -> tuple[float, float, float]:
        """Each document's group is guessed by a classifier that never saw that document."""
        even = self._drawn["is_even"].to_numpy()
        groups, folds = self._groups[even], StratifiedKFold(FOLDS, shuffle=True, random_state=0)
        # Few of the many words tell anything, and a classifier would learn the rest by heart.
        words = min(len(groups) // DOCUMENTS_A_WORD + 1, word_sets.shape[1])
        classifier = make_pipeline(SelectKBest(chi2, k=words), LogisticRegression(max_iter=1000))
        guesses = cross_val_predict(classifier, word_sets[even].astype(float), groups, cv=folds)
        return share(int((guesses == groups).sum()), len(groups))

    def _parts(self) -> Iterator[tuple[int, pc.Expression]]:
        for part, members in self._drawn.groupby("part"):
            yield int(str(part)), pc.field("doc_index").isin(pa.array(members.index))

    def _explanations(self) -> Iterator[str]:
        for part, is_drawn in self._parts():
            rows = self._scan.explanations(part, ["doc_index", "explanation"]).filter(is_drawn)
            yield from rows.to_pandas().groupby("doc_index")["explanation"].agg("\n".join)

    def _texts(self) -> Iterator[str]:
        for part, is_drawn in self._parts():
            rows = self._scan.documents(part, ["doc_index", "text"]).filter(is_drawn)
            yield from rows["text"].to_pylist()


def pattern_of(word: str) -> str:
    """Return a regular expression for a word as it is counted here, which is letters and digits."""
    return rf"(?i)(?:^|[^\pL\pN]){word}(?:$|[^\pL\pN])"


def _word_sets(texts: Iterator[str]) -> tuple[dict[str, int], Any]:
    """Return each word's column, and a sparse matrix of which texts have it."""
    counter = CountVectorizer(
        token_pattern=r"[^\W_]+", binary=True, min_df=FEWEST_USES, dtype=np.int32
    )
    try:
        matrix = counter.fit_transform(texts)
    except InputError:
        raise
    except ValueError:  # its way of saying that no word is left
        return {}, None
    return counter.vocabulary_, matrix
