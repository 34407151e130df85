"""One pass over a recording's chunks, for chosen messages of several topics."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError
from framefeed.formats.ros.messages import MessageError
from framefeed.formats.ros.recording import Recording

T = TypeVar("T")


def visit(recording: Recording, wanted: dict[str, IntArray], read: Callable[[str, IntArray], None]) -> None:
    """Call `read` for each topic's sorted message numbers, chunk by chunk, so that each chunk loads once."""
    chunks = {topic: recording.places(topic).chunks[numbers] for topic, numbers in wanted.items()}
    for chunk in recording.read_ahead(
        sorted({c for each in chunks.values() for c in np.unique(each).tolist()})
    ):
        for topic, numbers in wanted.items():
            first, stop = chunks[topic].searchsorted(np.array([chunk, chunk + 1], np.int32))
            if first < stop:
                read(topic, numbers[first:stop])


def from_each(
    recording: Recording, topic: str, numbers: IntArray, pick: Callable[[Any], T], remedy: str
) -> list[T]:
    found = []
    for number in numbers.tolist():
        try:
            found.append(pick(recording.message(topic, number)[1]))
        except MessageError as error:
            raise BadValueError(
                f"{recording.name}, topic {topic!r}, message {number}: {error}.",
                kind=error.kind,
                file=recording.name,
                remedy=remedy,
            ) from None
    return found
