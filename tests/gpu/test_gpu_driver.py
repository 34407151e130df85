"""FFmpeg's real NVDEC code, on a mock of the driver. Only the child that runs the checks loads it."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import av
import pytest

from framefeed.pixels.picture import AV_MAJOR

TESTS = Path(__file__).parents[1]


def build(folder):
    """FFmpeg refuses a driver that lacks any function that it knows, so the others do nothing."""
    libraries = Path(av.__file__).parents[1] / "av.libs"
    names = {
        name.decode()
        for path in (*libraries.glob("libavutil*"), *libraries.glob("libavcodec*"))
        for name in re.findall(rb"cu(?:vid)?[A-Z]\w+(?=\0)", path.read_bytes())
    }
    source = (TESTS / "support/mock_driver.c").read_text()
    source += "".join(
        f"int {name}() {{ return OK; }}\n" for name in sorted(names) if f" {name}(" not in source
    )
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    (folder / "libnvcuvid.so.1").symlink_to("libcuda.so.1")


@pytest.mark.skipif(AV_MAJOR < 18, reason="this av is too old for NVDEC")
@pytest.mark.skipif(sys.platform != "linux", reason="the mock is a Linux library")
@pytest.mark.timeout(600)
def test_the_checks_on_the_mock_driver(tmp_path):
    build(tmp_path)
    libraries = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    checks = [
        TESTS / "gpu/mock_driver_routes.py",
        *[TESTS / "gpu/mock_driver_readers.py"] * bool(find_spec("torch")),
    ]
    command = [sys.executable, "-m", "pytest", "-q", *checks]
    assert subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": libraries}).returncode == 0
