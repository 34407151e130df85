"""`Dataset.from_episodes`. The conformance suite has what it shares with other formats."""

import io
import os
import pickle
import time
from collections import deque

import av
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import framefeed as ff
from framefeed.errors import BadTypeError, BadValueError, MissingFileError, StorageError
from support.media import oracle, paint, painted_numbers, write_video

LENGTH = 6
STORAGES = ("video", "span", "files", "bytes", "array", "mapped")


def pictures(first, size=(64, 96), length=LENGTH):
    return np.stack([paint(first + n, size) for n in range(length)])


def encoded(picture, form="PNG"):
    Image.fromarray(picture).save(file := io.BytesIO(), form)
    return file.getvalue()


def stored(folder, storage, frames, name="cam"):
    folder.mkdir(exist_ok=True)
    if storage in ("video", "span"):
        write_video(path := folder / f"{name}.mp4", list(frames), size=frames.shape[1:3])
        if storage == "video":
            return path
        (tar := folder / f"{name}.tar").write_bytes(bytes(512) + path.read_bytes())
        return ff.ByteSpan(tar, 512, path.stat().st_size)
    if storage == "files":
        for number, each in enumerate(frames):
            (folder / f"{name}{number}.png").write_bytes(encoded(each))
        return [folder / f"{name}{number}.png" for number in range(len(frames))]
    if storage == "mapped":
        np.save(path := folder / f"{name}.npy", np.concatenate([frames[:1] * 0, frames]))
        return np.load(path, mmap_mode="r")[1:]
    return list(map(encoded, frames)) if storage == "bytes" else frames


def episode(folder, number, storage, **changes):
    first = number * LENGTH
    action = np.arange(first, first + LENGTH, dtype=np.float32)[:, None] * np.float32([1, -1])
    return {"cam": stored(folder / str(number), storage, pictures(first)), "action": action} | changes


def opened(episodes, **options):
    return ff.Dataset.from_episodes(episodes, **{"array_type": "numpy", "return_uint8": True} | options)


@pytest.fixture(scope="module")
def every_storage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    return [episode(folder, number, each, task=f"do {each}") for number, each in enumerate(STORAGES)]


def test_a_cameras_storage_may_differ_by_episode(every_storage, anywhere):
    dataset = opened(every_storage, delta_steps={"cam": [0, 1], "action": [-1, 0]})
    seen = []
    for batch in dataset.to_dataloader(9, shuffle=True):
        index, step = batch["index"], batch["frame_index"]
        later = index + (step < LENGTH - 1)
        assert painted_numbers(batch["cam"]) == np.stack([index, later], 1).tolist()
        assert np.array_equal(batch["cam_is_pad"][:, 1], step == LENGTH - 1)
        assert np.array_equal(batch["action"][..., 0], np.stack([index - (step > 0), index], 1))
        assert batch["task"] == [f"do {STORAGES[n]}" for n in batch["episode_index"]]
        assert np.allclose(batch["timestamp"], step / 30)
        seen += index.tolist()
    assert sorted(seen) == list(range(len(STORAGES) * LENGTH))


def test_pictures_are_exactly_those_stored(every_storage):
    frames = np.stack([item["cam"] for item in opened(every_storage)[:]]).reshape(-1, LENGTH, 3, 64, 96)
    assert np.array_equal(frames[0], oracle(every_storage[0]["cam"]))
    for number in range(2, len(STORAGES)):
        assert np.array_equal(frames[number], pictures(number * LENGTH).transpose(0, 3, 1, 2))


def test_a_jpeg_is_pillows():
    data = encoded(paint(5), "JPEG")
    assert np.array_equal(
        opened([{"cam": [data]}], channels_last=True)[0]["cam"], Image.open(io.BytesIO(data))
    )


