import importlib
import inspect
import re
import subprocess
import sys
from dataclasses import fields
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import framefeed as ff
from framefeed.dataset.options import Options
from framefeed.samples.meta import DatasetMetadata
from support.datasets import make_dataset
from support.hdf5 import write_libero
from support.media import write_video
from support.recordings import make_bag, make_recording
from support.rlds import write_bridge
from support.zarr_stores import write_examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
API = re.findall(r"^::: (\S+)", (ROOT / "docs/reference/api.md").read_text(), re.M)


def path_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


def write_episode(folder, length):
    write_video(folder / "top.mp4", length)
    np.save(folder / "action.npy", np.arange(length * 3, dtype=np.float32).reshape(length, 3))
    (folder / "wrist").mkdir()
    for row in range(length):
        Image.new("RGB", (32, 24), (row, 0, 0)).save(folder / f"wrist/{row:03}.jpg")


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=path_of)
def test_the_examples_of_each_page_run(page, torch, tmp_path, monkeypatch):
    make_dataset(tmp_path / "my_dataset", videos=["observation.images.top"])
    write_video(tmp_path / "cam.mp4", 60)
    write_video(tmp_path / "my_videos/a.mp4", 33)
    make_recording(tmp_path / "run.mcap")
    cameras = ["observation.images.front", "observation.images.wrist"]
    make_dataset(tmp_path / "other_dataset", videos=cameras, fps=10, size=(96, 128))
    if page.name == "mixtures.md":
        (tmp_path / "mix.toml").write_text(re.search(r"```toml\n(.*?)```", page.read_text(), re.S)[1])
    make_bag(tmp_path / "my_bag")
    if page.name == "rlds.md":
        write_bridge(tmp_path / "bridge_dataset/1.0.0")
    if page.name == "hdf5.md":
        write_libero(tmp_path / "libero_spatial/a_demo.hdf5")
    if page.name == "zarr.md":
        write_examples(tmp_path)
    if page.name == "from_episodes.md":
        write_episode(tmp_path / "my_episodes/0", 12)
        write_episode(tmp_path / "my_episodes/1", 9)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(compile("\n".join(examples(page)), page.name, "exec"), namespace)
    assert "ff" in namespace


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=path_of)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_each_kind_of_error_is_listed():
    sources = "".join(path.read_text() for path in ROOT.glob("src/framefeed/**/*.py"))
    kinds = set(re.findall(r'\bkind ?= ?"(\w\w+)"', sources)) - {"stable"}  # That one is a kind of sort.
    listed = re.findall(r"`\"?(\w+)", (ROOT / "docs/reference/checking.md").read_text())
    assert len(kinds) > 40 and kinds <= set(listed)


def test_the_api_reference_has_every_public_name():
    errors = [each for each in vars(ff.errors).values() if inspect.isclass(each)]
    names = {*ff.__all__, *(each.__name__ for each in errors if issubclass(each, ff.FramefeedError))}
    assert names <= {path.rpartition(".")[2] for path in API}


def entries(docstring, section):
    """The names that a section of a Google-style docstring describes."""
    lines = re.search(rf"^{section}:\n((?:    .*\n?)+)", docstring, re.M)
    return set(re.findall(r"^    \**(\w+): \S", lines[1], re.M)) if lines else set()


def parameters(function):
    return {name for name in inspect.signature(function).parameters if not re.match("_|self$|cls$", name)}


def undocumented(thing):
    """What the docstrings of a function, or of a class and its members, lack or have too much of."""
    docstring = inspect.getdoc(thing) or ""
    # A dataclass with no docstring gets its signature for one.
    if not docstring or docstring.startswith(f"{getattr(thing, '__name__', '')}("):
        return ["a docstring"]
    if isinstance(thing, property | cached_property):
        return []
    described, actual = entries(docstring, "Args"), parameters(thing)
    if not inspect.isclass(thing):
        return sorted(described ^ actual)
    options = {each.name for each in fields(Options)}
    if thing is ff.Dataset:  # Users never call its constructor. It describes the options for its subclasses.
        actual = options
    elif thing in (DatasetMetadata, ff.Preprocessor):  # Users get these from a dataset.
        actual = set()
    elif issubclass(thing, ff.Dataset):
        described |= actual & options
    elif issubclass(thing, ff.FramefeedError):
        described = entries(inspect.getdoc(ff.FramefeedError), "Args")
    faults = sorted((described | (actual & entries(docstring, "Attributes"))) ^ actual)
    for name, member in inspect.getmembers(thing, is_code):
        if not name.startswith("_") or name == "__call__":
            faults += [f"{name}: {fault}" for fault in undocumented(member)]
    return faults


def is_code(member):
    kinds = property | cached_property
    return inspect.isfunction(member) or inspect.ismethod(member) or isinstance(member, kinds)


@pytest.mark.parametrize("path", API)
def test_each_public_name_and_argument_is_documented(path):
    module, _, name = path.rpartition(".")
    if module == "framefeed.ray":
        pytest.importorskip("ray")
    assert undocumented(getattr(importlib.import_module(module), name)) == []


def test_a_missing_or_stale_argument_is_noticed():
    class Sample:
        """A class.

        Args:
            old: It was renamed.
        """

        def __init__(self, new):
            pass

        def read(self):
            pass

    assert undocumented(Sample) == ["new", "old", "read: a docstring"]


def run_example(name, root):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name, root], text=True)


def test_the_torch_example_learns(painted, torch):
    first, _, last = map(float, re.findall(r"loss (\S+)", run_example("torch_loop.py", painted)))
    assert last < first


def test_the_numpy_example_sees_every_sample(painted):
    assert run_example("numpy_loop.py", painted).startswith("50 samples")
