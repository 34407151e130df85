"""A mock of NVIDIA's driver, on which FFmpeg's real NVDEC code and PyAV's real export run with no card.

Its decoder looks each picture's data up among those of the videos that it was taught, and gives what the CPU
made of them. So the order, cropping, layout and lifetime of pictures are FFmpeg's own. No process can unload
a driver, so only test_gpu_driver.py's child loads it.
"""

import ctypes
import itertools
import os
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import av
import numpy as np
import torch

from framefeed.gpu import device as device_module
from framefeed.gpu import yuv
from support.media import decode_from_start
from support.stand_in_gpu import StandIn, as_the_gpu, samples_of, short_gops_on_nvdec

_FIND = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 3, *[ctypes.c_uint] * 4)
_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_serial = itertools.count()


class Driver:
    """The C variables of the mock that `LD_LIBRARY_PATH` leads to, by name."""

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")
        self._pictures, self._surfaces, self._keyframes = [], {}, {}
        self._find = _FIND(self._surface)
        ctypes.c_void_p.in_dll(self._library, "find_picture").value = ctypes.cast(
            self._find, ctypes.c_void_p
        ).value

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self._library, name).value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self._library, name).value = value

    def teach(self, path):
        """A video with one picture in each packet."""
        frames = {frame.pts: frame for frame in decode_from_start(path)}
        with av.open(str(path)) as container:
            for packet in container.demux(video=0):
                if packet.is_keyframe:
                    keyframe = bytes(packet)
                if packet.size:
                    self._pictures.append((keyframe, bytes(packet), frames[packet.pts]))
        return path

    def _surface(self, decoder, address, length, pitch, height, bits):
        """Pictures of two GOPs can have the same data, so each decoder's last keyframe tells them apart."""
        slices = ctypes.string_at(address, length).split(b"\0\0\1")
        for number, (keyframe, packet, frame) in enumerate(self._pictures):
            last = self._keyframes.get(decoder)
            is_due = keyframe == packet or (last and all(each in keyframe for each in last))
            if is_due and 0 <= height - frame.height < 64 and all(each in packet for each in slices):
                self._keyframes[decoder] = slices if keyframe == packet else last
                if number not in self._surfaces:
                    self._surfaces.setdefault(number, _new_surface(frame, pitch, height, bits))
                return self._surfaces[number].ctypes.data
        return None


def _new_surface(frame, pitch, height, bits):
    """NV12, or its like with the samples in the high bits of 16."""
    dtype, shift = (np.uint8, 0) if bits == 8 else (np.uint16, 16 - bits)
    y, u, v = (samples_of(plane, dtype) << shift for plane in frame.planes)
    surface = np.zeros((2 * height, pitch), np.uint8).view(dtype)
    surface[: len(y), : frame.width] = y
    surface[height : height + len(u), : frame.width] = np.stack([u, v], 2).reshape(len(u), -1)
    return surface


@dataclass(frozen=True)
class _OnMock(StandIn):
    missing_nvdec = device_module.Device.missing_nvdec
    decoder_context = device_module.Device.decoder_context


def _as_host_tensor(capsule):
    """The mock's device memory is the host's, so only the capsule's word for its place must change."""
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    place = ctypes.c_int.from_address(tensor + ctypes.sizeof(ctypes.c_void_p))
    assert place.value == _DLPACK_CUDA
    place.value = _DLPACK_CPU
    return torch.from_dlpack(capsule)


@contextmanager
def mock_gpu():
    """Within this, device="cuda" means a new card on the mock, which has no decoders yet."""
    device = _OnMock(torch.device("cpu", 0), f"mock {next(_serial)}", os.getpid())
    with as_the_gpu(device), short_gops_on_nvdec(), mock.patch.object(yuv, "from_dlpack", _as_host_tensor):
        yield device
