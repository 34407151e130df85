"""The checks that suit any camera's stream: a video, a recording's topic, or one file of a dataset."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from framefeed.arguments import IntArray
from framefeed.codecs.stream import Stream
from framefeed.engine.engine import Engine, Request
from framefeed.errors import Advice, BadValueError, counted
from framefeed.inspection.report import Checker, number_ranges
from framefeed.pixels.convert import PixelFormat, Size, check_depth_or_colour
from framefeed.pixels.output import OutputBuffer
from framefeed.pixels.picture import Orientation, Picture
from framefeed.video.indexes import cut_off_error
from framefeed.video.stream import FileStream, TimedStream

AnyStream = TypeVar("AnyStream", bound=Stream)

ONE_SIZE = Advice(
    "Encode them again, or pass image_size=.",
    "Encode them again, or resize them as you train, with image_size= or --image-size.",
)
FRAMES_AT_ONCE = 512


class _SizesOutput(OutputBuffer):
    """An output that keeps only the sizes of its pictures."""

    def __init__(self, camera: PixelFormat) -> None:
        super().__init__(PixelFormat(), 1)
        self._camera = camera
        self.seen: set[Size] = set()

    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        check_depth_or_colour(picture, self._camera)
        size = picture.shape[1:] if isinstance(picture, np.ndarray) else (picture.height, picture.width)
        self.seen.add((size[0], size[1]))

    def take(self, block: int) -> Any:
        return self.seen


def decoded_sizes(engine: Engine, stream: Stream, frame_ids: IntArray) -> set[Size]:
    """Decode these frames, and give their stored (height, width). A damaged one raises the usual error."""
    return decoded_sizes_of(engine, [(stream, frame_ids)], PixelFormat())[0]


def decoded_sizes_of(
    engine: Engine, wanted: Sequence[tuple[Stream, IntArray]], camera: PixelFormat
) -> list[set[Size]]:
    """The same for several streams. They decode together, since each may be a single image file."""
    outputs, requests, frames = [_SizesOutput(camera) for _ in wanted], [], 0
    for (stream, frame_ids), output in zip(wanted, outputs):
        for first in range(0, len(frame_ids), FRAMES_AT_ONCE):
            part = frame_ids[first : first + FRAMES_AT_ONCE]
            requests.append(Request(stream, part, output, np.arange(len(part))))
            if (frames := frames + len(part)) > FRAMES_AT_ONCE:
                engine.read(requests)
                requests, frames = [], 0
    engine.read(requests)
    return [output.seen for output in outputs]


def check_stream(
    checker: Checker,
    engine: Engine,
    camera: str,
    stream: TimedStream,
    find_lost_frames: Callable[[], IntArray] | None = None,
) -> set[Size]:
    """Check every frame of a stream, and give the stored sizes of its pictures, as far as they were seen.

    `find_lost_frames` is a format's own check. It gives the frames that are not worth decoding.
    """
    stream = verified(stream, checker.decode)
    if wrong := _wrong_tables(stream):
        checker.add(wrong, camera, stops_training=False)
    if (backwards := np.diff(stream.times_ns) < 0).any():
        times = counted(int(backwards.sum()), "time")
        cause = f"Time runs backwards {times}, first at frame {backwards.argmax() + 1}."
        error = BadValueError(cause, kind="time_order", remedy="Read it by frame number, not by time.")
        checker.add(error, camera, stops_training=False)
    if broken := _early_end(stream):
        checker.add(broken, camera)
    frame_ids = np.arange(len(stream))
    if len(cut := cut_frames(stream, frame_ids)):
        checker.add(cut_off(stream, f"is cut off, and lacks frames {number_ranges(cut.tolist())}"), camera)
    lost = find_lost_frames() if find_lost_frames else cut
    if not checker.decode:
        configs = stream.index.configs if isinstance(stream, FileStream) else ()
        return {(each.height, each.width) for each in configs if each.height and each.width}
    frame_ids, sizes = np.setdiff1d(frame_ids, lost), set[Size]()
    with checker.progress(camera, len(frame_ids)) as advance:
        for first in range(0, len(frame_ids), FRAMES_AT_ONCE):
            part = frame_ids[first : first + FRAMES_AT_ONCE]
            for gop, error in _damaged_gops(engine, stream, part, sizes):
                checker.add(error.within(f"In frames {number_ranges(gop.tolist())}", kind="damaged"), camera)
            advance(len(part))
    if len(sizes) > 1:
        listed = " and ".join(f"{height}x{width}" for height, width in sorted(sizes))
        cause = f"Its pictures are {listed}, so they cannot share a batch."
        checker.add(BadValueError(cause, kind="mixed_sizes", remedy=ONE_SIZE), camera)
    return sizes


def _damaged_gops(
    engine: Engine, stream: Stream, frame_ids: IntArray, sizes: set[Size]
) -> Iterator[tuple[IntArray, BadValueError]]:
    """Decode these frames, add their sizes to `sizes`, and give the frames of each GOP that fails."""
    try:
        sizes |= decoded_sizes(engine, stream, frame_ids)
    except BadValueError:
        _, starts = stream.locate(frame_ids)
        for gop in np.split(frame_ids, np.flatnonzero(np.diff(starts)) + 1):
            try:
                sizes |= decoded_sizes(engine, stream, gop)
            except BadValueError as error:
                yield gop, error


def odd_sizes(
    found: Mapping[Size, list[tuple[int, str]]], declared: Collection[Size] = ()
) -> Iterator[tuple[int, BadValueError]]:
    """Give each episode whose pictures are not of a declared size, or else of the commonest, with its fault.

    `found` has the episodes and the files of each size.
    """
    right = [size for size in found if size in declared]
    usual = max(right or found, key=lambda size: len(found[size]), default=(0, 0))
    others = "the others" if len(found) == 2 else "the usual ones"
    for (height, width), places in found.items():
        cause = f"Its pictures are {height}x{width} and {others} {usual[0]}x{usual[1]}"
        for episode, file in places if (height, width) != usual else ():
            message = f"{cause}, so they cannot share a batch."
            yield episode, BadValueError(message, kind="mixed_sizes", file=file, remedy=ONE_SIZE)


def verified(stream: AnyStream, decode: bool) -> AnyStream:
    """A video with its tables compared with all its packets, unless only that would download them."""
    if isinstance(stream, FileStream) and (decode or not stream.source.is_remote):
        return cast(AnyStream, stream.verified())
    return stream


def _wrong_tables(stream: Stream) -> BadValueError | None:
    """The fault of a video whose container disagrees with its bitstream."""
    if not (isinstance(stream, FileStream) and stream.index.correction):
        return None
    return BadValueError(
        f"The tables of {stream.name} disagree with its bitstream, as {stream.index.correction}. framefeed "
        "goes by the bitstream, but other readers may give other frames.",
        kind="wrong_tables",
        file=stream.name,
        remedy="Encode it again.",
    )


def _early_end(stream: Stream) -> BadValueError | None:
    """The fault of a video whose frames could not be listed to its end."""
    if isinstance(stream, FileStream) and stream.index.broken_at is not None:
        return cut_off_error(stream.name, stream.index)
    return None


def container_faults(stream: Stream) -> list[BadValueError]:
    """Those of a dataset's video that stop no run. Rows that lose their frames get faults of their own."""
    return list(filter(None, (_early_end(stream), _wrong_tables(stream))))


def upright(size: Size, stream: Stream, rotate: bool = True) -> Size:
    """A stored size after the stream's rotation, if that is applied."""
    return size[::-1] if rotate and stream.orientation.transpose else size


def cut_off(stream: Stream, how: str = "is cut off before these frames") -> BadValueError:
    return BadValueError(f"{stream.name} {how}.", kind="cut_short", file=stream.name, remedy="Copy it again.")


def cut_frames(stream: Stream, frame_ids: IntArray) -> IntArray:
    """Those of the frames that need a packet from past the end of the file."""
    if not isinstance(stream, FileStream):
        return frame_ids[:0]
    index, packets = stream.index, stream.index.packet_of_frame[frame_ids]
    starts = index.start_of_packet[packets]
    first, stop = int(starts.min()), int(packets.max()) + 1
    is_cut = index.offsets[first:stop] + index.sizes[first:stop] > stream.source.size
    cut_before = np.concatenate(([0], is_cut.cumsum()))
    cut: IntArray = frame_ids[cut_before[packets + 1 - first] > cut_before[starts - first]]
    return cut
