"""Each family of benchmarks in passes of about a second, for `baseline.py`.

These run on two versions of framefeed, so they use its public names only.
"""

import gc
import os
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

import clips
import datasets_speed
import droid
import framefeed as ff
import inputs
import mixture
import recordings
import remote
import servers
import table_formats
import training
import videos_speed
from datasets_speed import BATCH, WORKLOADS, batches_of, options_of, our_dataset
from harness import cold_options, timed

ACT = WORKLOADS["act"]
BATCHES = {"act": 12, "diffusion": 8, "window": 3, "overlap": 12, "small": 64, "cameras": 3}
BATCHES |= {"act float32": 10, "act 224": 10, "vla": 10, "vla in Python": 3, "augmented": 8}
WARM_SAMPLES = 512


@dataclass(frozen=True)
class Workload:
    open: Callable
    """`open(state)` is not timed."""
    output: Callable
    """`output(state)` gives what the two versions must agree on."""
    run: Callable
    """`run(state, seed)` gives the seconds that it took."""
    needs_new_process: bool = False
    """True if only a process's first run counts."""


def _checksums(batch):
    return {
        key: value
        if isinstance(value, list)
        else (tuple(value.shape), zlib.crc32(np.asarray(value).tobytes()))
        for key, value in batch.items()
    }


def _dataset(class_name, *arguments, **options):
    """A class would reach a contender by the name of its module, which differs between versions."""
    return getattr(ff, class_name)(*arguments, **options)


def _time_to_exhaust(batches):
    begin = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - begin


def _cache_size():
    """Processes that name one size share one cache, and the two versions must not."""
    return (3 << 30) + os.getpid()


# Passes over given batches. `open` leaves a "loader" whose batch sampler is the list "batches".


def _first_of_pass(batches_for, state):
    import torch

    torch.manual_seed(0)
    state["batches"][:] = batches_for(0)[:1]
    (batch,) = state["loader"]
    return _checksums(batch)


def _pass(batches_for, state, seed):
    state["batches"][:] = batches_for(seed)
    return _time_to_exhaust(state["loader"])


def _passes(open_loader, batches_for):
    return Workload(open_loader, partial(_first_of_pass, batches_for), partial(_pass, batches_for))


def _open_loader(make_dataset, state):
    state["batches"] = []
    state["loader"] = make_dataset().to_dataloader(batch_sampler=state["batches"], **cold_options())


def _random_batches(samples, count, size, seed):
    return np.random.default_rng(seed).integers(0, samples, (count, size)).tolist()


def _open_warm(workload, state):
    datasets_speed.open_ours(state, _cache_size(), workload)
    datasets_speed.one_pass(state, np.arange(WARM_SAMPLES).reshape(-1, BATCH).tolist() * 2)


def _warm(name, count):
    return _passes(partial(_open_warm, WORKLOADS[name]), partial(_random_batches, WARM_SAMPLES, count, BATCH))


# Passes in the loader's own order. `make_loader(dataset, seed)` gives the batches.


def _open_dataset(make_dataset, state):
    state["dataset"] = make_dataset()


def _first_of_epoch(make_loader, state):
    return _checksums(next(iter(make_loader(state["dataset"], 0))))


def _epoch(make_loader, state, seed):
    return timed(lambda: _time_to_exhaust(make_loader(state["dataset"], seed)))


def _epochs(make_dataset, make_loader):
    parts = (_open_dataset, make_dataset), (_first_of_epoch, make_loader), (_epoch, make_loader)
    return Workload(*(partial(*each) for each in parts))


def _shuffled(shuffle, size, count, dataset, seed):
    options = {} if shuffle == "blocks" else cold_options()
    return islice(dataset.to_dataloader(size, shuffle, seed=seed, **options), count)


# The wait for the first batch, from the constructor's call in a new process.


def _import_classes(state):
    warnings.filterwarnings("ignore", ".* frames after its last row")  # As `remote.many_files` has them.
    state["classes"] = ff.LeRobotDataset, ff.RecordingDataset, ff.ClipDataset


def _first_batch(make_dataset, state):
    with make_dataset(array_type="numpy").to_dataloader(BATCH, shuffle=True) as loader:
        batch = next(iter(loader))
        state["arrived_s"] = time.perf_counter()
        return _checksums(batch)


def _wait(make_dataset, state, _):
    begin = time.perf_counter()
    _first_batch(make_dataset, state)
    return state["arrived_s"] - begin


def _start(make_dataset):
    output, run = (partial(each, make_dataset) for each in (_first_batch, _wait))
    return Workload(_import_classes, output, run, needs_new_process=True)


# Opening, with and without what an earlier opening stored.


def _last_item(make_dataset, state):
    item = make_dataset()[-1]
    return _checksums({key: [value] if key == "task" else value for key, value in item.items()})


def _opening(make_dataset, is_first, state, _):
    if not is_first:
        return timed(make_dataset)
    with tempfile.TemporaryDirectory() as home:
        os.environ["FRAMEFEED_CACHE_HOME"] = home
        return timed(make_dataset)


