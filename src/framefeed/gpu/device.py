"""The one owner of CUDA: finding a device, ordering work on it, uploads, and FFmpeg's use of it."""

import ctypes
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, cast

import av
import numpy as np
import torch
from av.codec.hwaccel import HWAccel, hwdevices_available
from numpy.typing import NDArray

from framefeed.errors import BadValueError, UnavailableError
from framefeed.pixels.levels import Levels
from framefeed.pixels.picture import AV_MAJOR
from framefeed.process import ProcessLocal

# Earlier versions cannot hand a decoded frame over on the device.
MIN_AV_MAJOR = 18

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NVDEC = "nvcuvid.dll" if sys.platform == "win32" else "libnvcuvid.so.1"
_upload_streams: "ProcessLocal[dict[Device, torch.cuda.Stream]]" = ProcessLocal(dict)


@dataclass(frozen=True)
class Upload:
    """An array on its way to the device. Only `Device.receive` may touch its tensor."""

    tensor: torch.Tensor
    done: torch.cuda.Event
    is_levels: bool


# Note [Two streams]
# What the CPU has made is copied on a stream of our own, so the copy runs beside the trainer's kernels. Each
# copy has an event, since a wait for the stream would also be a wait for later batches. torch gives a dropped
# tensor's memory back to the stream that it was made on, so `record_stream` must name the caller's.
# FFmpeg copies each of NVDEC's pictures on CUDA's default stream, and PyAV offers no other. Their conversion
# goes there too, from whichever thread. That alone orders FFmpeg's copy, our reading of it, and FFmpeg's
# reuse of the memory. A caller on another stream is made to wait when a tensor is handed over.
@dataclass(frozen=True)
class Device:
    """A CUDA device. Thread-safe. Pickling it, and unpickling it, touch no GPU."""

    place: torch.device
    model: str
    cuda: ClassVar[Any] = torch.cuda

    @contextmanager
    def working(self, stream: "torch.cuda.Stream | None" = None) -> Iterator[None]:
        """Put this thread's torch calls on that stream, or on the default one. See Note [Two streams]."""
        # A new thread's current device is GPU 0, where leaving the stream's block would make a context.
        with self.cuda.device(self.place), self.cuda.stream(stream or self.cuda.default_stream(self.place)):
            yield

    def send(self, value: Any) -> Any:
        """Begin to upload an array, or those in a list. Their memory is free on return."""
        if type(value) is list:
            return [self.send(each) for each in value]
        array = value.array if isinstance(value, Levels) else value
        if not isinstance(array, np.ndarray):
            return value
        if self not in (streams := _upload_streams.get()):
            self.check_usable()
            streams.setdefault(self, self.cuda.Stream(self.place))
        with self.working(stream := streams[self]):
            # Autograd restricts in-place changes to the views that a split makes.
            tensor = self.upload([array])[0].detach()
            return Upload(tensor, stream.record_event(), isinstance(value, Levels))

    def receive(self, value: Any) -> Any:
        """An array, an `Upload` or a tensor made while `working`, as a tensor for this thread's stream.

        The tensor is safe to use and to drop there. The thread itself does not wait.
        """
        value, theirs = self.send(value), self.cuda.current_stream(self.place)
        if isinstance(value, Upload):
            theirs.wait_event(value.done)
            value.tensor.record_stream(theirs)
            return as_unit_floats(value.tensor) if value.is_levels else value.tensor
        is_ours = isinstance(value, torch.Tensor) and value.device.type == self.place.type
        if is_ours and theirs != (ours := self.cuda.default_stream(self.place)):
            theirs.wait_stream(ours)
            value.record_stream(theirs)
        return value

    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[torch.Tensor]:
        """Copy arrays of one type in a single transfer, without waiting for it. Call while `working`.

        The arrays are free on return. torch keeps the pinned memory until the transfer has run.
        """
        dtype = torch.from_numpy(np.empty(0, arrays[0].dtype.newbyteorder("="))).dtype
        sizes = [math.prod(array.shape) for array in arrays]
        staging = self._pinned(sum(sizes), dtype)
        flat, begin = staging.numpy(), 0
        for array, size in zip(arrays, sizes):
            flat[begin : begin + size].reshape(array.shape)[...] = array
            begin += size
        parts = staging.to(self.place, non_blocking=True).split_with_sizes(sizes)
        return [part.view(array.shape) for part, array in zip(parts, arrays)]

    def _pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)

    def check_usable(self) -> None:
        """Raise if this process must not use CUDA, or cannot."""
        if torch.utils.data.get_worker_info() is not None:
            raise BadValueError(
                "A DataLoader worker must not use the GPU. Use dataset.to_dataloader(), which needs no "
                'workers, or num_workers=0, or device="cpu".'
            )
        try:
            with self.working():
                self.wake()
        except RuntimeError as error:
            raise UnavailableError(
                f"{self.place} cannot be used in this process: {str(error).partition(chr(10))[0]}. "
                'If it was forked, start it with "spawn", or pass device="cpu".'
            ) from None

    def wake(self) -> None:
        """Make torch's CUDA context current on this thread, which takes a real kernel."""
        torch.ones(1, device=self.place)

    def missing_nvdec(self) -> str | None:
        """Why nothing at all can be decoded in hardware here."""
        if AV_MAJOR < MIN_AV_MAJOR:
            return f"av {av.__version__} is too old for NVDEC, which needs av {MIN_AV_MAJOR}"
        if "cuda" not in hwdevices_available():
            return "the FFmpeg in this av was built without CUDA, unlike that in av's wheels"
        if not _loads(_NVDEC):
            return f"{_NVDEC} does not load; a container needs the video driver capability"
        return None

    def decoder_context(self, codec: str) -> av.VideoCodecContext:
        """An unopened decoder that leaves its pictures on the device, in torch's CUDA context."""
        hwaccel = HWAccel(
            "cuda",
            device=str(self.place.index),
            # Where NVDEC refuses a stream, FFmpeg then gives CPU pictures. That tells it from damage.
            allow_software_fallback=True,
            is_hw_owned=True,
            # PyAV would turn primary_ctx on, which fails once torch has set that context up.
            options={"primary_ctx": "0", "current_ctx": "1"},
        )
        with self.working():
            self.wake()
            return cast(av.VideoCodecContext, av.CodecContext.create(codec, "r", hwaccel=hwaccel))


