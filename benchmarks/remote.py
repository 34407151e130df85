"""Reading from object storage, with 30 ms added to every request.

    python benchmarks/remote.py [rates] [first_batch] [seaweedfs] [lance] [streaming]

All parts run by default, and each replaces its own entry in the results. `seaweedfs` needs `weed` on the
PATH, and `streaming` needs s3fs. Every server is on loopback, and shares the cores with its reader.
"""

import asyncio
import json
import multiprocessing
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

REPO = Path(__file__).parents[1]
WORK = REPO / ".bench/remote"
BUCKET = WORK / "served/robots"
RESULTS = REPO / "benchmarks/results/remote.json"
G1 = Path(os.environ.get("FRAMEFEED_DATA") or REPO.parent / "shared/data") / "lerobot/g1_v30"
CAMERA = "observation.images.cam_high"
LATENCY_S, BATCH, ROUNDS = 0.03, 32, 5
WORKLOADS = {
    "act": (32, {"action": [step / 30 for step in range(100)]}),
    "window": (
        8,
        {"action": [step / 30 for step in range(16)], CAMERA: [step / 30 for step in range(-7, 1)]},
    ),
}
"""Batches in a pass, and delta_timestamps."""
KEYS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy-secret", "aws_region": "us-east-1"}
SPAWN = multiprocessing.get_context("spawn")

os.environ |= {key.upper(): value for key, value in KEYS.items()}
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ |= {"AWS_ALLOW_HTTP": "true", "HF_HOME": str(WORK / "hf")}


def build_inputs():
    if not (BUCKET / "g1").exists():
        shutil.copytree(G1, BUCKET / "g1", copy_function=shutil.copyfile)
    for episodes in (50, 200):
        if not (BUCKET / f"many{episodes}/meta/info.json").exists():
            build_many(BUCKET / f"many{episodes}", episodes)
    if not (BUCKET / "lance").exists():
        convert = Path(sys.executable).with_name("lerobot-lance-convert")
        subprocess.run([convert, "--root", BUCKET / "g1", "--out", BUCKET / "lance"], check=True)


def build_many(root, count, length=600):
    """Four cameras, and a file for each episode and camera. The videos are links to the G1 footage."""
    from support.datasets import episode_rows, write_meta

    cameras, episodes = [f"camera{number}" for number in range(4)], []
    footage = sorted((BUCKET / "g1/videos").rglob("*.mp4"))
    for number in range(count):
        stem, first = f"chunk-000/file-{number:03d}", number * length
        episode = {"episode_index": number, "length": length}
        episode |= {"dataset_from_index": first, "dataset_to_index": first + length}
        for prefix in ("data", *(f"videos/{camera}" for camera in cameras)):
            (root / prefix / stem).parent.mkdir(parents=True, exist_ok=True)
            episode |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": number}
        pq.write_table(pa.table(episode_rows(number, length, first, 30, 28)), root / f"data/{stem}.parquet")
        for place, camera in enumerate(cameras):
            (root / f"videos/{camera}/{stem}.mp4").symlink_to(footage[(number + place) % 2])
            episode[f"videos/{camera}/from_timestamp"] = 0.0
        episodes.append(episode)
    write_meta(root, "v3.0", episodes, cameras, (), 30, (480, 640), 28)


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def light_server():
    """The tests' server. It costs little CPU, as a remote one costs its reader none."""
    command = sys.executable, "-m", "support.object_server", BUCKET.parent, LATENCY_S
    with running(*command, stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}", [process.pid]


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def delay_requests(port, target):
    """A proxy that holds back whatever a client sends."""

    async def copy(reader, writer, delay_s):
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                if delay_s:
                    await asyncio.sleep(delay_s)
                writer.write(data)
        writer.close()

    async def connect(reader, writer):
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(copy(reader, their_writer, LATENCY_S), copy(their_reader, writer, 0))

    async def main():
        await (await asyncio.start_server(connect, "127.0.0.1", port, backlog=1024)).serve_forever()

    asyncio.run(main())


