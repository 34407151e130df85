"""Helper processes: their lives, the memory that they lend, and what reaches the trainer from them."""

import copy
import gc
import os
import shutil
import signal
import threading
import warnings
import weakref
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest

from framefeed.loader.helpers import pool
from framefeed.loader.helpers.transport import MAX_BUFFERS
from support.datasets import edit_json, make_dataset
from support.loading import checked, eventually, halve, helpers, is_gone, read, run_script, start_script
from support.media import zero_packets
from support.object_server import Fault, ObjectServer

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
ALL = [[n] for n in range(40)]


def mapping_of(array):
    """The line of /proc/self/maps that an array lies in."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(part, 16) for part in line.split()[0].split("-"))
        if begin <= array.ctypes.data < end:
            return line


def test_the_trainer_decodes_nothing_and_copies_no_picture(large, monkeypatch):
    monkeypatch.setattr("framefeed.engine.decode.RunDecoder.pictures", None)
    monkeypatch.setattr("framefeed.samples.samples.Samples.gather", None)
    dataset = read(large)
    batches = list(dataset.to_dataloader(8))
    assert len(checked(batches)) == 5
    assert all("memfd:ff-batch" in mapping_of(batch["cam"]) for batch in batches)
    assert "memfd" not in mapping_of(batches[0]["index"])
    assert dataset.counters.packets_decoded == 40 and dataset.counters.bytes_read > 0


def test_helpers_serve_all_loaders_and_import_no_torch(large, painted, torch):
    script = """
import torch
dataset = ff.LeRobotDataset(root, decode_parallelism=2)
dataset.meta.stats["cam"] = {"mean": torch.zeros(3)}
dataset.lock = __import__("threading").Lock()
list(dataset.to_dataloader(8))
first = helpers()
for other in (dataset, read(sys.argv[2], image_transforms=lambda window: window, decode_parallelism=2)) * 2:
    assert len(list(other.to_dataloader(20, shuffle=True))) >= 2
assert helpers() == first and len(first) == 2
assert not any("torch" in open(f"/proc/{each.pid}/maps").read() for each in first)
"""
    run_script(script, large, painted)


def test_kept_batches_stay_whole_and_hold_no_descriptor(large):
    loader = read(large).to_dataloader(1)
    list(loader)
    descriptors, kept = psutil.Process().num_fds(), []
    while len(kept) < 2 * MAX_BUFFERS + 100:  # Past this, batches come as copies.
        kept += loader
    assert psutil.Process().num_fds() <= descriptors
    for batch in kept[::2]:
        batch["cam"][...] = 0
    assert checked(loader) == ALL
    assert len(checked(kept[1::2])) > MAX_BUFFERS and not any(batch["cam"].any() for batch in kept[::2])


def test_memory_is_reused_once_the_pictures_are_dropped(large):
    loader, files, indexes = read(large, decode_parallelism=1).to_dataloader(2), set(), []
    for _ in range(3):
        for batch in loader:
            files.add(mapping_of(batch["cam"]).split()[4])
            indexes.append(batch["index"])
    assert len(files) <= 5 and np.concatenate(indexes).tolist() == list(range(40)) * 3


def test_a_fork_keeps_parent_and_child_apart(large):
    script = """
loader = read(root).to_dataloader(4)
batches = iter(loader)
for_child, for_parent, dropped = next(batches), next(batches), next(batches)
before = helpers()
(from_parent, to_child), (from_child, to_parent) = os.pipe(), os.pipe()
if not (child := os.fork()):
    for_parent["cam"][...] = 0
    os.write(to_parent, b".")
    os.read(from_parent, 1)
    assert checked([for_child, dropped]) == [[0, 1, 2, 3], [8, 9, 10, 11]]
    assert len(checked(batches)) == 7 and len(checked(loader)) == 10
    del batches, loader, for_child, for_parent, dropped
    sys.exit()
os.read(from_child, 1)
for_child["cam"][...] = 0
del dropped
assert len(checked(batches)) == 7 and len(checked(loader)) == 10
batches = iter(loader)
os.write(to_child, b".")
assert os.waitpid(child, 0)[1] == 0
assert checked([for_parent]) == [[4, 5, 6, 7]] and len(checked(batches)) == 10 and helpers() == before
"""
    run_script(script, large)


@pytest.mark.parametrize("fork", ["None", "os.fork()", "ctypes.PyDLL(None).fork()"])
def test_helpers_end_with_a_killed_parent_whose_child_lives_on(large, fork):
    script = f"""
