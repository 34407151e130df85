"""The ways in which HDF5 stores an array, each against h5py; the stored index; and bad files."""

import os
import pickle
import struct
import sys
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import framefeed as ff
from framefeed.formats.hdf5 import heap, library
from framefeed.formats.hdf5.index import file_index
from framefeed.storage.locations import open_source
from framefeed.storage.source import Access
from support.hdf5 import actions, padded, painted, variable, write_aloha, write_hdf5, write_libero
from support.media import painted_numbers
from support.recordings import image_file
from support.remote import isolated, serve  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process")
TOP = "observations/images/top"
PICTURES = painted(0, 7, (16, 24))
FILES = list(map(image_file, PICTURES))
FILTERS = [{}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True}]
H5PY_FILTERS = [{"compression": "lzf"}, {"shuffle": True}, {"compression": "gzip", "fletcher32": True}]


def opened(files, **options):
    return ff.HDF5Dataset(files, array_type="numpy", return_uint8=True, channels_last=True, **options)


def stacked(dataset, key, rows=None):
    return np.stack([item[key] for item in dataset.__getitems__(rows or list(range(len(dataset))))])


def refusal(read, kind, match):
    with pytest.raises(ff.FramefeedError, match=match) as caught:
        read()
    assert caught.value.kind == kind and caught.value.remedy and caught.value.file in str(caught.value)
    return caught.value


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


@settings(max_examples=30, phases=[Phase.generate])
@given(data=st.data())
def test_any_chunking_equals_what_was_written(tmp_path_factory, data):
    def stored(array):
        chunks = data.draw(st.none() | st.tuples(*(st.integers(1, side + 2) for side in array.shape)))
        filters = data.draw(st.sampled_from(FILTERS + H5PY_FILTERS))
        limits = (st.none() | st.just(side + 2) for side in array.shape)
        return {
            "data": array,
            "chunks": chunks,
            "maxshape": chunks and data.draw(st.tuples(*limits)),
            **filters,
        }

    random = np.random.default_rng(0)
    colour = random.integers(0, 256, (5, 6, 7, 3), np.uint8)
    depth = random.integers(0, 2000, (5, 6, 7)).astype(
        data.draw(st.sampled_from(["<u2", ">u2", "<i2", "<f2"]))
    )
    state = random.integers(0, 2, (5, 4)).astype(data.draw(st.sampled_from(["?", "i1", ">i4", "<f2", ">f8"])))
    is_first = data.draw(st.booleans())
    arrays = {"rgb": colour.transpose(0, 3, 1, 2) if is_first else colour, "depth": depth, "state": state}
    options = data.draw(st.sampled_from([{}, {"libver": "latest"}, {"userblock_size": 1024}]))
    path = tmp_path_factory.mktemp("any") / "a.h5"
    dataset = opened(write_hdf5(path, {key: stored(each) for key, each in arrays.items()}, **options))
    in_mm = depth.astype("f4") * (1000 if depth.dtype.kind == "f" else 1)
    for _ in range(2):  # A chunk is inflated whole only at first.
        rows = data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=4))
        assert np.array_equal(stacked(dataset, "rgb", rows), colour[rows])
        assert np.array_equal(stacked(dataset, "depth", rows)[..., 0], in_mm[rows])
        assert np.array_equal(stacked(dataset, "state", rows), state[rows])


