"""A rosbag2 folder is one recording."""

# ruff: noqa: F811

import json
import pickle
import shutil

import numpy as np
import pytest
import yaml
import zstandard

import framefeed as ff
from framefeed.formats.ros.bags import MAX_METADATA_BYTES, is_bag
from framefeed.storage.locations import open_folder
from framefeed.storage.source import Access
from support.media import painted_numbers
from support.recordings import (
    CAMERA,
    GRIPPER,
    JOINTS,
    bag_description,
    by_time,
    joint_messages,
    make_bag,
    make_recording,
    numbers,
    on_change,
    painted_packets,
    tick_ns,
    video_messages,
    write_bag,
    write_recording,
)
from support.remote import SECRET, isolated, serve  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TWELVE = range(5, 60, 5)
NEW_NAME = "{n}_rosbag2_2026_03_01-10_00_{n:02}.mcap"


def load(paths, **options):
    defaults = {"features": {"state": f"{JOINTS}.position"}, "array_type": "numpy"}
    return ff.RecordingDataset(paths, 30, **defaults | options)


def assert_whole(location, **options):
    episode = ff.Episode(location, **options)
    assert episode.timestamps(JOINTS).tolist() == [tick_ns(n) for n in range(60)]
    assert numbers(episode.frames(fps=None)) == list(range(60))


def refusal(location, **options):
    with pytest.raises(ff.FramefeedError) as caught:
        ff.Episode(location, **options)
    return caught.value


@pytest.fixture
def bag(tmp_path):
    return make_bag(tmp_path / "bag")


@pytest.mark.parametrize(
    ("codec", "options"),
    [("h264", {}), ("hevc", {"b_frames": 2, "open_gop": True}), ("vp9", {}), ("av1", {})],
)
def test_splits_in_mid_gop_read_as_the_whole_file_does(tmp_path, codec, options):
    packets = painted_packets(60, codec, **options)
    messages = by_time(video_messages(packets, codec), joint_messages(60))
    bag = write_bag(tmp_path / "bag", messages, [1, 2, 13, 17, 24, 59])
    episode, wanted = ff.Episode(bag), [59, 1, 17, 2, 23, 14]
    assert numbers(episode.frames_at_indices(CAMERA, wanted)) == [packets[n][0] for n in wanted]
    assert numbers(episode.frames(fps=None)) == [shown for shown, _ in packets]
    whole = ff.Episode(write_recording(tmp_path / "whole.mcap", messages))
    assert episode.topics == whole.topics
    assert np.array_equal(episode.video().keyframes, whole.video().keyframes)
    dataset = load(bag, clock="capture", delta_steps={CAMERA: [-1, 0], "state": range(3)})
    assert (dataset.spans, dataset.gaps) == ([(str(bag), tick_ns(0), 60)], [])
    for n, item in enumerate(dataset[:]):
        assert painted_numbers(item[CAMERA]) == [max(n - 1, 0), n]
        assert item["state"][:, 0].tolist() == [min(n + step, 59) for step in range(3)]


def test_bags_and_files_go_through_helpers_and_the_cache(bag, tmp_path):
    dataset = load([bag, make_recording(tmp_path / "a.mcap", 40)], cache="16MiB", return_uint8=True)
    assert [span.samples for span in dataset.spans] == [60, 40]
    loader = pickle.loads(pickle.dumps(dataset)).to_dataloader(16, True, seed=0)
    for _ in range(2):
        decoded = loader.dataset.counters.packets_decoded
        for batch in loader:
            assert painted_numbers(batch[CAMERA]) == batch["state"][:, 0].tolist()
    assert loader.dataset.counters.packets_decoded == decoded > 0


def test_stored_frames_go_with_a_change_to_any_split(tmp_path):
    def shown():
        return [painted_numbers(item[CAMERA]) for item in load(bag, cache_dir=tmp_path / "frames")[:]]

    bag = make_bag(tmp_path / "bag", splits=[36])
    assert shown() == list(range(60))
    other = video_messages(painted_packets()[:36] + painted_packets()[:24])
    write_recording(bag / "bag_1.mcap", by_time(other[36:], joint_messages(60)[36:]))
    assert shown() == [*range(36), *range(24)]
    with pytest.raises(ff.FramefeedError, match="never written to"):
        load([make_recording(tmp_path / "a.mcap"), bag], cache_dir=bag / "frames")


def test_a_list_of_splits_is_still_a_recording_each(tmp_path):
    bag = make_bag(tmp_path / "bag", splits=[24])
    assert [span.samples for span in load(sorted(bag.glob("*.mcap"))).spans] == [24, 36]


