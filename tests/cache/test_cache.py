import errno
import gc
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import framefeed as ff
from framefeed.cache.file import table_end
from support.datasets import code, make_dataset
from support.loading import read
from support.media import painted_numbers, write_video

FRAME_BYTES = 64 * 96 * 3 // 2 + 128


def epoch(dataset, seed=0, key="cam", **options):
    """All frames of a shuffled epoch, and the packets that it decoded."""
    before = dataset.counters.packets_decoded
    batches = [np.asarray(batch[key]) for batch in dataset.to_dataloader(10, True, seed=seed, **options)]
    return np.concatenate(batches), dataset.counters.packets_decoded - before


@pytest.fixture
def root(tmp_path):
    return make_dataset(tmp_path / "dataset")


@pytest.mark.parametrize(
    "encoding",
    [
        {"codec": "av1"},
        {"codec": "hevc", "gop": 8, "b_frames": 3, "open_gop": True, "pix_fmt": "yuv420p10le"},
        {"size": (66, 100), "tags": {"colorspace": 1, "color_range": 2}, "gop": 9, "b_frames": 2},
        {"codec": "vp9", "size": (65, 97)},
        {"pix_fmt": "yuv444p"},
        {"videos": [], "images": ["cam"]},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "options",
    [
        {"return_uint8": False},
        {"image_size": (30, 50), "letterbox": True},
        {"delta_timestamps": {"cam": [0, 0.1]}, "image_transforms": lambda window: window[..., ::2]},
    ],
    ids=["float", "letterbox", "transform"],
)
def test_cached_frames_are_bit_identical(tmp_path, encoding, options):
    root = make_dataset(tmp_path / "dataset", **encoding)
    expected, _ = epoch(read(root, **options))
    for where in ({"cache": "64MiB"}, {"cache_dir": tmp_path / "cache"}):
        dataset = read(root, **options, **where)
        assert np.array_equal(epoch(dataset)[0], expected)
        frames, decoded = epoch(dataset)
        assert np.array_equal(frames, expected) and decoded == 0


def test_frames_on_the_way_are_kept_and_outputs_are_copies(tmp_path):
    dataset = read(make_dataset(tmp_path, gop=20), cache="auto")
    dataset[15]["cam"][:] = 0
    dataset[7]["cam"][:] = 0
    assert [painted_numbers(item["cam"]) for item in dataset[:16]] == list(range(16))
    assert (dataset.counters.packets_decoded, dataset.counters.cache_hits) == (16, 17)


def test_a_cache_of_a_fraction_hits_that_fraction(tmp_path):
    dataset = read(
        make_dataset(tmp_path / "d", lengths=[300] * 2), cache=240 * FRAME_BYTES, cache_dir=tmp_path / "c"
    )
    epoch(dataset)
    before = dataset.counters.cache_hits
    epoch(dataset, seed=1)
    assert 0.38 <= (dataset.counters.cache_hits - before) / 600 <= 0.4
    assert sum(path.stat().st_size for path in (tmp_path / "c").iterdir()) <= 240 * FRAME_BYTES


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_one_copy(root, torch, method):
    dataset = read(root, cache="16MiB", array_type="torch")
    expected, decoded = epoch(dataset, num_workers=2, multiprocessing_context=method)
    frames, decoded_here = epoch(dataset)
    assert np.array_equal(frames, expected) and decoded >= 50 and decoded_here == 0


def test_a_folder_keeps_frames_between_runs_by_source_and_settings(root, tmp_path):
    expected, _ = epoch(read(root, cache_dir=tmp_path / "cache"))
    frames, decoded = epoch(read(root, cache_dir=tmp_path / "cache"))
    assert np.array_equal(frames, expected) and decoded == 0
    assert read(root, cache_dir=tmp_path / "cache", image_size=(32, 48))[0]["cam"].shape == (3, 32, 48)
    path = root / "videos/cam/chunk-000/file-001.mp4"
    old = path.stat()
    write_video(path, range(500, 517))
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert painted_numbers(read(root, cache_dir=tmp_path / "cache")[35]["cam"]) == 502


def after_damage(root, folder, damage):
    """The first pass's cache hits, once `damage` has changed the cache's bytes. All frames must be right."""
    expected, _ = epoch(read(root, cache_dir=folder))
    (path,) = folder.iterdir()
    damage(content := bytearray(path.read_bytes()))
    path.write_bytes(content)
    dataset = read(root, cache_dir=folder)
    passes = [(*epoch(dataset), dataset.counters.cache_hits) for _ in range(3)]
    assert all(np.array_equal(frames, expected) for frames, *_ in passes)
    assert passes[2][1] == 0
    return passes[0][2]


def entries(content):
    """The (slot, record offset) of the frames, and of the notes, and the slots that lead to a note."""
    (slots,) = struct.unpack_from("<Q", content, 16)
    frames, notes, on_the_way = [], [], set()
    for slot, (key, offset) in enumerate(struct.iter_unpack("<QQ", content[64 : table_end(slots)])):
        if key and struct.unpack_from("<Q", content, offset + 16) == (1 << 62,):
            notes.append((slot, offset))
            on_the_way.update(range(key * slots >> 64, slot))
        elif key:
            frames.append((slot, offset))
    assert len(frames) == 50
    return frames, notes, on_the_way


def overwrite(content, begin, length, random, with_noise):
    content[begin : begin + length] = random.bytes(length) if with_noise else bytes(length)


@pytest.mark.parametrize("seed", range(6))
def test_any_state_after_a_power_loss_gives_right_frames_and_heals(root, tmp_path, in_process, seed):
    def damage(content):
        random = np.random.default_rng(seed)
        for begin in [
            *random.integers(3000, len(content) - 512, 6),
            *random.integers(64, 2400, 1 + seed % 3),
        ]:
            overwrite(content, begin, 256, random, seed % 2)
        if seed % 3 == 0:
            del content[random.integers(0, len(content)) :]

    assert after_damage(root, tmp_path / "cache", damage) < 50


@pytest.mark.parametrize("with_noise", [False, True])
@pytest.mark.parametrize("part", ["key", "offset", "header", "pixels"])
def test_a_damaged_frame_costs_no_other(root, tmp_path, in_process, part, with_noise):
    def damage(content):
        random, (frames, _, on_the_way) = np.random.default_rng(0), entries(content)
        # A slot that looks empty hides the notes that were put behind it.
        for slot, offset in random.permutation([each for each in frames if each[0] not in on_the_way])[:6]:
            places = {
                "key": 64 + 16 * slot,
                "offset": 72 + 16 * slot,
                "header": offset,
                "pixels": offset + 64,
            }
            overwrite(content, places[part], 4096 if part == "pixels" else 8, random, with_noise)

    assert 44 <= after_damage(root, tmp_path / "cache", damage) < 50


@pytest.mark.parametrize("with_noise", [False, True])
@pytest.mark.parametrize("part", ["offset", "text"])
def test_a_files_damaged_notes_cost_no_other_files_frames(root, tmp_path, in_process, part, with_noise):
    def damage(content):
        random, ours = np.random.default_rng(0), rb'\["[^"]*file-001\.mp4'
        notes = [each for each in entries(content)[1] if re.match(ours, content[each[1] + 64 :])]
        assert notes
        for slot, offset in notes:
            overwrite(content, 72 + 16 * slot if part == "offset" else offset + 64, 8, random, with_noise)

    assert after_damage(root, tmp_path / "cache", damage) >= 33


@pytest.mark.parametrize("frames_that_fit", [None, 0, 10, 31])
def test_a_full_disk_only_slows_reading(root, tmp_path, monkeypatch, in_process, frames_that_fit):
    expected, left, write = epoch(read(root))[0], iter(range(frames_that_fit or 0)), os.pwritev

    def filling(descriptor, parts, offset):
        is_frame = sum(memoryview(part).nbytes for part in parts) == FRAME_BYTES
        if frames_that_fit is None or (is_frame and next(left, None) is None):
            write(descriptor, [bytes(parts[0])[:1]], offset)
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, parts, offset)

    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="No space left"):
        patch.setattr(os, "pwritev", filling)
        dataset = read(root, cache_dir=tmp_path / "cache")
        assert np.array_equal(epoch(dataset)[0], expected)
        before = dataset.counters.cache_hits
        assert np.array_equal(epoch(dataset)[0], expected)
    assert dataset.counters.cache_hits - before == (frames_that_fit or 0)
    dataset = read(root, cache_dir=tmp_path / "cache")  # With room again, it fills.
    (first, _), (second, decoded) = epoch(dataset), epoch(dataset)
    assert np.array_equal(first, expected) and np.array_equal(second, expected) and decoded == 0


