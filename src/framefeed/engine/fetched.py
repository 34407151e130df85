"""The fetch stage done ahead, in another process: the GOPs that some frames need, as a stream."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

from framefeed.arguments import IntArray
from framefeed.engine.index import CodecConfig, Gop, Packets, Stream
from framefeed.engine.plan import plan_gops


class FetchedStream(Stream):
    """Serves any of `frame_ids` from memory, and pickles as their packets alone.

    It keeps its source's identity and packet numbers, so the frame cache knows it. Its reads are announced
    when it is made, and `complete` waits for them.
    """

    def __init__(self, stream: Stream, frame_ids: IntArray) -> None:
        self.name, self.identity, self.orientation = stream.name, stream.identity, stream.orientation
        self._length = len(stream)
        frames, (packets, starts) = frame_ids.tolist(), stream.locate(frame_ids)
        self._places = dict(zip(frames, zip(packets, starts)))
        self._gops = {frame_id: stream.gop(frame_id) for frame_id in self._places}
        runs = plan_gops(zip(starts, packets, frames, frames))
        spans = [(run.first_packet, run.stop_packet) for run in runs]
        self._leading = {first: stream.leading_packets(first, stop) for first, stop in spans}
        self._fetches = dict(zip(self._leading, stream.fetch(spans)))
        self._configs: dict[int, CodecConfig] = {}
        self._data: dict[int, bytes] = {}

    def complete(self, frame_id: int) -> None:
        """Wait for the packets of this frame's GOP."""
        first = self._places[frame_id][1]
        if fetch := self._fetches.pop(first, None):
            self._configs[first], data = fetch()
            self._data.update(enumerate(map(bytes, data), first))

    def __len__(self) -> int:
        return self._length

    def locate(self, frame_ids: IntArray) -> tuple[list[int], list[int]]:
        places = [self._places[frame_id] for frame_id in frame_ids.tolist()]
        return [packet for packet, _ in places], [start for _, start in places]

    def gop(self, frame_id: int) -> Gop:
        return self._gops[frame_id]

    def leading_packets(self, first_packet: int, stop_packet: int) -> frozenset[int]:
        return self._leading[first_packet]

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        return [partial(self._packets, first, stop) for first, stop in spans]

    def _packets(self, first: int, stop: int) -> Packets:
        present = takewhile(self._data.__contains__, range(first, stop))
        return Packets(self._configs[first], [self._data[packet] for packet in present])
