"""The commands on Lance and Paimon tables that their own tools wrote."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import framefeed as ff
from framefeed.cli.app import main
from support.datasets import code, edit_column, make_dataset
from support.media import painted_numbers
from support.tables import files_of, to_lance, to_paimon
from support.training import TOP, trainer_runs  # noqa: F401

CONVERTERS = {"lance": to_lance, "paimon": to_paimon}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("plain") / "set", lengths=(20, 13, 17, 9), videos=[TOP])


@pytest.fixture(scope="module", params=CONVERTERS)
def table(request, plain, tmp_path_factory):
    return CONVERTERS[request.param](plain, tmp_path_factory.mktemp("tables") / "out")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    def command(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0, capsys.readouterr()
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    return command


def test_every_command_sees_what_it_sees_in_the_original(command, plain, table):
    before = files_of(table.parent)
    ours, theirs = command("info", table), command("info", plain)
    assert all(ours[key] == theirs[key] for key in ("cameras", "episodes", "samples", "tasks", "fps"))
    assert any(name in ours["headline"] for name in ("Lance", "Paimon"))
    report = command("check", table, "--decode")
    assert (report["faults"], report["safe_episodes"]) == ([], [0, 1, 2, 3])
    shown = command("show", table, "--sample=21")
    assert (shown["episode"], shown["cameras"][TOP]["indices"]) == (1, [0, 0, 1, 2, 3])
    command("frames", table, "--episode=2", "--indices=5")
    with Image.open(f"frames/{TOP}/000005.png") as image:
        assert painted_numbers(np.asarray(image).transpose(2, 0, 1)) == code(2, 5)
    assert command("bench", table, "--seconds=0.02", "--no-compare")["samples_per_s"] > 0
    assert files_of(table.parent) == before


@pytest.mark.parametrize("kind", CONVERTERS)
def test_check_finds_bad_rows_and_damaged_pictures(plain, tmp_path, kind):
    root = shutil.copytree(plain, tmp_path / "set")
    edit_column(root / "data/chunk-000/file-000.parquet", "action", lambda rows: [[np.inf] * 3, *rows[1:]])
    video = root / f"videos/{TOP}/chunk-000/file-001.mp4"
    index = ff.Video(video)._stream.index
    with open(video, "r+b") as file:
        file.seek(index.offsets[21] + 5)
        file.write(b"\xff" * int(index.sizes[21] - 5))
    table = CONVERTERS[kind](root, tmp_path / "out")
    report = ff.check(table, decode=True)
    assert report.safe_episodes == [1, 2]
    assert [(f.episode, f.kind) for f in report.faults if f.stops_training] == [
        (0, "not_finite"),
        (3, "damaged"),
    ]


def test_training_gives_the_originals_losses(run, plain, table):
    arguments = ["--dataset.eval_split=0.5", "--eval_steps=3", "--max_eval_samples=6"]
    expected = run("framefeed", plain, *arguments)
    assert len(expected) == 5 and run("framefeed", table, *arguments) == expected
    steps = run("framefeed", table, "--dataset.exclude_episodes=[0,2]", "--batch_size=22", "--steps=1")
    assert sorted(steps[0]["index"]) == [*range(20, 33), *range(50, 59)]


def test_open_dataset_gives_the_formats_own_class(table):
    dataset = ff.open_dataset(table, episodes=[2], return_uint8=True, array_type="numpy")
    assert type(dataset) is (ff.LeRobotDataset if (table / "frames.lance").exists() else ff.PaimonDataset)
    assert painted_numbers(dataset[5][TOP]) == code(2, 5)
