"""The files that `support.probes` reads: a sound source of each kind, and faulty ones under bad/."""

import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support.datasets import edit_column, edit_json, make_dataset
from support.media import write_video
from support.mixtures import make_other
from support.probes import DEPTH, STILL, TOP, WRIST
from support.recordings import image_file, make_bag

LENGTHS = (20, 13, 17)
MIXTURE = f"""
version = 1
samples = 40

[[source]]
lerobot = "v3.0"
weight = 2
episodes = {{start = 0, stop = 3, step = 2}}
drop = ["{WRIST}"]

[[source]]
lerobot = "wide"
weight = 1
cameras = ["top"]
rename = {{top = "{TOP}"}}

[[source]]
recordings = "*bag"
weight = 1.5
fps = 10
cameras = {{"{TOP}" = "/camera/front"}}
features = {{action = ["/joint_states.velocity", {{latest = "/gripper_cmd.data"}}]}}
task = {{latest = "/instruction.data"}}
"""
BAD_MIXTURES = {
    "not toml": "[[source",
    "no source": "samples = 5",
    "unknown key": 'colour = 1\n[[source]]\nlerobot = "../v3.0"',
    "unknown key in a source": '[[source]]\nlerobot = "../v3.0"\ncolour = 1',
    "text weight": '[[source]]\nlerobot = "../v3.0"\nweight = "heavy"',
    "two kinds": '[[source]]\nlerobot = "../v3.0"\nclips = "../clips"',
    "no fps": '[[source]]\nrecordings = "../bag"',
    "later version": 'version = 99\n[[source]]\nlerobot = "../v3.0"',
    "absent source": '[[source]]\nlerobot = "../absent"',
}


def _statistics(seed, cameras, quantiles):
    """Made-up statistics, which differ from those of any other seed."""
    random, stats = np.random.default_rng(seed), {}
    for key, shape in {"observation.state": 3, "action": 3, **dict.fromkeys(cameras, (3, 1, 1))}.items():
        middle = random.integers(0, 64, shape) / 64
        offsets = {"min": -2, "max": 2, "mean": 0, "std": 1} | quantiles
        stats[key] = {name: (middle + each).tolist() for name, each in offsets.items()} | {
            "count": [9 + seed]
        }
    return stats


def _with_statistics(root, seed, cameras):
    stats = _statistics(seed, cameras, {"q01": -1.5, "q50": 0.25, "q99": 1.5})
    (root / "meta/stats.json").write_text(json.dumps(stats))
    return root


def _depth_codes(number):
    return ((np.arange(64 * 96).reshape(64, 96) + 37 * number) % 4096).astype(np.uint16)


def _depth_frame(number):
    frame = av.VideoFrame(96, 64, "gray12le")
    plane = frame.planes[0]
    np.ndarray((64, 96), np.uint16, plane, 0, (plane.line_size, 2))[:] = _depth_codes(number)
    return frame


def _make_depth(root, version):
    """A colour video, a depth video in 12 bits, and depth as 16-bit PNG files."""
    make_dataset(root, version, LENGTHS, (TOP, DEPTH), (STILL,), episodes_per_file=3)
    for path in root.glob("videos/**/*.mp4"):
        if DEPTH in path.parts:
            frames = map(
                _depth_frame, range(sum(LENGTHS) if version == "v3.0" else LENGTHS[int(path.stem[-1])])
            )
            write_video(path, frames, "hevc", gop=4, pix_fmt="gray12le")
    for path in root.glob("data/*/*"):
        table = pq.read_table(path)
        files = [{"bytes": image_file(_depth_codes(n)), "path": None} for n in table["index"].to_pylist()]
        pq.write_table(table.drop_columns([STILL]).append_column(STILL, pa.array(files)), path)
    depth = {"shape": [64, 96, 1], "info": {"is_depth_map": True, "depth_unit": "mm"}}
    edit_json(
        root / "meta/info.json", lambda info: [info["features"][k].update(depth) for k in (DEPTH, STILL)]
    )


def make_main_dataset(root):
    make_dataset(root, "v3.0", LENGTHS, (TOP, WRIST), gop=6, b_frames=2, open_gop=True)
    return _with_statistics(root, 1, (TOP, WRIST))


def _write_faulty(root):
    def copy(name):
        return shutil.copytree(root / "v3.0", root / "bad" / name)

    video, rows = f"videos/{WRIST}/chunk-000/file-001.mp4", "data/chunk-000/file-001.parquet"
    (copy("info") / "meta/info.json").write_text("{")
    (copy("missing video") / video).unlink()
    (copy("missing rows") / rows).unlink()
    (copy("damaged rows") / rows).write_bytes(b"no table" * 20)
    (copy("not a video") / video).write_bytes(b"no video" * 20)
    write_video(copy("short video") / video, 12)
    edit_column(copy("narrow column") / rows, "action", lambda values: [each[:2] for each in values])
    edit_json(copy("wrong total") / "meta/info.json", lambda info: info.update(total_frames=51))
    (shutil.copytree(root / "bag", root / "bad/bag") / "bag_1.mcap").unlink()
    whole = (root / "bag/bag_0.mcap").read_bytes()
    (root / "bad/cut.mcap").write_bytes(whole[: len(whole) * 2 // 3])
    for name, text in BAD_MIXTURES.items():
        (root / f"bad/{name}.toml").write_text(text)


def write_sources(root):
    make_main_dataset(root / "v3.0")
    make_dataset(root / "v2.1", "v2.1", LENGTHS, (TOP,), (STILL,), codec="av1", image_format="JPEG")
    lines = (json.dumps({"episode_index": n, "stats": _statistics(n, (TOP,), {})}) for n in range(3))
    (root / "v2.1/meta/episodes_stats.jsonl").write_text("\n".join(lines))
    _with_statistics(make_dataset(root / "images", "v3.0", LENGTHS, (), (TOP, STILL)), 2, (TOP, STILL))
    _make_depth(root / "depth", "v3.0")
    _make_depth(root / "depth v2.1", "v2.1")
    make_other(root / "wide")
    make_bag(root / "bag")
    make_bag(root / "other_bag", 36, (20,), compression="lz4")
    write_video(root / "clips/a.mp4", 30, b_frames=2)
    write_video(root / "clips/deeper/b.mkv", range(100, 125), "vp9", gop=8)
    write_video(root / "clips/z.ts", range(200, 220), "hevc", gop=5)
    (root / "mix.toml").write_text(MIXTURE)
    (root / "clips.toml").write_text('[[source]]\nclips = "clips"\nclip_len = 4\n')
    _write_faulty(root)
    return root
