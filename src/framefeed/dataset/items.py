"""From a decoded batch to what the caller gets. The user's own code runs here, on the caller's thread."""

import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import wraps
from itertools import cycle
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from framefeed.arguments import IntArray, checked_indices, of_kind, whole_number
from framefeed.dataset.epoch import MAX_EPOCH, Epoch
from framefeed.engine.engine import Engine
from framefeed.engine.read import NO_STORES
from framefeed.errors import BadTypeError, BadValueError, FramefeedError, StorageError
from framefeed.executor import URGENT, Scope
from framefeed.loader.arrays import ArrayType, as_array_type, collated, contiguous, empty_batch
from framefeed.loader.batch import Decoded, Form, Stage
from framefeed.loader.skipping_batch import plan_batch
from framefeed.samples.indices import BatchIndices
from framefeed.samples.population import Draw, Population
from framefeed.samples.samples import Samples, places_by_value
from framefeed.storage.cloud_config import Credentials
from framefeed.threads import budget_bytes

Transform: TypeAlias = Callable[[Any], Any]
ImageTransforms: TypeAlias = Transform | Mapping[str, Transform | None] | None
Item: TypeAlias = dict[str, Any]
Read: TypeAlias = tuple[Any, Mapping[int, FramefeedError]]
"""A collated batch or a list of items, and by position the fault of each sample that it lacks."""


class Delivered(NamedTuple):
    batch: Any
    faults: list[FramefeedError]
    """One for each sample that was left out."""
    is_empty: bool


class _Serving(threading.local):
    """While a subclass's methods run, the items that their `super()` calls take, by row."""

    dataset: object = None
    items: dict[int, list[Item]]
    picks: BatchIndices
    repeats: dict[int, Iterator[int]]
    """By row, what its draws in the batch depend on, over and over. For those that are read again."""
    faults: dict[int, FramefeedError]
    """Those of the rows that are known to be damaged. Only these errors leave a sample out."""
    in_getitem: object = None
    """The dataset whose own `__getitem__` is running, and must not be applied to what it reads."""


_serving = _Serving()


