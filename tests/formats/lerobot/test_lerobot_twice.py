"""Datasets that say one thing twice, and differently."""

import itertools
import json
import pickle
import shutil
import struct
import warnings

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import framefeed as ff
from support.datasets import TASKS, code, edit_column, edit_json, make_dataset
from support.media import painted_numbers, write_video

EPISODES = "meta/episodes/chunk-000/file-000.parquet"
ROWS = "data/chunk-000/file-00{}.parquet"
LENGTHS = (6, 7, 5, 8, 6, 4)
ALL, FIRST, SECOND = list(range(6)), [0, 1, 2], [3, 4, 5]
PLACES = [(episode, frame) for episode, length in enumerate(LENGTHS) for frame in range(length)]
TRUSTING = {"frames_by": "time_only"}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Episodes 0 to 2 in one data file and one video, and 3 to 5 in another."""
    return make_dataset(tmp_path_factory.mktemp("sound"), lengths=LENGTHS, episodes_per_file=3)


@pytest.fixture
def root(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "set")


def read(root, **options):
    return ff.LeRobotDataset(root, **{"array_type": "numpy", "return_uint8": True} | options)


def outcome(root, episodes=None, **options):
    """The episodes with a wrong picture, those with an error, and the kinds that were warned of."""
    wrong, refused = set(), set()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset = read(root, episodes=episodes, **options)
        places = [place for place in PLACES if episodes is None or place[0] in episodes]
        assert len(dataset) == len(places)
        for row, (episode, frame) in enumerate(places):
            try:
                item = dataset[row]
            except ff.FramefeedError as error:
                assert (error.episode, bool(error.kind and error.file and error.remedy)) == (episode, True)
                refused.add(episode)
                continue
            assert item["action"][0] == -PLACES.index((episode, frame))
            if painted_numbers(item["cam"]) != code(episode, frame):
                wrong.add(episode)
    return sorted(wrong), sorted(refused), sorted({each.message.fault.kind for each in caught})


def entries(**changes):
    """Set values of meta/episodes. Each argument is a column's short name, with values by episode."""
    names = {"file": "videos/cam/file_index", "data": "data/file_index", "length": "length"}
    names |= {"begin": "videos/cam/from_timestamp", "end": "videos/cam/to_timestamp"}
    names |= {"first": "dataset_from_index", "stop": "dataset_to_index", "tasks": "tasks"}

    def spoil(root):
        for name, new in changes.items():
            new = {e: v / 30 if v and name in ("begin", "end") else v for e, v in new.items()}
            edit_column(root / EPISODES, names[name], lambda old: [new.get(*each) for each in enumerate(old)])  # noqa: B023

    return spoil


def video(frames=lambda numbers: numbers, times=None, **encoding):
    """Write the second video again, from changed lists of its frames and of their times in frames."""

    def spoil(root):
        numbers = frames([code(*place) for place in PLACES[18:]])
        times_s = times and [time / 30 for time in times(list(range(len(numbers))))]
        path = root / "videos/cam/chunk-000/file-001.mp4"
        write_video(path, numbers, times_s=times_s, **{"gop": 2} | encoding)

    return spoil


def joined(lengths, gop=2):
    """Write the second video as lerobot joins episodes' videos, from parts of these lengths."""

    def spoil(root):
        with av.open(str(root / "videos/cam/chunk-000/file-001.mp4"), "w") as whole:
            stream, count = None, 0
            for episode, length in enumerate(lengths, SECOND[0]):
                numbers = [code(episode, frame) for frame in range(length)]
                with av.open(str(write_video(root / "part.mp4", numbers, gop=gop))) as part:
                    stream = stream or whole.add_stream_from_template(part.streams.video[0])
                    for packet in filter(lambda packet: packet.size, part.demux()):
                        packet.pts = packet.dts = round(count / 30 / packet.time_base)
                        packet.stream, count = stream, count + 1
                        whole.mux(packet)

    return spoil


def column(name, change):
    return lambda root: edit_column(root / ROWS.format(1), name, lambda old: [change(each) for each in old])