def _openings(make_dataset, is_first):
    output, run = partial(_last_item, make_dataset), partial(_opening, make_dataset, is_first)
    return Workload(_import_classes, output, run, needs_new_process=is_first)


def _by_getitems(dataset, seed):
    return (dataset.__getitems__(batch)[0] | {"task": []} for batch in batches_of(ACT, seed, 8))


def _by_getitem(dataset, seed):
    return (dataset[index] | {"task": []} for batch in batches_of(ACT, seed, 4) for index in batch)


def _from_an_empty_cache(_, seed):
    gc.collect()
    loader = our_dataset(ACT, episodes=[0], cache=_cache_size() + seed).to_dataloader(BATCH, True, seed=seed)
    return (batch for _ in range(10) for batch in loader)


def _open_ours(workload, workers, state):
    datasets_speed.open_ours(state, None, workload, workers)


def of_datasets():
    for name, workload in WORKLOADS.items():
        inputs.dataset(workload.dataset)
        yield (
            name,
            _passes(partial(_open_ours, workload, 0), partial(batches_of, workload, count=BATCHES[name])),
        )
    yield "act, two workers", _passes(partial(_open_ours, ACT, 2), partial(batches_of, ACT, count=12))
    yield "act, __getitems__", _epochs(partial(our_dataset, ACT), _by_getitems)
    yield "act, dataset[i]", _epochs(partial(our_dataset, ACT), _by_getitem)
    yield "act, warm cache", _warm("act", 128)
    yield "act 224, warm cache", _warm("act 224", 256)
    yield "act, 10 epochs from an empty cache", _epochs(dict, _from_an_empty_cache)
    one_episode = partial(our_dataset, ACT, episodes=[0])
    yield "act, blocks", _epochs(one_episode, partial(_shuffled, "blocks", BATCH, None))


def of_kernel():
    """With every frame cached, the kernel is most of the work."""
    yield "vla, warm cache", _warm("vla", 128)
    yield "augmented, warm cache", _warm("augmented", 48)


def _beside_a_trainer(state, seed):
    return timed(training.share_of_steps, state, "Python", seed, 3)


def _trainers_own_cpu(batches_for, state, seed):
    begin = time.process_time()
    _pass(batches_for, state, seed)
    return time.process_time() - begin


def _open_trainer(flags, state):
    flags = [*flags, training.COLD] if cold_options() else flags
    training.build_trainer(state, "framefeed", "--dataset.episodes=[0]", "--num_workers=0", *flags)


def _trainers_batch(state):
    return _checksums(training.train_batch(state))


def _trainers_epochs(count, state, seed):
    return timed(lambda: [training.train_epoch(state, count * seed + each) for each in range(count)])


def of_training():
    first = partial(_first_of_pass, partial(batches_of, ACT))
    yield "beside a busy trainer", Workload(training.open_on_one_thread, first, _beside_a_trainer)
    many = partial(_random_batches, WARM_SAMPLES, 384, BATCH)
    yield "the trainer's own CPU time", replace(_warm("act 224", 1), run=partial(_trainers_own_cpu, many))
    transformed = partial(our_dataset, WORKLOADS["diffusion"], image_transforms=training.unchanged)
    yield "transforms", _passes(partial(_open_loader, transformed), partial(batches_of, ACT, count=8))
    yield "first batch", _start(partial(our_dataset, ACT))
    for name, flags, epochs in (
        ("cold", [], 1),
        ("--augment, warm", ["--augment", training.CACHED], 4),
        ("transforms in Python", [training.TRANSFORMED], 1),
    ):
        run = partial(_trainers_epochs, epochs)
        yield f"train, {name}", Workload(partial(_open_trainer, flags), _trainers_batch, run)


def _open_mixture(mix, state):
    mixture.open_ours(state, mix, mixture.SOURCES)


def of_mixtures():
    mixture.roots()
    for name, mix in mixture.MIXES.items():
        batches = partial(mixture.batches_of, mix, sources=mixture.SOURCES, count=192 if mix.is_warm else 12)
        yield name.replace("mixture", "eight datasets"), _passes(partial(_open_mixture, mix), batches)


def _video_checksums(calls, state):
    return videos_speed.checksums(state, calls(100))


def _video_pass(calls, state, seed):
    return timed(videos_speed.rate, state, calls(seed))


def _index_checksum(path, state):
    return [zlib.crc32(ff.Video(path).timestamps_ns.tobytes())]


def _open_video_often(path, state, _):
    return timed(lambda: [ff.Video(path) for _ in range(20)])


def of_videos():
    cases = [(name, "h264", 30) for name in videos_speed.WORKLOADS]
    for name, codec, gop in [*cases, (videos_speed.WORKLOADS[0], "hevc", 250)]:
        calls = partial(videos_speed.calls_of, name, gop)
        opened = partial(videos_speed.open_ours, paths=inputs.clips(codec, gop))
        workload = Workload(opened, partial(_video_checksums, calls), partial(_video_pass, calls))
        yield f"{name}, {codec}", workload
    parts = (partial(each, inputs.one_hour()) for each in (_index_checksum, _open_video_often))
    yield "opening one hour", Workload(_import_classes, *parts)