class ItemDataset:
    """A map-style dataset over `Samples`."""

    _name: str
    _engine: Engine
    _sample_spec: Samples
    _population: Population
    _array_type: ArrayType
    _credentials: Credentials | None
    image_transforms: ImageTransforms
    _epoch: Epoch

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (method := cls.__getitem__) is not ItemDataset.__getitem__:
            marked = wraps(method)(lambda self, *args, **kwargs: self._in_getitem(method, *args, **kwargs))
            cls.__getitem__ = marked  # type: ignore[method-assign]

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), _epoch=self._epoch.copied())
        return copied

    def _in_getitem(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, _serving.in_getitem = _serving.in_getitem, self
        try:
            return method(self, *args, **kwargs)
        finally:
            _serving.in_getitem = outer

    def set_image_transforms(self, image_transforms: ImageTransforms) -> None:
        """Set what is called on each colour camera's whole window: one function, or a dict by camera."""
        is_dict = isinstance(image_transforms, Mapping) and not callable(image_transforms)
        colour = [key for key, camera in self._sample_spec.cameras.items() if not camera.is_depth]
        for key, transform in image_transforms.items() if is_dict else [(None, image_transforms)]:  # type: ignore[union-attr]
            of_kind("image_transforms", transform, Callable, "callable, or a dict of callables by camera")
            if is_dict and key not in colour:
                raise BadValueError(
                    f"{self._name}: image_transforms names {key!r}, but the colour cameras are {colour}."
                )
        self.image_transforms = image_transforms

    def clear_image_transforms(self) -> None:
        self.set_image_transforms(None)

    def set_epoch(self, epoch: int) -> None:
        """Move `augment` and a mixture on to this epoch, for reads outside a loader, which has its own."""
        if (number := whole_number("epoch", epoch, 0)) > MAX_EPOCH:
            raise BadValueError(f"epoch must be at most {MAX_EPOCH}, not {number}.")
        self._epoch.set(number)

    def __len__(self) -> int:
        return len(self._population)

    def __getitem__(self, index: Any) -> Any:
        """One item, or a list of items for a slice."""
        is_plain = _serving.dataset is self or not self._overrides("__getitems__")
        read = self._plain_items if is_plain else self.__getitems__
        if isinstance(index, slice):
            return read(range(*index.indices(len(self))))
        try:
            index = operator.index(index)
        except TypeError:
            raise BadTypeError(f"{self._name}: a sample number must be an integer, not {index!r}.") from None
        return read([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Item]:
        """These items, read as one batch. torch's DataLoader calls this."""
        if (
            _serving.in_getitem is self
            or self._overrides("__getitems__")
            or not self._overrides("__getitem__")
        ):
            return self._plain_items(indices)
        rows = self._rows(indices)
        items: list[Item] = self._read_batch(self._picks(rows), False) if len(rows) else []
        return items

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(ItemDataset, method)

    @property
    def _is_overridden(self) -> bool:
        return self._overrides("__getitem__") or self._overrides("__getitems__")

    def _rows(self, indices: Iterable[int]) -> IntArray:
        return checked_indices(indices, len(self), self._name, "sample")

    def _picks(self, rows: IntArray) -> BatchIndices:
        if _serving.dataset is self:
            repeats = [next(each) if (each := _serving.repeats.get(row)) else 0 for row in rows.tolist()]
            return _serving.picks._replace(rows=rows, repeats=np.array(repeats, np.int64))
        epoch = self._epoch.get()
        return BatchIndices(rows, 0, epoch, draw=Draw(0, epoch))

    def _readable(self, picks: BatchIndices) -> BatchIndices:
        """The rows to decode for these samples. A subclass may count more, and number them its own way."""
        population, count = self._population, len(self._population)
        numbers = picks.rows % count if self._is_overridden else picks.rows
        picks = picks._replace(rows=numbers).through(population.layout(picks.draw))
        # A number that only a longer `__len__` allows is past the last row too, and is refused there.
        past_the_end = numbers - count + population.episode_edges[-1]
        return picks._replace(rows=np.where(numbers < count, picks.rows, past_the_end))

    def _transform_by_camera(self) -> dict[str, Transform]:
        given, cameras = self.image_transforms, self._sample_spec.cameras
        by_key = (
            given if isinstance(given, Mapping) and not callable(given) else dict.fromkeys(cameras, given)
        )
        return {k: each for k in cameras if (each := by_key.get(k)) is not None and not cameras[k].is_depth}

    def _form(self, collate: bool) -> Form:
        # Two batches fit the budget, so that one can be decoded while the other is handed over.
        hold_bytes = budget_bytes(self._engine.parallelism) // 2
        return Form(collate and not self._is_overridden, frozenset(self._transform_by_camera()), hold_bytes)

    def _plain_items(self, indices: Iterable[int]) -> list[Item]:
        rows = checked_indices(indices, ItemDataset.__len__(self), self._name, "sample")
        ready, faults = (_serving.items, _serving.faults) if _serving.dataset is self else ({}, {})
        _raise_any(faults, rows)
        items = [ready[row].pop() if ready.get(row) else None for row in rows.tolist()]
        missing = rows[[item is None for item in items]]
        others, found = (
            self._read_here(self._readable(self._picks(missing)), False) if len(missing) else ((), {})
        )
        faults |= {int(missing[place]): fault for place, fault in found.items()}
        _raise_any(faults, missing)
        read = iter(others)
        return [next(read) if item is None else item for item in items]

    def _read_batch(self, picks: BatchIndices, collate: bool) -> Any:
        return self._deliver(picks, self._read_here, collate).batch

    def _read_here(self, picks: BatchIndices, collate: bool) -> Read:
        """The batch or the items, whatever a subclass overrides, decoded by this process's executor."""
        form, scope = self._form(collate), Scope()
        try:
            with scope.entered():
                samples = self._sample_spec
                batch = plan_batch(samples, self._engine, picks, form, NO_STORES)
                decoded = batch.decode(URGENT)

            def next_stage(_: bool) -> Stage:
                with scope.entered():
                    return batch.next_stage()

            return self._finish(picks.rows, form, decoded, next_stage)
        finally:
            scope.cancel()

    def _deliver(
        self, picks: BatchIndices, read: Callable[[BatchIndices, bool], Read], collate: bool
    ) -> Delivered:
        """What `read` gives for these samples, after a subclass's own methods have had their turn."""
        if not self._is_overridden:
            batch, found = read(self._readable(picks), collate)
            return Delivered(batch, [found[place] for place in sorted(found)], len(found) == len(picks.rows))
        ready, numbers = defaultdict[int, list[Item]](list), picks.rows % len(self._population)
        faults: dict[int, FramefeedError] = {}
        # The subclass may want other samples, or catch errors, so its own calls are left to meet them.
        with suppress(BadValueError, StorageError):
            items, found = read(self._readable(picks), False)
            faults = {int(numbers[place]): fault for place, fault in found.items()}
            for row, item in zip(np.delete(numbers, list(found)).tolist(), items):
                ready[row].insert(0, item)
            del items
        outer = vars(_serving).copy()
        _serving.dataset, _serving.items, _serving.picks, _serving.faults = self, ready, picks, faults
        repeats = np.zeros_like(numbers) if picks.repeats is None else picks.repeats
        _serving.repeats = {
            int(numbers[at[0]]): cycle(repeats[at].tolist()) for at in places_by_value(numbers)
        }
        try:
            items, met = self._subclass_items(picks.rows.tolist())
        finally:
            vars(_serving).clear()
            vars(_serving).update(outer)
        is_empty = len(met) == len(picks.rows)
        batch = collated(items, self._array_type, self._name) if collate and not is_empty else items
        return Delivered(batch, met, is_empty)

    def _subclass_items(self, rows: list[int]) -> tuple[list[Item], list[FramefeedError]]:
        """Its items, and the fault of each sample for which its `super()` calls met a damaged row."""
        met: list[FramefeedError] = []

        def tried(method: Callable[[Any], Any], argument: Any) -> list[Any]:
            try:
                return [method(argument)]
            except FramefeedError as error:
                if error not in _serving.faults.values():
                    raise
                met.append(error.with_traceback(None))
                return []

        if not self._overrides("__getitems__"):
            return [item for row in rows for item in tried(self.__getitem__, row)], met
        if whole := tried(self.__getitems__, rows):
            return whole[0], met
        # It may number samples its own way, so only a call for each tells which are damaged.
        met.clear()
        sound = [row for row in rows if tried(self.__getitems__, [row])]
        return self.__getitems__(sound) if sound else [], met

    def _finish(
        self, rows: IntArray, form: Form, decoded: Decoded, next_stage: Callable[[bool], Stage]
    ) -> Read:
        """`next_stage` is told which is the last."""
        rows = np.delete(rows, list(decoded.faults)) if decoded.faults else rows
        kind, transforms = self._array_type, self._transform_by_camera()
        pictures: dict[str, Any] = {}
        for stage in range(decoded.stages):
            windows = next_stage(stage == decoded.stages - 1)[::-1]
            while windows:  # No name holds a full-size window.
                key, sample = windows[-1][:2]
                value = transforms[key](as_array_type(windows.pop()[2], kind))
                self._keep(pictures, form, rows, key, sample, value)
                del value
        if form.collated:
            whole = decoded.columns | pictures | decoded.pictures
            batch = {
                key: each if key in pictures else as_array_type(each, kind) for key, each in whole.items()
            }
            return batch, decoded.faults
        by_key = {key: _split(column, kind) for key, column in decoded.columns.items()} | pictures
        by_key |= {key: _split(windows, kind) for key, windows in decoded.pictures.items()}
        return [dict(zip(by_key, values)) for values in zip(*by_key.values())], decoded.faults

    def _keep(
        self, pictures: dict[str, Any], form: Form, rows: IntArray, key: str, at: int, value: Any
    ) -> None:
        if not form.collated:
            pictures.setdefault(key, [None] * len(rows))[at] = contiguous(value)
            return
        if key not in pictures and hasattr(value, "shape"):
            pictures[key] = empty_batch(len(rows), value)
        batch = pictures.get(key)
        if batch is None or batch.shape[1:] != getattr(value, "shape", None) or batch.dtype != value.dtype:
            raise BadValueError(
                "image_transforms must give arrays of one shape and type for them to form a batch.",
                remedy="End it with a resize, or pass collate_fn.",
            ).at(*self._sample_spec.describe(key, rows, 1, at))
        batch[at] = value


def _raise_any(faults: Mapping[int, FramefeedError], rows: IntArray) -> None:
    for row in rows.tolist() if faults else ():
        if row in faults:
            raise faults[row]


def _split(column: Any, kind: ArrayType) -> list[Any]:
    if isinstance(column, list):
        return [as_array_type(value, kind) for value in column]
    return [as_array_type(column[i, ...].copy(), kind) for i in range(len(column))]