@contextmanager
def seaweedfs():
    """It checks signatures, against the keys in the environment."""
    import obstore.store

    names = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    *ports, proxy_port = free_ports(len(names) + 1)
    port = dict(zip(names, ports))
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3", "-s3.port.iceberg=0"]
    flags += [
        "-master.volumeSizeLimitMB=256",
        "-master.raftHashicorp",
        *(f"{k}={v}" for k, v in port.items()),
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        running("weed", "server", f"-dir={folder}", *flags, stderr=subprocess.DEVNULL) as weed,
    ):
        retries = {"max_retries": 100, "backoff": {"base": 1.01}}
        direct = f"http://127.0.0.1:{port['-s3.port']}"
        store = obstore.store.S3Store("robots", endpoint=direct, retry_config=retries)
        for path in filter(Path.is_file, (BUCKET / "g1").rglob("*")):
            store.put(path.relative_to(BUCKET).as_posix(), path.read_bytes(), use_multipart=False)
        proxy = SPAWN.Process(target=delay_requests, args=(proxy_port, port["-s3.port"]), daemon=True)
        proxy.start()
        try:
            yield f"http://127.0.0.1:{proxy_port}", [weed.pid, proxy.pid]
        finally:
            proxy.kill()


def batches_of(workload, seed):
    rows = np.random.default_rng(seed).permutation(
        json.loads((G1 / "meta/info.json").read_text())["total_frames"]
    )
    return rows[: WORKLOADS[workload][0] * BATCH].reshape(-1, BATCH).tolist()


def open_reader(reader, workload):
    """A dataset, and the call that gives a pass over some batches."""
    options = {"delta_timestamps": WORKLOADS[workload][1], "return_uint8": True}
    kind, _, setting = reader.partition(" ")
    if kind == "framefeed":
        import framefeed as ff

        dataset = ff.LeRobotDataset(BUCKET / "g1" if setting == "local" else "s3://robots/g1", **options)
        return dataset, lambda batches: dataset.to_dataloader(batch_sampler=batches)
    from torch.utils.data import DataLoader

    if kind == "streaming":
        from lerobot.datasets.streaming_dataset import StreamingLeRobotDataset

        dataset = StreamingLeRobotDataset(
            "bench/g1", BUCKET / "g1", data_root="s3://robots/g1", decode_threads=int(setting), **options
        )
        return dataset, lambda batches: islice(DataLoader(dataset, BATCH), len(batches))
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset, sampler = LeRobotDataset("bench/g1", "s3://robots/lance", **options), []
    workers = {"num_workers": int(setting), "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = DataLoader(dataset, batch_sampler=sampler, **(workers if int(setting) else {}))

    def run(batches):
        sampler[:] = batches
        return loader

    return dataset, run


def family(pids):
    return [each for pid in pids for each in (psutil.Process(pid), *psutil.Process(pid).children(True))]


def cpu_s(pids):
    return sum(sum(process.cpu_times()[:2]) for process in family(pids))


def contend(pipe, reader, endpoint):
    """Runs the passes that it is sent. The first batch of each must equal framefeed's local one."""
    import framefeed as ff

    opened = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"AWS_ENDPOINT_URL": endpoint, "FRAMEFEED_CACHE_HOME": cache, "HF_LEROBOT_HOME": cache}
        while job := pipe.recv():
            workload, batches = job
            if workload not in opened:
                opened[workload] = open_reader(reader, workload)
            dataset, run = opened[workload]
            began_cpu_s, began, first = cpu_s([os.getpid()]), time.perf_counter(), None
            for batch in run(batches):
                if first is None:
                    first, wait_s = batch, time.perf_counter() - began
            seconds, used_s = time.perf_counter() - began, cpu_s([os.getpid()]) - began_cpu_s
            memory = sum(process.memory_full_info().pss for process in family([os.getpid()]))
            local = ff.LeRobotDataset(
                BUCKET / "g1", delta_timestamps=WORKLOADS[workload][1], return_uint8=True
            )
            item = local[int(first["index"][0])]
            assert all(item[key].equal(first[key][0]) for key in (CAMERA, "action")), reader
            samples = len(batches) * BATCH
            result = {"rate": samples / seconds, "cpu_ms": 1000 * used_s / samples, "wait_s": wait_s}
            result["pss_mb"] = memory / 1e6
            pipe.send(result | {"bytes": dataset.counters.bytes_read if "framefeed" in reader else None})


