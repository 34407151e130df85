"""Sound stores, with the zarr library as the reference."""

import json
import math
import shutil
import sys
import zipfile

import av
import imagecodecs
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import framefeed as ff
from framefeed.cli.app import main
from support import zarr_stores
from support.media import paint, painted_numbers
from support.remote import SERVICES, isolated, serve  # noqa: F401
from support.zarr_stores import blosc, image_codec, stored, write_recording, write_store

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore:Consolidated")]
PICTURES = np.stack([paint(number, (32, 48)) for number in range(10)])
ACTIONS = np.arange(30, dtype=np.float32).reshape(10, 3) / 4
ENDS = [6, 10]
PLAIN = {"array_type": "numpy", "return_uint8": True, "channels_last": True}


def opened(store, **options):
    return ff.ZarrDataset(store, **PLAIN | options)


def everything(dataset):
    """All samples as one batch. They are read in a shuffled order."""
    order = np.random.default_rng(0).permutation(len(dataset))
    items = dataset.__getitems__(order.tolist())
    return {key: np.array([items[at][key] for at in order.argsort()]) for key in items[0]}


def usual(path, **options):
    return write_store(path, {"img": PICTURES, "action": ACTIONS}, ENDS, **options)


def assert_usual(dataset):
    batch = everything(dataset)
    assert np.array_equal(batch["img"], PICTURES) and np.array_equal(batch["action"], ACTIONS)


def test_push_t_equals_zarr(data):
    path = data / "zarr/pusht_cchi_v7_replay.zarr"
    dataset = opened(path, fps=10, episodes=range(16))
    assert (dataset.meta.total_episodes, dataset.meta.camera_keys) == (16, ["img"])
    rows = [*range(155, 325), len(dataset) - 1]  # These have all of one chunk, whose last block is short.
    items = dataset.__getitems__(rows)
    with zarr_stores.opened(path) as root:
        assert len(dataset) == root["meta/episode_ends"][15]
        for key in ("img", "action", "state"):
            assert np.array_equal([item[key] for item in items], root[f"data/{key}"].oindex[rows])
    with pytest.raises(FileNotFoundError, match=r"img/159\.0\.0\.0.*rows 25,599 to 25,649") as caught:
        opened(path)[-1]
    assert (caught.value.episode, caught.value.camera) == (205, "img")


def test_only_the_needed_blosc_blocks_are_read_and_decoded(data, monkeypatch):
    dataset = opened(data / "zarr/pusht_cchi_v7_replay.zarr", features={}, delta_steps={"img": [-1, 0]})
    dataset[2]
    sizes, decode = [], imagecodecs.blosc_decode
    monkeypatch.setattr(
        imagecodecs, "blosc_decode", lambda *a, **k: sizes.append(k["out"]) or decode(*a, **k)
    )
    before = dataset.counters.bytes_read
    dataset[101]  # Frames 100 and 101 lie in blocks 42 and 43, of 68.
    assert sizes == [1 << 18] * 2 and dataset.counters.bytes_read - before < 20_000


def test_the_sample_that_is_cut_along_every_axis_equals_zarr(data):
    path = data / "zarr/veridex_dp_replay.zarr"
    batch = everything(opened(path))
    for key in ("img", "action", "state"):
        assert np.array_equal(batch[key], stored(path, key)) and batch[key].dtype == stored(path, key).dtype
    assert set(batch["task"]) == {"push the block"}


