"""Work done, counted so that tests and users can see it without a clock."""

import threading
import weakref
from dataclasses import dataclass, fields
from typing import Any

from framefeed.process import ProcessLocal

_lock = ProcessLocal(threading.Lock)


@dataclass
class Counters:
    """A reader's totals since it was made. It is thread-safe. A pickled or forked copy counts on by itself.

    Attributes:
        packets_decoded: The packets and images that were sent to a decoder.
        bytes_read: The bytes that were read from storage.
        read_requests: The reads, local or remote, that brought them.
        cache_hits: The frames that came from the frame cache.
        peak_parallel_decodes: The most decodes that ran at once in one process.
        samples_skipped: The samples that loaders have left out under `on_error="skip"`.
    """

    packets_decoded: int = 0
    bytes_read: int = 0
    read_requests: int = 0
    cache_hits: int = 0
    peak_parallel_decodes: int = 0
    samples_skipped: int = 0

    def __post_init__(self) -> None:
        self._decoding = 0
        self._mixtures: list[weakref.ref[Counters]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mixtures"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _mixtures=[])

    def __getitem__(self, name: str) -> int:
        return {field.name: int(getattr(self, field.name)) for field in fields(self)}[name]

    def _count_read(self, size: int) -> None:
        with _lock.get():
            self.bytes_read += size
            self.read_requests += 1
            for reference in self._mixtures:
                if mixture := reference():
                    mixture.bytes_read += size
                    mixture.read_requests += 1

    def _report_reads_to(self, mixture: "Counters") -> None:
        """A mixture reads through its sources' storage, which counts here. A copy does not report."""
        with _lock.get():
            others = [each for each in self._mixtures if each() is not None and each() is not mixture]
            self._mixtures = [*others, weakref.ref(mixture)]

    def _count_hits(self, frames: int) -> None:
        with _lock.get():
            self.cache_hits += frames

    def _count_skipped(self, samples: int) -> None:
        with _lock.get():
            self.samples_skipped += samples

    def _count_packets(self, packets: int) -> None:
        with _lock.get():
            self.packets_decoded += packets

    def _count_decoding(self, change: int) -> None:
        with _lock.get():
            self._decoding += change
            self.peak_parallel_decodes = max(self.peak_parallel_decodes, self._decoding)

    def _take(self) -> "Counters":
        """The counts so far, leaving zeros. A worker process sends them along with each batch."""
        with _lock.get():
            taken = Counters(*(getattr(self, field.name) for field in fields(self)))
            for field in fields(self):
                setattr(self, field.name, 0)
        return taken

    def _merge(self, other: "Counters") -> None:
        with _lock.get():
            self.packets_decoded += other.packets_decoded
            self.bytes_read += other.bytes_read
            self.read_requests += other.read_requests
            self.cache_hits += other.cache_hits
            self.samples_skipped += other.samples_skipped
            self.peak_parallel_decodes = max(self.peak_parallel_decodes, other.peak_parallel_decodes)