@pytest.mark.parametrize("options", [{}, {"libver": "latest", "userblock_size": 512}], ids=["old", "new"])
@pytest.mark.parametrize(
    "stored",
    [
        padded(FILES),
        padded(FILES) | {"chunks": None},
        padded(FILES) | {"chunks": (3, 100)},
        padded(FILES) | {"chunks": (3, 100), "compression": "gzip"},
        padded(FILES) | {"compression": "lzf"},
        {"data": np.array(FILES)},
        {"data": np.array(FILES), "compression": "gzip", "shuffle": True},
        {"data": np.array(FILES).view(f"V{max(map(len, FILES))}")},
        variable(FILES),
        variable(FILES, chunks=(2,), compression="gzip"),
        variable(FILES, compression="lzf"),
    ],
)
def test_any_storage_of_image_files(tmp_path, stored, options):
    dataset = opened(write_hdf5(tmp_path / "a.h5", {"cam": stored}, **options))
    assert np.array_equal(stacked(dataset, "cam", [6, 0, 3, 4]), PICTURES[[6, 0, 3, 4]])


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.integers(0, 6), st.sampled_from([0, 5, 3000, 30000, 70000])), min_size=7, max_size=24
    )
)
def test_rows_of_any_size_that_were_written_in_any_order(tmp_path_factory, writes):
    """Rewriting a row moves objects about in the heap."""
    with h5py.File(path := tmp_path_factory.mktemp("heap") / "a.h5", "w") as file:
        cameras = [file.create_dataset(name, **variable(FILES)) for name in "ab"]
        for row, spare in writes:
            for camera in cameras:
                camera[row] = np.frombuffer(FILES[row] + bytes(spare), np.uint8)
    assert np.array_equal(stacked(opened(path), "b"), PICTURES)


@given(st.binary(max_size=200), st.integers(0, 300))
def test_any_bytes_as_a_heap_give_parts_of_themselves(data, size):
    data = b"GCOL\1\0\0\0" + struct.pack("<Q", size) + data
    assert sum(len(each) + 16 for each in heap.heap_objects(data).values()) <= min(size, len(data))