import ctypes
batches = iter(read(root).to_dataloader(4))
next(batches)
if {fork} != 0:
    print(flush=True)
time.sleep(100)
"""
    with start_script(script, large, start_new_session=True) as run:
        try:
            run.stdout.readline()
            its_helpers = helpers(run.pid)
            run.kill()
            assert its_helpers and eventually(lambda: all(map(is_gone, its_helpers)))
        finally:
            os.killpg(run.pid, signal.SIGKILL)


@pytest.mark.parametrize("executable", ["/nowhere", "/bin/false"])
def test_where_helpers_cannot_start_it_reads_in_process_and_says_so_once(large, executable):
    script = """
import warnings
sys.executable = sys.argv[2]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    warnings.simplefilter("ignore", ResourceWarning)
    for _ in range(3):
        assert len(checked(read(root).to_dataloader(8))) == 5
print(*(each.message for each in caught), sep="\\n")
"""
    (warning,) = run_script(script, large, executable).splitlines()
    assert "cannot use helper processes" in warning


def test_workers_and_credentials_that_cannot_travel_start_no_helpers(large, torch):
    script = """
from support.object_server import ObjectServer
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
with ObjectServer(os.path.dirname(os.path.dirname(root))) as server:
    url = "s3://" + "/".join(root.split("/")[-2:])
    keys = {"access_key_id": "dummy", "secret_access_key": "dummy"}
    options = {"endpoint": server.url, "credential_provider": lambda: keys | {"expires_at": None}}
    assert len(checked(read(url, storage_options=options).to_dataloader(8))) == 5
    os.environ |= {f"AWS_{key.upper()}": value for key, value in keys.items()}
    dataset = read(url, storage_options={"endpoint": server.url})
    del os.environ["AWS_ACCESS_KEY_ID"]
    assert len(checked(dataset.to_dataloader(8))) == 5
