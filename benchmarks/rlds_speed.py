"""RLDS of DROID's layout: batches beside tf.data, memory over epochs, remote storage, and opening.

python benchmarks/rlds_speed.py [plain] [augmented] ["augmented, antialiased"]
    [epochs] [remote] [first_opening] [opening]

It runs in the environment of `make test-tensorflow`. Shards are hard links to one that TFDS wrote.
"""

import compileall
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np

import inputs
import servers
from datasets_speed import BATCH, measure, median, summary
from harness import ROUNDS, Contender, cold_options, cpu_s, family, in_rotation, save, shown, spread, timed
from support.datasets import edit_json
from support.media import decode_from_start
from tables import markdown, seconds
from transforms import Vla

CAMERAS = [f"observation/{name}_left" for name in ("exterior_image_1", "exterior_image_2", "wrist_image")]
LENGTH, SIZE, AUGMENTED_SIZE = 300, (180, 320), (224, 224)
# The pictures' size, the episodes in a shard, and the shards. The first has more steps than tf.data's buffer.
DATASETS = {"rlds": (SIZE, 4, 24), "rlds-90000": ((8, 8), 45, 2000)}
# The batches of a timed pass, for framefeed and for tf.data.
PASSES = {"plain": (64, 64), "augmented": (40, 20), "augmented, antialiased": (40, 12)}
LOCAL, REMOTE, REQUESTS = "Local disk", "S3 at 30 ms", "Its requests alone"
EPOCHS, EPISODES_AN_EPOCH = 10, 8
INDEX = "rlds-90000-index"
PACKAGES = ["tensorflow-cpu", "tensorflow-datasets", "simplejpeg", "av", "numpy"]


def _write_shard(_, folder, size, episodes):
    """DROID's features, and its own footage as TFDS encodes JPEG."""
    from support.tfds import tf, tfds, write_with_tfds

    kinds, pictures, random = tfds.features, {}, np.random.default_rng(0)
    for number, path in enumerate(CAMERAS):
        clips = sorted((inputs.G1.parents[1] / "droid_clips").glob(f"*/{number}.mp4"))
        frames = islice(chain.from_iterable(map(decode_from_start, clips)), LENGTH)
        arrays = (frame.reformat(size[1], size[0], "rgb24").to_ndarray() for frame in frames)
        encoded = [tf.io.encode_jpeg(np.ascontiguousarray(each)).numpy() for each in arrays]
        pictures[path.removeprefix("observation/")] = list(islice(cycle(encoded), LENGTH))
    widths = {"cartesian": 6, "gripper": 1, "joint": 7}
    state = {f"{name}_position": width for name, width in widths.items()}
    commands = state | {f"{name}_velocity": width for name, width in widths.items()}
    flags, texts = (
        ("is_first", "is_last", "is_terminal"),
        [f"language_instruction{n}" for n in ("", "_2", "_3")],
    )

    def tensors(widths):
        return {name: kinds.Tensor(shape=(width,), dtype=np.float64) for name, width in widths.items()}

    def values(widths):
        return {name: random.random(width) for name, width in widths.items()}

    def step(row):
        plain = dict.fromkeys(flags, row == 0) | dict.fromkeys(texts, "Put the marker in the cup on the left")
        observation = values(state) | {name: each[row] for name, each in pictures.items()}
        nested = {"observation": observation, "action_dict": values(commands)}
        return plain | nested | values({"action": 7}) | {"reward": 0.0, "discount": 1.0}

    image = kinds.Image(shape=(*size, 3), encoding_format="jpeg")
    steps = dict.fromkeys(flags, np.bool_) | dict.fromkeys(texts, kinds.Text()) | tensors({"action": 7})
    steps |= {
        "observation": tensors(state) | dict.fromkeys(pictures, image),
        "action_dict": tensors(commands),
    }
    steps |= {"reward": np.float32, "discount": np.float32}
    path = "/nfs/lab/data/r2d2-data-full/LAB/success/2023-07-07/Fri_Jul__7_09:42:23_2023/trajectory.h5"
    about = {"file_path": path, "recording_folderpath": path}
    features = {"steps": kinds.Dataset(steps), "episode_metadata": dict.fromkeys(about, kinds.Text())}
    episode = {"steps": list(map(step, range(LENGTH))), "episode_metadata": about}
    write_with_tfds(folder, features, {"train": [episode]}, 1)
    (shard,) = folder.glob("*.tfrecord-*")
    shard.write_bytes(shard.read_bytes() * episodes)