def cut_rows(*cuts):
    """Store the rows in files that end at these rows, whatever the episodes."""

    def spoil(root):
        table = pa.concat_tables([pq.read_table(root / ROWS.format(file)) for file in (0, 1)])
        for file, (first, stop) in enumerate(itertools.pairwise([0, *cuts, len(table)])):
            pq.write_table(table[first:stop], root / ROWS.format(file), row_group_size=4)

    return spoil


def info(**changes):
    return lambda root: edit_json(root / "meta/info.json", lambda content: content.update(changes))


def both(*spoils):
    return lambda root: [spoil(root) for spoil in spoils]


NOT_RESET = entries(begin={3: 18, 4: 26, 5: 32}, end={3: 26, 4: 32, 5: 36})
LATE = {"gop": 6, "b_frames": 2, "container_options": {"use_editlist": "0"}}
# What is spoilt; then the episodes with wrong pictures, those with errors, the warnings, and the safe ones.
CASES = {
    "offsets not reset": (NOT_RESET, [], SECOND, [], FIRST),
    "offsets a little on": (
        entries(begin={3: 2, 4: 10, 5: 16}, end={3: 10, 4: 16, 5: 20}),
        [],
        SECOND,
        [],
        FIRST,
    ),
    "only starts not reset": (entries(begin={3: 18, 4: 26, 5: 32}), [], SECOND, [], FIRST),
    "not reset, and a spare frame": (both(NOT_RESET, video(lambda n: [*n, 0])), [], SECOND, [], FIRST),
    "video starts late": (video(**LATE), [], SECOND, [], FIRST),
    "starts late, and is short": (video(lambda n: n[:-2], **LATE), SECOND, [3], ["wrong_offset"], FIRST),
    "early offset": (entries(begin={4: 6}), [], [4], [], [0, 1, 2, 5]),
    "late offset": (entries(begin={4: 9}), [4], [4], ["shifted_frames"], [0, 1, 2, 3]),
    "copied offsets": (entries(begin={4: 0}, end={4: 8}), [], [4], [], [0, 1, 2, 5]),
    "swapped offsets": (
        entries(begin={3: 14, 5: 0}, end={3: 18, 5: 8}),
        [3, 5],
        [3],
        ["wrong_offset"],
        [0, 1, 2, 4],
    ),
    "stale video file": (entries(file={3: 0}), [3], [], ["wrong_offset"], [2, 4, 5]),
    "a gap at a join": (
        video(times=lambda t: [n + (n >= 8) for n in t]),
        [4, 5],
        [4],
        ["shifted_frames"],
        [0, 1, 2, 3],
    ),
    "frames lost inside": (video(lambda n: n[:4] + n[6:]), SECOND, [5], ["missing_frames"], FIRST),
    "a spare frame at a seam": (
        joined([9, 6, 4]),
        [4, 5],
        [],
        ["spare_frames"],
        FIRST,
    ),
    "frames lost after a seam": (joined([8, 4, 4], gop=3), [4, 5], [5], ["missing_frames"], [0, 1, 2, 3]),
    "an offset past the next episode": (
        entries(begin={3: 18}, end={3: 26}),
        [],
        [3],
        ["wrong_offset"],
        FIRST,
    ),
    "swapped offsets, a frame apart": (
        entries(begin={0: 6, 1: 0}, end={0: 13, 1: 6}),
        [0, 1],
        [1],
        ["wrong_offset"],
        [2, 3, 4, 5],
    ),
    "swapped video files": (
        entries(file={0: 1, 1: 1, 2: 1, 3: 0, 4: 0, 5: 0}),
        ALL,
        [],
        ["swapped_episodes"],
        [],
    ),
    "late timestamps": (
        column("timestamp", lambda t: t + 1 / 30),
        SECOND,
        SECOND,
        ["late_timestamps"],
        FIRST,
    ),
    "spare frames": (video(lambda n: [*n, 0, 0]), [], [], ["spare_frames"], FIRST),
    "a spare frame": (video(lambda n: [*n, 0]), [], [], ["spare_frames"], ALL),
    "cut at its end": (video(lambda n: n[:-2]), [], [5], ["missing_frames"], FIRST),
    "a dropped frame": (
        video(lambda n: n[:9] + n[10:], lambda t: [n + (n >= 9) for n in t]),
        [],
        [4],
        [],
        [0, 1, 2, 3, 5],
    ),
    "an unlisted start": (
        both(video(lambda n: [0, 0, *n]), entries(begin={3: 2, 4: 10, 5: 16}, end={3: 10, 4: 16, 5: 20})),
        [],
        [],
        [],
        ALL,
    ),
    "late video and offsets": (
        both(
            video(times=lambda t: [n + 3 for n in t], container_options={"use_editlist": "1"}),
            entries(begin={3: 3, 4: 11, 5: 17}, end={3: 11, 4: 17, 5: 21}),
        ),
        [],
        [],
        [],
        ALL,
    ),
    "episodes in another order": (
        both(video(lambda n: n[8:] + n[:8]), entries(begin={3: 10, 4: 0, 5: 6}, end={3: 18, 4: 6, 5: 10})),
        [],
        [],
        [],
        ALL,
    ),
    "wrong ends": (entries(end={3: 3, 4: 40, 5: None}), [], [], [], ALL),
    "ranges restart": (
        entries(first={3: 0, 4: 8, 5: 14}, stop={3: 8, 4: 14, 5: 18}),
        [],
        [],
        ["wrong_range"],
        ALL,
    ),
    "ranges from 1": (entries(first={5: 33}, stop={5: 37}), [], [], ["wrong_range"], ALL),
    "wrong length": (entries(length={4: 9}), [], [], ["wrong_length"], ALL),
    "wrong range": (entries(stop={3: 27}, first={4: 27}), [], [], ["wrong_length", "wrong_range"], ALL),
    "stale data file": (entries(data={3: 0}), [], [], ["wrong_data_file"], ALL),
    "all in the first data file": (entries(data={3: 0, 4: 0, 5: 0}), [], [], ["wrong_data_file"], ALL),
    "no such data file": (entries(data={0: 7, 4: None}), [], [], ["wrong_data_file"], ALL),
    "swapped data files": (
        entries(data={0: 1, 1: 1, 2: 1, 3: 0, 4: 0, 5: 0}),
        [],
        [],
        ["wrong_data_file"],
        ALL,
    ),
    "an episode in two data files": (cut_rows(15), [], [], ["wrong_data_file"], ALL),
    "data files of one size": (cut_rows(*range(4, 36, 4)), [], [], ["wrong_data_file"], ALL),
    "index restarts": (column("index", lambda index: index - 18), [], [], ["wrong_index"], ALL),
    "frame_index from 1": (column("frame_index", lambda n: n + 1), [], [], ["wrong_frame_index"], ALL),
    "another task": (entries(tasks={4: [TASKS[1]]}), [], [], ["wrong_task"], ALL),
    "total_episodes": (
        info(total_episodes=9),
        [],
        [],
        ["wrong_total"],
        ALL,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_read_and_what_is_safe_by_time_only(root, name):
    spoil, wrong, refused, kinds, safe = CASES[name]
    spoil(root)
    assert outcome(root, **TRUSTING) == (wrong, refused, kinds)
    assert kinds or not wrong
    report = ff.check(root, **TRUSTING)
    assert report.safe_episodes == safe and not {*safe} & {*wrong, *refused}
    assert {fault.kind for fault in report.faults} >= set(kinds)
    assert bool(report.faults) != (name in ("late video and offsets", "episodes in another order"))
    for episode in wrong:  # Leaving the others out hides nothing.
        assert outcome(root, [episode], **TRUSTING)[2]
    for fault in report.faults:
        if fault.frames_by or fault.tolerance_s:
            advised = {"frames_by": fault.frames_by or "time_only", "tolerance_s": fault.tolerance_s or 1e-4}
            assert outcome(root, [fault.episode], **advised)[:2] == ([], [])
    if by_position := ff.check(root, frames_by="position").safe_episodes:
        assert outcome(root, by_position, frames_by="position")[:2] == ([], [])


COUNTED = (
    *("offsets not reset", "offsets a little on", "only starts not reset", "video starts late"),
    *("early offset", "late offset", "copied offsets", "a gap at a join", "late timestamps"),
)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[4] != ALL])
def test_by_default_each_frame_is_right_or_refused(root, name):
    spoil, _, _, _, safe = CASES[name]
    spoil(root)
    wrong, refused, _ = outcome(root)
    assert wrong == [] and refused == ([] if name in COUNTED else sorted({*ALL} - {*safe}))
    assert ff.check(root).unsafe_episodes == refused


