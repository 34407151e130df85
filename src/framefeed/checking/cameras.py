"""The faults of one camera of a LeRobot dataset."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.checking.faults import Faults
from framefeed.checking.streams import ONE_SIZE, cut_frames, cut_off, early_end
from framefeed.engine.index import nearest
from framefeed.engine.pixels import Size
from framefeed.errors import BadValueError, FramefeedError, counted
from framefeed.executor import map_parallel
from framefeed.inspecting.probe import decoded_sizes
from framefeed.inspecting.progress import Advance
from framefeed.inspecting.subject import Subject
from framefeed.lerobot.depth import camera_info
from framefeed.lerobot.images import ImageCamera
from framefeed.lerobot.metadata import Metadata
from framefeed.lerobot.table import Table
from framefeed.lerobot.videos import VideoCamera
from framefeed.loading.samples import places_by_value
from framefeed.video.stream import FileStream

_CODEC_OF_ENCODER = {"libsvtav1": "av1", "libdav1d": "av1", "libx264": "h264", "avc1": "h264", "h265": "hevc"}


def by_file(
    meta: Metadata, file_of_slot: IntArray, open_together: Callable[[list[IntArray]], object]
) -> Iterator[IntArray]:
    """Each file's episodes. Files are first opened many at a time, which hides remote storage's latency."""
    files, width = places_by_value(file_of_slot), meta._folder.open_width()
    for first in range(0, len(files), width):
        with suppress(FramefeedError):  # The check of the file at fault meets it again.
            open_together(files[first : first + width])
        yield from files[first : first + width]


class CameraCheck:
    def __init__(
        self,
        subject: Subject,
        table: Table,
        key: str,
        camera: VideoCamera | ImageCamera,
        faults: Faults,
        decode: bool,
    ) -> None:
        self._meta, self._engine = subject.meta, subject.engine
        self._table, self._key, self._camera = table, key, camera
        self._faults, self._decode = faults, decode
        self._slots_by_size: dict[Size, list[int]] = defaultdict(list)

    def run(self, advance: Advance) -> None:
        camera, table = self._camera, self._table
        lengths = np.diff(table.selection.edges)
        for slots in by_file(self._meta, camera.file_of_slot, self._index_videos):
            try:
                if isinstance(camera, VideoCamera):
                    stream = camera.stream(int(slots[0]))
                    if broken := early_end(stream):  # Rows that lose their frames are faults of their own.
                        self._add(broken, slots, stops_training=False)
                    self._check_description(stream, slots)
                    self._check_offsets(camera, slots)
                    self._check_end(camera, slots)
                else:
                    table.file(int(slots[0])).parquet.read([self._key], [])
            except FramefeedError as error:
                self._add(error, slots)
                advance(int(lengths[slots].sum()))
                continue
            for slot in slots.tolist():
                try:
                    if isinstance(camera, VideoCamera) or self._decode:
                        self._check_frames(slot)
                except FramefeedError as error:
                    self._add(error, [slot], tolerance_s=self._mending_tolerance_s(slot))
                advance(int(lengths[slot]))
        self._check_sizes()

    def _index_videos(self, files: list[IntArray]) -> None:
        if isinstance(self._camera, VideoCamera):
            map_parallel("open", len(files), self._camera.stream, [int(slots[0]) for slots in files])

    def _add(self, error: FramefeedError, slots: Any, **more: Any) -> None:
        self._faults.add(error, self._key, self._table.selection.numbers[slots].tolist(), **more)

    def _misdescribed(self, cause: str, slots: Any) -> None:
        name = self._meta._info_name
        error = BadValueError(cause, kind="wrong_description", file=name, remedy="Correct it.")
        self._add(error, slots, stops_training=False)

    def _rows(self, slot: int) -> IntArray:
        return np.arange(*self._table.selection.edges[slot : slot + 2])

    def _check_description(self, stream: FileStream, slots: IntArray) -> None:
        declared, name = camera_info(self._meta.features[self._key]), self._meta._info_name
        codec = str(declared.get("video.codec") or "")
        for config in stream.index.configs:
            if config.height and config.width and not self._decode:
                self._slots_by_size[config.height, config.width] += slots.tolist()
            if codec and _CODEC_OF_ENCODER.get(codec, codec) != config.codec:
                self._misdescribed(f"The video is {config.codec}, but {name} says {codec}.", slots)
        fps = declared.get("video.fps")
        if len(stream) > 1 and isinstance(fps, int | float):
            period_s = float(np.median(np.diff(stream.times_ns))) / 1e9
            if period_s > 0 and abs(period_s * fps - 1) > 0.05:
                self._misdescribed(f"The video has {1 / period_s:.3g} fps, but {name} says {fps}.", slots)

    def _check_offsets(self, camera: VideoCamera, slots: IntArray) -> None:
        """Each episode of a file must keep to a stretch of its own, and to the one that it declares."""
        half_frame_s = 0.5 / self._meta.fps
        times_s = [self._table.numbers("timestamp", self._rows(slot)) for slot in slots.tolist()]
        firsts_s = camera._from_s[slots] + [each.min() for each in times_s]
        lasts_s = camera._from_s[slots] + [each.max() for each in times_s]
        name = camera.stream(int(slots[0])).name
        latest = None
        for at in firsts_s.argsort(kind="stable").tolist():
            if latest is not None and firsts_s[at] < lasts_s[latest] + half_frame_s:
                cause = (
                    f"They overlap in {name}: one runs to {lasts_s[latest]:.3f} s and the other starts at "
                    f"{firsts_s[at]:.3f} s, so one of them gets the other's frames."
                )
                error = BadValueError(cause, kind="wrong_offset", file=name, remedy="Correct from_timestamp.")
                self._add(error, slots[[latest, at]])
            if latest is None or lasts_s[at] > lasts_s[latest]:
                latest = at
        episodes, column = self._meta.episodes, f"videos/{self._key}/to_timestamp"
        if column in episodes.column_names:
            to_s = episodes._numbers(column, np.float64)[self._table.selection.positions[slots]]
            for at in np.flatnonzero(lasts_s > to_s + half_frame_s).tolist():
                cause = f"Its rows run to {lasts_s[at]:.3f} s of {name}, past its to_timestamp."
                remedy = "Correct its from_timestamp or to_timestamp."
                self._add(BadValueError(cause, kind="wrong_offset", file=name, remedy=remedy), slots[[at]])

    def _check_end(self, camera: VideoCamera, slots: IntArray) -> None:
        """A video that outlasts its episodes has a frame for every row, and may still be the wrong one."""
        meta, slot = self._meta, int(slots[0])
        episodes, column = meta.episodes, f"videos/{self._key}/to_timestamp"
        if not meta._v3:
            end_s = float(self._table.numbers("timestamp", self._rows(slot)).max()) + 1 / meta.fps
        elif column in episodes.column_names:
            in_file = camera._files.of_episode == camera.file_of_slot[slot]
            end_s = episodes._numbers(column, np.float64)[in_file].max()
        else:
            return
        stream = camera.stream(slot)
        if spare := int((stream.times_ns / 1e9 > end_s - 0.25 / meta.fps).sum()):
            error = BadValueError(
                f"{stream.name} has {counted(spare, 'frame')} after its last row's, of {len(stream):,} in "
                "all, so it may be the wrong video.",
                kind="spare_frames",
                file=stream.name,
                remedy="Restore the right file, or trim it.",
            )
            # A recorder may well stop its camera a frame after its rows.
            self._add(error, slots, stops_training=spare > 1)

    def _mending_tolerance_s(self, slot: int) -> float | None:
        """A wider one that gives each row a frame of its own episode, if that is about a frame away."""
        if not isinstance(camera := self._camera, VideoCamera):
            return None
        times_s = camera._from_s[slot] + self._table.numbers("timestamp", self._rows(slot))
        frames_ns = camera.stream(slot).times_ns
        found_s = frames_ns[nearest(frames_ns, times_s * 1e9)] / 1e9
        gap_s = float(np.abs(found_s - times_s).max())
        if camera._tolerance_s < gap_s < 1.5 / self._meta.fps and found_s.max() < camera._limit_s[slot]:
            unit = 10 ** math.floor(math.log10(gap_s))
            return float(f"{math.ceil(gap_s * 1.01 / unit) * unit:.1g}")
        return None

    def _check_frames(self, slot: int) -> None:
        rows = self._rows(slot)
        if isinstance(self._camera, VideoCamera):
            self._camera._warned = True
        for stream, frame_ids, _ in self._camera.shares(rows, np.full(len(rows), slot)):
            if isinstance(self._camera, VideoCamera) and (late := self._camera._late_start(slot, stream)):
                error = BadValueError(late, kind="late_timestamps", remedy="Start the timestamps at 0.")
                self._add(error, [slot], stops_training=False)
            if len(cut_frames(stream, frame_ids)):
                self._add(cut_off(stream, "is cut off before these frames"), [slot])
            elif self._decode:
                for size in decoded_sizes(self._engine, stream, frame_ids):
                    self._slots_by_size[size].append(slot)

    def _check_sizes(self) -> None:
        """Pictures of the declared size are right. If there are none, the commonest are."""
        found, shape = self._slots_by_size, self._meta.shapes[self._key]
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
                cause = f"{pictures}, but {self._meta._info_name} declares the shape {list(shape)}"
                self._misdescribed(f"{cause}, from which policies are built.", slots)