def test_meta_describes_the_items(every_storage):
    meta = opened(every_storage, image_size=(32, 48), cameras={"top": "cam"}).meta
    assert (meta.fps, meta.total_episodes, meta.total_frames, meta.camera_keys) == (30, 6, 36, ["top"])
    assert (meta.shapes["top"], meta.shapes["action"], meta.tasks[2]) == ((3, 32, 48), (2,), "do files")
    assert meta.stats["action"]["mean"].tolist() == [17.5, -17.5]
    assert meta.stats["top"]["mean"].shape == (3, 1, 1)


def test_columns_keep_their_type_and_one_value_serves_an_episode(tmp_path):
    np.save(tmp_path / "z.npy", np.arange(12, dtype=">f2").reshape(3, 2, 2))
    mapped = {"z": np.load(tmp_path / "z.npy", mmap_mode="r"), "success": True, "task": ["a", "b", "a"]}
    dataset = opened(
        [mapped, {"z": np.ones((2, 2, 2), np.float16), "success": False}], delta_steps={"z": [2, 0]}
    )
    (batch,) = dataset.to_dataloader(5)
    assert batch["z"].dtype == np.float16
    assert batch["z"][:, :, 0, 0].tolist() == [[8, 0], [8, 4], [8, 8], [1, 1], [1, 1]]
    assert (batch["success"].tolist(), batch["task"]) == ([True] * 3 + [False] * 2, ["a", "b", "a", "", ""])


@pytest.mark.parametrize("as_files", [False, True])
def test_depth_is_in_millimetres(as_files):
    depth = np.arange(2 * 8 * 8, dtype=np.uint16).reshape(2, 8, 8, 1) * 500
    given = [encoded(each[..., 0]) for each in depth] if as_files else depth
    dataset = opened([{"depth": given}], depth_output_unit="m")
    assert dataset.meta.depth_keys == ["depth"]
    assert np.allclose(dataset[1]["depth"][0], depth[1, ..., 0] / 1000)


@pytest.mark.parametrize("orders", [">>", "<>", "><"])
def test_depth_may_have_either_byte_order(orders):
    depth = np.arange(2 * 8 * 8, dtype=np.uint16).reshape(2, 8, 8, 1) * 500
    dataset = opened([{"depth": depth.astype(f"{each}u2")} for each in orders], depth_output_unit="m")
    assert dataset.meta.depth_keys == ["depth"]
    assert all(np.allclose(dataset[row]["depth"][0], depth[1, ..., 0] / 1000) for row in (1, 3))


def test_files_are_opened_on_first_use(tmp_path):
    episodes = [
        episode(tmp_path, 0, "array"),
        *(episode(tmp_path, n, s) for n, s in ((1, "video"), (2, "files"))),
    ]
    dataset = opened(episodes)
    assert dataset.counters.bytes_read == 0
    assert painted_numbers(dataset[LENGTH]["cam"]) == LENGTH
    assert dataset.counters.bytes_read > 0


def test_a_relative_path_holds_in_another_folder(tmp_path, monkeypatch):
    episodes = [episode(tmp_path, 0, "array"), episode(tmp_path, 1, "video") | {"cam": "1/cam.mp4"}]
    monkeypatch.chdir(tmp_path)
    dataset = opened(episodes)
    monkeypatch.chdir("/")
    assert painted_numbers(dataset[-1]["cam"]) == 2 * LENGTH - 1


def test_videos_alone_tell_the_lengths(tmp_path):
    videos = [{"cam": stored(tmp_path, "video", pictures(0, length=n), str(n))} for n in (3, 5)]
    assert opened(videos).meta.episodes["length"] == [3, 5]


def test_a_mapped_array_travels_as_its_file_and_others_as_buffers(tmp_path):
    frames = pictures(0, (192, 256))
    assert len(pickle.dumps(opened([{"cam": stored(tmp_path, "mapped", frames)}]))) < frames.nbytes / 20
    many = [{"cam": frames, "z": np.zeros((LENGTH, 100))} for _ in range(20)]
    samples, buffers = opened(many).batch_driver().samples, []
    assert len(pickle.dumps(samples, 5, buffer_callback=buffers.append)) < 20_000
    assert 20 * LENGTH * 800 in [each.raw().nbytes for each in buffers]


