"""One column of the table in docs/benchmarks.md, from launches that run side by side.

python -m scripts.benchmarks.bench_parity [--at-once N] ["TP2 SP" ...]

It uses Transformer Engine wherever that can be imported. A cell that crashes is reported, and the
rest of its launch starts again without it.
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

from nla_megatron.compat.devices import prepare_machine
from tests.launch import torchrun
from tests.verify import matrix

CELLS_A_LAUNCH = 3


def run_cells(ranks: int, cells: list[str]) -> bool:
    """Print a row for each cell, and return whether all passed."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        done = torchrun(ranks, matrix.__file__, file, *cells, check=False)
        finished = json.loads(file.read_text()) if file.exists() else {}
    passed = [show(ranks, cell, results) for cell, results in finished.items()]
    if len(finished) == len(cells):
        return all(passed)
    crashed, *rest = cells[len(finished) :]
    print(f"| {ranks} | {crashed} | CRASHED |", flush=True)
    print(f"{crashed}:\n{done.stderr[-9000:]}", file=sys.stderr)
    if rest:
        run_cells(ranks, rest)
    return False


def show(ranks: int, cell: str, found: list[dict[str, Any]]) -> bool:
    from nla_megatron.verify.verdict import Result

    results = [Result(**result) for result in found]
    worst = max(error for result in results for error in result.errors.values())
    passed = all(result.matches and result.control_is_caught for result in results)
    notes = " (bf16)" * ("bf16" in results[0].title) + " FAILED" * (not passed)
    print(f"| {ranks} | {cell} | {worst:.1e}{notes} |", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", help="names from the matrix (default: all)")
    parser.add_argument("--at-once", type=int, default=(os.cpu_count() or 2) // 2, help="launches")
    args = parser.parse_args()
    if unknown := set(args.cells).difference(*matrix.CELLS.values()):
        parser.error(f"the matrix has no cell {min(unknown)!r}")

    prepare_machine()  # `Result` comes with Megatron, and this imports that quietly
    launches = [
        (ranks, list(cells))
        for ranks, known in sorted(matrix.CELLS.items(), reverse=True)
        for cells in batched([c for c in known if c in (args.cells or known)], CELLS_A_LAUNCH)
    ]
    with ThreadPoolExecutor(args.at_once) as pool:
        passed = list(pool.map(lambda launch: run_cells(*launch), launches))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