def test_a_refusal_names_the_argument_that_settles_it(root):
    CASES["spare frames"][0](root)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(ValueError, match=r'episode 3.*2 frames after .*frames_by="time_only"') as raised,
    ):
        read(root)[18]
    assert raised.value.kind == "spare_frames" and "--frames-by=time_only" in raised.value.remedy.in_flags


def test_an_unlisted_episode_at_a_videos_end_is_harmless_where_keyframes_show_the_joins(root):
    joined([8, 6, 4, 5], gop=3)(root)
    assert outcome(root) == ([], [], ["spare_frames"])


def test_rows_whose_times_run_backwards_are_not_counted(root):
    edit_column(root / ROWS.format(1), "timestamp", lambda t: [t[0], t[2], t[1], *t[3:]])
    assert outcome(root)[:2] == ([], [3])


def test_windows_in_seconds_are_refused_where_fps_is_wrong(root):
    info(fps=15)(root)
    with pytest.raises(ValueError, match=r"episode 0.*30 rows a second.*delta_steps=") as raised:
        read(root, cameras=[], delta_timestamps={"action": [0, 1 / 15]})[0]
    assert raised.value.kind == "wrong_fps"
    with pytest.warns(UserWarning, match="30 rows a second"):
        assert read(root, cameras=[], delta_steps={"action": [0, 1]})[0]["action"][:, 0].tolist() == [0, -1]


