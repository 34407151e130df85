import io
import json
import shutil
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import framefeed as ff
from framefeed.cli.app import main
from support.media import paint, painted_numbers
from support.recordings import image_file
from support.remote import isolated, serve  # noqa: F401
from support.rlds import (
    TEXT,
    every_kind,
    example,
    image,
    read_shard,
    record,
    sequence,
    tensor,
    write_bridge,
    write_rlds,
)

CAMERA = "observation/image_0"
FIRST, LAST = (f"bridge_dataset-train.tfrecord-0000{n}-of-00002" for n in (0, 1))


def opened(folder, *arguments, **options):
    plain = {"array_type": "numpy", "return_uint8": True, "channels_last": True}
    return ff.RLDSDataset(folder, *arguments, **plain | options)


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def rows_of(items):
    rows = [painted_numbers(item[CAMERA].transpose(2, 0, 1)) for item in items]
    assert [item["action"][0] for item in items] == rows
    return rows


def refusal(folder, *arguments, **options):
    with pytest.raises(ff.FramefeedError) as caught:
        opened(folder, *arguments, **options)[:]
    assert caught.value.remedy
    return caught.value


def edit_json(path, change):
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


@pytest.fixture
def bridge(tmp_path):
    return write_bridge(tmp_path / "bridge")


def test_the_sample_of_bridge_equals_what_protobuf_and_pillow_read(data):
    folder = data / "rlds/octo_bridge"
    dataset = opened(folder, "val", fps=5)
    episodes = read_shard(folder / "bridge_dataset-val.tfrecord-00000-of-00001")
    assert (dataset.num_episodes, len(dataset.meta.camera_keys)) == (25, 4)
    items = dataset[:]
    for key in (key for key in episodes[0] if key.startswith("steps/")):
        path, stored = key.removeprefix("steps/"), [value for each in episodes for value in each[key]]
        if path == "language_instruction":
            assert [item["task"].encode() for item in items] == stored
        else:
            expected = list(map(by_pillow, stored)) if "image" in path else stored
            assert np.array_equal(np.ravel([item[path] for item in items]), np.ravel(expected)), path
    paths = [each["episode_metadata/file_path"][0].decode() for each in episodes]
    assert dataset.meta.episodes["episode_metadata/file_path"] == paths
    assert ff.check(dataset).faults == []


def test_every_way_to_store_a_value(tmp_path):
    steps, episode, values = every_kind()
    unread = {"sound": {"audio": {}}, "deep": sequence(sequence(TEXT)), "clip": sequence(image(4, 4, 3))}
    write_rlds(tmp_path, steps | unread, [[episode]])
    dataset = opened(tmp_path, features={path: path for path in steps})
    for step, item in enumerate(dataset[:]):
        for path, stored in values.items():
            if isinstance(stored[step], str | tuple):
                assert item[path] == stored[step]
            else:
                assert np.array_equal(item[path], stored[step]) and item[path].dtype == stored[step].dtype
    assert set(opened(tmp_path).features) & {*steps, *unread} == steps.keys() - {"note", "words"}
    assert refusal(tmp_path, features={"deep": "deep"}).kind == "missing_column"