KILLED_SCRIPT = """
import os, sys, itertools, framefeed as ff
dataset = ff.LeRobotDataset(sys.argv[1], array_type="numpy", cache="16MiB", cache_dir=sys.argv[2] or None)
write, count = os.pwritev, itertools.count()
def dying(descriptor, parts, offset):
    if next(count) == int(sys.argv[3]):
        write(descriptor, parts[:2], offset)
        os.kill(os.getpid(), 9)
    return write(descriptor, parts, offset)
os.pwritev = dying
dataset[:]
"""


@pytest.mark.parametrize("on_disk", [False, True])
def test_runs_killed_in_mid_write_beside_a_live_one(root, tmp_path, on_disk):
    folder, before = tmp_path / "cache" if on_disk else None, set(Path("/dev/shm").iterdir())
    dataset = read(root, cache="16MiB", cache_dir=folder)
    runs = [
        subprocess.Popen([sys.executable, "-c", KILLED_SCRIPT, root, folder or "", n])
        for n in ("12", "14", "21")
    ]
    assert [run.wait(60) for run in runs] == [-9] * 3
    assert [painted_numbers(item["cam"]) for item in dataset[:33]] == [
        *range(20),
        *(code(1, f) for f in range(13)),
    ]
    assert dataset.counters.cache_hits > 0
    assert not [path for path in set(Path("/dev/shm").iterdir()) - before if "framefeed" in path.name]


