"""The formats that the conformance suite runs on. A format joins with one `Entry`.

Each entry writes the same data: three episodes of 20, 13 and 17 rows at 30 fps, with a camera called
"video" whose frames are `FRAMES`, painted, and a column "action" whose values are `ACTIONS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import framefeed as ff
from support import bags, hdf5, recordings, rlds, zarr_stores
from support.datasets import code, make_dataset
from support.media import paint, write_video
from support.tables import to_lance, to_paimon

LENGTHS, FPS, CAMERA = (20, 13, 17), 30, "video"
EDGES = np.cumsum([0, *LENGTHS])
EPISODES = [[code(episode, frame) for frame in range(length)] for episode, length in enumerate(LENGTHS)]
FRAMES = np.concatenate(EPISODES)
ACTIONS = -(np.arange(len(FRAMES))[:, None] + np.arange(3) / 4).astype(np.float32)


@dataclass(frozen=True)
class Entry:
    name: str
    write: Callable
    """`write(folder)` writes the data."""
    last_pictures: str | None
    """A pattern for the files that hold the last episode's pictures, or None if they lie in memory."""
    format: str | None = None
    """Its name in the registry, if it is there."""
    path: str | list[str] | None = None
    """What `open_dataset` takes, within the folder."""
    options: dict = field(default_factory=dict)
    """What it must be opened with, in a form that both Python and a TOML file take."""
    episodes: Callable | None = None
    """In place of `path`: `episodes(folder)` gives the argument of `Dataset.from_episodes`."""
    has_columns: bool = True
    """False for clips. They have no "action", and their windows lie inside an episode, with no padding."""
    is_table: bool = False
    """A table's own library finds its files, so an error about one of them need not name it."""

    def location(self, folder):
        return f"{folder}/{self.path}" if isinstance(self.path, str) else [f"{folder}/{p}" for p in self.path]

    def open(self, folder, **options):
        """`folder` is a path or a URL."""
        options = {"array_type": "numpy", "return_uint8": True} | self.options | options
        if self.episodes:
            return ff.Dataset.from_episodes(self.episodes(folder), fps=FPS, **options)
        if not self.has_columns and "delta_steps" not in options:
            options["clip_len"] = 1
        return ff.open_dataset(self.location(folder), **options)


def _write_lerobot(version, folder, **options):
    return make_dataset(folder / "set", version, LENGTHS, **{"videos": [CAMERA], "gop": 4} | options)


def _write_recordings(folder, suffix=".mcap", write=recordings.write_recording):
    for episode, frames in enumerate(EPISODES):
        joints = [
            message._replace(fields=message.fields | {"position": action.tolist()})
            for message, action in zip(recordings.joint_messages(len(frames)), ACTIONS[EDGES[episode] :])
        ]
        video = recordings.video_messages(recordings.encode(frames, gop=4), topic=CAMERA)
        write(folder / f"{episode}{suffix}", recordings.by_time(video, joints))


def _write_videos(folder):
    for episode, frames in enumerate(EPISODES):
        write_video(folder / f"videos/{episode}.mp4", frames, gop=6, b_frames=2)


def _write_rlds(folder):
    episodes = [
        {
            CAMERA: [recordings.image_file(paint(each), "JPEG") for each in frames],
            "action": ACTIONS[first:stop],
        }
        for frames, first, stop in zip(EPISODES, EDGES, EDGES[1:])
    ]
    steps = {CAMERA: rlds.image(64, 96, 3), "action": rlds.tensor("float32", 3)}
    rlds.write_rlds(folder / "set", steps, [episodes[:2], episodes[2:]])


def _write_zarr(name, folder, **options):
    arrays = {CAMERA: np.stack([paint(each) for each in FRAMES]), "action": ACTIONS}
    zarr_stores.write_store(folder / name, arrays, EDGES[1:], **options)


def _write_hdf5(store, folder):
    for episode, (first, stop) in enumerate(zip(EDGES, EDGES[1:])):  # noqa: RUF007
        arrays = {CAMERA: store(hdf5.painted(episode, stop - first)), "action": ACTIONS[first:stop]}
        hdf5.write_hdf5(folder / f"episode_{episode}.hdf5", arrays, {"/": {"fps": FPS}})


