"""Subclasses, transforms, samplers and their errors, wherever the decoding runs."""

import gc
import multiprocessing
import resource
import shutil
from contextlib import suppress

import numpy as np
import pytest

import framefeed as ff
from support.loading import checked, halve, read, run_script
from support.media import painted_numbers

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


class Relative(ff.LeRobotDataset):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        item["action"] += 100
        return item | {"task": item["task"].upper(), "weight": index / 2, "pair": (index, {"n": 1})}


class Batched(ff.LeRobotDataset):
    def __getitems__(self, indices):
        return [item | {"size": len(indices)} for item in super().__getitems__(indices)]


class Both(Relative):
    def __getitems__(self, indices):
        return [item | {"size": len(indices)} for item in super().__getitems__(indices)]


@pytest.fixture(params=[0, 1], ids=["no workers", "a worker"])
def workers(request):
    if request.param:
        request.getfixturevalue("torch")
    return request.param


def test_getitem_is_called_for_each_sample_and_served_from_the_batch(painted, workers):
    plain, dataset, rows = read(painted), read(painted, Relative), [5, 4, 5, 30]
    (expected,), (batch,) = (
        each.to_dataloader(batch_sampler=[rows], num_workers=workers) for each in (plain, dataset)
    )
    assert checked([batch]) == [rows] and dataset.counters.packets_decoded == plain.counters.packets_decoded
    assert np.array_equal(batch["action"], expected["action"] + 100)
    assert batch["task"] == [task.upper() for task in expected["task"]]
    assert batch["weight"].tolist() == [2.5, 2, 2.5, 15] and batch["pair"][1]["n"].tolist() == [1] * 4


def test_torchs_dataloader_honours_getitem_too_and_collates_alike(painted, torch):
    dataset = read(painted, Relative, array_type="torch")
    (theirs,) = torch.utils.data.DataLoader(dataset, batch_sampler=[[0, 1]])
    assert dataset.counters.packets_decoded == 4
    (ours,) = dataset.to_dataloader(batch_sampler=[[0, 1]])
    assert ours.pop("task") == theirs.pop("task") and ours["weight"].tolist() == [0, 0.5]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [Batched, Both])
def test_an_overridden_getitems_is_all_that_is_called(painted, kind):
    dataset = read(painted, kind, cameras=["cam"])
    (batch,) = dataset.to_dataloader(batch_sampler=[[0, 1, 2]])
    assert batch["size"].tolist() == [3] * 3 and "weight" not in batch
    assert checked([batch]) == [[0, 1, 2]] and dataset.counters.packets_decoded == 3
    assert dataset[0]["size"] == 1


