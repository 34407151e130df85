"""An MCAP file's index from its summary and message indexes. No chunk is read."""

import struct
import zlib

import numpy as np

from framefeed.formats.ros.chunks import MAX_CHUNK_BYTES, ContainerError, check_size, read_each
from framefeed.formats.ros.index import FileIndex, MessageIndex, merged
from framefeed.formats.ros.mcap import records
from framefeed.formats.ros.mcap.records import MAGIC, PREFIX, BufferedReader, Fields
from framefeed.storage.source import Buffer, Source

_FOOTER = struct.Struct("<BQQQI8s")
_BY_CHANNEL = np.dtype([("channel", "<u2"), ("value", "<i8")])


class NotIndexedError(Exception):
    """The file may be valid, but its indexes do not list every message."""


def read_footer(source: Source) -> bytes | None:
    if source.size < len(MAGIC) + _FOOTER.size:
        return None
    footer = bytes(source.read(source.size - _FOOTER.size, _FOOTER.size))
    return footer if footer[0] == records.FOOTER and footer.endswith(MAGIC) else None


class Summary:
    """A file's `index`, and the way to each channel's message indexes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.index = index = FileIndex()
        self._counts: dict[int, int] = {}
        summary_start, summary = _read_summary(source)
        chunks = []
        for _, opcode, body in records.walk(summary):
            if opcode in (records.SCHEMA, records.CHANNEL):
                records.define(index, opcode, body)
            elif opcode == records.CHUNK_INDEX:
                chunks.append(_chunk_index(body, summary_start))
            elif opcode == records.STATISTICS:
                fields = Fields(body)
                fields.take(42)
                self._counts = dict(fields.table(_BY_CHANNEL).tolist())
        chunks.sort()
        _check_gaps(source, [(offset, end) for offset, _, end, _ in chunks], summary_start)
        index.chunk_ranges = np.array([chunk[:2] for chunk in chunks], np.int64).reshape(-1, 2)

        # One row for each message index: its channel, its chunk, and the bytes that hold it.
        table = np.frombuffer(b"".join(chunk[3] for chunk in chunks), _BY_CHANNEL)
        counts = [len(chunk[3]) // _BY_CHANNEL.itemsize for chunk in chunks]
        order = np.argsort(table["value"])
        self._channels, self._begins = table["channel"][order], table["value"][order]
        self._chunks = np.arange(len(chunks), dtype=np.int32).repeat(counts)[order]
        limits = np.array([chunk[2] for chunk in chunks], np.int64)[self._chunks]
        self._ends = np.minimum(np.append(self._begins[1:], summary_start)[: len(limits)], limits)
        if ((self._begins < index.chunk_ranges.sum(1)[self._chunks]) | (self._begins >= self._ends)).any():
            raise ContainerError("a message index does not follow its chunk")
        index.used_channels = set(self._channels.tolist())
        for channel_id in index.used_channels:
            channel = index.channels.get(channel_id)
            if channel is None or (channel.schema_id and channel.schema_id not in index.schemas):
                raise NotIndexedError
        if self._counts:
            # Some writers give every channel an index after every chunk, even an empty one.
            index.used_channels = {c for c in index.channels if self._counts.get(c)}

    def messages(self, channel_id: int) -> MessageIndex:
        rows = np.flatnonzero(self._channels == channel_id)
        begins, lengths = self._begins[rows].tolist(), (self._ends[rows] - self._begins[rows]).tolist()
        room = sum(lengths)
        check_size("a topic's message index", room)
        room //= records.INDEX_ENTRY.itemsize
        times, chunks, offsets = np.empty(room, np.int64), np.empty(room, np.int32), np.empty(room, np.int32)
        count = 0
        for chunk, data in zip(self._chunks[rows].tolist(), read_each(self._source, [*zip(begins, lengths)])):
            fields = Fields(data)
            opcode, _, channel = fields.number(1), fields.number(8), fields.number(2)
            if (opcode, channel) != (records.MESSAGE_INDEX, channel_id):
                raise ContainerError("a message index is not where the summary says")
            entries = fields.table(records.INDEX_ENTRY)
            part = slice(count, count := count + len(entries))
            times[part], chunks[part] = entries["time_ns"], chunk
            offsets[part] = entries["offset"].clip(-1, MAX_CHUNK_BYTES)
        if self._counts.get(channel_id, count) != count:
            raise ContainerError("its message indexes and its statistics disagree")
        return merged([MessageIndex(times[:count], chunks[:count], offsets[:count])])


def _read_summary(source: Source) -> tuple[int, Buffer]:
    footer = read_footer(source)
    if footer is None:
        raise NotIndexedError
    _, _, start, _, checksum, _ = _FOOTER.unpack(footer)
    if not start:
        raise NotIndexedError
    length = source.size - _FOOTER.size - start
    if length < 0:
        raise ContainerError("its footer points past the end")
    check_size("its summary", length)
    summary = source.read(start, length) if length else b""
    if checksum and zlib.crc32(footer[: PREFIX.size + 16], zlib.crc32(summary)) != checksum:
        raise ContainerError("its summary's checksum does not match")
    return start, summary


def _chunk_index(body: Buffer, summary_start: int) -> tuple[int, int, int, bytes]:
    """A chunk's offset and length, the end of its message indexes, and where each channel's starts."""
    fields = Fields(body)
    fields.take(16)
    offset, length, starts = fields.number(8), fields.number(8), fields.table(_BY_CHANNEL)
    end = offset + length + fields.number(8)
    if end > summary_start or length <= PREFIX.size:
        raise ContainerError("its summary lists a chunk outside the data")
    if not len(starts):
        raise NotIndexedError
    return offset, length, end, starts.tobytes()


def _check_gaps(source: Source, indexed: list[tuple[int, int]], summary_start: int) -> None:
    """Messages may lie between the indexed chunks, where a reader of indexes alone would miss them."""
    reader, position = BufferedReader(source, 512), len(MAGIC)
    for begin, end in [*indexed, (summary_start, summary_start)]:
        while position < begin:
            opcode, position = reader.prefix(position)
            if opcode in (0, records.MESSAGE, records.CHUNK):
                raise NotIndexedError
        if position > begin:
            raise ContainerError("its summary lists chunks that overlap other records")
        position = end
