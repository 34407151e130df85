"""`Video` on bytes and open files."""

import gzip
import io
import mmap
import os
import pickle
import tarfile
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import framefeed as ff
from framefeed.storage import given
from support.loading import run_script
from support.media import oracle, painted_numbers, write_video

FRAMES = 48


@pytest.fixture(scope="module", params=["mp4", "mkv"])
def path(request, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("given") / f"a.{request.param}", FRAMES, gop=8, b_frames=2)


class Dribbling(io.BytesIO):
    """It gives a few bytes a call, as a raw file may, and counts them."""

    def __init__(self, data):
        super().__init__(data)
        self.bytes_read = 0

    def read(self, size=-1):
        data = super().read(min(size, 700))
        self.bytes_read += len(data)
        return data


def in_tar(stack, folder, *paths):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for number, each in enumerate(paths):
            archive.add(each, str(number))
    archive = stack.enter_context(tarfile.open(folder / "a.tar"))  # noqa: SIM115
    return [archive.extractfile(member) for member in archive]


def opened(kind, path, stack, folder):
    data = path.read_bytes()
    if kind == "gzip":
        (folder / "a.gz").write_bytes(gzip.compress(data))
        return stack.enter_context(gzip.open(folder / "a.gz"))
    if kind == "zip":
        with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a", data)
        return stack.enter_context(stack.enter_context(zipfile.ZipFile(folder / "a.zip")).open("a"))
    if kind == "tar":
        return in_tar(stack, folder, path)[0]
    if kind in ("TemporaryFile", "NamedTemporaryFile", "SpooledTemporaryFile"):
        file = stack.enter_context(getattr(tempfile, kind)())
        file.write(data[:-10])
        file.write(data[-10:])  # These stay in its buffer.
        return file
    if kind in ("open", "raw", "mmap"):
        file = stack.enter_context(path.open("rb", buffering=0 if kind == "raw" else -1))
        return (
            stack.enter_context(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)) if kind == "mmap" else file
        )
    makers = {"BytesIO": io.BytesIO, "dribbling": Dribbling, "array": lambda d: np.frombuffer(d, np.uint8)}
    return (makers | {"bytes": bytes, "bytearray": bytearray, "memoryview": memoryview})[kind](data)


IN_MEMORY = ["bytes", "bytearray", "memoryview", "array", "BytesIO"]
FILES = ["open", "raw", "TemporaryFile", "NamedTemporaryFile"]
FILES += ["SpooledTemporaryFile", "mmap", "tar", "zip", "gzip", "dribbling"]


@pytest.mark.parametrize("kind", IN_MEMORY + FILES)
def test_each_kind_reads_as_the_path_does_from_threads_and_from_a_pickle(path, tmp_path, kind):
    expected, order = oracle(path), np.random.default_rng(0).permutation(FRAMES)
    with ExitStack() as stack:
        video = ff.Video(opened(kind, path, stack, tmp_path))
        assert np.array_equal(video.timestamps_ns, ff.Video(path).timestamps_ns)
        with ThreadPoolExecutor(4) as pool:
            found = [frames.data for frames in pool.map(video.frames_at_indices, order.reshape(-1, 3))]
        assert np.array_equal(np.concatenate(found), expected[order])
        (group,) = ff.gop_groups([(video, [9])])
        pickled = pickle.dumps(video)
    assert np.array_equal(pickle.loads(pickled).frames_at_indices(order).data, expected[order])
    assert np.array_equal(ff.Decoder().decode_groups([group])[0].data, expected[[9]])


def test_a_tensor_of_bytes(path, torch):
    video = ff.Video(torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8))
    assert painted_numbers(video.frames_at_indices([30]).data) == [30]


def test_memory_is_read_as_it_was_when_it_was_given(path):
    buffer, file = bytearray(path.read_bytes()), io.BytesIO(path.read_bytes())
    videos = ff.Video(buffer), ff.Video(file)
    buffer[:] = file.getbuffer()[:] = bytes(len(buffer))
    file.close()
    assert [painted_numbers(video.frames_at_indices([30]).data) for video in videos] == [[30], [30]]


def test_a_file_is_read_only_where_it_is_needed_and_is_left_open_and_in_place(tmp_path):
    path = write_video(tmp_path / "a.mp4", 480, gop=8, options={"qp": "1"})
    with Dribbling(path.read_bytes()) as counting, path.open("rb") as plain:
        plain.read(5)
        for file in (counting, plain):
            assert painted_numbers(ff.Video(file).frames_at_indices([100]).data) == [100]
        assert counting.bytes_read < path.stat().st_size / 3
        assert not counting.closed and plain.read(3) == path.read_bytes()[5:8]


