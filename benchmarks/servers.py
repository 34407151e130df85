"""S3 servers on loopback, which add 30 ms to every request. A bucket is a folder of files."""

import asyncio
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

LATENCY_S = 0.03
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ALLOW_HTTP": "true",
    "no_proxy": "127.0.0.1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
"""The environment of both the servers and their readers."""


def keep_to_loopback():
    """Another endpoint, profile or token in the user's environment must not take a reader off loopback."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= CREDENTIALS


@dataclass(frozen=True)
class Server:
    endpoint: str
    pids: tuple[int, ...]

    def cpu_s(self):
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in self.pids)


@contextmanager
def _running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def stand_in(buckets):
    """The tests' server. It costs little CPU, as a remote one costs its reader none."""
    with tempfile.TemporaryDirectory() as folder:
        for name, path in buckets.items():
            Path(folder, name).symlink_to(path)
        command = sys.executable, "-m", "support.object_server", folder, LATENCY_S
        with _running(*command, stdout=subprocess.PIPE) as process:
            yield Server(f"http://127.0.0.1:{int(process.stdout.readline())}", (process.pid,))


def _listener():
    return socket.create_server(("127.0.0.1", 0), backlog=1024)


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(_listener()).getsockname()[1] for _ in range(count)]


def _delay_requests(listener, target_port):
    """A proxy that holds back whatever a client sends."""

    async def copy(reader, writer, delay_s):
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                if delay_s:
                    await asyncio.sleep(delay_s)
                writer.write(data)
        writer.close()

    async def connect(reader, writer):
        # Nagle's algorithm would add its own delay, and asyncio leaves it on for this socket.
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", target_port)
        await asyncio.gather(copy(reader, their_writer, LATENCY_S), copy(their_reader, writer, 0))

    async def main():
        await (await asyncio.start_server(connect, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(main())


def _upload(endpoint, buckets, patience_s=90):
    """Waits for the server, which takes writes only some seconds after it listens."""
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    deadline = time.monotonic() + patience_s
    for name, folder in buckets.items():
        store = S3Store(name, endpoint=endpoint, retry_config={"max_retries": 0})
        for path in filter(Path.is_file, folder.rglob("*")):
            while True:
                try:
                    store.put(path.relative_to(folder).as_posix(), path.read_bytes(), use_multipart=False)
                    break
                except (BaseError, OSError):
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.5)


@contextmanager
def seaweedfs(buckets):
    """It checks signatures, against the keys in the environment."""
    names = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with _listener() as listener, tempfile.TemporaryDirectory() as folder:
        ports = dict(zip(names, _free_ports(len(names))))
        flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.raftHashicorp"]
        flags += ["-s3", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"]
        flags += ["-volume.max=64"]
        flags += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")]
        flags += [f"{name}={port}" for name, port in ports.items()]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with _running("weed", f"-logdir={folder}", "server", f"-dir={folder}", *flags, **quiet) as weed:
            _upload(f"http://127.0.0.1:{ports['-s3.port']}", buckets)
            proxy = multiprocessing.get_context("spawn").Process(
                target=_delay_requests, args=(listener, ports["-s3.port"])
            )
            proxy.start()
            try:
                yield Server(f"http://127.0.0.1:{listener.getsockname()[1]}", (weed.pid, proxy.pid))
            finally:
                proxy.kill()
                proxy.join()