def test_depth_grey_and_alpha(tmp_path, capsys):
    random = np.random.default_rng(0)
    millimetres = random.integers(0, 1 << 16, (6, 10), np.uint16)
    metres, rgba = random.random((6, 10, 1), np.float32), random.integers(0, 256, (6, 10, 4), np.uint8)
    steps = {
        "mm": image(6, 10, 1, dtype="uint16"),
        "m": image(6, 10, 1, dtype="float32"),
        "grey": image(6, 10, 1),
        "rgba": image(-1, -1, 4),
        "la": image(6, 10, 2),
    }
    pictures = zip(steps, (millimetres, metres.view(np.uint8), rgba[..., 0], rgba, rgba[..., :2]))
    episode = {path: [image_file(each)] for path, each in pictures} | {"is_first": np.ones(1, bool)}
    write_rlds(tmp_path, steps | {"is_first": tensor("bool")}, [[episode]])
    dataset = opened(tmp_path)
    assert sorted(dataset.meta.depth_keys) == ["m", "mm"] and dataset.meta.shapes["rgba"] == (6, 10, 3)
    item = dataset[0]
    assert np.array_equal(item["mm"][..., 0], millimetres) and np.array_equal(item["m"], metres * 1000)
    assert np.array_equal(opened(tmp_path, depth_output_unit="m")[0]["m"], metres)
    assert np.array_equal(item["grey"], rgba[..., [0, 0, 0]]) and np.array_equal(item["rgba"], rgba[..., :3])
    assert np.array_equal(item["la"], item["grey"]) and main(["info", str(tmp_path)]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "m taken as depth in metres" in said and "mm taken as depth in millimetres" in said
    for path, other in (("mm", "grey"), ("m", "mm"), ("m", "grey"), ("grey", "mm")):
        write_rlds(tmp_path, steps | {"is_first": tensor("bool")}, [[episode | {path: episode[other]}]])
        assert refusal(tmp_path).file.endswith("00000-of-00001")


@pytest.mark.parametrize(("size", "is_bgr"), [((128, 128), True), ((256, 256), False)])
def test_colours_that_are_known_to_be_swapped(tmp_path, size, is_bgr, capsys):
    """A copy of another size has been through OpenVLA's preparation, which corrects the colours."""
    stored, path = paint(5, size), "observation/image"
    steps = {path: image(*size, 3), "is_first": tensor("bool")}
    episode = {path: [image_file(stored)], "is_first": np.ones(1, bool)}
    folder = write_rlds(tmp_path / "set", steps, [[episode]], name="utaustin_mutex")
    swapped = stored[..., ::-1]
    usual = swapped if is_bgr else stored
    for camera, expected in (
        (path, usual),
        (ff.Camera(path, flip="vertical"), usual[::-1]),
        (ff.Camera(path, channels="rgb"), stored),
        (ff.Camera(path, channels="bgr"), swapped),
    ):
        dataset = opened(folder, cameras=[camera], cache="2MiB", cache_dir=tmp_path / "cache")
        assert np.array_equal(dataset[0][path], expected)
    assert main(["info", str(folder)]) == 0
    said = capsys.readouterr().out
    assert "ff.Camera" in said and ("taken as BGR" in said) == is_bgr


def test_features_tasks_and_the_episodes_fields(bridge):
    dataset = opened(
        bridge,
        cameras={"top": CAMERA},
        features={"both": ["observation/state", "action"], "said": "language_instruction"},
        columns=["both", "said", "episode_metadata/file_path"],
        delta_steps={"both": [0, 1]},
    )
    item = dataset[6]
    assert item["both"][:, :3].tolist() == [[-6, 3, 6], [-7, 3.5, 7]] and "timestamp" not in item
    assert (item["said"], item["task"], item["task_index"]) == ("task 1", "task 1", 1)
    assert (item["episode_metadata/file_path"], item["episode_index"], item["frame_index"]) == ("run 1", 1, 1)
    assert dataset.meta.tasks == ["task 0", "task 1"] and dataset.meta.camera_keys == ["top"]
    assert opened(bridge, task="wipe the table")[0]["task"] == "wipe the table"
    assert opened(bridge, task=["a", "b", "c"], episodes=[2, 1])[0]["task"] == "b"
    assert "Did you mean 'language_instruction'" in str(refusal(bridge, task="language_instructions"))


def test_a_task_that_changes_and_an_episode_with_no_steps(tmp_path):
    path = "observation/natural_language_instruction"
    episodes = [{path: list(each), "x": np.zeros(len(each))} for each in ("aab", "", "ba")]
    dataset = opened(write_rlds(tmp_path, {path: tensor("string"), "x": tensor("float32")}, [episodes, []]))
    assert [(item["task"], item["task_index"], item["episode_index"]) for item in dataset[:]] == [
        *(("a", 0, 0), ("a", 0, 0), ("b", 1, 0), ("b", 1, 2), ("a", 0, 2))
    ]
    assert refusal(tmp_path, episodes=[1]).kind == "wrong_length"


def test_only_the_shards_of_the_chosen_episodes_are_opened(bridge):
    (bridge / FIRST).unlink()
    dataset = opened(bridge, episodes=[2])
    assert rows_of(dataset[:]) == [8, 9, 10, 11] and dataset[0]["episode_index"] == 2
    assert dataset.meta.episodes["episode_metadata/file_path"] == ["run 2"]
    assert ff.check(dataset).safe_episodes == [2]
    assert (refusal(bridge).kind, refusal(bridge).file) == ("missing_file", str(bridge / FIRST))
    with pytest.raises(IndexError, match="no episode 3"):
        opened(bridge, episodes=[3])


def test_a_template_and_links(bridge, tmp_path):
    (bridge / "train").mkdir()
    for number, name in enumerate((FIRST, LAST)):
        (bridge / f"train/data-0000{number}").symlink_to(shutil.move(bridge / name, tmp_path))
    template = {"filepathTemplate": "{SPLIT}/data-{SHARD_INDEX}"}
    edit_json(bridge / "dataset_info.json", lambda info: info["splits"][0].update(template))
    assert rows_of(opened(bridge)[:]) == list(range(12))


@pytest.mark.parametrize("is_remote", [False, True])
def test_opening_reads_little_and_a_frame_takes_one_read(tmp_path, is_remote, serve):  # noqa: F811
    """The episodes have DROID's 300 steps, and its three cameras of 20 kB a picture."""
    picture, cameras = image_file(paint(3), "JPEG").ljust(20_000, b"\0"), ["b", "d", "f"]
    steps = dict.fromkeys(cameras, image(64, 96, 3)) | {"language_instruction": TEXT}
    steps |= {f"{group}{n}": tensor("float64", 3) for group in "aceg" for n in range(4)}
    episode = {path: [picture] * 300 if path in cameras else np.zeros((300, 3)) for path in sorted(steps)} | {
        "language_instruction": ["put the marker in the cup on the left"] * 300
    }
    folder = write_rlds(tmp_path / "set", steps, [[episode] * 2])
    size, options = sum(each.stat().st_size for each in folder.iterdir()), {}
    if is_remote:
        served = serve("s3", folder)
        folder, options = served.base, {"storage_options": served.options | {"disk_cache": 0}}
    dataset = opened(folder, **options)
    assert dataset.counters.bytes_read < 0.02 * size
    assert not is_remote or dataset.counters.read_requests <= 3 + 2 * 5
    dataset.column("a0")
    assert dataset.counters.bytes_read < 0.04 * size
    dataset[0]
    reads, bytes_read = dataset.counters.read_requests, dataset.counters.bytes_read
    dataset[150]
    assert (dataset.counters.read_requests - reads, dataset.counters.bytes_read - bytes_read) == (3, 60_000)

    again = opened(folder, features={}, **options)
    # Two JSON files, and the shard. Files as new as these are each checked against the first.
    assert again.counters.read_requests <= (3 + 2 if is_remote else 2)
    again[150]
    assert again.counters.bytes_read < 60_000 + 20_000


def test_a_stored_index_is_not_used_for_another_shard_or_once_damaged(bridge, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEFEED_CACHE_HOME", str(tmp_path / "home"))
    opened(bridge)[:]
    write_bridge(bridge, ((2, 7), (6,)))
    assert rows_of(opened(bridge)[:]) == list(range(15))
    stored = list(tmp_path.glob("home/indexes/rlds-*-v1/*"))
    assert len(stored) == 2 * (2 + 3)
    for path in stored:
        path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    assert rows_of(opened(bridge)[:]) == list(range(15))


def test_check_finds_a_changed_number_by_the_checksum(bridge):
    data = (bridge / FIRST).read_bytes()
    (bridge / FIRST).write_bytes(data.replace(np.float32(6.125).tobytes(), np.float32(7).tobytes()))
    report = ff.check(bridge)
    assert [(each.kind, each.episode, each.file) for each in report.faults] == [
        ("damaged", 1, str(bridge / FIRST))
    ]
    assert "checksum" in report.faults[0].cause and report.safe_episodes == [0, 2]


@pytest.mark.parametrize(
    ("harm", "kind", "said"),
    [
        (lambda data: data[:-1], "cut_short", "within record 1 of 2"),
        (lambda data: b"", "cut_short", "within record 0 of 2"),
        (lambda data: data * 2, "wrong_length", "after the 2 records"),
        (lambda data: b"\1" + data[1:], "damaged", "fails its checksum"),
        (lambda data: record(b"\x0a\xff\xff\x03") * 2, "damaged", "not part of a tf.train.Example"),
        (lambda data: record(b"\xff" * 40) * 2, "damaged", "has no end"),
    ],
)
def test_a_damaged_shard(bridge, harm, kind, said):
    (bridge / FIRST).write_bytes(harm((bridge / FIRST).read_bytes()))
    error = refusal(bridge)
    assert (error.kind, error.file) == (kind, str(bridge / FIRST)) and said in error.cause
    assert "leave 0 to 1 out of episodes=" in error.remedy


@pytest.mark.parametrize(
    ("changes", "kind", "said"),
    [
        ({"rounded": np.zeros((4, 2))}, "wrong_length", "length of 4, but the episode has 3"),
        ({"rounded": np.zeros(5)}, "bad_column", "'steps/rounded' does not fit"),
        ({"rounded": np.zeros(6, int)}, "damaged", "'steps/rounded'"),
        ({"rounded": None}, "missing_column", "lacks it"),
        ({"camera": None}, "missing_column", "lacks it"),
        ({"camera": [image_file(paint(1))] * 2}, "wrong_length", "'steps/camera' has a length of 2"),
        ({"camera": [image_file(paint(1))] * 9}, "wrong_length", "more images than the episode's 3"),
        ({"camera": [b""] * 3}, "damaged", "camera"),
        ({"exact": [bytes(8), bytes(24), bytes(16)]}, "bad_column", "'steps/exact'"),
        ({"zipped": [zlib.compress(bytes(1 << 24))] * 3}, "bad_column", "more than its shape"),
        ({"zipped": [zlib.compress(bytes(16))[:-2]] * 3}, "bad_column", "stops early"),
        ({"contacts/ragged_row_lengths_0": np.array([6, -1, 0])}, "bad_column", "do not add up"),
        ({"pairs/ragged_row_lengths_0": np.array([1, 2, 3])}, "bad_column", "have 2 values"),
        ({"grid/shape": np.array([[1, 2], [2**40, 2**40], [2, 2]])}, "bad_column", "'steps/grid'"),
    ],
)
def test_an_episode_that_does_not_fit_its_features_spoils_no_other(tmp_path, changes, kind, said):
    steps, episode, _ = every_kind()
    steps["camera"], episode["camera"] = image(64, 96, 3), [image_file(paint(1))] * 3
    changed = {path: each for path, each in (episode | changes).items() if each is not None}
    write_rlds(tmp_path, steps, [[episode, changed]])
    error = refusal(tmp_path)
    assert (error.kind, error.episode) == (kind, 1) and said in error.cause and "-00000-of-" in error.file
    assert ff.check(tmp_path, decode=True).safe_episodes == [0] and len(opened(tmp_path)[:3]) == 3


@pytest.mark.parametrize(
    ("change", "kind", "said"),
    [
        ({"name": "val"}, "bad_metadata", "no split 'train'. Pass split= as one of ['val']"),
        ({"filepathTemplate": "../{SHARD_INDEX}"}, "bad_path", "leaves the dataset"),
        ({"filepathTemplate": "/etc/{SHARD_INDEX}"}, "bad_path", "leaves the dataset"),
        ({"filepathTemplate": "{SHARD}"}, "bad_metadata", "SHARD"),
        ({"filepathTemplate": FIRST, "shardLengths": ["2", "2"]}, "bad_metadata", "the same name"),
        ({"shardLengths": ["3", "1"]}, "cut_short", FIRST),
        ({"shardLengths": ["-1", "1"]}, "bad_metadata", "shardLengths"),
        ({"shardLengths": [str(1 << 70)]}, "bad_metadata", "shardLengths"),
        ({"shardLengths": None}, "bad_metadata", "dataset_info.json"),
    ],
)
def test_a_wrong_split(bridge, change, kind, said):
    edit_json(bridge / "dataset_info.json", lambda info: info["splits"][0].update(change))
    error = refusal(bridge, "train")
    assert error.kind == kind and said in str(error)


def test_wrong_descriptions_and_arguments(bridge):
    assert "NAME/VERSION" in refusal(bridge.parent).remedy
    converted = {"fileFormat": "array_record", "alternativeFileFormats": ["tfrecord"]}
    edit_json(bridge / "dataset_info.json", lambda info: info.update(converted))
    assert len(opened(bridge)) == 12
    assert "never written to" in refusal(bridge, cache="2MiB", cache_dir=bridge / "cache").cause
    with pytest.raises(ValueError, match="fps"):
        opened(bridge, delta_timestamps={"action": [0.2]})
    for text, kind in (
        *(("{", "bad_metadata"), ("[" * 10**5, "bad_metadata"), ("{}", "wrong_format")),
        ('{"type": "FeaturesDict", "content": {}}', "unsupported"),
    ):
        (bridge / "features.json").write_text(text)
        assert refusal(bridge).kind == kind and "features.json" in refusal(bridge).cause
    edit_json(bridge / "dataset_info.json", lambda info: info.update(alternativeFileFormats=[]))
    assert refusal(bridge).kind == "unsupported"


@pytest.mark.parametrize("texts", ["a a a", "a a b", "ab ab a", "  ", "a  a", "a a " + "a\n\1a"])
def test_texts_that_nearly_repeat(tmp_path, texts):
    """The last text of the last case holds the bytes that lie between two members of a list."""
    texts = texts.split(" ")
    dataset = opened(write_rlds(tmp_path, {"t": TEXT}, [[{"t": texts}]]), task="t")
    assert [item["task"] for item in dataset[:]] == texts


def test_the_lengths_of_large_images_are_read_one_by_one(tmp_path):
    episode = {"camera": [image_file(paint(n)).ljust(200_000, b"\0") for n in range(9)], "x": np.zeros(9)}
    dataset = opened(write_rlds(tmp_path, {"camera": image(64, 96, 3), "x": tensor("float32")}, [[episode]]))
    assert painted_numbers(dataset[7]["camera"].transpose(2, 0, 1)) == 7
    assert dataset.counters.bytes_read < 250_000


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats(width=32), st.text()), min_size=1),
    st.permutations(range(4)),
    st.booleans(),
)
def test_any_values_in_any_order(tmp_path_factory, rows, order, is_packed):
    integers, floats, texts = zip(*rows)
    entries = [
        ("steps/i", np.array(integers)),
        ("steps/f", np.array(floats)),
        ("steps/t", texts),
        ("x", ["y"]),
    ]
    # Two messages in a row are one, in which a key's later value counts.
    payload = example([("steps/i", np.arange(2))]) + example([entries[n] for n in order], is_packed)
    steps = {"i": tensor("int64"), "f": tensor("float32"), "t": TEXT}
    dataset = opened(write_rlds(tmp_path_factory.mktemp("set"), steps, [[payload]]), task="t")
    assert dataset.column("i").tolist() == list(integers)
    assert np.array_equal(dataset.column("f"), floats, equal_nan=True)
    assert [item["task"] for item in dataset[:]] == list(texts)


