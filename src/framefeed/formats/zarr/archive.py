"""A zip file as a folder. A store may have a member for each frame, so their list is kept in arrays."""

import struct
from array import array
from collections.abc import Callable
from functools import partial

import numpy as np
from isal import isal_zlib

from framefeed.errors import BadValueError, MissingFileError
from framefeed.storage.source import Buffer, Folder, Source

MAX_DIRECTORY_BYTES = 1 << 30
MAX_NAME_BYTES = 255
MAX_INFLATED_BYTES = 1 << 30
_END, _ZIP64_LOCATOR, _ZIP64_END = b"PK\5\6", b"PK\6\7", b"PK\6\6"
_TAIL_BYTES = 20 + 22 + 0xFFFF
# The signature, flags, method, CRC, both sizes, three lengths, and the offset of the local header.
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_IN_ZIP64 = 0xFFFFFFFF
_STORED, _DEFLATED, _ENCRYPTED = 0, 8, -1
# A local header is read with its data. This is room for its extra fields, whose length only it tells.
_USUAL_EXTRA_BYTES = 64


def damaged(name: str, cause: str, kind: str = "damaged") -> BadValueError:
    return BadValueError(f"{name}: {cause}.", kind=kind, file=name, remedy="Copy it again.")


class ZipFolder(Folder):
    """Of members with the same name, the last counts, since zarr rewrites a member by appending it."""

    def __init__(self, file: Source) -> None:
        self.name, self.is_remote, self._file = file.name, file.is_remote, file
        try:
            names, facts = _entries(_directory(file))
        except (struct.error, OverflowError):
            raise damaged(file.name, "its list of members is damaged") from None
        self._names, last = np.unique(np.array(names[::-1], "S"), return_index=True)
        self._facts = np.frombuffer(facts, np.int64).reshape(-1, 5)[::-1][last]

    def _position(self, key: bytes) -> int:
        # A longer key would make NumPy widen every name.
        width = self._names.itemsize
        return int(self._names.searchsorted(key[:width], "right" if len(key) > width else "left"))

    def _open(self, relative: str) -> Source:
        at = self._position(key := relative.encode(errors="surrogateescape"))
        if at == len(self._names) or self._names[at] != key:
            name, remedy = f"{self.name}/{relative}", "Make the zip file again from the whole store."
            raise MissingFileError(f"{name}: no such member.", kind="missing_file", file=name, remedy=remedy)
        return ZipMember(self._file, relative, *self._facts[at].tolist())

    def _span(self, relative: str) -> tuple[bytes, int, int]:
        """A subfolder's prefix, and the range of the names that have it."""
        if not (folder := relative.strip("/").encode(errors="surrogateescape")):
            return b"", 0, len(self._names)
        return folder + b"/", self._position(folder + b"/"), self._position(folder + b"0")

    def files_under(self, relative: str) -> list[str]:
        _, first, stop = self._span(relative)
        return [name.decode(errors="surrogateescape") for name in self._names[first:stop].tolist()]

    def folders_in(self, relative: str) -> list[str]:
        (prefix, at, stop), found = self._span(relative), []
        while at < stop:
            name, slash, _ = self._names[at][len(prefix) :].partition(b"/")
            found += [name.decode(errors="surrogateescape")] if name and slash else []
            at = self._position(prefix + name + b"0") if slash else at + 1
        return sorted(found)


def _directory(file: Source) -> bytes:
    """The central directory, which the records at the file's end point to."""
    tail = bytes(file.read(max(0, file.size - _TAIL_BYTES), min(file.size, _TAIL_BYTES)))
    if (end := tail.rfind(_END, 0, max(0, len(tail) - 18))) < 0:
        raise damaged(file.name, "it is no zip file, or is cut off before its list of members", "cut_short")
    disk, size, offset = struct.unpack_from("<4xH6xII", tail, end)
    if end >= 20 and tail.startswith(_ZIP64_LOCATOR, end - 20):
        (at,) = struct.unpack_from("<Q", tail, end - 12)
        record = file.read(at, 56) if at + 56 <= file.size else b""
        signature, disk, size, offset = struct.unpack("<4s12xI20xQQ", record)
        if signature != _ZIP64_END:
            raise struct.error
    if disk:
        cause = f"{file.name} is one part of a split zip file."
        raise BadValueError(cause, kind="unsupported", file=file.name, remedy="Unzip it.")
    if offset + size > file.size:
        raise struct.error
    if size > MAX_DIRECTORY_BYTES:
        cause = f"{file.name}: its list of members is past the limit of {MAX_DIRECTORY_BYTES:,} bytes."
        raise BadValueError(cause, kind="too_large", file=file.name, remedy="Unzip it.")
    return bytes(file.read(offset, size))


