"""Frame-exact access to one video."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, checked_indices, seconds, whole_number
from framefeed.codecs.stream import nearest_unsorted, seconds_to_ns
from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.errors import BadValueError
from framefeed.pixels.convert import PixelFormat, Size
from framefeed.process import ProcessLocal
from framefeed.storage.formats import open_file
from framefeed.storage.given import FileObject, Given, open_given
from framefeed.storage.source import Access, ByteSpan, Location, Source
from framefeed.video.frames import Frames, no_frames, pixel_format
from framefeed.video.indexes import cached_stream, open_stream
from framefeed.video.sequential import SequentialReader
from framefeed.video.stream import TimedStream, with_current


class Video:
    """One video stream, read by frame number or by time.

    Frame n is the nth picture that a decode from the start shows. A `Video` is thread-safe, survives a
    fork, pickles, and holds no file open. The caller owns every array that it returns.

    Args:
        source: A path, a URL, a `ByteSpan` of a larger object, a file's bytes, or a seekable file. That must
            stay open while it is read, and survives a fork only if `open()` or `BytesIO` made it.
        stream_index: Which of the container's streams to read. The default is the largest that has more
            than one frame.
        rotate: Whether to apply the rotation and mirroring that the container asks for.
        decode_parallelism: The most decodes at once. The default is this process's share of the cores.
        storage_options: Credentials and settings for a remote source.
        device: "cpu" gives NumPy arrays. "cuda", "cuda:N" or such a `torch.device` gives tensors there.
        hardware_decode: On a GPU, "auto" uses NVDEC for long GOPs that it can decode, "require" uses it for
            every stream or raises, and "off" decodes on the CPU.

    Raises:
        OSError: The source is missing or cannot be read.
        ValueError: It is not a video that framefeed reads, or an argument is wrong.
        RuntimeError: The GPU cannot be used.
    """

    def __init__(
        self,
        source: Location | Given,
        *,
        stream_index: int | None = None,
        rotate: bool = True,
        decode_parallelism: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        device: Any = "cpu",
        hardware_decode: str = "auto",
    ) -> None:
        engine = Engine(decode_parallelism, Counters(), device, hardware_decode)
        if stream_index is not None:
            stream_index = whole_number("stream_index", stream_index, 0)
        if isinstance(source, str | os.PathLike | ByteSpan):
            file = open_file(source, Access(engine.counters, storage_options), "a video")
        else:
            file = open_given(source, engine.counters)
        self._attach(open_stream(file, stream_index), engine, rotate, not isinstance(file, FileObject))

    @classmethod
    def _of_stream(cls, stream: TimedStream, engine: Engine) -> Self:
        video = cls.__new__(cls)
        video._attach(stream, engine, True, True)
        return video

    def _attach(self, stream: TimedStream, engine: Engine, rotate: bool, reads_ahead: bool) -> None:
        self._known = stream
        self._engine = engine
        self._rotate = rotate
        self._reader = ProcessLocal(partial(SequentialReader, engine, reads_ahead))

    @property
    def _stream(self) -> TimedStream:
        self._known = stream = self._known.current()
        return stream

    @property
    def counters(self) -> Counters:
        """The packets decoded and the bytes read so far."""
        return self._engine.counters

    @property
    def decode_routes(self) -> Mapping[str, str]:
        """On a GPU, the route that each stream read so far took, and why."""
        return self._engine.decode_routes

    @property
    def timestamps_ns(self) -> IntArray:
        """When each frame shows, on the container's clock. Read-only."""
        return _read_only(self._stream.times_ns)

    @property
    def keyframes(self) -> IntArray:
        """The first frame of each GOP. Read-only."""
        return _read_only(self._stream.keyframes())

    def __len__(self) -> int:
        """The number of frames."""
        return len(self._stream)

    def __repr__(self) -> str:
        return f"Video({self._stream.name!r}, {len(self)} frames)"

    def frames_at_indices(
        self,
        indices: Iterable[int],
        image_size: tuple[int, int] | None = None,
        *,
        letterbox: bool = False,
        dtype: Any = "uint8",
    ) -> Frames:
        """Decode frames by their numbers.

        Args:
            indices: Frame numbers in any order, with any duplicates. Negative ones count from the end.
            image_size: The (height, width) to resize to. The default is the stored size.
            letterbox: Whether to keep the aspect ratio, and pad to `image_size` in black. True centres the
                picture, and "top_left" puts the padding above it and to its left.
            dtype: "uint8", or "uint16" to keep more than 8 bits: RGB scaled to 65535, or one channel of a
                grey stream's own values.

        Returns:
            One frame for each number, in the order of the numbers.

        Raises:
            IndexError: The video has no such frame.
            ValueError: A frame cannot be decoded, or frames of different sizes need `image_size`.
        """
        asked = list(indices) if isinstance(indices, Iterator) else indices
        pixels = pixel_format(image_size, letterbox, dtype, rotate=self._rotate)
        return self._read(lambda stream: checked_indices(asked, len(stream), stream.name, "frame"), pixels)

    def _read(self, choose: Callable[[TimedStream], IntArray], pixels: PixelFormat) -> Frames:
        def read(streams: list[TimedStream]) -> Frames:
            (stream,) = streams
            if not len(frame_ids := choose(stream)):
                return no_frames(pixels, self._engine)
            data = self._reader.get().read(stream, frame_ids, pixels)
            return Frames(data, frame_ids, stream.times_ns[frame_ids])

        return with_current([self._stream], read)

    def frames_at_times(
        self,
        times_s: Iterable[float],
        tolerance_s: float = 0.02,
        image_size: tuple[int, int] | None = None,
        *,
        letterbox: bool = False,
        dtype: Any = "uint8",
    ) -> Frames:
        """Decode the frame that is nearest to each time.

        Args:
            times_s: Times in seconds, on the clock of `timestamps_ns`, in any order.
            tolerance_s: How far a frame may lie from its time.
            image_size: The (height, width) to resize to. The default is the stored size.
            letterbox: Whether to keep the aspect ratio, and pad to `image_size` in black. True centres the
                picture, and "top_left" puts the padding above it and to its left.
            dtype: "uint8", or "uint16" to keep more than 8 bits: RGB scaled to 65535, or one channel of a
                grey stream's own values.

        Returns:
            One frame for each time, in the order of the times.

        Raises:
            ValueError: No frame lies within the tolerance of a time, or a frame cannot be decoded.
        """
        seconds("tolerance_s", tolerance_s)
        try:
            times = np.fromiter(times_s, np.float64)
        except (TypeError, ValueError):
            raise BadValueError(f"{self._stream.name}: times_s must be a flat sequence of seconds.") from None
        pixels = pixel_format(image_size, letterbox, dtype, rotate=self._rotate)
        return self._read(partial(self._frames_near, times, tolerance_s), pixels)

    @staticmethod
    def _frames_near(times: NDArray[np.float64], tolerance_s: float, stream: TimedStream) -> IntArray:
        times_ns = stream.times_ns
        wanted_ns = seconds_to_ns(times)
        frame_ids = nearest_unsorted(times_ns, wanted_ns)
        # The slack covers the rounding of both sides to nanoseconds, and of a large time to a float.
        slack_s = 1e-9 + np.spacing(np.abs(wanted_ns) / 1e9)
        near = (np.abs(times_ns[frame_ids] - wanted_ns) / 1e9 <= tolerance_s + slack_s) & np.isfinite(times)
        if not near.all():
            bad = int(near.argmin())
            raise BadValueError(
                f"{stream.name}: no frame lies within {tolerance_s} s of {times[bad]} s. "
                f"The nearest is frame {frame_ids[bad]}, at {times_ns[frame_ids[bad]] / 1e9} s.",
                kind="no_frame_at_time",
                file=stream.name,
                remedy="Raise tolerance_s, or choose from timestamps_ns.",
            )
        return frame_ids


def _read_only(array: IntArray) -> IntArray:
    view = array.view()
    view.flags.writeable = False
    return view


def _whole_gops(starts: IntArray, stop: int, block_rows: int) -> Iterator[IntArray]:
    """The rows from the first of `starts` to `stop`, in blocks that are cut at those starts alone."""
    edges, at = np.append(starts, stop), 0
    while at < len(starts):
        after = max(at + 1, int(edges.searchsorted(edges[at] + block_rows, "right")) - 1)
        yield np.arange(edges[at], edges[after])
        at = after


def video_part(file: Source, part: int, parts: int, size: Size | None, block_rows: int) -> Iterator[Frames]:
    """The blocks of one of `parts` about equal parts, decoded on one core. No two parts share a GOP."""
    video = Video._of_stream(cached_stream(file), Engine(1, Counters()))
    edges = np.append(video.keyframes, len(video))
    first, stop = edges.searchsorted([len(video) * part // parts, len(video) * (part + 1) // parts])
    for frame_ids in _whole_gops(edges[first:stop], int(edges[stop]), block_rows):
        yield video.frames_at_indices(frame_ids, size)
