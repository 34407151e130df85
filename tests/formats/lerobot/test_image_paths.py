"""Image columns that name files, in place of holding them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import framefeed as ff
from support.datasets import make_dataset
from support.loading import checked, read
from support.media import paint, painted_numbers
from support.recordings import image_file
from support.remote import isolated, serve  # noqa: F401

CELL = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def with_paths(root, named=lambda path: path, kind=CELL, step=1, **writing):
    """Move every `step`th image into a file. `named` gives what its row stores, from the relative path."""
    make_dataset(root, lengths=(5, 4), videos=(), images=["cam"])
    (root / "images").mkdir()
    table = pq.read_table(rows := root / "data/chunk-000/file-000.parquet")
    cells = [cell | {"path": "frame.png"} for cell in table["cam"].to_pylist()]
    for row in range(0, len(cells), step):
        (root / f"images/{row}.png").write_bytes(cells[row]["bytes"])
        path = str(named(f"images/{row}.png"))
        cells[row] = {"path": path} if pa.types.is_struct(kind) else path
    table = table.drop_columns(["cam"]).append_column("cam", pa.array(cells, kind))
    pq.write_table(table, rows, row_group_size=4, **writing)
    return root


@pytest.mark.parametrize(
    "options",
    [{}, {"step": 3}, {"kind": pa.string()}, {"kind": pa.struct([CELL[1]])}, {"write_statistics": False}],
)
def test_files_are_read_by_their_paths(tmp_path, options, in_process):
    root = with_paths(tmp_path, **options)
    assert checked(read(root).to_dataloader(9)) == [list(range(9))]
    assert not ff.check(root, decode=True).faults


def test_full_paths_are_read_in_helpers_and_through_a_link_to_the_root(tmp_path):
    root = with_paths(tmp_path / "set", (tmp_path / "set").joinpath)
    (tmp_path / "link").symlink_to(root)
    assert checked(read(tmp_path / "link").to_dataloader(9)) == [list(range(9))]


def test_remote_files_are_read_only_below_the_root(tmp_path, serve, in_process):  # noqa: F811
    root = with_paths(tmp_path / "set", lambda path: f"../set/{path}" if "8" in path else path)
    dataset = read(serve("http", root).url())
    assert checked(dataset.select(range(8)).to_dataloader(8)) == [list(range(8))]
    with pytest.raises(ValueError, match="leaves the dataset's folder"):
        dataset[8]


@pytest.mark.parametrize("named", ["../other.png", "{top}/other.png", "{top}/set2/other.png", "link.png"])
def test_a_file_outside_the_dataset_is_refused(tmp_path, named):
    (tmp_path / "set2").mkdir()
    for path in (tmp_path / "other.png", tmp_path / "set2/other.png"):
        path.write_bytes(image_file(paint(7)))
    root = with_paths(tmp_path / "set", lambda _: named.format(top=tmp_path))
    (root / "link.png").symlink_to(tmp_path / "other.png")
    with pytest.raises(ValueError, match=r"episode 1, camera 'cam'.*outside the dataset's folder") as raised:
        read(root)[6]
    assert raised.value.kind == "bad_path"


def test_the_hubs_cache_may_link_to_its_own_blobs(tmp_path):
    root = with_paths(tmp_path / "snapshots/commit")
    (tmp_path / "blobs").mkdir()
    (root / "images/3.png").symlink_to((root / "images/3.png").rename(tmp_path / "blobs/digest"))
    assert painted_numbers((read(root)[3]["cam"] * 255).round().astype("u1")) == 3


def test_a_changed_or_missing_file_is_never_served_from_the_cache(tmp_path):
    root, options = with_paths(tmp_path / "set"), {"cache": "8MiB", "cache_dir": tmp_path / "cache"}
    read(root, **options)[:]
    (root / "images/2.png").write_bytes(image_file(paint(77)))
    (root / "images/6.png").unlink()
    again = read(root, **options)
    again[1]
    assert again.counters.packets_decoded == 0
    assert painted_numbers((again[2]["cam"] * 255).round().astype("u1")) == 77
    with pytest.raises(FileNotFoundError, match=r"episode 1, camera 'cam'.*6\.png"):
        again[6]
    assert ff.check(root).unsafe_episodes == [1]