@pytest.mark.parametrize("change", ["copy on write", "replaced", "moved", "removed", "strided", "cast"])
def test_a_mapping_whose_file_lacks_its_values_is_read_from_memory(tmp_path, change):
    np.save(path := tmp_path / "z.npy", np.arange(8.0))
    values = np.load(path, mmap_mode="c" if change == "copy on write" else "r")
    if change == "copy on write":
        values[3] = -1
    elif change == "strided":
        values = values[::2]
    elif change == "cast":
        values = values.astype("f4")
    elif change == "moved":
        path.rename(tmp_path / "old.npy")
    else:
        path.unlink()
    if change in ("replaced", "moved"):
        np.save(path, [0.0, *[5] * 6, 7])
    assert [item["z"] for item in opened([{"z": values}])[:]] == values.tolist()


@pytest.mark.parametrize(
    "key, value, cause",
    [
        ("depth", np.ma.masked_equal(np.zeros((2, 8, 8, 1), np.uint16), 0), "masked"),
        ("z", [np.ma.masked_equal([1, 0], 0)] * 2, "masked"),
        ("z", [[np.ones(2), np.ma.masked_equal([1, 0], 0)]] * 2, "masked"),
        ("z", deque([np.ma.masked_equal([1, 0], 0)] * 2), "masked"),
        ("z", np.ma.masked, "masked"),
        ("z", [[0.5, 2**53 + 1], [np.inf, 2**53]], "integer 9007199254740993 beside"),
        ("z", [np.uint64(2**63 + 1), np.int64(-1)], "integer 9223372036854775809 beside"),
        ("z", [np.array(2**53 + 1), 0.5], "integer 9007199254740993 beside"),
        ("z", pa.array([2**53 + 1, None]), "integer 9007199254740993 beside"),
        ("z", np.ones(2, np.longdouble), "is not numbers"),
        ("task", ["pick", float("nan")], "is not text"),
    ],
)
def test_values_that_would_pass_for_others_are_refused(key, value, cause):
    with pytest.raises(BadValueError, match=f"episode 0, key '{key}'.*{cause}"):
        opened([{"action": [1, 2], key: value}])


def test_a_table_of_several_types_rounds_no_integer():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"x": [0.5, 1e300], "time_ns": [2**60, 2**60 + 256]})
    assert opened([{"z": table}])[1]["z"].tolist() == [1e300, 2**60 + 256]
    with pytest.raises(BadValueError, match=f"episode 0, key 'z'.*integer {2**60 + 1} beside"):
        opened([{"z": table.assign(time_ns=[2**60, 2**60 + 1])}])
    with pytest.raises(BadValueError, match=f"integer {2**60 + 1} beside"):
        opened([{"z": pandas.Series([2**60 + 1, None], dtype="Int64")}])


def test_an_array_that_cannot_be_sliced_is_refused_by_its_key():
    class Sparse:
        """As torch's sparse tensors are."""

        shape = (LENGTH, 3)

        def __getitem__(self, rows):
            raise NotImplementedError

    with pytest.raises(BadValueError, match=r"episode 0, key 'contacts'.*is not numbers"):
        opened([{"contacts": Sparse()}])


def test_tasks_may_be_objects_as_pandas_keeps_them():
    dataset = opened([{"action": [1, 2], "task": np.array(["pick", "pour"], object)}])
    assert [item["task"] for item in dataset[:]] == ["pick", "pour"]


def test_a_cache_sees_writes_through_a_mapping(tmp_path):
    frames = np.lib.format.open_memmap(tmp_path / "cam.npy", "w+", np.uint8, pictures(0).shape)
    for first in (0, 20):
        frames[:] = pictures(first)
        dataset = opened([{"cam": frames}], image_size=(32, 48), cache="8MiB", cache_dir=tmp_path / "cache")
        assert painted_numbers(dataset[0]["cam"]) == first


