"""Datasets of DROID's shape and size. Their rows are real files, and their videos are hard links."""

import json
import os
import shutil
from itertools import chain, cycle, islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import inputs
from support.datasets import edit_json, episode_rows, write_meta
from support.media import decode_from_start, write_video

CAMERAS = [f"observation.images.{name}" for name in ("wrist_left", "exterior_1_left", "exterior_2_left")]
LENGTH, FPS, SIZE, WIDTH = 333, 15, (180, 320), 8
# Episodes in a v3.0 file: lerobot starts a new video at 200 MB, and a new table at 100 MB.
IN_A_VIDEO, IN_A_TABLE = 250, 2500
_MAX_LINKS = 50_000
LAYOUTS = ("v3.0", "v3.0 converted", "v2.1")
"""lerobot's recorder writes a row group for each episode, and its converter from v2.1 one for each file."""


def _footage(folder):
    """For each camera, an episode of DROID's own footage as lerobot encodes it, and a v3.0 file of those."""
    clips = inputs.G1.parents[1] / "droid_clips"
    for number in range(len(CAMERAS)):
        frames = chain.from_iterable(map(decode_from_start, sorted(clips.glob(f"*/{number}.mp4"))))
        small = [frame.reformat(SIZE[1], SIZE[0], "rgb24").to_ndarray() for frame in islice(frames, LENGTH)]
        one = folder / f"{number}-1.mp4"
        write_video(one, islice(cycle(small), LENGTH), "av1", gop=2, size=SIZE, fps=FPS)
        inputs.repeated(one, folder / f"{number}-{IN_A_VIDEO}.mp4", IN_A_VIDEO)


def _place(version, number):
    return f"chunk-{number // 1000:03d}/" + (
        f"episode_{number:06d}" if version == "v2.1" else f"file-{number:03d}"
    )


def _link_videos(root, version, episodes):
    footage, per_file = inputs.built("droid-footage", _footage), 1 if version == "v2.1" else IN_A_VIDEO
    for camera, key in enumerate(CAMERAS):
        for number in range(episodes // per_file):
            place = _place(version, number)
            path = (
                root
                / "videos"
                / f"{place.replace('/', f'/{key}/') if per_file == 1 else f'{key}/{place}'}.mp4"
            )
            if number % 1000 == 0:
                path.parent.mkdir(parents=True)
            if number % _MAX_LINKS == 0:
                original = shutil.copyfile(footage / f"{camera}-{per_file}.mp4", path)
            else:
                os.link(original, path)


def _rows(episode, tasks, random):
    rows = episode_rows(episode, LENGTH, episode * LENGTH, FPS, WIDTH)
    for key in ("action", "observation.state"):
        rows[key] = pa.ListArray.from_arrays(rows[key].offsets, random.random(WIDTH * LENGTH, np.float32))
    return pa.table(rows | {"task_index": np.full(LENGTH, episode % tasks)})


def _entry(version, episode, sentences):
    entry = {"episode_index": episode, "tasks": [sentences[episode % len(sentences)]], "length": LENGTH}
    if version == "v3.0":
        entry |= {"dataset_from_index": episode * LENGTH, "dataset_to_index": (episode + 1) * LENGTH}
        entry |= {"data/chunk_index": 0, "data/file_index": episode // IN_A_TABLE}
        file, place = divmod(episode, IN_A_VIDEO)
        spans = {"from_timestamp": place * LENGTH / FPS, "to_timestamp": (place + 1) * LENGTH / FPS}
        for name, value in ({"chunk_index": 0, "file_index": file} | spans).items():
            entry |= {f"videos/{key}/{name}": value for key in CAMERAS}
    return entry


def _write_tasks(root, version, sentences):
    tasks = [{"task_index": number, "task": task} for number, task in enumerate(sentences)]
    if version == "v3.0":
        import pandas

        pandas.DataFrame(tasks).set_index("task").to_parquet(root / "meta/tasks.parquet")
    else:
        (root / "meta/tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tasks))
    edit_json(root / "meta/info.json", lambda info: info.update(total_tasks=len(tasks)))


def droid(layout, episodes):
    """As in DROID, about two episodes in three have a sentence of their own."""
    version = layout.split()[0]

    def build(root):
        random, per_file = np.random.default_rng(0), IN_A_TABLE if version == "v3.0" else 1
        sentences = [
            f"put object {n} in the bowl, and then close the drawer" for n in range(episodes * 2 // 3)
        ]
        for number in range(episodes // per_file):
            members = range(number * per_file, (number + 1) * per_file)
            table = pa.concat_tables(_rows(episode, len(sentences), random) for episode in members)
            path = root / f"data/{_place(version, number)}.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(table, path, row_group_size=len(table) if "converted" in layout else LENGTH)
        _link_videos(root, version, episodes)
        entries = [_entry(version, episode, sentences) for episode in range(episodes)]
        write_meta(root, version, entries, CAMERAS, [], FPS, SIZE, WIDTH)
        _write_tasks(root, version, sentences)

    return inputs.built(f"droid-{layout.replace(' ', '-')}-{episodes}", build)
