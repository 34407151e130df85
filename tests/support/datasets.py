"""Small LeRobot datasets in each layout, whose pixels say which camera, episode and frame they are."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support.media import paint, write_video

TASKS = ["pick up the cube", "put it down"]


def code(episode, frame, camera=0):
    """The number painted in a frame. Cameras count videos first, and then images."""
    return camera << 22 | episode % 256 << 14 | frame


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def edit_column(path, name, change):
    """Replace a Parquet column by `change` of its list of values, or drop it if that gives None."""
    table = pq.read_table(path)
    values = change(table[name].to_pylist())
    rest = table.drop_columns([name])
    pq.write_table(
        rest if values is None else rest.append_column(name, pa.array(values, table[name].type)), path
    )


def _image(number, size, image_format):
    from PIL import Image  # Late, since the GPU tests run without Pillow.

    file = io.BytesIO()
    Image.fromarray(paint(number, size)).save(file, image_format)
    return {"bytes": file.getvalue(), "path": None}


def _lists(values):
    offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
    return pa.ListArray.from_arrays(offsets, values.reshape(-1))


def episode_rows(episode, length, first_index, fps, width=3):
    index = np.arange(first_index, first_index + length)
    state = (index[:, None] + np.arange(width) / 4).astype(np.float32)
    return {
        "observation.state": _lists(state),
        "action": _lists(-state),
        "timestamp": (np.arange(length) / fps).astype(np.float32),
        "frame_index": np.arange(length),
        "episode_index": np.full(length, episode),
        "index": index,
        "task_index": np.full(length, episode % 2),
    }


def make_dataset(
    root,
    version="v3.0",
    lengths=(20, 13, 17),
    videos=("cam",),
    images=(),
    *,
    fps=30,
    size=(64, 96),
    episodes_per_file=2,
    image_format="PNG",
    join_gap_s=0.0,
    **encoding,
):
    """`encoding` goes to `write_video`, and defaults to H.264 with a GOP of 2."""
    root, v3 = Path(root), version == "v3.0"
    encoding = {"gop": 2, "fps": fps, "size": size} | encoding
    per_file = episodes_per_file if v3 else 1
    firsts = np.cumsum([0, *lengths]).tolist()
    episodes = [{"episode_index": e, "tasks": [TASKS[e % 2]], "length": n} for e, n in enumerate(lengths)]
    for file, begin in enumerate(range(0, len(lengths), per_file)):
        members = range(begin, min(begin + per_file, len(lengths)))
        chunk, number = divmod(file, 1000)
        stem = f"chunk-{chunk:03d}/" + (f"file-{number:03d}" if v3 else f"episode_{begin:06d}")
        tables, times_s = [], []
        for e in members:
            rows = episode_rows(e, lengths[e], firsts[e], fps)
            for camera, key in enumerate(images, len(videos)):
                rows[key] = [_image(code(e, f, camera), size, image_format) for f in range(lengths[e])]
            tables.append(pa.table(rows))
            from_s = len(times_s) / fps + (e - begin) * join_gap_s
            times_s += [from_s + frame / fps for frame in range(lengths[e])]
            if v3:
                episodes[e] |= {"dataset_from_index": firsts[e], "dataset_to_index": firsts[e + 1]}
                for prefix in ("data", *(f"videos/{key}" for key in videos)):
                    episodes[e] |= {f"{prefix}/chunk_index": chunk, f"{prefix}/file_index": number}
                for key in videos:
                    episodes[e][f"videos/{key}/from_timestamp"] = from_s
                    episodes[e][f"videos/{key}/to_timestamp"] = from_s + lengths[e] / fps
        (root / "data" / stem).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(
            pa.concat_tables(tables), root / f"data/{stem}.parquet", row_group_size=max(16, len(times_s) // 3)
        )
        for camera, key in enumerate(videos):
            path = root / "videos" / (f"{key}/{stem}.mp4" if v3 else stem.replace("/", f"/{key}/") + ".mp4")
            numbers = [code(e, frame, camera) for e in members for frame in range(lengths[e])]
            write_video(path, numbers, times_s=times_s if join_gap_s else None, **encoding)
    write_meta(root, version, episodes, videos, images, fps, size)
    return root


def write_meta(root, version, episodes, videos, images, fps, size, width=3):
    v3, meta = version == "v3.0", root / "meta"
    meta.mkdir(parents=True, exist_ok=True)
    features = {
        key: {"dtype": "float32", "shape": [width], "names": None} for key in ("observation.state", "action")
    }
    for dtype, keys in (("video", videos), ("image", images)):
        names = ["height", "width", "channels"]
        features |= {key: {"dtype": dtype, "shape": [*size, 3], "names": names} for key in keys}
    features["timestamp"] = {"dtype": "float32", "shape": [1], "names": None}
    for key in ("frame_index", "episode_index", "index", "task_index"):
        features[key] = {"dtype": "int64", "shape": [1], "names": None}
    info = {
        "codebase_version": version,
        "robot_type": "painted",
        "fps": fps,
        "total_episodes": len(episodes),
        "total_frames": sum(episode["length"] for episode in episodes),
        "total_tasks": len(TASKS),
        "chunks_size": 1000,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        if v3
        else "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        if v3
        else "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        "features": features,
    }
    (meta / "info.json").write_text(json.dumps(info, indent=2))
    stats = {key: {"mean": [0.0] * width, "std": [1.0] * width} for key in ("observation.state", "action")}
    (meta / "stats.json").write_text(json.dumps(stats))
    tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
    if v3:
        (meta / "episodes/chunk-000").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(episodes), meta / "episodes/chunk-000/file-000.parquet")
        pq.write_table(pa.Table.from_pylist(tasks), meta / "tasks.parquet")
    else:
        for name, rows in (("episodes", episodes), ("tasks", tasks)):
            (meta / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
