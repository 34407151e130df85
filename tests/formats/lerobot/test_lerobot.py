import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import framefeed as ff
from support.datasets import TASKS, code, edit_column, edit_json, make_dataset
from support.media import decode_from_start, painted_numbers, to_rgb, write_video
from support.object_server import ObjectServer

G1 = "observation.images.cam_high"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"


def read(root, **options):
    return ff.LeRobotDataset("test", root, **{"array_type": "numpy", "return_uint8": True} | options)


def steps(*rows):
    return [row / 30 for row in rows]


def assert_same(one, other):
    assert one.keys() == other.keys()
    for key in one:
        np.testing.assert_array_equal(one[key], other[key], strict=True, err_msg=key)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_every_item_of_every_layout(tmp_path, version):
    root = make_dataset(tmp_path, version, images=["photo"])
    offsets = {"cam": steps(-2, 0, 0, 3), "photo": steps(1, -1), "action": steps(0, 1, 19)}
    dataset = read(root, delta_timestamps=offsets)
    places = [(e, f, n, first) for e, n, first in [(0, 20, 0), (1, 13, 20), (2, 17, 33)] for f in range(n)]
    order = np.random.default_rng(0).permutation(50).tolist()
    assert len(dataset) == dataset.num_frames == 50
    for row, item in zip(order, dataset.__getitems__(order), strict=True):
        episode, frame, length, first = places[row]
        held = {
            key: np.clip(frame + np.rint(np.array(o) * 30).astype(int), 0, length - 1)
            for key, o in offsets.items()
        }
        assert painted_numbers(item["cam"]) == code(episode, held["cam"]).tolist()
        assert painted_numbers(item["photo"]) == code(episode, held["photo"], 1).tolist()
        assert item["action"][:, 0].tolist() == (-first - held["action"]).tolist()
        assert item["cam_is_pad"].tolist() == [frame < 2, False, False, frame + 3 >= length]
        assert (item["index"], item["frame_index"], item["task"]) == (row, frame, TASKS[episode % 2])
    assert {key: (value.shape, value.dtype.name) for key, value in item.items() if key != "task"} == {
        "cam": ((4, 3, 64, 96), "uint8"),
        "photo": ((2, 3, 64, 96), "float32"),
        "action": ((3, 3), "float32"),
        "observation.state": ((3,), "float32"),
        "timestamp": ((), "float32"),
        **dict.fromkeys(["index", "frame_index", "episode_index", "task_index"], ((), "int64")),
        **{f"{key}_is_pad": ((len(value),), "bool") for key, value in offsets.items()},
    }


def test_a_window_of_one_loses_its_time_axis_only_for_video(tmp_path):
    item = read(
        make_dataset(tmp_path, images=["photo"]),
        delta_timestamps={k: [0] for k in ("cam", "photo", "action")},
    )[3]
    assert [item[key].shape for key in ("cam", "photo", "action", "cam_is_pad")] == [
        (3, 64, 96),
        (1, 3, 64, 96),
        (1, 3),
        (1,),
    ]


def test_floats_are_bytes_over_255(painted, torch):
    floats, whole = (
        ff.LeRobotDataset(painted)[7]["cam"],
        ff.LeRobotDataset(painted, return_uint8=True)[7]["cam"],
    )
    assert torch.equal(floats, whole.to(torch.float32) / 255)


def test_g1_is_the_same_in_both_layouts_and_equals_its_video(data):
    offsets = {G1: steps(-1, 0), "action": steps(*range(100))}
    old, new = (read(data / "lerobot" / name, delta_timestamps=offsets) for name in ("g1_v21", "g1_v30"))
    rows = [2867, 0, 289, 290, 291, 1500, 1133, 290]
    for one, other in zip(old.__getitems__(rows), new.__getitems__(rows), strict=True):
        assert_same(one, other)
    frames = decode_from_start(data / f"lerobot/g1_v21/videos/chunk-000/{G1}/episode_000001.mp4")
    assert np.array_equal(new[291][G1], [to_rgb(next(frames)), to_rgb(next(frames))])
    for name, values in new.meta.stats["action"].items():
        np.testing.assert_allclose(old.meta.stats["action"][name], values)