def _entries(directory: bytes) -> tuple[list[bytes], "array[int]"]:
    """The names of the files, and for each the five numbers that `ZipMember` takes."""
    names, facts, at = [], array("q"), 0
    while at < len(directory):
        signature, flags, method, crc, packed, size, name_bytes, extra_bytes, comment_bytes, offset = (
            _ENTRY.unpack_from(directory, at)
        )
        extra_at = at + _ENTRY.size + name_bytes
        name, at = directory[at + _ENTRY.size : extra_at], extra_at + extra_bytes + comment_bytes
        if signature != b"PK\1\2" or at > len(directory):
            raise struct.error
        if _IN_ZIP64 in (size, packed, offset):
            size, packed, offset = _wide(directory[extra_at : extra_at + extra_bytes], size, packed, offset)
        if name_bytes <= MAX_NAME_BYTES and not name.endswith(b"/"):
            names.append(name)
            facts.extend((offset, packed, size, _ENCRYPTED if flags & 1 else method, crc))
    return names, facts


def _wide(extra: bytes, *numbers: int) -> list[int]:
    """The numbers, with those that did not fit 32 bits taken from the ZIP64 field."""
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", extra, at + 4))
    return [next(wide) if each == _IN_ZIP64 else each for each in numbers]


class ZipMember(Source):
    """A read of the whole member verifies its checksum. Any read of a deflated one reads all of it."""

    def __init__(
        self, file: Source, path: str, header_at: int, packed: int, size: int, method: int, crc: int
    ) -> None:
        self.name, self.size, self.identity = f"{file.name}/{path}", size, f"{file.identity}@{header_at}"
        self._copy_traits(file)
        self._file, self._path = file, path.encode(errors="surrogateescape")
        self._header_at, self._packed, self._crc = header_at, packed, crc
        self._data_at: int | None = None
        self.is_deflated = method == _DEFLATED
        if method not in (_STORED, _DEFLATED) or (self.is_deflated and size > MAX_INFLATED_BYTES):
            how = (
                "is encrypted" if method == _ENCRYPTED else f"has {size:,} bytes under zip's method {method}"
            )
            remedy = "Unzip the file. To zip it again, use `zip -0 -r`."
            raise BadValueError(f"{self.name} {how}.", kind="unsupported", file=self.name, remedy=remedy)
        if header_at + _LOCAL_HEADER.size + packed > file.size or not (self.is_deflated or packed == size):
            raise damaged(self.name, "its entry in the zip file's list of members is damaged")

    def read(self, offset: int, length: int) -> Buffer:
        return self.start_read(offset, length)()

    def start_read(self, offset: int, length: int) -> Callable[[], Buffer]:
        if not (self.is_deflated or length == self.size):
            return self._start_packed(offset, length)
        return partial(self._verified, self._start_packed(0, self._packed), offset, length)

    def _start_packed(self, offset: int, length: int) -> Callable[[], Buffer]:
        if self._data_at is not None:
            return self._file.start_read(self._data_at + offset, length)
        wanted = _LOCAL_HEADER.size + len(self._path) + _USUAL_EXTRA_BYTES + (0 if offset else length)
        read = self._file.start_read(self._header_at, min(wanted, self._file.size - self._header_at))
        return partial(self._after_header, read, offset, length)

    def _after_header(self, read: Callable[[], Buffer], offset: int, length: int) -> Buffer:
        data = memoryview(read())
        signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(data)
        skip = _LOCAL_HEADER.size + name_bytes + extra_bytes
        is_ours = signature == b"PK\3\4" and data[_LOCAL_HEADER.size :][:name_bytes] == self._path
        if not is_ours or self._header_at + skip + self._packed > self._file.size:
            raise damaged(self.name, "its header in the zip file is damaged")
        self._data_at = self._header_at + skip
        part = data[skip + offset :][:length]
        return part if len(part) == length else self._file.read(self._data_at + offset, length)

    def _verified(self, read: Callable[[], Buffer], offset: int, length: int) -> Buffer:
        data = read()
        if self.is_deflated:
            try:
                data = isal_zlib.decompressobj(-15).decompress(data, self.size + 1)
            except isal_zlib.error as error:  # type: ignore[misc]
                raise damaged(self.name, f"it cannot be inflated ({error})") from None
        if len(data) != self.size or isal_zlib.crc32(data) != self._crc:
            raise damaged(self.name, "it does not match its checksum in the zip file")
        return memoryview(data)[offset : offset + length]
