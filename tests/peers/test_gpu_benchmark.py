"""The GPU benchmark's workloads that need lerobot, at a tiny size on the stand-in."""

import subprocess
import sys
from pathlib import Path


def test_lerobots_loader_and_trainer_take_part():
    script = Path(__file__).parents[2] / "benchmarks/gpu_training.py"
    command = [sys.executable, script, "--stand-in", "resnet-vla", "act"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    for row in ("resnet-vla | lerobot, 1 workers", "act | lerobot, 1 workers", "act | framefeed train"):
        assert row in done.stdout
