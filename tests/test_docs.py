import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.datasets import make_dataset
from support.media import write_video
from support.recordings import make_bag, make_recording

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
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
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(compile("\n".join(examples(page)), page.name, "exec"), namespace)
    assert "ff" in namespace


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_each_kind_of_error_is_listed():
    sources = "".join(path.read_text() for path in ROOT.glob("src/framefeed/**/*.py"))
    kinds = set(re.findall(r'\bkind ?= ?"(\w\w+)"', sources)) - {"stable"}  # That one is a kind of sort.
    listed = re.findall(r"`\"?(\w+)", (ROOT / "docs/checking.md").read_text())
    assert len(kinds) > 40 and kinds <= set(listed)


def run_example(name, root):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name, root], text=True)


def test_the_torch_example_learns(painted, torch):
    first, _, last = map(float, re.findall(r"loss (\S+)", run_example("torch_loop.py", painted)))
    assert last < first


def test_the_numpy_example_sees_every_sample(painted):
    assert run_example("numpy_loop.py", painted).startswith("50 samples")
