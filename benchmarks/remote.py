"""Reading from S3 with 30 ms added to every request, beside local disk and lerobot's two remote readers.

python benchmarks/remote.py [act] [window] [first-batch] [large] [--same-settings]

With --same-settings, each peer keeps the setting that was its best in the stored results.
"""

import compileall
import gc
import json
import os
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import datasets_speed
import inputs
import servers
from datasets_speed import BATCH, Batches, batches_of, median, one_pass, options_of, our_dataset, summary
from harness import RESULTS, ROUNDS, Contender, cold_options, in_rotation, save, shown, spread
from support.datasets import episode_rows, write_meta
from tables import markdown, seconds

WORKLOADS = {
    "act": replace(datasets_speed.WORKLOADS["act"], batches=32),
    "window": datasets_speed.WORKLOADS["window"],
}
CORES = len(os.sched_getaffinity(0))
# Workers that wait for the network leave their cores free, so Lance may do best with many.
PEER_SETTINGS = {
    "lance": [{"workers": n * CORES} for n in (1, 2, 4)],
    "streaming": [
        {"workers": workers, "decode_threads": threads}
        for workers, threads in ((0, CORES), (CORES, 1), (CORES, 2))
    ],
}
LOCAL, STAND_IN, SEAWEEDFS = "framefeed, local disk", "framefeed, stand-in", "framefeed, SeaweedFS"
CAMERAS, VIDEO_FILES, EPISODE_ROWS = 4, (200, 800), 600
PACKAGES = ["av", "obstore", "pycurl", "lerobot", "lancedb", "s3fs", "torchcodec", "torch"]


# The videos of `many_files` run on past their rows, which is refused unless the timestamps are trusted.
TRUSTING = {"frames_by": "time_only"}


