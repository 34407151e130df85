"""A cache folder that a release filled never gives a picture that has been corrected since."""

import os
import warnings

import numpy as np
import pytest

import framefeed as ff
from support import stored_probes as use
from support.datasets import edit_column, make_dataset
from support.image_modes import IMAGE_MODES, write_images
from support.loading import run_script
from support.media import painted_numbers
from support.pictures import DEPTH, GREY, MOSAIC, RGB, SLICED, raw, still, units, video, write_pictures
from support.recordings import (
    encode,
    image_file,
    make_recording,
    short_image,
    video_messages,
    write_recording,
)
from support.released import FIRST, ON_RELEASED, released_source
from support.streams import with_thumbnail

OPEN = """
def opened(path, **options):
    options |= {"array_type": "numpy", "return_uint8": True}
    if path.suffix == ".mcap":
        return ff.RecordingDataset(path, 30, {"cam": "/camera/front"}, **options)
    return ff.LeRobotDataset(path, **options)
"""
FILL = """
import pathlib, warnings
warnings.simplefilter("ignore")
for path in pathlib.Path(root, "data").iterdir():
    dataset = opened(path, cache_dir=f"{root}/cache/{path.stem}")
    for _ in range(2):
        hits = dataset.counters.cache_hits
        dataset.__getitems__(range(len(dataset)))
    assert dataset.counters.cache_hits - hits == len(dataset), path
"""
SOUND = {
    "jpeg": lambda: still(RGB, "rgb8; jpeg compressed bgr8", "JPEG"),
    "raw": lambda: raw(MOSAIC, "bayer_rggb8"),
    "depth": lambda: still(bytes(12) + image_file(DEPTH), "16UC1; compressedDepth"),
}
CORRECTED = {
    "bayer": lambda: still(MOSAIC, "bayer_rggb8; png compressed "),
    "exchanged": lambda: still(RGB, "rgb8; png compressed rgb8"),
    "bayer video": lambda: video(MOSAIC, "bayer_rggb8; h265", "hevc", "gray"),
    "depth video": lambda: video(DEPTH % 4096, "h265", "hevc", "gray12le"),
}
REFUSED = {
    "short jpeg": lambda: still(short_image(image_file(RGB, "JPEG")), "jpeg"),
    "short png": lambda: still(short_image(image_file(RGB)), "png"),
    "depth as jpeg": lambda: still(GREY, "16UC1; jpeg compressed ", "JPEG"),
    "two pictures": lambda: still(image_file(RGB, "JPEG") * 2, "jpeg"),
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    root = tmp_path_factory.mktemp("filled")
    for name, make in (SOUND | CORRECTED | REFUSED).items():
        # Opening reads the first picture with no cache, so a picture that is refused comes second.
        write_pictures(root / f"data/{name}.mcap", SOUND["jpeg"]() if name in REFUSED else make(), make())
    write_pictures(root / "data/narrowed.mcap", SOUND["jpeg"](), still(GREY, "mono16; png compressed mono8"))
    make_recording(root / "data/video.mcap", 24)
    halves = []
    for whole in video_messages(encode(6, "hevc", options=SLICED["hevc"]), "hevc"):
        *head, last_slice = units("hevc", whole.fields["data"])
        halves += [
            whole._replace(fields=whole.fields | {"data": data}) for data in (b"".join(head), last_slice)
        ]
    write_recording(root / "data/slices.mcap", halves)
    for kind in ("JPEG", "PNG"):
        folder = make_dataset(
            root / "data" / kind, lengths=(3,), videos=(), images=["cam"], image_format=kind
        )
        edit_column(
            folder / "data/chunk-000/file-000.parquet",
            "cam",
            lambda rows: [*rows[:2], {"bytes": short_image(rows[2]["bytes"])}],
        )
    run_script(ON_RELEASED + OPEN + FILL, root, released_source(FIRST))
    exec(OPEN, names := {"ff": ff})

    def open_both(name):
        (path,) = (path for path in (root / "data").iterdir() if path.stem == name)
        return names["opened"](path, cache_dir=root / "cache" / name), names["opened"](path)

    return open_both


@pytest.mark.parametrize("name", [*SOUND, "video", *CORRECTED, "slices"])
def test_only_sound_pictures_hit(opened, name):
    warnings.simplefilter("ignore")
    cached, plain = opened(name)
    rows = range(len(plain))
    for item, expected in zip(cached.__getitems__(rows), plain.__getitems__(rows), strict=True):
        assert np.array_equal(item["cam"], expected["cam"])
    assert cached.counters.cache_hits == (len(plain) if name in (*SOUND, "video") else 0)
    cached.__getitems__(rows)
    hits = cached.counters.cache_hits
    for item, expected in zip(cached.__getitems__(rows), plain.__getitems__(rows), strict=True):
        assert np.array_equal(item["cam"], expected["cam"])
    assert cached.counters.cache_hits - hits == len(plain)


def test_a_doubtful_picture_from_the_cache_has_its_warning(opened):
    cached, _ = opened("narrowed")
    with pytest.warns(UserWarning, match="dropped the low bits"):
        cached[1]
    assert cached.counters.cache_hits == 1


@pytest.mark.parametrize("name", [*REFUSED, "JPEG", "PNG"])
def test_a_picture_that_is_refused_is_not_taken_from_the_cache(opened, anywhere, name):
    cached, _ = opened(name)
    cached[0]
    assert cached.counters.cache_hits == 1
    with pytest.raises(ff.FramefeedError, match="cannot be decoded"):
        list(cached.to_dataloader(1))


@pytest.mark.parametrize("commit", ["first_release", "latest_release"])
def test_palettes_and_turned_images_are_not_served_as_they_were_cached(request, tmp_path, commit):
    names = ["RGB PNG", "JPEG turned 1", "P PNG", "1 PNG", "JPEG turned 3", "PNG turned 6"]
    root = write_images(tmp_path / "data", [IMAGE_MODES[name] for name in names])
    expected, options = use.pictures(root)[0], {"cache_dir": tmp_path / "cache", "cache": "4MiB"}
    release = request.getfixturevalue(commit)
    release(use.pictures, root, options)
    old, hits = release(use.pictures, root, options)
    assert hits == 6 and list(map(np.array_equal, old, expected)) == [True] * 2 + [False] * 4
    found, hits = use.pictures(root, options)
    assert hits == 2 and all(map(np.array_equal, found, expected))


@pytest.mark.parametrize("name", ["a.mp4", "large.mkv"])
def test_no_stored_index_count_or_frame_brings_a_thumbnail_back(latest_release, tmp_path, monkeypatch, name):
    monkeypatch.setenv("FRAMEFEED_CACHE_HOME", str(home := tmp_path / "home"))
    (folder := tmp_path / "videos").mkdir()
    path, options = with_thumbnail(folder / name), {"cache_dir": tmp_path / "cache", "cache": "4MiB"}
    if name == "large.mkv":
        os.truncate(path, 1 << 24)
    assert painted_numbers(latest_release(use.pictures, folder, options)[0]) == [[99]]
    assert len(list(home.rglob("*.index"))) == 1 + (name == "large.mkv")
    for _ in range(2):
        found, hits = use.pictures(folder, options)
        assert painted_numbers(found) == [[n] for n in range(20)]
    assert hits == 20
    assert painted_numbers(ff.Video(path).frames_at_indices([0, 19]).data) == [0, 19]