def as_unit_floats(levels: torch.Tensor) -> torch.Tensor:
    """The CPU's very floats. CUDA divides by a plain number through its reciprocal, which can differ."""
    return levels / levels.new_full((), 255, dtype=torch.float32)


@cache
def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def find_device(index: int | None, hardware_decode: str) -> Device:
    """The GPU with that number, or torch's current one. Says what is missing if there is none."""
    if torch.version.cuda is None:
        raise _unavailable(f"torch {torch.__version__} was built without CUDA", "Install a CUDA build of it")
    if not torch.cuda.is_available():
        if not _loads(_DRIVER):
            raise _unavailable(
                f"there is no NVIDIA driver ({_DRIVER} does not load)",
                "Install one, give the container access to the GPUs",
            )
        raise _unavailable(
            f"torch finds no GPU that it can use with CUDA {torch.version.cuda}",
            "Check nvidia-smi, CUDA_VISIBLE_DEVICES and the driver's version",
        )
    if index is not None and index >= (count := torch.cuda.device_count()):
        raise _unavailable(f"there is no GPU {index}", f"Choose a number below {count}")
    if hardware_decode == "require" and AV_MAJOR < MIN_AV_MAJOR:
        raise _unavailable(
            f"av {av.__version__} is too old to decode on it",
            f'Install av>={MIN_AV_MAJOR}, pass hardware_decode="auto" to decode on the CPU',
        )
    try:
        index = torch.cuda.current_device() if index is None else index
        return Device(torch.device("cuda", index), torch.cuda.get_device_name(index))
    except RuntimeError as error:
        raise _unavailable(str(error).partition("\n")[0], "Mend that") from None


def _unavailable(cause: str, remedy: str) -> UnavailableError:
    return UnavailableError(f'The GPU cannot be used: {cause}. {remedy}, or pass device="cpu".')
