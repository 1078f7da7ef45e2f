"""rows.parquet: each row's texts and results, from which every figure follows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nla_megatron.data.report_file import FORMAT_VERSION
from nla_megatron.errors import InputError
from nla_megatron.evaluation.explanations import Explained
from nla_megatron.evaluation.held_out import HeldOut
from nla_megatron.evaluation.judge import REWRITES, SCORES, Judged
from nla_megatron.evaluation.wording import (
    Kind,
    copied_words,
    details_of,
    overlap,
    quote_of,
    token_spans,
)
from nla_megatron.prompts.tokenizing import Tokenizer

KINDS: tuple[Kind, ...] = get_args(Kind.__value__)

_DETAIL = pa.struct(dict.fromkeys(("kind", "text", "verdict"), pa.string()))
_STRINGS = ("doc_id", "token", "text", "explanation", "status", "quote", "continuation", "claims")
_TYPES = dict.fromkeys((*_STRINGS, *REWRITES), pa.string()) | {
    "row": pa.int64(),
    "outlier": pa.bool_(),
    "samples": pa.list_(pa.string()),
    "details": pa.list_(_DETAIL),
}
"""Every other column holds numbers, and is null where a row has none."""

type Columns = Mapping[str, Any]


def wording_columns(
    held_out: HeldOut,
    rows: range,
    explanations: Sequence[Explained],
    continuations: Mapping[int, str],
    tokenizer: Tokenizer,
) -> Columns:
    def record(row: int, own: Explained, partner: int | None) -> dict[str, Any]:
        text = held_out.text(row)
        other_text = None if partner is None else held_out.text(partner)
        other_samples = [] if partner is None else explanations[partner - rows.start].samples
        details = details_of(own.text, text, continuations.get(row, "")) if text else []
        copied, words = copied_words(own.text, text or "")
        counts = {"words": words, "copied_words": copied}
        for kind in KINDS:
            verdicts = [detail.verdict for detail in details if detail.kind == kind]
            counts[f"{kind}s"] = len(verdicts)
            counts[f"unsupported_{kind}s"] = verdicts.count("unsupported")
        counts["predicted_details"] = sum(detail.verdict == "predicted" for detail in details)
        return {
            "row": held_out.data.rows[row],
            "doc_id": held_out.document_name(row),
            "outlier": not held_out.usual[row],
            "token": held_out.token(row, tokenizer),
            "text": text,
            "explanation": own.text,
            "status": own.status,
            "samples": own.samples,
            "quote": text and quote_of(tokenizer, text, own.text),
            "continuation": continuations.get(row),
            "details": list(map(asdict, details)) if text else None,
            "length": len(token_spans(tokenizer, own.text)),
            "malformed": own.status != "complete",
            **(counts if text else dict.fromkeys(counts)),
            "shuffled_copied_words": other_text and copied_words(own.text, other_text)[0],
            "overlap": overlap(*own.samples) if own.samples else None,
            "shuffled_overlap": overlap(own.samples[0], other_samples[1])
            if other_samples
            else None,
        }

    records = list(map(record, rows, explanations, held_out.partners(rows)))
    return {name: [each[name] for each in records] for name in records[0]}


def judged_columns(rows: range, judged: Mapping[int, Judged]) -> Columns:
    found = [judged.get(row, Judged()) for row in rows]
    return (
        {name: [each.rewrites.get(name) for each in found] for name in REWRITES}
        | {name: [each.scores.get(name) for each in found] for name in SCORES}
        | {"claims": [each.claims for each in found]}
    )


def write_rows(parts: Iterable[Columns], path: Path) -> None:
    def array(name: str, values: Any) -> pa.Array:
        if name in _TYPES:
            return pa.array(values, _TYPES[name])
        return pa.array(np.array(values, float), from_pandas=True)  # NaN becomes null

    metadata = {"nla_megatron_format_version": str(FORMAT_VERSION)}
    tables = (pa.table({n: array(n, x) for n, x in p.items()}, metadata=metadata) for p in parts)
    with pq.ParquetWriter(path, (first := next(tables)).schema, compression="zstd") as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


class RowTable:
    """A written table. Its numbers are held in memory, and its texts are read when asked for."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = pq.ParquetFile(path)
            self.names = [name for name in self._file.schema_arrow.names if name not in _TYPES]
            self._numbers = self._file.read([*self.names, "outlier"])
            self._outliers = self._numbers["outlier"].to_numpy()
        except (pa.ArrowException, OSError, KeyError) as error:
            raise InputError(
                f"cannot read {path}: {error} Run evaluate again to write it."
            ) from None

    def __len__(self) -> int:
        return len(self._outliers)

    def __getitem__(self, name: str) -> np.ndarray:
        """Return a column of numbers. It is NaN for outliers, and wherever there is no value."""
        values = self._numbers[name].to_numpy() if name in self.names else np.nan
        return np.where(self._outliers, np.nan, values)

    def records(
        self, rows: Sequence[int], columns: list[str] | None = None
    ) -> list[dict[str, Any]]:
        """Return whole rows, by their places in the table."""
        found, start = dict[int, dict[str, Any]](), 0
        for group in range(self._file.num_row_groups):
            stop = start + self._file.metadata.row_group(group).num_rows
            if wanted := [row for row in rows if start <= row < stop]:
                table = self._file.read_row_group(group, columns).take(np.array(wanted) - start)
                found |= zip(wanted, table.to_pylist(), strict=True)
            start = stop
        return [found[row] for row in rows]
