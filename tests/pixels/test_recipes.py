"""The recipes of well-known policies, and the arguments and rounding that they need."""

import numpy as np
import pytest

import framefeed as ff
from framefeed.errors import BadTypeError, BadValueError
from framefeed.pixels.augment import Op
from framefeed.pixels.draws import Draws, sample_keys
from framefeed.pixels.presets import preset_of
from support.media import write_video

KEYS = sample_keys(0, 0, np.arange(4000), np.zeros(4000, np.int64))
COLOURS = {"brightness": 0.3, "hue": 0.1, "sharpness": 0.5}


def programs(augment, camera="top"):
    return Draws(augment, camera, KEYS, 1).programs((480, 640), (480, 640), (224, 224))


def is_coloured(drawn):
    return np.isin(drawn["kinds"], [Op.NONE, Op.WARP], invert=True).any(1)


@pytest.mark.parametrize("probability", [0, 0.3, 1])
def test_colour_probability_leaves_out_all_colour_changes_and_nothing_else(probability):
    always = programs(ff.Augment((0.5, 1), rotate_degrees=5, **COLOURS))
    drawn = programs(ff.Augment((0.5, 1), rotate_degrees=5, **COLOURS, colour_probability=probability))
    coloured = is_coloured(drawn)
    assert coloured.mean() == pytest.approx(probability, abs=0.02 if probability % 1 else 0)
    assert np.array_equal(drawn[coloured], always[coloured])
    always["kinds"][:, 1:] = always["amounts"][:, 1:] = 0
    assert np.array_equal(drawn[~coloured], always[~coloured])


def test_without_an_evaluation_crop_evaluation_sees_the_whole_picture():
    augment = ff.Augment(0.5, colour_probability=0.5, evaluation_crop=False)
    assert np.array_equal(programs(augment), programs(ff.Augment(0.5)))
    assert (programs(augment.for_evaluation())["length"] == (480, 640)).all()
    assert augment != ff.Augment(0.5, colour_probability=0.5) != ff.Augment(0.5)
    assert eval(f"ff.{augment!r}") == augment
    for probability in (-0.1, 1.1, float("nan"), "0.5", True, None):
        with pytest.raises(BadValueError, match="colour_probability"):
            ff.Augment(colour_probability=probability)
    with pytest.raises(BadTypeError, match="evaluation_crop"):
        ff.Augment(evaluation_crop="no")


def test_openpi_jitters_half_of_the_samples_in_all_cameras_and_crops_only_in_training():
    preset = preset_of("openpi")
    top, side, wrist = (programs(preset.of_camera(key), key) for key in ("top", "side", "left_wrist"))
    assert np.array_equal(top, side) and np.array_equal(is_coloured(top), is_coloured(wrist))
    assert is_coloured(top).mean() == pytest.approx(0.5, abs=0.02)
    assert np.abs(top["amounts"][top["kinds"] == Op.HUE]).max() == pytest.approx(0.1, abs=0.001)
    assert (top["length"] == (456, 608)).all() and (wrist["length"] == (480, 640)).all()
    assert (programs(preset.for_evaluation().of_camera("top"))["length"] == (480, 640)).all()


def test_groot_leaves_the_geometry_to_its_own_processor():
    preset = preset_of("groot")
    assert preset.image_size is None and (programs(preset.augment)["length"] == (480, 640)).all()


@pytest.mark.parametrize("augment", [None, ff.Augment(hue=0.01)])
@pytest.mark.parametrize(("size", "filled"), [((480, 848), (49, 174)), ((480, 640), (28, 195))])
def test_a_letterbox_rounds_down(size, filled, augment):
    white = np.full((1, *size, 3), 255, np.uint8)
    options = {"image_size": (224, 224), "letterbox": True, "augment": augment, "array_type": "numpy"}
    picture = ff.Dataset.from_episodes([{"cam": white}], **options)[0]["cam"]
    assert tuple(np.flatnonzero(picture[0, :, 100])[[0, -1]]) == filled


def test_a_videos_letterbox_rounds_down(tmp_path):
    path = write_video(tmp_path / "a.mp4", [np.full((480, 848, 3), 255, np.uint8)], size=(480, 848))
    picture = ff.Video(path).frames_at_indices([0], image_size=(224, 224), letterbox=True).data[0, 0]
    assert tuple(np.flatnonzero(picture[:, 100] > 100)[[0, -1]]) == (49, 174)


def test_the_flag_takes_the_same_arguments():
    preset = preset_of("crop_scale=0.9:1,colour_probability=0.5,evaluation_crop=false,share_cameras=True")
    assert preset.augment == ff.Augment(
        (0.9, 1), colour_probability=0.5, evaluation_crop=False, share_cameras=True
    )
