import gc
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import weakref
from itertools import islice

import numpy as np
import pytest

import framefeed as ff
from framefeed.engine import held
from framefeed.executor import default_parallelism
from framefeed.loader import reader
from framefeed.pixels.output import ArrayOutput
from support.datasets import code, make_dataset
from support.loading import checked, eventually, halve, read
from support.media import painted_numbers

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


@pytest.mark.parametrize("transform", [None, halve])
@pytest.mark.parametrize(
    "options",
    [{}, {"pin_memory": True}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}],
    ids=str,
)
def test_batches_equal_default_collation(painted, torch, transform, options):
    offsets = {"cam": [-1 / 30, 0], "action": [0, 1 / 30]}
    dataset = ff.LeRobotDataset(painted, delta_timestamps=offsets, image_transforms=transform)
    batches = [[49, 0, 20, 20], [7], [32, 33, 19]]
    expected = list(torch.utils.data.DataLoader(dataset, batch_sampler=batches))
    decoded = dataset.counters.packets_decoded
    for batch, wanted in zip(dataset.to_dataloader(batch_sampler=batches, **options), expected, strict=True):
        assert batch.keys() == wanted.keys() and batch.pop("task") == wanted.pop("task")
        torch.testing.assert_close(batch, wanted, rtol=0, atol=0)
        assert all(value.is_contiguous() for value in batch.values())
    assert dataset.counters.packets_decoded == 2 * decoded


def test_samplers_drop_last_and_collate_fn(painted):
    dataset = read(painted)
    loader = dataset.to_dataloader(2, sampler=[9, 4, 4, 30, 1], drop_last=True)
    assert (checked(loader), len(loader)) == ([[9, 4], [4, 30]], 2)
    assert checked(dataset.to_dataloader(32)) == [list(range(32)), list(range(32, 50))]
    assert list(dataset.to_dataloader(20, collate_fn=len)) == [20, 20, 10]
    with pytest.raises(ValueError, match="excludes"):
        dataset.to_dataloader(2, shuffle=True, sampler=[1])


def small_blocks(shuffle):
    return {"block_size": 4, "pool_blocks": 3} if shuffle == "blocks" else {}


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_order_depends_on_seed_and_epoch_alone(painted, shuffle):
    options = {"shuffle": shuffle, **small_blocks(shuffle)}
    loader = read(painted).to_dataloader(8, seed=1, **options)
    first, second = checked(loader), checked(loader)
    assert (
        sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(50)) and first != second
    )
    other = read(painted, decode_parallelism=1, cache="1MB").to_dataloader(
        8, seed=1, prefetch_factor=5, **options
    )
    other.set_epoch(1)
    assert checked(other) == second
    assert checked(read(painted).to_dataloader(8, seed=2, **options)) != first


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("taken", [0, 3, 7])
def test_a_saved_state_resumes_with_exactly_the_rest(painted, shuffle, taken):
    def new():
        return read(painted).to_dataloader(8, shuffle, seed=5, **small_blocks(shuffle))

    whole, loader = new(), new()
    epochs = [checked(whole) for _ in range(3)]
    checked(loader)
    before = checked(islice(iter(loader), taken))
    resumed = new()
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    resumed.set_epoch(1)
    assert [before + checked(resumed), checked(resumed)] == epochs[1:]
    with pytest.raises(ValueError, match="seed=5"):
        read(painted).to_dataloader(8, shuffle, seed=4).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("shuffle", "rest"),
    [
        (True, [[26, 17, 16, 25, 15, 29, 37, 34], [2, 5]]),
        ("blocks", [[29, 36, 35, 23, 31, 20, 30, 33], [0, 28]]),
    ],
)
def test_a_stored_version_1_state_resumes(painted, shuffle, rest):
    order = {"samples": 50, "batch_size": 8, "drop_last": False, "shuffle": shuffle, "seed": 5}
    order |= {"world_size": 1, "block_size": 64, "pool_blocks": 32} | small_blocks(shuffle)
    loader = read(painted).to_dataloader(8, shuffle, seed=5, **small_blocks(shuffle))
    loader.load_state_dict({"version": 1, "epoch": 2, "batches": 5, "order": order})
    assert checked(loader) == rest


RANK_SCRIPT = """
import json, sys, torch.distributed as dist, framefeed as ff
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[3]), world_size=2)
dataset = ff.LeRobotDataset(sys.argv[1], cameras=["cam"], cache="16MiB")
loader, epochs = dataset.to_dataloader(8, shuffle=True), []
for _ in range(2):
    before, batches = dataset.counters.packets_decoded, []
    for batch in loader:
        batches.append(batch["index"].tolist())
        dist.barrier()
    epochs.append([batches, dataset.counters.packets_decoded - before])
print(json.dumps(epochs))
"""