def test_gr00t_is_read_as_far_as_it_is_unambiguous(data):
    root, key = data / "lerobot/gr00t_sim_v20", "observation.images.ego_view"
    with pytest.raises(FileNotFoundError, match=r"episode 0, camera 'observation.images.egoview'.*cameras="):
        read(root)[0]
    dataset = read(root, cameras=[key])
    with pytest.warns(UserWarning, match="one frame for each row"):
        item, last = dataset[416], dataset[415]
    first, second = (ff.Video(root / f"videos/chunk-000/{key}/episode_00000{n}.mp4") for n in (0, 1))
    assert np.array_equal(item[key], second.frames_at_indices([0]).data[0])
    assert np.array_equal(last[key], first.frames_at_indices([415]).data[0])
    dataset = read(root, cameras=[key], frames_by="time_only")
    with pytest.warns(UserWarning, match="timestamps start 1 frame"):
        assert np.array_equal(dataset[416][key], second.frames_at_indices([1]).data[0])
    assert (item["action"].dtype, item["next.done"].dtype, "frame_index" in item) == (np.float32, bool, False)
    with pytest.raises(ValueError, match=r"episode 0, camera .*episode_000000\.mp4.*late"):
        dataset[415]


def test_droid_is_read_from_its_one_camera(data):
    root, key = data / "lerobot/droid_v30_partial", "observation.image.exterior_image_2_left"
    video = ff.Video(root / f"videos/{key}/chunk-000/file-000.mp4")
    items = read(root, cameras=[key]).__getitems__([721, 3])
    assert np.array_equal([item[key] for item in items], video.frames_at_indices([721, 3]).data)
    with pytest.raises(FileNotFoundError, match="wrist_image_left"):
        read(root)[0]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("episodes", "indexes"),
    [([1], range(20, 33)), ([1, 2], range(20, 50)), ([2, 0, 2], [*range(20), *range(33, 50)])],
)
def test_subsets_keep_stored_order_and_global_numbers(tmp_path, version, episodes, indexes):
    root, offsets = make_dataset(tmp_path, version), {"cam": steps(-1, 0), "action": [0]}
    whole, subset = (
        read(root, delta_timestamps=offsets),
        read(root, episodes=episodes, delta_timestamps=offsets),
    )
    for item, index in zip(subset[:], indexes, strict=True):
        assert_same(item, whole[index])
    assert dict(subset.absolute_to_relative_idx) == {index: row for row, index in enumerate(indexes)}
    assert (subset.num_episodes, subset.meta.total_frames) == (len(set(episodes)), 50)


def test_episode_filter_and_episodes_out_of_range(painted):
    assert read(painted, episodes=[0, 1], episode_filter=lambda row: row["length"] < 20).episodes == [1]
    with pytest.warns(UserWarning, match=r"no episodes \[9\]"):
        dataset = read(painted, episodes=[1, 9, 1])
    assert (len(dataset), dataset.episodes, dataset.num_episodes) == (13, [1], 1)
    assert repr(dataset).endswith(", 1 episode, 13 samples)")
    assert read(painted, episodes=[2, 0, 2]).episodes == [2, 0]
    with pytest.raises(ValueError, match="match no episode"):
        read(painted, episode_filter=lambda row: False)


def test_other_cameras_and_other_episodes_are_not_touched(painted, tmp_path):
    root = shutil.copytree(painted, tmp_path / "copy")
    shutil.rmtree(root / "videos/wrist")
    (root / "data/chunk-000/file-000.parquet").unlink()
    dataset = read(root, episodes=[2], cameras=["cam"], delta_timestamps={"wrist": steps(0, 1)})
    assert painted_numbers(dataset[-1]["cam"]) == code(2, 16)
    assert dataset.meta.camera_keys == ["cam"] and not any("wrist" in key for key in dataset[0])


