"""The one driver of a batch, from its sample numbers to its arrays, and all that a loader knows of a dataset.

The loader, `__getitems__` and torch's workers all call `BatchDriver.read`. It decodes a `Batch` at once, or
takes one that a `BatchReader` began earlier, in this process or in a helper. The user's transforms run here,
on the caller's thread.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from framefeed.arguments import IntArray
from framefeed.engine.engine import NO_STORES, Engine
from framefeed.errors import BadValueError, FramefeedError
from framefeed.executor import URGENT, Scope, budget_bytes
from framefeed.loader.arrays import ArrayType, as_array_type, contiguous, empty_batch, split_rows
from framefeed.loader.batch import Decoded, OutputSpec, Stage, plan_batch
from framefeed.samples.indices import BatchIndices
from framefeed.samples.population import Population
from framefeed.samples.samples import Samples
from framefeed.samples.source import Description
from framefeed.storage.options import Credentials

Transform: TypeAlias = Callable[[Any], Any]


class Delivered(NamedTuple):
    batch: Any
    """A collated batch, or a list of items."""
    faults: Mapping[int, FramefeedError]
    """By position, the fault of each sample that was left out."""
    is_empty: bool


class Decoding(NamedTuple):
    """A batch that is on its way. Each call waits for its result."""

    rows: IntArray
    spec: OutputSpec
    decoded: Callable[[], Decoded]
    next_stage: Callable[[bool], Stage]
    """It is told which stage is the last."""


@dataclass(frozen=True)
class Transforms:
    """The user's `image_transforms`."""

    chains: Sequence[Mapping[str, tuple[Transform, ...]]] = ()
    """For each source, by camera, the functions to call in turn. It is empty if no source has any."""

    @cached_property
    def cameras(self) -> frozenset[str]:
        return frozenset(key for each in self.chains for key, chain in each.items() if chain)

    def chain(self, key: str, row: int) -> tuple[Transform, ...]:
        return self.chains[0][key]

    def over(self, samples: Samples) -> "Transforms":
        """The same functions, for the same sources with other windows."""
        return self

    def fill_missing(self, batch: Any, rows: IntArray, array_type: ArrayType) -> None:
        """Write zeros for the samples whose source lacks a camera, which happens only in a mixture."""


NO_TRANSFORMS = Transforms()


@dataclass(frozen=True, eq=False)
class BatchDriver:
    """A dataset as it is now. Thread-safe, and pickles if the transforms do."""

    description: Description
    samples: Samples
    population: Population
    engine: Engine
    array_type: ArrayType
    credentials: Sequence[Credentials]
    """What each of its remote sources was opened with."""
    transforms: Transforms = NO_TRANSFORMS

    @property
    def name(self) -> str:
        return self.samples.source.name

    @property
    def has_all_samples(self) -> bool:
        """Whether it has the samples that its format describes, and is not a selection."""
        return self.population.is_whole or self.population is self.description.population

    def rows(self, indices: BatchIndices, *, with_offsets: bool = True) -> BatchIndices:
        """The same samples, with the rows of the source in place of their numbers, and their offsets."""
        return self.samples.with_offsets(self._rows(indices)) if with_offsets else self._rows(indices)

    def _rows(self, indices: BatchIndices) -> BatchIndices:
        layout, numbers = self.population.layout(indices.draw), indices.rows
        found = indices.through(layout)
        if numbers.max(initial=0) < layout.size:
            return found
        # A number that only a subclass's `__len__` allows is past the last row too, and is refused there.
        past_the_end = numbers - layout.size + self.population.episode_edges[-1]
        return found._replace(rows=np.where(numbers < layout.size, found.rows, past_the_end))

    def output_spec(self, collate: bool, parallelism: int) -> OutputSpec:
        # Two batches fit the budget, so that one can be decoded while the other is handed over.
        is_uploaded = bool(self.engine.device) and not self.engine.may_use_nvdec
        return OutputSpec(collate, self.transforms.cameras, budget_bytes(parallelism) // 2, is_uploaded)

    def read(self, indices: BatchIndices, collate: bool, begun: Decoding | None = None) -> Delivered:
        """These samples, as one batch or as items. `begun` was planned from `rows` and `output_spec`."""
        if begun:
            return self._arrays(begun)
        indices, spec, scope = self.rows(indices), self.output_spec(collate, self.engine.parallelism), Scope()

        def within_scope(function: Callable[..., Any], *arguments: Any) -> Any:
            with scope.entered():
                return function(*arguments)

        try:
            batch = within_scope(plan_batch, self.samples, self.engine, indices, spec, NO_STORES)
            decode = partial(within_scope, batch.decode, URGENT)
            return self._arrays(
                Decoding(indices.rows, spec, decode, lambda _: within_scope(batch.next_stage))
            )
        finally:
            scope.cancel()

    def _arrays(self, decoding: Decoding) -> Delivered:
        rows, decoded, kind = decoding.rows, decoding.decoded(), self.array_type
        if decoded.streams:
            self.engine.note_cpu_routes(decoded.streams)
        rows = np.delete(rows, list(decoded.faults)) if decoded.faults else rows
        columns = self.samples.finished(decoded.columns, rows) if len(rows) else {}
        transformed = self._transformed(rows, decoded.stages, decoding)
        batch: Any
        if decoding.spec.collated:
            whole = columns | transformed | decoded.pictures
            batch = {
                key: each if key in transformed else as_array_type(each, kind) for key, each in whole.items()
            }
        else:
            by_key = {key: split_rows(column, kind) for key, column in columns.items()} | transformed
            by_key |= {key: split_rows(windows, kind) for key, windows in decoded.pictures.items()}
            batch = [dict(zip(by_key, values)) for values in zip(*by_key.values())]
        self.transforms.fill_missing(batch, rows, kind)
        return Delivered(batch, decoded.faults, not len(rows))

    def _transformed(self, rows: IntArray, stages: int, decoding: Decoding) -> dict[str, Any]:
        """By camera, what its transforms give for each sample."""
        pictures: dict[str, Any] = {}
        for stage in range(stages):
            windows = decoding.next_stage(stage == stages - 1)
            windows.reverse()  # In place, since the thread that made the list may not have let go of it yet.
            while windows:  # No name holds a full-size window once it has been transformed.
                key, at, value = windows.pop()
                value = as_array_type(value, self.array_type)
                for transform in self.transforms.chain(key, rows[at]):
                    value = transform(value)
                if decoding.spec.collated:
                    self._stack(pictures, key, rows, at, value)
                else:
                    pictures.setdefault(key, [None] * len(rows))[at] = contiguous(value)
                del value
        return pictures

    def _stack(self, pictures: dict[str, Any], key: str, rows: IntArray, at: int, value: Any) -> None:
        if key not in pictures and hasattr(value, "shape"):
            pictures[key] = empty_batch(len(rows), value)
        batch = pictures.get(key)
        if batch is None or batch.shape[1:] != getattr(value, "shape", None) or batch.dtype != value.dtype:
            raise BadValueError(
                "image_transforms must give arrays of one shape and type for them to form a batch.",
                remedy="End it with a resize, or pass collate_fn.",
            ).at(*self.samples.describe(key, rows, 1, at))
        batch[at] = value


class Loadable(Protocol):
    """What a loader asks of a dataset."""

    def __len__(self) -> int: ...

    def batch_driver(self) -> BatchDriver: ...
