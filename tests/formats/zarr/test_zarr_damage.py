"""Stores that are damaged, unusual or past a limit."""

import json
import pickle
import shutil
import struct
import zipfile
from contextlib import suppress

import numcodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framefeed as ff
from support.media import paint
from support.zarr_stores import blosc, image_codec, opened, write_store

pytestmark = pytest.mark.usefixtures("in_process")
PICTURES = np.stack([paint(number, (16, 24)) for number in range(8)])
ACTIONS = np.arange(1, 17, dtype=np.float32).reshape(8, 2)


def usual(path, **options):
    return write_store(
        path, {"img": (PICTURES, options.pop("img", {})), "action": ACTIONS}, [4, 8], **options
    )


def read(store, **options):
    return ff.ZarrDataset(store, array_type="numpy", return_uint8=True, channels_last=True, **options)[:8]


def refusal(store, **options):
    with pytest.raises(ff.FramefeedError) as caught:
        read(store, **options)
    assert caught.value.remedy
    return caught.value


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize(
    ("options", "file"),
    [
        ({}, "1.0.0.0"),
        ({"img": {"chunks": (4, 8, 24, 3)}}, "1.1.0.0"),
        ({"version": 3, "rows": 2, "shard_rows": 4}, "c/1/0/0/0"),
    ],
)
def test_a_cameras_missing_chunk_is_an_error_when_it_is_read(tmp_path, options, file):
    (missing := usual(tmp_path, **options) / "data/img" / file).unlink()
    dataset = ff.ZarrDataset(tmp_path, array_type="numpy")
    assert dataset[3]["img"].any()
    with pytest.raises(FileNotFoundError, match="the pictures of rows 4 to") as caught:
        dataset[4]
    assert (caught.value.file, caught.value.episode) == (str(missing), 1)
    assert ff.check(tmp_path).unsafe_episodes == [1]


@pytest.mark.parametrize("name", ["a.zarr", "a.zip"])
@pytest.mark.parametrize("shard_rows", [None, 8])
def test_black_pictures_that_zarr_left_out_are_not_made_up(tmp_path, name, shard_rows):
    pictures = PICTURES * (np.arange(8) < 6)[:, None, None, None]
    error = refusal(write_store(tmp_path / name, {"img": pictures}, [8], 3, 2, shard_rows))
    assert (
        error.kind == "missing_file" and "rows 6 to 7" in error.cause and "write_empty_chunks" in error.remedy
    )


def test_absent_numbers_without_a_fill_value_are_an_error(tmp_path):
    edit(usual(tmp_path) / "data/action/.zarray", fill_value=None)
    (tmp_path / "data/action/1.0").unlink()
    assert "action has no fill value" in refusal(tmp_path).cause


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    "fields",
    [
        {"compressor": {"id": "pickle"}},
        {"compressor": None, "filters": [{"id": "pickle"}]},
        {"compressor": None, "filters": [{"id": "pickle"}], "dtype": "|O"},
    ],
)
def test_pickle_never_runs(tmp_path, fields):
    edit(usual(tmp_path) / "data/action/.zarray", **fields)
    (tmp_path / "data/action/0.0").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    error = refusal(tmp_path, features={"action": "action"})
    assert error.kind == "unsupported" and "'pickle' is not one that framefeed runs" in error.cause
    assert len(read(tmp_path, features={})) == 8 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("version", "fields", "kind", "said"),
    [
        (2, {"shape": [9, 16, 24, 3]}, "wrong_length", "has 9 rows, but meta/episode_ends ends at 8"),
        (2, {"chunks": [4, 0, 24, 3]}, "bad_metadata", "chunks"),
        (2, {"chunks": [4, 16]}, "bad_metadata", "numbers of axes"),
        (2, {"fill_value": "much"}, "bad_metadata", "much"),
        (2, {"dimension_separator": "/../"}, "bad_metadata", "dimension_separator"),
        (2, {"chunks": [1 << 40, 16, 24, 3]}, "too_large", "decoded together"),
        (2, {"shape": [8, 1 << 40, 24, 3]}, "too_large", "chunks across a row"),
        (2, {"shape": [8, 9000, 9000, 3], "chunks": [1, 9000, 9000, 3]}, "too_large", "pixels"),
        (2, {"chunks": [2, 16, 24, 3]}, "damaged", "where its shape calls for 2,304"),
        (2, {"compressor": None}, "damaged", "where its shape calls for 4,608"),
        (2, {"filters": [{"id": "delta", "dtype": "S99999999"}]}, "unsupported", "not numbers"),
        (2, {"filters": [{"id": "delta"}]}, "unsupported", "wrong options"),
        (2, {"compressor": {"id": "imagecodecs_jpeg", "tables": "AA=="}}, "unsupported", "'tables'"),
        (2, {"compressor": {"id": "imagecodecs_png"}, "order": "F"}, "unsupported", "C order"),
        (3, {"storage_transformers": [{"name": "a"}]}, "unsupported", "storage_transformers"),
        (3, {"novel": {"must_understand": True}}, "unsupported", "novel"),
        (3, {"chunk_grid": {"name": "rectilinear"}}, "unsupported", "rectilinear"),
        (3, {"codecs": [{"name": "zfp"}]}, "unsupported", "zfp"),
        (3, {"codecs": ["bytes", {"name": "numcodecs.pickle"}]}, "unsupported", "pickle"),
        (
            3,
            {"codecs": [{"name": "transpose", "configuration": {"order": [0]}}]},
            "bad_metadata",
            "each axis",
        ),
    ],
)
def test_wrong_metadata(tmp_path, version, fields, kind, said):
    edit(
        usual(tmp_path, version=version) / "data/img" / (".zarray" if version == 2 else "zarr.json"), **fields
    )
    error = refusal(tmp_path)
    assert error.kind == kind and said in error.cause and error.file.startswith(f"{tmp_path}/data/img")


