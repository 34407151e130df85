"""Images in Parquet that outgrow memory: each is read by itself once its row group has been."""

# ruff: noqa: F811

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framefeed.columns import images
from framefeed.columns.image_ranges import ImageRanges, find_ranges
from framefeed.process import ProcessLocal
from support.datasets import edit_column, make_dataset
from support.loading import read
from support.remote import isolated, serve  # noqa: F401

Image = pytest.importorskip("PIL.Image")
ROWS = "data/chunk-000/file-000.parquet"


def rebuilt(values, stored):
    record = np.frombuffer(b"".join(find_ranges(pa.array(values, pa.binary()), stored, 100)), np.uint8)
    places, file = [ImageRanges(record, row) for row in range(len(values))], bytes(100) + stored
    return [bytes(each.image([file[at : at + n] for at, n in each.ranges])) for each in places], len(record)


@settings(max_examples=150)
@given(st.data())
def test_whatever_is_stored_each_image_comes_back_exactly(data):
    noise = np.random.default_rng(0).bytes(3000)
    part = st.builds(lambda at, n: noise[at : at + n], st.integers(0, 2900), st.integers(0, 900))
    value = st.lists(part | st.integers(0, 200).map(bytes), max_size=4).map(b"".join)
    values = data.draw(st.lists(value | st.none(), min_size=1, max_size=12))
    values += data.draw(st.lists(st.sampled_from(values), max_size=3))
    stored = b"".join(
        data.draw(st.lists(st.sampled_from([each or b"" for each in values]) | value, max_size=15))
    )
    assert rebuilt(values, stored)[0] == [each or b"" for each in values]


def picture(number):
    return np.random.default_rng(number // 2 * 2 if number < 6 else number).integers(
        0, 256, (48, 64, 3), np.uint8
    )


def encoded(number, kind="PNG"):
    Image.fromarray(picture(number)).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize(
    "options", [{}, {"use_dictionary": False, "write_batch_size": 4, "data_page_size": 9999}]
)
def test_little_of_a_snappy_column_is_kept(kind, options):
    values = [encoded(number, kind) for number in range(100)]
    pq.write_table(pa.table({"a": values}), file := io.BytesIO(), **options)
    found, record_bytes = rebuilt(values, file.getvalue())
    assert found == values and record_bytes < len(values) * (200 if kind == "PNG" else 800)


def noisy(root, compression="snappy"):
    """400 pictures of 9 kB, in row groups of 40."""
    make_dataset(root, lengths=(100,) * 4, videos=(), images=("still",), size=(48, 64), episodes_per_file=4)
    edit_column(
        root / ROWS, "still", lambda rows: [{"bytes": encoded(n), "path": None} for n in range(len(rows))]
    )
    pq.write_table(pq.read_table(root / ROWS), root / ROWS, row_group_size=40, compression=compression)
    return root


@pytest.fixture
def _a_tenth_fits(monkeypatch, in_process):
    monkeypatch.setattr(images, "MAX_GROUP_BYTES", 400_000)
    for name in ("_groups", "_passing"):
        monkeypatch.setattr(images, name, ProcessLocal(getattr(images, name)._factory))


def bytes_in_a_pass(dataset, seed):
    before = dataset.counters.bytes_read
    for batch in dataset.to_dataloader(16, True, seed=seed):
        expected = np.stack([picture(number) for number in batch["index"].tolist()]).transpose(0, 3, 1, 2)
        assert np.array_equal(np.rint(batch["still"] * 255), expected)
    return dataset.counters.bytes_read - before


@pytest.mark.usefixtures("_a_tenth_fits")
@pytest.mark.parametrize(
    ("compression", "is_remote"),
    [("snappy", False), ("snappy", True), ("none", False), ("zstd", False), ("gzip", False)],
)
def test_at_ten_times_the_bound_a_sample_costs_its_own_bytes(tmp_path, serve, compression, is_remote):
    root = noisy(tmp_path / "noisy", compression)
    dataset = read(serve("http", root).url() if is_remote else root, decode_parallelism=1)
    size = 400 * len(encoded(9))
    bytes_in_a_pass(dataset, 0)
    assert bytes_in_a_pass(dataset, 1) < 1.25 * size


@pytest.mark.usefixtures("_a_tenth_fits")
def test_places_are_not_used_for_a_file_that_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("framefeed.storage.records.MIN_SHARED_BYTES", 0)
    before = read(root := noisy(tmp_path))
    bytes_in_a_pass(before, 0)
    assert bytes_in_a_pass(read(root), 0) < 1.1 * 400 * len(encoded(9))
    table = pq.read_table(root / ROWS)
    table = table.drop_columns(["still"]).append_column("still", table["still"][::-1])
    pq.write_table(table, root / ROWS, row_group_size=40)
    assert np.array_equal(np.rint(read(root)[50]["still"] * 255), picture(349).transpose(2, 0, 1))
    with pytest.raises(OSError, match="changed"):
        before[50]
