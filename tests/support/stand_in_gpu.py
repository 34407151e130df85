"""A stand-in for a GPU, so that all but the CUDA calls themselves run on a CPU.

Tensors lie on the CPU. Its "NVDEC" is the software decoder, whose pictures are repacked as NV12 or P010
and exported by PyAV's own DLPack code. It has the gaps of an H100, and a minimum size.
"""

import itertools
import os
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import av
import numpy as np
import torch

from framefeed.gpu import device as device_module

SUPPORTED = {"h264": (8,), "hevc": (8, 10, 12), "vp9": (8, 10)}
MIN_SIDE = 48
HAS_NVDEC = device_module.AV_MAJOR >= device_module.MIN_AV_MAJOR
"""Without it, every stream takes the route of hardware_decode="off"."""
_serial = itertools.count()


def samples_of(plane, dtype, per_pixel=1):
    return np.ndarray(
        (plane.height, plane.width * per_pixel), dtype, plane, 0, (plane.line_size, dtype().itemsize)
    )


class _Plane:
    """Like a plane on the device, it has no buffer and refuses a stream."""

    def __init__(self, plane):
        self._plane = plane

    def __dlpack__(self):
        return self._plane.__dlpack__()


def _surface(frame, flaw):
    bits = frame.format.components[0].bits
    dtype, shift = (np.uint8, 0) if bits == 8 else (np.uint16, 16 - bits)
    packed = av.VideoFrame(frame.width, frame.height, {8: "nv12", 10: "p010le", 12: "p016le"}[bits])
    y, u, v = (samples_of(plane, dtype) << shift for plane in frame.planes)
    samples_of(packed.planes[0], dtype)[...] = y ^ flaw
    samples_of(packed.planes[1], dtype, 2)[...] = np.stack([u, v], 2).reshape(len(u), -1)
    kept = ("width", "height", "pts", "is_corrupt", "colorspace", "color_range", "interlaced_frame")
    return SimpleNamespace(
        format=SimpleNamespace(name="cuda"),
        sw_format=packed.format,
        planes=[_Plane(plane) for plane in packed.planes],
        **{name: getattr(frame, name) for name in kept},
    )


class _Context:
    def __init__(self, codec, flaw):
        # FFmpeg's "av1" decoder has no software path, so it fails here as it does on an H100.
        vars(self).update(real=av.CodecContext.create(codec, "r"), depths=SUPPORTED.get(codec, ()), flaw=flaw)

    def __getattr__(self, name):
        return getattr(self.real, name)

    def __setattr__(self, name, value):
        setattr(self.real, name, value)

    def decode(self, packet):
        return [_surface(f, self.flaw) if self._takes(f) else f for f in self.real.decode(packet)]

    def _takes(self, frame):
        return (
            "420p" in frame.format.name
            and frame.format.components[0].bits in self.depths
            and min(frame.width, frame.height) >= MIN_SIDE
        )


@dataclass(frozen=True)
class StandIn(device_module.Device):
    owner_pid: int = 0
    missing: str | None = None
    flaw: int = 0
    """Bits to flip in each luma sample that its decoder gives."""

    def working(self):
        assert os.getpid() == self.owner_pid, "another process touched the GPU"
        return nullcontext()

    def hand_over(self, tensor):
        tensor.handed_over = True
        return tensor

    def _pinned(self, count, dtype):
        return torch.empty(count, dtype=dtype)

    def missing_nvdec(self):
        return self.missing if HAS_NVDEC else "this av is too old"

    def decoder_context(self, codec):
        with self.working():
            return _Context(codec, self.flaw)


@contextmanager
def stand_in_gpu(**faults):
    """Within this, device="cuda" means a new stand-in, which has no decoders yet."""
    device = StandIn(torch.device("cpu"), f"stand-in {next(_serial)}", os.getpid(), **faults)
    with mock.patch.object(device_module, "find_device", return_value=device):
        yield device


def assert_close(found, expected, *, blended):
    """The tolerances of docs/reference/gpu.md, in 8-bit levels. `blended` is for filtered chroma."""
    found, expected = found.cpu().numpy(), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    level = {"uint8": 1, "uint16": 257, "float32": 1 / 255}[found.dtype.name]
    error = np.abs(found.astype(np.float64) - expected) / level
    assert error.mean() <= 2, error.mean()
    assert error.max() <= (40 if blended else 3.5), error.max()
