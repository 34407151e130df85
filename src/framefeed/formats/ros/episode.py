"""`Episode`: frames and timestamps of one recording."""

from collections.abc import Iterable, Mapping
from typing import Any

from framefeed.arguments import IntArray, checked_indices
from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.errors import BadTypeError, BadValueError
from framefeed.formats.ros.bags import find_parts
from framefeed.formats.ros.cameras import CAMERA_TYPES
from framefeed.formats.ros.frames import FrameSequence
from framefeed.formats.ros.recording import Recording
from framefeed.formats.ros.sampling import sampled_frames
from framefeed.formats.ros.stream import TopicStream, camera_topics
from framefeed.storage.source import Access, Location
from framefeed.video.frames import pixel_format
from framefeed.video.video import Video


class Episode:
    """One recording: an MCAP file, or a rosbag2 folder of them.

    Frame n of a camera is the picture in its topic's nth message, in file order. An `Episode` is
    thread-safe, survives a fork, pickles, and holds no open file. The caller owns every array that it
    returns. `camera` may be left out wherever the recording has only one.

    Args:
        source: A path, a URL, or a `ByteSpan` of a larger object.
        decode_parallelism: The most decodes at once. The default is this process's share of the cores.
    """

    def __init__(
        self,
        source: Location,
        *,
        decode_parallelism: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        device: Any = "cpu",
        hardware_decode: str = "auto",
    ) -> None:
        self._engine = Engine(decode_parallelism, Counters(), device, hardware_decode)
        self._container = Recording(find_parts(source, Access(self._engine.counters, storage_options)))
        self._streams: dict[str, TopicStream] = {}

    @property
    def counters(self) -> Counters:
        return self._engine.counters

    @property
    def decode_routes(self) -> Mapping[str, str]:
        """On a GPU, the route that each stream read so far took, and why."""
        return self._engine.decode_routes

    @property
    def cameras(self) -> list[str]:
        """The topics that have pictures, sorted."""
        return camera_topics(self._container)

    @property
    def topics(self) -> dict[str, str]:
        """Every topic, with the name of its messages' type. That is empty if it has none, or no schema."""
        return {topic: ", ".join(self._container.type_names(topic)) for topic in self._container.topics}

    def __repr__(self) -> str:
        return f"Episode({self._container.name!r}, cameras={self.cameras})"

    def timestamps(self, topic: str | None = None) -> IntArray:
        """The log times of any topic's messages, in nanoseconds and in file order. Reads no payload."""
        return self._container.places(self._only_camera() if topic is None else topic).times_ns.copy()

    def frames(
        self,
        camera: str | None = None,
        fps: float | None = 1,
        start_s: float | None = None,
        end_s: float | None = None,
        *,
        image_size: tuple[int, int] | None = None,
        letterbox: bool = False,
    ) -> FrameSequence:
        """The frame nearest each tick of `fps`, each at most once, or every frame if `fps` is None.

        Ticks, `start_s` and `end_s` count from the camera's first log time, and `end_s` is left out.
        Frames that the recording lacks the means to decode are skipped, with a warning.
        """
        stream = self._stream(camera)
        frame_ids = sampled_frames(stream.times_ns, fps, start_s, end_s)
        pixels = pixel_format(image_size, letterbox, "uint8", rotate=True)
        return FrameSequence(self._engine, stream, frame_ids, pixels, skips=True, is_sampled=fps is not None)

    def frames_at_indices(
        self,
        camera: str | None = None,
        frame_indices: Iterable[int] | None = None,
        *,
        image_size: tuple[int, int] | None = None,
        letterbox: bool = False,
    ) -> FrameSequence:
        """These frames, in this order, with any duplicates. Negative numbers count from the end."""
        if frame_indices is None:
            raise BadTypeError("frames_at_indices needs frame_indices=, a sequence of frame numbers.")
        stream = self._stream(camera)
        frame_ids = checked_indices(frame_indices, len(stream), stream.name, "frame")
        pixels = pixel_format(image_size, letterbox, "uint8", rotate=True)
        return FrameSequence(self._engine, stream, frame_ids, pixels, skips=False)

    def video(self, camera: str | None = None) -> Video:
        """The camera as a `Video` that shares these counters. Its `timestamps_ns` are log times."""
        return Video._of_stream(self._stream(camera), self._engine)

    def _stream(self, camera: str | None) -> TopicStream:
        topic = self._only_camera() if camera is None else camera
        if not isinstance(topic, str) or topic not in self._streams:
            stream = TopicStream(self._container, topic)
            self._streams.setdefault(topic, stream)
        return self._streams[topic]

    def _only_camera(self) -> str:
        cameras, name = self.cameras, self._container.name
        if not cameras:
            raise BadValueError(
                f"{name} has no camera. Pictures are read from {CAMERA_TYPES}; its topics are {self.topics}."
            )
        if len(cameras) > 1:
            raise BadValueError(f"{name} has {len(cameras)} cameras. Name one of {cameras}.")
        return cameras[0]