def test_each_packet_is_decoded_once_a_batch(tmp_path):
    dataset = read(make_dataset(tmp_path, gop=10), delta_timestamps={"cam": steps(*range(8))})
    items = dataset.__getitems__([5, 0, 12, 5, 3, 1])
    assert dataset.counters.packets_decoded == 20
    items[0]["cam"][:] = items[0]["action"][:] = 0
    assert painted_numbers(items[3]["cam"]) == list(range(5, 13)) and items[3]["action"][0] == -5


def test_open_gops_share_their_keyframes(tmp_path):
    dataset = read(make_dataset(tmp_path, codec="hevc", b_frames=1, open_gop=True))
    assert [painted_numbers(item["cam"]) for item in dataset[:19]] == list(range(19))
    assert dataset.counters.packets_decoded == 19


def test_an_action_window_decodes_no_images(tmp_path):
    root = make_dataset(tmp_path, videos=(), images=["a", "b"], image_format="JPEG")
    dataset = read(root, delta_timestamps={"action": steps(*range(100))})
    assert painted_numbers(dataset[21]["b"]) == code(1, 1, 1)
    assert dataset.counters.packets_decoded == 2


def test_gaps_at_the_joins_do_not_shift_frames(tmp_path):
    dataset = read(make_dataset(tmp_path, lengths=[5] * 50, episodes_per_file=50, join_gap_s=1 / 60))
    assert [painted_numbers(item["cam"]) for item in dataset[:]] == [
        code(e, f) for e in range(50) for f in range(5)
    ]


def test_float32_times_late_in_a_long_episode_and_a_long_file(tmp_path):
    dataset = read(make_dataset(tmp_path, lengths=[1400, 700], fps=3, size=(16, 24), gop=30))
    long = read(
        make_dataset(tmp_path / "long", lengths=[6600], fps=3, size=(16, 24), gop=30), tolerance_s=1e-5
    )
    assert [painted_numbers(item["cam"]) for item in dataset[-4:]] == [code(1, f) for f in range(696, 700)]
    assert [painted_numbers(item["cam"]) for item in long[-4:]] == list(range(6596, 6600))


def test_one_camera_in_two_codecs(tmp_path):
    root = make_dataset(tmp_path)
    write_video(root / "videos/cam/chunk-000/file-001.mp4", [code(2, f) for f in range(17)], "av1", gop=2)
    assert [painted_numbers(item["cam"]) for item in read(root).__getitems__([40, 3, 49])] == [
        code(2, 7),
        3,
        code(2, 16),
    ]


def test_image_size_by_camera(painted):
    dataset = read(painted, image_size={"wrist": (32, 48)})
    assert (dataset[5]["cam"].shape, dataset[5]["wrist"].shape) == ((3, 64, 96), (3, 32, 48))
    assert painted_numbers(dataset[5]["wrist"]) == code(0, 5, 1)
    assert dataset.meta.shapes["wrist"] == (32, 48, 3)


def test_a_pickle_made_after_use_reads_the_same(painted):
    dataset = read(painted)
    assert_same(dataset[30], pickle.loads(pickle.dumps(dataset))[30])


def test_descriptors_and_memory_stay_flat_over_many_files(tmp_path):
    root = make_dataset(tmp_path, "v2.1", lengths=[2])
    table, video = pq.read_table(next(root.glob("data/*/*"))), next(root.glob("videos/*/*/*"))
    for episode in range(1, 600):
        rows = table.set_column(4, "episode_index", [[episode] * 2])
        rows = rows.set_column(5, "index", [[2 * episode, 2 * episode + 1]])
        pq.write_table(rows, root / f"data/chunk-000/episode_{episode:06d}.parquet")
        shutil.copy(video, video.with_name(f"episode_{episode:06d}.mp4"))
    (root / "meta/episodes.jsonl").write_text(
        "\n".join(json.dumps({"episode_index": e, "length": 2}) for e in range(600))
    )
    edit_json(root / "meta/info.json", lambda info: info.update(total_frames=1200, total_episodes=600))
    process, seen = psutil.Process(), []
    for _ in read(root).to_dataloader(32, shuffle=True):
        seen.append((process.num_fds(), process.memory_info().rss))
    assert seen[-1][0] <= seen[2][0] and seen[-1][1] - seen[2][1] < 30e6


