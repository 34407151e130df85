"""How long work tells its caller how far it has come."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

Advance: TypeAlias = Callable[[int], object]
Progress: TypeAlias = Callable[[str, int], AbstractContextManager[Advance]]
"""Takes a label and a total, and gives the call that counts steps towards it."""


def no_progress(label: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda steps: None)
