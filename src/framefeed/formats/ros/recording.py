"""A recording, however many files hold it. Its chunks and its topics' messages are numbered through them."""

import hashlib
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, islice, pairwise
from typing import Any, TypeVar

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, warn_of
from framefeed.formats.ros.bags import BagFiles, open_container, separate_recordings
from framefeed.formats.ros.chunks import ContainerError
from framefeed.formats.ros.container import CACHED_CHUNK_BYTES, Container
from framefeed.formats.ros.index import MessageIndex, joined
from framefeed.formats.ros.messages import MessageError

T = TypeVar("T")

_AHEAD_BYTES = CACHED_CHUNK_BYTES // 4
_AHEAD_CHUNKS = 64
_LEAST_FILE_BYTES = 8
_LEAST_PAUSE_NS = 5 * 10**8
# One split begins where the one before it ends, give or take this much.
_JOIN_NS = 10**9


class Recording:
    """Thread-safe, fork-safe, and pickles with the indexes that it has read."""

    def __init__(self, found: BagFiles) -> None:
        self.name, self.is_folder = found.name, found.is_folder
        for warning in found.warnings:
            warn_of(warning, stacklevel=3)
        self.files: list[Container] = []
        self._first_chunks = [0]
        after_losses = []
        has_data = any(source.size >= _LEAST_FILE_BYTES for source in found.sources)
        for source in found.sources:
            if has_data and source.size < _LEAST_FILE_BYTES:
                cause = f"{source.name} is empty, as when a recorder is killed just after a split."
                remedy = "Copy it again if it should hold messages."
                warn_of(BadValueError(cause, kind="cut_short", file=source.name, remedy=remedy), stacklevel=3)
                after_losses.append(self._first_chunks[-1])
            else:
                self.files.append(file := open_container(source, self.name))
                after_losses += [self._first_chunks[-1] + chunk for chunk in file.index.chunks_after_losses]
                self._first_chunks.append(self._first_chunks[-1] + len(file.index.chunk_ranges))
        self.is_remote = self.files[0].source.is_remote
        self._chunks_after_losses = np.array(after_losses, np.int64)
        """The chunks that follow a hole, or the lost end of a file."""
        if found.is_guess and len(self.files) > 1:
            self._check_joins()
        self.topics = sorted({topic for file in self.files for topic in file.topics})
        self._shared_topics = {topic for file in self.files for topic, ids in file.topics.items() if ids[1:]}
        self._by_topic: dict[str, MessageIndex] = {}
        self._first_numbers: dict[str, list[int]] = {}
        """For each topic, the number of each file's first message."""

    def _check_joins(self) -> None:
        """Separate episodes are numbered as splits are."""
        spans = [span for file in self.files if (span := file.span_ns())]
        for (_, end_ns), (begin_ns, _) in pairwise(spans):
            if abs(begin_ns - end_ns) > _JOIN_NS:
                side = "after" if begin_ns > end_ns else "before"
                cause = f"one begins {abs(begin_ns - end_ns) / 1e9:.3f} s {side} the previous one ends"
                raise separate_recordings(self.name, len(self.files), cause)

    @property
    def key(self) -> str | None:
        """What its scan is stored under, if it can be stored."""
        keys = [file.key for file in self.files]
        installed = [file.installed_schemas for file in self.files if file.installed_schemas]
        return None if None in keys else ascii([keys, self._chunks_after_losses.tolist(), *installed])

    def identity(self, topic: str) -> str:
        """It begins with that of the first file, by which the frame cache knows what is still alive."""
        first, *others = (file.source.identity for file in self.files)
        rest = f"#{hashlib.sha256(ascii(others).encode()).hexdigest()}" if others else ""
        return f"{first}#{topic}{rest}"

    def type_names(self, topic: str) -> list[str]:
        """The schema names of those channels of the topic that have messages."""
        self._check_topic(topic)
        return sorted({name for file in self.files for name in file.type_names(topic)})

    def _check_topic(self, topic: str) -> None:
        if not isinstance(topic, str) or topic not in self.topics:
            raise BadValueError(
                f"{self.name}: there is no topic {topic!r}.",
                kind="missing_topic",
                file=self.name,
                remedy=f"Choose from {self.topics}.",
            )

    def messages(self, topic: str) -> MessageIndex:
        if not isinstance(topic, str) or topic not in self._by_topic:
            self._check_topic(topic)
            parts = [file.messages(topic) for file in self.files]
            first_numbers = list(accumulate((len(part.times_ns) for part in parts), initial=0))
            self.files[0].check_count(self.name, topic, first_numbers[-1])
            parts[1:] = [
                part._replace(chunks=part.chunks + np.int32(first))
                for part, first in zip(parts[1:], self._first_chunks[1:])
            ]
            self._first_numbers[topic] = first_numbers
            self._by_topic.setdefault(topic, joined(parts))
        return self._by_topic[topic]

    def losses_before(self, topic: str) -> IntArray:
        """For each message, how many holes and lost ends of files lie before it."""
        return self._chunks_after_losses.searchsorted(self.messages(topic).chunks, "right")

    def after_losses(self, topic: str) -> frozenset[int]:
        """The messages that follow a hole, or the lost end of a file."""
        if not len(self._chunks_after_losses):
            return frozenset()
        return frozenset((np.flatnonzero(np.diff(self.losses_before(topic))) + 1).tolist())

    def _message_at(self, topic: str, number: int) -> tuple[Container, int]:
        if topic not in self._first_numbers:
            self.messages(topic)
        firsts = self._first_numbers[topic]
        at = bisect_right(firsts, number) - 1
        return self.files[at], number - firsts[at]

    def _chunk_at(self, chunk: int) -> tuple[Container, int]:
        at = bisect_right(self._first_chunks, chunk) - 1
        return self.files[at], chunk - self._first_chunks[at]

    def channels_overlap(self, topic: str, number: int) -> bool:
        """Whether a message lies where two channels take turns on its topic."""
        if topic not in self._shared_topics:
            return False
        file, number = self._message_at(topic, number)
        return file.channels_overlap(topic, number)

    def message(self, topic: str, number: int) -> tuple[str, Any, int]:
        """The schema name, decoded content and `sequence` of a topic's nth message, or a `MessageError`."""
        file, number = self._message_at(topic, number)
        try:
            return file.message(topic, number)
        except MessageError as error:
            if self.is_folder:
                error.args = (f"{error}, in {file.name.rpartition('/')[2]}",)
            raise

    def sequence(self, topic: str, number: int) -> int:
        """The number that the writer gave a message. It is 0 if there is none, or it cannot be read."""
        file, within = self._message_at(topic, number)
        return file.sequence(topic, within)

    def lost_before(self, topic: str, number: int, *, is_sparse: bool = False) -> bool:
        """Whether sequence numbers that skip just before a message stand for lost messages of its topic.

        Some writers count all topics together, and other topics may have been filtered out since. So the
        topic must count by ones beside the skip, and the messages in between must not hold those numbers.
        A topic that `is_sparse` may have too few messages for that. It then suffices that the next message
        in the file has a counter of its own, and that the skip is not the topic's usual step.
        """
        if (last := self.sequence(topic, number)) < 2:
            return False
        if last - (first := self.sequence(topic, number - 1)) < 2:
            return False
        index = self.messages(topic)
        beside = [n for n in (number - 1, number + 1) if 0 < n < len(index.times_ns)]
        steps = {self.sequence(topic, n) - self.sequence(topic, n - 1) for n in beside}
        if 1 not in steps and (not is_sparse or steps == {last - first}):
            return False
        with suppress(MessageError, ContainerError):
            begin, end = (tuple(int(column[n]) for column in index[1:]) for n in (number - 1, number))
            between = islice(self._sequences(begin, end), 1, None)
            if 1 not in steps:
                return not first < next(between, 0) <= last
            return any(found != due for due, found in enumerate(between, first + 1))
        return True

    def pauses(self, log_ns: IntArray) -> tuple[IntArray, IntArray]:
        """Where the whole recorder fell silent, given the log times of a periodic topic.

        Returns:
            For each pause, the position in `log_ns` that follows it, and the log time at which it ended.
        """
        steps_ns = np.diff(log_ns)
        least_ns = max(_LEAST_PAUSE_NS, 4 * np.median(steps_ns) if len(steps_ns) else 0)
        found = []
        if silences := np.flatnonzero(steps_ns > least_ns).tolist():
            every = np.sort(np.concatenate([self.messages(topic).times_ns for topic in self.topics]))
            for at in silences:
                heard = every[every.searchsorted(log_ns[at]) : every.searchsorted(log_ns[at + 1], "right")]
                # Topics that are heard all through the silence show that only this one paused.
                if len(long := np.flatnonzero(np.diff(heard) > max(least_ns, steps_ns[at] / 3))):
                    found.append((at + 1, heard[long[-1] + 1]))
        positions, ends_ns = np.array(found, np.int64).reshape(-1, 2).T
        return positions, ends_ns

    def _sequences(self, begin: tuple[int, ...], end: tuple[int, ...]) -> Iterator[int]:
        """Of all topics' messages from one (chunk, offset) to another, with both."""
        for chunk in range(begin[0], end[0] + 1):
            file, within = self._chunk_at(chunk)
            for offset, sequence in file.sequences(within, begin[1] if chunk == begin[0] else 0):
                yield sequence
                if (chunk, offset) >= end:
                    return

    def prefetch(self, topic: str, first: int, stop: int, *, is_video: bool) -> object:
        """Announce that these messages will be read, for as long as the result is kept."""
        if is_video:
            chunks = dict.fromkeys(self.messages(topic).chunks[first:stop].tolist()) if self.is_remote else ()
            return [file.prefetch(within) for file, within in map(self._chunk_at, chunks)]
        images = (self._message_at(topic, number) for number in range(first, stop))
        return [file.prefetch(file.messages(topic).chunks.item(n), (topic, n)) for file, n in images]

    def read_ahead(self, chunks: Iterable[int]) -> Iterator[int]:
        """Yield each chunk's number in turn, while slow storage fetches it and the next few."""
        if not self.is_remote:
            yield from chunks
            return
        started: deque[tuple[int, int, object]] = deque()
        for chunk in chunks:
            file, within = self._chunk_at(chunk)
            started.append((chunk, file.ranges(within)[-1][1], file.prefetch(within)))
            while len(started) > _AHEAD_CHUNKS or sum(each[1] for each in started) > _AHEAD_BYTES:
                yield started[0][0]
                started.popleft()
        while started:
            yield started[0][0]
            started.popleft()

    def scan(self, wanted: dict[str, IntArray]) -> Iterator[tuple[str, IntArray]]:
        """Each topic with its sorted message numbers, chunk by chunk, so that each chunk is loaded once."""
        chunks = {topic: self.messages(topic).chunks[numbers] for topic, numbers in wanted.items()}
        needed = {chunk for each in chunks.values() for chunk in np.unique(each).tolist()}
        for chunk in self.read_ahead(sorted(needed)):
            for topic, numbers in wanted.items():
                first, stop = chunks[topic].searchsorted(np.array([chunk, chunk + 1], np.int32))
                if first < stop:
                    yield topic, numbers[first:stop]

    def extract(self, topic: str, numbers: IntArray, pick: Callable[[Any], T], remedy: str) -> list[T]:
        """What `pick` takes from each of these messages. An error names the message, and gives `remedy`."""
        found = []
        for number in numbers.tolist():
            try:
                found.append(pick(self.message(topic, number)[1]))
            except MessageError as error:
                raise BadValueError(
                    f"{self.name}, topic {topic!r}, message {number}: {error}.",
                    kind=error.kind,
                    file=self.name,
                    remedy=remedy,
                ) from None
        return found
