"""The `nvdec` route on a stand-in, with short GOPs. See also test_upload.py and test_gpu_hardware.py."""

import importlib
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest

import framefeed as ff
from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.pixels.convert import PixelFormat, unit_floats
from framefeed.pixels.output import ArrayOutput, BufferPool
from framefeed.pixels.picture import AV_MAJOR, UPRIGHT, Orientation
from support.datasets import make_dataset
from support.media import paint, painted_numbers, write_video
from support.streams import encode, flagged, in_decode_order, mux

torch = pytest.importorskip("torch")

from framefeed.gpu import backend, colour, device, nvdec, output  # noqa: E402
from support.stand_in_gpu import HAS_NVDEC, assert_close, short_gops_on_nvdec, stand_in_gpu  # noqa: E402

BEST_ROUTE = "nvdec" if HAS_NVDEC else "cpu"
nvdec_only = pytest.mark.skipif(not HAS_NVDEC, reason="this av is too old for NVDEC")


@pytest.fixture(autouse=True)
def _short_gops():
    with short_gops_on_nvdec():
        yield


@pytest.fixture
def gpu():
    with stand_in_gpu() as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("gpu") / "clip.mp4", 24, gop=8, b_frames=2)


def noise(pix_fmt, size=(48, 64), colorspace=2, color_range=1, seed=0):
    rgb = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    frame = av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(format=pix_fmt)
    frame.colorspace, frame.color_range = colorspace, color_range
    return frame


def both(gpu, picture, pixels, orientation=UPRIGHT):
    """What a stream of the `nvdec` route, and one on the CPU, make of one picture."""
    on_gpu = Engine(1, Counters(), "cuda").output(pixels, 1)
    on_gpu.pixels = colour.converted_on(gpu, pixels)
    outputs = on_gpu, ArrayOutput(pixels, 1, BufferPool())
    for each in outputs:
        each.put(picture, orientation, [0])
    return [each.take(0) for each in outputs]


def assert_follows_ffmpeg(gpu, frame, pixels, *, blended):
    """At full size, av 15 places blended rows of chroma half a row low. The GPU follows later versions."""
    found, expected = both(gpu, frame, pixels)
    if AV_MAJOR == 15 and frame.format.name == "yuv420p10le" and pixels == PixelFormat():
        assert np.abs(found.numpy().astype(int) - expected).mean() <= 7
    else:
        assert_close(found, expected, blended=blended)


def route(reader):
    (only,) = reader.decode_routes.values()
    return only


@pytest.mark.parametrize("color_range", [0, 1, 2])
@pytest.mark.parametrize("colorspace", [1, 2, 4, 5, 6, 7, 9])
def test_every_matrix_and_range(gpu, colorspace, color_range):
    frame = noise("yuv420p", colorspace=colorspace, color_range=color_range)
    assert_close(*both(gpu, frame, PixelFormat()), blended=False)


@pytest.mark.parametrize("size", [None, (20, 30), (21, 33), (100, 150)])
@pytest.mark.parametrize("content", ["rgb", "deep"])
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuvj420p", "yuv420p10le"])
def test_chroma_and_resizing_follow_ffmpeg_even_on_noise(gpu, pix_fmt, content, size):
    assert_follows_ffmpeg(gpu, noise(pix_fmt), PixelFormat(content, size), blended=True)


@pytest.mark.parametrize("turn", range(8))
def test_rotation_letterbox_bgr_and_floats(gpu, turn):
    orientation = Orientation(*(bool(turn >> bit & 1) for bit in range(3)))
    frame = av.VideoFrame.from_ndarray(paint(0xA5C3F1), "rgb24").reformat(format="yuv420p")
    for pixels in (
        PixelFormat(bgr=True),
        PixelFormat(size=(41, 44), letterbox=True, to_float=unit_floats),
        PixelFormat("deep", (30, 50), letterbox=True),
        PixelFormat(rotate=False),
    ):
        found, expected = both(gpu, frame, pixels, orientation)
        assert found.is_contiguous()
        assert_close(found, expected, blended=False)