def test_two_gloo_ranks_share_the_samples_and_one_cache(painted, torch, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", RANK_SCRIPT, painted, tmp_path / "rendezvous"]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, env=environment) for rank in "01"]
    one, other = (json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks)
    for (mine, _), (theirs, _) in zip(one, other, strict=True):
        assert len(mine) == len(theirs) == 4 and sorted(np.concatenate(mine + theirs)) == list(range(50))
    assert one[1][1] == other[1][1] == 0


def test_blocks_decode_each_frame_about_once(tmp_path):
    root = make_dataset(tmp_path, "v2.1", lengths=[200] * 4, gop=8)
    dataset = read(root, delta_timestamps={"cam": [0, 1 / 30, 2 / 30]})
    rows = []
    for batch in dataset.to_dataloader(8, "blocks", pool_blocks=4):
        frames = np.minimum(batch["frame_index"][:, None] + [0, 1, 2], 199)
        assert painted_numbers(batch["cam"]) == code(batch["episode_index"][:, None], frames).tolist()
        rows += batch["index"].tolist()
    assert sorted(rows) == list(range(800))
    assert dataset.counters.packets_decoded < 1.1 * 800 and dataset.counters.cache_hits == 0


@pytest.mark.parametrize("transform", [None, halve])
@pytest.mark.parametrize("batch_size", [1, 16])
def test_a_parallelism_of_one_is_serial(painted, transform, batch_size):
    dataset = read(painted, decode_parallelism=1, image_transforms=transform)
    checked(dataset.to_dataloader(batch_size))
    assert dataset.counters.peak_parallel_decodes == 1


def test_one_file_uses_all_threads_and_no_more(data, monkeypatch):
    # Each thread waits for the others at its first picture, so that none can finish the batch alone.
    barrier, arrived, put = threading.Barrier(3, timeout=60), set(), ArrayOutput.begin_put

    def put_together(*arguments):
        if threading.get_ident() not in arrived:
            arrived.add(threading.get_ident())
            barrier.wait()
        put(*arguments)

    monkeypatch.setattr(ArrayOutput, "begin_put", put_together)
    dataset = read(data / "lerobot/g1_v30", decode_parallelism=3)
    dataset.__getitems__(range(0, 280, 4))
    assert dataset.counters.peak_parallel_decodes == 3


def test_cores_are_divided_among_local_ranks(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr("framefeed.executor._cgroup_cores", lambda: 24)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert default_parallelism() == 6


@pytest.mark.parametrize(
    "kind",
    [
        {"videos": ["a", "b"], "gop": 2},
        {"videos": ["a", "b"], "gop": 250},
        {"videos": [], "images": ["a", "b"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("stride", [1, 15])
@pytest.mark.parametrize("held_frames", [999, 100])
def test_transforms_see_few_full_size_windows_at_once(
    tmp_path, monkeypatch, in_process, kind, stride, held_frames
):
    def counting(method, memory_of, peaks):
        alive = weakref.WeakValueDictionary()

        def counted(output, *arguments):
            jobs = method(output, *arguments)
            array = memory_of(output, arguments[-1][0])
            owner = array if array.base is None else array.base
            alive[id(owner)] = owner
            peaks.append(len(alive))
            return jobs

        return counted

    windows, frames_held = [], []
    put = counting(ArrayOutput.begin_put, lambda output, slot: output._blocks[slot // 16], windows)
    keep = counting(held._KeepingOutput.put, lambda output, slot: output.kept[slot][1], frames_held)
    frame_bytes = 64 * 96 * 3 // (2 if kind["videos"] else 1)
    monkeypatch.setattr("framefeed.loader.driver.budget_bytes", lambda _: 2 * held_frames * frame_bytes)
    offsets = dict.fromkeys("ab", np.arange(16) * stride / 30)
    dataset = read(
        make_dataset(tmp_path, lengths=[250], **kind), delta_timestamps=offsets, decode_parallelism=2
    )
    rows = np.random.default_rng(0).integers(0, 235, 32)
    dataset.__getitems__(rows)
    plain = dataset.counters.packets_decoded
    dataset.set_image_transforms(halve)
    monkeypatch.setattr(ArrayOutput, "begin_put", put)
    monkeypatch.setattr(held._KeepingOutput, "put", keep)
    (batch,) = dataset.to_dataloader(batch_sampler=[rows])
    frames = np.minimum(rows[:, None] + np.arange(16) * stride, 249)
    assert painted_numbers(batch["b"]) == code(0, frames, 1).tolist()
    assert 0 < max(windows) <= 4 and 0 < max(frames_held) <= held_frames
    assert held_frames == 100 or dataset.counters.packets_decoded == 2 * plain


@pytest.mark.parametrize("workers", [0, 2])
def test_seeded_random_transforms_repeat(painted, torch, workers):
    def run(parallelism):
        torch.manual_seed(3)
        dataset = ff.LeRobotDataset(
            painted, image_transforms=lambda x: x + torch.rand(()), decode_parallelism=parallelism
        )
        loader = dataset.to_dataloader(8, shuffle=True, num_workers=workers)
        return torch.cat([batch["wrist"] * torch.rand(()) for batch in loader])

    assert torch.equal(run(1), run(4))


@pytest.mark.parametrize("transform", [None, halve])
def test_a_failure_leaves_nothing_running_and_the_next_batch_works(painted, tmp_path, anywhere, transform):
    root = shutil.copytree(painted, tmp_path / "copy")
    path = root / "videos/cam/chunk-000/file-001.mp4"
    content = path.read_bytes()
    path.write_bytes(content[:48] + bytes(1500) + content[1548:])
    dataset = read(root, image_transforms=transform)
    batches = iter(dataset.to_dataloader(batch_sampler=[[1, 2], range(50), [3]]))
    assert checked([next(batches)]) == [[1, 2]]
    with pytest.raises(ValueError, match=r"episode 2, camera 'cam'.*file-001\.mp4, frame \d"):
        next(batches)
    assert checked(batches) == [[3]] and dataset.counters._decoding == 0
    assert painted_numbers(dataset[3]["cam"]) == 3


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_an_abandoned_pass_leaves_nothing_running(painted, in_process, shuffle):
    dataset = read(painted)
    for _ in range(20):
        with dataset.to_dataloader(4, shuffle) as loader:
            next(iter(loader))
        assert dataset.counters._decoding == 0


def test_a_dropped_batch_is_freed_without_the_collector(painted, anywhere):
    gc.disable()
    try:
        batches = iter(read(painted).to_dataloader(16))
        memory = weakref.ref(next(batches)["cam"].base)
        next(batches)
        assert eventually(lambda: memory() is None)  # The thread that brought it may be yet to let go.
    finally:
        gc.enable()


def read_in_child(dataset):
    sys.exit(checked(dataset.to_dataloader(25)) != [list(range(25)), list(range(25, 50))])


@pytest.mark.parametrize("cache", [None, "200kB"])
def test_forking_while_another_thread_decodes(painted, cache):
    dataset, stop = read(painted, cache=cache), threading.Event()

    def keep_reading():
        while not stop.is_set():
            dataset[:]

    thread = threading.Thread(target=keep_reading)
    thread.start()
    try:
        for _ in range(8):
            child = multiprocessing.get_context("fork").Process(
                target=read_in_child, args=(dataset,), daemon=True
            )
            child.start()
            child.join(30)
            assert child.exitcode == 0
    finally:
        stop.set()
        thread.join()


def exit_at_once(_):
    os._exit(1)


def test_a_killed_worker_is_an_error(painted, torch):
    with pytest.raises(RuntimeError, match="worker"):
        list(ff.LeRobotDataset(painted, image_transforms=exit_at_once).to_dataloader(4, num_workers=1))


@pytest.mark.parametrize("shuffle", ["True", "'blocks'"])
def test_the_interpreter_exits_cleanly_with_a_loader_open(painted, shuffle):
    script = f"""
import sys, framefeed as ff
batches = iter(ff.LeRobotDataset(sys.argv[1], array_type="numpy", cache="1MB").to_dataloader(4, {shuffle}))
next(batches)
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script, painted], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_set_epoch_reaches_the_sampler(painted):
    class Sampler(list):
        def set_epoch(self, epoch):
            self[:] = [epoch]

    loader = read(painted).to_dataloader(sampler=Sampler())
    loader.set_epoch(5)
    assert checked(loader) == [[5]]


def test_a_samplers_error_comes_after_its_good_batches(painted):
    batches = iter(read(painted).to_dataloader(batch_sampler=[[0], [1], [2], [99]]))
    assert checked(islice(batches, 3)) == [[0], [1], [2]]
    with pytest.raises(IndexError, match="no sample 99"):
        next(batches)


def test_a_datasets_first_batch_is_decoded_before_the_next_is_planned(painted, monkeypatch):
    def noted(name, method):
        def call(*arguments):
            events.append(name)
            result = method(*arguments)
            events.append(f"{name} done")
            return result

        return call

    events = []
    monkeypatch.setenv("FRAMEFEED_HELPERS", "0")
    for name in ("_plan", "_decode"):
        monkeypatch.setattr(reader.BatchReader, name, noted(name, getattr(reader.BatchReader, name)))
    assert len(list(ff.LeRobotDataset(painted, array_type="numpy").to_dataloader(25))) == 2
    assert events[:5] == ["_plan", "_plan done", "_decode", "_decode done", "_plan"]
