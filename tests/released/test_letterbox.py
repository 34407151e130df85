"""A letterbox now rounds down. Frames that were cached at another size are not served, and the others are."""

import numpy as np
import pytest

import framefeed as ff
from support.datasets import make_dataset
from support.loading import run_script
from support.media import write_video
from support.pictures import raw, write_pictures
from support.released import LATEST, ON_RELEASED, released_source

# Within 48 by 48, the first is 32 high either way, and the second 33.6.
SIZES = {"same": (64, 96), "other": (56, 80)}
OPEN = """
def opened(root, name, **options):
    options |= {"array_type": "numpy", "image_size": (48, 48), "letterbox": True}
    if name == "clips":
        return ff.ClipDataset([f"{root}/same.mp4", f"{root}/other.mp4"], 1, **options)
    if name == "recordings":
        paths = [f"{root}/same.mcap", f"{root}/other.mcap"]
        return ff.RecordingDataset(paths, 30, {"cam": "/camera/front"}, **options)
    return ff.LeRobotDataset(f"{root}/{name}", **options)
"""
HITS = {"clips": 3, "recordings": 3, "same": 6, "other": 0}


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    root = tmp_path_factory.mktemp("letterbox")
    for name, size in SIZES.items():
        write_video(root / f"{name}.mp4", 3, size=size)
        make_dataset(root / name, lengths=(3,), images=["still"], size=size)
        white = raw(np.full((*size, 3), 255, np.uint8), "rgb8", height=size[0], width=size[1])
        write_pictures(root / f"{name}.mcap", white, white, white)
    fill = f"for name in {list(HITS)}:\n    opened(root, name, cache_dir=f'{{root}}/cache/{{name}}')[:]\n"
    run_script(ON_RELEASED + OPEN + fill, root, released_source(LATEST))
    return root


@pytest.mark.parametrize("name", HITS)
def test_only_frames_of_the_same_size_hit(filled, name):
    exec(OPEN, names := {"ff": ff})
    cached, plain = (
        names["opened"](filled, name, cache_dir=filled / "cache" / name),
        names["opened"](filled, name),
    )
    for hits in (HITS[name], HITS[name] + 6):
        for item, expected in zip(cached[:], plain[:], strict=True):
            assert all(np.array_equal(item[key], expected[key]) for key in plain.meta.camera_keys)
        assert cached.counters.cache_hits == hits
