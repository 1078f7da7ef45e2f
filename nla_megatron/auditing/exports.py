"""Files for other programs: a search's hits, and a scan as workspace-bench takes it."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
import pandas as pd

from nla_megatron.auditing.scan_folder import FinishedScan
from nla_megatron.auditing.tally import Hits
from nla_megatron.data.atomic import atomic_file
from nla_megatron.errors import InputError
from nla_megatron.results.records import json_line

HIT_COLUMNS = "doc_id group position token role sample explanation quote".split()


def write_hits(hits: Hits, documents: pd.DataFrame, path: Path) -> None:
    """Write JSON Lines, or CSV if the name ends so."""

    def records() -> Iterator[dict[str, Any]]:
        groups = documents["group"].to_dict()
        for part in documents["part"][documents["hit"]].unique():
            for row in hits.rows(part):
                row["group"] = groups[row["doc_index"]]
                yield {name: row[name] for name in HIT_COLUMNS}

    with atomic_file(path) as scratch:
        if path.suffix.lower() != ".csv":
            with scratch.open("wb") as stream:
                stream.writelines(map(json_line, records()))
            return
        # Without the byte order mark, Excel takes the file for another encoding.
        with scratch.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_ALL)
            writer.writerow(HIT_COLUMNS)
            writer.writerows(map(_as_text, record.values()) for record in records())


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts as a formula does."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def write_workspace_bench(scan: FinishedScan, documents: pd.DataFrame, path: Path) -> None:
    """Write a line for each token, with its samples. The keys are that benchmark's, and no more."""
    for repeated in documents["doc_id"][documents["doc_id"].duplicated()][:1]:
        raise InputError(
            f"two documents have the id {repeated!r}, and workspace-bench knows an item by its id. "
            "Scan with an --id-column that tells them apart."
        )
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        for part in scan.parts:
            rows = scan.explanations(
                part, ["doc_id", "layer", "position", "explanation"]
            ).to_pylist()
            for start in range(0, len(rows), scan.samples):
                first, samples = rows[start], rows[start : start + scan.samples]
                line = {"id": first["doc_id"], "layer": first["layer"], "pos": first["position"]}
                line["samples"] = [row["explanation"] for row in samples]
                file.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