def doubled(plane, out):
    out[...] = 2.0 * plane


@pytest.mark.parametrize(
    ("picture", "pixels"),
    [
        (noise("gray12le"), PixelFormat("depth", (20, 20), True, to_float=doubled)),
        (noise("gray16le"), PixelFormat("deep")),
        (noise("yuv422p10le"), PixelFormat("deep", (21, 33))),
        (noise("yuv444p"), PixelFormat(size=(20, 30))),
        (noise("yuv420p", (47, 64)), PixelFormat()),
        (noise("yuv420p", (48, 63)), PixelFormat()),
        (noise("gbrp"), PixelFormat(to_float=unit_floats)),
        (noise("yuv420p", (2, 260)), PixelFormat(size=(2, 2))),
        (np.arange(24, dtype=">u2").reshape(1, 4, 6), PixelFormat("depth", to_float=unit_floats)),
        (paint(5).transpose(2, 0, 1), PixelFormat(size=(32, 32), bgr=True)),
    ],
)
def test_what_the_cpu_converts_arrives_unchanged(gpu, picture, pixels):
    found, expected = both(gpu, picture, pixels, Orientation(True, True, False))
    np.testing.assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize("chunk_pixels", [1, 10_000, 1 << 22])
def test_scatter_does_not_depend_on_how_pictures_are_batched(gpu, monkeypatch, chunk_pixels):
    monkeypatch.setattr(output, "CHUNK_PIXELS", chunk_pixels)
    pixels = PixelFormat(size=(24, 32))
    frames = [noise("yuv420p", (48, 64 + seed % 2 * 16), seed=seed) for seed in range(7)]
    picture_of_slot = np.random.default_rng(0).permutation(20) % 7
    together = output.TensorOutput(pixels, 5, gpu)
    for number, frame in enumerate(frames):
        together.put(frame, UPRIGHT, np.flatnonzero(picture_of_slot == number).tolist())
    found = torch.cat([together.take(block) for block in range(4)])
    assert torch.equal(found, torch.cat([both(gpu, frames[n], pixels)[0] for n in picture_of_slot]))


@nvdec_only
def test_only_wanted_frames_are_converted_and_together(gpu, clip):
    with mock.patch.object(output, "converted", wraps=output.converted) as converted:
        frames = ff.Video(clip, device="cuda").frames_at_indices([23, 7, 7, 15])
    assert painted_numbers(frames.data) == [23, 7, 7, 15]
    assert [len(call.args[0]) for call in converted.call_args_list] == [3]


def test_mixed_shapes_are_refused(gpu):
    mixed = output.TensorOutput(PixelFormat(), 2, gpu)
    mixed.put(noise("yuv420p"), UPRIGHT, [0])
    with pytest.raises(ff.FramefeedError, match="image_size"):
        mixed.put(noise("yuv420p", (48, 48)), UPRIGHT, [1])


def test_sample_footage_is_within_tolerance(gpu, data):
    for path in (data / "droid_clips/0/1.mp4", next((data / "lerobot/g1_v21").rglob("*.mp4"))):
        for size in (None, (224, 224)):
            found, expected = (ff.Video(path, device=d).frames_at_indices([3], size) for d in ("cuda", "cpu"))
            assert_close(found.data, expected.data, blended=bool(size))


def test_video_reads_on_pickles_and_gives_empty_tensors(gpu, clip):
    video = ff.Video(clip, device=torch.device("cuda", 0))
    assert [painted_numbers(video.frames_at_indices([n, n + 1]).data)[0] for n in range(0, 24, 2)] == [
        *range(0, 24, 2)
    ]
    assert video.counters.packets_decoded <= 24
    assert painted_numbers(pickle.loads(pickle.dumps(video)).frames_at_indices([5]).data) == [5]
    empty = video.frames_at_indices([], (4, 6), dtype=torch.uint16).data
    assert (empty.shape, empty.dtype) == ((0, 3, 4, 6), torch.uint16)