LAYOUTS = {
    "plain": {"compressors": None},
    "Fortran order": {"order": "F"},
    "plain Fortran order": {"order": "F", "compressors": None},
    "nested keys": {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "a frame a chunk": {"rows": 1},
    "one chunk, longer than the array": {"rows": 16},
    "Blosc that only copies": {"compressors": blosc(clevel=0)},
    **{
        name: {"compressors": numcodecs.get_codec({"id": name})}
        for name in ["zstd", "zlib", "gzip", "lz4", "bz2", "lzma"]
    },
    "a checksum": {"filters": [numcodecs.Shuffle(4), numcodecs.CRC32()], "compressors": numcodecs.Zlib()},
    "3": {"version": 3},
    "3 by default": {"version": 3, "compressors": "auto"},
    "3 with dots": {"version": 3, "chunk_key_encoding": {"name": "default", "separator": "."}},
    "3 with the keys of 2": {"version": 3, "chunk_key_encoding": {"name": "v2"}},
    "3 with a checksum": {"version": 3, "compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()]},
    "3 big-endian": {"version": 3, "serializer": zarr.codecs.BytesCodec(endian="big")},
    "3 in shards": {"version": 3, "rows": 2, "shard_rows": 4},
    "3 in plain shards": {"version": 3, "rows": 3, "shard_rows": 9, "compressors": None},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    assert_usual(opened(usual(tmp_path / "a.zarr", **LAYOUTS[layout])))


def test_shards_that_are_cut_transposed_and_indexed_at_their_start(tmp_path):
    options = {
        "chunks": (2, 10, 20, 2),
        "shards": {"shape": (4, 20, 20, 4), "index_location": "start"},
        "filters": [zarr.codecs.TransposeCodec(order=order) for order in ((3, 0, 1, 2), (0, 2, 1, 3))],
    }
    assert_usual(
        opened(write_store(tmp_path / "a.zip", {"img": (PICTURES, options), "action": ACTIONS}, ENDS, 3))
    )


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_blosc_chunking_gives_the_values(tmp_path_factory, data):
    dtype = data.draw(st.sampled_from(["u1", "<f4", ">f8", "<i2"]))
    chunks = data.draw(
        st.tuples(st.integers(1, 12), st.sampled_from([17, 40]), st.just(48), st.integers(2, 3))
    )
    compressor = blosc(
        2,
        data.draw(st.sampled_from(["lz4", "zstd", "blosclz", "zlib"])),
        data.draw(st.integers(0, 2)),
        data.draw(st.sampled_from([0, 128, 1000, 4608, 10_000])),
    )
    pictures = PICTURES.astype(dtype), {"chunks": chunks, "compressors": compressor}
    path = write_store(tmp_path_factory.mktemp("a"), {"img": pictures}, ENDS)
    assert np.array_equal(everything(opened(path))["img"], PICTURES)
    assert np.array_equal(everything(opened(path, features={"x": "img"}))["x"], PICTURES)


def test_a_short_last_block_of_a_chunk_whose_blocks_are_split(tmp_path):
    values = np.arange(10 * 30_000, dtype=np.int32).reshape(10, -1)
    path = write_store(tmp_path, {"x": values}, ENDS, rows=10, compressors=blosc())
    head = (path / "data/x/0.0").read_bytes()
    assert not head[2] & 0x12 and values.nbytes % int.from_bytes(head[8:12], "little")
    assert np.array_equal(everything(opened(path))["x"], values)


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("Jpegxl", {"level": 90, "lossless": False}, 1),
        ("Jpegxl", {}, 4),
        ("Jpeg2k", {"level": 50}, 1),
        ("Jpeg", {}, 1),
        ("Png", {}, 1),
    ],
)
def test_image_codecs_equal_zarr(tmp_path, name, options, rows):
    path = write_store(
        tmp_path / "a.zip", {"img": PICTURES}, ENDS, rows=rows, compressors=image_codec(name, **options)
    )
    pictures = everything(opened(path))["img"]
    assert np.array_equal(pictures, stored(path, "img"))
    assert painted_numbers(pictures.transpose(0, 3, 1, 2)) == list(range(10))


def test_numbers_equal_zarr(tmp_path):
    filters = {
        "delta": numcodecs.Delta("<f4"),
        "scaled": numcodecs.FixedScaleOffset(1, 10, "<f4", "u1"),
        "cast": numcodecs.AsType("<f8", "<f4"),
        "quantized": numcodecs.Quantize(1, "<f4"),
        "rounded": numcodecs.BitRound(2),
    }
    arrays = {key: (ACTIONS + 1, {"filters": [each]}) for key, each in filters.items()} | {
        "obs/flags": (ACTIONS > 2, {"filters": [numcodecs.PackBits()]}),
        "obs/deep/one": ACTIONS[:, :1].astype(">i2"),
        "reward": ACTIONS[:, 0].astype("f2"),
        "keypoints": (np.ones((10, 2, 21, 3), "f4").cumsum(2), {"chunks": (3, 1, 8, 2)}),
        "empty": (ACTIONS[:, :0], {"chunks": (4, 1)}),
        "mostly absent": (np.where(ACTIONS > 6, 1, np.nan), {"fill_value": np.nan}),
    }
    path = write_store(tmp_path, arrays, ENDS)
    batch = everything(opened(path))
    assert not (path / "data/mostly absent/0.0").exists()
    for key in arrays:
        expected = stored(path, key)
        assert (
            np.array_equal(batch[key], expected, equal_nan=True)
            and batch[key].dtype.name == expected.dtype.name
        )


def test_check_tells_of_absent_numbers(tmp_path):
    (usual(tmp_path) / "data/action/2.0").unlink()
    report = ff.check(tmp_path)
    assert [(each.kind, each.episode, each.stops_training) for each in report.faults] == [
        ("missing_file", 1, False)
    ]
    assert np.array_equal(everything(opened(tmp_path))["action"], stored(tmp_path, "action"))


def test_a_chunk_of_many_episodes_is_read_once(tmp_path):
    values = np.random.default_rng(0).random((1000, 20))
    dataset = opened(
        write_store(tmp_path, {"x": values}, range(10, 1001, 10), rows=1000, compressors=numcodecs.Zstd())
    )
    assert np.array_equal(dataset.column("x"), values) and dataset.counters.bytes_read < 2 * values.nbytes


def test_kinds_of_camera(tmp_path):
    depth = PICTURES[..., 0].astype(np.uint16) * 200
    arrays = {
        "first": PICTURES.transpose(0, 3, 1, 2),
        "alpha": np.concatenate([PICTURES, PICTURES[..., :1]], -1),
        "grey": PICTURES[..., 0],
        "depth": depth,
        "wrist_depth": (depth[..., None] / 1000).astype("f4"),
        "tokens": depth.astype("f4"),
    }
    dataset = opened(write_store(tmp_path, arrays, ENDS), depth_output_unit="mm")
    batch = everything(dataset)
    assert dataset.meta.depth_keys == ["depth", "wrist_depth"] and "tokens" not in dataset.meta.camera_keys
    assert np.array_equal(batch["first"], PICTURES) and np.array_equal(batch["alpha"], PICTURES)
    assert np.array_equal(batch["grey"], PICTURES[..., [0, 0, 0]])
    assert np.array_equal(batch["depth"][..., 0], depth) and np.allclose(batch["wrist_depth"][..., 0], depth)
    assert opened(tmp_path, cameras={"far": "tokens"}).meta.depth_keys == ["far"]
    assert opened(tmp_path, cameras=iter(["grey"])).meta.camera_keys == ["grey"]


def test_float_pictures_need_their_white_level_unless_they_are_whole(tmp_path, capsys):
    cut = {"chunks": (4, 20, 20, 3), "fill_value": np.nan}
    arrays = {
        "whole": (PICTURES.astype("f4"), cut),
        "unit": PICTURES / 255,
        "mask": (PICTURES > 99).astype("f4"),
    }
    cache = {"cache": "2MiB", "cache_dir": tmp_path / "frames"}
    path = write_store(tmp_path / "a.zarr", arrays, ENDS)
    assert np.array_equal(everything(opened(path, cameras=["whole"]))["whole"], PICTURES)
    for key in ("unit", "mask"):
        with pytest.raises(ValueError, match=f"data/{key}: a picture has .* Pass white_level="):
            opened(path, cameras=[key])[1]
    assert np.array_equal(everything(opened(path, cameras=["unit"], white_level=1))["unit"], PICTURES)
    for level in (1, 255):
        assert opened(path, cameras=["mask"], white_level=level, **cache)[1]["mask"].max() == 255 // level
    with pytest.raises(ValueError, match="not from 0 to 1"):
        opened(path, cameras=["whole"], white_level=1)[0]
    for level in (0, math.nan, "1", True):
        with pytest.raises(ValueError, match="white_level must be"):
            opened(path, white_level=level)
    assert main(["info", str(path), "--camera", "whole"]) == 0
    assert "ff.Camera sets channels and flip. White is 255" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("version", "dtype"), [(2, str), (3, str), (2, "U9"), (3, "U9"), (2, "S9")])
