"""An MCAP file's index from one pass over its bytes, for a file that has no usable one of its own."""

import re

from framefeed.formats.ros.chunks import BLOCK_BYTES, ContainerError, LimitError, check_size, written_size
from framefeed.formats.ros.index import FileIndex, IndexBuilder
from framefeed.formats.ros.mcap import records
from framefeed.formats.ros.mcap.records import (
    MAGIC,
    MESSAGE_HEAD,
    PREFIX,
    BufferedReader,
    Fields,
    is_cut,
    unpacked,
)
from framefeed.formats.ros.mcap.summary import read_footer
from framefeed.storage.source import Buffer, Source, SpanSource

_LOOSE_CHUNK_BYTES = 1 << 18
# A chunk's length, times, size, checksum and compression. The group is the length of its records.
_CHUNK_START = re.compile(
    rb"\x06(?=.{4}\0{4}.{20}\0{4}.{4}(?:\0{4}|\x04\0\0\0zstd|\x03\0\0\0lz4)(.{8}))", re.DOTALL
)
_CHUNK_OR_MESSAGE_START = re.compile(_CHUNK_START.pattern + rb"|\x05(?=.{4}\0{4})", re.DOTALL)


def scanned_index(source: Source, fault: str) -> FileIndex:
    """`fault` is what is wrong with the file's own index, if it has one."""
    return _Scanner(FileIndex(is_scanned=True, fault=fault)).run(source)