@pytest.mark.parametrize(
    "name", ["offsets not reset", "video starts late", "late timestamps", "early offset"]
)
def test_going_by_position_is_advised_where_it_mends_everything(root, name):
    CASES[name][0](root)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match='frames_by="position"'):
        read(root, **TRUSTING)[:]
    assert outcome(root, frames_by="position") == ([], [], [])
    assert ff.check(root, frames_by="position").safe_episodes == ALL


@pytest.mark.parametrize("name", ["a dropped frame", "cut at its end", "starts late, and is short"])
def test_no_option_is_advised_that_would_give_a_neighbour(root, name):
    CASES[name][0](root)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError) as raised:
        read(root)[:]
    assert raised.value.remedy == "To go without the episode, pass episodes=."


def test_the_advised_tolerance_gives_each_row_its_own_frame(root):
    video(times=lambda t: [n + 0.3 * (n % 2) for n in t])(root)
    with pytest.raises(ValueError, match=r"tolerance_s=0\.01\."):
        read(root)[:]
    assert outcome(root, tolerance_s=0.01) == ([], [], [])


@pytest.mark.parametrize("version", ["v2.0", "v2.1"])
def test_a_video_of_one_episode_that_starts_late(tmp_path, version):
    make_dataset(tmp_path, version, LENGTHS, **LATE)
    assert outcome(tmp_path) == outcome(tmp_path, tolerance_s=0.1) == ([], [], ["wrong_offset"])
    assert outcome(tmp_path, **TRUSTING) == ([], ALL, [])
    assert outcome(tmp_path, frames_by="position") == ([], [], [])
    assert outcome(tmp_path, tolerance_s=0.1, **TRUSTING) == (ALL, [], ["wrong_offset"])
    assert ff.check(tmp_path, tolerance_s=0.1, **TRUSTING).safe_episodes == []


