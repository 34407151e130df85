"""`RLDSDataset` beside TensorFlow Datasets, the format's own library. Run `make test-tensorflow`."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import framefeed as ff
from support.media import paint, painted_numbers
from support.tfds import flattened, tf, tfds, write_with_tfds

F = tfds.features
SIZE, LENGTHS = (50, 74), (3, 1, 4, 2, 3)
PLAIN = {"array_type": "numpy", "return_uint8": True, "channels_last": True, "depth_output_unit": "m"}


@tfds.decode.make_decoder()
def accurately(data, feature):
    return tf.cond(
        tf.io.is_jpeg(data),
        lambda: tf.io.decode_jpeg(data, feature.shape[-1], dct_method="INTEGER_ACCURATE"),
        lambda: feature.decode_example(data),
    )


def by_tfds(folder, split, decoders=None):
    """Each episode in the order of the shards, by path, with a list of its steps under "steps"."""
    builder, in_order = tfds.builder_from_directory(folder), tfds.ReadConfig(interleave_cycle_length=1)
    episodes = builder.as_dataset(split, decoders=decoders and {"steps": decoders}, read_config=in_order)
    return [
        flattened(each) | {"steps": list(map(flattened, each["steps"]))} for each in tfds.as_numpy(episodes)
    ]


def assert_same(ours, theirs, path):
    if isinstance(theirs, bytes):
        assert ours.encode(errors="surrogateescape") == theirs, path
    elif theirs.dtype == object:
        assert [each.encode() for each in ours] == theirs.tolist(), path
    else:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), path
        assert np.array_equal(ours, theirs, equal_nan=True), path


def assert_same_episodes(dataset, episodes):
    assert dataset.meta.episodes["length"] == [len(each["steps"]) for each in episodes]
    for path in episodes[0].keys() - {"steps"}:
        theirs = [
            each[path].decode() if type(each[path]) is bytes else each[path].tolist() for each in episodes
        ]
        assert dataset.meta.episodes[path] == theirs, path


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_sample_of_bridge(data, split):
    folder = data / "rlds/octo_bridge"
    dataset = ff.RLDSDataset(folder, split, **PLAIN)
    episodes = by_tfds(folder, split, {"observation": {f"image_{n}": accurately() for n in range(4)}})
    assert_same_episodes(dataset, episodes)
    steps = [step for each in episodes for step in each["steps"]]
    order = np.random.default_rng(0).permutation(250).tolist()
    for number, item in zip(order, dataset.__getitems__(order), strict=True):
        for path, theirs in steps[number].items():
            assert_same(item["task" if path == "language_instruction" else path], theirs, path)
    assert len(steps) == len(dataset) == 250


def pillows(picture, mode, kind, **options):
    Image.fromarray(picture).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned_by_a_tag(picture):
    """TensorFlow heeds no Exif tag."""
    exif = Image.Exif()
    exif[274] = 3
    return pillows(picture, "RGB", "JPEG", exif=exif)


def image(channels=3, **options):
    return F.Image(shape=(*SIZE, channels), **options)


# Each feature, and its value from a painted picture. TFDS stores a file that it is given as it is.
PICTURES = {
    "jpeg": (image(encoding_format="jpeg"), lambda picture: picture),
    "png": (image(), lambda picture: picture),
    "any_size": (F.Image(), lambda picture: picture),
    "grey_jpeg": (image(1, encoding_format="jpeg"), lambda picture: picture[..., :1]),
    "grey_png": (image(1), lambda picture: picture[..., :1]),
    "alpha": (image(4), lambda picture: picture[..., [0, 1, 2, 0]]),
    "palette": (image(), lambda picture: pillows(picture, "P", "PNG")),
    "progressive": (image(), lambda picture: pillows(picture, "RGB", "JPEG", progressive=True)),
    "tagged": (image(), turned_by_a_tag),
}
DEPTH = {
    "millimetres": (image(1, dtype=np.uint16), lambda picture: picture[..., :1] * np.uint16(257)),
    "metres": (image(1, dtype=np.float32), lambda picture: picture[..., :1] / np.float32(97)),
}


def tensor(dtype, *shape, encoding="none"):
    return F.Tensor(shape=shape, dtype=dtype, encoding=encoding)


# Each feature, and its value in a row.
COLUMNS = {
    "row": (F.Scalar(np.int64), lambda row: row),
    "is_first": (F.Scalar(np.bool_), lambda row: row % 2 == 0),
    "label": (F.ClassLabel(names=["a", "b"]), lambda row: "ab"[row % 2]),
    "one": (tensor(np.float32, 1), lambda row: [row / 3]),
    "odd": (tensor(np.float32, 3), lambda row: [np.nan, -np.inf, -row]),
    "rounded": (tensor(np.float64, 2, 2), lambda row: np.full((2, 2), row / 7)),
    "exact": (tensor(np.float64, 2, encoding="bytes"), lambda row: [row / 7, 1e300]),
    "zipped": (tensor(np.int16, 2, 3, encoding="zlib"), lambda row: np.full((2, 3), -row, np.int16)),
    "flags": (tensor(np.bool_, 2, encoding="bytes"), lambda row: [True, row > 3]),
    "small": (tensor(np.int8, 2), lambda row: [-128, row]),
    "bytes": (tensor(np.uint8, 2), lambda row: [255, row]),
    "large": (tensor(np.int64, 2), lambda row: [-(2**63), 2**63 - 1 - row]),
    "points": (tensor(np.float32, None, 2, encoding="zlib"), lambda row: np.full((row + 1, 2), row, "f4")),
    "grid": (tensor(np.int32, None, None, encoding="bytes"), lambda row: np.full((row + 1, 2), row, "i4")),
    "contacts": (F.Sequence(tensor(np.float32, 2)), lambda row: [[row, n] for n in range(row % 3)]),
    "words": (F.Sequence(F.Text()), lambda row: ["ab", "é", ""][: row % 4]),
    "hidden": (tensor(np.str_), lambda row: b"x\x9c\xff" + bytes([row])),
    "language_instruction": (F.Text(), lambda row: ["", "wipe the café's table"][row // 2 % 2]),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    cameras = PICTURES | DEPTH

    def step(row):
        observation = {name: make(paint(row, SIZE)) for name, (_, make) in cameras.items()}
        return {name: make(row) for name, (_, make) in COLUMNS.items()} | {"observation": observation}

    rows = iter(range(sum(LENGTHS)))
    episodes = [
        {"steps": [step(next(rows)) for _ in range(length)], "about": {"path": f"run {n}", "goal": [n, 0.1]}}
        for n, length in enumerate(LENGTHS)
    ]
    steps = {name: feature for name, (feature, _) in COLUMNS.items()}
    steps["observation"] = {name: feature for name, (feature, _) in cameras.items()}
    features = {"steps": F.Dataset(steps), "about": {"path": F.Text(), "goal": tensor(np.float32, 2)}}
    return write_with_tfds(
        tmp_path_factory.mktemp("written"), features, {"train": episodes, "test": episodes[2:3]}, 2
    )


@pytest.fixture(scope="module")
def episodes(written):
    return by_tfds(written, "train", {"observation": {name: accurately() for name in PICTURES}})


@pytest.fixture(scope="module")
def steps(episodes):
    return [step for each in episodes for step in each["steps"]]


def test_episodes_and_splits(written, episodes):
    assert_same_episodes(ff.RLDSDataset(written, **PLAIN), episodes)
    assert ff.RLDSDataset(written, "test", **PLAIN).column("row").tolist() == [4, 5, 6, 7]
    assert ff.check(written, decode=True).safe_episodes == list(range(len(LENGTHS)))


def test_the_remedy_for_a_legacy_description(written, tmp_path):
    folder = shutil.copytree(written, tmp_path / "set")
    (folder / "features.json").write_text(json.dumps(F.FeatureConnector.from_config(folder).to_json()))
    with pytest.raises(ff.FramefeedError, match="legacy form") as caught:
        ff.RLDSDataset(folder, **PLAIN)
    exec(caught.value.remedy.split("`")[1], {"tfds": tfds, "FOLDER": str(folder)})
    assert ff.RLDSDataset(folder, **PLAIN).column("row").tolist() == list(range(sum(LENGTHS)))


@pytest.mark.parametrize("path", COLUMNS)
def test_columns(written, steps, path):
    items = ff.RLDSDataset(written, cameras=[], features={"ours": path}, **PLAIN)[:]
    for item, step in zip(items, steps, strict=True):
        assert_same(item["ours"], step[path], path)
        assert_same(item["task"], step["language_instruction"], "task")


@pytest.mark.parametrize("name", PICTURES)
def test_painted_frames_under_a_shuffle(written, steps, name):
    dataset, rows = ff.RLDSDataset(written, cameras={"ours": f"observation/{name}"}, **PLAIN), []
    for batch in dataset.to_dataloader(4, shuffle=True):
        assert painted_numbers(batch["ours"].transpose(0, 3, 1, 2)) == batch["row"].tolist()
        for row, ours in zip(batch["row"].tolist(), batch["ours"]):
            theirs = steps[row][f"observation/{name}"]
            assert_same(ours, theirs[..., [0, 1, 2] if theirs.shape[2] > 2 else [0, 0, 0]], name)
            rows.append(row)
    assert sorted(rows) == list(range(len(steps))) != rows


@pytest.mark.parametrize(("name", "unit"), [("millimetres", "mm"), ("metres", "m")])
def test_depth_in_its_stored_unit(written, steps, name, unit):
    path = f"observation/{name}"
    items = ff.RLDSDataset(written, cameras=[path], **PLAIN | {"depth_output_unit": unit})[:]
    assert np.array_equal([item[path] for item in items], [step[path] for step in steps])
