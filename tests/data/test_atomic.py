import pytest

from nla_megatron.data.atomic import atomic_file, atomic_folder
from nla_megatron.errors import InputError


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


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write"), atomic_file(tmp_path / "file" / "out"):
        pytest.fail("the work must not start")
