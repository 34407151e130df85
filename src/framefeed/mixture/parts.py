"""A mixture's sources as it reads them: under its own keys, and with its settings over theirs."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from framefeed.arguments import IntArray, of_kind, one_of
from framefeed.counters import Counters
from framefeed.dataset.options import Options
from framefeed.errors import BadTypeError, BadValueError, errors_within
from framefeed.loader.driver import BatchDriver
from framefeed.pixels.convert import check_letterbox, unit_floats
from framefeed.samples.camera import CameraSpec
from framefeed.samples.meta import DatasetMetadata
from framefeed.samples.samples import Samples
from framefeed.samples.source import INDEX_COLUMNS, OFFSET_TOLERANCE_S, Description
from framefeed.samples.stats import derived_meta
from framefeed.samples.windows import varying_offsets, window_steps

Rename = Mapping[str, str | None]


class Leaf(NamedTuple):
    """What only the trainer's process knows of a part."""

    description: Description
    meta: DatasetMetadata
    """Of its items, and so after any `map_columns`."""


@dataclass(frozen=True)
class Part:
    """One source. A mixture among the sources gives a part for each of its own."""

    samples: Samples
    keys: Mapping[str, str]
    """From each key that the mixture has of it to the source's own."""
    number: int
    """Its items' `dataset_index`."""
    fps: float | None
    counters: Counters
    """Where its storage counts reads."""
    tolerance_s: float

    @classmethod
    def of(cls, driver: BatchDriver) -> Self:
        samples, description = driver.samples, driver.description
        keys = {key: key for key in (*samples.forms, *samples.cameras)}
        tolerance_s = description.tolerance_s or OFFSET_TOLERANCE_S
        return cls(samples, keys, 0, description.meta.fps, driver.engine.counters, tolerance_s)

    @property
    def label(self) -> str:
        return f"source {self.number} ({self.samples.source.name})"

    @property
    def cameras(self) -> dict[str, CameraSpec]:
        """By the mixture's keys."""
        cameras = self.samples.cameras
        return {key: cameras[own] for key, own in self.keys.items() if own in cameras}

    def has_window(self, key: str) -> bool:
        form = self.samples.forms.get(own := self.keys.get(key, ""))
        return bool(form.window) if form else own in self.samples.steps

    def with_keys(self, keys: Mapping[str, str]) -> Self:
        """The other cameras are never read. Nor are the other columns, unless a function may need them."""
        if len(keys) == len(self.keys):
            return replace(self, keys=keys)
        samples, kept, source = self.samples, set(keys.values()), self.samples.source
        samples = replace(
            samples, cameras={key: each for key, each in samples.cameras.items() if key in kept}
        )
        if not samples.mapping:
            if not kept.union(INDEX_COLUMNS).issuperset(source.column_keys):
                source = source.narrowed(kept.union(INDEX_COLUMNS))
            steps = {key: each for key, each in samples.steps.items() if key in kept}
            varying = {key: each for key, each in samples.varying.items() if key in kept}
            samples = replace(samples, source=source, steps=steps, varying=varying)
        return self.with_samples(samples, keys)

    def with_samples(self, samples: Samples, keys: Mapping[str, str]) -> Self:
        """A key whose offsets vary has `<key>_steps` beside it."""
        keys = {key: own for key, own in keys.items() if own in samples.forms or own in samples.cameras}
        drawn = {f"{key}_steps": f"{own}_steps" for key, own in keys.items() if own in samples.varying}
        drawn = {key: own for key, own in drawn.items() if own in samples.forms and own not in keys.values()}
        return replace(self, samples=samples, keys=keys | drawn)