def folder_of(name):
    size, episodes, shards = DATASETS[name]

    def build(folder):
        with Contender() as writer:
            writer(_write_shard, folder, size, episodes)
        (first,) = folder.glob("*.tfrecord-00000")
        for number in range(1, shards):
            os.link(first, first.with_suffix(f".tfrecord-{number:05}"))
        lengths = {"shardLengths": [str(episodes)] * shards, "numBytes": str(first.stat().st_size * shards)}
        edit_json(folder / "dataset_info.json", lambda info: info["splits"][0].update(lengths))

    return inputs.built(name, build)


def set_environment(_, variables):
    os.environ.update(variables)


@contextmanager
def reader(cache=None, **variables):
    """A new process that has imported nothing heavy. Its cache folder is `cache`, or else an empty one."""
    with tempfile.TemporaryDirectory() as empty, Contender() as contender:
        contender(set_environment, variables | {"FRAMEFEED_CACHE_HOME": cache or empty})
        yield contender
        contender(dict.clear)


def our_dataset(folder, workload="plain", is_fixed=False, **options):
    import framefeed as ff

    if workload != "plain":
        options |= {"image_size": AUGMENTED_SIZE, "augment": Vla.augment(is_fixed)}
    return ff.RLDSDataset(folder, array_type="numpy", return_uint8=True, channels_last=True, **options)


def open_ours(state, folder, workload="plain", episodes=None):
    """Gives the seconds from the constructor's call to the first batch."""
    from framefeed import RLDSDataset  # noqa: F401

    begin = time.perf_counter()
    state["dataset"], state["batches"] = our_dataset(folder, workload, episodes=episodes), []
    state["loader"] = state["dataset"].to_dataloader(batch_sampler=state["batches"], **cold_options())
    our_pass(state, 1, 100)
    return time.perf_counter() - begin


def our_pass(state, count, seed):
    order = np.random.default_rng(seed).permutation(len(state["dataset"]))
    state["batches"][:] = order[: count * BATCH].reshape(count, BATCH).tolist()
    before, figures = state["dataset"].counters.read_requests, measure(lambda: state["loader"])
    return figures | {"reads_a_sample": (state["dataset"].counters.read_requests - before) / (count * BATCH)}


def their_batches(folder, workload, is_fixed=False):
    import rlds_tf_data

    resizing = (
        None if workload == "plain" else {"size": AUGMENTED_SIZE, "antialias": "antialiased" in workload}
    )
    return rlds_tf_data.batches(folder, BATCH, dict.fromkeys(CAMERAS, (*SIZE, 3)), resizing, is_fixed)


def check_agreement(_, folder, workload):
    """TensorFlow defines contrast and saturation in its own way, so augmented pictures are only near ours."""
    items = our_dataset(folder, workload, is_fixed=True)[:BATCH]
    for path, theirs in next(their_batches(folder, workload, is_fixed=True)).items():
        if theirs.dtype != object:
            difference = np.abs(np.array([item[path] for item in items], float) - theirs).mean()
            assert difference <= (8 if workload != "plain" and path in CAMERAS else 0), (path, difference)


def open_theirs(state, folder, workload):
    import rlds_tf_data  # noqa: F401

    begin = time.perf_counter()
    state["batches"] = ({"index": each["action"]} for each in their_batches(folder, workload))
    next(state["batches"])
    return time.perf_counter() - begin


def their_pass(state, count, _):
    """The shuffle buffer stays full between passes. What was prefetched is dropped, and then made again."""
    while timed(next, state["batches"]) < 0.005:
        pass
    figures, before = measure(lambda: islice(state["batches"], count)), -1
    while (now := cpu_s()) - before > 0.02:
        before = now
        time.sleep(0.1)
    return figures


def beside_tf_data(workload):
    folder, (our_count, their_count) = folder_of("rlds"), PASSES[workload]
    with reader() as checker:
        checker(check_agreement, folder, workload)
    with reader() as ours, reader() as theirs:
        runs, costs = {}, {}
        for who, contender, start, one_pass, count in (
            ("framefeed", ours, open_ours, our_pass, our_count),
            ("tf.data", theirs, open_theirs, their_pass, their_count),
        ):
            costs[who] = {"first_batch_s": round(contender(start, folder, workload), 2)}
            costs[who]["peak_pss_mb"] = contender.peak_mb(one_pass, count, 101)
            runs[who] = partial(contender, one_pass, count)
        return {workload: {who: summary(passes) | costs[who] for who, passes in in_rotation(runs).items()}}


