"""`with_columns`: from a dataset to one with more columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from framefeed.errors import BadTypeError, BadValueError
from framefeed.loader.driver import BatchDriver
from framefeed.samples.added import Joined, WithColumns, feature_of, given_column
from framefeed.samples.mapping import UserFunction
from framefeed.samples.stats import derived_meta
from framefeed.samples.windows import Steps, varying_offsets, window_steps


def with_added(
    driver: BatchDriver,
    columns: Mapping[str, Any],
    delta_steps: Steps | None,
    delta_timestamps: Mapping[str, Sequence[float]] | None,
) -> tuple[BatchDriver, list[UserFunction]]:
    """The new dataset's driver before any `map_columns`, and those functions, which miss the new columns."""
    description, samples, source = driver.description, driver.samples, driver.samples.source
    _check_keys(driver, columns)
    source = source.for_seconds() if delta_timestamps else source
    counters, stored = driver.engine.counters, description.meta.features
    added = {
        key: each if isinstance(each, Joined) else given_column(key, each, source, counters)
        for key, each in columns.items()
    }
    features = {
        key: each.feature(source, stored) if isinstance(each, Joined) else feature_of(each)
        for key, each in added.items()
    }
    steps = window_steps(
        delta_timestamps, added, description.meta.fps, description.tolerance_s, driver.name, delta_steps
    )
    varying = varying_offsets(delta_steps, samples.varying)
    last_of_clip = max((each.max() for each in (description.steps or {}).values()), default=0)
    for key, each in steps.items() if source.is_bare else ():
        if key in varying or each.min() < 0 or each.max() > last_of_clip:
            cause = f"{driver.name}: clips are never padded, so the window of {key!r} must lie in the clip."
            raise BadValueError(cause, remedy=f"Give offsets from 0 to {last_of_clip}.")
    unseen = {key + suffix for key in added for suffix in ("", "_is_pad", "_steps")}
    functions = [
        replace(each, unseen=each.unseen | unseen)
        for each in (samples.mapping.functions if samples.mapping else ())
    ]
    steps, varying = {**samples.steps, **steps}, {**samples.varying, **varying}
    samples = replace(samples, source=WithColumns(source, added), steps=steps, varying=varying, mapping=None)
    meta = derived_meta(description.meta, samples, features)
    description = replace(description, source=samples.source, meta=meta)
    return replace(driver, description=description, samples=samples), functions


def _check_keys(driver: BatchDriver, columns: Any) -> None:
    if not driver.has_all_samples:
        cause = f"{driver.name}: with_columns takes a value for every row, so not a selection or a mixture."
        raise BadValueError(cause, remedy="Add the columns first, and then select or mix.")
    if not isinstance(columns, Mapping) or not all(isinstance(key, str) for key in columns):
        raise BadTypeError(f"columns must be a dict from keys to values, not {columns!r:.80}.")
    samples = driver.samples
    taken = {*samples.gathered_forms, *samples.forms, *samples.cameras, "task"}
    for key in taken.union(f"{key}_is_pad" for key in samples.steps).intersection(columns):
        if not (isinstance(columns[key], Joined) and key in samples.source.column_keys):
            raise BadValueError(f"{driver.name} has the key {key!r} already.", remedy="Choose another name.")
