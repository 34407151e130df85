"""`Episode`: the frames and timestamps of one recording."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, checked_indices
from framefeed.counters import Counters
from framefeed.engine.engine import Engine, Request
from framefeed.engine.in_order import InOrder
from framefeed.errors import BadTypeError, BadValueError, warn_of
from framefeed.executor import Job, next_priority
from framefeed.formats.ros.bags import find_files
from framefeed.formats.ros.cameras import CAMERA_TYPES
from framefeed.formats.ros.clocks import sampled_frames
from framefeed.formats.ros.gops import Fault
from framefeed.formats.ros.recording import Recording
from framefeed.formats.ros.stream import TopicStream, camera_topics
from framefeed.pixels.convert import PixelFormat
from framefeed.storage.source import Access, Location
from framefeed.video.frames import pixel_format
from framefeed.video.video import Video

# Decoded frames that wait for their turn.
MAX_AHEAD_BYTES = 64 << 20
MAX_AHEAD_FRAMES = 256
_PIECES_A_THREAD = 4
_LOCATED_AT_ONCE = 8
_SKIPPED = frozenset(Fault) - {Fault.UNREADABLE, Fault.MANY_PICTURES, Fault.MIXED_CAMERAS}
# How many messages from one that is no frame its picture may lie.
_MAX_EXTRAS = 256


@dataclass(frozen=True, eq=False)
class Frame:
    """One picture with its message's number and log time. The caller owns the memory. It pickles.

    Attributes:
        data: uint8 (3, H, W), or (1, H, W) of the recorded type for depth. It is a torch tensor on a GPU.
        index: The number of its message on the topic.
        log_time_ns: When the recorder received that message.
    """

    data: Any
    index: int
    log_time_ns: int

    def __repr__(self) -> str:
        data = f"{self.data.dtype}{tuple(self.data.shape)}"
        return f"Frame(data={data}, index={self.index}, log_time_ns={self.log_time_ns})"


class FrameSequence:
    """Frames that are read only as they are iterated. Each iteration starts afresh. Pickles."""

    def __init__(
        self,
        engine: Engine,
        stream: TopicStream,
        frame_ids: IntArray,
        pixels: PixelFormat,
        *,
        skips: bool,
        is_sampled: bool = False,
    ) -> None:
        """`is_sampled` says that the messages were chosen for their times, so a neighbour may stand in."""
        self._engine = engine
        self._stream = stream
        self._asked = frame_ids
        self._pixels = pixels
        self._skips = skips
        self._is_sampled = is_sampled

    @cached_property
    def _frame_ids(self) -> IntArray:
        """What was asked for, less any frames at the start that must be skipped."""
        if not self._skips or not len(self._asked):
            return self._asked
        for count in range(len(self._asked)):
            if self._with_starts(self._asked[count : count + 1])[0][1] not in _SKIPPED:
                break
        else:
            self._stream.locate(self._asked[:1])  # Nothing can be decoded, and this says why.
        self._warn(self._asked[:count].tolist())
        return self._asked[count:]

    def __len__(self) -> int:
        return len(self._frame_ids)

    def __repr__(self) -> str:
        return f"FrameSequence({self._stream.name!r}, {len(self._asked)} frames asked for)"

    def _warn(self, skipped: list[int]) -> None:
        if skipped:
            first, fault = self._with_starts(np.array(skipped[:1]))[0]
            message = (
                f"{self._stream.name}: skipping {len(skipped)} sampled frame(s), from {skipped[0]} to "
                f"{skipped[-1]}. Frame {first} cannot be decoded: {self._stream.why(first, fault)}."
            )
            warn_of(BadValueError(message, kind="skipped", file=self._stream.file), None, 3)

    def _with_starts(self, frame_ids: IntArray) -> list[tuple[int, int]]:
        """Each frame with its start."""
        return [
            self._nearest_picture(frame_id)
            if self._is_sampled and start == Fault.NO_PICTURE
            else (frame_id, start)
            for frame_id, start in zip(frame_ids.tolist(), self._stream.starts(frame_ids))
        ]

    def _nearest_picture(self, number: int) -> tuple[int, int]:
        """Of those before and after a message that is no frame. A tie goes to the later one."""
        stream, found = self._stream, list[tuple[int, int]]()
        for side in (range(number + 1, len(stream)), range(number - 1, -1, -1)):
            placed = ((each, stream.starts(np.array([each]))[0]) for each in side[:_MAX_EXTRAS])
            found += islice((each for each in placed if each[1] != Fault.NO_PICTURE), 1)
        times_ns = stream.times_ns
        return min(
            found,
            key=lambda each: abs(int(times_ns[each[0]] - times_ns[number])),
            default=(number, Fault.NO_PICTURE),
        )

    def _located(self) -> Iterator[tuple[int, int]]:
        """Each frame that is not skipped, with its start."""
        skipped: list[int] = []
        last, has_met_extra = -1, False
        for position in range(0, len(self._frame_ids), _LOCATED_AT_ONCE):
            for frame_id, start in self._with_starts(self._frame_ids[position : position + _LOCATED_AT_ONCE]):
                # Every picture may have messages beside it that are no frame. One warning tells of them all.
                if (self._is_sampled and frame_id == last) or (has_met_extra and start == Fault.NO_PICTURE):
                    continue
                last = frame_id
                if self._skips and start in _SKIPPED:
                    has_met_extra |= start == Fault.NO_PICTURE and not skipped
                    skipped.append(frame_id)
                    continue
                self._warn(skipped)
                skipped = []
                yield frame_id, start
        self._warn(skipped)

    def __iter__(self) -> Iterator[Frame]:
        reader, located = InOrder(self._engine), self._located()
        following = next(located, None)
        pieces: deque[tuple[Request, list[Job[None]]]] = deque()
        room, held = 2, 0  # In frames. The first one tells how many fit.
        most_pieces = _PIECES_A_THREAD * self._engine.parallelism
        # Ending this generator drops `reader`, which cancels what it has begun.
        while following or pieces:
            while following and following[1] >= 0 and len(pieces) < most_pieces and held <= room // 2:
                # A piece has frames that follow one another in the output, and decode from one keyframe.
                start, frame_ids = following[1], list[int]()
                while following and following[1] == start and len(frame_ids) < room // 2:
                    frame_ids.append(following[0])
                    following = next(located, None)
                output, slots = self._engine.output(self._pixels, 1), np.arange(len(frame_ids))
                request = Request(self._stream, np.array(frame_ids, np.int64), output, slots)
                goes_on = following is not None and following[1] == start
                pieces.append((request, reader.start(request, [start], next_priority(), goes_on=goes_on)))
                held += len(frame_ids)
            if following and not pieces:
                self._stream.locate(np.array(following[:1]))  # It cannot be decoded, and this says why.
            request, jobs = pieces.popleft()
            for job in jobs:
                job.wait()
            for slot, frame_id in enumerate(request.frame_ids.tolist()):
                data = request.output.take(slot)[0]
                room = min(max(2, MAX_AHEAD_BYTES // data.nbytes), MAX_AHEAD_FRAMES)
                yield Frame(data, frame_id, int(self._stream.times_ns[frame_id]))
            held -= len(request.frame_ids)


class Episode:
    """One recording: an .mcap, .bag or .db3 file, or a folder with the splits of one bag.

    Frame n of a camera is the picture in its topic's nth message, in file order. An `Episode` is
    thread-safe, survives a fork, pickles, and holds no open file. The caller owns every array that it
    returns. `camera` may be left out wherever the recording has only one.

    Args:
        source: A path, a URL, or a `ByteSpan` of a larger object.
        decode_parallelism: The most decodes at once. The default is this process's share of the cores.
        storage_options: Credentials and other settings for remote storage.
        device: Where frames are put: "cpu" for NumPy arrays, or a CUDA device for torch tensors.
        hardware_decode: Whether a CUDA device also decodes, as in `Video`.

    Raises:
        OSError: The recording is missing, or cannot be reached.
        ValueError: It is of another format, or its structure is damaged.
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
        self._recording = Recording(find_files(source, Access(self._engine.counters, storage_options)))
        self._streams: dict[str, TopicStream] = {}

    @property
    def counters(self) -> Counters:
        """What has been read and decoded so far."""
        return self._engine.counters

    @property
    def decode_routes(self) -> Mapping[str, str]:
        """On a GPU, the route that each stream read so far took, and why."""
        return self._engine.decode_routes

    @property
    def cameras(self) -> list[str]:
        """The topics that have pictures, sorted."""
        return camera_topics(self._recording)

    @property
    def topics(self) -> dict[str, str]:
        """Every topic, with the name of its messages' type. That is empty if it has none, or no schema."""
        return {topic: ", ".join(self._recording.type_names(topic)) for topic in self._recording.topics}

    def __repr__(self) -> str:
        return f"Episode({self._recording.name!r}, cameras={self.cameras})"

    def timestamps(self, topic: str | None = None) -> IntArray:
        """The log times of any topic's messages, in nanoseconds and in file order. Reads no payload.

        Args:
            topic: Any topic. It may be left out for the camera, if the recording has only one.

        Raises:
            ValueError: There is no such topic.
        """
        return self._recording.messages(self._only_camera() if topic is None else topic).times_ns.copy()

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

        Args:
            camera: The camera's topic. It may be left out if the recording has only one.
            fps: The ticks a second.
            start_s: Where to begin, in seconds.
            end_s: Where to end, in seconds.
            image_size: The (height, width) to resize to. By default each frame keeps its own size.
            letterbox: Whether to keep the aspect when resizing, and pad the rest.

        Returns:
            A lazy iterable of `Frame`s in time order, with a `len()`.

        Raises:
            ValueError: There is no such camera, or, while iterating, a message is damaged.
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
        """These frames, in this order, with any duplicates.

        Args:
            camera: The camera's topic. It may be left out if the recording has only one.
            frame_indices: Message numbers. Negative ones count from the end.
            image_size: The (height, width) to resize to. By default each frame keeps its own size.
            letterbox: Whether to keep the aspect when resizing, and pad the rest.

        Returns:
            A lazy iterable of `Frame`s, with a `len()`.

        Raises:
            IndexError: A number is out of range.
            ValueError: There is no such camera, or, while iterating, a frame cannot be decoded.
        """
        if frame_indices is None:
            raise BadTypeError("frames_at_indices needs frame_indices=, a sequence of frame numbers.")
        stream = self._stream(camera)
        frame_ids = checked_indices(frame_indices, len(stream), stream.name, "frame")
        pixels = pixel_format(image_size, letterbox, "uint8", rotate=True)
        return FrameSequence(self._engine, stream, frame_ids, pixels, skips=False)

    def video(self, camera: str | None = None) -> Video:
        """The camera as a `Video` that shares these counters. Its `timestamps_ns` are log times.

        Args:
            camera: The camera's topic. It may be left out if the recording has only one.
        """
        return Video._of_stream(self._stream(camera), self._engine)

    def _stream(self, camera: str | None) -> TopicStream:
        topic = self._only_camera() if camera is None else camera
        if not isinstance(topic, str) or topic not in self._streams:
            self._streams.setdefault(topic, TopicStream(self._recording, topic))
        return self._streams[topic]

    def _only_camera(self) -> str:
        cameras, name = self.cameras, self._recording.name
        if not cameras:
            raise BadValueError(
                f"{name} has no camera. Pictures are read from {CAMERA_TYPES}; its topics are {self.topics}."
            )
        if len(cameras) > 1:
            raise BadValueError(f"{name} has {len(cameras)} cameras. Name one of {cameras}.")
        return cameras[0]
