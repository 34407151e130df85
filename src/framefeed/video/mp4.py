"""MP4 and MOV, indexed from their tables and fragments (ISO/IEC 14496-12) without reading media data."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.stream import CodecConfig
from framefeed.video.boxes import Box, Boxes, TopLevel
from framefeed.video.track import (
    COPY_AGAIN,
    ContainerError,
    Track,
    check_packet_count,
    choose_stream,
    orientation_of,
    to_ns,
)

_EDIT, _WIDE_EDIT = np.dtype(">u4,>i4,>i4"), np.dtype(">u8,>i8,>i4")
_CODEC_OF_ENTRY = {
    kind: codec
    for codec, kinds in {
        "h264": [b"avc1", b"avc3"],
        "hevc": [b"hvc1", b"hev1", b"dvh1", b"dvhe"],
        "av1": [b"av01"],
        "vp8": [b"vp08"],
        "vp9": [b"vp09"],
        "mpeg4": [b"mp4v", b"XVID", b"DIVX", b"FMP4"],
        "mjpeg": [b"jpeg", b"mjpa", b"MJPG"],
        "ffv1": [b"FFV1"],
        "png": [b"png "],
    }.items()
    for kind in kinds
}
_CODEC_OF_OBJECT_TYPE = {
    0x20: "mpeg4",
    0x21: "h264",
    0x23: "hevc",
    0x6C: "mjpeg",
    0x6D: "png",
} | dict.fromkeys(range(0x60, 0x66), "mpeg2video")
_VISUAL_FIELDS_SIZE = 78
_LIMITED, _FULL = 1, 2


class _Samples(NamedTuple):
    """Parallel arrays in decode order. Times are in the track's ticks."""

    offsets: IntArray
    sizes: IntArray
    is_key: NDArray[np.bool_]
    show_times: IntArray
    descriptions: IntArray
    """Which sample description each one uses, counted from 1."""


def _expand(counts: IntArray, values: IntArray, total: int, kind: str) -> IntArray:
    """The first `total` values of a run-length table."""
    ends = np.minimum(counts.cumsum(), total)
    if not len(ends) or ends[-1] < total:
        raise ContainerError(f"its {kind} table covers fewer than its {total} samples")
    return np.repeat(values, ends - np.concatenate(([0], ends[:-1])))


def _table_samples(tables: Boxes) -> tuple[_Samples, int]:
    """The samples that the movie box lists, and the decode time after the last."""
    stsz = tables.need(b"stsz")
    fixed_size, count = stsz.fields("II", 4)
    check_packet_count(count)
    if not count:
        none = np.empty(0, np.int64)
        return _Samples(none, none, none.astype(bool), none, none), 0
    sizes = np.full(count, fixed_size) if fixed_size else stsz.array(">u4", count, 12).astype(np.int64)

    chunks = tables[b"co64"].table(1, ">u8") if b"co64" in tables else tables.need(b"stco").table(1)
    chunk_offsets = chunks[:, 0]
    first_chunks, chunk_lens, descriptions = tables.need(b"stsc").table(3).T
    repeats = np.concatenate((first_chunks[1:], [len(chunk_offsets) + 1]))[: len(first_chunks)] - first_chunks
    if not len(repeats) or first_chunks[0] != 1 or repeats.min() < 0:
        raise ContainerError("its sample-to-chunk table is out of order")
    chunk_lens = np.repeat(chunk_lens, repeats)
    chunk_of = _expand(chunk_lens, np.arange(len(chunk_lens)), count, "chunk")
    before = sizes.cumsum() - sizes
    offsets = chunk_offsets[chunk_of] + before - before[(chunk_lens.cumsum() - chunk_lens)[chunk_of]]

    counts, durations = tables.need(b"stts").table(2).T
    durations = _expand(counts, durations.astype(np.int32).astype(np.int64), count, "time")
    show_times = durations.cumsum() - durations
    if b"ctts" in tables and len(shifts := tables[b"ctts"].table(2)):
        show_times += _expand(shifts[:, 0], shifts[:, 1].astype(np.int32).astype(np.int64), count, "offset")

    is_key = np.full(count, b"stss" not in tables)
    if b"stss" in tables:
        # QuickTime lists the keyframes of open GOPs in a table of their own.
        keys = np.concatenate([tables[k].table(1)[:, 0] for k in (b"stss", b"stps") if k in tables]) - 1
        is_key[keys[(keys >= 0) & (keys < count)] if len(keys) else 0] = True
    samples = _Samples(offsets, sizes, is_key, show_times, np.repeat(descriptions, repeats)[chunk_of])
    return samples, int(durations.sum())


