"""What `framefeed check` finds, and the faults that any stream can have."""

import re
from dataclasses import dataclass, field

import numpy as np

from framefeed.arguments import IntArray
from framefeed.cli.terminal import in_flags
from framefeed.engine.index import Stream
from framefeed.video.indexes import break_of
from framefeed.video.stream import FileStream


@dataclass
class Fault:
    camera: str | None
    message: str
    """The cause and the remedy."""
    stops_training: bool
    """Whether it ends a run or feeds it wrong data. The others are errors in the description alone."""
    episodes: list[int] = field(default_factory=list)
    tolerance_s: float | None = None
    """A tolerance that goes round it, by giving some rows a neighbouring frame."""


class Faults:
    """One fault for each message and camera, with all the episodes that it touches."""

    def __init__(self) -> None:
        self._found: dict[tuple[str | None, str], Fault] = {}

    def add(
        self, message: object, camera: str | None = None, *episodes: int, stops_training: bool = True
    ) -> Fault:
        text = cause(message, camera)
        fault = self._found.setdefault((camera, text), Fault(camera, text, stops_training))
        fault.episodes += episodes
        return fault

    def listed(self) -> list[Fault]:
        for fault in self._found.values():
            fault.episodes = sorted(set(fault.episodes))
        return sorted(self._found.values(), key=lambda fault: (fault.episodes[:1], fault.camera or ""))


def cause(error: object, camera: str | None = None) -> str:
    """A reader's message without the episode and camera in front, which a fault holds apart."""
    return re.sub(rf"^episode \d+(, camera {re.escape(repr(camera))})?: ", "", in_flags(error))


def early_end(stream: Stream) -> str | None:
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