def test_metadata_as_windows_saves_it(tmp_path):
    root = make_dataset(tmp_path, "v2.1")
    expected = read(root)[25]
    for path in (root / "meta").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    assert_same(read(root)[25], expected)


def set_info(**values):
    return lambda root: edit_json(root / "meta/info.json", lambda info: info.update(values))


def set_episodes(column, change):
    return lambda root: edit_column(root / EPISODES, column, change)


def set_rows(column, change):
    return lambda root: edit_column(root / "data/chunk-000/file-001.parquet", column, change)


VIDEO = "videos/cam/chunk-000/file-001.mp4"
IN_VIDEO = r"episode 2, camera 'cam'.*file-001\.mp4.*"
IN_ROWS = r"episode 2.*file-001\.parquet.*"


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda root: (root / VIDEO).unlink(), FileNotFoundError, IN_VIDEO + "no such file"),
        (lambda root: (root / VIDEO).write_bytes(b""), ValueError, IN_VIDEO + "empty"),
        (lambda root: write_video(root / VIDEO, 14), ValueError, IN_VIDEO + "lacks frames"),
        (lambda root: write_video(root / VIDEO, 17, size=(32, 32)), ValueError, r"camera 'cam'.*image_size="),
        (
            set_episodes("videos/cam/from_timestamp", lambda t: [*t[:2], 1.1]),
            ValueError,
            IN_VIDEO + "offset is wrong",
        ),
        (
            set_episodes("videos/cam/from_timestamp", lambda t: [*t[:2], 0.01]),
            ValueError,
            IN_VIDEO + "tolerance_s",
        ),
        (
            set_episodes("videos/cam/from_timestamp", lambda t: None),
            ValueError,
            "camera 'cam'.*from_timestamp",
        ),
        (set_episodes("dataset_to_index", lambda n: [20, 33, 30]), ValueError, "episode 2 has rows 33 to 30"),
        (set_episodes("episode_index", lambda e: [0, 1, 1]), ValueError, "episode 1 twice"),
        (set_rows("timestamp", lambda t: [float("nan")] * len(t)), ValueError, IN_VIDEO + "nan"),
        (set_rows("action", lambda a: None), ValueError, IN_ROWS + "no column 'action'"),
        (set_rows("action", lambda a: [row[:2] for row in a]), ValueError, IN_ROWS + "declares the shape"),
        (set_rows("episode_index", lambda e: [5] * len(e)), ValueError, IN_ROWS + "row of episode 5"),
        (set_rows("index", lambda i: i[::-1]), ValueError, IN_ROWS + "out of order"),
        (set_rows("task_index", lambda t: [7] * len(t)), ValueError, "episode 2 uses task_index 7"),
        (lambda root: (root / "data/chunk-000/file-001.parquet").unlink(), FileNotFoundError, IN_ROWS),
        (
            lambda root: (root / "data/chunk-000/file-001.parquet").write_bytes(b"PAR1"),
            ValueError,
            IN_ROWS + "not valid",
        ),
        (lambda root: (root / "meta/info.json").unlink(), FileNotFoundError, r"info\.json"),
        (
            lambda root: (root / "meta/info.json").write_text("[" * 10**5),
            ValueError,
            r"info\.json is not valid JSON",
        ),
        (set_info(codebase_version="v1.6"), ValueError, "codebase_version is 'v1.6'"),
        (set_info(fps="30"), ValueError, "fps is '30'"),
        (
            set_info(features={"cam": {"dtype": "vidoe", "shape": [1]}}),
            ValueError,
            r"info\.json: the dtype of 'cam' is 'vidoe'",
        ),
        (set_info(video_path="../{file_index}.mp4"), ValueError, "leaves the dataset"),
        (set_info(video_path="/etc/{file_index}"), ValueError, "leaves the dataset"),
        (set_info(video_path="{video_key.__class__}"), ValueError, "cannot be filled"),
        (set_info(data_path="{file_index:9999999999d}"), ValueError, "cannot be filled"),
    ],
)
def test_faults_are_named(painted, tmp_path, damage, error, message):
    root = shutil.copytree(painted, tmp_path / "copy")
    damage(root)
    with pytest.raises(error, match=message) as raised:
        next(iter(read(root, frames_by="time_only").to_dataloader(batch_sampler=[[0, 49]])))
    assert isinstance(raised.value, ff.FramefeedError)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("fps", [15, 25, 60])