def test_two_videos_a_frame_apart_in_each_others_places(tmp_path):
    one, other = sorted(make_dataset(tmp_path, "v2.1", LENGTHS).glob("videos/*/*/*"))[:2]
    longer = other.read_bytes()
    shutil.copy(one, other)
    one.write_bytes(longer)
    assert outcome(tmp_path, **TRUSTING) == ([0, 1], [1], ["missing_frames", "spare_frames"])
    assert ff.check(tmp_path).unsafe_episodes == [0, 1]


def test_a_report_where_no_entry_can_be_used(root):
    entries(stop=dict.fromkeys(ALL))(root)
    report = ff.check(root)
    assert report.unsafe_episodes == ALL == [f.episode for f in report.faults if f.kind == "bad_metadata"]


def test_by_position_with_too_few_frames(tmp_path):
    path = make_dataset(tmp_path, "v2.1", LENGTHS) / "videos/chunk-000/cam/episode_000001.mp4"
    kept = [0, 1, 2, 4, 5, 6]
    write_video(path, [code(1, frame) for frame in kept], times_s=[frame / 30 for frame in kept])
    assert outcome(tmp_path, frames_by="position") == ([1], [1], ["shifted_frames"])


def test_position_reaches_helpers_workers_and_pickles(root, torch):
    NOT_RESET(root)
    dataset = pickle.loads(
        pickle.dumps(read(root, frames_by="position", delta_timestamps={"cam": [0, 1 / 30]}))
    )
    expected = [[code(e, f), code(e, min(f + 1, LENGTHS[e] - 1))] for e, f in PLACES]
    for workers in (0, 1):
        (batch,) = dataset.to_dataloader(36, num_workers=workers)
        assert painted_numbers(batch["cam"]) == expected
    with pytest.raises(ValueError, match="frames_by"):
        read(root, frames_by="number")


def test_gr00t_by_position(data):
    root, key = data / "lerobot/gr00t_sim_v20", "observation.images.ego_view"
    with pytest.warns(UserWarning, match='frames_by="position"'):
        read(root, cameras=[key])[0]
    items = read(root, cameras=[key], frames_by="position").__getitems__([0, 415])
    frames = ff.Video(root / f"videos/chunk-000/{key}/episode_000000.mp4").frames_at_indices([0, 415])
    assert np.array_equal([item[key] for item in items], frames.data)


def test_samplers_get_ranges_that_cover_each_row_once(root):
    CASES["ranges restart"][0](root)
    with pytest.warns(UserWarning, match="overlap. Episode 3 starts at 0"):
        dataset = read(root, episodes=[1, 4])
    episodes = dataset.meta.episodes
    assert (
        [0, *episodes["dataset_to_index"]]
        == [*episodes["dataset_from_index"], 36]
        == [0, 6, 13, 18, 26, 32, 36]
    )
    assert [dataset.absolute_to_relative_idx[int(item["index"])] for item in dataset[:]] == list(range(13))


def test_rows_in_another_order_than_their_episodes(root):
    """As lerobot does, samples go by `index`."""
    table = pq.read_table(root / ROWS.format(1))
    pq.write_table(pa.concat_tables([table[8:], table[:8]]), root / ROWS.format(1), row_group_size=5)
    edit_column(root / ROWS.format(1), "index", lambda _: list(range(18, 36)))
    entries(first={3: 28, 4: 18, 5: 24}, stop={3: 36, 4: 24, 5: 28})(root)
    items = read(root)[:]
    assert [int(item["index"]) for item in items] == list(range(36))
    assert [painted_numbers(item["cam"]) for item in items] == [
        code(*p) for p in PLACES[:18] + PLACES[26:] + PLACES[18:26]
    ]


@pytest.mark.parametrize("spoil", [entries(data={3: 0}), cut_rows(20)])
def test_images_follow_their_rows_to_another_file(tmp_path, spoil):
    make_dataset(tmp_path, lengths=LENGTHS, videos=(), images=["cam"], episodes_per_file=3)
    spoil(tmp_path)
    assert outcome(tmp_path) == ([], [], ["wrong_data_file"])
    assert ff.check(tmp_path, decode=True).safe_episodes == ALL


