"""Reads that are not batches of samples: a whole column, and a whole episode."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import BadIndexError, BadValueError
from framefeed.loader.arrays import as_array_type
from framefeed.loader.driver import BatchDriver
from framefeed.samples.indices import BatchIndices
from framefeed.samples.mapping import Columns
from framefeed.samples.population import Population
from framefeed.samples.samples import Samples

_STORED_AT_ONCE, _SAMPLES_AT_ONCE = 1 << 16, 1 << 10


def whole_column(driver: BatchDriver, key: str, like: BatchIndices) -> NDArray[Any]:
    samples, population = driver.samples, driver.population
    if not population.is_fixed:
        raise BadValueError(
            f"{driver.name} draws other samples in each epoch, so a sample number has no one value.",
            remedy="Take the column of each source.",
        )
    is_stored = not samples.mapping and key in samples.source.column_keys
    whole, step = np.empty(0), _STORED_AT_ONCE if is_stored else _SAMPLES_AT_ONCE
    for begin in range(0, len(population), step):
        rows = population.rows(np.arange(begin, min(begin + step, len(population))))
        columns = (
            {key: _stored(samples, key, rows)} if is_stored else _present(samples, like._replace(rows=rows))
        )
        if key not in columns:
            raise BadValueError(f"{driver.name} has no column {key!r:.200}. Choose from {list(columns)}.")
        values = columns[key]
        if isinstance(values, list):  # Text, rows of varying shape, or rows with no value.
            values = np.fromiter(values, object, len(values))
        if not begin:
            whole = np.empty((len(population), *values.shape[1:]), values.dtype)
        elif whole.dtype != values.dtype:
            whole, values = (
                each if each.dtype == object else np.fromiter(each, object, len(each))
                for each in (whole, values)
            )
        whole[begin : begin + step] = values
    return whole


def whole_episode(driver: BatchDriver, number: int, like: BatchIndices) -> dict[str, Any]:
    samples, source = driver.samples, driver.samples.source
    if not len(stretches := source.stretches_of(number)):
        raise BadIndexError(f"{driver.name} has no episode {number}.", kind="no_episode")
    if len(stretches) > 1:
        cause = f"{driver.name}: rows were deleted from the midst of episode {number}."
        raise BadValueError(cause, kind="deleted_rows", remedy="Read it sample by sample.")
    rows = np.arange(*source.edges[stretches[0] : stretches[0] + 2])
    item = {
        key: as_array_type(each, driver.array_type)
        for key, each in _present(samples, like._replace(rows=rows)).items()
    }
    item |= {"task": item["task"][0]} if "task" in item else {}
    # The pictures are one window from the first row, so they get one draw and one call of a transform.
    filmed = samples.over_episode(len(rows))
    driver = replace(
        driver,
        samples=filmed,
        population=Population.whole(source.edges),
        transforms=driver.transforms.over(filmed),
    )
    (pictures,) = driver.read(like._replace(rows=rows[:1]), collate=False).batch
    return item | {key: pictures[key] for key in filmed.cameras}


def _stored(samples: Samples, key: str, rows: IntArray) -> Any:
    samples.source.load(np.unique(samples.source.episodes_of(rows)))
    return samples.source.column(key, rows)


def _at_step(windows: Any, step: int) -> Any:
    if isinstance(windows, list):  # A mixture has None for the samples whose source lacks the key.
        return [None if each is None else each[step] for each in windows]
    return windows[:, step].copy()


def _present(samples: Samples, indices: BatchIndices) -> Columns:
    """The columns with no windows. A mapped one keeps its window only if that lacks the sample's own row."""
    plain = samples if samples.mapping else samples.without_windows()
    columns = plain.sample_columns(indices)
    for key, form in plain.forms.items():
        if (step := form.present) is not None:
            for name in {key} | (({f"{key}_mask"} & columns.keys()) - plain.forms.keys()):
                columns[name] = _at_step(columns[name], step)
    return {key: each for key, each in columns.items() if not key.endswith("_is_pad") or key in plain.forms}
