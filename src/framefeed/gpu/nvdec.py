"""NVDEC as a decoder, the trial that decides whether a configuration uses it, and the pool of sessions."""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import av
import numpy as np

from framefeed.codecs.decoder import Codec, CodecError, FfmpegCodec
from framefeed.codecs.stream import CodecConfig
from framefeed.gpu.device import Device
from framefeed.gpu.yuv import is_on_device, layout_name, on_host, yuv_format
from framefeed.lru import Lru
from framefeed.pixels.convert import plane_view
from framefeed.pixels.picture import Picture
from framefeed.storage.source import Buffer

# The standards of these fix every bit of the output. NVDEC's MPEG-4 and JPEG pixels are its own.
EXACT_CODECS = ("h264", "hevc", "vp8", "vp9", "av1")
# A session holds some twenty pictures, and a card has at most seven engines to run them on.
MAX_SESSIONS = 16
MAX_REQUIRED_SESSIONS = 64
_MAX_VERDICTS = 4096


class _ExportError(CodecError):
    """The card decoded the picture, but PyAV cannot give it to torch."""


class NvdecCodec(FfmpegCodec):
    """FFmpeg's own decoder, with CUDA acceleration. Its session survives `reset`."""

    def __init__(self, config: CodecConfig, device: Device) -> None:
        self._device = device
        self.on_refusal: Callable[[str], None] | None = None
        """Told when FFmpeg turns to software in mid-stream, whose pictures are as good. May raise."""
        self.was_refused = False
        super().__init__(config)

    def _create_context(self) -> av.VideoCodecContext:
        context = self._device.decoder_context(self.config.codec)
        if self.config.codec == "av1":
            # PyAV leaves "cuda" here, and FFmpeg's AV1 decoder then skips the step that sets NVDEC up.
            context.pix_fmt = "yuv420p"
        return context

    def decode(self, data: Buffer | None, tag: int) -> list[tuple[int, Picture | None]]:
        pictures = super().decode(data, tag)
        for _, frame in pictures:
            if frame is None or isinstance(frame, np.ndarray):
                continue
            if not is_on_device(frame):
                if self.on_refusal and not self.was_refused:
                    self.on_refusal(f"NVDEC refused {_described(self.config, frame)}")
                self.was_refused = True
            elif yuv_format(frame) is None:
                raise _ExportError(
                    f"NVDEC gives {_described(self.config, frame)}, which av {av.__version__} cannot hand "
                    'over on the device (hardware_decode="off" reads it)'
                )
        return pictures


def _described(config: CodecConfig, frame: av.VideoFrame) -> str:
    return f"{config.codec} in {layout_name(frame)} at {frame.width}x{frame.height}"


class Verdict(NamedTuple):
    in_hardware: bool
    reason: str


class _UndecidedError(Exception):
    """This keyframe cannot settle the route, though another may."""


class Sessions:
    """One device's hardware decoders in one process, and what they were found to decode. Thread-safe."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._idle: list[NvdecCodec] = []
        # Weak, since a decoder that met damage, or whose reader was dropped, is never given back.
        self._alive: weakref.WeakSet[NvdecCodec] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._verdicts: Lru[Verdict] = Lru(_MAX_VERDICTS)
        self.created = 0

    def __len__(self) -> int:
        return len(self._alive)

    def take(self, config: CodecConfig, *, required: bool) -> NvdecCodec | None:
        """A decoder, or None if the limit leaves none. It never waits, as holders may be paused for good."""
        with self._lock:
            for position in reversed(range(len(self._idle))):
                if self._idle[position].config == config:
                    return self._idle.pop(position)
            if len(self._alive) >= MAX_SESSIONS:
                configs = [codec.config for codec in self._alive]
                # Making a session costs as much as decoding a GOP on the CPU. Cameras that took each
                # other's would do little else, so each configuration gets no more than its share.
                has_share = configs.count(config) >= max(1, MAX_SESSIONS // len({config, *configs}))
                if self._idle and (required or not has_share):
                    self._alive.discard(self._idle.pop(0))
                elif not required or len(configs) >= MAX_REQUIRED_SESSIONS:
                    return None
            codec = NvdecCodec(config, self._device)
            self._alive.add(codec)
            self.created += 1
            return codec

    def give_back(self, codec: NvdecCodec) -> None:
        codec.on_refusal = None
        codec.reset()
        with self._lock:
            if codec.was_refused or len(self._alive) > MAX_SESSIONS:
                self._alive.discard(codec)
            else:
                self._idle.append(codec)

    def verdict(self, config: CodecConfig, keyframe: Buffer) -> Verdict:
        """Whether such streams go to NVDEC, and why. Settled once, by the first keyframe that can."""
        if config.codec not in EXACT_CODECS:
            return Verdict(False, f"NVDEC is not used for {config.codec} data")
        try:
            return self._verdicts.get(config, lambda: self._compare_with_cpu(config, keyframe))
        except _UndecidedError as error:
            return Verdict(False, str(error))

    def _compare_with_cpu(self, config: CodecConfig, keyframe: Buffer) -> Verdict:
        """PyAV cannot ask what a card supports. So decode on both, and accept only the same samples."""
        if missing := self._device.missing_nvdec():
            return Verdict(False, missing)
        try:
            expected = _only_picture(FfmpegCodec(config), keyframe)
        except CodecError as error:
            raise _UndecidedError(f"the keyframe tried does not decode by itself: {error}") from None
        what, stored = _described(config, expected), yuv_format(expected)
        if not stored:
            return Verdict(False, f"only 4:2:0 at even sizes stays on the device, and this is {what}")
        try:
            if (codec := self.take(config, required=True)) is None:
                raise _UndecidedError(f"all {MAX_REQUIRED_SESSIONS} NVDEC decoders are in use")
            found = _only_picture(codec, keyframe)
        except _ExportError as error:
            return Verdict(False, str(error))
        except CodecError as error:
            return Verdict(False, f"the {self._device.model} does not decode {what}: {error}")
        if not is_on_device(found):
            return Verdict(False, f"the {self._device.model} does not decode {what}")
        try:
            exported = on_host(found, self._device)
        except (AttributeError, BufferError, NotImplementedError, ValueError) as error:
            return Verdict(False, f"av {av.__version__} cannot hand NVDEC's pictures to torch ({error!r})")
        if yuv_format(found) != stored or not _same_samples(exported, expected):
            return Verdict(False, f"the {self._device.model} decodes {what} to other values than the CPU")
        self.give_back(codec)
        return Verdict(True, f"the {self._device.model} decodes {what}")


def _only_picture(codec: Codec, keyframe: Buffer) -> av.VideoFrame:
    output = codec.decode(keyframe, 0) + codec.decode(None, 0) if len(keyframe) else []
    picture = output[0][1] if output else None
    if picture is None or isinstance(picture, np.ndarray):
        raise CodecError("it gives no sound picture")
    return picture


def _same_samples(one: av.VideoFrame, other: av.VideoFrame) -> bool:
    dtype = np.uint8 if one.format.components[0].bits == 8 else np.uint16
    return all(
        np.array_equal(plane_view(a, dtype), plane_view(b, dtype)) for a, b in zip(one.planes, other.planes)
    )