def test_tasks(tmp_path, version, dtype):
    texts = ["push", "push", "", "pull it", "pull it", "pull it", "", "", "tür", "tür"]
    values = np.array([each.encode() for each in texts] if dtype == "S9" else texts)
    arrays = {
        "language_instruction": (
            values,
            {"dtype": dtype, "compressors": "auto", "fill_value": values[0].item()},
        )
    }
    path = write_store(tmp_path, arrays, ENDS, version, 2, attributes={"task": "other", "fps": 5})
    dataset = opened(path, features={"said": "language_instruction"})
    batch = everything(dataset)
    assert batch["task"].tolist() == batch["said"].tolist() == texts and dataset.meta.fps == 5
    assert opened(path, task=["one", "two"], episodes=[1])[0]["task"] == "two"


@pytest.mark.parametrize("dtype", ["U4", "S4"])
def test_a_task_may_have_an_axis_of_one(tmp_path, dtype):
    texts = ["push"] * 4 + ["pull"] * 6
    path = write_store(tmp_path, {"task": np.array(texts, dtype)[:, None]}, ENDS)
    batch = everything(opened(path, features={"said": "task"}))
    assert batch["task"].tolist() == batch["said"].tolist() == texts


@pytest.mark.parametrize("name", ["task", "aim"])
def test_an_attributes_name_does_not_become_the_sentence(tmp_path, name):
    path = write_store(tmp_path, {"action": ACTIONS}, ENDS, attributes={name: "push it"})
    with pytest.raises(ValueError, match=f"no text that can be read at '{name}'"):
        opened(path, task=name)
    assert opened(path, task="push")[0]["task"] == "push"


