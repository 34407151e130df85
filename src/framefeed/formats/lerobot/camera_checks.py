"""The checks of one camera of a LeRobot dataset."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.engine.engine import Engine, Request
from framefeed.errors import BadValueError, FramefeedError, counted
from framefeed.executor import map_parallel
from framefeed.formats.lerobot_base.depth import depth_pixels
from framefeed.formats.lerobot_base.layout import Layout
from framefeed.formats.lerobot_base.source import EpisodeRows, ImageCamera
from framefeed.formats.lerobot_base.videos import VideoCamera, mirror_fault
from framefeed.inspection.report import Advance, Checker
from framefeed.inspection.streams import (
    ONE_SIZE,
    container_faults,
    cut_frames,
    cut_off,
    decoded_sizes,
    upright,
    verified,
)
from framefeed.pixels.convert import Size
from framefeed.samples.meta import camera_info
from framefeed.samples.source import places_by_value
from framefeed.storage.source import open_width
from framefeed.video.stream import FileStream

_CODEC_OF_ENCODER = {"libsvtav1": "av1", "libdav1d": "av1", "libx264": "h264", "avc1": "h264", "h265": "hevc"}


def by_file(
    table: EpisodeRows, file_of_slot: IntArray, open_together: Callable[[list[IntArray]], object]
) -> Iterator[IntArray]:
    """Each file's episodes. Files are first opened many at a time, which hides remote storage's latency."""
    files, width = places_by_value(file_of_slot), open_width(table.is_remote)
    for first in range(0, len(files), width):
        with suppress(FramefeedError):  # The check of the file at fault meets it again.
            open_together(files[first : first + width])
        yield from files[first : first + width]


class CameraCheck:
    """Compares a camera's files with the rows of `table` and with what the metadata declares."""

    def __init__(
        self,
        checker: Checker,
        engine: Engine,
        is_depth: bool,
        layout: Layout,
        table: EpisodeRows,
        key: str,
        camera: VideoCamera | ImageCamera,
    ) -> None:
        self._checker, self._engine, self._decode = checker, engine, checker.decode
        self._is_depth, self._table, self._key, self._camera = is_depth, table, key, camera
        # The stored feature, since `meta` has the shape that `image_size` gives.
        self._info_name, self._feature = layout.info_name, layout.features[key]
        self._slots_by_size: dict[Size, list[int]] = defaultdict(list)

    def run(self, advance: Advance) -> None:
        camera, table = self._camera, self._table
        lengths, counts = np.diff(table.selection.edges), {}
        for slots in by_file(table, camera.file_of_slot, self._index_videos):
            try:
                if isinstance(camera, VideoCamera):
                    stream = self._checked_video(camera, slots)
                    counts[int(camera.file_of_slot[slots[0]])] = stream.name, len(stream)
                else:
                    table.file(int(slots[0])).read([self._key], [])
            except FramefeedError as error:
                self._add(error, slots)
                advance(int(lengths[slots].sum()))
                continue
            for slot in slots.tolist():
                try:
                    if isinstance(camera, VideoCamera) or self._decode or camera.stream(slot).has_paths:
                        self._check_frames(slot)
                except FramefeedError as error:
                    self._add(error, [slot], **self._workaround(slot, error))
                advance(int(lengths[slot]))
            if isinstance(camera, VideoCamera):
                for slot, fault, stops in _offset_faults(camera, table, stream, slots):
                    self._add(fault, [slot], stops_training=stops, **self._workaround(slot, fault))
        for slots, fault in _misplaced_videos(camera, counts) if isinstance(camera, VideoCamera) else ():
            self._add(fault, slots)
        self._check_sizes()
        if self._is_depth:
            self._check_depth()

    def _check_depth(self) -> None:
        """Whether the camera's pictures hold distances. Its first picture stands for all."""
        first, slots = np.zeros(1, np.int64), np.arange(len(self._table.selection.numbers))
        try:
            output = self._engine.output(depth_pixels(self._feature, "mm"), 1)
            for stream, frame_ids, places in self._camera.shares(first, first):
                self._engine.read([Request(stream, frame_ids, output, places)])
        except FramefeedError as error:
            if error.kind in ("unsupported", "bad_metadata"):  # The other checks find the rest.
                error.file = error.file or self._info_name
                self._add(error, slots)

    def _checked_video(self, camera: VideoCamera, slots: IntArray) -> FileStream:
        stream = verified(camera.stream(int(slots[0])), self._decode)
        for error in container_faults(stream):
            self._add(error, slots, stops_training=False)
        self._check_description(stream, slots)
        return stream

    def _index_videos(self, files: list[IntArray]) -> None:
        if isinstance(self._camera, VideoCamera):
            map_parallel("open", len(files), self._camera.stream, [int(slots[0]) for slots in files])

    def _add(self, error: FramefeedError, slots: Any, **more: Any) -> None:
        self._checker.add(error, self._key, self._table.selection.numbers[slots].tolist(), **more)

    def _misdescribed(self, cause: str, slots: Any) -> None:
        name = self._info_name
        error = BadValueError(cause, kind="wrong_description", file=name, remedy="Correct it.")
        self._add(error, slots, stops_training=False)

    def _check_description(self, stream: FileStream, slots: IntArray) -> None:
        declared, name = camera_info(self._feature), self._info_name
        codec = str(declared.get("video.codec") or "")
        for config in stream.index.configs:
            size = config.height, config.width
            shown = upright(size, stream, not self._is_depth)
            if all(size) and not self._decode:
                self._slots_by_size[shown] += slots.tolist()
            said = declared.get("video.height", size[0]), declared.get("video.width", size[1])
            if all(size) and said not in (size, shown):
                cause = f"The video is {size[0]}x{size[1]}, but {name} says {said[0]!r:.20}x{said[1]!r:.20}."
                self._misdescribed(cause, slots)
            if codec and _CODEC_OF_ENCODER.get(codec, codec) != config.codec:
                self._misdescribed(f"The video is {config.codec}, but {name} says {codec}.", slots)
        if mirrored := mirror_fault(stream):
            self._add(mirrored, slots, stops_training=False)
        fps = declared.get("video.fps")
        if len(stream) > 1 and isinstance(fps, int | float):
            period_s = float(np.median(np.diff(stream.times_ns))) / 1e9
            if period_s > 0 and abs(period_s * fps - 1) > 0.05:
                self._misdescribed(f"The video has {1 / period_s:.3g} fps, but {name} says {fps}.", slots)

    def _workaround(self, slot: int, error: FramefeedError) -> dict[str, Any]:
        """The fields of a `Fault` that name an option with which each row gets its own frame."""
        camera = self._camera
        if not isinstance(camera, VideoCamera) or error.kind not in ("no_frame", "wrong_offset"):
            return {}
        alignment = camera.alignment(slot, camera.stream(slot))
        if alignment.tolerance_s and error.kind == "no_frame":
            return {"tolerance_s": alignment.tolerance_s}
        return {"frames_by": "position"} if alignment.by_position else {}

    def _check_frames(self, slot: int) -> None:
        rows = np.arange(*self._table.selection.edges[slot : slot + 2])
        for stream, frame_ids, _ in self._camera.shares(rows, np.full(len(rows), slot)):
            if len(cut_frames(stream, frame_ids)):
                self._add(cut_off(stream), [slot])
            elif self._decode:
                for size in decoded_sizes(self._engine, stream, frame_ids):
                    self._slots_by_size[upright(size, stream, not self._is_depth)].append(slot)

    def _check_sizes(self) -> None:
        """Pictures of the declared size are right. If there are none, the commonest are."""
        found, shape = self._slots_by_size, self._feature["shape"]
        declared = [size for size in found if size in (shape[:2], shape[1:])]
        usual = max(declared or found, key=lambda size: len(found[size]), default=None)
        for (height, width), slots in found.items():
            pictures = f"Its pictures are {height}x{width}"
            if usual is not None and (height, width) != usual:
                cause = f"{pictures} and the others {usual[0]}x{usual[1]}, so they cannot share a batch."
                for slot in slots:
                    name = self._camera.stream(slot).name
                    self._add(BadValueError(cause, kind="mixed_sizes", file=name, remedy=ONE_SIZE), [slot])
            elif not declared:
                cause = f"{pictures}, but {self._info_name} declares the shape {list(shape)}"
                self._misdescribed(f"{cause}, from which policies are built.", slots)


