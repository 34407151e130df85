"""`ff.check` on open datasets, and the commands on a format that has no code for them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import framefeed as ff
from framefeed.dataset.from_episodes import describe_episodes
from framefeed.dataset.options import Options
from framefeed.errors import BadValueError
from framefeed.formats.format import Format
from framefeed.formats.registry import FORMATS
from support.datasets import code, make_dataset
from support.loading import read
from support.media import paint, painted_numbers, write_video

LENGTH = 6
VIDEO = "videos/{}/chunk-000/file-{:03d}.mp4"


def pictures(episode, size=(64, 96)):
    return np.stack([paint(code(episode, n), size) for n in range(LENGTH)])


def image_files(folder, frames):
    folder.mkdir(parents=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


def of_episodes(cameras, /, **options):
    episodes = [{"cam": each, "action": np.ones((LENGTH, 2))} for each in cameras]
    return ff.Dataset.from_episodes(episodes, array_type="numpy", **options)


def stopping(report):
    return [(each.episode, each.camera, each.kind) for each in report.faults if each.stops_training]


@pytest.fixture
def broken(painted, tmp_path):
    """Episode 2 lacks its video of "wrist"."""
    root = shutil.copytree(painted, tmp_path / "broken")
    (root / VIDEO.format("wrist", 1)).unlink()
    return root


def test_each_bad_episode_of_plain_files_is_named(tmp_path):
    files = [image_files(tmp_path / str(number), pictures(number)) for number in range(3)]
    files[1][4].unlink()
    files[2][3].write_bytes(files[2][3].read_bytes()[:90])
    short, sound = (
        write_video(tmp_path / "short.mp4", LENGTH - 1),
        write_video(tmp_path / "sound.mp4", LENGTH),
    )
    dataset = of_episodes([*files, short, sound, pictures(5)])
    faults = [(1, "cam", "missing_file"), (3, "cam", "wrong_length")]
    assert stopping(ff.check(dataset)) == faults
    report = ff.check(dataset, decode=True)
    assert stopping(report) == sorted([*faults, (2, "cam", "damaged")])
    assert (report.kind, report.safe_episodes) == ("dataset", [0, 4, 5])


def test_mixed_sizes_stop_nothing_once_they_are_resized(tmp_path):
    cameras = [pictures(0), write_video(tmp_path / "small.mp4", LENGTH, size=(32, 48))]
    assert stopping(ff.check(of_episodes(cameras))) == [(1, "cam", "mixed_sizes")]
    assert ff.check(of_episodes(cameras, image_size=(16, 16))).safe_episodes == [0, 1]
    cropped = of_episodes(cameras, image_size=(16, 16), cameras=[ff.Camera("cam", crop=(0, 0, 40, 40))])
    assert ff.check(cropped).safe_episodes == [0]


def test_an_open_dataset_gets_its_formats_own_checks(broken):
    (broken / "meta/stats.json").write_text("{}")
    options = {"image_size": (32, 32), "delta_steps": {"action": range(4)}}
    assert ff.check(read(broken, **options)) == ff.check(broken)
    info = json.loads((broken / "meta/info.json").read_text())
    (broken / "meta/info.json").write_text(json.dumps(info | {"total_tasks": 9}))
    assert "wrong_total" in {each.kind for each in ff.check(read(broken)).faults}


def test_an_open_dataset_is_checked_with_its_own_cameras_and_episodes(broken):
    assert stopping(ff.check(read(broken, cameras={"hand": "wrist"}))) == [(2, "hand", "missing_file")]
    assert ff.check(read(broken), cameras=["cam"]).safe_episodes == [0, 1, 2]
    report = ff.check(read(broken, episodes=[1]))
    assert (report.faults, report.safe_episodes) == ([], [1])
    with pytest.raises(BadValueError, match="frames_by cannot be changed"):
        ff.check(read(broken), frames_by="position")


def test_a_selection_is_checked_in_the_episodes_that_it_has(broken):
    report = ff.check(read(broken).select([3, 40]))
    assert (report.safe_episodes, report.unsafe_episodes) == ([0], [2])
    assert ff.check(of_episodes(map(pictures, range(3))).select([LENGTH, 2 * LENGTH])).safe_episodes == [1, 2]


def test_a_selection_from_a_subclass_stands_for_the_whole(broken):
    class Reversed(ff.LeRobotDataset):
        def __getitem__(self, index):
            return super().__getitem__(len(self) - 1 - index)

    assert ff.check(Reversed(broken, array_type="numpy").select([0, 1]).select([0])) == ff.check(broken)


def test_a_mixture_built_in_python_has_a_report_for_each_source(broken, painted):
    inner = ff.Mixture([read(painted), read(broken)], rename={"wrist": "hand"})
    mixture = ff.Mixture([read(broken), inner], rename=[{"wrist": None}, None])
    report = ff.check(mixture)
    assert (report.kind, report.cameras) == ("mixture", ["cam", "hand"])
    assert [(each.dataset_index, each.episode, each.camera) for each in report.faults] == [(1, 2, "wrist")]
    assert report.sources[0].safe_episodes == [0, 1, 2]
    assert [each.unsafe_episodes for each in report.sources[1].sources] == [[], [2]]
    assert not ff.check(mixture, cameras=["cam"]).faults


def test_a_mixture_that_resizes_makes_a_sources_mixed_sizes_harmless(tmp_path):
    root = make_dataset(tmp_path / "set")
    write_video(root / VIDEO.format("cam", 1), [code(2, n) for n in range(17)], size=(48, 48))
    plain = ff.Mixture([read(root)])
    assert stopping(ff.check(plain)) == [(2, "cam", "mixed_sizes")]
    for source in (read(root), plain):
        assert stopping(ff.check(ff.Mixture([source], image_size=(32, 32)))) == []


class StackDataset(ff.Dataset):
    """A folder of .npy files of pictures, each an episode. It does not say how fast they were taken."""

    def __init__(self, folder, *, cameras=None, array_type="torch", return_uint8=False):
        options = Options.among(locals())
        episodes = [{"cam": np.load(path), "task": path.stem} for path in sorted(Path(folder).glob("*.npy"))]
        super().__init__(describe_episodes(episodes, None, options), options)


@pytest.fixture
def stacks(tmp_path, monkeypatch):
    entry = Format("stacks", "a stack", lambda place: place.holds("0.npy"), {"StackDataset": __name__})
    monkeypatch.setitem(FORMATS, "stacks", entry)
    (tmp_path / "stacks").mkdir()
    for number in range(3):
        np.save(tmp_path / f"stacks/{number}.npy", pictures(number))
    return tmp_path / "stacks"


def test_a_new_format_gets_every_command(run, stacks):
    report = run("info", stacks, "--json").json
    assert (report["episodes"], report["fps"], report["cameras"]["cam"]["frames"]) == (3, None, 3 * LENGTH)
    assert "64x96" in run("info", stacks).out
    report = run("check", stacks, "--decode", "--json").json
    assert (report["faults"], report["safe_episodes"]) == ([], [0, 1, 2])
    shown = run("show", stacks, f"--sample={LENGTH + 1}", "--json").json
    assert (shown["episode"], shown["cameras"]["cam"]["indices"]) == (1, [0, 0, 1, 2, 3])
    assert run("frames", stacks, "--episode=2", "--indices=4").status == 0
    with Image.open("frames/cam/000004.png") as image:
        assert painted_numbers(np.asarray(image).transpose(2, 0, 1)) == code(2, 4)
    report = run("bench", stacks, "--seconds=0.01", "--batch-size=4", "--window=2", "--json").json
    assert report["batch_size"] == 4 and report["packets_per_sample"] > 1


def test_a_format_with_no_rate_gets_no_invented_times(run, stacks):
    assert "Pass --indices" in run("frames", stacks, "--fps=1").err
    assert run("frames", stacks, "--indices=1").status == 0
    assert json.loads(Path("frames/manifest.json").read_text())["frames"][0]["time_ns"] is None


def test_an_option_that_a_format_lacks_is_refused(run, stacks):
    assert "is a stack, which takes no 'frames_by'" in run("check", stacks, "--frames-by=position").err
    assert "takes no 'revision'" in run("info", stacks, "--revision=v1").err


def test_the_commands_never_write_into_a_new_formats_folder(run, stacks):
    assert "never written to" in run("show", stacks, "-o", stacks / "sheet.png").err
    assert "never written to" in run("frames", stacks, "--indices=0", "-o", stacks / "out").err