def test_a_subclass_may_renumber_and_may_catch_errors(painted, tmp_path):
    class Twice(ff.LeRobotDataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            try:
                return super().__getitem__(index // 2)
            except ValueError:
                return super().__getitem__(0)

    assert checked(read(painted, Twice).to_dataloader(batch_sampler=[[0, 1, 98, 2]])) == [[0, 0, 49, 1]]
    root = shutil.copytree(painted, tmp_path / "copy")
    (root / "videos/cam/chunk-000/file-001.mp4").write_bytes(b"junk")
    assert checked(read(root, Twice).to_dataloader(batch_sampler=[[2, 40, 80]])) == [[1, 20, 0]]


def test_getitem_is_not_applied_to_what_it_reads_itself(painted):
    class WithGoal(ff.LeRobotDataset):
        def __getitem__(self, index):
            item, goal = super().__getitems__([index, 19])
            return item | {"index": item["index"] + 100, "goal": goal["index"]}

    dataset = read(painted, WithGoal)
    (batch,) = dataset.to_dataloader(sampler=[3])
    for item in (dataset[3], *dataset.__getitems__([3]), batch):
        assert (item["index"], item["goal"]) == (103, 19)


def test_a_longer_len_alone_gives_no_other_sample(painted):
    class Longer(ff.LeRobotDataset):
        def __len__(self):
            return 60

    with pytest.raises(IndexError, match="no sample 55"):
        list(read(painted, Longer).to_dataloader(sampler=[55]))


def test_a_workers_timeout_loses_no_batch(painted, torch):
    go = multiprocessing.get_context("fork").Event()
    dataset = read(painted, image_transforms=lambda window: (go.wait(), window)[1])
    loader = dataset.to_dataloader(25, num_workers=1, timeout=0.05, multiprocessing_context="fork")
    batches, seen = iter(loader), []
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    assert loader.state_dict()["batches"] == 0
    go.set()
    while len(seen) < 2:
        with suppress(RuntimeError):
            seen += checked([next(batches)])
    assert seen == [[*range(25)], [*range(25, 50)]] and loader.state_dict()["batches"] == 2


@pytest.mark.parametrize("bad", [[99], [9]])
def test_a_loop_that_ends_in_an_error_frees_its_pass_without_the_collector(painted, anywhere, bad):
    loader = read(painted, image_transforms=refusing_frame_9).to_dataloader(sampler=[0, *bad, 1, 2, 3, 4])
    gc.disable()
    try:
        with suppress(IndexError, KeyError):
            list(loader)
        assert not list(loader._iterators)
    finally:
        gc.enable()


def test_items_that_cannot_be_stacked_are_named(painted):
    class Ragged(ff.LeRobotDataset):
        def __getitem__(self, index):
            return {"steps": np.zeros(index)}

    with pytest.raises(ValueError, match=r"'steps'.*one shape"):
        list(read(painted, Ragged).to_dataloader(2))


def test_transforms_by_camera(painted):
    dataset = read(painted, image_transforms={"wrist": halve, "cam": None})
    (batch,) = dataset.to_dataloader(batch_sampler=[[3, 4]])
    assert (batch["cam"].shape[2], batch["wrist"].shape[2], dataset[0]["wrist"].shape[1]) == (64, 32, 32)
    assert np.array_equal(batch["wrist"][1], halve(read(painted)[4]["wrist"]))
    with pytest.raises(ValueError, match=r"names 'top'.*\['cam', 'wrist'\]"):
        dataset.set_image_transforms({"top": halve})
    with pytest.raises(TypeError, match="callable"):
        dataset.set_image_transforms({"cam": 3})


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_new_transforms_take_effect_at_the_next_batch(painted, anywhere, shuffle):
    dataset, heights, rows = read(painted), [], []
    for number, batch in enumerate(dataset.to_dataloader(8, shuffle)):
        rows += checked([batch])[0]
        heights.append(batch["cam"].shape[2])
        dataset.set_image_transforms(halve if number in (1, 2) else None)
    assert heights == [64, 64, 32, 32, 64, 64, 64] and sorted(rows) == list(range(50))


def test_new_transforms_reach_persistent_workers(painted, torch):
    dataset = read(painted)
    with dataset.to_dataloader(50, num_workers=1, persistent_workers=True) as loader:
        assert [batch["cam"].shape[2] for batch in loader] == [64]
        dataset.set_image_transforms(halve)
        assert [batch["cam"].shape[2] for batch in loader] == [32]


def refusing_frame_9(window):
    if painted_numbers(window) == 9:
        raise KeyError("frame 9")
    return window


def test_an_error_costs_its_own_batch_alone(painted, anywhere, workers):
    def new():
        batches = [[0, 1], [8, 9], [2], [99], [], [3], [4]]
        dataset = read(painted, cameras=["cam"], image_transforms=refusing_frame_9)
        return dataset.to_dataloader(batch_sampler=batches, num_workers=workers)

    loader, outcomes = new(), []
    batches = iter(loader)
    for _ in range(5):
        try:
            outcomes += checked([next(batches)])
        except (KeyError, IndexError, ValueError) as error:
            outcomes.append(type(error).__name__)
    assert outcomes == [[0, 1], "KeyError", [2], "BadIndexError", "BadValueError"]
    resumed = new()
    resumed.load_state_dict(loader.state_dict())
    assert checked(batches) == checked(resumed) == [[3], [4]]


def test_stop_iteration_in_user_code_does_not_end_the_epoch(painted):
    batches = iter(read(painted).to_dataloader(25, collate_fn=lambda items: next(iter(()))))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="raised StopIteration"):
            next(batches)
    assert list(batches) == []


def test_spawned_workers_end_well_when_a_pass_is_left(large, torch):
    script = """
import multiprocessing
loader = ff.LeRobotDataset(root).to_dataloader(10, num_workers=2, multiprocessing_context="spawn")
for _ in range(3):
    batches = iter(loader)
    next(batches)
    workers = multiprocessing.active_children()
    del batches
    assert [worker.exitcode for worker in workers] == [0, 0]
"""
    run_script(script, large)


def test_a_worker_with_no_shared_memory_is_an_error(large, torch):
    def limit_file_size(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    loader = ff.LeRobotDataset(large).to_dataloader(10, num_workers=1, worker_init_fn=limit_file_size)
    with pytest.raises(RuntimeError, match=r"shared memory.*/dev/shm"):
        next(iter(loader))
