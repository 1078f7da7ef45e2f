"""transformers 4.57 in a folder of its own, to put before this environment's on the path."""

import re
import sys

import pytest
from filelock import FileLock

from tests.launch import run

VERSION = "4.57.6"
PACKAGES = [f"transformers=={VERSION}", "huggingface-hub==0.36.0", "tokenizers==0.22.1"]
PACKAGES += "requests urllib3 charset-normalizer".split()  # torch and the rest are shared


def installed(cache):
    """Return the folder, which pytest's `cache` keeps between runs."""
    root = cache.mkdir(f"transformers-{VERSION}")
    folder, finished = root / "packages", root / "finished"
    with FileLock(root / "lock"):
        if not finished.exists():
            options = "--no-deps --no-compile --upgrade --retries 1 --timeout 10".split()
            pip = [sys.executable, "-m", "pip", "install", *options, "--target", folder]
            done = run([*pip, *PACKAGES], check=False)
            if done.returncode and re.search("connection broken|No module named pip", done.stderr):
                pytest.skip("needs pip and a package index, to install transformers 4")
            assert done.returncode == 0, done.stderr
            finished.touch()
    return folder
