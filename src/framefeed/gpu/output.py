"""Outputs on a device. NVDEC's pictures are gathered by kind, and then converted and scattered together."""

import threading
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from framefeed.gpu.augment import augmented
from framefeed.gpu.colour import converted, converted_on, converted_size, convertible
from framefeed.gpu.device import Device, as_unit_floats
from framefeed.gpu.yuv import YuvFormat, on_host, yuv_planes
from framefeed.pixels import kernel
from framefeed.pixels.augmented import check_kind, plan_programs
from framefeed.pixels.convert import PixelFormat, Size, convert
from framefeed.pixels.draws import Draws
from framefeed.pixels.levels import LevelsOutput
from framefeed.pixels.output import OutputBuffer, check_same_kind
from framefeed.pixels.picture import Orientation, Picture
from framefeed.process import ProcessLocal

if TYPE_CHECKING:
    from framefeed.pixels._kernel import Job

# Conversion takes about 50 bytes a pixel while it runs. So it runs on this many at most, and one at a time.
CHUNK_PIXELS = 1 << 22
_converting = ProcessLocal(threading.Lock)


class DeviceOutput(OutputBuffer):
    """Blocks are tensors on a device. Each picture is converted by the converter that `pixels` names.

    A stream on the `nvdec` route gets a shallow copy, with other `pixels` and the same blocks.
    """

    def __init__(self, on_host: LevelsOutput, device: Device, draws: Draws | None) -> None:
        super().__init__(on_host.wanted, on_host.block_len)
        self._device, self._on_host = device, on_host
        self._on_device = TensorOutput(converted_on(device, self.wanted), self.block_len, device, draws)
        self._device_places: dict[int, set[int]] = defaultdict(set)
        """By block, the frames that the GPU converts."""

    def join(self, first: "DeviceOutput") -> None:
        self._on_host.join(first._on_host)
        self._on_device.join(first._on_device)
        self._device_places = first._device_places

    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        kernel.render(self.begin_put(picture, orientation, slots))

    def begin_put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> "list[Job]":
        if not self.pixels.converter or self.pixels.content == "depth":
            picture = picture if isinstance(picture, np.ndarray) else on_host(picture, self._device)
            return self._on_host.begin_put(picture, orientation, slots)
        for slot in slots:
            self._device_places[slot // self.block_len].add(slot % self.block_len)
        return self._on_device.begin_put(picture, orientation, slots)

    def take(self, block: int) -> Any:
        receive = self._device.receive
        if not (places := self._device_places.pop(block, None)):
            return receive(self._on_host.take(block))
        converted = receive(self._on_device.take(block))
        if len(places) == self.block_len:
            return converted
        uploaded = receive(self._on_host.take(block))
        check_same_kind((*converted.shape[1:],), converted.dtype, (*uploaded.shape[1:],), uploaded.dtype)
        is_converted = receive(np.isin(np.arange(self.block_len), list(places)))
        return torch.where(is_converted[:, None, None, None], converted, uploaded)


class _Kind(NamedTuple):
    """What pictures must share to be converted together."""

    stored: YuvFormat | None
    """None for planes that were converted earlier, or that only the CPU can convert."""
    size: Size
    channels: int
    dtype: np.dtype[Any]
    orientation: Orientation

    @property
    def upright_size(self) -> Size:
        return self.size[::-1] if self.orientation.transpose else self.size

    @property
    def cost(self) -> int:
        height, width = max(self.size, self.stored.size if self.stored else (0, 0), key=np.prod)
        return height * width


class _Waiting(NamedTuple):
    planes: list[torch.Tensor]
    slots: list[int]


class TensorOutput(OutputBuffer):
    """The GPU converts colour pictures into blocks on its default stream. Nothing here waits for it."""

    def __init__(
        self, pixels: PixelFormat, block_len: int, device: Device, draws: Draws | None = None
    ) -> None:
        super().__init__(pixels, block_len)
        self._device, self._draws = device, draws
        self._forms: dict[int, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        """The shape and type of each block's frames."""
        self._blocks: dict[int, torch.Tensor] = {}
        self._waiting: dict[_Kind, list[_Waiting]] = defaultdict(list)
        self._waiting_pixels = 0
        self._lock = threading.Lock()
        self._joined: list[TensorOutput] = []

    def join(self, first: "TensorOutput") -> None:
        self._forms, self._blocks, self._lock = first._forms, first._blocks, first._lock
        first._joined.append(self)

    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        with self._device.working():
            kind, planes = self._on_device(picture, orientation)
            if self._draws:
                check_kind(self.wanted, kind.channels, kind.dtype, kind.size)
            shape = self.wanted.frame_shape(kind.channels, kind.upright_size)
            form = shape, np.dtype(np.float32) if self.pixels.to_float else kind.dtype
            with self._lock:
                for slot in slots:
                    check_same_kind(*self._forms.setdefault(slot // self.block_len, form), *form)
                self._waiting[kind].append(_Waiting(planes, slots))
                self._waiting_pixels += kind.cost
                if self._waiting_pixels >= CHUNK_PIXELS:
                    self._flush()

    def take(self, block: int) -> torch.Tensor:
        with self._device.working(), self._lock:
            for output in (self, *self._joined):
                output._flush()
            tensor, (_, dtype) = self._blocks.pop(block), self._forms.pop(block)
        return tensor.view(torch.uint16) if dtype == np.uint16 else tensor

    def _on_device(self, picture: Picture, orientation: Orientation) -> tuple[_Kind, list[torch.Tensor]]:
        wanted, device = self.pixels, self._device
        turn = wanted.turn(orientation)
        if not isinstance(picture, np.ndarray):
            if stored := convertible(picture, wanted, orientation):
                size = converted_size(stored.size, wanted, orientation)
                dtype = np.dtype(np.uint16 if wanted.content == "deep" else np.uint8)
                return _Kind(stored, size, 3, dtype, turn), yuv_planes(picture, stored.bits, device)
            picture = on_host(picture, device)
        planes = np.asarray(convert(picture, wanted, orientation))
        channels, height, width = planes.shape
        # torch has few kernels for uint16, so such values travel as int16.
        signed = planes.view(np.int16) if planes.dtype == np.uint16 else planes
        return _Kind(None, (height, width), channels, planes.dtype, turn), device.upload([signed])

    def _flush(self) -> None:
        waiting, self._waiting, self._waiting_pixels = self._waiting, defaultdict(list), 0
        # A block made in the caller's inference mode could not be written to by a decode thread.
        with _converting.get(), torch.inference_mode(False):
            for kind, pictures in waiting.items():
                frames, slots = self._upright(kind, pictures), [each.slots for each in pictures]
                if self._draws:
                    self._scatter_augmented(kind, frames, slots, self._draws)
                else:
                    self._scatter(self._framed(frames), slots)

    def _upright(self, kind: _Kind, pictures: list[_Waiting]) -> torch.Tensor:
        wanted = self.pixels
        frames = torch.stack([picture.planes[0] for picture in pictures])
        if kind.stored:
            chroma = torch.stack([plane for picture in pictures for plane in picture.planes[1:]])
            chroma = chroma.view(len(pictures), 2, *chroma.shape[1:])
            frames = converted(frames[:, None], chroma, kind.stored, wanted, kind.orientation)
        if kind.orientation.transpose:
            frames = frames.transpose(2, 3)
        flips = {1: wanted.bgr, 2: kind.orientation.flip_rows, 3: kind.orientation.flip_columns}
        if axes := [axis for axis, flipped in flips.items() if flipped]:
            frames = frames.flip(axes)
        return frames

    def _framed(self, frames: torch.Tensor) -> torch.Tensor:
        wanted, (height, width) = self.wanted, frames.shape[2:]
        frames = as_unit_floats(frames) if wanted.to_float else frames
        if wanted.size and wanted.size != (height, width):
            top, left = wanted.corner((height, width))
            inner, frames = frames, frames.new_zeros((*frames.shape[:2], *wanted.size))
            frames[..., top : top + height, left : left + width] = inner
        return frames.permute(0, 2, 3, 1) if wanted.channels_last else frames

    def _scatter_augmented(
        self, kind: _Kind, frames: torch.Tensor, slots: list[list[int]], draws: Draws
    ) -> None:
        size, programs = plan_programs(self.wanted, draws, tuple(frames.shape[1:]), kind.dtype, False)
        pairs = [(row, slot) for row, each in enumerate(slots) for slot in each]
        step = max(1, CHUNK_PIXELS // (size[0] * size[1]))
        for begin in range(0, len(pairs), step):
            rows, part = zip(*pairs[begin : begin + step])
            chosen = programs[np.array(part) // draws.window_len]
            done = augmented([frames[row] for row in rows], chosen, size, self._device)
            self._scatter(self._framed(done), [[slot] for slot in part])

    def _scatter(self, frames: torch.Tensor, slots: list[list[int]]) -> None:
        moves: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for row, each in enumerate(slots):
            for slot in each:
                number, position = divmod(slot, self.block_len)
                moves[number].append((row, position))
        for number, pairs in moves.items():
            if number not in self._blocks:
                self._blocks[number] = frames.new_empty((self.block_len, *frames.shape[1:]))
            block = self._blocks[number]
            if len(pairs) == 1:
                block[pairs[0][1]] = frames[pairs[0][0]]
                continue
            rows, positions = self._device.upload(list(np.array(pairs, np.int64).T))
            # In steps, so that many duplicates need no more room than the pictures themselves.
            step = max(1, 3 * CHUNK_PIXELS // frames[0].numel())
            for begin in range(0, len(pairs), step):
                part = slice(begin, begin + step)
                block.index_copy_(0, positions[part], frames.index_select(0, rows[part]))
