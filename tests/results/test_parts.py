"""`explain` and `score` on more rows than one part holds: killed, refused by the disk, resumed."""

import json
import shutil
import signal
import subprocess
import time

import pytest

from nla_megatron import InputError, cli
from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from tests import launch
from tests.commands import read_json_lines, run_all
from tests.tiny import save_tiny_model, save_tiny_reconstructor, tiny_sidecar, tiny_vectors

ROWS = 2000
SMALL_FILES = """
import resource, sys
from nla_megatron.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (260_000, 260_000))  # room for the vectors alone
main(sys.argv[1:])
"""


def explain(root, name, *flags):
    files = [root / "av", root / "rows.parquet", "--reconstructor", root / "ar"]
    return ["explain", *files, "--max-new-tokens=2", "--output", root / f"{name}.jsonl", *flags]


def score(root, name):
    return ["score", root / "ar", root / "rows.parquet", "--output", root / f"{name}.jsonl"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    save_sidecar(tiny_sidecar(kind="model", role="av"), save_tiny_model(root / "av"))
    save_tiny_reconstructor(root / "ar")
    rows = {VECTOR: tiny_vectors(ROWS), "explanation": list(map(str, range(ROWS)))}
    write_activations(root / "rows.parquet", [rows], Sidecar())

    python, needs = launch.interpreter()
    command = [python, "-m", "nla_megatron", *map(str, explain(root, "killed", "--nla-fp32"))]
    with subprocess.Popen(command, env=launch.environment(**needs)) as process:
        while process.poll() is None and not list(root.glob("killed.jsonl.partial/part-*")):
            time.sleep(0.002)
        process.kill()
    assert not (root / "killed.jsonl").exists()
    shutil.copytree(root / "killed.jsonl.partial", root / "reseeded.jsonl.partial")
    return root


@pytest.fixture(scope="module")
def resumed(root):
    commands = {name: explain(root, name) for name in ("whole", "killed")}
    commands["reseeded"] = explain(root, "reseeded", "--seed=1", "--max-new-tokens=1")
    return run_all(root, 1, commands | {"scores": score(root, "scores")})


def test_a_killed_explain_does_the_rest_and_writes_the_same_files(root, resumed):
    assert f"{root}/killed.jsonl.partial: 1,024 of 2,000 rows are done" in resumed.stderr
    assert (root / "killed.jsonl").read_bytes() == (root / "whole.jsonl").read_bytes()
    assert [r["row"] for r in read_json_lines(root / "killed.jsonl")] == list(range(ROWS))
    assert not (root / "killed.jsonl.partial").exists()


def test_a_second_job_on_one_output_is_refused_and_ctrl_c_ends_the_first_in_one_line(root):
    python, needs = launch.interpreter()
    arguments = list(map(str, explain(root, "stopped", "--nla-fp32", "--max-new-tokens=9")))
    options = {"env": launch.environment(**needs), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-m", "nla_megatron", *arguments], **options) as first:
        while first.poll() is None and not list(root.glob("stopped.jsonl.partial/part-*")):
            time.sleep(0.002)
        with pytest.raises(InputError, match="another job is writing"):
            cli.run_command(arguments[0], arguments[1:])
        first.send_signal(signal.SIGINT)
        said = [line for line in first.communicate()[1].splitlines() if line and "%|" not in line]
    assert first.returncode == 130
    assert [line for line in said if "no GPU" not in line] == [
        f"nla-megatron: stopped. The finished rows are kept in {root}/stopped.jsonl.partial: "
        "repeat the command to go on."
    ]


def test_parts_of_other_settings_are_not_used(root, resumed):
    assert "reseeded.jsonl.partial:" not in resumed.stderr
    assert max(len(r["explanation"]) for r in read_json_lines(root / "reseeded.jsonl")) == 1


def test_a_score_that_the_disk_refuses_keeps_its_rows_and_goes_on_under_another_layout(
    root, resumed
):
    failed = launch.python("-c", SMALL_FILES, *score(root, "full"), "--nla-fp32", check=False)
    assert "Traceback" not in failed.stderr
    assert failed.stderr.splitlines()[-1] == (
        f"nla-megatron: error: cannot write {root}/full.jsonl: File too large. The finished rows "
        f"are kept in {root}/full.jsonl.partial: repeat the command to go on."
    )
    again = run_all(root, 2, {"full": score(root, "full")})
    assert "2,000 of 2,000 rows are done" in again.stderr
    assert (root / "full.models").read_text() == "0"
    assert (root / "full.jsonl").read_bytes() == (root / "scores.jsonl").read_bytes()
    assert json.loads(failed.stdout) == read_json_lines(root / "scores.stdout")[0]
