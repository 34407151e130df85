"""`show` and `frames`."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from framefeed.tools.show import PADDING_COLOUR, tile
from support.datasets import code, edit_column, edit_json, make_dataset
from support.media import oracle, painted_numbers, write_video
from support.recordings import painted_packets, video_messages, write_recording


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def number(picture):
    return painted_numbers(picture.transpose(2, 0, 1))


def exported():
    manifest = json.loads(Path("frames/manifest.json").read_text())
    return manifest, [pixels(Path("frames", entry["file"])) for entry in manifest["frames"]]


def tiles(rows, columns, titles):
    """The pictures of a sheet of 64 x 96 frames at --width 96."""
    sheet, top = pixels("sheet.png"), 38 + 22 * titles
    return [[sheet[top + 116 * r :, 8 + 104 * c :][:64, :96] for c in range(columns)] for r in range(rows)]


def test_a_window_shows_its_frames_and_marks_padding(run, painted):
    done = run("show", painted, "--sample=31", "--window=-12,-1:3", "--width=96", "--json")
    frames, is_padding = [0, 10, 11, 12, 12], [True, False, False, False, True]
    assert done.json["episode"] == 1
    assert done.json["cameras"]["wrist"] == {"indices": frames, "is_padding": is_padding}
    for camera, row in enumerate(tiles(2, 5, 2)):
        assert [tuple(each[-1, -1]) == PADDING_COLOUR for each in row] == is_padding
        assert [number(each) for each in row[1:4]] == [code(1, frame, camera) for frame in frames[1:4]]


def test_an_episode_is_spread_evenly(run, painted):
    run("show", painted, "--episode=2", "--count=3", "--width=96", "--camera=wrist")
    assert [number(each) for each in tiles(1, 3, 2)[0]] == [code(2, frame, 1) for frame in (0, 8, 16)]


def test_a_recordings_cameras_line_up_in_time(run, recording):
    done = run("show", recording, "--sample=20", "--window=-20,0,20", "--width=96", "--json")
    assert done.json["cameras"]["/side"]["indices"] == [0, 10, 20]
    front, side = tiles(2, 3, 1)
    assert [number(each) for each in front + side[1:]] == [0, 20, 40, 13, 23]


def test_png_by_rate_is_exact(run, clip):
    assert run("frames", clip, "--fps=2").status == 0
    manifest, pictures = exported()
    assert (manifest["version"], manifest["complete"]) == (1, True)
    assert [(e["index"], e["time_ns"]) for e in manifest["frames"]] == [
        (15 * n, n * 5 * 10**8) for n in range(4)
    ]
    assert np.array_equal(np.stack(pictures), oracle(clip)[::15].transpose(0, 2, 3, 1))


def test_jpeg_by_indices_from_an_episode(run, tmp_path):
    root = make_dataset(tmp_path / "set", videos=["a b"], images=["A/b"])
    run("frames", root, "--episode=1", "--indices=-1,2:7:4,2", "--format=jpeg")
    manifest, pictures = exported()
    assert (manifest["episode"], manifest["frames"][0]["file"]) == (1, "0_a_b/000002.jpg")
    assert list(map(number, pictures)) == [
        code(1, frame, camera) for camera in (0, 1) for frame in (2, 6, 12)
    ]


def test_a_recording_skips_only_sampled_frames_that_are_lost(run, recording):
    done = run("frames", recording, "--camera=/side", "--fps=3")
    manifest, pictures = exported()
    assert "skipping" in done.err and manifest["skipped"] == {"/side": [0, 5]}
    assert list(map(number, pictures)) == [13, 18, 23, 28]
    assert run("frames", recording, "--camera=/side", "--indices=5", "-o", "other").status == 2


def test_depth_keeps_its_millimetres(run, tmp_path):
    root = make_dataset(tmp_path / "set", lengths=[2], videos=[], images=["depth"])
    depth, file = (np.arange(64 * 96).reshape(64, 96) * 9).astype(np.uint16), io.BytesIO()
    Image.fromarray(depth).save(file, "PNG")
    stored = {"bytes": file.getvalue(), "path": None}
    edit_column(root / "data/chunk-000/file-000.parquet", "depth", lambda _: [stored] * 2)
    edit_json(
        root / "meta/info.json", lambda info: info["features"]["depth"].update(info={"is_depth_map": True})
    )
    run("frames", root, "--indices=1", "--format=jpeg")
    assert np.array_equal(exported()[1][0], depth)
    run("show", root, "--width=96")
    assert tiles(1, 1, 2)[0][0][[0, -1], [5, -1], 0].tolist() == [255, 0]


def test_outliers_and_holes_do_not_flatten_depth():
    depth = np.linspace(500, 900, 64).astype(np.uint16)[:, None].repeat(96, axis=1)
    depth[0, 0], depth[:, 60:80], depth[:, 80:] = 65535, 0, 10
    shades = np.asarray(tile(depth, 96, "").image)[..., 0]
    assert shades[[0, 63], 5].tolist() == [255, 0] and 120 < shades[32, 5] < 135 and not shades[:, 60:].any()


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0:-1", range(59)), ("-2:,:2", [0, 1, 58, 59]), ("::20", [0, 20, 40]), ("57:60", [57, 58, 59])],
)
def test_ranges_are_slices(run, clip, text, expected):
    run("frames", clip, f"--indices={text}")
    assert list(map(number, exported()[1])) == list(expected)


def test_a_rate_above_the_cameras_gets_a_warning(run, clip):
    assert run("frames", clip, "--fps=30", "-o", "all").err == ""
    assert "has 30 frames a second" in run("frames", clip, "--fps=60").err and len(exported()[1]) == 60


def test_a_bad_checksum_leaves_an_export_incomplete(run):
    packets = painted_packets(60)
    path = Path(write_recording("run.mcap", video_messages(packets), compression="none", chunk_size=512))
    path.write_bytes(path.read_bytes().replace(packets[36][1], packets[36][1][::-1]))
    done = run("frames", path, "--fps=5")
    manifest, pictures = exported()
    assert (done.status, manifest["complete"], "checksum" in done.err) == (2, False, True)
    assert list(map(number, pictures)) == [entry["index"] for entry in manifest["frames"]]


def test_overwriting_leaves_nothing_of_the_earlier_export(run, painted):
    run("frames", painted, "--indices=:5")
    Path("frames/cam/notes.txt").write_text("mine")
    assert run("frames", painted, "--indices=99", "--overwrite").status == 2 and len(exported()[1]) == 10
    run("frames", painted, "--indices=1", "--episode=2", "--camera=cam", "--format=jpeg", "--overwrite")
    left = sorted(path.name for path in Path("frames").rglob("*"))
    assert left == ["000001.jpg", "cam", "manifest.json", "notes.txt"]
    assert number(exported()[1][0]) == code(2, 1)


@pytest.mark.parametrize(
    ("command", "name"),
    [(["show"], "sheet.png"), (["frames", "--fps=1"], "frames/video/000030.png"),
     (["frames", "--fps=1"], "frames/manifest.json")],
)  # fmt: skip
def test_nothing_is_overwritten_unasked_or_through_a_link(run, clip, command, name):
    Path("mine").write_text("mine")
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    os.symlink(Path("mine").absolute(), name)
    before = sorted(Path().rglob("*"))
    done = run(*command, clip)
    assert (done.status, "--overwrite" in done.err, sorted(Path().rglob("*"))) == (2, True, before)
    assert run(*command, clip, "--overwrite").status == 0
    assert Path("mine").read_text() == "mine" and not os.path.islink(name)


@pytest.mark.parametrize("command", [["show"], ["frames", "--fps=1"]])
def test_a_dataset_is_never_written_to(run, painted, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(painted, "set"))
    done = run(*command, ".")
    assert (done.status, sorted(os.listdir())) == (2, ["data", "meta", "videos"])


@pytest.mark.parametrize("source", ["set", "alias"])
@pytest.mark.parametrize(
    "place",
    [
        "set",
        "alias",
        "rows",
        "rows/..",
        "set/new/../..",
        "set/out",
        "disk/cam",
        "disk2/chunk",
        "set/videos/cam",
    ],
)
def test_nor_through_links(run, painted, source, place):
    shutil.copytree(painted, "set")
    for folder in ("disk", "disk2", "elsewhere"):
        os.mkdir(folder)
    for link, target in [("set/videos/cam", "disk/cam"), ("disk/cam/chunk-000", "disk2/chunk")]:
        os.rename(link, target)
        os.symlink(Path(target).absolute(), link)
    links = {"alias": "set", "rows": "set/data", "set/out": "elsewhere", "set/meta/loop": "set"}
    for link, target in links.items():
        os.symlink(Path(target).absolute(), link)
    before = list(os.walk("."))
    for command in (["show", "-o", f"{place}/a.png"], ["frames", "--fps=1", "-o", place]):
        done = run(*command, source, "--overwrite")
        assert (done.status, "never written to" in done.err, list(os.walk("."))) == (2, True, before)
    assert run("show", source, "-o", "disk/a.png").status == 0


def test_an_earlier_manifest_removes_nothing_from_a_dataset(run, painted):
    shutil.copytree(painted, "set")
    run("frames", "set", "--indices=0", "--camera=wrist")
    os.rename("frames/wrist", "set/images")
    os.symlink(Path("set/images").absolute(), "frames/wrist")
    assert run("frames", "set", "--indices=0", "--camera=cam", "--overwrite").status == 2
    assert os.listdir("set/images") == ["000000.png"]


def test_an_export_that_fails_lists_what_it_wrote(run):
    path = Path(write_video("cut.mp4", 200, container_options={"movflags": "faststart"}))
    path.write_bytes(path.read_bytes()[:-500])
    assert run("frames", path, "--indices=0:200").status == 2
    manifest, pictures = exported()
    assert not manifest["complete"] and list(map(number, pictures)) == list(range(197))


@pytest.mark.parametrize(
    "flags", [["--augment"], ["--augment", "openpi"], ["--augment=crop_scale=.5:1,hue=0.2"]]
)
def test_show_draws_one_frame_under_a_grid_of_draws(run, painted, flags):
    done = run("show", *flags, painted, "--camera=cam", "--count=7", "--width=96", "--json")
    assert done.json["cameras"]["cam"]["indices"] == [10] * 8
    sheet = pixels("sheet.png")
    rows = (sheet[82:146], sheet[-22 - 64 : -22])
    tiles = [row[:, 8 + 104 * column :][:, :96] for row in rows for column in range(4)]
    assert number(tiles[0]) == code(0, 10) and len({each.tobytes() for each in tiles}) == 8


@pytest.mark.parametrize("text", ["opnpi", "hue=0.9", "hue=0.1,hue=0.2", "brightness=nan", "blur=1", ""])
def test_an_unknown_recipe_is_named(run, painted, text):
    done = run("show", painted, f"--augment={text}")
    assert done.status == 2 and text.partition("=")[0] in done.err
