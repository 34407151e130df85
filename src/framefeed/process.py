"""The one owner of fork handling: state that must not cross into another process."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Note [Inherited state is abandoned]
# A forked child inherits locks that may be held, and decoders that a parent thread may be halfway
# through. Using or even freeing them can hang or crash, so the child keeps them alive, untouched.
_abandoned: list[object] = []
_creation_lock = threading.RLock()


def _after_fork() -> None:
    global _creation_lock
    _creation_lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def callers() -> Iterator[FrameType]:
    """The frames of this thread's call stack, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class ProcessLocal(Generic[T]):
    """A value that each process builds on first use. Thread-safe. Pickles as its factory alone."""

    _value: T

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        # The creation lock is replaced in every child, so it also tells which process built the value.
        self._built_under: object = None

    def get(self) -> T:
        if self._built_under is not _creation_lock:
            with _creation_lock:
                if self._built_under is not _creation_lock:
                    if self._built_under is not None:
                        _abandoned.append(self._value)
                    self._value = self._factory()
                    self._built_under = _creation_lock
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLocal, (self._factory,)
