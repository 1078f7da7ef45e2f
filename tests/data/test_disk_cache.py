import errno
import fcntl
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nla_megatron.data import row_store as store
from nla_megatron.data.activations import open_activations
from nla_megatron.data.atomic import atomic_folder
from nla_megatron.data.disk_cache import built
from nla_megatron.errors import InputError


def open_four_at_once(folder, build):
    def open_one(_):
        with built(folder, build) as ready:
            return (ready / "data").read_text()

    # Each thread opens the lock file itself, so they contend as processes do.
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(open_one, range(4)))


def test_of_many_openers_one_builds(tmp_path):
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        (folder / "data").write_text("whole")

    assert open_four_at_once(tmp_path / "entry", build) == ["whole"] * 4
    assert len(builds) == 1


def test_without_locks_every_opener_still_gets_a_whole_cache(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "no locks")

    def build(folder):
        everyone.wait(10)
        (folder / "data").write_text("whole")

    everyone = threading.Barrier(4)
    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert open_four_at_once(tmp_path / "entry", build) == ["whole"] * 4
    assert not list(tmp_path.glob("*.partial"))


def test_what_a_killed_build_left_is_cleared(tmp_path):
    killed = atomic_folder(tmp_path / "entry")
    killed.__enter__()
    assert list(tmp_path.glob("*.partial"))
    with built(tmp_path / "entry", lambda folder: None):
        assert not list(tmp_path.glob("*.partial"))


def test_where_locks_are_local_to_a_node_both_nodes_get_the_data(tmp_path, monkeypatch):
    def on_the_second_node():
        with built(tmp_path / "entry", lambda own: (own / "data").write_text("whole")) as ready:
            found.append((ready / "data").read_text())

    def on_the_first_node(folder):
        (folder / "data").write_text("whole")
        with monkeypatch.context() as second_node:
            second_node.setattr(socket, "gethostname", lambda: "second")
            second_node.setattr(fcntl, "flock", lambda *_: None)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(on_the_second_node).result()
        found.append((folder / "data").read_text())

    found = []
    with built(tmp_path / "entry", on_the_first_node) as ready:
        assert [*found, (ready / "data").read_text()] == ["whole"] * 3


def test_a_second_open_does_not_read_the_source(cache, jsonl, monkeypatch):
    path = jsonl([[1, 2]])
    open_activations(path)
    monkeypatch.delattr(store, "read_rows")
    assert open_activations(path).vectors(0).tolist() == [[1, 2]]
    assert list(path.parent.iterdir()) == [path]


def test_a_changed_source_replaces_its_cache_under_an_open_reader(cache, jsonl):
    path = jsonl([[1, 2]])
    old, stat = open_activations(path), path.stat()
    time.sleep(0.02)  # file times are coarse
    os.utime(jsonl([[3, 4]]), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert open_activations(path).vectors(0).tolist() == [[3, 4]]
    assert not old.cache.exists()
    assert old.vectors(0).tolist() == [[1, 2]]


def test_hosts_with_their_own_copies_keep_each_others_caches(cache, jsonl, monkeypatch):
    first = open_activations(jsonl([[1, 2]]))
    monkeypatch.setattr(socket, "gethostname", lambda: "another node")
    assert open_activations(jsonl([[1, 2], [3, 4]])).cache != first.cache
    assert first.cache.exists()


def test_a_partly_purged_cache_is_built_again(cache, jsonl):
    path = jsonl([[1, 2]])
    (open_activations(path).cache / "vectors.bin").unlink()
    assert open_activations(path).vectors(0).tolist() == [[1, 2]]


def test_a_cache_that_cannot_be_written_names_the_setting(cache, jsonl, monkeypatch):
    path = jsonl([[1, 2]])
    monkeypatch.setenv("NLA_CACHE_DIR", str(path))
    with pytest.raises(InputError, match="Set NLA_CACHE_DIR"):
        open_activations(path)


def test_a_small_file_leaves_nothing_behind(tmp_path, jsonl, monkeypatch):
    monkeypatch.setenv("NLA_CACHE_DIR", str(tmp_path / "cache"))
    assert open_activations(jsonl([[1, 2]])).vectors(0).tolist() == [[1, 2]]
    assert not (tmp_path / "cache").exists()
