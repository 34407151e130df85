"""The released commits, taken from git, and a process that runs functions on one of them."""

import os
import pickle
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import pytest

FIRST, LATEST = "39f18e7", "0cc1f62"
CHECKOUT = Path(__file__).parents[2]
# For `run_script`, whose second argument is then a `released_source`.
ON_RELEASED = """
sys.path.insert(0, sys.argv[2])
for name in [name for name in sys.modules if name.startswith("framefeed")]:
    del sys.modules[name]
import framefeed as ff
assert ff.__file__.startswith(sys.argv[2])
"""


def from_git(*arguments):
    run = subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True)
    if run.returncode:
        pytest.skip("this checkout has no history")
    return run.stdout


def released_source(commit):
    """The commit's `src` folder with its own kernel. It is built once, under build/."""
    folder = CHECKOUT / "build/released" / commit
    if not folder.exists():
        archive = from_git("archive", f"{commit}:src")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (partial := Path(scratch, "src")).mkdir()
            subprocess.run(["tar", "-x", "-C", partial], input=archive, check=True)
            if sources := sorted(partial.glob("framefeed/pixels/native/*.c")):
                # The kernel gives the same bytes at any level of optimisation, and -O1 builds quickly.
                flags = ["-shared", "-fPIC", "-O1", "-std=gnu11", "-ffp-contract=off"]
                flags += ["-DPy_LIMITED_API=0x030B0000", f"-I{sysconfig.get_path('include')}"]
                kernel = partial / "framefeed/pixels/_kernel.abi3.so"
                subprocess.run(
                    [os.environ.get("CC", "cc"), *flags, *sources, "-lm", "-o", kernel], check=True
                )
            with suppress(OSError):  # Another run of the tests may have got there first.
                partial.rename(folder)
    return folder


class Release:
    """`release(function, *arguments)` calls the function in a process whose framefeed is that commit's.

    The function must come from a module that imports only framefeed's public names. Each call has the
    caller's current environment variables.
    """

    def __init__(self, commit):
        self.commit, source = commit, released_source(commit)
        # With this process's path after its source, the release has the same libraries.
        self._own_variables = {"PYTHONPATH": os.pathsep.join([str(source), *sys.path])}
        self._process = subprocess.Popen(
            [sys.executable, "-c", "from support.released import _serve; _serve()"],
            env=os.environ | self._own_variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self(_package_file).startswith(str(source))

    def __call__(self, function, *arguments):
        pickle.dump((dict(os.environ) | self._own_variables, function, arguments), self._process.stdin)
        self._process.stdin.flush()
        result, failure = pickle.load(self._process.stdout)
        assert failure is None, f"On {self.commit}:\n{failure}"
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()


def _package_file():
    import framefeed

    return framefeed.__file__


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        variables, function, arguments = pickle.load(sys.stdin.buffer)
        os.environ.clear()
        os.environ.update(variables)
        try:
            answer = pickle.dumps((function(*arguments), None))
        except Exception:
            answer = pickle.dumps((None, traceback.format_exc()))
        answers.write(answer)
        answers.flush()


@pytest.fixture(scope="session")
def first_release():
    with Release(FIRST) as release:
        yield release


@pytest.fixture(scope="session")
def latest_release():
    with Release(LATEST) as release:
        yield release


@pytest.fixture
def changes(latest_release, tmp_path, monkeypatch):
    """What a probe sees change from the release to this code. Each has a cache folder of its own."""
    from support.probes import differences, observe  # Late, so that `_serve` starts without framefeed.

    def changes(probe, *arguments):
        monkeypatch.setenv("FRAMEFEED_CACHE_HOME", str(tmp_path / "released"))
        released = latest_release(observe, probe, *arguments)
        monkeypatch.setenv("FRAMEFEED_CACHE_HOME", str(tmp_path / "current"))
        return differences(released, observe(probe, *arguments))

    return changes