def epochs():
    with reader() as ours:
        ours(open_ours, folder_of("rlds"), "plain", range(EPISODES_AN_EPOCH))
        count = EPISODES_AN_EPOCH * LENGTH // BATCH
        return {"epochs": {"peak_pss_mb": [ours.peak_mb(our_pass, count, seed) for seed in range(EPOCHS)]}}


def touch_every_episode(state):
    """The CPU milliseconds and the reads that an episode's first sample takes."""
    dataset = state["dataset"]
    firsts, cpu, reads = range(0, len(dataset), LENGTH), cpu_s(), dataset.counters.read_requests
    for first in range(0, len(firsts), BATCH):
        dataset.__getitems__(firsts[first : first + BATCH])
    return 1e3 * (cpu_s() - cpu) / len(firsts), (dataset.counters.read_requests - reads) / len(firsts)


def opening_costs(state, folder):
    from framefeed import RLDSDataset  # noqa: F401

    cpu, begin = cpu_s(), time.perf_counter()
    dataset = state["dataset"] = our_dataset(folder)
    figures = {
        "seconds": time.perf_counter() - begin,
        "cpu_s": cpu_s() - cpu,
        "episodes": dataset.num_episodes,
    }
    return figures | {"bytes": dataset.counters.bytes_read, "reads": dataset.counters.read_requests}


def requests_alone(state, count, seed):
    """Fetch the pictures of some shuffled samples, and decode nothing."""
    dataset = state["dataset"]
    rows = np.random.default_rng(seed).permutation(len(dataset))[: count * BATCH]
    shares = [share for each in dataset.batch_driver().samples.gather(rows)[1] for share in each.shares]

    def fetched():
        spans = ((stream, [(n, n + 1) for n in sorted(ids.tolist())]) for stream, ids, _ in shares)
        for fetch in [fetch for stream, each in spans for fetch in stream.fetch(each)]:
            fetch()
        yield {"index": rows}

    return measure(fetched)


