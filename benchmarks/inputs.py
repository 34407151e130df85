"""Benchmark inputs, built once under .bench/ from the G1 dataset."""

import io
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from support.datasets import edit_json, episode_rows, write_meta
from support.media import decode_from_start, write_video

REPOSITORY = Path(__file__).absolute().parents[1]
WORK = REPOSITORY / ".bench"
G1 = Path(os.environ.get("FRAMEFEED_DATA") or REPOSITORY.parent / "shared/data") / "lerobot/g1_v30"
CAMERA = "observation.images.cam_high"


def built(name, build):
    """The input of this name, built in a scratch place first so that an interruption leaves no half."""
    path = WORK / name
    if not path.exists():
        scratch = WORK / f"partial-{name}"
        shutil.rmtree(scratch, ignore_errors=True)
        WORK.mkdir(exist_ok=True)
        print(f"building {name}", file=sys.stderr)
        build(scratch)
        scratch.rename(path)
    return path


def g1_videos():
    if not G1.is_dir():
        sys.exit(f"The benchmarks need the G1 dataset in {G1}. Set FRAMEFEED_DATA; see docs/benchmarks.md.")
    return sorted(G1.glob(f"videos/{CAMERA}/*/*.mp4"))


def _g1_with_cameras(root, cameras, size, codec="av1", gop=2):
    """G1's rows, with each camera's files encoded anew from a view of G1's footage."""
    shutil.copytree(G1, root, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("videos"))
    for folder, _, _ in os.walk(root):
        os.chmod(folder, 0o755)

    def encode(key, source):
        frames = (
            cameras[key](frame.reformat(size[1], size[0], "rgb24").to_ndarray())
            for frame in decode_from_start(source)
        )
        path = root / "videos" / key / source.parent.name / source.name
        write_video(path, map(np.ascontiguousarray, frames), codec, gop=gop, size=size)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda job: encode(*job), [(key, source) for key in cameras for source in g1_videos()]))

    def declare(info):
        feature = info["features"].pop(CAMERA) | {"shape": [*size, 3]}
        feature["info"] |= {"video.height": size[0], "video.width": size[1], "video.codec": codec}
        info["features"] |= dict.fromkeys(cameras, feature)

    edit_json(root / "meta/info.json", declare)
    edit_json(root / "meta/stats.json", lambda stats: stats.update(dict.fromkeys(cameras, stats[CAMERA])))
    (path,) = root.glob("meta/episodes/*/*.parquet")
    table = pq.read_table(path)
    columns = {name.replace(CAMERA, key): table[name] for name in table.column_names for key in cameras}
    pq.write_table(pa.table(columns), path)


def _copies(root, source, count):
    """A v3.0 dataset of one camera, `count` times over. The videos are links."""
    shutil.copytree(source, root, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("*.mp4"))
    (rows,), (episodes,) = root.glob("data/*/*.parquet"), root.glob("meta/episodes/*/*.parquet")
    videos = sorted(source.glob(f"videos/{CAMERA}/*/*.mp4"))
    row_count, episode_count = (pq.read_metadata(each).num_rows for each in (rows, episodes))
    shifts = dict.fromkeys(("index", "dataset_from_index", "dataset_to_index"), row_count)
    shifts |= {"episode_index": episode_count, f"videos/{CAMERA}/file_index": len(videos)}
    for path in (rows, episodes):
        table, copies = pq.read_table(path), []
        for copy in range(count):
            shifted = {
                k: table[k].to_numpy() + copy * n for k, n in shifts.items() if k in table.column_names
            }
            copies.append(pa.table(dict(zip(table.column_names, table.columns)) | shifted, table.schema))
        pq.write_table(pa.concat_tables(copies), path)
    for number, video in enumerate(videos * count):
        os.link(video, root / f"videos/{CAMERA}/chunk-000/file-{number:03d}.mp4")
    totals = {"total_frames": count * row_count, "total_episodes": count * episode_count}
    totals["splits"] = {"train": f"0:{count * episode_count}"}
    edit_json(root / "meta/info.json", lambda info: info.update(totals))