def _write_mixture(folder):
    _write_lerobot("v3.0", folder)
    _write_recordings(folder)
    (folder / "mix.toml").write_text(
        '[[source]]\nlerobot = "set"\nepisodes = [0, 1]\n'
        '[[source]]\nrecordings = "2.mcap"\nfps = 30\nfeatures = {action = "/joint_states.position"}\n'
    )


def _write_image_files(folder):
    for number in FRAMES.tolist():
        (folder / f"{number}.jpg").write_bytes(recordings.image_file(paint(number), "JPEG"))


def _episodes(pictures, folder):
    return [
        {CAMERA: pictures(folder, episode), "action": ACTIONS[first:stop], "task": "fold the towel"}
        for episode, (first, stop) in enumerate(zip(EDGES, EDGES[1:]))  # noqa: RUF007
    ]


ENTRIES = [
    Entry("lerobot v3.0", partial(_write_lerobot, "v3.0"), "set/videos/*/*/file-001.mp4", "lerobot", "set"),
    Entry("lerobot v2.1", partial(_write_lerobot, "v2.1"), "set/videos/*/*/*002.mp4", "lerobot", "set"),
    Entry(
        "lerobot images",
        partial(_write_lerobot, "v3.0", videos=[], images=[CAMERA]),
        "set/data/*/file-001.parquet",
        "lerobot",
        "set",
    ),
    *(
        Entry(
            name,
            partial(_write_recordings, suffix=suffix, write=write),
            f"2{suffix}",
            "recordings",
            [f"{episode}{suffix}" for episode in range(3)],
            {"fps": FPS, "features": {"action": "/joint_states.position"}},
        )
        for name, suffix, write in [
            ("recordings", ".mcap", recordings.write_recording),
            ("ros1 bags", ".bag", bags.write_ros1),
            ("db3 bags", ".db3", bags.write_db3),
        ]
    ),
    Entry("clips", _write_videos, "videos/2.mp4", "clips", "videos", has_columns=False),
    Entry("rlds", _write_rlds, "set/*-00001-of-00002", "rlds", "set", {"fps": FPS}),
    Entry(
        "zarr 2",
        partial(_write_zarr, "set.zarr", rows=11),
        "set.zarr/data/video/4.0.0.0",
        "zarr",
        "set.zarr",
        {"fps": FPS},
    ),
    Entry(
        "zarr 3 in shards, zipped",
        partial(_write_zarr, "set.zarr.zip", version=3, rows=2, shard_rows=8),
        "set.zarr.zip",
        "zarr",
        "set.zarr.zip",
        {"fps": FPS},
    ),
    *(
        Entry(
            f"hdf5 {name}",
            partial(_write_hdf5, store),
            "*_2.hdf5",
            "hdf5",
            [f"episode_{n}.hdf5" for n in range(3)],
        )
        for name, store in {
            "raw": lambda pictures: pictures,
            "gzip": lambda pictures: {"data": pictures, "chunks": (6, 40, 48, 1), "compression": "gzip"},
            "jpeg": lambda pictures: hdf5.variable(
                [recordings.image_file(each, "JPEG") for each in pictures]
            ),
        }.items()
    ),
    Entry("mixture", _write_mixture, "2.mcap", path="mix.toml"),
    Entry(
        "episodes of videos",
        _write_videos,
        "videos/2.mp4",
        episodes=partial(_episodes, lambda folder, n: f"{folder}/videos/{n}.mp4"),
    ),
    Entry(
        "episodes of image files",
        _write_image_files,
        f"{FRAMES[-1]}.jpg",
        episodes=partial(_episodes, lambda folder, n: [f"{folder}/{each}.jpg" for each in EPISODES[n]]),
    ),
    Entry(
        "episodes of arrays",
        lambda folder: None,
        None,
        episodes=partial(_episodes, lambda _, n: np.stack([paint(each) for each in EPISODES[n]])),
    ),
]

# These need the peers, and run from tests/peers.
TABLE_ENTRIES = [
    Entry(
        "lance",
        lambda folder: to_lance(_write_lerobot("v3.0", folder), folder / "lance"),
        "lance/videos.lance/data/**/*.*",
        "lerobot",
        "lance",
        is_table=True,
    ),
    Entry(
        "paimon",
        lambda folder: to_paimon(_write_lerobot("v3.0", folder), folder / "warehouse"),
        "warehouse/default.db/set/**/*.video",
        "paimon",
        "warehouse/default.db/set",
        is_table=True,
    ),
]