def without(name):
    return lambda root: edit_column(root / EPISODES, name, lambda _: None)


def name_the_tasks_column(root):
    pq.write_table(pa.table({"task_index": [0, 1], "text": TASKS}), root / "meta/tasks.parquet")


def add_to_the_statistics(root):
    edit_json(root / "meta/stats.json", lambda stats: stats.update(episodes=6, notes={"by": {"me": None}}))


@pytest.mark.parametrize(
    ("spoil", "kinds"),
    [
        (info(codebase_version="3.0"), []),
        (info(codebase_version="v3"), []),
        (info(codebase_version="v3.1"), ["newer_version"]),
        (info(data_path="data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"), []),
        (info(data_path="data/all.parquet"), []),
        (without("episode_index"), []),
        (without("dataset_from_index"), []),
        (without("dataset_to_index"), []),
        (without("length"), []),
        (without("data/chunk_index"), ["wrong_data_file"]),
        (name_the_tasks_column, []),
        (add_to_the_statistics, []),
    ],
)
def test_what_lerobot_never_looks_at_stops_nothing(root, spoil, kinds):
    spoil(root)
    assert outcome(root) == ([], [], kinds)
    with warnings.catch_warnings(action="ignore"):
        dataset = read(root)
        assert dataset[6]["task"] == TASKS[1] and list(dataset.meta.stats) == ["observation.state", "action"]
    assert dataset.meta.episodes["dataset_to_index"] == [6, 13, 18, 26, 32, 36]
    assert ff.check(root).safe_episodes == ALL


def test_entries_out_of_order_or_repeated(root):
    table = pq.read_table(root / EPISODES)
    pq.write_table(table.take([1, 0, 2, 3, 5, 4]), root / EPISODES)
    assert outcome(root) == ([], [], ["episode_order"])
    pq.write_table(table, (root / EPISODES).with_name("file-001.parquet"))
    assert outcome(root) == ([], [], ["repeated_episode"])


@pytest.mark.parametrize(
    "name", ["old.parquet", "chunk-000/old/file-000.parquet", "chunk-000/._file-000.parquet"]
)
def test_stray_parquet_files_are_ignored(root, name):
    (path := root / "meta/episodes" / name).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table([[0], [8], [8]], names=["episode_index", "length", "length"]), path)
    assert outcome(root) == ([], [], [])
    path.rename(root / "meta/episodes/chunk-000/old.parquet")
    with pytest.raises(ff.FramefeedError, match=r"old\.parquet has two columns 'length'"):
        read(root)


@pytest.mark.parametrize(("listed", "expected"), [(TASKS, TASKS), (TASKS[::-1], TASKS[::-1])])
def test_tasks_whose_numbers_are_not_their_positions(root, listed, expected):
    pq.write_table(pa.table({"task_index": [1, 0], "task": TASKS[::-1]}), root / "meta/tasks.parquet")
    entries(tasks={episode: [listed[episode % 2]] for episode in ALL})(root)
    with pytest.warns(UserWarning, match="task_index 1 at position 0"):
        dataset = read(root)
    assert [dataset[row]["task"] for row in (0, 6)] == expected


@pytest.mark.parametrize("listed", [[], TASKS])
def test_a_task_that_its_number_and_its_position_dispute_is_refused(root, listed):
    pq.write_table(pa.table({"task_index": [1, 0], "task": TASKS[::-1]}), root / "meta/tasks.parquet")
    entries(tasks={0: listed})(root)
    with pytest.warns(UserWarning, match="task_index 1 at position 0"):
        dataset = read(root)
    with pytest.raises(ValueError, match=r"episode 0.*do not say which is meant"):
        dataset[0]
    assert dataset[6]["task"] == TASKS[1]