def many_files(count, length=EPISODE_ROWS):
    """A file for each episode and camera. The `count` videos are links to the G1 footage."""

    def build(root):
        cameras, episodes, footage = [f"camera{n}" for n in range(CAMERAS)], [], inputs.g1_videos()
        for number in range(count // CAMERAS):
            stem, first = f"chunk-000/file-{number:03d}", number * length
            episode = {"episode_index": number, "length": length}
            episode |= {"dataset_from_index": first, "dataset_to_index": first + length}
            for prefix in ("data", *(f"videos/{camera}" for camera in cameras)):
                (root / prefix / stem).parent.mkdir(parents=True, exist_ok=True)
                episode |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": number}
            rows = pa.table(episode_rows(number, length, first, 30, 28))
            pq.write_table(rows, root / f"data/{stem}.parquet")
            for place, camera in enumerate(cameras):
                (root / f"videos/{camera}/{stem}.mp4").symlink_to(footage[(number + place) % 2].resolve())
                episode[f"videos/{camera}/from_timestamp"] = 0.0
            episodes.append(episode)
        write_meta(root, "v3.0", episodes, cameras, (), 30, (480, 640), 28)

    return inputs.built(f"many-{count}", build)


def set_environment(state, variables):
    os.environ.update(variables)
    warnings.filterwarnings("ignore", ".* frames after its last row")  # As the videos of `many_files` have.


def close(state):
    state.clear()
    gc.collect()


@contextmanager
def reader_of(server):
    """A new process with empty caches, whose S3 is this server."""
    with tempfile.TemporaryDirectory() as cache, Contender() as contender:
        caches = {name: f"{cache}/{name}" for name in ("FRAMEFEED_CACHE_HOME", "HF_LEROBOT_HOME", "HF_HOME")}
        contender(set_environment, caches | {"AWS_ENDPOINT_URL": server.endpoint})
        yield contender
        contender(close)


def open_ours(state, workload, root, options=None):
    import framefeed as ff

    dataset, batches = ff.LeRobotDataset(root, **options_of(workload), **options or {}), Batches()
    state |= {
        "dataset": dataset,
        "batches": batches,
        "loader": dataset.to_dataloader(batch_sampler=batches, **cold_options()),
    }


def open_peer(state, name, workload, setting):
    import remote_peers

    close(state)
    state |= getattr(remote_peers, name)(workload, **setting)


def checked_pass(state, workload, batches):
    """An untimed pass, whose first batch must equal the same rows read from local disk."""
    state["batches"][:] = batches
    passing = iter(state["loader"])
    first = next(passing)
    for _ in passing:
        pass
    local = our_dataset(workload)
    for position, index in enumerate(first["index"].tolist()):
        item = local[index]
        assert all(item[key].equal(first[key][position]) for key in (inputs.CAMERA, "action")), index


def bytes_read(state):
    return state["dataset"].counters.bytes_read


def requests_made(state):
    return state["dataset"].counters.read_requests if "dataset" in state else None


def packet_bytes(state, workload, batches):
    """The size of the packets that these batches need: what a local reader reads when it merges no gap."""
    from framefeed.storage.local import LocalFile

    LocalFile.merge_gap = 0
    dataset = our_dataset(workload, array_type="numpy")
    dataset.__getitems__(range(0, len(dataset), 50))  # Indexes and tables are not packets.
    before = dataset.counters.bytes_read
    for batch in batches:
        dataset.__getitems__(batch)
    return dataset.counters.bytes_read - before


def tune(contender, name, workload, known=None):
    """Leave the peer open at its best setting. Each is warmed by a whole pass before it is timed."""
    if known:
        contender(open_peer, name, workload, known)
        return known
    rates, settings = [], PEER_SETTINGS[name]
    for setting in settings:
        contender(open_peer, name, workload, setting)
        contender(one_pass, batches_of(workload, 100))
        rates.append(contender(one_pass, batches_of(workload, 101))["rate"])
        print(f"{name}, {setting}: {rates[-1]:.0f} samples/s", file=sys.stderr)
    best = settings[rates.index(max(rates))]
    if best != settings[-1]:
        contender(open_peer, name, workload, best)
    return best


def served_pass(contender, server, batches_for, seed):
    batches, before, requests = batches_for(seed), server.cpu_s(), contender(requests_made)
    figures, samples = contender(one_pass, batches), len(batches) * BATCH
    figures["server_cpu_ms_a_sample"] = (server.cpu_s() - before) * 1e3 / samples
    if requests is not None:
        figures["requests_a_sample"] = (contender(requests_made) - requests) / samples
    return figures


def rates(workload, stored):
    mp4, warm_up = {"g1-mp4": inputs.dataset("g1")}, batches_of(workload, 102)
    with ExitStack() as stack:
        stand_in = stack.enter_context(servers.stand_in(mp4 | {"g1-lance": inputs.lance("g1")}))
        server_of = dict.fromkeys((LOCAL, STAND_IN, SEAWEEDFS, *PEER_SETTINGS), stand_in)
        server_of[SEAWEEDFS] = stack.enter_context(servers.seaweedfs(mp4))
        readers = {who: stack.enter_context(reader_of(server)) for who, server in server_of.items()}
        notes = {who: {} for who in readers}
        for who, reader in readers.items():
            if who in PEER_SETTINGS:
                notes[who]["setting"] = tune(reader, who, workload, stored.get(who, {}).get("setting"))
            else:
                reader(open_ours, workload, mp4["g1-mp4"] if who == LOCAL else "s3://g1-mp4")
            reader(checked_pass, workload, warm_up)
        with Contender() as counter:
            needed = counter(packet_bytes, workload, warm_up)
        notes[STAND_IN]["bytes_over_packets"] = round(readers[STAND_IN](bytes_read) / needed, 2)
        batches_for = partial(batches_of, workload)
        runs = {who: partial(served_pass, readers[who], server_of[who], batches_for) for who in readers}
        return {who: summary(passes) | notes[who] for who, passes in in_rotation(runs).items()}


def wait_for_first_batch(state, url):
    from framefeed import LeRobotDataset

    options = options_of(WORKLOADS["act"])
    begin = time.perf_counter()
    dataset = LeRobotDataset(url, array_type="numpy", **options, **TRUSTING)
    batches = iter(dataset.to_dataloader(BATCH, shuffle=True, **cold_options()))
    next(batches)
    wait_s = time.perf_counter() - begin
    batches.close()
    return wait_s


def first_wait_s(server, count, _):
    with reader_of(server) as reader:
        return reader(wait_for_first_batch, f"s3://many-{count}")


def dataset_name(count):
    return f"{CAMERAS} cameras, {count} video files"


def first_batch():
    with servers.stand_in({f"many-{count}": many_files(count) for count in VIDEO_FILES}) as server:
        waits = in_rotation({count: partial(first_wait_s, server, count) for count in VIDEO_FILES})
    return {dataset_name(count): spread(each, 2) for count, each in waits.items()}


def large():
    """`act` on one camera of a dataset whose frames lie too far apart to share requests."""
    count, workload = VIDEO_FILES[0], WORKLOADS["act"]
    root, url = many_files(count), f"s3://many-{count}"

    def batches_for(seed):
        order = np.random.default_rng(seed).permutation(count // CAMERAS * EPISODE_ROWS)
        return order[: workload.batches * BATCH].reshape(-1, BATCH).tolist()

    with ExitStack() as stack:
        stand_in, weed = (
            stack.enter_context(each({url[5:]: root})) for each in (servers.stand_in, servers.seaweedfs)
        )
        runs = {}
        for who, server in {LOCAL: stand_in, STAND_IN: stand_in, SEAWEEDFS: weed}.items():
            reader = stack.enter_context(reader_of(server))
            reader(open_ours, workload, root if who == LOCAL else url, {"cameras": ["camera0"]} | TRUSTING)
            reader(one_pass, batches_for(102))
            runs[who] = partial(served_pass, reader, server, batches_for)
        rows = {who: summary(passes) for who, passes in in_rotation(runs).items()}
        rows[SEAWEEDFS]["opening_s"] = spread([first_wait_s(weed, count, n) for n in range(ROUNDS)], 2)
    return rows


def on_own_cores(row):
    """The rate if the server's CPU time, spread over all cores, is taken out of the pass."""
    return 1 / (1 / median(row) - row["server_cpu_ms_a_sample"] / 1e3 / CORES)


def rates_table(rows):
    cells, fetched = [], []
    for name in filter(rows.__contains__, [*WORKLOADS, "large"]):
        for who, row in rows[name].items():
            setting = (f"{key.replace('_', ' ')}: {value}" for key, value in row.get("setting", {}).items())
            cells.append(
                [
                    f"`{name}`" if name in WORKLOADS else "`act`, 30,000 frames",
                    f"lerobot {who}, stand-in ({', '.join(setting)})" if who in PEER_SETTINGS else who,
                    shown(row["samples_per_s"]),
                    f"{median(row) / median(rows[name][LOCAL]):.0%}",
                    f"{on_own_cores(row) / median(rows[name][LOCAL]):.0%}" if who != LOCAL else "",
                    f"{row['first_batch_ms']:,.0f}",
                    row.get("requests_a_sample", "") if who != LOCAL else "",
                    f"{row['cpu_ms_a_sample']:.1f} + {row['server_cpu_ms_a_sample']:.1f}",
                ]
            )
        if name in WORKLOADS:
            fetched.append(f"{rows[name][STAND_IN]['bytes_over_packets']:.2f}× for `{name}`")
    header = ["Workload", "Reader", "Samples/s", "Of local", "Without the server's CPU"]
    header += ["A pass's first batch, ms", "Requests a sample"]
    return (
        f"{markdown([*header, 'CPU ms a sample, reader + server'], cells)}\n\n"
        "With empty caches, framefeed's first pass fetches this much beside the size of the packets that it\n"
        f"needs, counting indexes and tables: {' and '.join(fetched)}."
    )


def first_batch_table(rows):
    cells = [[name, "stand-in", seconds(wait_s)] for name, wait_s in rows.get("first-batch", {}).items()]
    if "large" in rows:
        cells.append(
            [dataset_name(VIDEO_FILES[0]), "SeaweedFS", seconds(rows["large"][SEAWEEDFS]["opening_s"])]
        )
    return markdown(["Dataset", "Server", "Seconds to the first batch"], cells)


def main():
    names = [name for name in sys.argv[1:] if name != "--same-settings"]
    stored = json.loads((RESULTS / "remote.json").read_text())["rows"] if names != sys.argv[1:] else {}
    parts = {name: partial(rates, each, stored.get(name, {})) for name, each in WORKLOADS.items()}
    parts |= {"first-batch": first_batch, "large": large}
    if unknown := set(names) - set(parts):
        sys.exit(f"There is no part called {unknown.pop()!r}. The parts are {', '.join(parts)}.")
    servers.keep_to_loopback()
    # As an installation does. Where Python writes no bytecode, each helper would compile the source again.
    compileall.compile_dir(inputs.REPOSITORY / "src", quiet=1)
    for name in names or parts:
        begin = time.perf_counter()
        rows = save("remote", {name: parts[name]()}, PACKAGES)
        print(f"{name}: done in {time.perf_counter() - begin:.0f} s", file=sys.stderr)
    print(rates_table(rows), first_batch_table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
