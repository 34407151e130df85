"""The faults of a LeRobot dataset. Rows and frames are found by the reader's own code, so the two agree."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.cli.faults import Fault, Faults, cause, cut_frames, early_end
from framefeed.cli.probe import decoded_sizes
from framefeed.cli.subject import Subject
from framefeed.cli.terminal import progress
from framefeed.engine.index import nearest
from framefeed.engine.pixels import Size
from framefeed.errors import FramefeedError, counted
from framefeed.executor import map_parallel
from framefeed.lerobot.columns import NumberColumn
from framefeed.lerobot.dataset import LeRobotDataset
from framefeed.lerobot.depth import camera_info
from framefeed.lerobot.metadata import Metadata
from framefeed.lerobot.selection import Selection
from framefeed.lerobot.table import Table
from framefeed.lerobot.videos import VideoCamera
from framefeed.loading.samples import places_by_value
from framefeed.video.stream import FileStream

_CODEC_OF_ENCODER = {"libsvtav1": "av1", "libdav1d": "av1", "libx264": "h264", "avc1": "h264", "h265": "hevc"}


def check_dataset(subject: Subject, faults: Faults, decode: bool) -> None:
    dataset, errors = subject.readable_dataset()
    numbers = dataset._selection.numbers.tolist()
    for key, error in errors.items():
        faults.add(error, key, *numbers)
    _check_metadata(dataset.meta, faults)
    unreadable = _check_data_files(dataset, faults)
    if (rest := _without(subject, dataset, unreadable)) is None:
        return
    _check_rows(rest, faults)
    # Frames are judged by fps, so a wrong one would pass for faults in them.
    if (rest := _without(subject, rest, _check_rates(rest, faults))) is None:
        return
    dataset = rest
    for key in dataset.meta.camera_keys:
        with progress(key, len(dataset)) as advance:
            _CameraCheck(dataset, key, faults, decode, advance).run()


def _without(subject: Subject, dataset: LeRobotDataset, episodes: set[int]) -> LeRobotDataset | None:
    """The other episodes, loaded, if there are any."""
    if not episodes:
        return dataset
    if not (rest := [number for number in dataset._selection.numbers.tolist() if number not in episodes]):
        return None
    dataset = subject.dataset(cameras=dataset.meta.camera_keys, episodes=rest)
    dataset._lerobot_source.table.load(np.arange(len(rest)))
    return dataset


def _check_metadata(meta: Metadata, faults: Faults) -> None:
    declared = meta.info.get("total_episodes", meta.total_episodes)
    if declared != meta.total_episodes:
        message = (
            f"{meta._info_name} has total_episodes {declared!r}, but the list holds {meta.total_episodes}."
        )
        faults.add(f"{message} Correct it, or restore the list.", stops_training=False)
    for message in _stats_faults(meta):
        faults.add(message, None, *meta.episodes["episode_index"])


def _stats_faults(meta: Metadata) -> Iterator[str]:
    try:
        stats = meta.stats
    except FramefeedError as error:
        yield str(error)
        return
    if stats is None:
        yield meta._no_stats()
        return
    for key in filter(_is_policy_input, meta.features):
        if not {"mean", "std"} <= stats.get(key, {}).keys():
            yield f"The statistics lack the mean or std of {key!r}, to normalise it with. Compute them again."
        if not all(np.isfinite(values).all() for values in stats.get(key, {}).values()):
            message = f"The statistics of {key!r} are not all finite, so nor is anything normalised by them."
            yield f"{message} Compute them again."


def _is_policy_input(key: str) -> bool:
    return key in ("action", "observation.state", "observation.environment_state")


def _by_file(
    dataset: LeRobotDataset, file_of_slot: IntArray, open_together: Callable[[list[IntArray]], object]
) -> Iterator[IntArray]:
    """Each file's episodes. Files are first opened many at a time, which hides remote storage's latency."""
    files, width = places_by_value(file_of_slot), dataset.meta._folder.open_width()
    for first in range(0, len(files), width):
        with suppress(FramefeedError):  # The check of the file at fault meets it again.
            open_together(files[first : first + width])
        yield from files[first : first + width]


def _check_data_files(dataset: LeRobotDataset, faults: Faults) -> set[int]:
    """Load every row, and give the episodes whose rows cannot be loaded."""
    table, numbers, unreadable = dataset._lerobot_source.table, dataset._selection.numbers, set[int]()
    with progress("Rows", len(numbers)) as advance:
        for slots in _by_file(dataset, table.file_of_slot, lambda some: table.load(np.concatenate(some))):
            episodes, opened = numbers[slots].tolist(), False
            try:
                table.file(int(slots[0]))
                opened = True
                table.load(slots)
            except FramefeedError as error:
                blamed = (
                    _blame(dataset.meta, episodes, cause(error)) if opened else [(episodes, cause(error))]
                )
                for some, message in blamed:
                    faults.add(message, None, *some)
                    unreadable.update(some)
            advance(len(slots))
    return unreadable


def _blame(meta: Metadata, episodes: list[int], message: str) -> Iterator[tuple[list[int], str]]:
    """Narrow down, by halves, which episodes of one file fail to load."""
    halves = [episodes[: len(episodes) // 2], episodes[len(episodes) // 2 :]] if len(episodes) > 1 else []
    messages = [_load_error(meta, half) for half in halves]
    if len(set(messages)) <= 1:
        yield episodes, message
        return
    for half, narrower in zip(halves, messages):
        if narrower:
            yield from _blame(meta, half, narrower)


def _load_error(meta: Metadata, episodes: list[int]) -> str | None:
    try:
        Table(meta, Selection(meta, episodes, None)).load(np.arange(len(episodes)))
    except FramefeedError as error:
        return cause(error)
    return None


def _check_rows(dataset: LeRobotDataset, faults: Faults) -> None:
    table, edges = dataset._lerobot_source.table, dataset._lerobot_source.edges.tolist()
    for slot, episode in enumerate(dataset._selection.numbers.tolist()):
        rows = np.arange(edges[slot], edges[slot + 1])
        for task in np.unique(table.numbers("task_index", rows)).tolist():
            try:
                dataset.meta.tasks._sentence(task, episode)
            except FramefeedError as error:
                faults.add(error, None, episode)
        if not (rising := np.diff(table.numbers("timestamp", rows)) > 0).all():
            message = f"Its timestamps do not rise at row {rising.argmin() + 1}. Correct them."
            faults.add(message, None, episode)
        for key, column in table.columns.items():
            if _is_policy_input(key) and isinstance(column, NumberColumn):
                finite = np.isfinite(column.values[rows]).reshape(len(rows), -1).all(axis=1)
                if (bad := column._is_null[rows] | ~finite).any():
                    message = f"{key!r} is missing, NaN or infinite in {counted(int(bad.sum()), 'row')}"
                    faults.add(f"{message}, from row {bad.argmax()}. Correct the values.", None, episode)


def _check_rates(dataset: LeRobotDataset, faults: Faults) -> set[int]:
    """Gives the episodes whose rows do not come at the declared fps."""
    wrong = set()
    for slot, episode in enumerate(dataset._selection.numbers.tolist()):
        if message := dataset._lerobot_source.table.rate_fault(slot):
            faults.add(message, None, episode)
            wrong.add(episode)
    return wrong


class _CameraCheck:
    def __init__(
        self, dataset: LeRobotDataset, key: str, faults: Faults, decode: bool, advance: Callable[[int], None]
    ) -> None:
        self._dataset = dataset
        self._key = key
        self._camera = dataset._lerobot_source.cameras[key]
        self._faults = faults
        self._decode = decode
        self._advance = advance
        self._slots_by_size: dict[Size, list[int]] = defaultdict(list)

    def run(self) -> None:
        camera, table = self._camera, self._dataset._lerobot_source.table
        is_video = isinstance(camera, VideoCamera)
        file_of_slot = camera._file_of_slot if isinstance(camera, VideoCamera) else table.file_of_slot
        for slots in _by_file(self._dataset, file_of_slot, self._index_videos):
            try:
                if isinstance(camera, VideoCamera):
                    stream = camera.stream(int(slots[0]))
                    if message := early_end(stream):  # Rows that lose their frames are faults of their own.
                        self._add(message, slots, stops_training=False)
                    self._check_description(stream, slots)
                    self._check_offsets(camera, slots)
                    self._check_end(camera, slots)
                else:
                    table.file(int(slots[0])).parquet.read([self._key], [])
            except FramefeedError as error:
                self._add(error, slots)
                self._advance(
                    int(
                        (
                            self._dataset._lerobot_source.edges[slots + 1]
                            - self._dataset._lerobot_source.edges[slots]
                        ).sum()
                    )
                )
                continue
            for slot in slots.tolist():
                try:
                    if is_video or self._decode:
                        self._check_frames(slot)
                except FramefeedError as error:
                    self._add(error, [slot]).tolerance_s = self._mending_tolerance_s(slot)
                self._advance(len(self._rows(slot)))
        self._check_sizes()

    def _index_videos(self, files: list[IntArray]) -> None:
        if isinstance(self._camera, VideoCamera):
            width = self._dataset.meta._folder.open_width()
            map_parallel("open", width, self._camera.stream, [int(slots[0]) for slots in files])

    def _add(self, message: object, slots: Any, stops_training: bool = True) -> Fault:
        episodes = self._dataset._selection.numbers[slots].tolist()
        return self._faults.add(message, self._key, *episodes, stops_training=stops_training)

    def _rows(self, slot: int) -> IntArray:
        return np.arange(*self._dataset._lerobot_source.edges[slot : slot + 2])

    def _check_description(self, stream: FileStream, slots: IntArray) -> None:
        meta = self._dataset.meta
        declared = camera_info(meta.features[self._key])
        codec = str(declared.get("video.codec") or "")
        for config in stream.index.configs:
            if config.height and config.width and not self._decode:
                self._slots_by_size[config.height, config.width] += slots.tolist()
            if codec and _CODEC_OF_ENCODER.get(codec, codec) != config.codec:
                message = f"The video is {config.codec}, but {meta._info_name} says {codec}. Correct it."
                self._add(message, slots, stops_training=False)
        fps = declared.get("video.fps")
        if len(stream) > 1 and isinstance(fps, int | float):
            period_s = float(np.median(np.diff(stream.times_ns))) / 1e9
            if period_s > 0 and abs(period_s * fps - 1) > 0.05:
                message = f"The video has {1 / period_s:.3g} fps, but {meta._info_name} says {fps}."
                self._add(f"{message} Correct it.", slots, stops_training=False)

    def _check_offsets(self, camera: VideoCamera, slots: IntArray) -> None:
        """Each episode of a file must keep to a stretch of its own, and to the one that it declares."""
        dataset, half_frame_s = self._dataset, 0.5 / self._dataset.fps
        times_s = [
            dataset._lerobot_source.table.numbers("timestamp", self._rows(slot)) for slot in slots.tolist()
        ]
        firsts_s = camera._from_s[slots] + [each.min() for each in times_s]
        lasts_s = camera._from_s[slots] + [each.max() for each in times_s]
        name = camera.stream(int(slots[0])).name
        latest = None
        for at in firsts_s.argsort(kind="stable").tolist():
            if latest is not None and firsts_s[at] < lasts_s[latest] + half_frame_s:
                self._add(
                    f"They overlap in {name}: one runs to {lasts_s[latest]:.3f} s and the other starts at "
                    f"{firsts_s[at]:.3f} s, so one of them gets the other's frames. Correct from_timestamp.",
                    slots[[latest, at]],
                )
            if latest is None or lasts_s[at] > lasts_s[latest]:
                latest = at
        episodes, column = dataset.meta.episodes, f"videos/{self._key}/to_timestamp"
        if column in episodes.column_names:
            to_s = episodes._numbers(column, np.float64)[dataset._selection.positions[slots]]
            for at in np.flatnonzero(lasts_s > to_s + half_frame_s).tolist():
                self._add(
                    f"Its rows run to {lasts_s[at]:.3f} s of {name}, past its to_timestamp of "
                    f"{to_s[at]:.3f} s. Correct its from_timestamp or to_timestamp.",
                    slots[[at]],
                )

    def _check_end(self, camera: VideoCamera, slots: IntArray) -> None:
        """A video that outlasts its episodes has a frame for every row, and may still be the wrong one."""
        dataset, slot = self._dataset, int(slots[0])
        episodes, column = dataset.meta.episodes, f"videos/{self._key}/to_timestamp"
        if not dataset.meta._v3:
            end_s = (
                float(dataset._lerobot_source.table.numbers("timestamp", self._rows(slot)).max())
                + 1 / dataset.fps
            )
        elif column in episodes.column_names:
            in_file = camera._files.of_episode == camera._file_of_slot[slot]
            end_s = episodes._numbers(column, np.float64)[in_file].max()
        else:
            return
        stream = camera.stream(slot)
        if spare := int((stream.times_ns / 1e9 > end_s - 0.25 / dataset.fps).sum()):
            self._add(
                f"{stream.name} has {counted(spare, 'frame')} after its last row's, of {len(stream):,} in "
                "all, so it may be the wrong video. Restore the right file, or trim it.",
                slots,
                stops_training=spare > 1,  # A recorder may well stop its camera a frame after its rows.
            )

    def _mending_tolerance_s(self, slot: int) -> float | None:
        """A wider one that gives each row a frame of its own episode, if that is about a frame away."""
        if not isinstance(camera := self._camera, VideoCamera):
            return None
        times_s = camera._from_s[slot] + self._dataset._lerobot_source.table.numbers(
            "timestamp", self._rows(slot)
        )
        frames_ns = camera.stream(slot).times_ns
        found_s = frames_ns[nearest(frames_ns, times_s * 1e9)] / 1e9
        gap_s = float(np.abs(found_s - times_s).max())
        if camera._tolerance_s < gap_s < 1.5 / self._dataset.fps and found_s.max() < camera._limit_s[slot]:
            unit = 10 ** math.floor(math.log10(gap_s))
            return float(f"{math.ceil(gap_s * 1.01 / unit) * unit:.1g}")
        return None

    def _check_frames(self, slot: int) -> None:
        rows = self._rows(slot)
        for stream, frame_ids, _ in self._camera.shares(rows, np.full(len(rows), slot)):
            if isinstance(self._camera, VideoCamera) and (late := self._camera._late_start(slot, stream)):
                self._add(f"{late} Start the timestamps at 0.", [slot], stops_training=False)
            if len(cut_frames(stream, frame_ids)):
                self._add(f"{stream.name} is cut off before these frames. Copy it again.", [slot])
            elif self._decode:
                for size in decoded_sizes(self._dataset._engine, stream, frame_ids):
                    self._slots_by_size[size].append(slot)

    def _check_sizes(self) -> None:
        """Pictures of the declared size are right. If there are none, the commonest are."""
        meta, found = self._dataset.meta, self._slots_by_size
        shape = meta.shapes[self._key]
        declared = [size for size in found if size in (shape[:2], shape[1:])]
        usual = max(declared or found, key=lambda size: len(found[size]), default=None)
        for size, slots in found.items():
            if usual is not None and size != usual:
                self._add(
                    f"Its pictures are {size[0]}x{size[1]} and the others {usual[0]}x{usual[1]}, so they "
                    "cannot share a batch. Encode them again, or pass image_size=.",
                    slots,
                )
            elif not declared:
                self._add(
                    f"Its pictures are {size[0]}x{size[1]}, but {meta._info_name} declares the shape "
                    f"{list(shape)}, from which policies are built. Correct it.",
                    slots,
                    stops_training=False,
                )
