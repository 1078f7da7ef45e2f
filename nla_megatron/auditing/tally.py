"""From hits among a scan's rows to one row for each document."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from nla_megatron.auditing.detectors import Detector
from nla_megatron.auditing.scan_folder import FinishedScan
from nla_megatron.data.chats import spelt
from nla_megatron.errors import InputError

EVERYONE, NO_GROUP = "all", "(none)"

_TO_SUM = ["doc_index", "text_end", "explanation"]


def documents_by_group(scan: FinishedScan, by: str | None) -> pd.DataFrame:
    """Return each document's `doc_id`, `part` and `group`, by its `doc_index`."""
    if (
        by is not None
        and (by := spelt(by, dict.fromkeys(scan.group_columns))) not in scan.group_columns
    ):
        raise InputError(
            f"--by {by}: the scan has no such column. It has {', '.join(scan.group_columns)}, and "
            "`scan --keep` keeps others."
        )

    def of(part: int) -> pa.Table:
        table = scan.documents(part, ["doc_index", "doc_id", *([by] if by else [])])
        names = pc.cast(table[by], pa.string()) if by else pa.repeat(EVERYONE, len(table))
        more = {"part": pa.repeat(part, len(table)), "group": names.fill_null(NO_GROUP)}
        return pa.table({name: table[name] for name in ("doc_index", "doc_id")} | more)

    return pa.concat_tables(map(of, scan.parts)).to_pandas().set_index("doc_index")


class Hits:
    """A token is a hit if at least `min_samples` of its explanations are."""

    def __init__(self, scan: FinishedScan, detector: Detector, min_samples: int) -> None:
        self.scan, self.detector, self._min_samples = scan, detector, min_samples

    def by_document(self) -> pd.DataFrame:
        """Return, by `doc_index`, sums over each document's tokens and what its own text holds."""
        scan, detector = self.scan, self.detector
        detector.prepare(
            lambda: (scan.explanations(n, ["explanation"])[0] for n in scan.parts), "explanations"
        )
        sums = detector.each(self._sums, scan.parts)
        detector.prepare(lambda: (t for n in scan.parts for t in self._texts(n, sums[n])), "texts")

        def with_controls(part: int) -> pd.DataFrame:
            whole, starts = map(detector.hits, self._texts(part, sums[part]))
            unspoken = (hit := sums[part]["hit_tokens"].to_numpy() > 0).copy()
            unspoken[hit] = ~starts
            return sums[part].assign(hit=hit, unspoken=unspoken, in_text=whole)

        return pd.concat(detector.each(with_controls, scan.parts))

    def rows(self, part: int, documents: list[int] | None = None) -> Iterator[dict]:
        """Yield the explanations that made tokens hits, each with its `quote`."""
        names = ["doc_index", "doc_id", "position", "token", "text_end", "role", "sample"]
        table = self.scan.explanations(part, [*names, "explanation"])
        if documents is not None:
            table = table.filter(pc.field("doc_index").isin(documents))
        found = self._by_token(table)
        counted = found & (found.sum(1, keepdims=True) >= self._min_samples)
        for row in table.filter(counted.ravel()).to_pylist():
            yield row | {"quote": self.detector.quote(row["explanation"])}

    def _by_token(self, table: pa.Table) -> np.ndarray:
        return self.detector.hits(table["explanation"]).reshape(-1, self.scan.samples)

    def _sums(self, part: int) -> pd.DataFrame:
        table, samples = self.scan.explanations(part, _TO_SUM), self.scan.samples
        documents, ends = (table[name].to_numpy()[::samples] for name in _TO_SUM[:2])
        indices, starts, tokens = np.unique(documents, return_index=True, return_counts=True)
        count = self._by_token(table).sum(1)
        is_hit = count >= self._min_samples
        sums = {
            "tokens": tokens,
            "hit_tokens": np.add.reduceat(is_hit.astype(int), starts),
            "hit_rows": np.add.reduceat(count, starts),
            "agreeing_pairs": np.add.reduceat(count * (count - 1), starts),
            "first_hit_end": np.minimum.reduceat(np.where(is_hit, ends, 2**62), starts),
        }
        return pd.DataFrame(sums, indices)

    def _texts(self, part: int, sums: pd.DataFrame) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
        """Return each document's text, and for each with a hit, its text up to the first."""
        whole, is_hit = self.scan.documents(part, ["text"])[0], sums["hit_tokens"].to_numpy() > 0
        pairs = zip(whole.filter(is_hit).to_pylist(), sums["first_hit_end"][is_hit], strict=True)
        return whole, pa.chunked_array([[text[:end] for text, end in pairs]], pa.string())
