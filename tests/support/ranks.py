"""Running a script on real ranks, with gloo on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import json, os, sys, warnings, torch, torch.distributed as dist, framefeed as ff
from itertools import islice
from support.loading import checked
torch.set_num_threads(1)
root, out = sys.argv[1:3]
dataset = ff.LeRobotDataset(root, cameras=["cam"], return_uint8=True)
def tell(rank, found):
    with open(f"{out}/{rank}.json", "w") as file:
        json.dump(found, file)
"""


@pytest.fixture
def ranks(painted, torch, tmp_path):
    """Runs a script, and gives what each rank told."""

    def run(script, count, *arguments, with_torchrun=True):
        (path := tmp_path / "train.py").write_text(PRELUDE + script)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        place = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={count}"]
        launcher = ["-m", "torch.distributed.run", *place] if with_torchrun else []
        command = [sys.executable, *launcher, path, painted, tmp_path, *arguments]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, timeout=170)
        assert done.returncode == 0, done.stderr.decode()[-4000:]
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(count)]

    return run


def flat(*parts):
    return sorted(index for batches in parts for batch in batches for index in batch)
