"""A video file as a stream for the engine."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np

from framefeed.arguments import IntArray
from framefeed.codecs.headers import sets_sent
from framefeed.codecs.stream import RENUMBERED, Gop, Packets, Places, ReindexedError, Stream
from framefeed.engine.fetch import fetch_ranges
from framefeed.errors import BadValueError
from framefeed.storage.source import Buffer, Source
from framefeed.video.boxes import TopLevel
from framefeed.video.containers import starts_right, stored_verified_index
from framefeed.video.transport import stream_bytes
from framefeed.video.verifier import HEAD_BYTES, IndexMismatchError, IndexVerifier

T = TypeVar("T")

# Note [Sets that are sent once]
# Where H.264 or HEVC files were joined, new parameter sets may come with one keyframe and serve the later
# ones too. Those show no sign of it, so the heads of the keyframes before them are read: if any packet has
# been seen to carry sets, if a run fails to decode, or if the file is local and has no more than this many.
FEW_KEYFRAMES = 64


class TimedStream(Stream):
    """A stream whose frames have times: what `Video` needs."""

    times_ns: IntArray

    @abstractmethod
    def keyframes(self) -> IntArray:
        """The first frame of each GOP."""

    def current(self) -> "TimedStream":
        return self


class FileStream(TimedStream):
    """Its index never changes, and it pickles with it. See Note [Verified indexes]."""

    def __init__(self, source: Source, verifier: IndexVerifier, stream_index: int | None = None) -> None:
        self.source = source
        self.index = index = verifier.index
        self._verifier = verifier
        self._stream_index = stream_index
        self.name = source.name
        identity = f"{source.identity}#{stream_index if index.chosen_stream is None else index.chosen_stream}"
        self.identity = f"{identity}#{'rebuilt' if index.changes_frames else 'checked'}"
        was_wrong = index.changes_frames or index.configs[0].codec == "png"  # Its pictures were summed.
        self.released_identity = None if was_wrong else identity
        self.orientation, self.released_rotate = index.orientation, any(index.orientation)
        self.times_ns = index.times_ns

    def current(self) -> "FileStream":
        successor = self._verifier.successor
        return FileStream(self.source, successor, self._stream_index) if successor else self

    def verified(self) -> "FileStream":
        """The stream once all packets' headers have been read. Its index says what they corrected."""
        verifier = self._verifier
        with verifier.rebuilding.get():
            if not (self.index.is_verified or verifier.successor):
                verifier.successor = IndexVerifier(stored_verified_index(self.source, self._stream_index))
                if verifier.on_rebuilt:
                    verifier.on_rebuilt(verifier.successor.index)
        return self.current()

    def __len__(self) -> int:
        return len(self.times_ns)

    def picture_sizes(self, declared: tuple[int, int] | None) -> list[tuple[int, int]]:
        sizes = [(config.height, config.width) for config in self.index.configs]
        return sizes if all(map(all, sizes)) else []

    @property
    def upright_size(self) -> tuple[int, int]:
        """The height and width of its first pictures, as they are displayed."""
        height, width = self.index.configs[0].height, self.index.configs[0].width
        return (width, height) if self.orientation.transpose else (height, width)

    @property
    def mean_fps(self) -> float:
        """It is 0 if there is no telling."""
        steps, span_s = len(self) - 1, int(self.times_ns[-1] - self.times_ns[0]) / 1e9
        if span_s <= 0:
            return 0
        whole = max(1, round(fps := steps / span_s))
        # Some containers round their times to milliseconds.
        return whole if abs(steps / whole - span_s) <= 0.001 else float(f"{fps:.4g}")

    def locate(self, frame_ids: IntArray) -> Places:
        packets = self.index.packet_of_frame[frame_ids]
        return packets, self.index.start_of_packet[packets]

    def gop(self, frame_id: int) -> Gop:
        return self.index.gop(frame_id)

    def keyframes(self) -> IntArray:
        return self.index.gop_edges[:-1]

    def leading_packets(self, first_packet: int, stop_packet: int) -> frozenset[int]:
        if not self.index.has_open_gops:
            return frozenset()
        starts = self.index.start_of_packet[first_packet:stop_packet].tolist()
        return frozenset(packet for packet, start in enumerate(starts, first_packet) if start < first_packet)

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        reads = self._reads([(first, stop, self._verifier.fetch_stop(first, stop)) for first, stop in spans])
        return [partial(self._packets, *span, read) for span, read in zip(spans, reads)]

    def vouch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], bool]]:
        verifier = self._verifier
        unchecked = [
            span for span in spans if not (verifier.is_start_checked and verifier.are_checked(*span))
        ]
        fetches = dict(zip(unchecked, self.fetch(unchecked)))
        return [partial(_passes, fetches.get(span)) for span in spans]

    def _reads(self, spans: Sequence[tuple[int, int, int]]) -> list[Callable[[], list[Buffer]]]:
        return fetch_ranges(self.source, (self._ranges(*span) for span in spans))

    def _ranges(self, first: int, stop: int, end: int) -> Iterator[tuple[int, int]]:
        """The packets from `stop` to `end` are wanted for their headers, so a last keyframe is cut short."""
        index = self.index
        sizes = index.sizes[first:end].tolist()
        if end > stop and index.start_of_packet[end - 1] == end - 1:
            sizes[-1] = min(sizes[-1], HEAD_BYTES)
        return zip(index.offsets[first:end].tolist(), sizes)

    def _packets(self, first: int, stop: int, read: Callable[[], list[Buffer]]) -> Packets:
        index, data = self.index, read()
        if index.transport:
            data = list(map(partial(stream_bytes, index.transport), index.offsets[first:stop].tolist(), data))
        if not index.is_verified:
            self._check(first, stop, data)
        return Packets(index.config_of(first), data[: stop - first])

    def _check(self, first: int, stop: int, data: list[Buffer]) -> None:
        verifier = self._verifier
        with suppress(IndexMismatchError):
            if not verifier.is_start_checked:
                verifier.is_start_checked = starts_right(TopLevel(self.source), self.index)
            is_wrong = verifier.successor and verifier.successor.index.changes_frames
            if verifier.is_start_checked and not (is_wrong or self._rests_on_lost_sets(first, data)):
                return verifier.check(first, stop, data, self._read_heads)
        self._reindex()
        raise ReindexedError

    def _read_heads(self, first: int, stop: int) -> list[Buffer]:
        return self._reads([(first, first, stop)])[0]()

    def _rests_on_lost_sets(self, first: int, data: list[Buffer]) -> bool:
        """See Note [Sets that are sent once]."""
        verifier = self._verifier
        if first <= verifier.sets_hold_until or not data or self.index.start_of_packet[first] != first:
            return False
        if not (verifier.has_met_sets or (len(verifier.keys) <= FEW_KEYFRAMES and not self.source.is_remote)):
            return False
        is_bare = len(sets_sent(self.index.config_of(first), data[0][:HEAD_BYTES])) < 2
        return is_bare and self._sets_change_before(first)

    def _sets_change_before(self, first: int) -> bool:
        index, verifier = self.index, self._verifier
        keys = verifier.keys[slice(*verifier.keys.searchsorted([verifier.sets_hold_until, first]))]
        ranges = zip(index.offsets[keys].tolist(), np.minimum(index.sizes[keys], HEAD_BYTES).tolist())
        for key, read in zip(keys.tolist(), fetch_ranges(self.source, ([each] for each in ranges))):
            if any(sets_sent(index.config_of(key), b"".join(read()))):
                return True
        verifier.sets_hold_until = max(verifier.sets_hold_until, first)
        return False

    def blames_index(self, first_packet: int) -> bool:
        if self.index.is_verified or not self._sets_change_before(first_packet):
            return False
        self._reindex()
        return True

    def _reindex(self) -> None:
        if not np.array_equal((stream := self.verified()).times_ns, self.times_ns):
            raise BadValueError(
                f"{self.name} turned out to have other frames than its tables list, as "
                f"{stream.index.correction}. It has {len(stream)}, and they list {len(self)}.",
                kind=RENUMBERED,
                file=self.name,
                remedy="Read again: its index has been rebuilt.",
            )


def with_current(streams: Sequence[TimedStream], read: Callable[[list[TimedStream]], T]) -> T:
    """`read` of the streams as they are now known. It begins again whenever one of them is reindexed."""
    while True:
        try:
            return read([stream.current() for stream in streams])
        except ReindexedError:
            continue
        except BadValueError as error:
            if error.kind != RENUMBERED:
                raise


def _passes(fetch: Callable[[], Packets] | None) -> bool:
    return fetch is None or bool(fetch().data)