def test_members_of_one_archive_may_be_read_at_once(tmp_path):
    paths = [write_video(tmp_path / f"{n}.mp4", range(100 * n, 100 * n + 24), gop=2) for n in range(4)]
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        videos = list(map(ff.Video, in_tar(stack, tmp_path, *paths)))
        wanted = [(n % 4, n * 7 % 24) for n in range(200)]
        found = pool.map(lambda each: videos[each[0]].frames_at_indices([each[1]]).data, wanted)
        assert [painted_numbers(data)[0] for data in found] == [100 * n + frame for n, frame in wanted]


def test_a_file_object_is_touched_only_during_a_call(path):
    """Its owner may be reading the rest of its archive in between."""
    is_calling, strays = threading.Event(), []

    class Watched(io.BytesIO):
        def seek(self, *arguments):
            strays.extend([] if is_calling.is_set() else [arguments])
            return super().seek(*arguments)

    is_calling.set()
    video = ff.Video(Watched(path.read_bytes()))
    for first in range(0, FRAMES, 2):
        is_calling.set()
        assert painted_numbers(video.frames_at_indices([first, first + 1]).data) == [first, first + 1]
        is_calling.clear()
        assert not video._reader.get()._ahead
    assert not strays and video.counters.packets_decoded <= FRAMES


@pytest.mark.parametrize("kind", FILES)
def test_a_closed_file_is_named(path, tmp_path, kind):
    with ExitStack() as stack:
        video = ff.Video(file := opened(kind, path, stack, tmp_path))
        file.close()
        with path.open("rb"):  # It takes the descriptor that the file had.
            for call in (
                lambda: video.frames_at_indices([30]),
                lambda: pickle.dumps(video),
                lambda: ff.Video(file),
            ):
                with pytest.raises(ff.FramefeedError, match="the file has been closed"):
                    call()


@pytest.mark.parametrize("kind", ["TemporaryFile", "NamedTemporaryFile", "dribbling"])
@pytest.mark.parametrize("change", ["cut", "rewritten", "same size"])
def test_a_file_that_changes_gives_no_frame(path, tmp_path, kind, change):
    other = write_video(tmp_path / path.name, range(100, 100 + FRAMES), gop=8, b_frames=2).read_bytes()
    with ExitStack() as stack:
        file = opened(kind, path, stack, tmp_path)
        if kind != "dribbling":
            file.flush()
            os.utime(file.fileno(), (0, 0))  # A write within the clock's tick would leave the time as it is.
        video, size = ff.Video(file), path.stat().st_size
        file.seek(0)
        file.write({"cut": b"", "rewritten": other, "same size": (other + bytes(size))[:size]}[change])
        file.truncate()
        file.flush()
        with pytest.raises(ff.FramefeedError, match="changed after it was opened"):
            video.frames_at_indices([30])


def test_forks(path):
    script = """
import io, tarfile
class Other(io.BytesIO): pass
data = open(root, "rb").read()
videos = [ff.Video(each) for each in (data, io.BytesIO(data), open(root, "rb"), Other(data))]
def read(video):
    try:
        return all(painted_numbers(video.frames_at_indices([n]).data) == [n] for n in range(47, 0, -3))
    except ff.FramefeedError as error:
        return "after a fork" in str(error) and "refused"
list(map(read, videos))
child = os.fork()
found = list(map(read, videos))
if child:
    os.waitpid(child, 0)
print(found, flush=True)
os._exit(0)
"""
    assert run_script(script, path).splitlines() == [
        "[True, True, True, 'refused']",
        "[True, True, True, True]",
    ]


def test_what_cannot_be_read_says_why(path, tmp_path, monkeypatch):
    class Failing(io.BytesIO):
        def read(self, size):
            raise KeyError("gone")

    reader, writer = os.pipe()
    with ExitStack() as stack:
        for source, message in (
            (b"", "<0 bytes> cannot be read as a video: it is empty"),
            (b"cam.mp4", "<7 bytes> cannot be read as a video: it is not an MP4"),
            (stack.enter_context(path.open()), 'with mode "rb"'),
            (stack.enter_context(open(writer, "wb")), 'with mode "rb"'),
            (stack.enter_context(open(reader, "rb")), "cannot seek"),
            (Failing(b"12"), "reading the file raised KeyError"),
            (np.zeros((2, 3, 8, 8), np.uint8), "the bytes of a video file"),
            (7, "a path, a URL, bytes or a seekable file, not int"),
        ):
            with pytest.raises(ff.FramefeedError, match=message):
                ff.Video(source)
        monkeypatch.setattr(given, "MAX_PICKLED_BYTES", 100)
        with pytest.raises(ff.FramefeedError, match="pickles as its bytes"):
            pickle.dumps(ff.Video(stack.enter_context(path.open("rb"))))