def test_memory_is_freed_with_the_dataset(root):
    def held():
        return Path("/proc/self/maps").read_text().count("memfd:framefeed")

    before = held()
    gc.disable()  # A collection would hide a cycle.
    try:
        dataset = read(root, cache="16MiB")
        epoch(dataset)
        assert held() == before + 1
        del dataset
        assert held() <= before
    finally:
        gc.enable()


def test_damaged_runs_leave_nothing_in_the_cache(tmp_path):
    root = make_dataset(tmp_path, gop=20, b_frames=2)
    path = root / "videos/cam/chunk-000/file-000.mp4"
    index, content = ff.Video(path)._stream.index, bytearray(path.read_bytes())
    content[index.offsets[7] : index.offsets[8]] = bytes(int(index.sizes[7]))
    path.write_bytes(content)
    dataset, sizes = read(root, cache_dir=f"{tmp_path}-cache"), []
    for row in (12, *[19] * 6):
        with pytest.raises(ValueError, match="cannot be decoded"):
            dataset[row]
        sizes.append(sum(each.stat().st_size for each in Path(f"{tmp_path}-cache").iterdir()))
    assert sizes[0] > FRAME_BYTES and sizes[-1] == sizes[-3]  # Nor does each try cost more room.
    # The failed runs had decoded frame 0 before they met the damage. A sound run's frames are kept.
    assert painted_numbers(dataset[0]["cam"]) == 0 and dataset.counters.cache_hits == 0
    assert [painted_numbers(dataset[25]["cam"]) for _ in range(2)] == [code(1, 5)] * 2
    assert dataset.counters.cache_hits == 1


def test_the_cache_never_lies_in_the_dataset(root, tmp_path):
    with pytest.raises(ValueError, match="inside a dataset"):
        read(root, cache_dir=root / "cache")
    dataset = read(root, cache_dir=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    assert painted_numbers(dataset[3]["cam"]) == 3 and not (root / "cache").exists()


def test_a_memory_cache_works_on_pythons_built_without_memfd_create(root, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    dataset = read(root, cache="16MiB")
    epoch(dataset)
    assert epoch(dataset)[1] == 0


def test_links_do_not_lead_the_cache_into_a_dataset(tmp_path):
    root = make_dataset(tmp_path / "d")
    (root / "videos").rename(tmp_path / "elsewhere")
    (root / "videos").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "alias").symlink_to(root)
    for folder in (root / "videos/c", tmp_path / "elsewhere/c", tmp_path / "alias/c"):
        with pytest.raises(ValueError, match="inside a dataset"):
            ff.LeRobotDataset(root, array_type="numpy", cache_dir=folder)
        assert not folder.exists()


def test_settings_that_would_do_nothing_are_refused(tmp_path, monkeypatch):
    root = make_dataset(tmp_path / "d")
    with pytest.warns(RuntimeWarning, match="8 bytes"):
        ff.LeRobotDataset(root, array_type="numpy", cache=8)
    with pytest.raises(ValueError, match="letterbox pads to image_size"):
        ff.LeRobotDataset(root, array_type="numpy", letterbox=True)
    dataset = ff.LeRobotDataset(root, array_type="numpy")
    with pytest.raises(ValueError, match='need shuffle="blocks"'):
        dataset.to_dataloader(shuffle=True, block_size=8)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "x")
    with pytest.raises(ff.FramefeedError, match="LOCAL_WORLD_SIZE"):
        dataset[0]