@pytest.mark.parametrize(
    ("faults", "encoding", "reason"),
    [
        ({}, {"codec": "av1"}, "does not decode av1"),
        ({}, {"size": (32, 48)}, "does not decode h264 in yuv420p at 48x32"),
        ({}, {"pix_fmt": "yuv420p10le"}, "does not decode h264 in yuv420p10le"),
        ({}, {"pix_fmt": "yuv444p"}, "only 4:2:0"),
        ({}, {"codec": "vp9", "size": (65, 97)}, "even sizes"),
        ({}, {"codec": "mpeg4"}, "not used for mpeg4"),
        ({"missing": "libnvcuvid.so.1 does not load"}, {}, "libnvcuvid"),
        ({"flaw": 1}, {}, "to other values than the CPU"),
    ],
)
@nvdec_only
def test_what_nvdec_cannot_do_goes_to_the_cpu_or_raises(tmp_path, faults, encoding, reason):
    path = write_video(tmp_path / "clip.mp4", 4, **encoding)
    with stand_in_gpu(**faults) as gpu:
        video = ff.Video(path, device="cuda")
        assert painted_numbers(video.frames_at_indices([3, 1]).data) == [3, 1]
        assert route(video).startswith("cpu: ") and reason in route(video)
        with pytest.raises(ff.FramefeedError, match=f"clip.mp4 cannot be decoded on the GPU.*{reason}"):
            ff.Video(path, device="cuda", hardware_decode="require").frames_at_indices([3])
        sessions = backend.sessions_of(gpu)
        assert sessions.created <= 1 and len(sessions) == 0


@nvdec_only
def test_pictures_that_av_cannot_export_go_to_the_cpu_and_av_is_named(clip):
    broken = mock.patch("support.stand_in_gpu._Plane.__dlpack__", side_effect=AttributeError("no stream"))
    for fault in (broken, mock.patch.dict("framefeed.gpu.yuv._SURFACES", clear=True)):
        with stand_in_gpu(), fault:
            video = ff.Video(clip, device="cuda")
            assert painted_numbers(video.frames_at_indices([9]).data) == [9]
            assert route(video).startswith("cpu: ") and f"av {av.__version__} cannot hand" in route(video)


@nvdec_only
def test_random_reads_of_a_video_make_one_decoder(gpu, clip):
    video = ff.Video(clip, device="cuda", decode_parallelism=1)
    for frame_id in np.random.default_rng(0).integers(0, 24, 80).tolist():
        assert painted_numbers(video.frames_at_indices([frame_id]).data) == [frame_id]
    assert backend.sessions_of(gpu).created == 1


def test_off_never_tries(gpu, clip):
    video = ff.Video(clip, device="cuda", hardware_decode="off")
    assert painted_numbers(video.frames_at_indices([9]).data) == [9]
    assert route(video) == 'cpu: hardware_decode is "off"'
    assert backend.sessions_of(gpu).created == 0


@nvdec_only
def test_the_real_decoder_set_up_fails_cleanly_without_a_driver(gpu, clip):
    """PyAV takes our arguments, gets as far as loading the driver, and its refusal becomes a route."""
    if device._loads(device._DRIVER):
        pytest.skip("there is a driver")
    with mock.patch.object(type(gpu), "decoder_context", device.Device.decoder_context):
        object.__setattr__(gpu, "place", torch.device("cpu", 0))
        video = ff.Video(clip, device="cuda")
        assert painted_numbers(video.frames_at_indices([9]).data) == [9]
    assert route(video).startswith("cpu: ") and "not permitted" in route(video)


@nvdec_only
def test_a_refusal_in_mid_stream_is_reported_or_raised(gpu, clip):
    required = ff.Video(clip, device="cuda", hardware_decode="require")
    video = ff.Video(clip, device="cuda")
    video.frames_at_indices([20])
    with mock.patch("support.stand_in_gpu.MIN_SIDE", 1000):
        assert painted_numbers(video.frames_at_indices([3]).data) == [3]
        with pytest.raises(ff.FramefeedError, match="NVDEC refused"):
            required.frames_at_indices([3])
    assert route(video).startswith("nvdec: the CPU took some GOPs, since NVDEC refused")