@pytest.mark.parametrize(
    "options", [{}, {"image_size": (32, 48), "cache": "8MiB"}, {"augment": ff.Augment(hue=0.1)}]
)
@pytest.mark.parametrize(
    "other",
    [encoded(paint(0)), encoded(paint(0)[..., 0]), encoded(paint(0), "JPEG")],
    ids=["rgb", "grey", "jpeg"],
)
def test_colour_and_depth_are_refused_among_each_other(other, options):
    files = [encoded(np.full((64, 96), 1500, np.uint16)), other]
    for listed, cause in ((files, "colour or grey"), (files[::-1], "depth")):
        dataset = opened([{"cam": listed}], **options)
        with pytest.raises(BadValueError, match=f"episode 0, camera 'cam'.*frame 1.*it is {cause}, but"):
            dataset[1]
        assert [fault.kind for fault in ff.check(dataset, decode=True).faults] == ["mixed_sizes"]


def test_a_cache_folder_tells_arrays_apart(tmp_path):
    def first_frame(number):
        dataset = opened([{"cam": pictures(number)}], image_size=(32, 48), cache="8MiB", cache_dir=tmp_path)
        return painted_numbers(dataset[0]["cam"]), dataset.counters.packets_decoded

    assert list(map(first_frame, (1, 2, 1))) == [(1, 1), (2, 1), (1, 0)]


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    ("frames", "kind"),
    [
        (pictures(0, length=LENGTH - 1), "wrong_length"),
        (pictures(0, length=LENGTH + 1), "wrong_length"),
        (pictures(0, (32, 48)), "mixed_sizes"),
    ],
    ids=["short", "long", "small"],
)
def test_pictures_that_do_not_fit_name_their_episode_and_key(tmp_path, storage, frames, kind):
    bad = episode(tmp_path, 1, "array", cam=stored(tmp_path, storage, frames))
    with pytest.raises(BadValueError, match="episode 1, key 'cam'") as caught:
        opened([episode(tmp_path, 0, "array"), bad])[LENGTH]
    assert (caught.value.kind, caught.value.episode) == (kind, 1)


def test_mixed_sizes_are_resized_on_request_and_never_skipped(tmp_path):
    small = episode(tmp_path, 1, "array", cam=stored(tmp_path, "files", pictures(LENGTH, (32, 48))))
    episodes = [episode(tmp_path, 0, "video"), small]
    (batch,) = opened(episodes, image_size=(32, 48)).to_dataloader(2 * LENGTH)
    assert painted_numbers(batch["cam"]) == list(range(2 * LENGTH))
    with pytest.raises(BadValueError, match="image_size"):
        list(opened(episodes).to_dataloader(4, on_error="skip"))


@pytest.mark.parametrize("storage", ["video", "files"])
def test_a_missing_or_rewritten_file_names_its_episode_and_key(tmp_path, storage):
    episodes = [episode(tmp_path, number, storage) for number in range(3)]
    dataset = opened(episodes)
    missing, rewritten = (np.ravel(each["cam"])[0] for each in episodes[1:])
    missing.unlink()
    os.utime(rewritten, ns=(time.time_ns(),) * 2)
    with pytest.raises(MissingFileError, match=f"episode 1, camera 'cam': {missing}"):
        dataset[LENGTH]
    with pytest.raises(StorageError, match="episode 2, camera 'cam'") as caught:
        dataset[2 * LENGTH]
    assert caught.value.kind == "changed"


def test_one_damaged_image_costs_one_sample(tmp_path):
    episodes = [episode(tmp_path, number, "files") for number in range(2)]
    episodes[1]["cam"][0].write_bytes(b"not an image")
    with pytest.warns(UserWarning, match="episode 1"):
        (batch,) = opened(episodes).to_dataloader(2 * LENGTH, on_error="skip")
    assert batch["index"].tolist() == [n for n in range(2 * LENGTH) if n != LENGTH]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": np.zeros((LENGTH, 3))}, r"key 'action'.*shape \(3,\)"),
        ({"action": [[1], [2, 3]]}, "key 'action'.*not numbers"),
        ({"cam": np.zeros((LENGTH, 8, 8, 3))}, "key 'cam'.*float64"),
        ({"cam": np.zeros((LENGTH, 64, 96, 1), np.uint16)}, "key 'cam'.*depth"),
        ({"task": ["a", "b"]}, "key 'task'.*length of 2"),
        ({"task": 3}, "key 'task'.*not text"),
        ({"extra": np.zeros(LENGTH)}, "key 'extra'.*same keys"),
        ({"action": np.zeros((0, 2)), "cam": []}, "no rows"),
    ],
)
def test_a_bad_episode_is_refused_at_once(tmp_path, changes, message):
    with pytest.raises(BadValueError, match=f"episode 1.*{message}"):
        opened([episode(tmp_path, 0, "array"), episode(tmp_path, 1, "array", **changes)])


