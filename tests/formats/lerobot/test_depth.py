"""Depth in every pixel format and unit is read rightly, or refused."""

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import framefeed as ff
from support.datasets import edit_json, make_dataset
from support.loading import read
from support.media import write_video
from support.recordings import image_file

MILLIMETRES = (np.arange(64 * 96).reshape(64, 96) * 10).astype(np.uint16)
METRES = MILLIMETRES / np.float32(1000)
LINEAR = {"video.depth_min": 0, "video.depth_max": 4.095, "video.use_log": False}

pytestmark = pytest.mark.usefixtures("in_process")


def declare(root, info):
    feature = {"shape": [64, 96, 1], "info": {"is_depth_map": True} | info}
    edit_json(root / "meta/info.json", lambda content: content["features"]["cam"].update(feature))
    return root


def in_video(root, stored, info, values=MILLIMETRES):
    def frame():
        frame = av.VideoFrame(96, 64, stored)
        for plane in frame.planes:
            plane.update(bytes(plane.buffer_size))
        if frame.format.components[0].bits > 8:
            np.ndarray((64, 96), np.uint16, frame.planes[0], 0, (frame.planes[0].line_size, 2))[:] = values
        return frame

    make_dataset(root, lengths=(2,))
    # av 15 cannot write FFV1 into an MP4. A video is read by its content, whatever its name.
    written = root / "depth.avi"
    write_video(written, [frame(), frame()], "ffv1", pix_fmt=stored)
    written.replace(next(root.rglob("*.mp4")))
    return declare(root, info)


def in_images(root, pixels, info):
    path = next(make_dataset(root, lengths=(2,), videos=(), images=["cam"]).glob("data/*/*"))
    files = pa.array([{"bytes": image_file(pixels, "TIFF"), "path": None}] * 2)
    pq.write_table(pq.read_table(path).drop_columns(["cam"]).append_column("cam", files), path)
    return declare(root, info)


def assert_distances(root, **options):
    for unit, expected in (("mm", MILLIMETRES), ("m", METRES)):
        np.testing.assert_allclose(read(root, depth_output_unit=unit, **options)[1]["cam"][0], expected, 1e-6)


@pytest.mark.parametrize("info", [{}, {"depth_unit": "millimeters"}, {"depth_scale": 0.001}])
def test_16_bit_video_is_millimetres(tmp_path, info):
    root = in_video(tmp_path / "set", "gray16le", {"video.pix_fmt": "gray16le"} | info)
    for _ in range(2):
        assert_distances(root, cache="8MiB", cache_dir=tmp_path / "cache")
    assert not ff.check(root).unsafe_episodes


def test_frames_that_were_cached_as_codes_do_not_serve_as_millimetres(tmp_path, monkeypatch):
    root, options = in_video(tmp_path / "set", "gray16le", {}), {"cache": "8MiB", "cache_dir": tmp_path / "c"}
    with monkeypatch.context() as patch:
        patch.setattr("framefeed.pixels.convert._depth_bits", lambda *_: 12)  # As earlier releases did.
        assert read(root, **options)[1]["cam"].max() <= 10_000
    assert_distances(declare(root, {"video.pix_fmt": "gray16le"}), **options)


def test_codes_and_millimetres_mix(tmp_path):
    codes = in_video(tmp_path / "codes", "gray12le", LINEAR, MILLIMETRES % 4096)
    plain = in_video(tmp_path / "plain", "gray16le", {"video.pix_fmt": "gray16le"}, MILLIMETRES % 4096)
    (batch,) = ff.Mixture([read(codes), read(plain)]).to_dataloader(4)
    np.testing.assert_array_equal(batch["cam"][:, 0], [MILLIMETRES % 4096] * 4)


@pytest.mark.parametrize(
    ("stored", "info", "message"),
    [
        ("gray16le", {}, r"is gray16le, where .* 12-bit grey.*\"video\.pix_fmt\""),
        ("gray12le", {"video.pix_fmt": "gray16le"}, "is gray12le, where .* 16-bit grey"),
        ("gray16le", {"video.pix_fmt": "gray16le"} | LINEAR, "with the settings of a 12-bit code"),
        ("gray16le", {"video.pix_fmt": "gray16le", "depth_unit": "m"}, "'gray16le' in metres"),
        ("gray16le", {"video.pix_fmt": "gray16le", "depth_scale": 0.00025}, "its depth_scale is 0.00025"),
        ("gray12le", {"depth_unit": "cm"}, "its depth_unit is 'cm'"),
        ("gray10le", LINEAR, "is gray10le"),
        ("yuv420p12le", {"video.pix_fmt": "yuv420p12le"}, "is yuv420p12le"),
        ("yuv420p", {"video.pix_fmt": "yuv420p"}, "this is 'yuv420p'"),
        ("yuv420p", {}, "is yuv420p"),
    ],
)
def test_other_video_is_refused_and_check_says_so(tmp_path, stored, info, message):
    root = in_video(tmp_path, stored, info, MILLIMETRES % 1024)
    with pytest.raises(ValueError, match=f"camera 'cam'.*{message}.*cameras=") as raised:
        read(root)[0]
    assert raised.value.kind == "unsupported" and len(read(root, cameras=[])) == 2
    assert [fault.kind for fault in ff.check(root).faults if fault.stops_training] == ["unsupported"]


@pytest.mark.parametrize(
    ("pixels", "unit"), [(MILLIMETRES, None), (METRES, None), (MILLIMETRES.astype("f4"), "mm"), (METRES, "m")]
)
def test_images_and_their_statistics_come_in_the_unit_asked_for(tmp_path, pixels, unit):
    root = in_images(tmp_path, pixels, {"depth_unit": unit})
    edit_json(root / "meta/stats.json", lambda stats: stats.update(cam={"max": [float(pixels.max())]}))
    assert_distances(root)
    for asked, expected in (("mm", MILLIMETRES), ("m", METRES)):
        assert read(root, depth_output_unit=asked).meta.stats["cam"]["max"] == pytest.approx(expected.max())


@pytest.mark.parametrize(
    ("pixels", "message"),
    [(MILLIMETRES.astype("f4"), "Declare its depth_unit"), (MILLIMETRES.astype("u1"), "8-bit pictures")],
)
def test_images_of_unknown_distances_are_refused(tmp_path, pixels, message):
    with pytest.raises(ValueError, match=f"episode 0, camera 'cam'.*{message}"):
        read(in_images(tmp_path, pixels, {}))[0]
