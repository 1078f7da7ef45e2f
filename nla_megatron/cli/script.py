"""Run an unmodified Megatron script, with the `--nla-` flags added to its own."""

import runpy
import sys
from pathlib import Path

from nla_megatron.errors import InputError
from nla_megatron.plugin import install


def main(argv: list[str]) -> None:
    script = Path(argv[0])
    if not script.is_file():
        raise InputError(f"there is no script {script}.")
    # As `python SCRIPT` does. It comes first, since the script's folder may hold its Megatron.
    sys.path.insert(0, str(script.resolve().parent))
    sys.argv = argv
    install()
    runpy.run_path(argv[0], run_name="__main__")