def test_statistics_of_other_episodes_are_computed_from_the_rows(tmp_path):
    path = make_dataset(tmp_path, "v2.1", LENGTHS, videos=()) / "meta/episodes_stats.jsonl"
    first = {"min": [-5] * 3, "max": [0] * 3, "mean": [-2.5] * 3, "std": [1] * 3, "count": [6]}
    path.write_text(json.dumps({"episode_index": 0, "stats": {"action": first}}))
    with pytest.warns(UserWarning, match="covers 1 of 6 episodes"):
        stats = read(tmp_path, episodes=[1]).meta.stats["action"]
    assert (stats["mean"][0], stats["min"][0], stats["count"].tolist()) == (-17.5, -35, [36])


def undeclare(root, key):
    edit_json(root / "meta/info.json", lambda info: info["features"].pop(key))


def test_without_task_index_an_episode_has_the_task_that_it_lists(root):
    for file in (0, 1):
        edit_column(root / ROWS.format(file), "task_index", lambda _: None)
    entries(tasks={2: ["wave"], 5: []})(root)
    with pytest.warns(UserWarning, match="no column 'task_index'"):
        read(root)[0]
    undeclare(root, "task_index")
    (batch,) = read(root).to_dataloader(batch_sampler=[[0, 6, 13]])
    assert (batch["task"], batch["task_index"].tolist()) == ([*TASKS, "wave"], [0, 1, -1])
    assert ff.check(root).safe_episodes == [0, 1, 2, 3, 4]


def add_feature(root, shape, value):
    feature = {"dtype": "float32", "shape": shape, "names": None}
    edit_json(root / "meta/info.json", lambda info: info["features"].update(extra=feature))
    for path in root.glob("data/*/*") if value else []:
        table = pq.read_table(path)
        pq.write_table(
            table.append_column("extra", [list(map(value, table["episode_index"].to_pylist()))]), path
        )


@pytest.mark.parametrize("shape", [[None], [-1], [None, 2]])
def test_a_shape_that_varies(root, shape, torch):
    def value(episode):
        return np.full([episode + 1, *shape[1:]], episode / 2).tolist()

    add_feature(root, shape, value)
    dataset = read(root, array_type="torch")
    assert dataset.meta.shapes["extra"] == tuple(shape)
    assert (dataset[7]["extra"].tolist(), dataset[7]["extra"].dtype) == (value(1), torch.float32)
    alike, unlike = dataset.to_dataloader(batch_sampler=[[6, 7], [0, 35]])
    assert alike["extra"].tolist() == [value(1)] * 2
    assert all(map(torch.equal, unlike["extra"], map(torch.tensor, [value(0), value(5)])))
    assert read(root, delta_timestamps={"extra": [0, 1 / 30]})[35]["extra"].tolist() == [value(5)] * 2
    assert not ff.check(root).faults


def test_a_declared_column_that_the_files_lack_is_none(root):
    add_feature(root, [2], None)
    with pytest.warns(UserWarning, match="no column 'extra'"):
        assert read(root)[3]["extra"] is None


def in_rows(name, row, value):
    return lambda root: edit_column(
        root / ROWS.format(1), name, lambda old: [*old[:row], value, *old[row + 1 :]]
    )


def drop_row(root):
    table = pq.read_table(root / ROWS.format(1))
    pq.write_table(pa.concat_tables([table[:9], table[10:]]), root / ROWS.format(1))


def repeat_entry(root):
    table = pq.read_table(root / EPISODES)
    entries(tasks={4: ["other"]})(root)
    pq.write_table(table[4:5], (root / EPISODES).with_name("file-001.parquet"))


@pytest.mark.parametrize(
    "spoil",
    [
        entries(begin={4: None}),
        entries(file={4: None}),
        entries(stop={4: None}),
        entries(stop={4: 2}),
        in_rows("timestamp", 9, None),
        in_rows("episode_index", 9, None),
        in_rows("action", 9, [1.0]),
        in_rows("task_index", 9, 7),
        drop_row,
        repeat_entry,
    ],
)
def test_a_fault_in_one_episode_stops_no_other(root, spoil):
    spoil(root)
    others = [0, 1, 2, 3, 5]
    assert outcome(root, others)[:2] == ([], [])
    assert ff.check(root).safe_episodes == others
    with warnings.catch_warnings(action="ignore"), pytest.raises(ff.FramefeedError) as raised:
        read(root)[:]
    assert raised.value.episode == 4


