"""What all commands share: entry points, errors, sources and the demo."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from PIL import Image

from support.datasets import make_dataset
from support.object_server import ObjectServer

ROOT = Path(__file__).parents[2]
COMMANDS = [["info"], ["check"], ["show"], ["frames", "--fps=1"], ["bench", "--seconds=0.01"]]


def python(*arguments, folder):
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")])
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_the_module_runs_without_torch_or_pandas(painted, tmp_path):
    done = python("-X", "importtime", "-m", "framefeed", "info", painted, folder=tmp_path)
    assert (done.returncode, "3 episodes" in done.stdout) == (0, True)
    assert not re.search(r" (torch|pandas)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize("source", ["absent", "./a/absent.mp4", ".", "text.mcap", ""])
def test_a_bad_source_gets_one_line(run, command, source):
    Path("text.mcap").write_text("hello")
    done = run(*command, source)
    assert (done.status, done.out) == (2, "")
    assert done.err.startswith("error: ") and done.err.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["info", "--camera=nose"], "no camera 'nose'"),
        (["info", "--storage-option=hunter2"], "KEY=VALUE"),
        (["info", "--storage-option=key={hunter2"], "not valid JSON"),
        (["frames"], "either --fps or --indices"),
        (["frames", "--fps=0"], "fps must be"),
        (["frames", "--fps=nan"], "fps must be"),
        (["frames", "--indices=1,,2"], "numbers and ranges"),
        (["frames", "--indices=5:5"], "is empty"),
        (["frames", "--indices=0:21"], "runs past the end"),
        (["frames", "--indices=20"], "no frame 20"),
        (["frames", "--indices=0", "--episode=3"], "no episode 3"),
        (["show", "--sample=50"], "no sample 50"),
        (["show", "--window=1"], "--sample"),
        (["show", "--output=sheet.jpg"], ".png"),
        (["show", "--count=256", "--width=4096"], "past the limit"),
        (["bench", "--image-size=224"], "224x224"),
        (["bench", "--seconds=nan"], "--seconds"),
    ],
)
def test_a_bad_option_gets_one_line(run, painted, arguments, words):
    done = run(*arguments, painted)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert words in done.err and "hunter2" not in done.err
    assert not os.listdir()


@pytest.mark.parametrize("name", ["painted", "clip", "recording"])
def test_remote_sources(run, request, name):
    path = Path(request.getfixturevalue(name))
    with ObjectServer(path.parent) as server:
        url = f"{server.url}/{path.name}" + "?token=hunter2" * path.is_file()
        flags = ["--json", "--storage-option=retries=1", "--storage-option=disk_cache=8MiB"]
        flags += ["--camera=/front"] * (name == "recording")
        done = [run(*command, url, *flags) for command in COMMANDS]
    assert [(each.status, each.err) for each in done] == [(0, "")] * len(COMMANDS)
    assert done[0].json["cameras"] == run("info", path, *flags).json["cameras"]
    assert "hunter2" not in "".join(each.out for each in done) + Path("frames/manifest.json").read_text()
    assert run("cache", "--clear", "--json").json["bytes"] > 0 == run("cache", "--json").json["bytes"]


def test_the_version(run):
    done = run("--version")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (done.status, done.out) == (0, f"framefeed {project['version']}\n")


def test_errors_advise_in_flags(run, painted):
    shutil.rmtree(shutil.copytree(painted, "set") + "/videos/wrist")
    for command in (["info"], ["show"], ["frames", "--fps=1"], ["bench"]):
        err = run(*command, "set").err
        assert "--camera" in err and "cameras=" not in err


def test_train_takes_the_tolerance_that_check_advises(run, monkeypatch):
    passed = []
    monkeypatch.setattr(
        "framefeed.integrations.lerobot.trainer.train", lambda arguments, *_: passed.extend(arguments)
    )
    run("train", "--steps=3", "--tolerance-s=0.06")
    assert passed == ["--steps=3", "--tolerance_s=0.06"]


def test_names_from_a_dataset_stay_text(run, tmp_path):
    root = make_dataset(tmp_path / "set", videos=[], images=["[bold]\x1b[2J/../x"])
    for command in COMMANDS:
        done = run(*command, root)
        assert done.status == 0 and "\x1b" not in done.out + done.err
    assert r"[bold]\x1b[2J/../x" in run("info", root).out
    assert sorted(os.listdir("frames")) == ["bold_2J_.._x", "manifest.json"]


@pytest.mark.parametrize("version", [None, "0.6.1", "0.7.0", "0.8.0"])
def test_train_names_an_unsupported_lerobot(run, monkeypatch, version):
    import importlib.metadata

    def installed(name):
        if version is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(importlib.metadata, "version", installed)
    done = run("train", "--policy.type=act", "--steps", "3")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert (version or "not installed") in done.err and "pip install 'lerobot[training]>=0.7.1" in done.err


@pytest.mark.parametrize("own", [False, True])
def test_the_demo_reads_and_draws(painted, tmp_path, own):
    done = python(ROOT / "examples/demo.py", "--seconds=0.1", *[painted] * own, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "samples/s" in done.stdout and (tmp_path / ".demo/dataset").exists() != own
    with Image.open(tmp_path / ".demo/sheet.png") as sheet:
        assert sheet.width > 1000


def test_the_demo_goes_round_a_camera_with_no_files_and_late_timestamps(data, tmp_path):
    done = python(ROOT / "examples/demo.py", "--seconds=0", data / "lerobot/gr00t_sim_v20", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Skipping the camera 'observation.images.egoview'" in done.stdout
    assert "one frame for each row" in done.stderr and "(32 samples in" in done.stdout
    assert "'observation.images.ego_view': uint8(3, 256, 256)" in done.stdout
    assert (tmp_path / ".demo/sheet.png").exists()
