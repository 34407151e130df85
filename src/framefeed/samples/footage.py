"""One camera's pictures in one episode: a video, image files, or pictures that lie end to end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.encodings import raw_config
from framefeed.codecs.images import image_shape
from framefeed.codecs.raw import STILL
from framefeed.codecs.stream import CodecConfig
from framefeed.counters import Counters
from framefeed.engine.stills import PackedStills
from framefeed.samples.source import StreamShare, places_by_value
from framefeed.samples.spans import edges_of
from framefeed.storage.given import array_source
from framefeed.storage.late import LateFiles
from framefeed.storage.source import Location
from framefeed.video.indexes import cached_stream
from framefeed.video.stream import FileStream

ARRAY_ENCODINGS = {(3, "|u1"): "rgb8", (1, "<u2"): "16uc1"}
"""The arrays of shape (frames, height, width, channels) that are pictures, by their channels and type."""
_IMAGE = CodecConfig(STILL)


class Footage(ABC):
    """Thread-safe, and pickles. Its files are opened on first use."""

    locations: Sequence[Location] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def shape(self, frame_id: int) -> tuple[int, ...] | None:
        """A picture's channels, height and width, with no decode. None if it is too damaged to tell."""

    @abstractmethod
    def share(self, frame_ids: IntArray, slots: IntArray) -> StreamShare:
        """Of frames that `by_stream` put together."""

    def by_stream(self, frame_ids: IntArray, slots: IntArray) -> list[IntArray]:
        return [slots]


class VideoFile(Footage):
    def __init__(self, location: Location, files: LateFiles) -> None:
        self.locations, self._files = [files.anchored(location)], files

    @property
    def stream(self) -> FileStream:
        return cached_stream(self._files.open(self.locations[0]))

    def __len__(self) -> int:
        return len(self.stream)

    def shape(self, frame_id: int) -> tuple[int, ...]:
        return (3, *self.stream.upright_size)

    def share(self, frame_ids: IntArray, slots: IntArray) -> StreamShare:
        return StreamShare(self.stream, frame_ids, slots)


class ImageFiles(Footage):
    """Each file is a stream of its own."""

    def __init__(self, locations: Sequence[Location], files: LateFiles) -> None:
        self.locations, self._files = list(map(files.anchored, locations)), files

    def __len__(self) -> int:
        return len(self.locations)

    def shape(self, frame_id: int) -> tuple[int, ...] | None:
        file = self._files.open(self.locations[frame_id])
        return image_shape(file.read(0, file.size))

    def by_stream(self, frame_ids: IntArray, slots: IntArray) -> list[IntArray]:
        return [slots[places] for places in places_by_value(frame_ids)]

    def share(self, frame_ids: IntArray, slots: IntArray) -> StreamShare:
        file = self._files.open(self.locations[frame_ids[0]])
        return StreamShare(PackedStills(file, _IMAGE, (0, file.size)), np.zeros_like(frame_ids), slots)


class PackedPictures(Footage):
    def __init__(self, stream: PackedStills) -> None:
        self._stream = stream

    @classmethod
    def of_images(cls, images: Sequence[bytes], name: str, counters: Counters, is_cached: bool) -> Self:
        data = array_source(np.frombuffer(b"".join(images), np.uint8), name, counters, is_cached)
        return cls(PackedStills(data, _IMAGE, edges_of(list(map(len, images))).tolist()))

    @classmethod
    def of_array(cls, array: NDArray[Any], name: str, counters: Counters, is_cached: bool) -> Self:
        count, height, width, channels = array.shape
        config = raw_config(ARRAY_ENCODINGS[channels, array.dtype.str], width, height, 0, big_endian=False)
        edges = range(0, array.nbytes + 1, array.nbytes // count)
        return cls(PackedStills(array_source(array, name, counters, is_cached), config, edges))

    def __len__(self) -> int:
        return len(self._stream)

    def shape(self, frame_id: int) -> tuple[int, ...] | None:
        if (config := self._stream.config) != _IMAGE:
            return 3 if config.extradata.endswith(b"rgb8") else 1, config.height, config.width
        return image_shape(self._stream.fetch([(frame_id, frame_id + 1)])[0]().data[0])

    def share(self, frame_ids: IntArray, slots: IntArray) -> StreamShare:
        return StreamShare(self._stream, frame_ids, slots)
