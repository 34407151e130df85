"""A `Camera` that is given to a mixture: its colours, its statistics and what the commands draw."""

import io

import numpy as np
import pytest
from PIL import Image

import framefeed as ff
from framefeed.errors import BadValueError
from framefeed.inspection.inspector import ReadOptions
from framefeed.tools.mixtures import MixtureFileInspector
from support import bags, hdf5, recordings
from support.datasets import edit_json, make_dataset

PLAIN = {"array_type": "numpy", "return_uint8": True}
RED, BLUE = [254, 0, 0], [0, 0, 254]


def filled(colour, *leading):
    return np.full((*leading, 16, 16, 3), colour, np.uint8)


def red_in_a_bag(folder):
    image = {"height": 16, "width": 16, "encoding": "bgr8", "is_bigendian": 0, "step": 48}
    image["data"] = filled(BLUE).tobytes()
    times = (recordings.tick_ns(n, 10) for n in range(4))
    messages = [recordings.Message("/cam", "sensor_msgs/Image", "cdr", time, image) for time in times]
    bags.write_db3(folder / "a.db3", messages)
    return folder / "a.db3", "/cam"


def red_in_mobile_aloha(folder):
    Image.fromarray(filled(BLUE)).save(file := io.BytesIO(), "JPEG", quality=100)
    arrays = {"observations/images/top": hdf5.padded([file.getvalue()] * 20), "action": np.zeros((20, 2))}
    return hdf5.write_hdf5(folder / "a.hdf5", arrays, {"/": {"compress": True}}), "observations/images/top"


@pytest.mark.parametrize("write", [red_in_a_bag, red_in_mobile_aloha])
def test_colours_that_a_format_has_corrected_are_not_swapped_again(tmp_path, write):
    path, key = write(tmp_path)

    def colour(own, **given):
        source = ff.open_dataset(path, fps=10, cameras=[ff.Camera(key, channels=own)], **PLAIN)
        return ff.Mixture([source], cameras=[ff.Camera(key, **given)])[0][key][:, 0, 0].tolist()

    assert colour(None, flip="vertical") == colour("bgr", flip="vertical") == RED
    assert colour("rgb", flip="both") == BLUE
    for own in (None, "rgb", "bgr"):
        assert (colour(own, channels="bgr"), colour(own, channels="rgb")) == (RED, BLUE)


def test_one_order_cannot_suit_files_that_are_taken_in_two(tmp_path):
    swapped, key = red_in_mobile_aloha(tmp_path)
    plain = hdf5.write_hdf5(tmp_path / "b.hdf5", {key: filled(RED, 20), "action": np.zeros((20, 2))})
    source = ff.HDF5Dataset([swapped, plain], **PLAIN).with_columns({"z": [0, 1]})
    with pytest.raises(BadValueError, match=r"source 0.*RGB and others as BGR.*this source's own cameras"):
        ff.Mixture([source], cameras=[ff.Camera(key, channels="bgr")])


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("own", [None, "bgr"])
@pytest.mark.parametrize("given", [None, "rgb", "bgr"])
def test_the_statistics_have_the_items_order_of_colours(tmp_path, is_stored, own, given):
    cameras = [ff.Camera("cam", channels=own)]
    if is_stored:
        stats = {name: [[[1.0]], [[0.0]], [[0.0]]] for name in ("min", "max", "mean", "std")} | {
            "count": [50]
        }
        edit_json(make_dataset(tmp_path / "d") / "meta/stats.json", lambda each: each.update(cam=stats))
        source = ff.LeRobotDataset(tmp_path / "d", cameras=cameras, **PLAIN)
    else:
        source = ff.Dataset.from_episodes([{"cam": filled([255, 0, 0], 2)}], cameras=cameras, **PLAIN)
    mixture = ff.Mixture([source], cameras=[ff.Camera("cam", channels=given)])
    outer = ff.Mixture([mixture.map_columns(dict)])
    for stats, order in (
        (source.meta.stats, own),
        (mixture.meta.stats, given or own),
        (mixture.meta.stats_by_source[0], given or own),
        (outer.meta.stats, given or own),
    ):
        assert stats["cam"]["mean"].ravel().tolist() == ([0, 0, 1] if order == "bgr" else [1, 0, 0])


def test_the_commands_draw_what_the_items_have(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 16, 16, 3), np.uint8)
    hdf5.write_hdf5(tmp_path / "a.hdf5", {"img": pixels, "action": np.zeros((20, 2))})
    (path := tmp_path / "mix.toml").write_text(
        'cameras = [{key = "top", flip = "vertical", channels = "bgr"}]\n[[source]]\nhdf5 = "a.hdf5"\n'
        'cameras = [{key = "img", crop = [1, 2, 8, 10]}]\nrename = {img = "top"}\n'
    )
    (track,) = MixtureFileInspector(str(path), ReadOptions()).episode(0).tracks
    item = ff.open_dataset(path, channels_last=True, **PLAIN)[3]
    for picture in (item["top"], dict(track.read([3]))[3]):
        assert np.array_equal(picture, pixels[3, ::-1, :, ::-1][1:9, 2:12])


@pytest.mark.parametrize("crop_at", ["top", "source"])
@pytest.mark.parametrize("size_at", ["top", "source"])
def test_check_knows_that_a_crop_takes_no_small_picture(tmp_path, crop_at, size_at):
    for name, side in (("a", 32), ("b", 16)):
        arrays = {"img": np.zeros((20, side, side, 3), np.uint8), "action": np.zeros((20, 2))}
        hdf5.write_hdf5(tmp_path / f"{name}.hdf5", arrays)
    lines = {"top": "", "source": '[[source]]\nhdf5 = ["a.hdf5", "b.hdf5"]\n'}
    lines[crop_at] += 'cameras = [{key = "img", crop = [0, 0, 20, 20]}]\n'
    lines[size_at] += "image_size = [8, 8]\n"
    (path := tmp_path / "mix.toml").write_text("".join(lines.values()))
    for subject in (path, ff.open_dataset(path, **PLAIN)):
        assert [each.episode for each in ff.check(subject).faults if each.stops_training] == [1]


def test_choosing_a_camera_keeps_the_files_changes_to_it(tmp_path):
    text = 'cameras = [{key = "img", crop = [0, 0, 8, 8]}]\n'
    for side in (32, 16):
        arrays = {"img": np.zeros((20, side, side, 3), np.uint8), "action": np.zeros((20, 2))}
        hdf5.write_hdf5(tmp_path / f"{side}.hdf5", arrays)
        text += f'[[source]]\nhdf5 = "{side}.hdf5"\n'
    (path := tmp_path / "mix.toml").write_text(text)
    assert not ff.check(path, cameras=["img"]).faults
