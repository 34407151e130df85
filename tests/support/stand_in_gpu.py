"""A stand-in for a GPU, so that all but the CUDA calls themselves run on a CPU.

Tensors lie on the CPU. Its "NVDEC" is the software decoder, whose pictures are repacked as NV12 or P010
and exported by PyAV's own DLPack code. It has the gaps of an H100, and a minimum size. A copy on a stream
other than the default one leaves garbage until somebody waits for its event, so a missing wait shows.
"""

import itertools
import os
import threading
from collections import deque
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar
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


class _Stream:
    def __init__(self, place=None):
        self.copies, self.waited_for, self._lock = deque(), set(), threading.Lock()

    def record_event(self):
        with self._lock:
            self.copies.append(event := SimpleNamespace(stream=self, is_done=False))
        return event

    def wait_event(self, event):
        with event.stream._lock:
            while not event.is_done:
                work = event.stream.copies.popleft()
                work.is_done = True
                if hasattr(work, "target"):
                    work.target[...] = work.source

    def wait_stream(self, other):
        self.waited_for.add(other)


class _Cuda(threading.local):
    """As much of torch.cuda as `Device` uses. Each thread has its current stream."""

    Stream = _Stream
    default = current = _Stream()
    uploads: ClassVar = deque(maxlen=4096)
    """The thread, the stream, the type and the size of each recent copy."""
    recorded: ClassVar = deque(maxlen=4096)
    """The address and the stream of each recent `record_stream`."""

    def device(self, place):
        return nullcontext()

    def default_stream(self, place):
        return self.default

    def current_stream(self, place):
        return self.current

    @contextmanager
    def stream(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer


class _Pinned:
    def __init__(self, tensor):
        self._tensor, self.numpy = tensor, tensor.numpy

    def to(self, place, *, non_blocking):
        cuda, source = StandIn.cuda, self.numpy()
        assert non_blocking
        cuda.uploads.append((threading.current_thread(), cuda.current, source.dtype, source.size))
        if cuda.current is cuda.default:
            return self._tensor
        target = torch.ones_like(self._tensor)
        cuda.current.copies.append(SimpleNamespace(source=source, target=target.numpy()))
        return target


def _record_stream(tensor, stream):
    StandIn.cuda.recorded.append((tensor.data_ptr(), stream))


@dataclass(frozen=True)
class StandIn(device_module.Device):
    owner_pid: int = 0
    missing: str | None = None
    flaw: int = 0
    """Bits to flip in each luma sample that its decoder gives."""

    cuda = _Cuda()

    def working(self, stream=None):
        assert os.getpid() == self.owner_pid, "another process touched the GPU"
        return super().working(stream)

    def _pinned(self, count, dtype):
        return _Pinned(torch.empty(count, dtype=dtype))

    def missing_nvdec(self):
        return self.missing if HAS_NVDEC else super().missing_nvdec()

    def decoder_context(self, codec):
        with self.working():
            return _Context(codec, self.flaw)


@contextmanager
def as_the_gpu(device):
    """Within this, device="cuda" means that device."""
    device.cuda.uploads.clear()
    device.cuda.recorded.clear()
    with (
        mock.patch.object(device_module, "find_device", return_value=device),
        mock.patch.object(torch.Tensor, "record_stream", _record_stream, create=True),
    ):
        yield device


def stand_in_gpu(**faults):
    """Within this, device="cuda" means a new stand-in, which has no decoders yet."""
    return as_the_gpu(StandIn(torch.device("cpu"), f"stand-in {next(_serial)}", os.getpid(), **faults))


def short_gops_on_nvdec():
    """Within this, "auto" takes NVDEC for the short GOPs of small clips too."""
    return mock.patch("framefeed.gpu.backend.MIN_NVDEC_GOP", 1)


def assert_close(found, expected, *, blended):
    """The tolerances of docs/reference/gpu.md, in 8-bit levels. `blended` is for filtered chroma."""
    found, expected = found.cpu().numpy(), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    level = {"uint8": 1, "uint16": 257, "float32": 1 / 255}[found.dtype.name]
    error = np.abs(found.astype(np.float64) - expected) / level
    assert error.mean() <= 2, error.mean()
    assert error.max() <= (40 if blended else 3.5), error.max()
