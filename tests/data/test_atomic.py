import resource
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from nla_megatron.data.atomic import atomic_file, atomic_folder, holding
from nla_megatron.errors import InputError
from tests.launch import environment


def test_a_file_appears_only_when_it_is_complete(tmp_path):
    target = tmp_path / "new" / "out.txt"
    with atomic_file(target) as scratch:
        scratch.write_text("whole")
        assert not target.exists()
    assert target.read_text() == "whole"
    assert list(target.parent.iterdir()) == [target]


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    (target := tmp_path / "out.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_file(target) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_a_folder_with_contents_is_replaced_only_on_request(tmp_path):
    (target := tmp_path / "model").mkdir()
    with atomic_folder(target) as scratch:
        (scratch / "first").touch()
    with pytest.raises(InputError, match="already exists"), atomic_folder(target):
        pytest.fail("the work must not start")
    with pytest.raises(RuntimeError), atomic_folder(target, overwrite=True):
        raise RuntimeError
    assert [file.name for file in target.iterdir()] == ["first"]
    with atomic_folder(target, overwrite=True) as scratch:
        (scratch / "second").touch()
    assert [file.name for file in tmp_path.rglob("*")] == ["model", "second"]


def test_one_job_holds_an_output_at_a_time_and_a_dead_jobs_hold_ends(tmp_path):
    hold = f"from nla_megatron.data.atomic import holding\nwith holding({str(tmp_path / 'out')!r}):"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment()}
    with subprocess.Popen([sys.executable, "-c", f"{hold} input('held\\n')"], **pipes) as job:
        assert job.stdout.readline() == b"held\n"
        with pytest.raises(InputError, match="another job is writing"), holding(tmp_path / "out"):
            pytest.fail("the work must not start")
        job.kill()
    with holding(tmp_path / "out"), holding(tmp_path / "other"):
        pass
    assert not list(tmp_path.iterdir())


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write"), atomic_file(tmp_path / "file" / "out"):
        pytest.fail("the work must not start")


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(bytes(9999)),
        lambda path: pq.write_table(pa.table({"a": range(9999)}), path),
        lambda path: save_file({"a": torch.zeros(9999)}, path),
    ],
    ids=["python", "arrow", "safetensors"],
)
def test_a_write_that_the_disk_refuses_is_one_line_with_the_file_and_its_fate(tmp_path, write):
    (target := tmp_path / "out").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError) as error, atomic_file(target) as scratch:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            write(scratch)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(error.value) == f"cannot write {target}: File too large. It is as it was before."
    assert target.read_text() == "old"