def test_a_wrong_fps_gets_one_warning(tmp_path, version, fps):
    set_info(fps=fps)(make_dataset(tmp_path, version))
    dataset = read(tmp_path)
    with pytest.warns(UserWarning, match=f"says fps is {fps}, but the timestamps give 30 rows") as caught:
        assert [painted_numbers(dataset[row]["cam"]) for row in (3, 40)] == [3, code(2, 7)]
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "change",
    [lambda n: n / 29.97, lambda n: (n + 9 * (n > 5)) / 30, lambda n: round(n / 30, 2)],
    ids=["NTSC", "a gap", "rounded"],
)
def test_uneven_timestamps_are_not_a_wrong_fps(tmp_path, change):
    set_rows("timestamp", lambda times: list(map(change, range(len(times)))))(make_dataset(tmp_path))
    assert read(tmp_path, cameras=[])[40]["frame_index"] == 7


def test_a_wrong_length_gives_way_to_the_rows(tmp_path):
    set_episodes("length", lambda _: [20, 12, 17])(make_dataset(tmp_path))
    with pytest.warns(UserWarning, match="episode 1 has length 12, but rows 20 to 33"):
        dataset = read(tmp_path)
    assert [painted_numbers(item["cam"]) for item in dataset[32:34]] == [code(1, 12), code(2, 0)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"episode_index": 1}', "line 3: 'length' is missing"),
        ('{"episode_index": 1, "length": null}', "line 3: 'length' is null"),
        ('{"episode_index": "1", "length": 13}', "line 3: 'episode_index' is \"1\""),
        ('{"episode_index": 1, "length": 13, "tasks": "pick"}', "line 3: 'tasks' is \"pick\""),
        ('{"episode_index": 1, "len', r"line 3, is not valid JSON: Unterminated string \w+ at column 22\. "),
    ],
)
def test_a_bad_line_of_metadata_is_named(tmp_path, line, message):
    path = make_dataset(tmp_path, "v2.1", videos=[]) / "meta/episodes.jsonl"
    first, _, last = path.read_text().splitlines()
    path.write_text("\n".join([first, "", line, last]))
    with pytest.raises(ValueError, match=r"episodes\.jsonl, " + message):
        read(tmp_path)