@pytest.mark.parametrize("fault", ["flags", "order"])
def test_tables_that_the_bitstream_belies(gpu, tmp_path, fault):
    packets = encode("hevc", b_frames=2)
    packets = (
        flagged(packets, lambda n, key: key or n > 8) if fault == "flags" else in_decode_order(packets, 8)
    )
    video = ff.Video(mux(tmp_path / "a.mp4", "hevc", packets), device="cuda")
    assert painted_numbers(video.frames_at_indices([13, 2, 21, 13]).data) == [13, 2, 21, 13]
    assert route(video).startswith(BEST_ROUTE)


@nvdec_only
def test_a_damaged_keyframe_is_an_error_and_settles_no_route(gpu, clip, tmp_path):
    index, data = ff.Video(clip)._stream.index, bytearray(clip.read_bytes())
    data[index.offsets[8] : index.offsets[8] + index.sizes[8]] = bytes(int(index.sizes[8]))
    (tmp_path / "bad.mp4").write_bytes(data)
    with pytest.raises(ff.FramefeedError, match="frame 9 cannot be decoded"):
        ff.Video(tmp_path / "bad.mp4", device="cuda").frames_at_indices([9])
    video = ff.Video(clip, device="cuda")
    video.frames_at_indices([9])
    assert route(video).startswith("nvdec: ")


def test_a_decoder_names_routes_by_source_not_by_gop(gpu, clip):
    with ff.Decoder("cuda") as decoder:
        decoder.decode_groups(ff.gop_groups([(clip, [0, 9, 20])]))
    assert list(decoder.decode_routes) == [str(clip)]


