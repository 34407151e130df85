"""The route that each kind of stream takes on the mock driver, which depends on the version of av.

test_gpu_driver.py runs these, with the mock on `LD_LIBRARY_PATH`. They need no torch.
"""

from functools import cache
from unittest import mock

import av
import pytest

from support import numpy_torch

numpy_torch.install_if_missing()

import framefeed as ff  # noqa: E402
from framefeed.gpu.nvdec import NvdecCodec, Sessions  # noqa: E402
from framefeed.pixels.picture import AV_MAJOR  # noqa: E402
from support.media import write_video  # noqa: E402
from support.mock_driver import Driver, mock_gpu  # noqa: E402

KINDS = [("h264", 8), ("hevc", 8), ("hevc", 10), ("av1", 8), ("av1", 10), ("vp8", 8), ("vp9", 8)]
driver = Driver()


@pytest.fixture
def gpu():
    driver["decodes_av1"], driver["is_full"] = 1, 0
    with mock_gpu() as device:
        yield device
    assert driver["contexts_destroyed"] == 0, "torch's CUDA context must outlive every decoder"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    @cache
    def taught(codec="h264", bits=8, **options):
        path, pix_fmt = tmp_path_factory.mktemp("mock") / "a.mkv", "yuv420p" + f"{bits}le" * (bits > 8)
        options = {"gop": 2 if codec == "av1" else 8, "size": (260, 320), "pix_fmt": pix_fmt} | options
        return driver.teach(write_video(path, 24, codec, **options))

    return taught


@pytest.fixture(scope="module")
def exports(clip):
    """Whether this av can hand any picture over, as PyAV itself answers."""
    with mock_gpu() as device, av.open(str(clip())) as container:
        context = device.decoder_context("h264")
        context.extradata = container.streams.video[0].codec_context.extradata
        (frame,) = context.decode(next(container.demux(video=0))) + context.decode(None)
    assert frame.format.name == "cuda"
    try:
        frame.planes[0].__dlpack__()
    except AttributeError:
        assert AV_MAJOR > 18
        return False
    return True


def route_of(gpu, path):
    stream = ff.Video(path)._stream
    config, (keyframe,) = stream.fetch([(0, 1)])[0]()
    in_hardware, reason = Sessions(gpu).verdict(config, keyframe)
    return f"{'nvdec' if in_hardware else 'cpu'}: {reason}"


@pytest.mark.parametrize(("codec", "bits"), KINDS)
def test_each_codec_reaches_the_card_and_a_failed_export_takes_the_cpu(gpu, clip, exports, codec, bits):
    before = driver["pictures_decoded"]
    route = route_of(gpu, clip(codec, bits))
    assert driver["pictures_decoded"] > before
    if exports:
        assert route.startswith(f"nvdec: the {gpu.model} decodes {codec}")
    else:
        assert route.startswith(f"cpu: av {av.__version__} cannot hand NVDEC's pictures to torch")


def test_the_hardware_decoder_gets_none_of_dav1ds_options(gpu, clip):
    """FFmpeg leaves in `options` those that the decoder does not know."""
    assert not NvdecCodec(ff.Video(clip("av1"))._stream.index.configs[0], gpu)._context.options


def test_12_bits_are_decoded_or_else_av_is_blamed(gpu, clip):
    route = route_of(gpu, clip("hevc", 12))
    if AV_MAJOR == 18:
        assert route.startswith("nvdec: ")
    elif not route.startswith("nvdec: "):
        assert f"p012le at 320x260, which av {av.__version__} cannot hand over" in route


def test_a_surface_that_av_cannot_export_is_never_blamed_on_the_card(gpu, clip):
    with mock.patch.dict("framefeed.gpu.yuv._SURFACES", clear=True):
        route = route_of(gpu, clip("hevc", 12))
    assert f"which av {av.__version__} cannot hand over" in route and gpu.model not in route


@pytest.mark.parametrize(
    ("settings", "encoding"),
    [
        ({"decodes_av1": 0}, {"codec": "av1"}),
        ({}, {"bits": 10}),
        ({}, {"codec": "hevc", "size": (64, 96)}),
        ({"is_full": 1}, {}),
    ],
)
def test_what_the_card_refuses_takes_the_cpu(gpu, clip, settings, encoding):
    for name, value in settings.items():
        driver[name] = value
    assert route_of(gpu, clip(**encoding)).startswith(f"cpu: the {gpu.model} does not decode")
