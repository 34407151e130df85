"""Fetch in one place, decode in another: GOP groups, their decoder, and the way back to requests."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from framefeed.arguments import checked_indices, whole_number
from framefeed.counters import Counters
from framefeed.engine.engine import Engine, Request
from framefeed.errors import BadTypeError, BadValueError
from framefeed.executor import map_parallel
from framefeed.pixels.output import process_buffers
from framefeed.storage.formats import open_file
from framefeed.storage.source import Access, Location
from framefeed.video.bundle import BundleStream, pack_bundle
from framefeed.video.frames import Frames, pixel_format
from framefeed.video.indexes import cached_stream
from framefeed.video.stream import TimedStream, with_current
from framefeed.video.video import Video

T = TypeVar("T")

_OPEN_WIDTH = 16


@dataclass(frozen=True)
class GopGroup:
    """What one request needs of one GOP. It is plain data, which pickles and outlives its source.

    Attributes:
        gop_data: The GOP's encoded packets and codec parameters, with a version and a checksum.
        source_index: The request's position in the call to `gop_groups`.
        source_name: The video's path or URL.
        frame_ids: The numbers of the frames that are wanted, sorted and unique.
        frame_positions: For each of `frame_ids`, its positions in the request.
        first_frame_id: The number of the GOP's first frame.
        gop_len: How many frames the GOP has.
    """

    gop_data: bytes = field(repr=False)
    source_index: int
    source_name: str
    frame_ids: list[int]
    frame_positions: list[list[int]]
    first_frame_id: int
    gop_len: int
    _request_len: int | None = field(default=None, repr=False)
    """Lets `scatter` see that a request's last groups are missing."""