def test_any_damage_is_read_or_refused_by_name(tmp_path):
    steps, episode, _ = every_kind()
    steps["camera"], episode["camera"] = image(2, 2, 3), [image_file(paint(1, (2, 2)))] * 3
    whole = example((f"steps/{path}", each) for path, each in episode.items())
    random, refused = np.random.default_rng(0), 0
    for number in range(120):
        payload = np.frombuffer(whole, np.uint8).copy()
        payload[random.integers(len(payload))] = random.integers(256)
        folder = write_rlds(tmp_path / str(number), steps, [[payload.tobytes()]])
        try:
            assert len(opened(folder, features={path: path for path in steps if path != "camera"})[:]) == 3
        except ff.FramefeedError as error:
            assert error.kind and error.file.startswith(str(folder)), error
            refused += 1
    assert 30 < refused < 120


def test_a_fields_name_does_not_become_the_sentence(tmp_path):
    episode = {"action": np.ones(2), "aim": np.array([0.25])}
    folder = write_rlds(
        tmp_path / "a", {"action": tensor("float32")}, [[episode]], {"aim": tensor("float32")}
    )
    with pytest.raises(ValueError, match="no text that can be read at 'aim'"):
        opened(folder, task="aim")
    assert opened(folder, task="pour")[0]["task"] == "pour"


def test_instructions_and_fields_in_unusual_places_are_not_lost(tmp_path):
    steps, episode = {"action": tensor("float32")}, {"action": np.ones(2), "language_instruction": ["pour"]}
    others = {"language_instruction": TEXT, "length": tensor("float32")}
    dataset = opened(write_rlds(tmp_path / "a", steps, [[episode | {"length": np.array([0.25])}]], others))
    assert dataset[1]["task"] == opened(tmp_path / "a", task="language_instruction")[1]["task"] == "pour"
    assert (dataset.meta.episodes["length"], dataset.meta.episodes["stored/length"]) == ([2], [0.25])
    steps["language_instruction"], episode["language_instruction"] = tensor("string", 1), ["pick", "pour"]
    assert [item["task"] for item in opened(write_rlds(tmp_path / "b", steps, [[episode]]))[:]] == [
        "pick",
        "pour",
    ]