class _Defaults(NamedTuple):
    description: int = 1
    duration: int = 0
    size: int = 0
    flags: int = 0


def _fragment_samples(
    mvex: Box, fragments: Iterable[tuple[int, Box]], track_id: int, decode_time: int, count: int
) -> Iterator[_Samples]:
    """Each run of the track's samples, going on from `count` samples that end at `decode_time`."""
    rows = (box.fields("5I", 4) for box in mvex.children() if box.kind == b"trex")
    track_defaults = {row[0]: _Defaults(*row[1:]) for row in rows}
    for fragment_offset, moof in fragments:
        position = fragment_offset
        for traf in (box for box in moof.children() if box.kind == b"traf"):
            boxes = traf.by_kind()
            track, base, defaults = _fragment_header(boxes.need(b"tfhd"), track_defaults, fragment_offset)
            position = base = position if base is None else base
            if track == track_id and b"tfdt" in boxes:
                decode_time = boxes[b"tfdt"].versioned("I", "q")[0]
            # Other tracks' runs are measured too: a run without an offset begins where the last ended.
            for trun in (box for box in traf.children() if box.kind == b"trun"):
                count += trun.fields("I", 4)[0]
                check_packet_count(count)
                offset, durations, sizes, flags, shifts = _run_fields(trun, defaults)
                position = position if offset is None else base + offset
                if not (abs(position) < 1 << 60 and abs(decode_time) < 1 << 60):
                    raise ContainerError("a fragment's place or time is out of range")
                if track == track_id:
                    yield _Samples(
                        position + sizes.cumsum() - sizes,
                        sizes,
                        flags & 0x01010000 == 0,  # Neither "not a sync sample" nor "depends on others".
                        decode_time + durations.cumsum() - durations + shifts,
                        np.full(len(sizes), defaults.description),
                    )
                    decode_time += int(durations.sum())
                position += int(sizes.sum())


def _fragment_header(
    tfhd: Box, track_defaults: dict[int, _Defaults], fragment_offset: int
) -> tuple[int, int | None, _Defaults]:
    flags, track = tfhd.fields("II")
    position, base = 8, fragment_offset if flags & 0x20000 else None
    if flags & 0x1:
        position, base = 16, tfhd.fields("Q", 8)[0]
    values = list(track_defaults.get(track, _Defaults()))
    for field, bit in enumerate((0x2, 0x8, 0x10, 0x20)):
        if flags & bit:
            (values[field],) = tfhd.fields("I", position)
            position += 4
    return track, base, _Defaults(*values)


def _run_fields(trun: Box, defaults: _Defaults) -> tuple[int | None, IntArray, IntArray, IntArray, IntArray]:
    """A run's data offset, and each sample's duration, size, flags and shift of show time."""
    present, count = trun.fields("II")
    offset = trun.fields("i", 8)[0] if present & 0x1 else None
    position = 8 + 4 * (present & 0x1)
    first_flags = trun.fields("I", position)[0] if present & 0x4 else None
    fallbacks = {0x100: defaults.duration, 0x200: defaults.size, 0x400: defaults.flags, 0x800: 0}
    stored = [bit for bit in fallbacks if present & bit]
    table = trun.array(">u4", count * len(stored), position + (present & 0x4)).reshape(count, len(stored))
    durations, sizes, flags, shifts = (
        table[:, stored.index(bit)].astype(np.int64) if bit in stored else np.full(count, fallback)
        for bit, fallback in fallbacks.items()
    )
    if first_flags is not None:
        flags[:1] = first_flags
    return offset, durations, sizes, flags, shifts.astype(np.int32).astype(np.int64)


class _VideoTrak:
    def __init__(self, boxes: Boxes, media: Boxes) -> None:
        self.boxes = boxes
        self.media = media
        self.information = media.need(b"minf").by_kind()
        self.tables = self.information.need(b"stbl").by_kind()
        self.entries = list(self.tables.need(b"stsd").children(8))
        if not self.entries:
            raise ContainerError("a video track has no sample description")
        width, height = _picture_size(self.entries[0])
        self.pixels = width * height

    @property
    def header(self) -> tuple[int, ...]:
        """The track's ID, and then its display matrix."""
        return self.boxes.need(b"tkhd").versioned("8xI24x2i4x2i", "16xI28x2i4x2i")


