"""One batch on its way from gathered rows to finished samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from framefeed.arguments import IntArray
from framefeed.engine.deliver import Canvas
from framefeed.engine.engine import Engine
from framefeed.engine.index import Stream
from framefeed.engine.pixels import PixelFormat
from framefeed.engine.read import Request
from framefeed.engine.staged import StagedReading
from framefeed.engine.store import FrameStore
from framefeed.errors import BadValueError
from framefeed.loading.arrays import ArrayType, as_array_type, contiguous, empty_batch
from framefeed.threads import Job


class StreamShare(NamedTuple):
    """One stream's part in a camera's windows. Slot `sample * window_len + step` gets each frame."""

    stream: Stream
    frame_ids: IntArray
    slots: IntArray


@dataclass(frozen=True)
class CameraWindows:
    key: str
    pixels: PixelFormat
    window_len: int
    has_time_axis: bool
    is_depth: bool
    shares: list[StreamShare]
    describe: Callable[[int], str]
    """What an error should call a slot."""

    def requests(self, canvas: Canvas) -> list[Request]:
        return [Request(stream, ids, canvas, slots, self.describe) for stream, ids, slots in self.shares]


def describe_slot(key: str, episodes: list[int], window_len: int, slot: int) -> str:
    return f"episode {episodes[slot // window_len]}, camera {key!r}"


@dataclass(frozen=True)
class Gathered:
    """All that a dataset front must work out for a batch."""

    count: int
    columns: dict[str, Any]
    """Fresh arrays with one row a sample, or lists for values that are not numbers."""
    cameras: list[CameraWindows]


@dataclass(frozen=True)
class Delivery:
    """The form in which the caller wants the samples."""

    array_type: ArrayType
    collated: bool
    transform: Callable[[Any], Any] | None


class PendingBatch:
    """Planned when made, decoding after `start`, and handed over by `finish`.

    Transforms run inside `finish`, on its caller's thread and in an order that depends only on the
    samples, so that seeded random ones repeat.
    """

    def __init__(
        self, engine: Engine, gathered: Gathered, delivery: Delivery, store: FrameStore | None
    ) -> None:
        self._gathered = gathered
        self._delivery = delivery
        self._direct: dict[Canvas, CameraWindows] = {}
        self._transformed: dict[Canvas, CameraWindows] = {}
        for camera in gathered.cameras:
            if delivery.transform is not None and not camera.is_depth:
                self._transformed[engine.canvas(camera.pixels, camera.window_len)] = camera
            else:
                windows = gathered.count if delivery.collated else 1
                self._direct[engine.canvas(camera.pixels, camera.window_len * windows)] = camera
        self._reading = engine.plan(_requests(self._direct), store)
        self._staged = StagedReading(engine, _requests(self._transformed), store)
        self._job: Job | None = None

    def start(self, *, is_next: bool = True) -> None:
        """Begin decoding. Full-size windows for transforms are built only for the batch that `is_next`."""
        self._job = self._job or self._reading.start()
        if is_next:
            self._staged.start()

    def cancel(self) -> None:
        """Leave nothing of this batch running."""
        self._reading.stop.set()
        self._staged.cancel()
        if self._job:
            self._job.cancel()

    def finish(self) -> Any:
        """The collated batch, or the list of items."""
        self.start()
        assert self._job is not None
        try:
            pictures = self._transform_windows()
            self._job.wait()
        except BaseException:
            self.cancel()
            raise
        count, array_type = self._gathered.count, self._delivery.array_type
        for canvas, camera in self._direct.items():
            if self._delivery.collated:
                frames = canvas.take(0)
                window = (camera.window_len,) if camera.has_time_axis else ()
                pictures[camera.key] = as_array_type(
                    frames.reshape(count, *window, *frames.shape[1:]), array_type
                )
            else:
                pictures[camera.key] = [self._window(canvas, camera, sample) for sample in range(count)]
        columns = self._gathered.columns
        if self._delivery.collated:
            return {key: as_array_type(column, array_type) for key, column in columns.items()} | pictures
        by_key = {key: self._split(column) for key, column in columns.items()} | pictures
        return [dict(zip(by_key, values)) for values in zip(*by_key.values())]

    def _split(self, column: Any) -> list[Any]:
        if isinstance(column, list):
            return [as_array_type(value, self._delivery.array_type) for value in column]
        return [as_array_type(column[i, ...].copy(), self._delivery.array_type) for i in range(len(column))]

    def _window(self, canvas: Canvas, camera: CameraWindows, sample: int) -> Any:
        frames = canvas.take(sample)
        return as_array_type(frames if camera.has_time_axis else frames[0], self._delivery.array_type)

    def _transform_windows(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for canvas, sample in self._staged:
            assert self._delivery.transform is not None
            camera = self._transformed[canvas]
            self._keep(
                results, camera, sample, self._delivery.transform(self._window(canvas, camera, sample))
            )
        return results

    def _keep(self, results: dict[str, Any], camera: CameraWindows, sample: int, value: Any) -> None:
        count = self._gathered.count
        if not self._delivery.collated:
            results.setdefault(camera.key, [None] * count)[sample] = contiguous(value)
            return
        if camera.key not in results and hasattr(value, "shape"):
            results[camera.key] = empty_batch(count, value)
        batch = results.get(camera.key)
        if batch is None or batch.shape[1:] != getattr(value, "shape", None) or batch.dtype != value.dtype:
            raise BadValueError(
                f"{camera.describe(sample * camera.window_len)}: image_transforms must give arrays of one "
                "shape and type for them to form a batch. End it with a resize, or pass collate_fn."
            )
        batch[sample] = value


def _requests(cameras: dict[Canvas, CameraWindows]) -> list[Request]:
    return [request for canvas, camera in cameras.items() for request in camera.requests(canvas)]
