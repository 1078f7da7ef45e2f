"""Packages that .venv must not hold, each set in a folder to put before it on the path.

`python -m tests.other_versions NAME` installs one set, and prints its folder.
"""

import os
import re
import sys
import tomllib
import zlib

import pytest
from filelock import FileLock

from tests.launch import ROOT, run

REQUIRED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
[FLOOR] = [line.replace(">=", "==") for line in REQUIRED if line.startswith("transformers")]
_REQUESTS = "requests urllib3 charset-normalizer"
SETS = {  # torch and the rest are shared
    "transformers 4": "transformers==4.57.6 huggingface-hub==0.36.0 tokenizers==0.22.1 "
    + _REQUESTS,
    "lowest": f"{FLOOR} huggingface-hub==1.33.0 tokenizers==0.22.2 kernels==0.12.*",
    "megatron 0.19": "megatron-core==0.19.*",
    "megatron 0.20": "megatron-core==0.20.*",
    "mistral-common": "mistral-common tiktoken pydantic-extra-types pycountry jsonschema "
    f"jsonschema-specifications referencing rpds-py attrs {_REQUESTS}",
}


def installed(name):
    """Return the set's folder, which pytest's cache keeps between runs."""
    root = ROOT / ".pytest_cache" / "packages" / f"{zlib.crc32(SETS[name].encode()):08x}"
    root.mkdir(parents=True, exist_ok=True)
    folder, finished = root / "packages", root / "finished"
    with FileLock(root / "lock"):
        if not finished.exists():
            options = "--no-deps --no-compile --upgrade --retries 1 --timeout 10".split()
            pip = [sys.executable, "-m", "pip", "install", *options, "--target", folder]
            done = run([*pip, *SETS[name].split()], check=False)
            if done.returncode and re.search("connection broken|No module named pip", done.stderr):
                pytest.skip(f"NOT TESTED: {name}, which needs pip and a package index")
            assert done.returncode == 0, done.stderr
            finished.touch()
    return folder


def environment_with(name):
    """Return the `env` for a cold Python that has the set."""
    return {"PYTHONPATH": os.pathsep.join([str(installed(name)), str(ROOT)])}


if __name__ == "__main__":
    print(installed(sys.argv[1]))
