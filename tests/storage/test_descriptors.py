"""The limit on open files: datasets leave room under it, and reaching it is named as such."""

# ruff: noqa: F811

import gc
import os
import pickle
import resource
import uuid
from contextlib import ExitStack, contextmanager, suppress

import pytest

import framefeed as ff
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.records import Records
from framefeed.storage.source import Access
from support.loading import checked, read, run_script
from support.object_server import Fault
from support.remote import SERVICES, isolated, serve  # noqa: F401


def open_count():
    return len(os.listdir("/dev/fd"))


@contextmanager
def limited_to(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextmanager
def none_left():
    gc.collect()  # A later collection would free the descriptors that earlier tests' garbage holds.
    with limited_to(open_count() + 10), ExitStack() as held:
        with suppress(OSError):
            while True:
                held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


def test_shared_records_take_one_descriptor_each_and_leave_a_quarter_free():
    script = """
import resource
from framefeed.storage.records import Records
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
with warnings.catch_warnings(record=True) as caught:
    many = [Records(f"{root}{n}", 1 << 23, 1, str(n)) for n in range(100)]
    assert all(each.put("a", [b"%d" % n]) for n, each in enumerate(many))
assert all(each.get("a").data.tobytes() == b"%d" % n for n, each in enumerate(many))
assert sum(each.is_shared for each in many) > 40 and len(os.listdir("/dev/fd")) < 52
print(*{str(each.message) for each in caught})
"""
    assert run_script(script, uuid.uuid4().hex).count("most of the 64 file descriptors that `ulimit -n`") == 1


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_frame_cache_gives_way_to_reading(painted, tmp_path, in_process, on_disk):
    with ExitStack() as held:
        for _ in range(200):
            held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        with limited_to(open_count() + 40), pytest.warns(RuntimeWarning, match="takes no more.*ulimit -n"):
            dataset = read(painted, cache="9MB", cache_dir=tmp_path if on_disk else None)
            assert len(checked(dataset.to_dataloader(10))) == 5


def test_running_out_is_named_wherever_local_files_are_read(painted, tmp_path):
    video, toml = next(painted.rglob("*.mp4")), tmp_path / "mix.toml"
    source, folder, dataset = open_source(video, Access()), open_folder(painted, Access()), read(painted)
    pickled, records = pickle.dumps(source), Records(uuid.uuid4().hex, 1 << 23, 1, "label")
    records.hold()
    toml.write_text(f'version = 1\n[[sources]]\npath = "{painted}"')
    calls = [
        lambda: source.read(0, 9),
        lambda: pickle.loads(pickled).read(0, 9),
        lambda: folder.open("meta/info.json"),
        lambda: folder.files_under("meta"),
        folder.files_at_top,
        folder.first_files,
        lambda: records.put("a", [b"b"]),
        lambda: dataset[0],
        lambda: read(painted),
        lambda clips=ff.ClipDataset: clips(painted / "videos", clip_len=1),
        lambda open_dataset=ff.open_dataset: open_dataset(toml),
    ]
    for number, call in enumerate(calls):
        with pytest.raises(ff.FramefeedError, match=r"Too many open files.*ulimit -n") as caught, none_left():
            call()
        assert caught.value.kind == "too_many_files", number
    assert len(checked(dataset.to_dataloader(10))) == 5 and folder.open("meta/info.json")


@pytest.mark.parametrize("service", SERVICES)
def test_running_out_is_named_wherever_a_connection_is_made(serve, tmp_path, service):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/blob").write_bytes(bytes(99_999))
    served = serve(service, tmp_path / "files")
    source = open_source(served.url("blob"), Access(storage_options=served.options | {"retries": 1}))
    # With a limit of zero, even the descriptors that the broken connection frees cannot be used again.
    served.server.faults.append(Fault("reset"))
    with pytest.raises(OSError, match="Too many open files"), limited_to(0):
        source.read(70_000, 9)
    assert source.read(70_000, 9) == bytes(9)
