"""MP4 and MOV, indexed from their tables without reading media data."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from framefeed.arguments import IntArray
from framefeed.video.boxes import Box, Boxes, TopLevel
from framefeed.video.mp4_codec import codec_config, picture_size
from framefeed.video.mp4_samples import Samples, fragment_samples, table_samples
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


class _VideoTrak:
    def __init__(self, boxes: Boxes, media: Boxes) -> None:
        self.boxes = boxes
        self.media = media
        self.information = media.need(b"minf").by_kind()
        self.tables = self.information.need(b"stbl").by_kind()
        self.entries = list(self.tables.need(b"stsd").children(8))
        if not self.entries:
            raise ContainerError("a video track has no sample description")
        width, height = picture_size(self.entries[0])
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


def _sample_runs(movie: Boxes, trak: _VideoTrak, top_level: Iterator[tuple[int, Box]]) -> Iterator[Samples]:
    """The samples that the movie box lists, and then those of each fragment."""
    samples, end_time = table_samples(trak.tables)
    yield samples
    if b"mvex" in movie:
        fragments = ((offset, box) for offset, box in top_level if box.kind == b"moof")
        yield from fragment_samples(movie[b"mvex"], fragments, trak.header[0], end_time, len(samples.sizes))


def _read_track(
    file: TopLevel, movie: Boxes, trak: _VideoTrak, top_level: Iterator[tuple[int, Box]]
) -> Track:
    samples, *runs = _sample_runs(movie, trak, top_level)
    listed = len(samples.sizes)
    if runs:
        samples = Samples(*map(np.concatenate, zip(samples, *runs)))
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
    configs = {number: codec_config(trak.entries[number - 1]) for number in set(used)}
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