def of_clips():
    paths = sorted(clips.linked("clips-30", inputs.clips("h264", 30), clips.VIDEOS).iterdir())
    yield "full shuffle", _passes(partial(clips.open_ours, paths=paths), partial(clips.batches_of, count=4))
    one = partial(_dataset, "ClipDataset", paths[:1], clips.CLIP_LEN, clips.STRIDE, 4, return_uint8=True)
    yield "blocks", _epochs(one, partial(_shuffled, "blocks", clips.BATCH, None))
    for name, count in (("opening", 500), ("opening again", clips.OPENED_VIDEOS)):
        folder = clips.linked(f"clips-of-{count}", inputs.clips("h264", 30), count)
        yield name, _openings(partial(_dataset, "ClipDataset", folder, array_type="numpy"), name == "opening")


def of_scale():
    """Orders over 2.5 million samples. With no camera, the order and the rows are all the work."""
    rows = partial(_dataset, "LeRobotDataset", droid.droid("v3.0", 7500), cameras=[], **droid.OPTIONS)
    yield "rows alone, full shuffle", _epochs(rows, partial(_shuffled, True, 256, 200))
    yield "rows alone, blocks", _epochs(rows, partial(_shuffled, "blocks", 256, 100))


def _served(url, endpoint, workload, **options):
    os.environ["AWS_ENDPOINT_URL"] = endpoint
    return ff.LeRobotDataset(url, **options_of(workload), **options)


def _served_trustingly(*arguments, **options):
    """A version with no `Dataset` always trusts the timestamps."""
    return _served(*arguments, **options, **remote.TRUSTING if hasattr(ff, "Dataset") else {})


def of_remote():
    with servers.stand_in({"g1-mp4": inputs.dataset("g1"), "many": remote.many_files(200)}) as server:
        served = partial(_served, "s3://g1-mp4", server.endpoint, ACT)
        yield "act", _passes(partial(_open_loader, served), partial(batches_of, ACT, count=BATCHES["act"]))
        yield "first batch, 200 files", _start(partial(_served_trustingly, "s3://many", server.endpoint, ACT))


def _frames(path, work):
    episode = ff.Episode(path)
    if work == "random":
        wanted = recordings.random_frames(len(episode.timestamps(recordings.CAMERA)))
        return episode.frames_at_indices(recordings.CAMERA, wanted)
    return episode.frames(recordings.CAMERA, fps=1, end_s=400)


def _frame_checksums(path, work, state):
    return [(each.log_time_ns, zlib.crc32(each.data.tobytes())) for each in islice(_frames(path, work), 8)]


def _frames_pass(path, work, state, _):
    return timed(lambda: _time_to_exhaust(_frames(path, work)))


def _bags(paths, **options):
    features = {"action": ["/joint_states.velocity", ff.Latest("/gripper_cmd.data")]}
    options |= {"task": ff.Latest("/instruction.data"), "return_uint8": True}
    return ff.RecordingDataset(paths, recordings.FPS, recordings.CAMERAS, features, **options)


def of_recordings():
    path, bags = recordings.recording("tenth"), recordings.bags()
    for work, name in recordings.WORKLOADS.items():
        parts = (partial(each, path, work) for each in (_frame_checksums, _frames_pass))
        yield name.lower(), Workload(_import_classes, *parts)
    yield "batches", _epochs(partial(_bags, bags[:4]), partial(_shuffled, True, 8, 6))
    yield "opening", _openings(partial(_bags, bags[:5], array_type="numpy"), True)
    yield "opening again", _openings(partial(_bags, bags[:50], array_type="numpy"), False)


def _open_table(kind, state):
    table_formats.open_ours(kind, state, ACT, 0)


def of_tables():
    inputs.lance("g1")
    table_formats.warehouse()
    for kind in table_formats.FORMATS:
        yield (
            f"{kind} act",
            _passes(partial(_open_table, kind), partial(batches_of, ACT, count=BATCHES["act"])),
        )


def of_droid():
    v30, v21 = (
        partial(_dataset, "LeRobotDataset", droid.droid(each, 7500), **droid.OPTIONS)
        for each in ("v3.0", "v2.1")
    )
    yield "first batch, v3.0", _start(v30)
    yield "first batch, v2.1", _start(v21)
    yield "batches, v3.0", _passes(partial(_open_loader, v30), partial(droid.batches_of, 7500, count=8))
    images = partial(_dataset, "LeRobotDataset", droid.image_dataset())
    yield "images", _epochs(images, partial(_shuffled, True, BATCH, 80))


FAMILIES = {
    "training": of_training,
    "datasets_speed": of_datasets,
    "mixture": of_mixtures,
    "kernel": of_kernel,
    "videos_speed": of_videos,
    "clips": of_clips,
    "scale": of_scale,
    "remote": of_remote,
    "recordings": of_recordings,
    "table_formats": of_tables,
    "droid": of_droid,
}
"""By the names of the scripts that measure them in full. Each yields its workloads with their names."""