def gop_groups(
    requests: Iterable[tuple[Location | Video, Iterable[int]]],
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> list[GopGroup]:
    """Fetch the encoded packets that some frames need, so that another process can decode them.

    Args:
        requests: Pairs of a source and its frame numbers. A source is a path, a URL, a `ByteSpan`, or an
            open `Video`, whose stream and counters are then used.
        storage_options: Credentials and settings for remote sources.

    Returns:
        One group for each request and each GOP that it touches: by request, and then in frame order.

    Raises:
        OSError: A source is missing or cannot be read.
        IndexError: A video has no such frame.
        ValueError: A request has no frames, or its source is not a video or is cut off.
    """
    pairs = list(requests) if isinstance(requests, Iterable) else [requests]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise BadTypeError("gop_groups takes a list of (source, frame numbers) pairs.")
    access = Access(storage_options=storage_options)
    streams = map_parallel("open", _OPEN_WIDTH, partial(_open, access), [source for source, _ in pairs])
    asked = [list(indices) if isinstance(indices, Iterator) else indices for _, indices in pairs]
    return with_current(streams, partial(_groups, asked))


def _groups(asked: list[Any], streams: list[TimedStream]) -> list[GopGroup]:
    planned = []
    for source_index, (stream, indices) in enumerate(zip(streams, asked)):
        positions = defaultdict(list)
        frame_ids = checked_indices(indices, len(stream), stream.name, "frame").tolist()
        for position, frame_id in enumerate(frame_ids):
            positions[frame_id].append(position)
        if not positions:
            raise BadValueError(f"{stream.name}: request {source_index} asks for no frames. Leave it out.")
        by_gop = defaultdict(list)
        for frame_id in sorted(positions):
            by_gop[stream.gop(frame_id)].append(frame_id)
        fetches = stream.fetch([(gop.first_packet, gop.stop_packet) for gop in by_gop])
        count = sum(map(len, positions.values()))
        planned += [(source_index, stream, positions, count, *each) for each in zip(by_gop.items(), fetches)]
    groups = []
    for source_index, stream, positions, count, (gop, frame_ids), fetch in planned:
        packets = fetch()
        for frame_id, packet in zip(frame_ids, stream.locate(np.array(frame_ids))[0].tolist()):
            if packet >= gop.first_packet + len(packets.data):
                raise BadValueError(
                    f"{stream.name}, frame {frame_id}: the file ends before its data, so it was cut off.",
                    kind="cut_short",
                    file=stream.name,
                    remedy="Copy the file again, or leave this part of it out.",
                )
        data, places = pack_bundle(stream, gop, packets), [positions[frame_id] for frame_id in frame_ids]
        groups.append(GopGroup(data, source_index, stream.name, frame_ids, places, *gop[:2], count))
    return groups


def _open(access: Access, source: Location | Video) -> TimedStream:
    if isinstance(source, Video):
        return source._stream
    return cached_stream(open_file(source, access, "a video"))


class Decoder:
    """Decodes GOP groups from any sources, on at most `decode_parallelism` threads.

    It is thread-safe, survives a fork, and pickles. Threads and decoders are shared by the process and
    bounded, so leaving the `with` block only ends the use of this object.

    Args:
        device: "cpu" gives NumPy arrays. "cuda", "cuda:N" or such a `torch.device` gives tensors there.
        decode_parallelism: The most decodes at once. The default is this process's share of the cores.
        hardware_decode: On a GPU, "auto" uses NVDEC for long GOPs that it can decode, "require" uses it for
            every stream or raises, and "off" decodes on the CPU.
    """

    def __init__(
        self, device: Any = "cpu", decode_parallelism: int | None = None, *, hardware_decode: str = "auto"
    ) -> None:
        self._engine = Engine(decode_parallelism, Counters(), device, hardware_decode)
        self._closed = False

    @property
    def counters(self) -> Counters:
        """The packets decoded so far."""
        return self._engine.counters

    @property
    def decode_routes(self) -> Mapping[str, str]:
        """On a GPU, the route that each stream read so far took, and why."""
        return self._engine.decode_routes

    def decode_groups(
        self,
        groups: Iterable[GopGroup],
        as_bgr: bool = False,
        *,
        image_size: tuple[int, int] | None = None,
        letterbox: bool = False,
        dtype: Any = "uint8",
        rotate: bool = True,
    ) -> list[Frames]:
        """Decode the frames that each group asks for.

        Args:
            groups: Groups from `gop_groups`, of any codecs and sizes.
            as_bgr: Whether to give the channels as blue, green and red.
            image_size: The (height, width) to resize to. The default is the stored size.
            letterbox: Whether to keep the aspect ratio, and pad to `image_size` in black. True centres the
                picture, and "top_left" puts the padding above it and to its left.
            dtype: "uint8", or "uint16" to keep more than 8 bits: RGB scaled to 65535, or one channel of a
                grey stream's own values.
            rotate: Whether to apply the rotation and mirroring that the container asks for.

        Returns:
            One `Frames` for each group, in the order of its `frame_ids`.

        Raises:
            ValueError: A group is damaged, or this decoder is closed.
        """
        if self._closed:
            raise BadValueError("This Decoder is closed. Make a new one.")
        pixels = pixel_format(image_size, letterbox, dtype, rotate=rotate, bgr=as_bgr)
        requests, times, firsts = [], [], dict[int, tuple[bytes, str]]()
        for group in _listed(groups, GopGroup, "decode_groups"):
            stream = BundleStream(data := group.gop_data, group.source_name, group.first_frame_id)
            # Equal bundles share a decode. A checksum alone is too short to tell all GOPs apart.
            first, identity = firsts.setdefault(stream.checksum, (data, stream.identity))
            if first is data or bytes(first) == bytes(data):
                stream.identity = identity
            frame_ids = np.array([whole_number("Each of frame_ids", n, 0) for n in group.frame_ids], np.int64)
            within = frame_ids - stream.first_frame_id
            if not len(within) or within.min() < 0 or within.max() >= len(stream):
                raise BadValueError(
                    f"{stream.name}: frame_ids {list(group.frame_ids)} are not among the {len(stream)} "
                    f"frames from {stream.first_frame_id} that gop_data holds. Fetch them with gop_groups."
                )
            output = self._engine.output(pixels, len(frame_ids))
            requests.append(Request(stream, frame_ids, output, np.arange(len(frame_ids))))
            times.append(stream.times_ns[within])
        self._engine.read(requests)
        return [Frames(each.output.take(0), each.frame_ids, when) for each, when in zip(requests, times)]

    def close(self) -> None:
        """Refuse any further use. There is nothing to release."""
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listed(values: Iterable[T], kind: type[T], function: str) -> list[T]:
    items = list(values) if isinstance(values, Iterable) else None
    if items is None or not all(isinstance(item, kind) for item in items):
        raise BadTypeError(f"{function} takes a list of {kind.__name__} objects. Put a single one in a list.")
    return items


def scatter(groups: Iterable[GopGroup], decoded: Iterable[Frames]) -> list[Frames]:
    """Put decoded groups together again as the requests that they came from.

    Args:
        groups: All the groups of one call to `gop_groups`.
        decoded: What `Decoder.decode_groups` made of them, in the same order.

    Returns:
        One `Frames` for each request, in its own order and with its duplicates, in memory of its own.

    Raises:
        ValueError: Groups are missing or repeated, or a request's frames differ in size.
    """
    groups, decoded = _listed(groups, GopGroup, "scatter"), _listed(decoded, Frames, "scatter")
    if len(groups) != len(decoded) or any(
        list(group.frame_ids) != frames.indices.tolist() for group, frames in zip(groups, decoded)
    ):
        raise BadValueError("scatter needs the groups, and what decode_groups made of them, in one order.")
    by_request: dict[int, list[tuple[GopGroup, Frames]]] = defaultdict(list)
    for group, frames in zip(groups, decoded):
        by_request[group.source_index].append((group, frames))
    if missing := [number for number in range(len(by_request)) if number not in by_request]:
        raise BadValueError(
            f"scatter has no group of request {missing[0]}, so later results would shift. "
            "Pass all the groups of one gop_groups call."
        )
    return [_gather(parts) for _, parts in sorted(by_request.items())]


def _gather(parts: list[tuple[GopGroup, Frames]]) -> Frames:
    name, like = parts[0][0].source_name, parts[0][1].data
    places = sorted(
        (position, part, row)
        for part, (group, _) in enumerate(parts)
        for row, positions in enumerate(group.frame_positions)
        for position in positions
    )
    if [place[0] for place in places] != list(range(parts[0][0]._request_len or len(places))):
        raise BadValueError(f"{name}: groups are missing or repeated. Pass those of one gop_groups call.")
    if any(frames.data.shape[1:] != like.shape[1:] for _, frames in parts):
        raise BadValueError(f"{name}: its frames differ in size. Pass image_size to decode_groups.")
    shape = (len(places), *like.shape[1:])
    data = (
        process_buffers.get().empty(shape, like.dtype)
        if isinstance(like, np.ndarray)
        else like.new_empty(shape)
    )
    indices, times = np.empty((2, len(places)), np.int64)
    for position, part, row in places:
        frames = parts[part][1]
        data[position] = frames.data[row]
        indices[position], times[position] = frames.indices[row], frames.timestamps_ns[row]
    return Frames(data, indices, times)
