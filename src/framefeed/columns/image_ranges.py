"""Where the images of a Parquet row group lie in its file, so that each can be read by itself.

Parquet gives only whole row groups. But an encoded image does not compress, so it lies in the file nearly as
it is: cut here and there by the compressor's marks, and without the odd stretch that was said before. The
pieces are found by comparing bytes, so no codec or page layout is known here, and none can mislead. What is
not found is kept beside the ranges.

As a record, in i64: the number of rows; each row's first piece, and the number of pieces; and each piece's
offset and length. Then the kept bytes. An offset below 0 is the complement of one among those.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.storage.source import Buffer

_PROBE_BYTES = 32
_COMPARED_BYTES = 1 << 17
# How much further on than expected a piece may lie: after a compressor's mark, and after a page's header.
_NEAR_BYTES, _FAR_BYTES = 64, 1 << 14
# Images begin alike, so a start that is looked for from afar may be the next image's.
_ALIKE_BYTES = 1024
_MAX_LOST_IMAGES = 8

_Piece: TypeAlias = tuple[int, int]


def _common_length(one: NDArray[np.uint8], other: NDArray[np.uint8]) -> int:
    length = min(len(one), len(other), _COMPARED_BYTES)
    differs = one[:length] != other[:length]
    return first if length and differs[first := int(differs.argmax())] else length


class _Search:
    """Through stored bytes, for images in their order."""

    def __init__(self, stored: bytes, offset: int) -> None:
        self._stored, self._array, self._offset = stored, np.frombuffer(stored, np.uint8), offset
        self._at = 0
        """The end of the last piece that was found."""
        self._passed = 0
        """The bytes of earlier images since then."""
        self._lost = 0
        self.kept = bytearray()

    def _keep(self, data: bytes) -> list[_Piece]:
        self.kept += data
        return [(~(len(self.kept) - len(data)), len(data))] if data else []

    def pieces_of(self, image: bytes) -> list[_Piece]:
        array, pieces = np.frombuffer(image, np.uint8), list[_Piece]()
        done = probe = 0
        step, most = _PROBE_BYTES // 2, 16 + len(image) // 1024
        while probe + _PROBE_BYTES <= len(image) and len(pieces) < most and self._lost < _MAX_LOST_IMAGES:
            slack = _NEAR_BYTES if probe < min(_ALIKE_BYTES, len(image) // 4) else _FAR_BYTES
            limit = self._at + self._passed + probe - done + _PROBE_BYTES + slack
            if (found := self._stored.find(image[probe : probe + _PROBE_BYTES], self._at, limit)) < 0:
                probe, step = probe + step, 2 * step
                continue
            before = _common_length(array[done:probe][::-1], self._array[self._at : found][::-1])
            after = _common_length(array[probe:], self._array[found:])
            pieces += self._keep(image[done : probe - before])
            pieces.append((self._offset + found - before, before + after))
            done = probe = probe + after
            self._at, self._passed, step = found + after, 0, _PROBE_BYTES // 2
        self._passed += len(image) - done
        self._lost = 0 if done else self._lost + 1
        return pieces + self._keep(image[done:])


def find_ranges(images: Any, stored: bytes, offset: int) -> list[Any]:
    """The record's parts, for an Arrow column of images. `stored` is its bytes, from `offset` on."""
    search, edges, pieces = _Search(stored, offset), [0], list[_Piece]()
    seen: dict[int, int] = {}
    for row, scalar in enumerate(images):
        image = scalar.as_py() or b""
        # A dictionary page has each distinct image once.
        if (twin := seen.setdefault(hash(image), row)) < row and images[twin].as_py() == image:
            pieces += pieces[edges[twin] : edges[twin + 1]]
        elif image:
            pieces += search.pieces_of(image)
        edges.append(len(pieces))
    return [np.array([len(images), *edges], np.int64), np.array(pieces, np.int64).reshape(-1), search.kept]


class ImageRanges:
    """Where one row's image lies, from its group's record. It has no pieces if the row has no bytes."""

    def __init__(self, record: NDArray[np.uint8], row: int) -> None:
        words = record[: len(record) // 8 * 8].view(np.int64)
        table = 2 + words.item(0)
        first, stop = words[1 + row : 3 + row].tolist()
        self.pieces: list[list[int]] = words[table + 2 * first : table + 2 * stop].reshape(-1, 2).tolist()
        self._kept = record[8 * (table + 2 * words.item(table - 1)) :].data
        stored = [piece for piece in self.pieces if piece[0] >= 0]
        self.ranges = [(stored[0][0], sum(stored[-1]) - stored[0][0])] if stored else []
        """The one range of the file that holds its pieces, if any does."""

    def image(self, data: Sequence[Buffer]) -> Buffer:
        """From the bytes of `ranges`."""
        parts = [
            self._kept[~offset:][:length] if offset < 0 else data[0][offset - self.ranges[0][0] :][:length]
            for offset, length in self.pieces
        ]
        return parts[0] if len(parts) == 1 else b"".join(parts)