@pytest.mark.parametrize("name", ["{folder}_{n}.mcap", NEW_NAME, "before_renaming_{n}.mcap"])
@pytest.mark.parametrize("description", ["in order", "sorted as text", "absent"])
def test_the_tenth_split_follows_the_ninth(tmp_path, name, description):
    bag = make_bag(tmp_path / "bag", splits=TWELVE, name=name)
    if description == "absent":
        (bag / "metadata.yaml").unlink()
    elif description == "sorted as text":
        (bag / "metadata.yaml").write_text(bag_description(sorted(each.name for each in bag.glob("*.mcap"))))
    (bag / "._bag_3.mcap").write_bytes(b"what macOS leaves")
    assert_whole(bag)
    assert is_bag(open_folder(bag, Access())) and not is_bag(open_folder(tmp_path, Access()))


def test_names_of_no_series_go_by_the_list(bag):
    for n, name in enumerate("zay"):
        (bag / f"bag_{n}.mcap").rename(bag / f"{name}.mcap")
    (bag / "metadata.yaml").write_text(bag_description(["z.mcap", "a.mcap", "y.mcap", "a.mcap"]))
    assert_whole(bag)


SAVED = {
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "comments": lambda text: f"# café\n---\n{text}".replace("\n", "  # checked\n").encode(),
    "version 3": lambda text: text.replace("- bag_", "- old_name/bag_").encode(),
    "windows": lambda text: text.replace("- bag_", "- C:\\bags\\bag_").encode(),
    "leading out": lambda text: text.replace("- bag_", "- ../../bag_").encode(),
    "decompressed since": lambda text: (
        text.replace(".mcap", ".mcap.zstd").replace('mode: ""', "mode: FILE").encode()
    ),
    "converted since": lambda text: text.replace(".mcap", ".db3").replace(": mcap", ": sqlite3").encode(),
    "json": lambda text: json.dumps(yaml.safe_load(text)).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_description_as_users_save_it(bag, saved):
    (bag / "metadata.yaml").write_bytes(SAVED[saved]((bag / "metadata.yaml").read_text()))
    assert_whole(bag)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no list of relative_file_paths"),
        ("rosbag2_bagfile_information:\n  relative_file_paths: [[1]]", "no list of relative_file_paths"),
        ("a:\n\t- b", "not YAML"),
        ("[" * 40 + "]" * 40, "nests past the limit"),
        ("[" * 100_000, "nest"),
        ("#" * (MAX_METADATA_BYTES + 1), "past the limit"),
        (bag_description(["old_0.mcap"]), "lists none of the files"),
        (bag_description(["bag_0.mcap"]), "does not list bag_1.mcap, bag_2.mcap, which is read"),
    ],
    ids=range(8),
)
def test_a_stale_description_loses_nothing(bag, text, cause):
    (bag / "metadata.yaml").write_text(text)
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"metadata.yaml: .*{cause}.*ros2 bag reindex"):
            assert_whole(bag)


def test_a_stray_file_is_left_out(bag):
    shutil.copy(bag / "bag_2.mcap", bag / "bag_2_recovered.mcap")
    with pytest.warns(UserWarning, match="bag_2_recovered.mcap, which is left out"):
        assert_whole(bag)


@pytest.mark.parametrize("number", [0, 1, 2])
def test_a_missing_split_is_refused(bag, number):
    (bag / f"bag_{number}.mcap").unlink()
    error = refusal(bag)
    assert (error.kind, error.file) == ("missing_file", f"{bag}/bag_{number}.mcap")
    (bag / "metadata.yaml").unlink()
    if number == 1:
        assert "between bag_0.mcap and bag_2.mcap" in str(refusal(bag))
    else:
        assert len(ff.Episode(bag).timestamps(JOINTS)) == (41 if number else 43)


def test_separate_episodes_are_not_taken_for_splits(tmp_path):
    for n in range(2):
        make_recording(tmp_path / "runs" / f"episode_{n}.mcap")
    error = refusal(tmp_path / "runs")
    assert (
        error.kind == "wrong_format" and "one begins 1.967 s before" in error.cause and "list" in error.remedy
    )
    (tmp_path / "runs/episode_1.mcap").rename(tmp_path / "runs/other.mcap")
    assert "not those of one bag's splits" in str(refusal(tmp_path / "runs"))
    (tmp_path / "runs/other.mcap").unlink()
    assert_whole(tmp_path / "runs")