def test_bad_arguments_are_refused():
    rows = [{"action": np.zeros(3)}]
    for episodes in ([], rows[0], "folder", [1], None):
        with pytest.raises(BadTypeError, match="list of one or more dicts"):
            opened(episodes)
    with pytest.raises(BadTypeError, match="no option 'imagesize'"):
        opened(rows, imagesize=(8, 8))
    with pytest.raises(BadValueError, match="fps must be"):
        opened(rows, fps=0)
    with pytest.raises(BadValueError, match=r"no frame rate.*Pass fps="):
        opened(rows, delta_timestamps={"action": [0]})
    with pytest.raises(BadValueError, match=r"key 'index'.*another name"):
        opened([{"index": np.zeros(3)}])


def test_a_video_of_16_bit_grey_is_not_taken_for_colour(tmp_path):
    frames = [av.VideoFrame.from_ndarray(np.full((64, 96), 1234, np.uint16), "gray16le")] * 2
    write_video(path := tmp_path / "depth.mkv", frames, "ffv1", pix_fmt="gray16le")
    with pytest.raises(BadValueError, match=r"episode 0, camera 'depth'.*16-bit grey video.*PNG"):
        opened([{"depth": path}])[0]
    assert ff.ClipDataset([path], 1, array_type="numpy", return_uint8=True)[0]["video"].max() == 5


def test_videos_of_different_rates_need_fps(tmp_path):
    episodes = [{"cam": tmp_path / f"{fps}.mp4"} for fps in (30, 29, 10)]
    for each in episodes:
        write_video(each["cam"], LENGTH, fps=int(each["cam"].stem))
    dataset = opened(episodes)
    assert dataset[LENGTH + 3]["timestamp"] == np.float32(3 / 30)
    with pytest.raises(BadValueError, match=r"episode 2, key 'cam'.*10 frames a second.* 30\b.*fps="):
        dataset[2 * LENGTH]
    assert opened(episodes, fps=20)[2 * LENGTH + 3]["timestamp"] == np.float32(3 / 20)


def test_masked_numbers_choose_no_samples():
    dataset, hidden = opened([{"z": np.arange(3)}]), np.ma.array([0, 1, 2], mask=[1, 0, 0])
    with pytest.raises(BadValueError, match="masked array"):
        dataset.__getitems__(hidden)
    with pytest.raises(BadValueError, match=r"weights is a masked array.*filled\(0\)"):
        dataset.to_dataloader(1, True, weights=hidden)


def test_image_files_as_bytearrays_of_one_length_are_a_camera():
    frames = pictures(0)
    dataset = opened([{"cam": [bytearray(encoded(each, "BMP")) for each in frames]}])
    assert np.array_equal(dataset[3]["cam"], frames[3].transpose(2, 0, 1))


@pytest.mark.parametrize("mode", ["YCbCr", "HSV", "LAB"])
def test_pil_images_must_be_in_rgb(mode):
    images = list(map(Image.fromarray, frames := pictures(0)))
    assert np.array_equal(opened([{"cam": images}])[3]["cam"], frames[3].transpose(2, 0, 1))
    with pytest.raises(BadValueError, match=f"episode 1, key 'cam'.*{mode}.*convert"):
        opened([{"cam": images}, {"cam": [*images[1:], Image.new(mode, images[0].size)]}])