@pytest.mark.parametrize(
    ("ends", "said"),
    [
        ([5, 4, 8], "episode 1 ends before it begins"),
        ([-1, 8], "episode 0 ends before it begins"),
        ([4.0, 8.0], "not a list of whole numbers"),
        ([4, 1 << 40], "past the limit"),
        ([4, 7], "has 8 rows"),
    ],
)
def test_wrong_episode_ends(tmp_path, ends, said):
    error = refusal(write_store(tmp_path, {"action": ACTIONS}, ends))
    assert said in error.cause and "meta/episode_ends" in error.cause


def test_an_absent_chunk_of_the_ends_joins_no_episodes(tmp_path):
    with opened(write_store(tmp_path, {"action": ACTIONS}, [8]), "a") as root:
        root.create_array("meta/episode_ends", data=np.array([2, 4, 6, 8]), chunks=(2,), overwrite=True)
    (tmp_path / "meta/episode_ends/0").unlink()
    assert "meta/episode_ends/0" in refusal(tmp_path).cause


def test_what_is_no_replay_buffer(tmp_path):
    usual(tmp_path / "two/a.zarr"), usual(tmp_path / "two/b.zarr")
    assert (
        "holds several stores"
        in refusal(shutil.make_archive(tmp_path / "two", "zip", tmp_path / "two")).cause
    )
    assert "it has no array meta/episode_ends" in refusal(tmp_path / "two/a.zarr/data").cause
    assert refusal(tmp_path / "absent").kind == refusal(tmp_path / "absent.zarr.zip").kind == "missing_file"
    (tmp_path / "a.zarr.zip").write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refusal(tmp_path / "a.zarr.zip").remedy
    with pytest.raises(TypeError):
        ff.ZarrDataset(3)


def test_links_are_followed_and_a_circle_of_them_is_refused(tmp_path):
    (usual(tmp_path / "a") / "data/img").rename(tmp_path / "elsewhere")
    (tmp_path / "a/data/img").symlink_to(tmp_path / "elsewhere")
    assert np.array_equal(read(tmp_path / "a")[7]["img"], PICTURES[7])
    for name in "xy":
        (tmp_path / "a/data" / name).symlink_to(".")
    assert refusal(tmp_path / "a").kind == "too_large"


def test_a_listed_path_cannot_leave_the_store(tmp_path):
    with zipfile.ZipFile(usual(tmp_path / "a.zip"), "a") as file:
        file.writestr("data/../.zarray", "{}")
    assert refusal(tmp_path / "a.zip").kind == "bad_path"


@pytest.mark.parametrize("name", ["blosc", "zstd", "zlib", "gzip", "lz4", "bz2", "lzma"])
@pytest.mark.parametrize("harm", ["cut", "long", "short"])
def test_a_chunk_of_the_wrong_length(tmp_path, name, harm):
    codec = numcodecs.get_codec({"id": name})
    chunk = usual(tmp_path, compressors=codec) / "data/img/1.0.0.0"
    other = bytes(1 << 20 if harm == "long" else 4000)
    chunk.write_bytes(chunk.read_bytes()[:-3] if harm == "cut" else codec.encode(other))
    error = refusal(tmp_path)
    assert (error.kind, error.file, error.episode) == ("damaged", str(chunk), 1)