def test_what_only_h5py_can_read(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        compact, narrow = h5py.h5p.create(h5py.h5p.DATASET_CREATE), h5py.h5t.STD_I16LE.copy()
        compact.set_layout(h5py.h5d.COMPACT)
        narrow.set_precision(12)
        file.create_dataset("compact", data=PICTURES, dcpl=compact)
        file.create_dataset("narrow", data=-np.arange(7), dtype=h5py.Datatype(narrow))
        file.create_dataset("scaled", data=np.arange(7) + 1000, scaleoffset=0)
        file["compound"] = np.zeros(7, [("a", "f4"), ("b", "i4")])
        backwards = h5py.VirtualLayout(PICTURES.shape, "u1")
        for row in range(7):
            backwards[row] = h5py.VirtualSource(".", "compact", PICTURES.shape, "u1")[6 - row]
        file.create_virtual_dataset("virtual", backwards)
    dataset = pickle.loads(pickle.dumps(opened(path)))
    assert np.array_equal(stacked(dataset, "compact"), PICTURES) and "compound" not in dataset[0]
    assert np.array_equal(stacked(dataset, "virtual"), PICTURES[::-1])
    assert (dataset[3]["narrow"], dataset[3]["scaled"]) == (-3, 1003)


@pytest.mark.parametrize("fault", ["unmapped", "unwritten", "absent", "itself"])
def test_a_virtual_camera_gives_no_black_frames(tmp_path, fault):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["first"] = PICTURES[:3]
        file.create_dataset("unwritten", PICTURES[3:].shape, "u1", chunks=(1, 16, 24, 3))[0] = PICTURES[3]
        layout = h5py.VirtualLayout(PICTURES.shape, "u1")
        layout[:3] = h5py.VirtualSource(".", "/first", PICTURES[:3].shape, "u1")
        if fault != "unmapped":
            layout[3:] = h5py.VirtualSource(
                ".", "ep0/cam" if fault == "itself" else fault, (4, 16, 24, 3), "u1"
            )
        file.create_virtual_dataset("ep0/cam", layout)
    if fault == "itself":
        refusal(lambda: opened(path), "bad_path", "'ep0/cam' maps itself")
    else:
        assert np.array_equal(stacked(opened(path), "cam", [0, 1, 2]), PICTURES[:3])
        refusal(lambda: opened(path)[5], "missing_frames", "has only its fill value in row 5")


def test_a_filter_that_h5py_lacks_is_named(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        options = {"chunks": PICTURES.shape, "compression": 40000, "allow_unknown_filter": True}
        file.create_dataset("cam", PICTURES.shape, "u1", **options).id.write_direct_chunk((0,) * 4, b"packed")
    refusal(lambda: opened(path)[0], "unsupported", "filter number 40000.*pip install hdf5plugin")


def test_a_chunk_that_skipped_its_filter(tmp_path):
    path = write_hdf5(
        tmp_path / "a.h5", {"cam": {"data": 0 * PICTURES, "chunks": PICTURES.shape, **FILTERS[1]}}
    )
    with h5py.File(path, "a") as file:
        file["cam"].id.write_direct_chunk((0,) * 4, PICTURES.tobytes(), filter_mask=1)
    assert np.array_equal(stacked(opened(path), "cam"), PICTURES)


def test_links_within_the_file_are_followed(tmp_path):
    arrays = {"ep0/cam": PICTURES, "ep0/again": h5py.SoftLink("/ep0/cam"), "ep1": h5py.SoftLink("/ep0")}
    path = write_hdf5(tmp_path / "a.h5", arrays | {"ep0/back": h5py.SoftLink("/")})
    with h5py.File(path, "a") as file:
        file["ep2"] = file["ep0"]
    assert np.array_equal(stacked(opened(path), "again"), np.tile(PICTURES, (3, 1, 1, 1)))


@pytest.mark.parametrize("target", ["/ep9", "/gone/ep9", "/ep1"])
def test_a_link_that_leads_nowhere_is_left_out(tmp_path, target):
    path = write_hdf5(tmp_path / "a.h5", {"ep0/cam": PICTURES, "ep1": h5py.SoftLink(target)})
    assert np.array_equal(stacked(opened(path), "cam"), PICTURES)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_arrays_that_grow_along_another_axis_than_time(tmp_path, libver):
    rows = padded(FILES)["data"]
    with h5py.File(path := tmp_path / "a.h5", "w", libver=libver) as file:
        file.create_dataset("files", data=rows, chunks=(1, 64), maxshape=(7, None))
        stored = {"chunks": (2, 8, 8, 3), "maxshape": (7, 16, None, 3)}
        file.create_dataset("pixels", data=PICTURES, **stored)
        file.create_dataset("cut", PICTURES.shape, "u1", **stored)[:2] = PICTURES[:2]
        file.create_dataset("state", (7, 7), "f4", chunks=(1, 1), maxshape=(7, None))[:, 0] = range(7)
    dataset = opened(path, cameras=["files", "pixels"])
    assert all(np.array_equal(stacked(dataset, key), PICTURES) for key in ("files", "pixels"))
    assert stacked(dataset, "state").tolist() == [[row] + [0] * 6 for row in range(7)]
    refusal(lambda: opened(path, cameras=["cut"])[6], "missing_frames", "'cut' has parts that were never")


def test_a_slab_is_read_once_and_held_for_later_batches(tmp_path):
    stored = {"data": painted(0, 64), "chunks": (16, 32, 48, 1), "compression": "gzip"}
    dataset, reads = opened(write_hdf5(tmp_path / "a.h5", {"cam": stored})), {}
    for look_ahead in (0, "8MiB"):
        before = dataset.counters.bytes_read
        batches = dataset.to_dataloader(2, shuffle=True, look_ahead=look_ahead)
        numbers = [painted_numbers(batch["cam"].transpose(0, 3, 1, 2)) for batch in batches]
        assert sorted(np.ravel(numbers)) == painted_numbers(stored["data"].transpose(0, 3, 1, 2))
        reads[look_ahead] = dataset.counters.bytes_read - before
    before = dataset.counters.bytes_read
    dataset[:]
    assert reads["8MiB"] < reads[0] / 3 and dataset.counters.bytes_read - before < os.path.getsize(
        tmp_path / "a.h5"
    )


def test_a_second_opening_and_a_pickle_need_no_h5py(tmp_path, monkeypatch):
    arrays = {"raw": PICTURES, "gzip": {"data": PICTURES, **FILTERS[2]}, "files": variable(FILES)}
    arrays |= {"action": {"data": actions(0, 7), **FILTERS[2]}, "flag": np.ones(7, bool), "task": ["a"] * 7}
    first = opened(path := write_hdf5(tmp_path / "a.h5", arrays))
    monkeypatch.setitem(sys.modules, "h5py", None)
    second = opened(path)
    monkeypatch.setenv("FRAMEFEED_CACHE_HOME", os.devnull)
    for dataset in (second, pickle.loads(pickle.dumps(first))):
        assert all(np.array_equal(stacked(dataset, key), PICTURES) for key in ("raw", "gzip", "files"))
        assert np.array_equal(stacked(dataset, "action"), actions(0, 7)) and dataset[0]["task"] == "a"
    with pytest.raises(RuntimeError, match=r"a.h5 is an HDF5 file.*pip install 'framefeed\[hdf5\]'"):
        opened(path)


def test_a_stale_or_damaged_index_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEFEED_CACHE_HOME", str(tmp_path / "home"))
    opened(path := write_aloha(tmp_path / "a.h5", 0, 3))
    (stored,) = (tmp_path / "home/indexes/hdf5-v3").iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    assert np.array_equal(stacked(opened(path), TOP), painted(0, 3))
    assert np.array_equal(stacked(opened(write_aloha(path, 1, 4)), TOP), painted(1, 4))


def test_remote_files_get_the_same_index_in_few_rounds(tmp_path, serve, monkeypatch):  # noqa: F811
    path = write_libero(tmp_path / "set/a.hdf5", [3] * 30)
    arrays = {"lzf": {"data": painted(0, 7), **H5PY_FILTERS[0]}, "files": variable(FILES), "task": ["a"] * 7}
    write_hdf5(tmp_path / "b.h5", arrays, userblock_size=512)
    served, rounds, fetch = serve("s3", tmp_path), [], library._File.fetch
    monkeypatch.setattr(
        library._File, "fetch", lambda self, wanted: fetch(self, rounds.append(wanted) or wanted)
    )
    remote = open_source(f"{served.base}/set/a.hdf5", Access(storage_options=served.options))
    index = file_index(remote)
    assert 0 < sum(map(bool, rounds)) < 15 and len(index.arrays) == 30 * 7
    assert index == file_index(open_source(path, Access()))
    dataset = opened(f"{served.base}/set", storage_options=served.options)
    assert np.array_equal(dataset[-1]["obs/agentview_rgb"], painted(29, 3)[2])
    dataset = opened(f"{served.base}/b.h5", storage_options=served.options)
    assert np.array_equal(stacked(dataset, "lzf"), painted(0, 7))
    assert np.array_equal(stacked(dataset, "files"), PICTURES)


def test_other_files_are_never_read(tmp_path):
    other = write_hdf5(tmp_path / "other.h5", {"cam": PICTURES})
    virtual = h5py.VirtualLayout(PICTURES.shape, "u1")
    virtual[:] = h5py.VirtualSource(other, "cam", PICTURES.shape, "u1")
    for how, add in {
        "a link to another": lambda file: file.update({"deep/cam": h5py.ExternalLink(other, "cam")}),
        "values in another": lambda file: file.create_dataset(
            "deep/cam", (7,), "u1", external=[(other, 0, 7)]
        ),
        "virtual dataset of other": lambda file: file.create_virtual_dataset("deep/cam", virtual),
    }.items():
        path = write_hdf5(tmp_path / "set/a.h5", {"action": actions(0, 7), "cam": h5py.SoftLink("/deep/cam")})
        with h5py.File(path, "a") as file:
            add(file)
        refusal(lambda: opened(tmp_path / "set"), "bad_path", f"a.h5: '/deep/cam' .*{how}")


@pytest.mark.parametrize(
    "changed, kind, cause",
    [
        ({"cam": PICTURES[:6]}, "wrong_length", "'cam' has a length of 6, but '.*' has 7"),
        ({"state": actions(0, 8)}, "wrong_length", "'state' has a length of 8, but '.*' has 7"),
        ({"state": None}, "missing_column", "'state' is absent"),
        ({"cam": actions(0, 7)}, "bad_column", "'cam' holds no pictures"),
    ],
)
def test_an_episode_that_does_not_fit(tmp_path, changed, kind, cause):
    sound = {"actions": actions(0, 7), "state": actions(1, 7), "cam": PICTURES}
    arrays = {
        f"demo_{n}/{k}": v
        for n, own in enumerate([sound, sound | changed])
        for k, v in own.items()
        if v is not None
    }
    path = write_hdf5(tmp_path / "a.h5", arrays)
    assert refusal(lambda: opened(path), kind, f"a.h5: in 'demo_1', {cause}").episode == 1
    assert len(opened(path, episodes=[0])) == 7
    assert len(opened(path, cameras=[], features={"action": "actions"})) == 14


@pytest.mark.parametrize("filters", [{}, FILTERS[1], H5PY_FILTERS[0]])
def test_pictures_that_were_never_written_are_an_error(tmp_path, filters):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        camera = file.create_dataset("cam", PICTURES.shape, "u1", chunks=(2, 8, 24, 3), **filters)
        camera[:2], camera[2:4, :8], camera[4:] = PICTURES[:2], PICTURES[2:4, :8], PICTURES[4:]
        file.create_dataset("state", (7,), "f4", chunks=(2,), fillvalue=-1, **filters)[4:6] = 3
        file.create_dataset("zeros", (7,), "f4")
        file.create_dataset("absent", PICTURES.shape, "u1")
    dataset = opened(path, cameras=["cam"])
    assert np.array_equal(stacked(dataset, "cam", [1, 4, 6]), PICTURES[[1, 4, 6]])
    assert dataset.column("state").tolist() == [-1] * 4 + [3, 3, -1] and not dataset.column("zeros").any()
    error = refusal(lambda: dataset[3], "missing_frames", "'cam' has no data for row 3")
    assert (error.episode, error.camera) == (0, "cam")
    assert [(fault.kind, fault.camera) for fault in ff.check(path).faults] == [
        ("missing_frames", key) for key in ("absent", "cam")
    ]


@pytest.mark.parametrize("harm", ["checksum", "short", "long", "noise"])
def test_a_damaged_chunk_costs_its_slab(tmp_path, harm):
    path = write_hdf5(tmp_path / "a.h5", {"cam": {"data": PICTURES, "chunks": (4, 16, 24, 3), **FILTERS[1]}})
    sound = PICTURES[:4].tobytes()
    packed = {"checksum": zlib.compress(sound)[:-1] + b"?", "short": zlib.compress(sound[:-1])}
    packed |= {"long": zlib.compress(bytes(1 << 20)), "noise": sound}
    with h5py.File(path, "a") as file:
        file["cam"].id.write_direct_chunk((0,) * 4, packed[harm])
    dataset = opened(path)
    for _ in range(2):
        refusal(lambda: dataset[0], "damaged", "episode 0, camera 'cam': .*a.h5: 'cam' has a .*chunk")
    with pytest.warns(UserWarning):
        kept = [batch["cam"] for batch in dataset.to_dataloader(7, on_error="skip")]
    assert np.array_equal(np.concatenate(kept), PICTURES[4:])


@pytest.mark.parametrize("store", [padded, variable])
def test_a_damaged_first_image_leaves_it_a_camera(tmp_path, store):
    dataset = opened(write_hdf5(tmp_path / "a.h5", {"cam": store([b"", FILES[1][:-30], *FILES[2:]])}))
    for row in (0, 1):
        refusal(lambda row=row: dataset[row], "damaged", f"a.h5:cam, frame {row} cannot be decoded")
    assert np.array_equal(dataset[2]["cam"], PICTURES[2])


@pytest.mark.parametrize(
    "place, value, kind",
    [
        (0, 99, "damaged"),
        (0, 1 << 31, "too_large"),
        (4, 8, "damaged"),
        (8, 9, "cut_short"),
        (12, 99, "damaged"),
    ],
)
def test_a_wrong_pointer_into_the_heap(tmp_path, place, value, kind):
    with h5py.File(path := write_hdf5(tmp_path / "a.h5", {"cam": variable(FILES)})) as file:
        offset = file["cam"].id.get_offset()
    overwrite(path, offset + 16 + place, struct.pack("<I", value))
    refusal(lambda: opened(path)[1], kind, "a.h5: 'cam' has")


@pytest.mark.parametrize("head", [bytes(16), struct.pack("<H6xQ", 1, 2**64 - 16)])
def test_a_heap_at_which_h5py_would_hang(tmp_path, head):
    path = write_hdf5(tmp_path / "a.h5", {"action": actions(0, 2)}, {"/": {"task": "wave"}})
    overwrite(path, path.read_bytes().index(b"GCOL") + 16, head)
    refusal(lambda: opened(path), "damaged", "a.h5: its heap at byte .* is damaged")


def test_files_that_cannot_be_opened(tmp_path):
    data = write_aloha(tmp_path / "a.h5").read_bytes()
    for content, kind, cause in [
        (data[: len(data) // 2], "cut_short", "truncated file"),
        (data[:96] + bytes(len(data) - 96), "damaged", "h5py cannot read it"),
        (b"", "wrong_format", "not an HDF5 file"),
        (b"version https://git-lfs.github.com/spec/v1", "missing_file", "git lfs pull"),
    ]:
        (tmp_path / "a.h5").write_bytes(content)
        refusal(lambda: opened(tmp_path), kind, f"a.h5.*{cause}")
    refusal(lambda: opened(write_hdf5(tmp_path / "a.h5", {"note": "x"})), "wrong_format", "holds no arrays")
    (tmp_path / "a.h5").unlink()
    refusal(lambda: opened(tmp_path), "wrong_format", "no name in it ends in .hdf5")
    refusal(lambda: opened(tmp_path / "a.h5"), "missing_file", "a.h5")
    for wrong in (None, [], [3], {"a.h5"}):
        with pytest.raises(ff.FramefeedError, match=r"files|path"):
            opened(wrong)


@pytest.mark.parametrize(
    "stored",
    [
        {"shape": (1 << 40,), "dtype": "f4", "chunks": (1,)},
        {"shape": (1 << 40,), "dtype": "f4"},
        {"shape": (1 << 20, 1 << 20), "dtype": "f4"},
        {"shape": (1 << 10, 1 << 20), "dtype": "f4"},
        {"shape": (2, 1 << 15, 1 << 15, 3), "dtype": "u1"},
        {"shape": (1 << 14, 128, 128, 3), "dtype": "u1", "chunks": (1 << 14, 8, 8, 1), "compression": "gzip"},
    ],
)
def test_sizes_are_refused_before_they_are_allocated(tmp_path, stored):
    refusal(lambda: opened(write_hdf5(tmp_path / "a.h5", {"x": stored}))[0], "too_large", "a.h5")


def test_groups_that_multiply_are_refused(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w", libver="latest") as file:
        groups = [file.create_group(f"g{n}") for n in range(30)]
        for group, inner in zip(groups, groups[1:]):  # noqa: RUF007
            group["a"] = group["b"] = inner
    refusal(lambda: opened(path), "too_large", "limit of .* paths")


def test_nothing_is_written_into_the_dataset(tmp_path):
    write_aloha(tmp_path / "a.h5")
    with pytest.raises(ValueError, match="cache_dir lies inside"):
        opened(tmp_path, cache_dir=tmp_path / "cache")
    assert os.listdir(tmp_path) == ["a.h5"]
