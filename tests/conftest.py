import os
import signal
from collections import Counter

import pytest
import torch
from hypothesis import settings

from tests import launch
from tests.on_ranks import SKIPPED_INSIDE

pytest_plugins = ["tests.text_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would each process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


QUICK_LAUNCHES = [
    "test_package.py",
    "compat/test_seams.py",
    "test_families.py::test_each_use_equals_hugging_face[1]",
    "test_engine[alone-",
    "serving/test_server.py",
    "training/test_train.py",
]
"""The tests that start processes even in the quick tier."""


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip most tests that start a process")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    skipped = item.config.stash.get(SKIPPED_INSIDE, [])
    report.skipped_inside, skipped[:] = skipped[:], []  # reports travel from xdist's workers
    return report


def pytest_terminal_summary(terminalreporter):
    """Count what was skipped inside ranks, and name each promised version that was not tested."""
    reports = [report for group in terminalreporter.stats.values() for report in group]
    inside = Counter()
    for count, reason in (x for report in reports for x in getattr(report, "skipped_inside", ())):
        inside[reason] += count
    if inside:
        terminalreporter.section(f"{inside.total()} skipped inside ranks", yellow=True)
        for reason, count in sorted(inside.items()):
            terminalreporter.line(f"[{count}] {reason}")
    reasons = {str(report.longrepr[-1]) for report in terminalreporter.stats.get("skipped", ())}
    for reason in sorted(reason for reason in reasons if "NOT TESTED" in reason):
        terminalreporter.section(reason.removeprefix("Skipped: "), "!", red=True, bold=True)


def pytest_runtest_setup(item):
    is_chosen = any(part in item.nodeid for part in QUICK_LAUNCHES)
    launch.may_start = is_chosen or not item.config.option.quick
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def verbalizers(tmp_path_factory):
    """A folder of tiny verbalizers, named `family-mode`."""
    from tests.tiny import FAMILIES
    from tests.verbalizers import save_verbalizer

    folder = tmp_path_factory.mktemp("verbalizers")
    for family in [*FAMILIES, "qwen3_5_text", "small gemma4"]:
        for mode in ("replace", "add"):
            save_verbalizer(folder / f"{family}-{mode}", family, mode)
    return folder
