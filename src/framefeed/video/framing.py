"""Where the framing of a Matroska or AVI file breaks off. FFmpeg's demuxers step over that in silence."""

import struct
from collections.abc import Callable
from typing import NamedTuple

from framefeed.storage.source import Source

_HEAD_BYTES = 12
MAX_ELEMENTS = 1 << 27
_SEGMENT, _CLUSTER, _SIMPLE_BLOCK = 0x18538067, 0x1F43B675, 0xA3
# Every element that RFC 9559 allows at the top of a file, in a segment or in a cluster.
_LEAVES = {0x1A45DFA3, 0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367}
_LEAVES |= {0xEC, 0xBF, 0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF}


class _Element(NamedTuple):
    size: int
    """With its header. 0 for a container whose writer did not know it."""
    step: int
    """To its first child, or for a leaf to the next element."""


def _matroska_element(head: bytes) -> _Element | None:
    name_len = 9 - head[0].bit_length()
    if name_len > 4 or len(head) <= name_len or not head[name_len]:
        return None
    name, size_len = int.from_bytes(head[:name_len]), 9 - head[name_len].bit_length()
    header, unknown = name_len + size_len, (1 << 7 * size_len) - 1
    body = int.from_bytes(head[name_len:header]) & unknown
    # After a block's track come two bytes of time, its flags and its data. A hole may have reached the time.
    if name == _SIMPLE_BLOCK and (head[header:][:1] == b"\0" or head[header + 2 :][:6] == bytes(6)):
        return None
    if name in (_SEGMENT, _CLUSTER):
        return _Element(0 if body == unknown else header + body, header)
    return _Element(header + body, header + body) if name in _LEAVES else None


def _avi_element(head: bytes) -> _Element | None:
    if len(head) < 8 or not all(32 <= byte < 127 for byte in head[:4]):
        return None
    name, body = struct.unpack_from("<4sI", head)
    if name in (b"RIFF", b"LIST"):
        return _Element(0 if body in (0, 0xFFFFFFFF) else 8 + body, 12)
    return _Element(8 + body, 8 + body + body % 2)


_READERS: dict[str, Callable[[bytes], _Element | None]] = {"matroska": _matroska_element, "avi": _avi_element}


class Framing:
    """Walks the elements in step with the demuxer, so that a remote file is fetched once."""

    def __init__(self, source: Source, container_format: str) -> None:
        self._source = source
        self._element = _READERS[container_format]
        self._position = self._previous = self._promised_end = self._count = 0
        self._ends_are_known = True
        self.broken_at: int | None = None
        """The first byte that cannot be trusted, once the walk has come to it."""

    def holds_at(self, position: int) -> bool:
        """Whether the framing holds through the element at `position`, and at the header after it."""
        size = self._source.size
        while self.broken_at is None and self._previous <= position:
            if self._position >= size:
                self.broken_at = size if self._promised_end > size else None
                break
            self._step(bytes(self._source.read(self._position, min(_HEAD_BYTES, size - self._position))))
        return self.broken_at is None or position < self.broken_at

    def _step(self, head: bytes) -> None:
        element, position, size = self._element(head), self._position, self._source.size
        self._count += 1
        if element is None and self._ends_are_known and position >= self._promised_end:
            self._position = size  # Padding after a finished file.
        elif element is None or self._count > MAX_ELEMENTS:
            # What hit this header may have begun inside the element before it.
            self.broken_at = self._previous if len(head) == _HEAD_BYTES else position
        elif position + element.step > size + 1 or element.step >= element.size > size - position:
            self.broken_at = position
        else:
            self._ends_are_known &= bool(element.size)
            self._promised_end = max(self._promised_end, position + element.size)
            self._previous, self._position = position, position + element.step
