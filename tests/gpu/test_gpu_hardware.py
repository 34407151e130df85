"""The checks that need a GPU. They need only torch, NumPy, PyArrow and av, and make their own media.

    FRAMEFEED_REQUIRE_GPU=1 python tests/gpu/test_gpu_hardware.py

Without that variable, they are skipped where there is no GPU or no NVDEC. The same checks always run on
the stand-in too, so that a failure on a GPU is not a fault of the test.
"""

import gc
import os
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if __name__ == "__main__":
    sys.path[:0] = [str(Path(__file__).parents[2] / folder) for folder in ("src", "tests")]

import av
import numpy as np

import framefeed as ff
from support.datasets import code, make_dataset
from support.media import decode_from_start, painted_numbers, write_video

REQUIRED = bool(os.environ.get("FRAMEFEED_REQUIRE_GPU"))
SIZE = (260, 320)  # Above NVDEC's minimum, and not a multiple of 16 high.
FRAMES = 24
CLIPS = {
    "h264": {"codec": "h264", "b_frames": 2},
    "h264_open": {"codec": "h264", "b_frames": 3, "open_gop": True},
    "hevc": {"codec": "hevc", "b_frames": 2},
    "hevc_open": {"codec": "hevc", "b_frames": 3, "open_gop": True},
    "hevc_10": {"codec": "hevc", "b_frames": 2, "pix_fmt": "yuv420p10le"},
    "h264_wide": {"codec": "h264", "size": (256, 512)},
    "h264_10": {"codec": "h264", "b_frames": 2, "pix_fmt": "yuv420p10le"},
    "h264_444": {"codec": "h264", "pix_fmt": "yuv444p"},
    "av1": {"codec": "av1"},
}
ON_EVERY_CARD = ("h264", "h264_open", "hevc", "hevc_open", "hevc_10", "h264_wide")


def unavailable(reason):
    raise AssertionError(reason) if REQUIRED else unittest.SkipTest(reason)


try:
    import torch
except ImportError:
    unavailable("torch is not installed")

from framefeed.engine.engine import Request  # noqa: E402
from framefeed.gpu.backend import sessions_of  # noqa: E402
from framefeed.gpu.device import _upload_streams  # noqa: E402
from framefeed.gpu.nvdec import MAX_SESSIONS  # noqa: E402
from framefeed.gpu.yuv import is_on_device, on_host  # noqa: E402
from framefeed.pixels import kernel  # noqa: E402
from framefeed.pixels.convert import PixelFormat  # noqa: E402
from support.stand_in_gpu import HAS_NVDEC, assert_close, short_gops_on_nvdec, stand_in_gpu  # noqa: E402


class _DecodedFrames:
    """An output that keeps what the decoder gave."""

    pixels = PixelFormat()

    def __init__(self):
        self.frames = {}

    def begin_put(self, picture, orientation, slots):
        self.frames |= dict.fromkeys(slots, picture)
        return []


def samples(frame):
    dtype = np.dtype(np.uint8 if frame.format.components[0].bits == 8 else np.uint16)
    return [
        np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width].tobytes()  # Without the padding.
        for p in frame.planes
    ]


def place_of(reader):
    engine = reader.batch_driver().engine if isinstance(reader, ff.Dataset) else reader._engine
    return torch.empty(0, device=engine.device.place).device


