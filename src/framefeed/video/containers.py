"""Where a video file's index comes from: the cache folder, its container's tables, or all of its packets."""

import re
from contextlib import suppress
from dataclasses import replace

from framefeed.codecs.headers import sets_sent
from framefeed.codecs.stream import StreamIndex
from framefeed.errors import BadValueError, Translating
from framefeed.storage.formats import wrong_file
from framefeed.storage.read_ahead import ReadAhead
from framefeed.storage.source import Buffer, Source
from framefeed.video.boxes import TopLevel, starts_with_box
from framefeed.video.demux import index_demuxed
from framefeed.video.index_file import FORMAT, UNCHECKED_FORMAT, load_index, save_index
from framefeed.video.mp4 import read_mp4
from framefeed.video.rebuild import rebuilt_index, scan_track
from framefeed.video.track import COPY_AGAIN, ContainerError, build_index
from framefeed.video.transport import find_cells
from framefeed.video.verifier import HEAD_BYTES, IndexVerifier, is_plausible, odd_packets, starts_as_indexed

_PROBE_BYTES = 1 << 20
# What no stream of NAL units has, and so tells one from a container that holds one.
_NOT_ANNEX_B = re.compile(b"\0\0(\0[^\0\1]|\2|\1[\x80-\xff])")
_PARAMETER_SETS = {
    "hevc": (b"\0\0\1\x42\x01", b"\0\0\1\x44\x01"),
    "h264": (b"\0\0\1[\x27\x47\x67]", b"\0\0\1[\x28\x48\x68]"),
}


# A smaller local file is read through again in less time than a helper takes to start.
MIN_STORED_BYTES = 1 << 24


def open_index(source: Source, stream_index: int | None) -> IndexVerifier:
    """A remote file's index comes from the cache folder if it is there, and is put there if not."""
    key = f"{source.identity}#{stream_index}"
    is_stored, file = source.is_remote and source.is_versioned, ReadAhead(source)
    if _is_worth_storing(source) and (index := _stored(key)):
        return IndexVerifier(index)
    if is_stored and (index := _stored(key, UNCHECKED_FORMAT)) and is_plausible(index):
        if _starts_plainly(index) and not odd_packets(index):
            return IndexVerifier(index, is_start_checked=False)
        index = index if starts_right(TopLevel(source), index) else None
    else:
        index = index_from_tables(file if source.is_remote else source, stream_index)
    if index is None:
        return IndexVerifier(stored_verified_index(source, stream_index, file))
    if is_stored:
        save_index(key, index)
    return IndexVerifier(index)


def _stored(key: str, version: str = FORMAT) -> StreamIndex | None:
    """One of a single frame is not used, since earlier releases may have taken a thumbnail for the film."""
    index = load_index(key, version)
    return index if index and len(index.times_ns) > 1 else None


def _is_worth_storing(source: Source) -> bool:
    return source.is_versioned and (source.is_remote or source.size >= MIN_STORED_BYTES)


def _starts_plainly(index: StreamIndex) -> bool:
    """With a keyframe and then another picture, or in a codec that has nothing but keyframes."""
    return index.configs[0].codec in ("mjpeg", "png") or not index.start_of_packet[:2].any()


def stored_verified_index(
    source: Source, stream_index: int | None, file: ReadAhead | None = None
) -> StreamIndex:
    """It takes a pass over the file, so other processes and later runs find it in the cache folder."""
    key = f"{source.identity}#{stream_index}"
    is_stored = _is_worth_storing(source)
    index = _stored(key) if is_stored else None
    if index is None or not index.is_verified:
        index = verified_index(file or ReadAhead(source), stream_index)
        if is_stored:
            save_index(key, index)
    return index


def _naming_errors(source: Source) -> Translating[ContainerError]:
    def named(error: ContainerError) -> BadValueError:
        message = f"{source.name} cannot be read as a video: {error}."
        return BadValueError(message, kind=error.kind, file=source.name, remedy=error.remedy)

    return Translating(ContainerError, named)


def index_from_tables(source: Source, stream_index: int | None) -> StreamIndex | None:
    """An MP4's index from its tables alone. None if it has no such tables, or they are plainly wrong."""
    file = TopLevel(source)
    # This takes in the head of the first packet too, where the media come first.
    if not starts_with_box(file.read(0, HEAD_BYTES), source.size):
        return None
    with _naming_errors(source):
        try:
            index = build_index(source, read_mp4(file, stream_index))
        except ContainerError as error:
            if error.is_final:
                raise
            return None
    if not (is_plausible(index) and starts_right(file, index)):
        return None
    head = file.read(int(index.offsets[0]), min(HEAD_BYTES, int(index.sizes[0])))
    return replace(index, starts_with_sets=bool(sets_sent(index.configs[0], head)))


def starts_right(file: TopLevel, index: StreamIndex) -> bool:
    def read_head(packet: int, length: int) -> Buffer:
        return file.read(int(index.offsets[packet]), min(length, int(index.sizes[packet])))

    return starts_as_indexed(index, read_head)


def verified_index(source: ReadAhead, stream_index: int | None) -> StreamIndex:
    """Of any container. It reads the whole stream."""
    with _naming_errors(source):
        if not source.size:
            raise ContainerError("it is empty", "cut_short", COPY_AGAIN)
        head = bytes(source.read(0, min(source.size, 32)))
        if starts_with_box(head, source.size):
            return _verified_mp4(source, stream_index)
        if head.startswith(b"\x1a\x45\xdf\xa3"):
            return index_demuxed(source, "matroska", stream_index)
        if head.startswith(b"RIFF") and head[8:11] == b"AVI":
            return index_demuxed(source, "avi", stream_index)
        if error := wrong_file(source, "a video"):
            raise error
        return index_demuxed(source, _bare_format(source), stream_index)


def _verified_mp4(source: Source, stream_index: int | None) -> StreamIndex:
    try:
        track = read_mp4(TopLevel(source), stream_index)
    except ContainerError as refusal:
        if not refusal.is_final:
            with suppress(ContainerError):  # If FFmpeg cannot either, ours is the more exact complaint.
                return index_demuxed(source, "mov", stream_index)
        raise
    return rebuilt_index(source, track, scan_track(source, track))


def _bare_format(source: Source) -> str:
    """One of the formats that have no magic number, and may begin anywhere."""
    head = bytes(source.read(0, min(source.size, _PROBE_BYTES)))
    if find_cells(head):
        return "mpegts"
    stray = _NOT_ANNEX_B.search(head)
    units = head[: stray.start()] if stray else head
    for codec, patterns in _PARAMETER_SETS.items():
        if all(re.search(pattern, units) for pattern in patterns):
            return codec
    raise ContainerError(
        "it is not an MP4, MOV, MKV, WebM, AVI or MPEG-TS file, nor raw H.264 or HEVC",
        "wrong_format",
        "If it is a video, rewrite it with `ffmpeg -i IN -c copy OUT.mkv`.",
    )
