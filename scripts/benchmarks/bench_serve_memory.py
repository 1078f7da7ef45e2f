"""Memory of a real server's processes, over rounds of the load test's 2,000 requests.

python -m scripts.benchmarks.bench_serve_memory

The model is the tests' tiny one, so that what a request leaves behind is not lost in the weights.
Every answer is compared with Hugging Face's.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.serving.servers import running
from tests.serving.traffic import SERVER_FLAGS, send_load
from tests.verbalizers import Reference, save_verbalizer

ROUND = 2000


def gpu_mib(pid: int) -> str:
    """Ask the driver, which also counts what torch's allocator does not."""
    if not torch.cuda.is_available():
        return "-"
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = subprocess.check_output(query, text=True).splitlines()
    return dict(row.split(", ") for row in rows).get(str(pid), "unknown")  # as in a container


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    rounds = parser.parse_args().rounds

    with tempfile.TemporaryDirectory() as folder:
        model = save_verbalizer(Path(folder, "model"))
        reference = Reference(model)
        with running(Path(folder), "serve", model, *SERVER_FLAGS) as server:

            def show(requests: int) -> None:
                engine, *others = (each.memory_info().rss / 2**20 for each in server.processes())
                gpu = gpu_mib(server.process.pid)
                print(f"{requests:9,}{engine:12.1f}{sum(others):12.1f}{gpu:>9}", flush=True)

            print(f"{'requests':>9}{'engine MiB':>12}{'others MiB':>12}{'GPU MiB':>9}")
            show(0)
            for first in range(0, rounds * ROUND, ROUND):
                send_load(server, reference, range(first, first + ROUND))
                show(first + ROUND)


if __name__ == "__main__":
    main()
