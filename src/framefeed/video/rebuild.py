"""An index from the headers of all packets, which overrule the container. See Note [Verified indexes].

A decoder is asked only what the headers leave open.
"""

import zlib
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.bitstream import with_parameter_sets
from framefeed.codecs.headers import NO_POSITION, NalReader, Role, header_reader
from framefeed.codecs.stream import CodecConfig, StreamIndex
from framefeed.executor import check_stop
from framefeed.pixels.convert import plane_view
from framefeed.pixels.picture import Picture
from framefeed.storage.source import Buffer, Source
from framefeed.video.track import ContainerError, Track, build_index, check_limits, packets_of, pictures_of
from framefeed.video.verifier import MAX_SHIFT

MAX_CONFIG_BYTES = 1 << 26
# How far a doubtful keyframe is followed, if no sure one comes sooner.
_TRIAL_PACKETS = 256
_MAX_OVERLAP = 4

Flags = NDArray[np.bool_]
NO_TIME = -(1 << 62)


class Scan:
    """The headers of a track's packets, added in decode order."""

    def __init__(self, config: CodecConfig) -> None:
        self.rows = array("q")
        """Each packet's role and position."""
        self.is_exact = True
        self.own_configs: dict[int, CodecConfig] = {}
        """For the keyframes that rest on parameter sets from earlier packets."""
        self._configs: dict[tuple[Any, ...], CodecConfig] = {}
        self._config_bytes = self._lone_fields = 0
        self.configure(config)

    def configure(self, config: CodecConfig) -> None:
        """For the packets from here on."""
        self._config, self._reader = config, header_reader(config)
        self._configured = self._reader.sets.copy() if isinstance(self._reader, NalReader) else {}
        self._changed: set[tuple[int, int]] = set()

    def add(self, data: Buffer) -> Role:
        reader = self._reader
        header = reader.read(data)
        self.is_exact &= reader.is_exact
        if isinstance(reader, NalReader):
            self._changed.update(
                name for name in reader.sent if reader.sets[name] != self._configured.get(name)
            )
            if header[0] in (Role.KEY, Role.OPEN_KEY, Role.ENTRY) and self._changed.difference(reader.sent):
                self.own_configs[len(self.rows) // 2] = self._with_sets(reader)
            self._lone_fields = (self._lone_fields + 1) * reader.is_lone_field
            if self._lone_fields > 3:
                raise ContainerError(
                    "its interlaced pictures have a packet for each field",
                    "unsupported",
                    "Encode it again with `ffmpeg -i IN -vf yadif OUT.mp4`.",
                )
        self.rows.extend(header)
        return header[0]

    def _with_sets(self, reader: NalReader) -> CodecConfig:
        units = [reader.sets[name][0] for name in sorted(reader.sets)]
        if (key := (self._config, *units)) not in self._configs:
            self._configs[key] = with_parameter_sets(self._config, units)
            self._config_bytes += sum(map(len, units))
            if self._config_bytes > MAX_CONFIG_BYTES:
                raise ContainerError(
                    f"its parameter sets are past the limit of {MAX_CONFIG_BYTES} bytes", "too_large"
                )
        return self._configs[key]


def scan_track(source: Source, track: Track) -> Scan:
    check_limits(track)
    # A few bytes of tables can list millions of packets, all in one place or past the end.
    work = np.where(track.offsets + track.sizes <= source.size, track.sizes, 0).clip(1).sum()
    if work > _MAX_OVERLAP * source.size:
        raise ContainerError(f"its tables are wrong, and list far more packets than {source.size} bytes hold")
    scan = Scan(track.configs[0])
    for config, (first, stop) in zip(track.configs, _sections(track)):
        scan.configure(config)
        for data in packets_of(source, track, first, stop):
            check_stop()
            scan.add(data)
    return scan


def _sections(track: Track) -> Iterator[tuple[int, int]]:
    return pairwise([*track.config_starts, len(track.sizes)])


def rebuilt_index(source: Source, track: Track, scan: Scan) -> StreamIndex:
    check_limits(track)
    roles, positions = np.array(scan.rows, np.int64).reshape(-1, 2).T.copy()
    is_empty = track.sizes == 0  # Writers list these for a dropped frame, or for the end of the stream.
    roles[is_empty], positions[is_empty] = Role.HIDDEN, NO_POSITION
    is_key = (roles <= Role.OPEN_KEY) | (track.is_key & (roles == Role.UNKNOWN))
    is_hidden = roles == Role.HIDDEN
    _open_at_entry(source, track, roles, is_key, is_hidden)
    order, is_sure = _order_by_headers(track, positions, is_key, is_hidden)
    doubtful = np.flatnonzero((roles == Role.ENTRY) & track.is_key & ~is_key)
    is_unread = not scan.is_exact and (roles[~is_empty] == Role.UNKNOWN).all()
    is_claimed = track.has_order and not is_hidden.any() and (np.diff(track.show_times[order]) > 0).all()
    if is_unread or len(doubtful) or not (is_sure and (scan.is_exact or is_claimed)):
        decoded = _decoded(source, track, 0 if is_unread else int(is_key.argmax()))
        order = np.array(list(decoded), np.int64)
        is_hidden = ~np.isin(np.arange(len(roles)), order)
        if is_unread:
            is_key[order] = [each.is_key for each in decoded.values()]
            is_key[order[:1]] = True  # Some decoders call no picture a keyframe.
        _try_keyframes(source, track, scan, decoded, doubtful, is_key)
    ranks = np.full(len(roles), len(roles))
    ranks[order] = np.arange(len(order))
    ranks[is_key & is_hidden] = np.minimum.accumulate(ranks[::-1])[::-1][is_key & is_hidden]
    frames = np.flatnonzero(~is_hidden[track.packet_of_frame])
    edits = np.searchsorted(track.edit_starts, frames, "right")
    frames = frames[np.lexsort((ranks[track.packet_of_frame[frames]], edits))]
    index = build_index(
        source,
        replace(
            _with_own_configs(track, scan, is_key),
            is_key=is_key,
            show_times=ranks,
            packet_of_frame=track.packet_of_frame[frames],
            # Where a container has decode times alone, the nth picture that shows takes the nth of them.
            times_ns=track.times_ns[frames if track.has_order else np.sort(frames)],
        ),
    )
    # No picture is expected of these, as of leading pictures.
    index.start_of_packet[is_hidden if track.configs[0].codec in ("h264", "hevc") else is_empty] = -1
    times_ns = _rising_times(index.times_ns, index.gop_edges, track.frame_ns)
    faults = _faults(track, index, is_key, frames)
    if track.has_order and (orphans := _leading_after_joins(index)):
        index.sizes[orphans] = 0  # They keep their numbers, and are errors.
        faults["it is joined at an open GOP, whose leading pictures have lost their references"] = True
    if track.has_order and (np.diff(index.times_ns[index.times_ns != NO_TIME]) <= 0).any():
        faults["its display times repeat, or go back"] = False
    return replace(
        index,
        times_ns=times_ns,
        is_verified=True,
        correction="; ".join(faults) or None,
        changes_frames=any(faults.values()),
    )


def _leading_after_joins(index: StreamIndex) -> list[int]:
    """The packets of leading pictures with which the clock starts again. See Note [Open GOPs].

    The pictures before them belong to another recording, which a decoder may take for their references.
    """
    packets, times_ns, orphans = index.packet_of_frame, index.times_ns, list[int]()
    for begin, key in pairwise(index.gop_edges[:-1].tolist() if index.has_open_gops else []):
        first = key - np.count_nonzero(packets[begin:key] > packets[key])
        before, after = times_ns[max(0, first - 2) : first], times_ns[first : key + 2]
        if len(before) and after.min() > NO_TIME and after.max() < before.min():
            orphans += packets[first:key].tolist()
    return orphans


def _faults(track: Track, index: StreamIndex, is_key: Flags, frames: IntArray) -> dict[str, bool]:
    """What the container got wrong, and whether a reader that trusts it gets other frames for that."""
    first, flags = int(is_key.argmax()), track.is_key if track.has_flags else is_key
    shown = frames[track.packet_of_frame[frames] >= first]
    claimed = np.count_nonzero(track.packet_of_frame >= first)
    found = [
        ((flags & ~is_key).any(), "it flags packets as keyframes that are none", True),
        (
            (is_key & ~flags).any(),
            "it leaves keyframes unflagged",
            not flags[first] or not flags[list(track.config_starts[1:])].all(),
        ),
        (
            track.has_order and (np.diff(shown) < 0).any(),
            "its display times put frames in another order than the bitstream does",
            True,
        ),
        (
            track.has_order
            and len(shown) < claimed
            and not (track.configs[0].codec == "vp8" and track.sizes.all()),
            "it lists packets as frames that show no picture",
            True,
        ),
        (not set(index.configs) <= set(track.configs), "its codec parameters change unannounced", True),
    ]
    return {text: bool(matters) for is_found, text, matters in found if is_found}


def _open_at_entry(source: Source, track: Track, roles: IntArray, is_key: Flags, is_hidden: Flags) -> None:
    """A stream that was cut may begin to show before its first keyframe, where a decoder recovers."""
    first_key = int(np.append(is_key, True).argmax())
    entries = np.flatnonzero(roles[:first_key] == Role.ENTRY)
    if len(entries):
        first = int(entries[0])
        shown = [packet for packet, _ in pictures_of(source, track, track.configs[0], first, first_key)]
        is_key[first], is_hidden[first:first_key] = bool(shown), True
        is_hidden[shown] = False


def _order_by_headers(
    track: Track, positions: IntArray, is_key: Flags, is_hidden: Flags
) -> tuple[IntArray, bool]:
    """The packets that show, in display order, and whether their positions leave no doubt of it."""
    gops = is_key.cumsum()
    is_lost = (positions == NO_POSITION) & ~is_hidden
    for gop in np.unique(gops[is_lost]).tolist():
        packets = np.arange(*gops.searchsorted([gop, gop + 1]))
        packets = packets[~is_hidden[packets]]
        positions[packets] = _with_lost(positions[packets], track.show_times[packets], track.has_order)
    order = np.lexsort((positions, gops))
    order = order[~is_hidden[order]]
    is_tied = (np.diff(positions[order]) == 0) & (np.diff(gops[order]) == 0) & (gops[order[1:]] > 0)
    return order, not is_tied.any()


def _with_lost(positions: IntArray, show_times: IntArray, has_order: bool) -> IntArray:
    """Positions for a GOP with damaged packets. They go where the container says, or else in the gaps."""
    is_known = positions != NO_POSITION
    known = positions[is_known]
    if has_order and (np.diff(show_times[is_known][known.argsort()]) > 0).all():
        return show_times.argsort(kind="stable").argsort()
    step, taken = int(np.gcd.reduce(np.diff(known))) or 1, set(known.tolist())
    start = int(positions[0]) if is_known[0] else min(taken, default=0) - step
    free = (position for position in count(start, step) if position not in taken)
    positions[~is_known] = np.fromiter(free, np.int64, len(positions) - len(known))
    return positions


class _Decoded(NamedTuple):
    rank: int
    is_key: bool
    checksum: int | None


def _checksum(picture: Picture | None) -> int | None:
    if picture is None or isinstance(picture, np.ndarray):
        return None
    return zlib.crc32(b"".join(plane_view(plane).tobytes() for plane in picture.planes))


def _decoded(source: Source, track: Track, begin: int) -> dict[int, _Decoded]:
    """By packet, in display order: what a decode from `begin` shows."""
    decoded: dict[int, _Decoded] = {}
    for config, (first, stop) in zip(track.configs, _sections(track)):
        for packet, picture in pictures_of(source, track, config, max(begin, first), stop):
            is_key = getattr(picture, "key_frame", track.is_key[packet])
            checksum = _checksum(picture) if config.codec == "h264" else None
            if track.sizes[packet]:
                decoded.setdefault(packet, _Decoded(len(decoded), is_key, checksum))
    return decoded


def _try_keyframes(
    source: Source, track: Track, scan: Scan, decoded: dict[int, _Decoded], doubtful: IntArray, is_key: Flags
) -> None:
    """Accept those from which a decoder gives the same pictures as it does from the start."""
    for first in reversed([packet for packet in doubtful.tolist() if packet in decoded]):
        stop = first + 1 + int(np.append(is_key[first + 1 : first + _TRIAL_PACKETS], True).argmax())
        config = scan.own_configs.get(first) or track.config_of(first)
        later = [each for each in range(first, stop) if each in decoded and decoded[each] >= decoded[first]]
        expected = sorted(later, key=decoded.__getitem__, reverse=True)
        for packet, picture in pictures_of(source, track, config, first, stop):
            if packet in decoded and decoded[packet] >= decoded[first]:
                if expected[-1:] != [packet] or _checksum(picture) != decoded[packet].checksum:
                    break
                expected.pop()
        is_key[first] = not expected


def _with_own_configs(track: Track, scan: Scan, is_key: Flags) -> Track:
    if not scan.own_configs:
        return track
    by_start = {0: track.configs[0]}
    config = by_start[0]
    for packet in np.flatnonzero(is_key).tolist():
        if (own := scan.own_configs.get(packet) or track.config_of(packet)) != config:
            config = by_start[packet] = own
    return replace(track, configs=tuple(by_start.values()), config_starts=tuple(by_start))


def _rising_times(times_ns: IntArray, gop_edges: IntArray, frame_ns: float) -> IntArray:
    """Times for frames in their true order, from a container's, which may be missing or out of order.

    It is `times_ns` itself if that never falls. `frame_ns` is the step where no two times give one.
    """
    is_known = times_ns != NO_TIME
    if is_known.all() and not (times_ns[1:] < times_ns[:-1]).any():
        return times_ns
    parts = np.split(times_ns, _restarts(times_ns, gop_edges))
    for number, part in enumerate(parts):
        parts[number] = _filled(_in_order(part), frame_ns)
        if number:  # As in FFmpeg, the clock goes on across a join.
            before = parts[number - 1]
            step = before[-1] - before[-2] if len(before) > 1 else round(frame_ns)
            parts[number] += max(0, before[-1] + step - parts[number][0])
    return np.concatenate(parts)


def _restarts(times_ns: IntArray, gop_edges: IntArray) -> list[int]:
    """The keyframes at which the clock is set back, as where files are joined. One wild time is not that."""
    known = times_ns[times_ns != NO_TIME]
    order = known.argsort()
    if np.diff(known[order]).all() and np.abs(order - np.arange(len(order))).max(initial=0) < MAX_SHIFT // 4:
        return []
    restarts, low, high = [], NO_TIME, NO_TIME
    for first, part in zip(gop_edges.tolist(), np.split(times_ns, gop_edges[1:-1])):
        if times := sorted(part[part != NO_TIME].tolist()):
            second = times[:2][-1]
            if second <= low and (second < high or times[0] < low):
                restarts.append(first)
            low, high = second, times[-1]
    return restarts


def _in_order(times_ns: IntArray) -> IntArray:
    """Times that were only dealt to the wrong frames are sorted. Those that cannot have been are dropped."""
    frames = np.flatnonzero(times_ns != NO_TIME)
    known = times_ns[frames]
    if not (known[1:] < known[:-1]).any():
        return times_ns
    order = known.argsort(kind="stable")
    repeats = np.diff(known[order]) == 0
    is_wild = np.append(repeats, False) | np.append(False, repeats)
    is_wild |= np.abs(order - np.arange(len(order))) >= MAX_SHIFT
    kept = order if is_wild.mean() > 0.5 else order[~is_wild]
    times_ns = np.full(len(times_ns), NO_TIME)
    times_ns[frames[np.sort(kept)]] = known[kept]
    return times_ns


def _filled(times_ns: IntArray, frame_ns: float) -> IntArray:
    frames, every = np.flatnonzero(times_ns != NO_TIME), np.arange(len(times_ns))
    if not len(frames):
        return (every * frame_ns + 0.5).astype(np.int64)
    origin = times_ns[frames[0]]
    known = times_ns[frames] - origin
    step = known[-1] / (frames[-1] - frames[0]) if len(frames) > 1 else frame_ns
    guesses = np.interp(every, frames, known) + (every - every.clip(frames[0], frames[-1])) * step
    guesses_ns = origin + np.rint(guesses.clip(-4e18, 4e18)).astype(np.int64)
    return np.where(times_ns == NO_TIME, guesses_ns, times_ns)