def renames_of(
    rename: Any, keys: Sequence[Collection[str]], labels: Sequence[str]
) -> list[dict[str, str | None]]:
    """A dict for each source, whose keys are these. One dict stands for every source that has its keys."""
    if isinstance(rename, Mapping):
        _check_rename(rename, set[str]().union(*keys), "no source has")
        rename = [{old: new for old, new in rename.items() if old in each} for each in keys]
    if rename is None:
        rename = [None] * len(keys)
    if not isinstance(rename, list | tuple) or not all(isinstance(each, Mapping | None) for each in rename):
        raise BadTypeError(f"rename must be a list with a dict or None for each source, not {rename!r:.200}.")
    if len(rename) != len(keys):
        raise BadValueError(
            f"rename must have a dict or None for each of the {len(keys)} sources, not {len(rename)}."
        )
    renames = [dict(each or {}) for each in rename]
    for each, own, label in zip(renames, keys, labels):
        _check_rename(each, own, f"{label} does not have")
        for new, count in Counter(each.get(key, key) for key in own).items():
            if count > 1 and new is not None:
                olds = [key for key in own if each.get(key, key) == new]
                raise BadValueError(
                    f"{label}: after rename, {olds} would all be {new!r}. Give each a name, or None."
                )
    return renames


def _check_rename(rename: Mapping[Any, Any], keys: Collection[str], lacking: str) -> None:
    for old, new in rename.items():
        if old not in keys:
            raise BadValueError(f"rename names {old!r:.200}, which {lacking}. Choose from {sorted(keys)}.")
        of_kind(f"rename[{old!r}]", new, str, "its new name, or None to drop it")


def renamed(part: Part, rename: Rename, number: int) -> Part:
    drawn = (key for key in rename if part.keys.get(key) in part.samples.varying)
    rename = {f"{key}_steps": rename[key] and f"{rename[key]}_steps" for key in drawn} | {**rename}
    keys = {new: own for key, own in part.keys.items() if (new := rename.get(key, key)) is not None}
    return replace(part.with_keys(keys), number=number)


def with_cameras(parts: Sequence[Part], cameras: Any) -> list[Part]:
    if cameras is None:
        return list(parts)
    if isinstance(cameras, Mapping) or not isinstance(cameras, Iterable):
        raise BadTypeError(f"cameras must be a list of keys, not {cameras!r:.200}. To name them, use rename.")
    chosen, available = [cameras] if isinstance(cameras, str) else list(cameras), _camera_keys(parts)
    _check_keys("cameras", chosen, available, "cameras")
    others = set(available).difference(chosen)
    return [part.with_keys({k: own for k, own in part.keys.items() if k not in others}) for part in parts]


def with_windows(parts: Sequence[Part], delta_timestamps: Any, delta_steps: Any) -> list[Part]:
    """Each takes the place of the sources' own window for its key."""
    given = {"delta_timestamps": delta_timestamps, "delta_steps": delta_steps}
    keys = list(dict.fromkeys(key for part in parts for key in part.keys))
    for name, by_key in given.items():
        of_kind(name, by_key, Mapping, "a dict from keys to offsets")
        _check_keys(name, by_key or {}, keys, "keys")
    in_rows: Any = window_steps(None, keys, 1, 0, "Mixture", delta_steps)
    varying = varying_offsets(delta_steps)
    in_seconds = {k: list(v) if isinstance(v, Iterator) else v for k, v in (delta_timestamps or {}).items()}
    windowed = []
    for part in parts:
        times, rows = (
            {k: v for k, v in (each or {}).items() if k in part.keys} for each in (in_seconds, in_rows)
        )
        if (times or rows) and part.samples.source.is_bare:
            raise BadValueError(
                f"{part.label} gives clips, which are never padded, so a mixture cannot set the window of "
                f"{next(iter(times | rows))!r}. Give each source its own."
            )
        steps = window_steps(times, part.keys, part.fps, part.tolerance_s, part.label, rows)
        if times:
            part = replace(part, samples=replace(part.samples, source=part.samples.source.for_seconds()))
        own_varying = {part.keys[key]: each for key, each in varying.items() if key in part.keys}
        windowed.append(_with_steps(part, {part.keys[key]: each for key, each in steps.items()}, own_varying))
    return windowed


