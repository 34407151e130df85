"""One reader's use of a GPU: the route that each stream takes, and outputs on the device."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from framefeed.codecs.decoder import Codec, CodecSource
from framefeed.codecs.stream import RENUMBERED, CodecConfig, ReindexedError, Stream
from framefeed.errors import BadValueError, MissingFileError, UnavailableError
from framefeed.gpu.colour import converted_on
from framefeed.gpu.device import Device
from framefeed.gpu.nvdec import MAX_REQUIRED_SESSIONS, MAX_SESSIONS, NvdecCodec, Sessions, Verdict
from framefeed.gpu.output import DeviceOutput
from framefeed.lru import Lru
from framefeed.pixels.draws import Draws
from framefeed.pixels.levels import LevelsOutput
from framefeed.pixels.output import OutputBuffer
from framefeed.process import ProcessLocal
from framefeed.storage.source import Buffer

# NVDEC takes the helpers' place, and costs the trainer's interpreter a few calls for each run. Only a run of
# many packets can repay that. No card has measured where the two routes meet.
MIN_NVDEC_GOP = 16
_MAX_CHOICES = 1 << 16

_sessions: ProcessLocal[dict[Device, Sessions]] = ProcessLocal(dict)


def sessions_of(device: Device) -> Sessions:
    """The decoders that all of this process's readers share. The first call checks that CUDA works here."""
    sessions = _sessions.get()
    if device not in sessions:
        device.check_usable()
        sessions.setdefault(device, Sessions(device))
    return sessions[device]


# Note [A stream has one converter]
# The GPU's pixels differ a little from the CPU's. So a stream's route rests on the stream alone, and is known
# before any store is asked for its frames. On the `nvdec` route the GPU converts every frame, whether it
# comes from NVDEC, from a store, or from the CPU while NVDEC is busy. On the `cpu` route it converts none.
class Backend:
    """Thread-safe, and pickles."""

    def __init__(self, device: Device, hardware_decode: str) -> None:
        self.device = device
        self.hardware_decode = hardware_decode
        self.routes: dict[str, str] = {}
        self.why_cpu = None if hardware_decode == "require" else device.missing_nvdec()
        """Why every stream takes the `cpu` route, if that is so."""
        if hardware_decode == "off":
            self.why_cpu = 'hardware_decode is "off"'
        self._choices = ProcessLocal(partial(Lru[Verdict], _MAX_CHOICES))

    def another(self) -> "Backend":
        """One that chooses as this one does, with a record of its own."""
        other = copy.copy(self)
        other.routes = {}
        return other

    def limit_threads(self, cores: int) -> int:
        """Threads beyond the sessions are of use only where they may decode on the CPU."""
        return min(cores, MAX_SESSIONS) if self.hardware_decode == "require" else cores

    def choose_for_dataset(self, first_streams: Callable[[], Sequence[Stream]]) -> None:
        """Helpers cannot use NVDEC. So a dataset gives them up only if NVDEC suits each of its cameras."""
        if self.hardware_decode == "auto" and not self.why_cpu:
            try:
                streams = first_streams()
                verdicts = ((each.whole_name, self._choice(each)) for each in streams)
                reasons = (f"{why} ({name})" for name, (in_hardware, why) in verdicts if not in_hardware)
                reason = next(reasons, None) if streams else "it has no pictures"
            except (BadValueError, MissingFileError) as error:  # The read of that sample will report it.
                reason = f"its first sample cannot be read ({error})"
            self.why_cpu = reason and f"the CPU decodes the whole dataset, since {reason}"
            self.routes.clear()

    def note_cpu_routes(self, names: Iterable[str]) -> None:
        self.routes.update(dict.fromkeys(names, f"cpu: {self.why_cpu}"))

    def takes_nvdec(self, stream: Stream) -> bool:
        """See Note [A stream has one converter]."""
        if self.hardware_decode == "require":
            return True
        in_hardware, reason = (False, self.why_cpu) if self.why_cpu else self._choice(stream)
        self.routes.setdefault(stream.whole_name, f"{'nvdec' if in_hardware else 'cpu'}: {reason}")
        return in_hardware

    def _choice(self, stream: Stream) -> Verdict:
        # A stream keeps its name, but not its identity, when its index is rebuilt.
        return self._choices.get().get((stream.name, len(stream)), partial(self._trial, stream))

    def _trial(self, stream: Stream) -> Verdict:
        """It looks at three GOPs, since one may be damaged, or be cut short by the end of an episode."""
        stream = stream.current()
        frame_ids = np.arange(1, 4) * len(stream) // 4
        gops = {stream.gop(each) for each in frame_ids[stream.decodable(frame_ids)].tolist()}
        verdict = Verdict(False, f"its GOPs are shorter than {MIN_NVDEC_GOP} frames")
        for gop in sorted(each for each in gops if each.frame_count >= MIN_NVDEC_GOP):
            try:
                config, packets = stream.fetch([(gop.first_packet, gop.first_packet + 1)])[0]()
            except ReindexedError:
                return self._trial(stream)
            except BadValueError as error:
                if error.kind == RENUMBERED:
                    return self._trial(stream)
                verdict = Verdict(False, f"the keyframe tried cannot be read: {error}")
                continue
            verdict = sessions_of(self.device).verdict(config, packets[0] if packets else b"")
            if verdict.in_hardware:
                break
        return verdict

    def output(self, on_host: LevelsOutput, draws: Draws | None) -> DeviceOutput:
        return DeviceOutput(on_host, self.device, draws)

    def routed(self, output: OutputBuffer, stream: Stream) -> OutputBuffer:
        """The output as this stream must see it. On the `nvdec` route, it names the GPU as its converter."""
        if self.takes_nvdec(stream):
            output = copy.copy(output)
            output.pixels = converted_on(self.device, output.pixels)
        return output

    def codecs(self, software: CodecSource) -> "Router":
        return Router(self, sessions_of(self.device), software)