def test_a_folder_of_bags_is_refused_even_with_a_file_at_its_top(bag, tmp_path):
    for _ in range(2):
        error = refusal(tmp_path)
        assert "subfolders, such as bag/bag_0.mcap" in error.cause and "iterdir" in error.remedy
        make_recording(tmp_path / "a.mcap")
    (tmp_path / "empty").mkdir()
    assert "no .mcap, .bag or .db3 file" in refusal(tmp_path / "empty").cause


def test_a_crash_while_compressing_does_not_hide_the_compressed_splits(bag):
    (bag / "metadata.yaml").unlink()
    data = (bag / "bag_0.mcap").read_bytes()
    (bag / "bag_0.mcap.zstd").write_bytes(zstandard.compress(data))
    assert_whole(bag)
    (bag / "bag_0.mcap").unlink()
    error = refusal(bag)
    assert (error.kind, error.file) == (
        "wrong_format",
        f"{bag}/bag_0.mcap.zstd",
    ) and "zstd -d" in error.remedy


@pytest.mark.parametrize("left", ["nothing", "a header"])
def test_a_crash_just_after_a_split(bag, left):
    (bag / "metadata.yaml").unlink()
    (bag / "bag_3.mcap").write_bytes((bag / "bag_2.mcap").read_bytes()[: 0 if left == "nothing" else 50])
    with pytest.warns(UserWarning, match="bag_3.mcap (is empty|was cut off)"):
        assert_whole(bag)


def test_nothing_rests_on_the_lost_end_of_a_split(tmp_path):
    """VP9's headers show no loss."""
    gripper = on_change(GRIPPER, {0: 0.0, 15: 1.0, 30: 2.0})
    messages = by_time(video_messages(painted_packets(60, "vp9"), "vp9"), gripper)
    bag = write_bag(tmp_path / "bag", messages, [17], use_chunking=False)
    data = (bag / "bag_0.mcap").read_bytes()
    (bag / "bag_0.mcap").write_bytes(data[: data.index(tick_ns(14).to_bytes(8, "little"))])
    with pytest.warns(UserWarning) as caught:
        episode = ff.Episode(bag)
        dataset = load(bag, features={"grip": ff.Latest(f"{GRIPPER}.data")})
    assert "bag_0.mcap was cut off" in str(caught[0].message)
    with pytest.raises(ff.FramefeedError, match="never recorded"):
        list(episode.frames_at_indices(CAMERA, [14]))
    assert [(painted_numbers(item[CAMERA]), *item["grip"]) for item in dataset[:]] == [
        *((n, 0) for n in range(14)),
        *((n, 2) for n in range(30, 60)),
    ]


def test_sequence_numbers_show_a_loss_at_a_seam(tmp_path):
    messages = video_messages(painted_packets(24, "vp9"), "vp9")
    messages = [m._replace(sequence=n) for n, m in enumerate(messages) if n != 5]
    with pytest.raises(ff.FramefeedError, match="never recorded"):
        list(ff.Episode(write_bag(tmp_path / "bag", messages, [6])).frames_at_indices(CAMERA, [5]))


def test_damage_names_its_split(tmp_path):
    bag = make_bag(tmp_path / "bag", compression="none")
    data = (bag / "bag_1.mcap").read_bytes()
    (bag / "bag_1.mcap").write_bytes(
        data.replace(painted_packets()[24][1], bytes(len(painted_packets()[24][1])))
    )
    with pytest.raises(ff.FramefeedError, match=r"frame 24 .*checksum.*bag_1\.mcap"):
        list(ff.Episode(bag).frames_at_indices(CAMERA, [24]))


@pytest.mark.parametrize("service", ["http", "s3", "hf"])
def test_remote_bags(tmp_path, serve, service):
    top = tmp_path / "bags"
    for name in ("run.v2", "crashed", "stale", "lacking"):
        make_bag(top / name, splits=TWELVE if name == "crashed" else [17, 41])
    (top / "crashed/metadata.yaml").unlink()
    (top / "stale/metadata.yaml").write_text(bag_description(["stale_0.mcap"]))
    (top / "lacking/lacking_1.mcap").unlink()
    served = serve(service, top)
    options = {"storage_options": served.options}
    assert_whole(served.url("run.v2"), **options)
    with pytest.warns(UserWarning, match="metadata.yaml") as caught:
        dataset = load([served.url(name) for name in ("run.v2/", "crashed", "stale")], **options)
    assert len(caught) == (2 if service == "http" else 1)
    assert [painted_numbers(item[CAMERA]) for item in dataset[:]] == [*range(60)] * 3
    error = refusal(served.url("lacking"), **options)
    assert error.kind == "missing_file" and "lacking_1.mcap" in str(error) and SECRET not in str(error)
    assert refusal(served.url("absent"), **options).kind == "missing_file"
