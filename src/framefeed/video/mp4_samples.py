"""The samples of an MP4 track, from its sample tables and from movie fragments (ISO/IEC 14496-12)."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.video.boxes import Box, Boxes
from framefeed.video.track import ContainerError, check_packet_count


class Samples(NamedTuple):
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


def table_samples(tables: Boxes) -> tuple[Samples, int]:
    """The samples that the movie box lists, and the decode time after the last."""
    stsz = tables.need(b"stsz")
    fixed_size, count = stsz.fields("II", 4)
    check_packet_count(count)
    if not count:
        none = np.empty(0, np.int64)
        return Samples(none, none, none.astype(bool), none, none), 0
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
    samples = Samples(offsets, sizes, is_key, show_times, np.repeat(descriptions, repeats)[chunk_of])
    return samples, int(durations.sum())


class _Defaults(NamedTuple):
    description: int = 1
    duration: int = 0
    size: int = 0
    flags: int = 0


def fragment_samples(
    mvex: Box, fragments: Iterable[tuple[int, Box]], track_id: int, decode_time: int, count: int
) -> Iterator[Samples]:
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
                    yield Samples(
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