class Checks:
    """Those that hold by any route. They need no NVDEC while `mode` is "off"."""

    mode = "off"

    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(short_gops_on_nvdec())
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.clips = {
            name: write_video(cls.folder / f"{name}.mp4", FRAMES, **{"gop": 8, "size": SIZE} | options)
            for name, options in CLIPS.items()
        }
        cls.dataset = make_dataset(cls.folder / "dataset", lengths=(9, 7), size=SIZE, gop=8, b_frames=2)

    def video(self, name, mode=None):
        mode = mode or self.mode
        return ff.Video(self.clips[name], device="cuda", hardware_decode=mode, decode_parallelism=2)

    def test_rgb_is_the_cpus_or_on_nvdec_close_to_it(self):
        wanted = [23, 0, 7, 7, 15]
        for name in CLIPS:
            for options in ({}, {"image_size": (96, 112)}, {"dtype": "uint16"}):
                with self.subTest(name, **options):
                    video = self.video(name, "off" if self.mode == "off" else "auto")
                    found = video.frames_at_indices(wanted, **options).data
                    self.assertEqual(found.device, place_of(video))
                    expected = ff.Video(self.clips[name]).frames_at_indices(wanted, **options).data
                    assert_close(found, expected, blended=bool(options) or "10" in name)
                    if all(route.startswith("cpu: ") for route in video.decode_routes.values()):
                        np.testing.assert_array_equal(found.cpu().numpy(), expected)

    def test_a_gop_passes_through_the_decoder_once(self):
        with ff.Decoder("cuda", hardware_decode=self.mode) as decoder:
            groups = ff.gop_groups([(self.clips["h264_wide"], [15, 9, 12, 9, 10])])
            (frames,) = ff.scatter(groups, decoder.decode_groups(groups))
        self.assertEqual(painted_numbers(frames.data.cpu()), [15, 9, 12, 9, 10])
        self.assertEqual(decoder.counters.packets_decoded, 8)

    def read_mixed(self, rounds):
        random = np.random.default_rng(1)
        with ff.Decoder("cuda", 1, hardware_decode=self.mode) as decoder:
            for _ in range(rounds):
                names = random.permutation(ON_EVERY_CARD)
                wanted = [[int(random.integers(FRAMES))] for _ in names]
                groups = ff.gop_groups([(self.clips[name], ids) for name, ids in zip(names, wanted)])
                found = [painted_numbers(frames.data.cpu()) for frames in decoder.decode_groups(groups)]
                self.assertEqual(found, wanted)

    def test_device_memory_stays_flat(self):
        self.read_mixed(self.soak_rounds // 4)
        before = self.used_bytes()
        self.read_mixed(self.soak_rounds)
        self.assertLessEqual(self.used_bytes() - before, self.slack_bytes)

    def test_threads_share_a_video(self):
        video = self.video("hevc_open")
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(
                lambda n: painted_numbers(video.frames_at_indices([n]).data.cpu()), range(FRAMES)
            )
            self.assertEqual(list(found), [[n] for n in range(FRAMES)])

    @unittest.skipIf(kernel.why_missing and not REQUIRED, "the kernel is not built")
    def test_augment_applies_the_cpus_draws(self):
        every = {
            "rotate_degrees": 20,
            "translate": 0.1,
            "brightness": 0.3,
            "contrast": 0.4,
            "saturation": 0.5,
        }
        every = ff.Augment((0.6, 1), (0.8, 1.25), hue=0.1, sharpness=0.5, **every)
        cuda = {"device": "cuda", "hardware_decode": self.mode}
        for options in (
            {"augment": ff.Augment.lerobot(), "return_uint8": True},
            {"augment": every, "image_size": (200, 224), "letterbox": "top_left", "channels_last": True},
        ):
            options["delta_timestamps"] = {"cam": [-1 / 30, 0]}
            on_cpu, on_gpu, cached = (
                next(iter(ff.LeRobotDataset(self.dataset, **options, **more).to_dataloader(16, True)))["cam"]
                for more in ({}, cuda, cuda | {"cache": "64MiB"})
            )
            self.assertEqual((on_gpu.shape, on_gpu.dtype), (on_cpu.shape, on_cpu.dtype))
            self.assertTrue(on_gpu.is_contiguous() and torch.equal(on_gpu, cached))
            errors = (on_gpu.cpu().float() - on_cpu).abs() * (255 if on_cpu.is_floating_point() else 1)
            self.assertLess(errors.flatten(2).mean(2).max(), 2.5)
            self.assertTrue(self.mode != "off" or torch.equal(on_gpu.cpu(), on_cpu))

    def test_uploaded_floats_are_the_cpus_at_every_level(self):
        pictures = (np.arange(4 * 16 * 16 * 3) // 3).astype(np.uint8).reshape(4, 16, 16, 3)
        on_cpu, on_gpu = (
            next(iter(ff.Dataset.from_episodes([{"top": pictures}], fps=30, device=place).to_dataloader(4)))
            for place in ("cpu", "cuda")
        )
        self.assertEqual(len(on_cpu["top"].unique()), 256)
        self.assertTrue(torch.equal(on_gpu["top"].cpu(), on_cpu["top"]))

    def test_batches_are_the_same_with_workers_a_cache_or_blocks(self):
        def read(dataset, **options):
            pictures = {}
            for batch in dataset.to_dataloader(4, **options):
                places = {value.device for value in batch.values() if torch.is_tensor(value)}
                self.assertEqual(places, {place_of(dataset)})
                pictures |= dict(zip(batch["index"].tolist(), batch["cam"].cpu().numpy()))
            return np.stack([pictures[index] for index in range(16)])

        for size in (None, (64, 96)):
            options = {"image_size": size, "device": "cuda", "hardware_decode": self.mode}
            plain = ff.LeRobotDataset(self.dataset, **options)
            cached = ff.LeRobotDataset(self.dataset, cache="64MiB", **options)
            expected = read(plain)
            numbers = [
                code(episode, frame) for episode, length in enumerate((9, 7)) for frame in range(length)
            ]
            self.assertEqual(painted_numbers(expected), numbers)
            np.testing.assert_array_equal(read(plain, shuffle=True, num_workers=2), expected)
            np.testing.assert_array_equal(read(plain, shuffle="blocks"), expected)
            np.testing.assert_array_equal(read(cached, shuffle=True), expected)
            decoded = cached.counters.packets_decoded
            np.testing.assert_array_equal(read(cached, shuffle=True), expected)
            self.assertEqual(cached.counters.packets_decoded, decoded)


class NvdecChecks(Checks):
    mode = "require"

    def sessions(self):
        return sessions_of(self.video("h264")._engine.device)

    def test_yuv_equals_the_cpus_bit_for_bit(self):
        order = np.random.default_rng(0).permutation(FRAMES)
        for name in ON_EVERY_CARD:
            expected = [samples(frame) for frame in decode_from_start(self.clips[name])]
            video = self.video(name)
            for frame_ids in (order, *order[:, None]):
                output = _DecodedFrames()
                video._engine.read([Request(video._stream, frame_ids, output, frame_ids)])
                for frame_id in frame_ids.tolist():
                    frame, where = output.frames[frame_id], f"{name}, frame {frame_id}"
                    self.assertTrue(is_on_device(frame), where)
                    self.assertTrue(
                        samples(on_host(frame, video._engine.device)) == expected[frame_id], where
                    )

    def test_each_stream_says_its_route(self):
        for name in CLIPS:
            video = self.video(name, "auto")
            self.assertEqual(painted_numbers(video.frames_at_indices([9]).data.cpu()), [9])
            (route,) = video.decode_routes.values()
            if name in ON_EVERY_CARD:
                self.assertRegex(route, "^nvdec: ")
            elif route.startswith("cpu: "):
                with self.assertRaisesRegex(ff.FramefeedError, "cannot be decoded on the GPU"):
                    self.video(name).frames_at_indices([9])
            self.assertTrue(name != "h264_444" or route.startswith("cpu: "), route)

    def test_decoders_are_reused_across_mixed_sizes_in_changing_order(self):
        self.read_mixed(1)
        created = self.sessions().created
        self.read_mixed(10)
        self.assertEqual(self.sessions().created, created)
        self.assertLessEqual(len(self.sessions()), MAX_SESSIONS)


class TestOffOnGpu(Checks, unittest.TestCase):
    soak_rounds = 200
    slack_bytes = 32 << 20  # Leaking one picture a read would take 150 MB.

    @classmethod
    def setUpClass(cls):
        try:
            device = ff.Decoder("cuda", hardware_decode=cls.mode)._engine.device
            missing = cls.mode != "off" and device.missing_nvdec()
        except ff.FramefeedError as error:
            missing = str(error)
        if missing:
            unavailable(missing)
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, av {av.__version__}")
        super().setUpClass()

    def used_bytes(self):
        """By everything on the card, since torch does not see FFmpeg's memory."""
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return total - free

    def test_frames_are_ordered_with_the_callers_stream(self):
        square = torch.rand(8192, 8192, device="cuda")
        video, copies = self.video("h264"), []
        side = torch.cuda.Stream()
        for number in range(FRAMES):
            torch.mm(square, square)  # Holds the default stream up, so that a missing wait shows.
            with torch.cuda.stream(side):
                data = video.frames_at_indices([number]).data
                torch.mm(square, square)  # And this one, so that memory reused too early shows.
                copies.append(data.clone())
                del data
        torch.cuda.synchronize()
        self.assertEqual(painted_numbers(torch.cat(copies).cpu()), list(range(FRAMES)))

    def test_a_loaders_batches_are_whole_and_stay_so_on_a_busy_stream(self):
        square = torch.rand(8192, 8192, device="cuda")
        dataset = ff.LeRobotDataset(self.dataset, device="cuda", hardware_decode=self.mode, return_uint8=True)
        expected = torch.stack([dataset[index]["cam"] for index in range(16)]).cpu()
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            copies = []
            with torch.cuda.stream(stream):
                for batch in dataset.to_dataloader(batch_sampler=[list(range(16))] * 24):
                    copies.append(batch["cam"].clone())  # At once, so that a missing wait shows.
                    torch.mm(square, square)
                    copies.append(batch["cam"].clone())  # Late, so that memory reused too early shows.
                    batch["cam"].zero_()
            torch.cuda.synchronize()
            self.assertTrue(all(torch.equal(each.cpu(), expected) for each in copies))

    def test_an_upload_is_waited_for(self):
        device = ff.Decoder("cuda")._engine.device
        device.send(np.zeros(1 << 24, np.uint8)).done.synchronize()
        with torch.cuda.stream(_upload_streams.get()[device]):
            torch.cuda._sleep(10**9)
        self.assertEqual(int(device.receive(np.ones(1 << 24, np.uint8)).min()), 1)

    def test_uploads_do_not_queue_behind_the_trainers_kernels(self):
        device, array = ff.Decoder("cuda")._engine.device, np.ones(1 << 24, np.uint8)
        square = torch.rand(8192, 8192, device="cuda")
        device.send(array).done.synchronize()  # The first use of new memory may wait for the whole card.
        for _ in range(100):
            torch.mm(square, square)
        device.send(array).done.synchronize()
        self.assertFalse(torch.cuda.current_stream().query())
        torch.cuda.synchronize()


class TestOnGpu(NvdecChecks, TestOffOnGpu):
    pass


class TestOffOnStandIn(Checks, unittest.TestCase):
    soak_rounds = 8
    slack_bytes = 0

    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(stand_in_gpu())
        super().setUpClass()

    def used_bytes(self):
        gc.collect()
        return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)


@unittest.skipUnless(HAS_NVDEC, "this av is too old for NVDEC")
class TestOnStandIn(NvdecChecks, TestOffOnStandIn):
    pass


if __name__ == "__main__":
    unittest.main(verbosity=2)