def test_chosen_episodes_keep_their_numbers_and_empty_ones_are_left_out(tmp_path):
    path = write_store(tmp_path, {"img": PICTURES, "action": ACTIONS}, [0, 3, 3, 7, 10])
    assert opened(path).meta.episodes["episode_index"] == [1, 3, 4]
    batch = everything(opened(path, episodes=[4, 1], features={"both": ["action", "action"]}))
    rows = [0, 1, 2, 7, 8, 9]
    assert np.array_equal(batch["img"], PICTURES[rows]) and np.array_equal(
        batch["both"], np.tile(ACTIONS[rows], 2)
    )
    assert batch["episode_index"].tolist() == [1, 1, 1, 4, 4, 4]
    with pytest.raises(ValueError, match="no steps"):
        opened(path, episodes=[2])
    with pytest.raises(IndexError, match="no episode 5"):
        opened(path, episodes=[5])


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zipped_folder_with_zip64_long_headers_and_a_rewritten_member(tmp_path, monkeypatch, method):
    folder = usual(tmp_path / "a.zarr")
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with (
        zipfile.ZipFile(tmp_path / "a.zip", "w", method) as file,
        pytest.warns(UserWarning, match="Duplicate"),
    ):
        file.comment = b"a comment"
        file.writestr("set/a.zarr/data/img/1.0.0.0", b"replaced later")
        for path in folder.rglob("*"):
            info = zipfile.ZipInfo.from_file(path, f"set/{path.relative_to(tmp_path)}")
            info.extra = b"\x99\x99\x64\0" + bytes(100)
            file.writestr(info, b"" if path.is_dir() else path.read_bytes(), method)
    assert b"PK\6\6" in (tmp_path / "a.zip").read_bytes()
    assert_usual(opened(tmp_path / "a.zip"))


@pytest.mark.parametrize("service", SERVICES)
def test_remote_stores(tmp_path, serve, service):  # noqa: F811
    top = tmp_path / "top"
    usual(top / "a.zarr.zip", rows=1)
    zarr.consolidate_metadata(write_store(top / "a.zarr", {"img": PICTURES, "obs/a": ACTIONS}, ENDS, rows=1))
    served = serve(service, top)
    (served.hub or served.server).page_size = 3
    dataset = opened(served.url("a.zarr"), storage_options=served.options)
    # The chunks, of which there may be a million, are not listed. The two groups fill three pages.
    assert sum("list-type" in each.query or "comp" in each.query for each in served.server.seen) <= 3
    assert (
        np.array_equal(everything(dataset)["obs/a"], ACTIONS)
        and len(served.server.requests_for("img/3.0")) == 1
    )
    assert_usual(ff.open_dataset(served.url("a.zarr.zip"), storage_options=served.options, **PLAIN))


def test_plain_http_needs_consolidated_metadata_or_names(tmp_path, serve):  # noqa: F811
    usual(tmp_path / "top/2")
    zarr.consolidate_metadata(usual(tmp_path / "top/3", version=3))
    served = serve("http", tmp_path / "top")
    assert_usual(opened(served.url("3")))
    with pytest.raises(OSError, match=r"cannot be listed\. Name its arrays"):
        opened(served.url("2"), features={"action": "action"})
    assert_usual(opened(served.url("2"), cameras=["img"], features={"action": "action"}, task="Push it: now"))


