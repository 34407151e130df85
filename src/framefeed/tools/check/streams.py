"""The faults that any camera's stream can have: of a video, of a topic, or of one file of a dataset."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from framefeed.arguments import IntArray
from framefeed.codecs.stream import Stream
from framefeed.engine.engine import Engine
from framefeed.errors import Advice, BadValueError, counted
from framefeed.formats.ros.stream import TopicStream
from framefeed.pixels.convert import Size
from framefeed.tools.check.faults import Faults
from framefeed.tools.check.topics import check_topic
from framefeed.tools.probe import decoded_sizes
from framefeed.tools.progress import Progress
from framefeed.tools.words import spans
from framefeed.video.indexes import break_of
from framefeed.video.stream import FileStream, TimedStream

ONE_SIZE = Advice(
    "Encode them again, or pass image_size=.",
    "Encode them again, or resize them as you train, with image_size= or --image-size.",
)
_FRAMES_AT_ONCE = 512


def check_stream(
    engine: Engine, stream: TimedStream, camera: str, faults: Faults, decode: bool, progress: Progress
) -> set[Size]:
    """A video, or one camera of a recording. Gives its pictures' stored sizes, as far as they were seen."""
    if isinstance(stream, FileStream):
        stream = verified(stream, decode)
        if wrong := wrong_tables(stream):
            faults.add(wrong, camera, stops_training=False)
    frame_ids = np.arange(len(stream))
    if (backwards := np.diff(stream.times_ns) < 0).any():
        times = counted(int(backwards.sum()), "time")
        cause = f"Time runs backwards {times}, first at frame {backwards.argmax() + 1}."
        error = BadValueError(cause, kind="time_order", remedy="Read it by frame number, not by time.")
        faults.add(error, camera, stops_training=False)
    if broken := early_end(stream):
        faults.add(broken, camera)
    if len(cut := cut_frames(stream, frame_ids)):
        faults.add(cut_off(stream, f"is cut off, and lacks frames {spans(cut.tolist())}"), camera)
    lost = check_topic(engine, stream, camera, faults, progress) if isinstance(stream, TopicStream) else cut
    if not decode:
        configs = stream.index.configs if isinstance(stream, FileStream) else ()
        return {(each.height, each.width) for each in configs if each.height and each.width}
    frame_ids, sizes = np.setdiff1d(frame_ids, lost), set[Size]()
    with progress(camera, len(frame_ids)) as advance:
        for first in range(0, len(frame_ids), _FRAMES_AT_ONCE):
            part = frame_ids[first : first + _FRAMES_AT_ONCE]
            for damaged, error in _damage(engine, stream, part, sizes):
                faults.add(error.within(f"In frames {spans(damaged.tolist())}", kind="damaged"), camera)
            advance(len(part))
    if len(sizes) > 1:
        listed = " and ".join(f"{height}x{width}" for height, width in sorted(sizes))
        cause = f"Its pictures are {listed}, so they cannot share a batch."
        faults.add(BadValueError(cause, kind="mixed_sizes", remedy=ONE_SIZE), camera)
    return sizes


def odd_sizes(
    found: Mapping[Size, list[tuple[int, str]]], declared: Collection[Size] = ()
) -> Iterator[tuple[int, BadValueError]]:
    """`found` has the slots and files of each size. A declared size is right, or else the commonest."""
    right = [size for size in found if size in declared]
    usual = max(right or found, key=lambda size: len(found[size]), default=(0, 0))
    others = "the others" if len(found) == 2 else "the usual ones"
    for (height, width), places in found.items():
        cause = f"Its pictures are {height}x{width} and {others} {usual[0]}x{usual[1]}"
        for slot, file in places if (height, width) != usual else ():
            message = f"{cause}, so they cannot share a batch."
            yield slot, BadValueError(message, kind="mixed_sizes", file=file, remedy=ONE_SIZE)


def verified(stream: FileStream, decode: bool) -> FileStream:
    """With its tables held against all its packets, unless only that would download them."""
    return stream if stream.source.is_remote and not decode else stream.verified()


def wrong_tables(stream: FileStream) -> BadValueError | None:
    if not stream.index.correction:
        return None
    return BadValueError(
        f"The tables of {stream.name} disagree with its bitstream, as {stream.index.correction}. framefeed "
        "goes by the bitstream, but other readers may give other frames.",
        kind="wrong_tables",
        file=stream.name,
        remedy="Encode it again.",
    )


def cut_off(stream: Stream, how: str) -> BadValueError:
    return BadValueError(f"{stream.name} {how}.", kind="cut_short", file=stream.name, remedy="Copy it again.")


def early_end(stream: Stream) -> BadValueError | None:
    """What is wrong, if the file's frames could not be listed to its end."""
    if isinstance(stream, FileStream) and stream.index.broken_at is not None:
        return break_of(stream.name, stream.index)
    return None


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


def _damage(
    engine: Engine, stream: Stream, frame_ids: IntArray, sizes: set[Size]
) -> Iterator[tuple[IntArray, BadValueError]]:
    """Decode these frames, and give each GOP of them that fails."""
    try:
        sizes |= decoded_sizes(engine, stream, frame_ids)
    except BadValueError:
        _, starts = stream.locate(frame_ids)
        for gop in np.split(frame_ids, np.flatnonzero(np.diff(starts)) + 1):
            try:
                sizes |= decoded_sizes(engine, stream, gop)
            except BadValueError as error:
                yield gop, error