def _with_steps(part: Part, steps: Mapping[str, IntArray], varying: Mapping[str, Any]) -> Part:
    """The windows are by the part's own keys. They are taken before its functions run."""
    old, mapping = part.samples, part.samples.mapping

    def has_window(samples: Samples, own: str) -> bool:
        follows = samples.forms[own].follows if own in samples.forms else own
        is_same = np.array_equal(samples.steps.get(follows or "", ()), steps[own])
        return is_same and samples.varying.get(follows or "") == varying.get(own)

    if not (steps := {own: each for own, each in steps.items() if not has_window(old, own)}):
        return part
    stored = {own: each for own, each in steps.items() if own in old.cameras or own in old.gathered_forms}
    kept = {own: each for own, each in old.varying.items() if own not in stored}
    samples = replace(
        old, steps={**old.steps, **stored}, varying=kept | {k: v for k, v in varying.items() if k in stored}
    )
    if mapping and not mapping.before:
        samples = samples.mapped(mapping)
    for own in (own for own in steps if mapping and (mapping.before or not has_window(samples, own))):
        raise BadValueError(
            f"{part.label} makes {own!r} with map_columns, so a mixture cannot set its window.",
            remedy="Give the window to that source, on the keys that its function reads.",
        )
    return part.with_samples(samples, part.keys)


def leaf_of(part: Part, before: Part, leaf: Leaf) -> Leaf:
    """The statistics of mapped and added columns depend on their windows, which may have changed."""
    samples, steps = part.samples, before.samples.steps
    is_same = all(each is steps.get(key) for key, each in samples.steps.items() if key not in samples.cameras)
    if is_same or not (samples.mapping or samples.source.added_keys):
        return leaf
    return leaf._replace(meta=derived_meta(leaf.description.meta, samples))


def with_pictures(parts: Sequence[Part], options: Options) -> list[Part]:
    """The options that shape pictures. In a mixture, one that is None leaves each source its own."""
    adjustments = options.adjustments
    one_of("return_uint8", options.return_uint8, None, False, True)
    for name, given in (("image_size", options.image_size), ("augment", options.augment)):
        _check_keys(name, given if isinstance(given, Mapping) else (), _camera_keys(parts), "cameras")
    shaped = []
    for part in parts:
        with errors_within(part.label) if adjustments else nullcontext():
            cameras = {
                own: _shaped(options, key, part)
                for key, own in part.keys.items()
                if own in part.samples.cameras
            }
        shaped.append(replace(part, samples=replace(part.samples, cameras=cameras)))
    sizes = (each.pixels.size for part in shaped for each in part.cameras.values())
    check_letterbox(options.letterbox or False, next(filter(None, sizes), None))
    return shaped


def _shaped(options: Options, key: str, part: Part) -> CameraSpec:
    camera = part.cameras[key]
    own = camera.pixels
    is_skipped = camera.is_depth and not isinstance(options.augment, Mapping)
    chosen = Options(
        image_size={key: _of_camera(options.image_size, key, own.size)},
        letterbox=own.letterbox if options.letterbox is None else options.letterbox,
        augment={key: own.augment if is_skipped else _of_camera(options.augment, key, own.augment)},
        channels_last=own.channels_last if options.channels_last is None else options.channels_last,
    )
    if key in options.adjustments:
        camera = part.samples.source.adjusted(part.keys[key], camera, options.adjustments[key])
    to_float = own.to_float
    if options.return_uint8 is not None and not camera.is_depth:
        to_float = None if options.return_uint8 else unit_floats
    camera = replace(camera, pixels=replace(camera.pixels, to_float=to_float))
    return chosen.shaped({key: camera}, "Mixture")[key]


def _of_camera(given: Any, key: str, own: Any) -> Any:
    return given.get(key, own) if isinstance(given, Mapping) else own if given is None else given


def _camera_keys(parts: Sequence[Part]) -> list[str]:
    return list(dict.fromkeys(key for part in parts for key in part.cameras))


def _check_keys(name: str, given: Iterable[Any], keys: list[str], noun: str) -> None:
    for key in given:
        if key not in keys:
            raise BadValueError(
                f"{name} names {key!r:.200}, but after rename the mixture's {noun} are {keys}."
            )