def read_mp4(file: TopLevel, stream_index: int | None) -> Track:
    top_level = file.boxes(b"moov", b"moof")
    moov = next((box for _, box in top_level if box.kind == b"moov"), None)
    if moov is None:
        raise ContainerError(
            "it has no whole index (moov box), so it was cut off or never finished", "cut_short", COPY_AGAIN
        )
    movie = moov.by_kind()
    traks = {}
    for number, box in enumerate(box for box in moov.children() if box.kind == b"trak"):
        boxes = box.by_kind()
        media = boxes.need(b"mdia").by_kind()
        if media.need(b"hdlr").fields("4s", 8)[0] == b"vide":
            traks[number] = _VideoTrak(boxes, media)

    def is_film(number: int) -> bool:
        runs = _sample_runs(movie, traks[number], file.boxes(b"moof"))
        return any(count > 1 for count in accumulate(len(run.sizes) for run in runs))

    number, chosen = choose_stream(stream_index, {n: trak.pixels for n, trak in traks.items()}, is_film)
    trak = traks[number]
    _refuse_outside_media(trak.information)
    if trak.entries[0].kind == b"encv":
        raise ContainerError("it is encrypted", "unsupported", "Decrypt it first.", is_final=True)
    try:
        return replace(_read_track(file, movie, trak, top_level), chosen_stream=chosen)
    except ContainerError as error:
        # Through FFmpeg, the change from one sample description to another would go unseen.
        error.is_final |= len(trak.entries) > 1
        raise


def _sample_runs(movie: Boxes, trak: _VideoTrak, top_level: Iterator[tuple[int, Box]]) -> Iterator[_Samples]:
    """The samples that the movie box lists, and then those of each fragment."""
    samples, end_time = _table_samples(trak.tables)
    yield samples
    if b"mvex" in movie:
        fragments = ((offset, box) for offset, box in top_level if box.kind == b"moof")
        yield from _fragment_samples(movie[b"mvex"], fragments, trak.header[0], end_time, len(samples.sizes))


def _read_track(
    file: TopLevel, movie: Boxes, trak: _VideoTrak, top_level: Iterator[tuple[int, Box]]
) -> Track:
    samples, *runs = _sample_runs(movie, trak, top_level)
    listed = len(samples.sizes)
    if runs:
        samples = _Samples(*map(np.concatenate, zip(samples, *runs)))
    if not len(samples.sizes):
        raise ContainerError("its video stream has no frames")

    (ticks_per_s,) = trak.media.need(b"mdhd").versioned("8xI", "16xI")
    (movie_ticks_per_s,) = movie.need(b"mvhd").versioned("8xI", "16xI")
    if not ticks_per_s:
        raise ContainerError("its time scale is 0")
    edits = _edits(trak.boxes, ticks_per_s, movie_ticks_per_s or 1)
    packet_of_frame, times, edit_starts = _apply_edits(
        samples.show_times, edits, fragmented=len(samples.sizes) > listed
    )

    config_starts = [0, *(np.flatnonzero(samples.descriptions[1:] != samples.descriptions[:-1]) + 1).tolist()]
    used = samples.descriptions[config_starts].tolist()
    if not 1 <= min(used) <= max(used) <= len(trak.entries):
        raise ContainerError("its samples use a description that it lacks")
    configs = {number: _codec_config(trak.entries[number - 1]) for number in set(used)}
    return Track(
        samples.offsets,
        samples.sizes,
        samples.is_key,
        samples.show_times,
        packet_of_frame,
        to_ns(times, ticks_per_s),
        tuple(configs[number] for number in used),
        tuple(config_starts),
        orientation_of(*trak.header[1:]),
        file.broken_at if b"mvex" in movie else None,
        edit_starts=edit_starts,
    )


def _refuse_outside_media(information: Boxes) -> None:
    dref = information[b"dinf"].by_kind().get(b"dref") if b"dinf" in information else None
    if dref and any(not entry.fields("I")[0] & 1 and len(entry.body) > 4 for entry in dref.children(8)):
        raise ContainerError(
            "it points to media in another file, which framefeed never opens", "unsupported", is_final=True
        )


