"""What `NLA.read` returns: a table for a program, and a page for a notebook."""

import html
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from nla_megatron.auditing.models import Sources
from nla_megatron.auditing.transcript import Transcript
from nla_megatron.pages.text_page import render_page
from nla_megatron.results.records import counts_of, with_samples_folded
from nla_megatron.roles.metrics import Tally

if TYPE_CHECKING:
    import pandas as pd

DOCUMENTS_SHOWN = 3


class Readout:
    """The explanations of some tokens, with one row for each sample of each."""

    def __init__(
        self,
        rows: pa.Table,
        tally: Tally,
        vectors: np.ndarray,
        read: Sequence[Transcript],
        sources: Sources,
    ) -> None:
        self.vectors = torch.from_numpy(vectors)
        """`[tokens, d]`: the vector of each token that was explained, in the order of the rows."""
        self._rows, self._tally, self._documents = rows, tally, len(read)
        self._shown = [transcript.names for transcript in read[:DOCUMENTS_SHOWN]]
        subject = " minus ".join(s.name for s in (sources.subject, sources.minus) if s)
        self._origin = {
            "vectors": {"model": subject, "layer": sources.layer},
            "verbalizer": {"model": sources.verbalizer.name},
        }

    def __len__(self) -> int:
        return len(self._rows)

    def to_pandas(self) -> "pd.DataFrame":
        """Return the rows, with the columns of `scan`."""
        return self._rows.to_pandas()

    def __repr__(self) -> str:
        return repr(self.to_pandas()[["doc_id", "position", "token", "sample", "explanation"]])

    def _repr_html_(self) -> str:
        # In frames, so that a page's style stays out of the notebook's.
        frames = [
            f'<iframe sandbox title="Document {index}" srcdoc="{html.escape(self._page(index))}" '
            'style="width: 100%; height: 30rem; border: 0"></iframe>'
            for index in range(len(self._shown))
        ]
        if more := self._documents - len(frames):
            frames.append(f"<p>And {more:,} more documents. <code>to_pandas()</code> has all.</p>")
        return "\n".join(frames)

    def _page(self, index: int) -> str:
        table = self._rows
        if "cosine" in table.column_names:  # the page shades by the gain over chance
            vectors = self.vectors.repeat_interleave(len(table) // len(self.vectors), 0)
            chance = self._tally.shuffled_cosines(vectors, torch.tensor(table["cosine"].to_numpy()))
            table = table.append_column("shuffled_cosine", pa.array(chance.numpy()))
        rows = table.filter(pc.field("doc_index") == index).to_pylist()
        explained = {row["position"]: row for row in with_samples_folded(rows)}
        records: list[dict[str, Any]] = [
            {"row": at, "token": name} | explained.get(at, {})
            for at, name in enumerate(self._shown[index])
        ]
        return render_page(records, counts_of(row["status"] for row in rows) | self._origin)
