"""A `cache_dir` on a network file system, where another machine may do anything to the file at any time."""

import errno
import os

import numpy as np
import psutil
import pytest

from framefeed.cache import file as cache_file
from framefeed.storage import shared_file
from framefeed.storage.mapping import create_memory_file, is_local
from support.loading import checked, read, run_script

pytestmark = pytest.mark.usefixtures("in_process")


def hits(dataset):
    before = dataset.counters.cache_hits
    assert len(checked(dataset.to_dataloader(10, shuffle=True))) == 5
    return dataset.counters.cache_hits - before


@pytest.fixture
def networked(monkeypatch):
    monkeypatch.setattr(cache_file, "is_local", lambda _: False)


def test_only_known_file_systems_count_as_local():
    with open(create_memory_file("test")) as memory, open("/proc/self/status") as other:
        assert is_local(memory.fileno()) and not is_local(other.fileno())


def test_frames_hit_from_either_kind_of_disk_and_none_is_mapped(painted, tmp_path, request):
    hits(read(painted, cache_dir=tmp_path / "filled here"))
    request.getfixturevalue("networked")
    assert hits(read(painted, cache_dir=tmp_path / "filled here")) == 100
    one, other = (read(painted, cache_dir=tmp_path / "network") for _ in range(2))
    assert hits(one) < 100 and hits(other) == hits(one) == 100
    assert not [each for each in psutil.Process().memory_maps() if f"{tmp_path}/network" in each.path]


@pytest.mark.parametrize("harm", ["stale pages", "other frames", "cut short", "stale handle"])
def test_frames_that_were_sound_once_are_not_trusted_again(painted, tmp_path, networked, monkeypatch, harm):
    dataset = read(painted, cache_dir=tmp_path)
    hits(dataset)
    assert hits(dataset) == 100
    (path,) = tmp_path.iterdir()
    content = np.fromfile(path, np.uint8)
    table = cache_file.table_end(int(content[16:24].view("<u8")[0]))
    if harm == "stale pages":
        content[len(content) // 2 :][:100_000] = 0
    elif harm == "other frames":
        offsets = content[64:table].view("<u8")[1::2]
        offsets[offsets > 0] = np.roll(offsets[offsets > 0], 1)
    elif harm == "stale handle":

        def stale(*_):
            raise OSError(errno.ESTALE, "Stale file handle")

        monkeypatch.setattr(os, "preadv", stale)
    path.write_bytes(b"" if harm == "cut short" else content.tobytes())
    assert hits(dataset) < 100


def test_machines_that_share_no_lock_fill_one_folder_at_once(painted, tmp_path):
    script = """
import fcntl
from framefeed.cache import file
file.is_local, fcntl.flock = lambda _: False, lambda *_: None
children = []
for machine in range(3):
    if not (pid := os.fork()):
        os.uname = lambda: os.uname_result(["", str(machine), "", "", ""])
        dataset = read(root, cache_dir=sys.argv[2])
        for seed in range(4):
            checked(dataset.to_dataloader(10, shuffle=True, seed=4 * machine + seed))
        os._exit(dataset.counters.cache_hits < 100)
    children.append(pid)
print([os.waitpid(pid, 0)[1] for pid in children])
"""
    assert run_script(script, painted, tmp_path) == "[0, 0, 0]\n"
    assert len(os.listdir(tmp_path)) == 1


def test_a_file_that_another_machine_makes_meanwhile_is_the_one_used(tmp_path):
    def prepare(descriptor):
        assert not path.exists()
        os.write(descriptor, b"ours")
        path.write_bytes(b"theirs")

    path = tmp_path / "a.ffcache"
    with open(shared_file.open_disk_file(path, lambda _: True, prepare), "rb") as file:
        assert file.read() == b"theirs" and os.listdir(tmp_path) == [path.name]