def packet_bytes(workload):
    """The size of the packets that the warm-up pass needs, counted with no gap merged."""
    from framefeed.storage.local import LocalFile

    LocalFile.merge_gap = 0
    dataset, _ = open_reader("framefeed local", workload)
    dataset.__getitems__(range(0, len(dataset), 50))
    before = dataset.counters.bytes_read
    for batch in batches_of(workload, 0):
        dataset.__getitems__(batch)
    return dataset.counters.bytes_read - before


def summary(values):
    return [round(each(values), 3) for each in (statistics.median, min, max)]


def rates(server, readers, rounds=ROUNDS, count_bytes=False):
    """Each figure is [median, lowest, highest] over passes in rotating order, after a warm-up pass."""
    rows = {}
    with server() as (endpoint, server_pids), ExitStack() as stack:
        pipes = {}
        for reader in readers:
            pipes[reader], theirs = SPAWN.Pipe()
            process = SPAWN.Process(target=contend, args=(theirs, reader, endpoint))
            process.start()
            theirs.close()
            stack.callback(process.kill)
            stack.callback(process.join, 5)
            stack.callback(pipes[reader].send, None)
        for workload in WORKLOADS:
            passes = {reader: [] for reader in readers}
            for number in range(rounds + 1):
                for reader in np.roll(readers, number).tolist():
                    before, batches = cpu_s(server_pids), batches_of(workload, number)
                    pipes[reader].send((workload, batches))
                    served = lambda: 1000 * (cpu_s(server_pids) - before) / len(batches) / BATCH  # noqa: B023, E731
                    passes[reader].append(pipes[reader].recv() | {"server_cpu_ms": served()})
                    print(workload, reader, passes[reader][-1], file=sys.stderr)
            for reader, (warm_up, *timed) in passes.items():
                row = {key: summary([each[key] for each in timed]) for key in warm_up if key != "bytes"}
                if count_bytes and reader == "framefeed s3":
                    row["bytes_over_packets"] = round(warm_up["bytes"] / packet_bytes(workload), 3)
                rows[f"{workload}, {reader}"] = row
    return rows


def wait_for_first_batch(name, endpoint):
    import framefeed as ff

    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"AWS_ENDPOINT_URL": endpoint, "FRAMEFEED_CACHE_HOME": cache}
        began = time.perf_counter()
        dataset = ff.LeRobotDataset(
            f"s3://robots/{name}", delta_timestamps=WORKLOADS["act"][1], return_uint8=True, array_type="numpy"
        )
        batches = iter(dataset.to_dataloader(BATCH, shuffle=True))
        next(batches)
        wait_s = time.perf_counter() - began
        batches.close()
        return wait_s


def first_batch():
    """From the constructor's call, in a new process with empty caches."""
    rows = {}
    with light_server() as (endpoint, _):
        for episodes in (50, 200):
            waits = []
            for _ in range(ROUNDS):
                with SPAWN.Pool(1) as pool:
                    waits.append(pool.apply(wait_for_first_batch, (f"many{episodes}", endpoint)))
            rows[f"4 cameras, {4 * episodes} video files"] = {"wait_s": summary(waits)}
    return rows


OURS = ["framefeed local", "framefeed s3"]
# A peer's name ends with its number of workers (lance) or of decode threads (streaming).
PARTS = {
    "rates": lambda: rates(light_server, OURS, count_bytes=True),
    "first_batch": first_batch,
    "seaweedfs": lambda: rates(seaweedfs, OURS),
    "lance": lambda: rates(light_server, ["lance 2", "lance 4"], rounds=3),
    "streaming": lambda: rates(light_server, ["streaming 2"], rounds=3),
}


def main(parts):
    build_inputs()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for part in parts or PARTS:
        results[part] = PARTS[part]()
        for name, row in results[part].items():
            print(
                f"{part:12}{name:30}", "  ".join(f"{key} {value}" for key, value in row.items()), flush=True
            )
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