@nvdec_only
def test_idle_decoders_make_room_for_other_sizes(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(nvdec, "MAX_SESSIONS", 2)
    paths = [write_video(tmp_path / f"{n}.mp4", 3, size=(64, 96 + 16 * n)) for n in range(4)]
    for path in paths * 2:
        video = ff.Video(path, device="cuda")
        assert painted_numbers(video.frames_at_indices([2]).data) == [2]
        assert route(video).startswith("nvdec: ") and "CPU" not in route(video)
        assert len(backend.sessions_of(gpu)) <= 2


@nvdec_only
def test_paused_readers_neither_exceed_the_limit_nor_block_others(gpu, clip, monkeypatch):
    monkeypatch.setattr(nvdec, "MAX_SESSIONS", 2)
    monkeypatch.setattr(nvdec, "MAX_REQUIRED_SESSIONS", 3)
    sessions = backend.sessions_of(gpu)

    def paused(mode):
        video = ff.Video(clip, device="cuda", hardware_decode=mode)
        assert painted_numbers(video.frames_at_indices([0, 1]).data) == [0, 1]
        return video

    videos = [paused("auto") for _ in range(3)]
    assert len(sessions) == 2 and "the CPU took some GOPs" in route(videos[2])
    videos.append(paused("require"))
    with pytest.raises(ff.FramefeedError, match="held by reads under way"):
        paused("require")
    videos.clear()
    assert len(sessions) == 0


def test_recordings(gpu, tmp_path):
    recordings = pytest.importorskip("support.recordings")
    path = tmp_path / "run.mcap"
    recordings.make_recording(path, 30)
    episode = ff.Episode(path, device="cuda")
    frames = [frame.data for frame in episode.frames(episode.cameras[0], fps=10)]
    assert painted_numbers(torch.stack(frames)) == list(range(0, 30, 3))
    assert route(episode).startswith(BEST_ROUTE)
    dataset = ff.RecordingDataset([path], fps=30, device="cuda")
    assert_same(dataset.to_dataloader(8, True, num_workers=1), list(dataset.to_dataloader(8, True)))


@pytest.fixture(scope="module")
def open_gops(tmp_path_factory):
    """Open GOPs."""
    return make_dataset(tmp_path_factory.mktemp("open"), codec="hevc", gop=8, b_frames=3, open_gop=True)


def windows(root, **options):
    steps = {"cam": [-2 / 30, 0], "action": [0, 1 / 30]}
    return ff.LeRobotDataset(root, delta_timestamps=steps, **options)


def assert_same(batches, expected):
    batches = list(batches)
    assert len(batches) == len(expected)
    for batch, other in zip(batches, expected):
        assert batch.keys() == other.keys()
        for key, value in batch.items():
            assert torch.equal(value, other[key]) if torch.is_tensor(value) else value == other[key], key


@nvdec_only
def test_a_caller_on_another_stream_waits_and_keeps_the_memory(gpu, open_gops):
    found, expected = (windows(open_gops, device=place)[22] for place in ("cuda", "cpu"))
    assert_close(found.pop("cam"), expected.pop("cam"), blended=False)
    assert_same([found], [expected])
    with gpu.cuda.stream(side := gpu.cuda.Stream()):
        batch = next(iter(windows(open_gops, device="cuda").to_dataloader(4)))
    assert side.waited_for == {gpu.cuda.default}
    assert all((batch[key].data_ptr(), side) in gpu.cuda.recorded for key in batch.keys() - {"task"})


@pytest.mark.parametrize("options", [{}, {"image_size": (32, 40)}, {"image_transforms": torch.square}])
def test_neither_workers_nor_a_cache_change_pixels(gpu, open_gops, options):
    plain = windows(open_gops, device="cuda", **options)
    expected = list(plain.to_dataloader(8, True, look_ahead=0))
    fetched = windows(open_gops, device="cuda", **options)
    assert_same(fetched.to_dataloader(8, True, num_workers=2, look_ahead=0), expected)
    assert fetched.counters.packets_decoded == plain.counters.packets_decoded
    assert fetched.counters.bytes_read > 0
    held = windows(open_gops, device="cuda", **options)
    assert_same(held.to_dataloader(8, True), expected)
    assert held.counters.packets_decoded < plain.counters.packets_decoded
    assert [each.partition(":")[0] for each in fetched.decode_routes.values()] == [BEST_ROUTE] * 2
    cached = windows(open_gops, device="cuda", cache="32MiB", **options)
    cached[20:26]  # So that runs are planned anew, round the hits.
    for _ in range(2):
        assert_same(cached.to_dataloader(8, True, seed=0, num_workers=1), expected)
    assert cached.counters.cache_hits > 50


def test_spawned_workers_need_no_gpu(gpu, open_gops):
    dataset = windows(open_gops, device="cuda")
    loader = dataset.to_dataloader(25, num_workers=1, multiprocessing_context="spawn", collate_fn=len)
    assert list(loader) == [25, 25]


def test_the_cpus_cache_is_not_the_gpus(gpu, open_gops):
    options = {"image_size": (32, 40), "cameras": ["cam"]}
    on_cpu = windows(open_gops, cache="33MiB", **options)
    on_cpu[:]
    assert_same(
        windows(open_gops, device="cuda", cache="33MiB", **options)[:],
        windows(open_gops, device="cuda", **options)[:],
    )


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_an_error_in_a_worker_keeps_its_message_and_its_turn(gpu, tmp_path, place):
    root = make_dataset(tmp_path)
    next(root.rglob("file-001.mp4")).unlink()
    batches = iter(ff.LeRobotDataset(root, device=place).to_dataloader(11, num_workers=1))
    assert [len(next(batches)["index"]) for _ in range(3)] == [11] * 3
    with pytest.raises(FileNotFoundError, match=r"^episode 2, camera 'cam'"):
        next(batches)


def test_a_foreign_dataloaders_workers_are_refused(gpu, open_gops):
    with pytest.raises(ff.FramefeedError, match="to_dataloader"):
        batches = iter(torch.utils.data.DataLoader(windows(open_gops, device="cuda"), num_workers=1))
        next(batches)
    batches._shutdown_workers()  # Left to the garbage collector, this takes torch five seconds.


def test_reading_in_inference_mode(gpu, open_gops, monkeypatch):
    monkeypatch.setattr(output, "CHUNK_PIXELS", 20_000)
    dataset = windows(open_gops, device="cuda", image_transforms=torch.square)
    expected = list(dataset.to_dataloader(25, True, seed=0))
    with torch.inference_mode():
        assert_same(dataset.to_dataloader(25, True, seed=0), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "mps"}, "device must be"),
        ({"device": 0}, "device must be"),
        ({"hardware_decode": "require"}, "needs a GPU"),
        ({"device": "cuda", "hardware_decode": True}, "hardware_decode must be"),
        ({"device": "cuda", "array_type": "numpy"}, "cannot lie on a GPU"),
    ],
)
def test_bad_arguments(gpu, open_gops, options, message):
    with pytest.raises(ff.FramefeedError, match=message):
        ff.LeRobotDataset(open_gops, **options)


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"torch": None}, "torch is not installed"),
        ({"cuda": None}, "built without CUDA"),
        ({"gpus": 0, "driver": False}, "no NVIDIA driver"),
        ({"gpus": 0}, "finds no GPU"),
        ({"gpus": 1}, "there is no GPU 1"),
        ({"av": "15.1.0", "mode": "require"}, r'av 15\.1\.0 is too old.*hardware_decode="auto"'),
        ({"av": "15.1.0"}, None),
        ({}, None),
    ],
)
def test_what_is_missing_is_named(monkeypatch, machine, message):
    has = {
        "torch": torch,
        "cuda": "13.0",
        "gpus": 2,
        "driver": True,
        "av": "18.0.0",
        "mode": "auto",
    } | machine
    monkeypatch.setattr(torch.version, "cuda", has["cuda"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has["gpus"] > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: has["gpus"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "H100")
    monkeypatch.setattr(device, "_loads", lambda library: has["driver"])
    monkeypatch.setattr(av, "__version__", has["av"])
    monkeypatch.setattr("framefeed.gpu.device.AV_MAJOR", int(has["av"].partition(".")[0]))
    monkeypatch.setitem(sys.modules, "torch", has["torch"])
    with pytest.raises(ff.FramefeedError, match=message) if message else nullcontext():
        assert ff.Decoder("cuda:1", hardware_decode=has["mode"])._engine.device.place.index == 1


_BARE = """
import importlib.metadata, runpy, sys

# These four, and what torch itself imports.
ALLOWED = {"torch", "numpy", "pyarrow", "av", "framefeed", "typing_extensions", "torchgen", "functorch"}
ABSENT = importlib.metadata.packages_distributions().keys() - ALLOWED

class Bare:
    def find_spec(self, name, path=None, target=None):
        if name in ABSENT:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Bare())
sys.argv = sys.argv[1:]
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    "command",
    [
        "tests/gpu/test_gpu_hardware.py TestOffOnStandIn -k workers",
        pytest.param("benchmarks/gpu.py --stand-in --only nvdec matmul", marks=nvdec_only),
    ],
)
def test_the_gpu_commands_need_only_torch_numpy_pyarrow_and_av(command):
    script, *arguments = command.split()
    script = Path(__file__).parents[2] / script
    done = subprocess.run([sys.executable, "-c", _BARE, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_training_benchmark_runs_on_the_stand_in(monkeypatch, capsys, tmp_path):
    """Its contenders run in this process, since each of its own would have to import torch."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["gpu_training.py", "--stand-in", "resnet-vla", "resnet-gop30"])
    with mock.patch.dict(os.environ), ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        benchmark = importlib.import_module("gpu_training")

        def contender():
            state = {}
            stack.callback(lambda: state.pop("stack").close())
            stack.callback(lambda: state.pop("batches"))
            return nullcontext(lambda function, *arguments: function(state, *arguments))

        monkeypatch.setattr(benchmark, "Contender", contender)
        monkeypatch.setattr(benchmark.inputs, "WORK", tmp_path)
        benchmark.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "| resnet" in line]
    assert len(rows) == 8 and all(float(row[2].split()[0].replace(",", "")) > 0 for row in rows)
    assert [row[3] for row in rows if row[1] == "resident"] == ["100%"] * 2
