"""The GPU memory that the README's Python example needs, at Qwen2.5-7B's shape.

All but `--free` GiB of the card is taken first, so the example sees a smaller one.
"""

import argparse
import re
import tempfile
from pathlib import Path

import torch
from processes import machine
from weightless import QWEN_7B, TINY, drawing_weights, save_models_without_weights

README = Path(__file__).parents[2] / "README.md"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--free", type=float, default=22, help="what a 24 GB card has, in GiB")
    parser.add_argument("--tiny", action="store_true", help="a small shape, to try this script")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this benchmark needs a GPU")

    on_gpu = torch.cuda.is_available()
    spare = max(torch.cuda.mem_get_info()[0] - int(args.free * 2**30), 0) if on_gpu else 0
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda" if on_gpu else "cpu")
    with tempfile.TemporaryDirectory() as folder, drawing_weights():
        save_models_without_weights(Path(folder), QWEN_7B | (TINY if args.tiny else {}))
        [code] = re.findall(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL)
        code = re.sub(r'"kitft/\S+-ar"', repr(f"{folder}/ar"), code)
        exec(re.sub(r'"(kitft|Qwen)/\S+?"', repr(f"{folder}/av"), code), {"print": lambda *_: None})
    peak = (torch.cuda.max_memory_reserved() - len(ballast)) / 2**30
    print(f"{machine()}: the example ran in {args.free:g} GiB, and its peak was {peak:.1f}")


if __name__ == "__main__":
    main()
