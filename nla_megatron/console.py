"""What commands tell the user. It goes to stderr, so that stdout holds results alone."""

import os
import sys


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print one line, once for the whole job."""
    if is_first_rank():
        print(f"nla-megatron: {message}", file=sys.stderr, flush=True)