def remote():
    folder, costs, runs, count = folder_of("rlds"), {}, {}, 80
    size = sum(each.stat().st_size for each in folder.iterdir())
    servers.keep_to_loopback()
    with servers.stand_in({"rlds": folder}) as server, ExitStack() as stack:

        def served(run, batches, seed):
            before, figures = server.cpu_s(), run(seed)
            return figures | {"server_ms": 1e3 * (server.cpu_s() - before) / (batches * BATCH)}

        for name, place in ((LOCAL, folder), (REMOTE, "s3://rlds")):
            contender = stack.enter_context(reader(AWS_ENDPOINT_URL=server.endpoint))
            first, (cpu_ms, reads) = contender(opening_costs, place), contender(touch_every_episode)
            costs[name] = {
                "opening_share": round(first["bytes"] / size, 5),
                "opening_reads": round(first["reads"] / first["episodes"], 1),
                "indexing_cpu_ms": round(cpu_ms, 1),
                "indexing_reads": round(reads),
            }
            contender(open_ours, place)
            contender(our_pass, count // 2, 101)
            runs[name] = partial(served, partial(contender, our_pass, count), count)
        runs[REQUESTS] = partial(served, partial(contender, requests_alone, 24), 24)
        return {
            "first use": costs,
            "storage": {name: summary(each) for name, each in in_rotation(runs).items()},
        }


def opened_and_read(state, folder):
    """The opening's costs, and the memory of all processes once a full shuffle has given some batches."""
    figures = opening_costs(state, folder)
    begin, passing = time.perf_counter(), iter(state["dataset"].to_dataloader(BATCH, shuffle=True))
    next(passing)
    figures["first_batch_s"] = time.perf_counter() - begin
    next(passing)
    peaks = [Path(f"/proc/{each.pid}/status").read_text().split("VmHWM:")[1].split()[0] for each in family()]
    return figures | {"peak_rss_mb": sum(map(int, peaks)) * 1024 / 1e6}


def first_opening():
    """It leaves the index for `opening`."""
    shutil.rmtree(inputs.WORK / INDEX, ignore_errors=True)
    folder, figures = folder_of("rlds-90000"), {}

    def index(cache):
        with reader(str(cache)) as contender:
            figures.update(contender(opening_costs, folder))

    inputs.built(INDEX, index)
    return {"first opening": {"cpu_s": round(figures["cpu_s"], 1)}}


def opening():
    rows, runs = {} if (inputs.WORK / INDEX).exists() else first_opening(), []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            shutil.copytree(inputs.WORK / INDEX, cache, dirs_exist_ok=True)
            with reader(cache) as contender:
                runs.append(contender(opened_and_read, folder_of("rlds-90000")))
    return rows | {"opening": {key: spread([each[key] for each in runs], 2) for key in runs[0]}}


def _batches_table(rows):
    def cells(name):
        ours, theirs = rows[name]["framefeed"], rows[name]["tf.data"]
        rates = shown(ours["samples_per_s"]), shown(theirs["samples_per_s"])
        costs = (
            f"{ours[k]:,g} / {theirs[k]:,g}" for k in ("first_batch_s", "cpu_ms_a_sample", "peak_pss_mb")
        )
        return name, *rates, f"{median(ours) / median(theirs):.2f}×", *costs

    header = [
        "Workload",
        "framefeed",
        "tf.data",
        "Ratio",
        "First batch, s",
        "CPU ms a sample",
        "Peak PSS, MB",
    ]
    return markdown(header, map(cells, PASSES))


def _remote_table(rows):
    def cells(name):
        row = rows[name]
        rate = shown(row["samples_per_s"]), f"{median(row) / median(rows[LOCAL]):.0%}"
        cost = f"{row['cpu_ms_a_sample']:.2f} + {row['server_ms']:.2f}"
        return name, *rate, cost

    local_ms, requests_ms = (rows[k]["cpu_ms_a_sample"] + rows[k]["server_ms"] for k in (LOCAL, REQUESTS))
    table = markdown(
        ["Storage", "Samples/s", "Of local", "CPU ms a sample, reader + server"], map(cells, rows)
    )
    return (
        f"{table}\n\nA sample takes {rows[REMOTE]['reads_a_sample']:.1f} requests. While they share the "
        f"cores with decoding, they limit the rate to {local_ms / (local_ms + requests_ms):.0%} of local."
    )


def _first_use_table(rows):
    def cells(name, row):
        opening = f"{row['opening_share']:.2%}", row["opening_reads"]
        return name, *opening, row["indexing_cpu_ms"], row["indexing_reads"]

    opening = ["First opening: share of the bytes", "Reads an episode"]
    header = ["Storage", *opening, "An episode's first sample: CPU ms", "Reads"]
    return markdown(header, map(cells, rows, rows.values()))


def _opening_table(first, again):
    times = (seconds(again[key], 1) for key in ("cpu_s", "seconds", "first_batch_s"))
    costs = ["CPU seconds", "Seconds", "Then the first batch, s", "Peak RSS with the helpers, MB"]
    rows = [["The first time", first["cpu_s"], "", "", ""], ["Again", *times, shown(again["peak_rss_mb"])]]
    return markdown(["Opening 90,000 episodes", *costs], rows)


def tables(rows):
    peaks = rows["epochs"]["peak_pss_mb"]
    return {
        "rlds": _batches_table(rows),
        "rlds_epochs": markdown(["Epoch", *range(1, len(peaks) + 1)], [["Peak PSS, MB", *peaks]]),
        "rlds_remote": _remote_table(rows["storage"]),
        "rlds_first_use": _first_use_table(rows["first use"]),
        "rlds_opening": _opening_table(rows["first opening"], rows["opening"]),
    }


def main():
    compileall.compile_dir(inputs.REPOSITORY / "src", quiet=1)
    parts = {name: partial(beside_tf_data, name) for name in PASSES}
    parts |= {each.__name__: each for each in (epochs, remote, first_opening, opening)}
    for name in sys.argv[1:] or parts:
        begin, rows = time.perf_counter(), parts[name]()
        save("rlds_speed", rows, PACKAGES)
        print(f"{name}, in {time.perf_counter() - begin:.0f} s: {rows}", flush=True)


if __name__ == "__main__":
    main()