def _edits(trak: Boxes, ticks_per_s: int, movie_ticks_per_s: int) -> list[tuple[int, int]]:
    """Each edit's first media time, or -1 for a pause, and its length, both in the track's ticks."""
    elst: Box | None = trak[b"edts"].by_kind().get(b"elst") if b"edts" in trak else None
    if elst is None:
        return []
    version, count = elst.fields("B3xI")
    rows = elst.array(_WIDE_EDIT if version == 1 else _EDIT, count, 8).tolist()
    edits = [(begin, (length * ticks_per_s * 2 // movie_ticks_per_s + 1) // 2) for length, begin, _ in rows]
    if sum(abs(begin) + length for begin, length in edits) >= 1 << 60:
        raise ContainerError("its edit list is out of range")
    return edits


def _apply_edits(
    show_times: IntArray, edits: list[tuple[int, int]], *, fragmented: bool
) -> tuple[IntArray, IntArray, tuple[int, ...]]:
    """The packets that a player shows, in order; when; and the frames at which later edits begin."""
    order = np.argsort(show_times, kind="stable")
    times = show_times[order]
    if all(begin < 0 for begin, _ in edits):
        return order, times + sum(length for _, length in edits), ()
    packets, shown_at = [], []
    now = count = 0
    for begin, length in edits:
        if begin >= 0 and fragmented:
            # The list was written before the fragments, so it can shift them but cannot end them.
            return order, times - begin + now, ()
        if begin >= 0:
            first, stop = times.searchsorted([begin, begin + length]).tolist()
            stop = len(times) if length == 0 and len(edits) == 1 else stop
            count += stop - first
            check_packet_count(count)
            packets.append(order[first:stop])
            # As in FFmpeg, an edit's first whole frame shows when the edit begins.
            shown_at.append(times[first:stop] - times[first : min(first + 1, stop)] + now)
        now += length
    return np.concatenate(packets), np.concatenate(shown_at), tuple(accumulate(map(len, packets[:-1])))


def _picture_size(entry: Box) -> tuple[int, ...]:
    """Width and height."""
    return entry.fields("HH", 24)


def _codec_config(entry: Box) -> CodecConfig:
    if entry.kind not in _CODEC_OF_ENTRY:
        raise ContainerError(f"its codec {entry.kind!r} is not supported", "unsupported")
    codec = _CODEC_OF_ENTRY[entry.kind]
    boxes = entry.by_kind(_VISUAL_FIELDS_SIZE)
    extradata = next((bytes(boxes[k].body) for k in (b"avcC", b"hvcC", b"av1C", b"glbl") if k in boxes), b"")
    if b"esds" in boxes:
        codec, extradata = _elementary_stream(boxes[b"esds"])
    colorspace, color_range = 2, 0
    if (colr := boxes.get(b"colr")) and (style := colr.fields("4s")[0]) in (b"nclx", b"nclc"):
        (colorspace,) = colr.fields("H", 8)
        if style == b"nclx":
            color_range = _FULL if colr.fields("B", 10)[0] & 0x80 else _LIMITED
    width, height = _picture_size(entry)
    return CodecConfig(codec, extradata, width, height, colorspace if colorspace <= 14 else 2, color_range)


def _descriptor(esds: Box, position: int) -> tuple[int, int, int]:
    """An MPEG-4 descriptor's tag, and the start and length of its content."""
    (tag,) = esds.fields("B", position)
    length = 0
    for _ in range(4):
        position += 1
        (byte,) = esds.fields("B", position)
        length = length << 7 | byte & 0x7F
        if byte < 0x80:
            break
    return tag, position + 1, length


def _elementary_stream(esds: Box) -> tuple[str, bytes]:
    _, position, _ = _descriptor(esds, 4)
    (flags,) = esds.fields("B", position + 2)
    position += 3 + 2 * bool(flags & 0x80)
    if flags & 0x40:
        position += 1 + esds.fields("B", position)[0]
    _, position, length = _descriptor(esds, position + 2 * bool(flags & 0x20))
    (object_type,) = esds.fields("B", position)
    if object_type not in _CODEC_OF_OBJECT_TYPE:
        raise ContainerError(f"its MPEG-4 object type {object_type:#x} is not supported", "unsupported")
    extradata = b""
    if length > 13:
        tag, begin, length = _descriptor(esds, position + 13)
        if tag == 5:
            extradata = bytes(esds.body[begin : begin + length])
    return _CODEC_OF_OBJECT_TYPE[object_type], extradata