class _Scanner(IndexBuilder):
    """Messages outside chunks form chunks of their own."""

    def __init__(self, index: FileIndex) -> None:
        super().__init__(index)
        self._damage: ContainerError | None = None
        """What is wrong with the last chunk, until its message indexes stand in for it."""
        self._last_channel: int | None = None
        """That of the message with which the last record ends, if it does."""

    def run(self, source: Source) -> FileIndex:
        if read_footer(source) is not None:
            self._scan(source, is_finished=True)
        else:
            written = SpanSource(source, 0, written_size(source))
            self.index.unfinished_tail = written.size, self._scan(written, is_finished=False)
        return self.finish()

    def _scan(self, source: Source, *, is_finished: bool) -> int:
        """Returns the offset of the record at which it stops."""
        reader, position = BufferedReader(source, BLOCK_BYTES), len(MAGIC)
        loose_begin, needs_index = None, False
        while True:
            opcode, end = reader.prefix(position)
            is_broken = not opcode or end > source.size
            if is_broken and is_finished:
                raise ContainerError(f"the record at byte {position} is damaged")
            if not is_finished and (is_broken or (self._damage and opcode != records.MESSAGE_INDEX)):
                stop = self.ranges[-2] if self._damage else position
                if (resumed := self._cross_hole(reader, stop)) is None:
                    if opcode == records.CHUNK and not self._damage:
                        self._scan_chunk(reader, position, source.size)
                    return stop
                position, loose_begin, needs_index = resumed, None, False
                continue
            self._last_channel = None
            if opcode == records.MESSAGE_INDEX:
                if needs_index:
                    self._scan_index(self._body(reader, position, end))
            elif self._damage:
                raise self._damage
            elif opcode == records.CHUNK:
                self._scan_chunk(reader, position, end)
                loose_begin, needs_index = None, self._damage is not None
            elif opcode == records.MESSAGE:
                check_size(f"the message at byte {position}", end - position)
                head = reader.read(position, min(PREFIX.size + MESSAGE_HEAD.size, end - position))
                if loose_begin is None or end - loose_begin > _LOOSE_CHUNK_BYTES:
                    loose_begin, needs_index = position, False
                    self.add_chunk(position, 0)
                self.ranges[-1] = end - loose_begin
                self._scan_message(head[PREFIX.size :], position - loose_begin)
            elif opcode in (records.SCHEMA, records.CHANNEL):
                records.define(self.index, opcode, self._body(reader, position, end))
            elif opcode in (records.DATA_END, records.FOOTER):
                _check_nothing_follows(reader, position, source.size)
                return end
            position = end

    def _cross_hole(self, reader: BufferedReader, begin: int) -> int | None:
        """Note a hole if records break off at `begin` before the file does, and give where they go on."""
        is_chunked = bool(self.ranges) and reader.prefix(self.ranges[-2])[0] == records.CHUNK
        resumed = self._next_record(reader, begin, is_chunked or reader.prefix(begin)[0] == records.CHUNK)
        if resumed is not None or not is_cut_at(reader, begin):
            self.index.holes.append((begin, reader.size if resumed is None else resumed))
            if self._last_channel is not None and not reader.read(begin - 1, 1)[0]:
                self.drop_last_message(self._last_channel)  # The hole may begin in it.
        if resumed is not None:
            self._damage = self._last_channel = None
        return resumed

    def _next_record(self, reader: BufferedReader, begin: int, is_chunked: bool) -> int | None:
        """The first chunk after `begin` whose lengths agree, or a message that more records follow."""
        for block in range(begin + 1, reader.size, BLOCK_BYTES):
            data = reader.read(block, BLOCK_BYTES + 64)
            for found in (_CHUNK_START if is_chunked else _CHUNK_OR_MESSAGE_START).finditer(data):
                opcode, end = reader.prefix(position := block + found.start())
                if opcode == records.CHUNK:
                    is_sound = end == block + found.end(1) + int.from_bytes(found[1], "little")
                else:
                    channel_id = int.from_bytes(reader.read(position + PREFIX.size, 2), "little")
                    is_sound = channel_id in self.index.channels and _records_follow(reader, end)
                if is_sound and end - position >= PREFIX.size + MESSAGE_HEAD.size:
                    return position
        return None

    @staticmethod
    def _body(reader: BufferedReader, position: int, end: int) -> Buffer:
        check_size(f"the record at byte {position}", end - position)
        return reader.read(position + PREFIX.size, end - position - PREFIX.size)

    def _scan_chunk(self, reader: BufferedReader, position: int, end: int) -> None:
        self.add_chunk(position, end - position)
        try:
            check_size("it", end - position)
            stored = reader.read(position, end - position)
            inside = list(records.walk(unpacked(stored), may_be_cut=is_cut(stored)))
        except ContainerError as error:
            self._damage = type(error)(f"the chunk at byte {position} cannot be read: {error}")
            if isinstance(error, LimitError):
                raise self._damage from None
            return
        for offset, opcode, body in inside:
            if opcode == records.MESSAGE:
                self._scan_message(body, offset)
            elif opcode in (records.SCHEMA, records.CHANNEL):
                records.define(self.index, opcode, body)

    def _scan_message(self, body: Buffer, offset: int) -> None:
        if len(body) < MESSAGE_HEAD.size:
            raise ContainerError("a message is shorter than its fields")
        channel_id, _, time_ns, _ = MESSAGE_HEAD.unpack_from(body)
        self.add_message(channel_id, time_ns, offset)
        self._last_channel = channel_id

    def _scan_index(self, body: Buffer) -> None:
        """A damaged chunk's messages keep their numbers, and fail when they are read."""
        fields = Fields(body)
        channel_id = fields.number(2)
        for time_ns, _ in fields.table(records.INDEX_ENTRY).tolist():
            self.add_message(channel_id, time_ns, 0)
        self._damage = None


def is_cut_at(reader: BufferedReader, position: int) -> bool:
    """Whether what lies here is the ordinary end of an unfinished file: part of a record, or the summary."""
    opcode, end = reader.prefix(position)
    if opcode == records.CHUNK:  # Some writers fill in its length last.
        return end > reader.size
    return position + PREFIX.size > reader.size or (0 < opcode <= records.DATA_END and end < position + 2**32)


def _records_follow(reader: BufferedReader, position: int) -> bool:
    for _ in range(3):
        if position == reader.size:
            break
        opcode, position = reader.prefix(position)
        if not 0 < opcode <= records.DATA_END or position > reader.size:
            return False
    return True


def _check_nothing_follows(reader: BufferedReader, position: int, size: int) -> None:
    """Refuse files that were joined end to end, of which a reader would see only the first."""
    while (record := reader.prefix(position))[0] and record[1] <= size:
        opcode, position = record
        if opcode == records.FOOTER:
            position += len(MAGIC)
        if opcode in (records.MESSAGE, records.CHUNK) or (
            position < size and reader.read(position, len(MAGIC)) == MAGIC
        ):
            raise ContainerError(f"more messages follow the end of its data, near byte {position}")
