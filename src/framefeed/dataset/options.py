"""The options that every dataset takes, as one object, and the samples that they make of a format."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

from framefeed.arguments import IntArray, of_kind, one_of
from framefeed.cache.frames import FrameCache
from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.errors import BadTypeError, BadValueError, errors_within
from framefeed.loader.arrays import ArrayType, array_type_on, import_torch
from framefeed.loader.driver import Transform
from framefeed.pixels.augment import Augment
from framefeed.pixels.camera import Camera
from framefeed.pixels.convert import check_letterbox, checked_size
from framefeed.samples.added import WithColumns, episode_column, feature_of
from framefeed.samples.camera import CameraSpec
from framefeed.samples.samples import Samples
from framefeed.samples.source import INDEX_COLUMNS, Description
from framefeed.samples.windows import Steps, varying_offsets, window_steps
from framefeed.storage.source import Access

Cameras: TypeAlias = Sequence[str | Camera] | Mapping[str, str | Camera] | None
ImageSize: TypeAlias = tuple[int, int] | Mapping[str, tuple[int, int]] | None
Augments: TypeAlias = Augment | Mapping[str, Augment | None] | None
ImageTransforms: TypeAlias = Transform | Mapping[str, Transform | None] | None


@dataclass(frozen=True)
class Options:
    """`Dataset` documents them. A format reads its files through `access`, and chooses its cameras."""

    cameras: Cameras = None
    delta_timestamps: Mapping[str, Sequence[float]] | None = None
    delta_steps: Steps | None = None
    columns: Iterable[str] | None = None
    image_size: ImageSize = None
    letterbox: bool | str = False
    augment: Augments = None
    image_transforms: ImageTransforms = None
    channels_last: bool = False
    return_uint8: bool = False
    depth_output_unit: str = "mm"
    cache: int | str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    storage_options: Mapping[str, Any] | None = None
    decode_parallelism: int | None = None
    array_type: str = "torch"
    device: Any = "cpu"
    hardware_decode: str = "auto"

    def __post_init__(self) -> None:
        one_of("depth_output_unit", self.depth_output_unit, "mm", "m")
        one_of("array_type", self.array_type, "torch", "numpy")
        of_kind("cache_dir", self.cache_dir, str | os.PathLike, "a path")
        if isinstance(self.cameras, Iterator | Camera):
            listed = [self.cameras] if isinstance(self.cameras, Camera) else list(self.cameras)
            object.__setattr__(self, "cameras", listed)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """The options among a constructor's named parameters."""
        return cls(**{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments})

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """The options that a constructor was given as `**options`."""
        names = [each.name for each in fields(cls)]
        for name in options.keys() - names:
            raise BadTypeError(f"There is no option {name!r:.200}. Choose from {', '.join(names)}.")
        return cls(**options)

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.decode_parallelism, Counters(), self.device, self.hardware_decode)

    @property
    def access(self) -> Access:
        return Access(self.engine.counters, self.storage_options)

    @property
    def camera_names(self) -> Any:
        """`cameras` in the form that was given, with the stored name in place of each `Camera`."""
        if isinstance(self.cameras, Mapping):
            return {name: _key_of(each) for name, each in self.cameras.items()}
        return list(map(_key_of, self.cameras)) if isinstance(self.cameras, list | tuple) else self.cameras

    @property
    def adjustments(self) -> dict[str, Camera]:
        """The `Camera`s among `cameras`, by their keys in the items."""
        if isinstance(self.cameras, Mapping):
            return {name: each for name, each in self.cameras.items() if isinstance(each, Camera)}
        listed = self.cameras if isinstance(self.cameras, list | tuple) else ()
        found = {each.key: each for each in listed if isinstance(each, Camera)}
        for key in (_key_of(each) for each in listed if isinstance(each, str | Camera)):
            if key in found and any(_key_of(each) == key and each != found[key] for each in listed):
                raise BadValueError(
                    f"cameras lists {key!r} twice.", remedy="Give a dict, with a name for each."
                )
        return found

    def chosen_cameras(self, available: Collection[str], source: str) -> dict[str, str]:
        """From each camera's key in the items to its stored name, which is one of those `available`."""
        names = self.camera_names
        if not isinstance(names, Mapping):
            return {key: key for key in chosen_cameras(names, list(available), source)}
        if not all(isinstance(name, str) for name in names):
            raise BadTypeError(f"The new names in cameras must be text, not {list(names)!r:.200}.")
        chosen_cameras(list(names.values()), list(available), source)
        return dict(names)

    def sets_size(self, camera: str) -> bool:
        """Whether this camera's pictures all come out at one size, whatever their stored sizes are."""
        size = self.image_size.get(camera) if isinstance(self.image_size, Mapping) else self.image_size
        return bool(size or (camera in self.adjustments and self.adjustments[camera].crop))

    def arrays_on(self, engine: Engine) -> ArrayType:
        if self.array_type == "torch":
            import_torch('array_type="torch"', 'pass array_type="numpy"')
        return array_type_on(engine.device, self.array_type)

    def with_chosen_columns(self, description: Description) -> Description:
        """Only `columns`, and those that say where a row lies. A field of the episodes is added."""
        if self.columns is None:
            return description
        of_kind("columns", self.columns, Iterable, "a list of keys")
        keys = [self.columns] if isinstance(self.columns, str) else list(self.columns)
        source, meta, added = description.source, description.meta, {}
        fields = getattr(meta.episodes, "column_names", meta.episodes)
        for key in (key for key in keys if key not in (*source.column_keys, *description.cameras, "task")):
            if not isinstance(key, str) or key not in fields:
                raise BadValueError(
                    f"{source.name} has no column {key!r:.200}.",
                    kind="missing_column",
                    remedy=f"Choose from {list(source.column_keys)}, or from the columns of meta.episodes.",
                )
            added[key] = episode_column(key, meta.episodes, source, self.engine.counters)
        kept = {*keys, *INDEX_COLUMNS, *(description.steps or ()), *description.cameras}
        meta.features = {key: each for key, each in meta.features.items() if key in kept}
        meta.features |= {key: feature_of(each) for key, each in added.items()}
        source = source.narrowed(kept)
        return replace(description, source=WithColumns(source, added) if added else source)

    def samples_of(self, description: Description) -> Samples:
        steps = description.steps or self._steps(description)
        cameras, name = dict(description.cameras), description.source.name
        with errors_within(name):
            for key, each in self.adjustments.items():
                cameras[key] = description.source.adjusted(key, cameras[key], each)
        cameras = self.shaped(cameras, name)
        varying = {key: each for key, each in varying_offsets(self.delta_steps).items() if key in steps}
        return Samples(description.source, cameras, steps, self._frame_cache(description, cameras), varying)

    def _steps(self, description: Description) -> dict[str, IntArray]:
        """The window of a camera that is left out is dropped."""
        meta, name, unread = description.meta, description.source.name, description.unread_cameras
        keys = {*meta.features, *description.cameras, *unread}
        steps = window_steps(
            self.delta_timestamps, keys, meta.fps, description.tolerance_s, name, self.delta_steps
        )
        for key in filter(unread.get, steps):
            raise BadValueError(
                f"{name}: a window is asked of {key!r}, but that camera is called {unread[key]!r} here.",
                remedy="Use the new name.",
            )
        return {key: each for key, each in steps.items() if key not in unread}

    def shaped(self, cameras: Mapping[str, CameraSpec], source: str) -> dict[str, CameraSpec]:
        check_letterbox(self.letterbox, self.image_size)
        one_of("channels_last", self.channels_last, False, True)
        sizes = _by_camera("image_size", self.image_size, cameras, cameras, source)
        colour = [key for key, camera in cameras.items() if not camera.is_depth]
        augments = _by_camera("augment", self.augment, colour, cameras, source)
        for each in augments.values():
            of_kind("augment", each, Augment, "an ff.Augment, or a dict of them by camera")
        is_last = bool(self.channels_last)
        return {
            key: camera.shaped(checked_size(sizes.get(key)), self.letterbox, augments.get(key), is_last)
            for key, camera in cameras.items()
        }

    def _frame_cache(self, description: Description, cameras: Mapping[str, CameraSpec]) -> FrameCache | None:
        if self.cache is None and self.cache_dir is None:
            return None
        # The name of a cache's file is made from this text, so any change to it orphans stored frames.
        shrinks = {key: camera.pixels.shrink for key, camera in cameras.items() if camera.pixels.augment}
        adjusted = {key: each.pixels.adjustment for key, each in cameras.items() if each.pixels.adjustment}
        settings = repr((self.image_size, self.letterbox, *filter(None, (shrinks, adjusted))))
        frame_bytes = mean_frame_bytes(list(cameras.values()))
        return FrameCache(description.contents, self.cache, self.cache_dir, frame_bytes, settings)


def _key_of(camera: Any) -> Any:
    return camera.key if isinstance(camera, Camera) else camera


def mean_frame_bytes(cameras: Sequence[CameraSpec]) -> int:
    return sum(each.frame_bytes(is_held=True) for each in cameras) // max(1, len(cameras))


def _by_camera(
    name: str, given: Any, usual: Iterable[str], cameras: Mapping[str, CameraSpec], source: str
) -> Mapping[str, Any]:
    by_key = given if isinstance(given, Mapping) else dict.fromkeys(usual, given)
    if unknown := [key for key in by_key if key not in cameras]:
        raise BadValueError(f"{source}: {name} names {unknown}, but the cameras are {list(cameras)}.")
    return by_key


def chosen_cameras(cameras: Sequence[str] | None, available: list[str], source: str) -> list[str]:
    """Those of `available` that `cameras=` names, in their own order."""
    if cameras is None:
        return available
    of_kind("cameras", cameras, Iterable, "a list of camera names")
    names = [cameras] if isinstance(cameras, str) else list(cameras)
    if unknown := [name for name in names if name not in available]:
        raise BadValueError(f"{source}: there is no camera {unknown[0]!r}. Choose from {available}.")
    return [name for name in available if name in names]
