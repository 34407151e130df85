"""Batches from worker processes, through torch's DataLoader."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from framefeed.arguments import IntArray
from framefeed.counters import Counters
from framefeed.loading.arrays import import_torch

if TYPE_CHECKING:
    from framefeed.loading.dataset import SampleDataset


class _WholeBatches:
    """A dataset whose keys are whole batches. Each comes with the work that it took."""

    def __init__(self, dataset: "SampleDataset", collate_fn: Callable[[Any], Any] | None) -> None:
        self.dataset = dataset
        self._collate_fn = collate_fn
        self._counting_in: int | None = None

    def __getitem__(self, rows: IntArray) -> tuple[Any, Counters]:
        dataset = self.dataset
        if self._counting_in != os.getpid():
            self._counting_in = os.getpid()
            dataset.counters._take()  # These are the parent's.
        batch = dataset._plan(rows, self._collate_fn is None, dataset._cache).finish()
        return self._collate_fn(batch) if self._collate_fn else batch, dataset.counters._take()


class _Keys:
    """A sampler whose batches are set anew for each pass, so that persistent workers can stay."""

    batches: Iterable[IntArray] = ()

    def __iter__(self) -> Iterator[IntArray]:
        return iter(self.batches)


def _unchanged(value: Any) -> Any:
    return value


class Workers:
    def __init__(
        self, dataset: "SampleDataset", collate_fn: Callable[[Any], Any] | None, options: dict[str, Any]
    ) -> None:
        self._torch = import_torch("num_workers above 0", "leave it at 0, which decodes on threads")
        self._counters = dataset.counters
        self._keys = _Keys()
        self._generator = self._torch.Generator()
        self._loader = self._torch.utils.data.DataLoader(
            _WholeBatches(dataset, collate_fn),
            batch_size=None,
            sampler=self._keys,
            collate_fn=_unchanged,
            generator=self._generator,
            **options,
        )

    def read(self, batches: Iterable[IntArray], seed: int) -> Iterator[Any]:
        """`seed` decides the workers' random numbers."""
        self._keys.batches = batches
        self._generator.manual_seed(seed)
        for batch, counters in self._loader:
            self._counters._merge(counters)
            yield batch