@pytest.mark.parametrize("name", ["Jpegxl", "Jpeg2k", "Jpeg", "Png"])
@pytest.mark.parametrize("harm", ["cut", "turned"])
def test_an_image_that_is_cut_or_of_another_shape(tmp_path, name, harm):
    chunk = (
        usual(tmp_path, img={"chunks": (1, 16, 24, 3), "compressors": image_codec(name)}) / "data/img/5.0.0.0"
    )
    data = chunk.read_bytes()
    chunk.write_bytes(data[:-40] if harm == "cut" else image_codec(name).encode(paint(5, (24, 16))))
    error = refusal(tmp_path)
    assert (error.kind, error.file) == ("damaged", str(chunk))


def test_a_jpeg_2000_that_declares_a_huge_picture_is_not_decoded(tmp_path):
    usual(tmp_path, img={"chunks": (1, 16, 24, 3), "compressors": image_codec("Jpeg2k")})
    data = bytearray((chunk := tmp_path / "data/img/0.0.0.0").read_bytes())
    struct.pack_into(">II", data, data.index(b"\xff\x4f\xff\x51") + 8, 60_000, 60_000)
    chunk.write_bytes(data)
    assert "60000x60000" in refusal(tmp_path).cause


def test_blosc_blocks_in_any_order_and_with_wrong_offsets(tmp_path):
    chunk = usual(tmp_path, compressors=blosc(2, "zstd", 0, 1536)) / "data/img/0.0.0.0"
    data = chunk.read_bytes()
    a, b, c = struct.unpack_from("<3I", data, 16)
    offsets = struct.pack("<3I", a + len(data) - b, a + len(data) - c, a)
    chunk.write_bytes(data[:16] + offsets + data[c:] + data[b:c] + data[a:b])
    assert np.array_equal([item["img"] for item in read(tmp_path)], PICTURES)
    for wrong in ((a, a, c), (4, b, c), (a, b, len(data))):
        chunk.write_bytes(data[:16] + struct.pack("<3I", *wrong) + data[a:])
        assert "offsets of its Blosc blocks" in refusal(tmp_path).cause


def test_a_shards_index_is_verified(tmp_path):
    shard = usual(tmp_path, version=3, rows=2, shard_rows=4) / "data/img/c/0/0/0/0"
    data = shard.read_bytes()
    shard.write_bytes(data[:-36] + data[-20:-4] + data[-36:-20] + data[-4:])
    assert "checksum" in refusal(tmp_path).cause
    shard.write_bytes(data[-36:])
    assert "past its end" in refusal(tmp_path).cause


def test_damaged_zip_files(tmp_path):
    path = usual(tmp_path / "a.zip", rows=1, compressors=None)
    data = path.read_bytes()
    at = data.index(PICTURES[5].tobytes())
    path.write_bytes(data[:at] + b"\xff" + data[at + 1 :])
    assert "img/5.0.0.0: it does not match its checksum" in refusal(path).cause
    path.write_bytes(data.replace(b"img/5.0.0.0", b"img/6.0.0.0", 1))
    assert "img/5.0.0.0: its header" in refusal(path).cause
    path.write_bytes(data[:-30])
    assert refusal(path).kind == "cut_short"
    path.write_bytes(data)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_BZIP2) as file, pytest.warns(UserWarning, match="Duplicate"):
        file.writestr("data/img/5.0.0.0", PICTURES[5].tobytes())
    assert refusal(path).kind == "unsupported"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A folder of small stores, and the names of the files that their parsers read."""
    top = tmp_path_factory.mktemp("sound")
    usual(top / "2", compressors=blosc(2, "zstd", 2, 1000))
    usual(top / "3", version=3, rows=2, shard_rows=4)
    usual(top / "z.zip", compressors=None, rows=1)
    names = "2/data/img/.zarray 2/data/img/0.0.0.0 3/data/img/zarr.json 3/data/img/c/1/0/0/0 z.zip"
    return top, names.split()


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_damage_gives_samples_or_our_error(sound, data):
    top, name = sound[0], data.draw(st.sampled_from(sound[1]))
    before = (top / name).read_bytes()
    at = data.draw(st.integers(-min(1500, len(before)), 100)) % len(before)
    (top / name).write_bytes(
        before[:at] + data.draw(st.binary(max_size=4)) + before[at + data.draw(st.integers(0, 4)) :]
    )
    try:
        with suppress(ff.FramefeedError):
            items = read(top / name.partition("/")[0], cameras=["img"])
            # Only a zip file has a checksum of everything.
            assert name != "z.zip" or np.array_equal([item["img"] for item in items], PICTURES)
    finally:
        (top / name).write_bytes(before)