def with_images(root, kind, size, lengths, different=None):
    """G1's footage as images in Parquet, a row group for each episode. Only so many are `different`."""

    def encoded(frame):
        picture, file = Image.fromarray(frame.reformat(size[1], size[0], "rgb24").to_ndarray()), io.BytesIO()
        picture.save(file, kind, quality=95)
        return {"bytes": file.getvalue(), "path": None}

    frames = (frame for path in g1_videos() for frame in decode_from_start(path))
    pictures, entries, first = cycle(map(encoded, islice(frames, different))), [], 0
    (root / "data/chunk-000").mkdir(parents=True)
    tables = []
    for episode, length in enumerate(lengths):
        rows = episode_rows(episode, length, first, 30, 28) | {CAMERA: list(islice(pictures, length))}
        tables.append(pa.table(rows))
        entry = {"episode_index": episode, "length": length, "data/chunk_index": 0, "data/file_index": 0}
        entries.append(entry | {"dataset_from_index": first, "dataset_to_index": (first := first + length)})
    pq.write_table(
        pa.concat_tables(tables), root / "data/chunk-000/file-000.parquet", row_group_size=lengths[0]
    )
    write_meta(root, "v3.0", entries, [], [CAMERA], 30, size, 28)


def copies_in(name):
    return int(name.partition("-x")[2] or 1)


def dataset(name):
    if name in ("g1-PNG", "g1-JPEG"):
        return built(name, lambda root: with_images(root, name[3:], (256, 256), [239] * 12, 700))
    if (count := copies_in(name)) > 1:
        return built(name, lambda root: _copies(root, dataset(name.partition("-x")[0]), count))
    views = {
        CAMERA: lambda a: a,
        "observation.images.mirrored": lambda a: a[:, ::-1],
        "observation.images.flipped": lambda a: a[::-1],
        "observation.images.turned": lambda a: a[::-1, ::-1],
    }
    if name == "small":
        return built(name, lambda root: _g1_with_cameras(root, {CAMERA: views[CAMERA]}, (96, 96)))
    if name == "cameras":
        return built(name, lambda root: _g1_with_cameras(root, views, (480, 640)))
    if name.startswith("g1-h264-"):
        encoding = (192, 256), "h264", int(name.rpartition("-")[2])
        return built(name, lambda root: _g1_with_cameras(root, {CAMERA: views[CAMERA]}, *encoding))
    g1_videos()
    return G1


def lance(name):
    converter = Path(sys.executable).with_name("lerobot-lance-convert")
    command = [converter, "--root", dataset(name), "--out"]
    return built(
        f"{name}-lance", lambda out: subprocess.run([*command, out], check=True, capture_output=True)
    )


def clips(codec, gop, count=8):
    """`count` files of 500 G1 frames, with the encoder's own B-frame and open-GOP defaults."""

    def build(folder):
        def encode(number):
            frames = islice(decode_from_start(g1_videos()[number % 2]), 500 * (number // 2), None)
            shape = f"keyint={gop}:min-keyint={gop}:scenecut=0"
            options = (
                {"x264-params": shape} if codec == "h264" else {"x265-params": f"{shape}:log-level=none"}
            )
            write_video(
                folder / f"{number}.mp4",
                islice(frames, 500),
                codec,
                size=(480, 640),
                options=options | {"preset": "veryfast"},
            )

        for number in range(2):
            encode(number)
        for number in range(2, count):
            shutil.copy(folder / f"{number % 2}.mp4", folder / f"{number}.mp4")

    return sorted(built(f"{codec}-{gop}", build).iterdir())


def repeated(source, path, times):
    """The packets of `source`, `times` over."""
    with av.open(str(path), "w", format="mp4") as new:
        stream, shift = None, 0
        for _ in range(times):
            with av.open(str(source)) as old:
                stream = stream or new.add_stream_from_template(old.streams.video[0], opaque=True)
                for packet in old.demux(video=0):
                    if packet.size:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        new.mux(packet)
                shift += old.streams.video[0].duration


def one_hour():
    def build(path):
        repeated(write_video(WORK / "minute.mp4", 1800, gop=30, b_frames=2), path, 60)

    return built("hour.mp4", build)