assert len(checked(read(root).to_dataloader(8, num_workers=1, multiprocessing_context="spawn"))) == 5
assert not helpers()
"""
    run_script(script, large)


def test_each_pass_sends_the_environment(large, tmp_path, monkeypatch):
    checked(read(large).to_dataloader(8))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FRAMEFEED_CACHE_HOME", "here")
    with ObjectServer(large.parent) as server:
        checked(read(f"{server.url}/{large.name}").to_dataloader(8))
    assert any(path.is_file() for path in (tmp_path / "here").rglob("*"))


def test_errors_keep_their_types_and_messages(tmp_path):
    root = make_dataset(tmp_path)
    next(root.rglob("file-001.mp4")).unlink()
    dataset = read(root)
    with pytest.raises(FileNotFoundError) as here:
        dataset[40]
    with pytest.raises(FileNotFoundError) as there:
        list(dataset.to_dataloader(sampler=[40]))
    assert (type(here.value), str(here.value)) == (type(there.value), str(there.value))


def test_a_warning_of_several_helpers_comes_once_under_the_callers_filters(tmp_path):
    edit_json(make_dataset(tmp_path) / "meta/info.json", lambda info: info.update(fps=15))
    with pytest.warns(UserWarning, match="says fps is 15") as caught:
        list(read(tmp_path, decode_parallelism=2).to_dataloader(sampler=[0, 25, 40, 1]))
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="says fps is 15"):
        list(read(tmp_path).to_dataloader(8))


def test_a_warning_that_is_raised_does_not_keep_its_dataset(tmp_path, anywhere):
    edit_json(make_dataset(tmp_path) / "meta/info.json", lambda info: info.update(fps=15))
    dataset = read(tmp_path)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="says fps is 15"):
        list(dataset.to_dataloader(8))
    dropped = weakref.ref(dataset)
    del dataset
    assert eventually(lambda: gc.collect() >= 0 and dropped() is None, 10)


@pytest.mark.parametrize("threads", [1, 3])
def test_parallelism_bounds_all_helpers_together(painted, threads):
    dataset = read(painted, decode_parallelism=threads)
    for pair in zip(dataset.to_dataloader(4, True), dataset.to_dataloader(4, "blocks"), strict=True):
        checked(pair)
    assert 1 <= dataset.counters.peak_parallel_decodes <= threads


def test_helpers_are_counted_by_picture_size_and_memory(data, painted, monkeypatch):
    small, usual = read(painted).batch_driver().samples, read(data / "lerobot/g1_v30").batch_driver().samples
    assert [pool.helpers_wanted(usual, threads) for threads in (1, 8, 9, 64)] == [1, 1, 2, 8]
    assert [pool.helpers_wanted(small, threads) for threads in (1, 8, 64)] == [1, 8, 32]
    monkeypatch.setattr(small.source, "resident_bytes", 1 << 30)
    assert [pool.helpers_wanted(small, threads) for threads in (8, 64)] == [1, 4]


def test_the_budget_bounds_how_far_a_pass_decodes_ahead(large, monkeypatch):
    gc.collect()
    monkeypatch.setattr("framefeed.executor.MIN_BUDGET_BYTES", 7 * 192 * 256 * 3)
    monkeypatch.setattr("framefeed.executor.BUDGET_BYTES_A_THREAD", 0)
    dataset = read(large)
    with dataset.to_dataloader(2, prefetch_factor=15) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: dataset.counters.packets_decoded >= 4)
    assert dataset.counters.packets_decoded <= 2 + 3 * 2


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("gop", [2, 30, 250])
def test_a_first_epoch_with_a_roomy_cache_decodes_each_frame_once(tmp_path, anywhere, gop, threads):
    root = make_dataset(tmp_path, lengths=[250, 250], gop=gop, b_frames=2 * (gop > 2))
    dataset = read(root, cache="64MiB", decode_parallelism=threads)
    assert len(checked(dataset.to_dataloader(32, shuffle=True))) == 16
    assert dataset.counters.packets_decoded == 500


def test_transforms_find_their_batch_decoded(painted, anywhere):
    dataset = read(painted, cameras=["cam"], image_transforms=halve)
    batches = iter(dataset.to_dataloader(batch_sampler=[range(10), range(10, 20)]))
    first = next(batches)
    assert eventually(lambda: dataset.counters.packets_decoded == 20)
    assert len(checked([first, *batches])) == 2 and dataset.counters.packets_decoded == 20


def test_an_iterator_collected_on_a_decode_thread_hangs_nothing(painted, in_process, monkeypatch):
    from framefeed.pixels.output import ArrayOutput

    put, dropped, collected = ArrayOutput.begin_put, threading.Event(), threading.Event()

    def collecting(output, *arguments):
        if output.block_len > 1:
            dropped.wait()
            gc.collect()
            collected.set()
        return put(output, *arguments)

    monkeypatch.setattr(ArrayOutput, "begin_put", collecting)
    with read(painted, decode_parallelism=2).to_dataloader(batch_sampler=[[0], [2, 4]]) as loader:
        cycle = [iter(loader)]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        dropped.set()
        assert collected.wait(30)
    assert checked(loader) == [[0], [2, 4]]


@pytest.mark.parametrize("body", ["yield from loader", "with loader: yield from loader"])
def test_generators_over_a_loader_may_be_collected_on_any_thread(painted, anywhere, body):
    script = f"""
import gc
def endless(loader):
    while True:
        {body}
gc.set_threshold(40, 1, 1)
dataset = read(root)
for _ in range(40):
    cycle = [endless(dataset.to_dataloader(4, True))]
    cycle.append(cycle)
    checked([next(cycle[0])])
"""
    run_script(script, painted)


def test_a_copy_of_a_dataset_counts_by_itself(large):
    dataset = read(large)
    checked(dataset.to_dataloader(8))
    other = copy.deepcopy(dataset)
    checked(other.to_dataloader(8))
    assert (dataset.counters.packets_decoded, other.counters.packets_decoded) == (40, 80)


def test_batches_that_were_alive_at_a_fork_are_freed_when_dropped(large):
    kept = list(read(large).to_dataloader(4))
    files = {mapping_of(batch["cam"]).split()[4] for batch in kept}
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    del kept

    def mapped():
        texts = [Path(f"/proc/{each.pid}/maps").read_text() for each in (psutil.Process(), *helpers())]
        return {line.split()[4] for text in texts for line in text.splitlines() if "ff-batch" in line}

    assert len(files) == 10 and eventually(lambda: not files & mapped())


def test_a_helper_that_dies_as_a_dataset_opens_is_replaced(large):
    checked(read(large).to_dataloader(8))
    victims = helpers()
    for each in victims:
        each.suspend()
    threading.Timer(0.3, lambda: [each.kill() for each in victims]).start()
    batches = iter(read(large, decode_parallelism=1).to_dataloader(8))
    assert len(checked(batches)) == 5 and set(helpers()) - set(victims)


@pytest.mark.parametrize("options", ["", "num_workers=1", "'blocks'"])
def test_an_iterator_that_a_module_holds_at_exit_prints_nothing(large, anywhere, options, request):
    if "workers" in options:
        request.getfixturevalue("torch")
    script = f"""