@dataclass(frozen=True)
class Router:
    """Gives each run of the `nvdec` route a hardware decoder, or else a software one with the same YUV."""

    backend: Backend
    sessions: Sessions
    software: CodecSource
    stream_name: str = ""

    def for_stream(self, stream: Stream) -> CodecSource:
        if self.backend.takes_nvdec(stream):
            return replace(self, stream_name=stream.whole_name)
        return self.software.for_stream(stream)

    def take(self, config: CodecConfig, packets: Sequence[Buffer] = ()) -> Codec:
        is_required = self.backend.hardware_decode == "require"
        if not packets:  # The file is cut off, which the decode stage reports.
            return self.software.take(config)
        in_hardware, reason = self.sessions.verdict(config, packets[0])
        if not in_hardware:
            self._not_in_hardware(reason)
            return self.software.take(config)
        self.backend.routes.setdefault(self.stream_name, f"nvdec: {reason}")
        if codec := self.sessions.take(config, required=is_required):
            codec.on_refusal = self._not_in_hardware
            return codec
        if is_required:
            raise UnavailableError(
                f"{self.stream_name}: all {MAX_REQUIRED_SESSIONS} NVDEC decoders are held by reads under "
                'way. Drop videos that are partly read, or pass hardware_decode="auto".'
            )
        self._not_in_hardware("no NVDEC decoder was free")
        return self.software.take(config)

    def _not_in_hardware(self, reason: str) -> None:
        if self.backend.hardware_decode == "require":
            raise UnavailableError(
                f'{self.stream_name} cannot be decoded on the GPU: {reason}. Pass hardware_decode="auto" '
                "to decode it on the CPU."
            )
        self.backend.routes[self.stream_name] = f"nvdec: the CPU took some GOPs, since {reason}"

    def give_back(self, codec: Codec) -> None:
        if isinstance(codec, NvdecCodec):
            self.sessions.give_back(codec)
        else:
            self.software.give_back(codec)