def frames_by_decoding(video, step_s, rows):
    """Each row's frame number, by going through the video as the recording's own reader does."""
    found = []
    with av.open(str(video)) as container:
        for number, frame in enumerate(container.decode(video=0)):
            found += [number] * (math.floor(frame.time / step_s + 1e-5) + 1 - len(found))
    return (found + [number] * 10)[:rows]


@pytest.mark.parametrize(
    "video", [{"b_frames": 2}, {"times_s": np.delete(np.arange(80), range(10, 22)) / 30}], ids=["even", "gap"]
)
@pytest.mark.parametrize("start_s", [0, 1.67e9, 1.67e9 + 0.1])
def test_videos_beside_the_store_are_matched_by_time(tmp_path, video, start_s):
    times = start_s + np.r_[:20, :9] * 0.1
    dataset = ff.open_dataset(
        write_recording(tmp_path, [20, 9], [62, 12], times, **video), array_type="numpy"
    )
    assert (dataset.meta.fps, dataset.meta.camera_keys) == (10, ["camera_0", "camera_2"])
    expected = [
        20_000 + 1000 * episode + number
        for episode, rows in enumerate([20, 9])
        for number in frames_by_decoding(tmp_path / f"videos/{episode}/2.mp4", times[1] - times[0], rows)
    ]
    assert painted_numbers(everything(dataset)["camera_2"]) == expected and expected[:3] == [
        20_000,
        20_003,
        20_006,
    ]


def test_a_recording_on_a_web_server_and_in_a_zip_file(tmp_path, serve):  # noqa: F811
    folder = write_recording(tmp_path / "top/real", [4, 3])
    with zipfile.ZipFile(tmp_path / "stored.zip", "w") as file:
        for path in folder.rglob("*"):
            file.write(path, path.relative_to(tmp_path))
    for location in (serve("http", folder).url(), tmp_path / "stored.zip"):
        dataset = opened(location, cameras={"top": "camera_2"}, features={}, channels_last=False)
        assert painted_numbers(dataset[5]["top"]) == 21_003 and ff.check(dataset, decode=True).faults == []
    with pytest.raises(ValueError, match=r"0\.mp4 is deflated"):
        opened(shutil.make_archive(tmp_path / "deflated", "zip", folder))


def test_videos_that_are_short_absent_or_without_even_times(tmp_path):
    write_recording(tmp_path, [4, 14, 2], [12, 9, 6], times=np.arange(20.0) ** 2)
    with pytest.raises(ValueError, match=r"no evenly spaced data/timestamp.*fps="):
        opened(tmp_path)
    (tmp_path / "videos/2/2.mp4").unlink()
    dataset = opened(tmp_path, fps=10, channels_last=False)
    assert painted_numbers(dataset[3]["camera_0"]) == 9
    faults = {(each.episode, each.camera, each.kind) for each in ff.check(dataset).faults}
    assert faults == {
        (1, "camera_0", "wrong_length"),
        (1, "camera_2", "wrong_length"),
        (2, "camera_2", "missing_file"),
    }
    with pytest.raises(ValueError, match=r"ends at 0.266667 s, but its episode has 14 rows"):
        dataset[4]


def test_a_missing_library_is_named_with_its_install_command(tmp_path, monkeypatch):
    usual(tmp_path)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(RuntimeError, match=r"imagecodecs.*pip install 'framefeed\[zarr\]'"):
        opened(tmp_path)


def test_metadata_that_changes_does_not_hit_frames_cached_before(tmp_path):
    path, cache = (
        write_store(tmp_path / "a", {"img": PICTURES}, ENDS),
        {"cache": "2MiB", "cache_dir": tmp_path / "c"},
    )
    everything(opened(path, **cache))
    (file := path / "data/img/.zarray").write_text(json.dumps(json.loads(file.read_text()) | {"order": "F"}))
    assert np.array_equal(everything(opened(path, **cache))["img"], stored(path, "img"))
    with pytest.raises(ValueError, match="never writ"):
        opened(path, cache="2MiB", cache_dir=path / "cache")[0]
