"""The same programs on this code and on the first release, which is taken from git."""

import shutil

import pytest

from support.datasets import make_dataset
from support.loading import checked, read, run_script
from support.released import FIRST, ON_RELEASED, released_source


@pytest.fixture(scope="module")
def released():
    return released_source(FIRST)


def test_orders_pixels_and_the_turns_of_user_code_are_the_same(released, tmp_path):
    root = make_dataset(tmp_path, videos=["cam", "wrist"], images=["still"], gop=8, b_frames=2, open_gop=True)
    script = """
import random, zlib
def noisy(window):
    return window + random.random()
def sampler():
    for _ in range(40):
        yield random.randrange(50)
def collate(items):
    return {key: np.stack([item[key] for item in items]) + random.random() for key in ("cam", "index")}
steps = {"cam": [-0.1, 0], "still": [0], "action": [0, 0.1]}
for transform in (None, noisy):
    dataset = ff.LeRobotDataset(root, delta_timestamps=steps, image_transforms=transform, array_type="numpy")
    for options in (
        {"shuffle": True, "seed": 3, "rank": 1, "world_size": 2},
        {"shuffle": "blocks", "block_size": 4, "pool_blocks": 3},
        {"sampler": sampler(), "collate_fn": collate},
        {"sampler": sampler(), "prefetch_factor": 4},
    ):
        random.seed(0)
        loader = dataset.to_dataloader(6, **options)
        for batch in loader:
            sums = {key: (each.shape, zlib.crc32(each)) for key, each in batch.items() if key != "task"}
            print(sums, random.random(), loader.state_dict())
"""
    expected = run_script(ON_RELEASED + script, root, released)
    assert len(expected.splitlines()) == 56 and run_script(script, root) == expected


def test_a_cache_folder_that_it_filled_still_hits(released, tmp_path):
    script = """
dataset = ff.LeRobotDataset(root, cache_dir=root + "-cache", array_type="numpy", return_uint8=True)
checked(dataset.to_dataloader(8, shuffle=True))
print(dataset.counters.packets_decoded, dataset.counters.cache_hits)
"""
    root = make_dataset(tmp_path / "dataset")
    run_script(ON_RELEASED + script, root, released)
    assert run_script(script, root) == "0 50\n"


@pytest.mark.parametrize("cameras", [{}, {"videos": [], "images": ["cam"]}], ids=["video", "images"])
def test_a_cache_folder_that_it_filled_lives_on(released, tmp_path, in_process, cameras):
    """It holds one dead copy's frames and one live one's, and is full.

    Batches fill it one at a time, since the release may store a frame twice where they overlap.
    """
    script = """
import shutil
for run in range(2):
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(root + "-master", root)
    dataset = ff.LeRobotDataset(root, cache=sys.argv[3], cache_dir=root + "-cache", array_type="numpy")
    for first in range(7):
        dataset.__getitems__(list(range(first, 50, 7)))
"""
    frame_bytes = 64 * 96 * (3 if cameras else 1.5) + 128
    root, master = tmp_path / "dataset", make_dataset(tmp_path / "dataset-master", **cameras)
    run_script(ON_RELEASED + script, root, released, str(int(80 * frame_bytes)))

    def hits():
        dataset = read(root, cache=int(80 * frame_bytes), cache_dir=f"{root}-cache")
        checked(dataset.to_dataloader(50))
        return dataset.counters.cache_hits

    first = hits()
    assert 25 <= first <= 30
    assert [hits(), hits()] == [first, 50]  # Once the live ones have shown themselves, the dead ones go.
    shutil.rmtree(root)
    shutil.copytree(master, root)
    assert hits() == 50