def episode_stats(root, episodes, **changes):
    stats = {"min": [0], "max": [4], "std": [0], "count": [10]} | changes
    rows = [{"episode_index": e, "stats": {"action": {"mean": [e]} | stats}} for e in episodes]
    (root / "meta/episodes_stats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read(root).meta.stats


@pytest.mark.filterwarnings("error")
def test_statistics_that_are_partial_null_or_missing(tmp_path):
    root = make_dataset(tmp_path, "v2.1", videos=[])
    assert episode_stats(root, [0, 1, 2])["action"]["mean"] == [1]
    for episodes, words in ([0, 1], "2 of 3 episodes in 2 lines"), ([0, 1, 2, 2], "3 episodes in 4 lines"):
        with pytest.warns(UserWarning, match=words):
            episode_stats(root, episodes)
    with pytest.raises(ValueError, match="line 1: the std of 'action' holds null"):
        episode_stats(root, [0, 1, 2], std=[0, None])
    (root / "meta/episodes_stats.jsonl").unlink()
    (root / "meta/stats.json").write_text('{"action": null}')
    with pytest.raises(ValueError, match=r"stats\.json: 'action' is null"):
        _ = read(root).meta.stats
    (root / "meta/stats.json").unlink()
    with pytest.warns(UserWarning, match=r"episodes_stats\.jsonl does not exist"):
        assert read(root).meta.stats is None


@pytest.mark.parametrize(("repo_id", "root"), [(None, None), (None, "set"), (["a/b"], None), ("a/b", 3)])
def test_a_place_of_the_wrong_kind_is_named(repo_id, root):
    with pytest.raises(ff.FramefeedError, match=r"(repo_id|root) must be"):
        ff.LeRobotDataset(repo_id, root)


def test_a_subfolder_of_a_url_may_be_a_path(painted):
    with ObjectServer(painted.parent) as server:
        assert painted_numbers(read(server.url, subfolder=Path(painted.name))[21]["cam"]) == code(1, 1)


def test_frames_missing_inside_a_joined_file_are_not_taken_from_the_next_episode(tmp_path):
    root = make_dataset(tmp_path)
    write_video(root / "videos/cam/chunk-000/file-000.mp4", [*range(17), *(code(1, f) for f in range(13))])
    edit_column(root / EPISODES, "videos/cam/from_timestamp", lambda _: [0, 17 / 30, 0])
    edit_column(root / EPISODES, "videos/cam/to_timestamp", lambda old: [17 / 30, 1, old[2]])
    dataset = read(root)
    assert [painted_numbers(dataset[row]["cam"]) for row in (16, 20)] == [16, code(1, 0)]
    with pytest.raises(ValueError, match=r"episode 0, camera 'cam'.*another episode's"):
        dataset[17]


def test_an_episode_that_lost_its_offset_does_not_show_another(tmp_path):
    root = make_dataset(tmp_path)
    edit_column(root / EPISODES, "videos/cam/from_timestamp", lambda _: [0, 0, 0])
    assert painted_numbers(read(root)[19]["cam"]) == 19
    with pytest.raises(ValueError, match=r"episode 1, camera 'cam'.*another episode's"):
        read(root, frames_by="time_only")[20]
    with pytest.warns(UserWarning, match="one frame for each row"):
        assert painted_numbers(read(root)[20]["cam"]) == code(1, 0)


@pytest.mark.parametrize(
    "name",
    [
        "delta_timestamps",
        "cameras",
        "cache_dir",
        "episode_filter",
        "image_transforms",
        "revision",
        "subfolder",
    ],
)
def test_arguments_of_the_wrong_kind_are_named(painted, name):
    with pytest.raises(ff.FramefeedError, match=f"{name} must be"):
        read(painted, **{name: 3})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta_timestamps": {"nope": [0]}}, "'nope'"),
        ({"delta_timestamps": {"cam": [0.05]}}, r"\[0.05\] for 'cam'"),
        ({"delta_timestamps": {"cam": []}}, "one or more offsets"),
        ({"cameras": ["nope"]}, "no camera 'nope'"),
        ({"image_size": 224}, "height, width"),
        ({"image_size": {"nope": (2, 2)}}, "'nope'"),
        ({"decode_parallelism": 0}, "decode_parallelism"),
        ({"array_type": "jax"}, "array_type"),
        ({"cache": "lots"}, "8GiB"),
        ({"cache": True}, "8GiB"),
    ],
)
def test_bad_arguments_are_named(painted, options, message):
    with pytest.raises(ValueError, match=message):
        read(painted, **options)


@pytest.mark.parametrize("mask", [[False, False, True], list(np.array([False, False, True]))])
def test_booleans_are_no_episode_numbers(painted, mask):
    with pytest.raises(TypeError, match="episodes must be a list of episode numbers"):
        read(painted, episodes=mask)