def test_a_bad_line_of_an_episode_that_is_left_out(tmp_path):
    path = make_dataset(tmp_path, "v2.1", LENGTHS) / "meta/episodes.jsonl"
    path.write_text(path.read_text().replace('"length": 7', '"length": null'))
    assert outcome(tmp_path, [0, 2])[:2] == ([], [])
    assert ff.check(tmp_path).unsafe_episodes == [1]


def test_a_task_number_that_is_text_is_named(tmp_path):
    path = make_dataset(tmp_path, "v2.1", LENGTHS) / "meta/tasks.jsonl"
    path.write_text(path.read_text().replace('"task_index": 1', '"task_index": "1"'))
    assert outcome(tmp_path, [0, 2]) == ([], [], [])
    with pytest.raises(ValueError, match='entry 2 has task_index "1"'):
        read(tmp_path)[6]


def test_a_fault_in_a_camera_that_is_left_out(root):
    edit_json(
        root / "meta/info.json", lambda info: info["features"].update(bad={"dtype": "video", "shape": "?"})
    )
    edit_json(root / "meta/stats.json", lambda stats: stats.update(bad={"mean": None}))
    assert outcome(root, cameras=["cam"]) == ([], [], [])
    assert "action" in read(root, cameras=["cam"]).meta.stats and not ff.check(root, cameras=["cam"]).faults
    with pytest.raises(ValueError, match="the feature 'bad'"):
        read(root)


def tag(root, *matrix):
    for path in root.glob("videos/*/*/*"):
        content = bytearray(path.read_bytes())
        struct.pack_into(">2i4x2i", content, content.index(b"tkhd") + 44, *(each << 16 for each in matrix))
        path.write_bytes(content)


@pytest.mark.parametrize(("matrix", "turns"), [((-1, 0, 0, -1), 2), ((0, -1, 1, 0), 1), ((0, 1, -1, 0), 3)])
def test_rotation_tags_are_heeded_as_in_lerobot(sound, root, matrix, turns):
    tag(root, *matrix)
    stored = read(sound)[7]["cam"]
    turned, cached = np.rot90(stored, turns, (1, 2)), read(root, cache="8MiB")
    assert np.array_equal(read(root)[7]["cam"], turned)
    assert all(np.array_equal(cached[7]["cam"], turned) for _ in range(2))
    assert np.array_equal(read(root, video_backend="pyav")[7]["cam"], stored)
    augmented = read(root, augment=ff.Augment(brightness=(1, 1), crop_scale=(1, 1)))[7]["cam"]
    assert np.abs(augmented.astype(int) - turned).mean() < 3
    assert read(root, image_size=(32, 48))[7]["cam"].shape == (3, 32, 48)
    assert [fault.kind for fault in ff.check(root).faults] == ["wrong_description"] * 6 * (turns % 2)


def test_a_mirroring_tag_warns(root):
    tag(root, -1, 0, 0, 1)
    with pytest.warns(UserWarning, match="mirrors its pictures"):
        read(root)[0]


def test_a_report_is_plain_data(root):
    CASES["not reset, and a spare frame"][0](root)
    report = pickle.loads(pickle.dumps(ff.check(root)))
    fault, path = report.faults[0], root / "videos/cam/chunk-000/file-001.mp4"
    assert (fault.kind, fault.episode, fault.camera, fault.file) == ("wrong_offset", 3, "cam", str(path))
    assert json.dumps(report.safe_episodes) == "[0, 1, 2]" and json.dumps(vars(fault))
    with pytest.raises(ValueError) as raised:
        read(root)[18]
    fields = ("kind", "episode", "camera", "file", "remedy")
    assert [getattr(raised.value, name) for name in fields] == [getattr(fault, name) for name in fields]