def _offset_faults(
    camera: VideoCamera, table: EpisodeRows, stream: FileStream, slots: IntArray
) -> Iterator[tuple[int, BadValueError, bool]]:
    """Find offsets that disagree with one video or its rows, beyond what reading the rows would meet.

    Gives a slot, its fault, and whether its rows may get wrong frames.
    """
    offsets, name = camera.offsets, stream.name
    places, in_file = camera.place_of_slot[slots], offsets.of_file(int(camera.place_of_slot[slots[0]]))
    frames_s, frame_s = stream.times_ns / 1e9, 1 / offsets.fps
    times_s = [table.numbers("timestamp", slot) for slot in slots.tolist()]
    firsts_s = offsets.from_s[places] + [each.min() for each in times_s]
    lasts_s = offsets.from_s[places] + [each.max() for each in times_s]
    alignments = [camera.alignment(slot, stream) for slot in slots.tolist()]

    def wrong_offset(at: int, cause: str, stops: bool) -> tuple[int, BadValueError, bool]:
        remedy = "Correct its from_timestamp or to_timestamp."
        error = BadValueError(cause, kind="wrong_offset", file=name, remedy=remedy)
        return int(slots[at]), error, stops and not alignments[at].is_counted

    latest = None
    for at in firsts_s.argsort(kind="stable").tolist():
        if latest is not None and firsts_s[at] < lasts_s[latest] + frame_s / 2:
            cause = (
                f"They overlap in {name}: one runs to {lasts_s[latest]:.3f} s and the other starts at "
                f"{firsts_s[at]:.3f} s, so one of them gets the other's frames."
            )
            stops = not (alignments[latest].is_counted or alignments[at].is_counted)
            yield from (
                wrong_offset(each, cause, stops) for each in (latest, at) if not alignments[each].refusal
            )
        if latest is None or lasts_s[at] > lasts_s[latest]:
            latest = at

    to_s = offsets.to_s[places]
    has_all = len(stream) == offsets.file_rows[offsets.files[in_file.start]]
    for at in np.flatnonzero(lasts_s > to_s + frame_s / 2).tolist():
        # With a frame for each row, reading has confirmed the frames or found the fault.
        cause = f"Its rows run to {lasts_s[at]:.3f} s of {name}, past its to_timestamp."
        yield wrong_offset(at, cause, not has_all)
    for at in np.flatnonzero(to_s > lasts_s + 2.5 * frame_s).tolist():
        cause = f"Its rows end at {lasts_s[at]:.3f} s of {name}, well before its to_timestamp."
        yield wrong_offset(at, cause, False)

    if has_all or any(alignment.refusal for alignment in alignments):
        return
    if before := int((frames_s < offsets.from_s[in_file.start] - frame_s / 2).sum()):
        cause = f"{name} has {counted(before, 'frame')} before its first listed episode."
        error = BadValueError(
            cause, kind="spare_frames", file=name, remedy="Trim it, if they are not needed."
        )
        yield from ((slot, error, False) for slot in slots.tolist())


def _misplaced_videos(
    camera: VideoCamera, counts: Mapping[int, tuple[str, int]]
) -> Iterator[tuple[IntArray, BadValueError]]:
    """One spare frame is harmless, unless it makes a video fit the rows of a file that has the wrong one.

    `counts` has each file's name and number of frames. Gives slots, and their fault.
    """
    rows = camera.offsets.file_rows
    misfits = {file: each for file, each in counts.items() if each[1] != rows[file]}
    lacking = {int(rows[file]): name for file, (name, count) in misfits.items() if count != rows[file] + 1}
    for file, (name, count) in misfits.items():
        if count == rows[file] + 1 and count in lacking:
            cause = f"{name} has as many frames as {lacking[count]} should have, so it may be that video."
            error = BadValueError(
                cause, kind="swapped_episodes", file=name, remedy="Restore the right files."
            )
            yield np.flatnonzero(camera.file_of_slot == file), error
