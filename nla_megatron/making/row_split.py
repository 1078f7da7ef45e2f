"""Which rows of a training file each step of `make` reads. No document is in two of the parts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow.parquet as pq

from nla_megatron.errors import InputError

FOLLOWED_DOCUMENTS = 64


@dataclass(frozen=True)
class RowSplit:
    file: Path
    followed: range
    """Runs are followed by these, so that the report's rows stay unseen."""
    unseen: range
    """For `rl`, whose rewards would be too good on texts that the verbalizer has learnt.

    It is empty where the file is too small to spare any.
    """
    rest: range

    @classmethod
    def of(cls, file: Path, *, unseen_share: float) -> Self:
        if not file.is_file():
            raise InputError(f"{file} is missing. Restore it, or choose another --output.")
        column = pq.read_table(file, columns=["doc_id"])["doc_id"].combine_chunks()
        numbers = column.dictionary_encode().indices.to_numpy()  # in the order of their first rows
        met = np.maximum.accumulate(numbers) + 1
        # With several layers, a document has rows in several places.
        is_end = met[:-1] <= np.minimum.accumulate(numbers[::-1])[-2::-1]
        ends, documents, rows = 1 + np.flatnonzero(is_end), int(met[-1]), len(numbers)
        ends = ends[ends <= rows - rows // 4]

        def end_after(count: float) -> int:
            """Return the first end with so many documents before it, or 0 if too little is left."""
            return int(next(iter(ends[met[ends - 1] >= count]), 0))

        if not (followed := end_after(max(min(documents // 10, FOLLOWED_DOCUMENTS), 2))):
            raise InputError(f"{file} has too few documents to learn from, {documents:,}.")
        unseen = end_after(met[followed - 1] + unseen_share * documents) or followed
        return cls(file, range(followed), range(followed, unseen), range(unseen, rows))

    def flags(self, rows: range) -> dict[str, str]:
        """Return those that train on `rows`."""
        parts = {"nla-data": rows, "nla-valid-data": self.followed}
        return {flag: f"{self.file}@[{part.start}:{part.stop}]" for flag, part in parts.items()}
