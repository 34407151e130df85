"""A source as it goes to helpers: a pickle whose large arrays they all map from one memory file."""

import os
import pickle
import weakref
from typing import Any, NamedTuple

from framefeed.loader.helpers.memory import memory_file
from framefeed.storage.mapping import map_file

MIN_MAPPED_BYTES = 1 << 16
_ALIGNMENT = 64


class Pickled(NamedTuple):
    stream: bytes
    places: list[tuple[int, int]]
    """Where each array's bytes begin and end in the file, if there is one."""

    def load(self, descriptor: int | None) -> Any:
        """Takes over `descriptor`. Each process's changes to the arrays are its own."""
        if descriptor is None:
            return pickle.loads(self.stream)
        try:
            memory = map_file(descriptor, self.places[-1][1], as_copy=True)
        finally:
            os.close(descriptor)
        return pickle.loads(self.stream, buffers=[memory[begin:end].data for begin, end in self.places])


class Description:
    def __init__(self, value: object) -> None:
        self._descriptor: int | None = None
        self._places: list[tuple[int, int]] = []
        stream = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=self._stays_in_stream)
        self.pickled = Pickled(stream, self._places)

    def _stays_in_stream(self, buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes < MIN_MAPPED_BYTES:
            return True
        if self._descriptor is None:
            self._descriptor = memory_file("description", 0)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        end = self._places[-1][1] if self._places else 0
        with open(self._descriptor, "wb", closefd=False) as file:
            begin = file.seek(end + -end % _ALIGNMENT)
            self._places.append((begin, begin + file.write(data)))
        return False

    def descriptor(self) -> int | None:
        """A new one each time."""
        return None if self._descriptor is None else os.dup(self._descriptor)
