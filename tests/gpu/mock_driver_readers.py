"""Readers on the mock driver. test_gpu_driver.py runs these, with the mock on `LD_LIBRARY_PATH`."""

# ruff: noqa: F811

import gc
import unittest

import av
import numpy as np
import pytest
import test_gpu_hardware as hardware
from mock_driver_routes import KINDS, clip, driver, exports, gpu  # noqa: F401

import framefeed as ff
from support.media import painted_numbers
from support.mock_driver import mock_gpu
from support.stand_in_gpu import assert_close

WANTED = [5, 11, 2, 7, 0, 1]


@pytest.fixture
def needs_export(exports):
    if not exports:
        pytest.skip(f"av {av.__version__} cannot export from the device")


@pytest.mark.parametrize(("codec", "bits"), [*KINDS, ("hevc", 12), ("h264", 10)])
def test_every_mode_gives_the_same_frames_or_the_reason(gpu, clip, codec, bits):
    video, uploaded, required = (
        ff.Video(clip(codec, bits), device="cuda", hardware_decode=mode)
        for mode in ("auto", "off", "require")
    )
    found = video.frames_at_indices(WANTED).data
    assert painted_numbers(found) == WANTED
    assert_close(found, uploaded.frames_at_indices(WANTED).data, blended=bits > 8)
    (route,) = video.decode_routes.values()
    if route.startswith("nvdec: "):
        assert found.equal(required.frames_at_indices(WANTED).data)
    else:
        assert found.equal(uploaded.frames_at_indices(WANTED).data)
        with pytest.raises(ff.FramefeedError, match="cannot be decoded on the GPU") as raised:
            required.frames_at_indices(WANTED)
        assert route.removeprefix("cpu: ") in str(raised.value)


@pytest.mark.parametrize("codec", ["h264", "hevc", "av1"])
def test_random_reads_of_a_video_make_one_hardware_decoder(gpu, clip, needs_export, codec):
    video, before = ff.Video(clip(codec), device="cuda", decode_parallelism=1), driver["decoders_made"]
    for frame_id in np.random.default_rng(0).integers(0, 24, 80).tolist():
        assert painted_numbers(video.frames_at_indices([frame_id]).data) == [frame_id]
    assert driver["decoders_made"] - before == 1


@pytest.mark.usefixtures("needs_export")
class TestHardwareChecks(hardware.NvdecChecks, unittest.TestCase):
    soak_rounds = 12
    slack_bytes = 0

    @classmethod
    def setUpClass(cls):
        driver["decodes_av1"] = driver["is_full"] = 0
        cls.enterClassContext(mock_gpu())
        super().setUpClass()
        for path in (*cls.clips.values(), *cls.dataset.rglob("*.mp4")):
            driver.teach(path)

    def used_bytes(self):
        gc.collect()
        return driver["allocations_alive"] + driver["decoders_alive"]