import json
json.kept = iter(read(root, image_transforms=halve).to_dataloader(4, {options}))
json.batch = next(json.kept)
json.video = ff.Video(root + "/videos/cam/chunk-000/file-000.mp4")
for first in range(0, 8, 2):
    json.video.frames_at_indices([first, first + 1])
"""
    run_script(script, large)


@pytest.mark.parametrize("stalled", [".mp4", "data/"])
@pytest.mark.parametrize("reading", ["list(dataset.to_dataloader(8, True))", "dataset[:]"])
def test_ctrl_c_ends_a_process_whose_read_has_stalled(painted, anywhere, stalled, reading):
    script = f"""
__import__("signal").signal(2, __import__("signal").default_int_handler)
dataset = read(root, storage_options={{"timeout_s": 9999}})
{reading}
"""
    with ObjectServer(painted.parent) as server:
        server.faults.append(Fault("stall", float("inf"), stalled))
        with start_script(script, f"{server.url}/{painted.name}") as run:
            try:
                eventually(lambda: server.requests_for(stalled))
                run.send_signal(signal.SIGINT)
                assert run.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
            finally:
                run.kill()


@pytest.mark.parametrize("closes", [True, False])
def test_no_download_of_images_outlives_its_pass(tmp_path, anywhere, closes):
    root = make_dataset(
        tmp_path / "d", lengths=[60] * 12, videos=[], images=["cam"], size=(128, 192), image_format="BMP"
    )
    with ObjectServer(tmp_path) as server:
        dataset = read(f"{server.url}/{root.name}", storage_options={"timeout_s": 9999}, decode_parallelism=1)
        checked(dataset.to_dataloader(batch_sampler=[range(0, 720, 120)]))  # The one helper opens the files.
        server.seen.clear()
        server.hold_until = 10**6
        loader = dataset.to_dataloader(sampler=[0, *range(50, 720, 40)])
        batches = iter(loader)
        next(batches)
        eventually(lambda: server.held)
        if closes:
            loader.close()
        del batches, loader
        # A read that is cancelled closes its connection.
        assert eventually(lambda: all(connection.transport.is_closing() for connection, _ in server.held))


def test_close_waits_for_a_dropped_pass_and_the_loader_can_go_on(large, anywhere):
    dataset = read(large)
    with dataset.to_dataloader(4, shuffle=True) as loader:
        checked(islice(loader, 1))
        held = iter(loader)
        next(held)
    decoded = dataset.counters.packets_decoded
    assert list(held) == [] and dataset.counters._decoding == 0
    assert checked(dataset.to_dataloader(batch_sampler=[[0]])) == [[0]]
    assert dataset.counters.packets_decoded == decoded + 1 and len(checked(loader)) == 10


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_damaged", [False, True])
def test_helpers_let_go_of_a_dropped_datasets_cache(large, tmp_path, is_damaged):
    def holders():
        return sum("memfd:framefeed" in Path(f"/proc/{each.pid}/maps").read_text() for each in helpers())

    gc.collect()
    eventually(lambda: not holders())
    root = shutil.copytree(large, tmp_path / "copy")
    if is_damaged:
        zero_packets(root / "videos/cam/chunk-000/file-000.mp4", 7)
    dataset = read(root, cache="17MiB")
    checked(dataset.to_dataloader(8, on_error="skip" if is_damaged else "raise"))
    assert holders() and bool(dataset.counters.samples_skipped) == is_damaged
    del dataset
    assert eventually(lambda: not holders())


def test_pinning_is_done_ahead_and_off_the_callers_thread(large, torch, monkeypatch):
    copies = []

    def pin(tensor):
        if not hasattr(tensor, "is_copy"):
            copies.append((threading.current_thread(), tensor.ndim))
            tensor = tensor.clone()
            tensor.is_copy = True
        return tensor

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    batches = iter(read(large, array_type="torch").to_dataloader(20, pin_memory=True))
    first = next(batches)
    eventually(lambda: [ndim for _, ndim in copies].count(4) == 2)
    assert len(checked([first, *batches])) == 2 and first["cam"].is_copy
    assert threading.current_thread() not in [thread for thread, _ in copies]
