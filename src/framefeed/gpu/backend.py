"""One reader's use of a GPU: the route that each stream takes, and outputs on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from framefeed.codecs.decoder import Codec, CodecSource
from framefeed.codecs.stream import CodecConfig, Stream
from framefeed.errors import BadValueError, UnavailableError
from framefeed.gpu.colour import DeviceConverter
from framefeed.gpu.device import Device
from framefeed.gpu.nvdec import MAX_REQUIRED_SESSIONS, MAX_SESSIONS, NvdecCodec, Sessions
from framefeed.gpu.output import TensorOutput
from framefeed.pixels.convert import PixelFormat
from framefeed.pixels.draws import Draws
from framefeed.process import ProcessLocal
from framefeed.storage.source import Buffer

_sessions: ProcessLocal[dict[Device, Sessions]] = ProcessLocal(dict)


def sessions_of(device: Device) -> Sessions:
    """The decoders that all of this process's readers share. The first call checks that CUDA works here."""
    sessions = _sessions.get()
    if device not in sessions:
        if torch.utils.data.get_worker_info() is not None:
            raise BadValueError(
                "A DataLoader worker must not use the GPU. Use dataset.to_dataloader(), which needs no "
                'workers, or num_workers=0, or device="cpu".'
            )
        with device.working():
            device.wake()
        sessions.setdefault(device, Sessions(device))
    return sessions[device]


class Backend:
    """Thread-safe, and pickles."""

    def __init__(self, device: Device, hardware_decode: str) -> None:
        self.device = device
        self.hardware_decode = hardware_decode
        self.routes: dict[str, str] = {}

    def limit_threads(self, cores: int) -> int:
        """Threads beyond the sessions are of use only where they may decode on the CPU."""
        return min(cores, MAX_SESSIONS) if self.hardware_decode == "require" else cores

    def output(self, pixels: PixelFormat, block_len: int, draws: Draws | None = None) -> TensorOutput:
        pixels = replace(pixels, converter=DeviceConverter(self.device), shrink=None)
        return TensorOutput(pixels, block_len, self.device, draws)

    def codecs(self, software: CodecSource) -> "Router":
        return Router(self, sessions_of(self.device), software)


@dataclass(frozen=True)
class Router:
    """Gives each run a hardware decoder or a software one. Their YUV is the same."""

    backend: Backend
    sessions: Sessions
    software: CodecSource
    stream_name: str = ""

    def for_stream(self, stream: Stream) -> "Router":
        return replace(self, stream_name=stream.whole_name)

    def take(self, config: CodecConfig, packets: Sequence[Buffer] = ()) -> Codec:
        mode = self.backend.hardware_decode
        if not packets:  # The file is cut off, which the decode stage reports.
            return self.software.take(config)
        in_hardware, reason = False, 'hardware_decode is "off"'
        if mode != "off":
            in_hardware, reason = self.sessions.verdict(config, packets[0])
        if not in_hardware:
            self._not_in_hardware(reason)
            return self.software.take(config)
        self.backend.routes.setdefault(self.stream_name, f"nvdec: {reason}")
        if codec := self.sessions.take(config, required=mode == "require"):
            codec.on_refusal = self._not_in_hardware
            return codec
        if mode == "require":
            raise UnavailableError(
                f"{self.stream_name}: all {MAX_REQUIRED_SESSIONS} NVDEC decoders are held by reads under "
                'way. Drop videos that are partly read, or pass hardware_decode="auto".'
            )
        route = f"nvdec: {reason}, and the CPU took some GOPs while no NVDEC decoder was free"
        self.backend.routes[self.stream_name] = route
        return self.software.take(config)

    def _not_in_hardware(self, reason: str) -> None:
        if self.backend.hardware_decode == "require":
            raise UnavailableError(
                f'{self.stream_name} cannot be decoded on the GPU: {reason}. Pass hardware_decode="auto" '
                "to decode it on the CPU and convert it on the GPU."
            )
        self.backend.routes[self.stream_name] = f"cpu: {reason}"

    def give_back(self, codec: Codec) -> None:
        if isinstance(codec, NvdecCodec):
            self.sessions.give_back(codec)
        else:
            self.software.give_back(codec)
