"""The released commit's source, which is taken from git."""

import subprocess
from pathlib import Path

import pytest

RELEASED = "39f18e7"


def from_git(*arguments):
    run = subprocess.run(["git", *arguments], cwd=Path(__file__).parents[2], capture_output=True)
    if run.returncode:
        pytest.skip("this checkout has no history")
    return run.stdout
