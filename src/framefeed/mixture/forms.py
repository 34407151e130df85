"""What a mixture's items look like: one shape and type for each key, or a refusal that names the sources."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError
from framefeed.mixture.parts import Part
from framefeed.pixels.convert import PixelFormat, Size
from framefeed.samples.array_column import common_dtype
from framefeed.samples.camera import CameraSpec
from framefeed.samples.meta import element_names

Shape = tuple[int, ...]
T = TypeVar("T", bound=Hashable)
_NAMED_SOURCES = 3
_WINDOW_REMEDY = "Give them windows of one length, for example with delta_steps= on the mixture."
# Each field of `Frame`, what messages call it, and how to make the sources agree in it.
_PICTURE_TRAITS = (
    ("size", "size", "Give the mixture image_size=(height, width), or give them different keys with rename."),
    ("dtype", "type", "Give the mixture return_uint8=True or False."),
    ("channels_last", "channels_last", "Give the mixture channels_last=True or False."),
    ("channels", "channels", "Give them different keys with rename."),
)


class Column(NamedTuple):
    window: Shape
    shape: Shape
    """Of one row, once it is padded."""
    dtype: np.dtype[Any] | None
    """None for values that stay in lists."""
    own_shapes: Mapping[int, Shape]
    """By part, for those that have it. Each has as many axes as `shape`."""
    orders: Mapping[int, IntArray] = {}
    """For the parts that list their joints in another order, where each of the mixture's lies in theirs."""
    masks: Mapping[int, NDArray[np.bool_]] = {}
    """For the parts that an inner mixture has padded already, which of their values are real."""
    present: int | None = None
    """The step of the window that is the sample's own row, if one always is."""

    def real(self, part: int) -> NDArray[np.bool_]:
        """Which of a padded row's values this part has."""
        real, own = np.zeros((1, *self.shape), bool), self.own_shapes.get(part)
        if own is not None:
            real[corner(0, own)] = (
                self.aligned(part, self.masks[part].reshape(own)) if part in self.masks else True
            )
        return real[0, ...]

    def aligned(self, part: int, values: Any, axis: int = -1) -> Any:
        return values.take(self.orders[part], axis) if part in self.orders else values


class Frame(NamedTuple):
    """A finished picture, as its source declares it."""

    channels: int
    size: Size
    dtype: np.dtype[Any]
    channels_last: bool

    @classmethod
    def of(cls, camera: CameraSpec, feature: Mapping[str, Any]) -> "Frame":
        pixels, channels, sides = camera.pixels, 1 if camera.is_depth else 3, feature.get("shape", ())
        if feature.get("dtype") == "image" and len(sides) == 3:  # Image files keep their own channels.
            channels = next((side for side in (sides[2], sides[0]) if side in range(1, 5)), channels)
        dtype = np.dtype(np.float32 if pixels.to_float else np.uint8)
        return cls(channels, pixels.size or camera.stored_size, dtype, pixels.channels_last)

    @property
    def shape(self) -> Shape:
        return (*self.size, self.channels) if self.channels_last else (self.channels, *self.size)

    @property
    def blank_camera(self) -> CameraSpec:
        """One that passes `blank_planes` through as they are."""
        return CameraSpec(PixelFormat(channels_last=self.channels_last), self.size)

    def blank_planes(self) -> NDArray[Any]:
        return np.broadcast_to(np.zeros(self.size[1], self.dtype), (self.channels, *self.size))


class View(NamedTuple):
    """One of the mixture's cameras."""

    window: Shape
    frames: Mapping[int, Frame]
    """By part, for those that have it. They differ only if transforms make them alike."""

    @property
    def frame(self) -> Frame:
        return next(iter(self.frames.values()))


def corner(first: Any, shape: Shape) -> Any:
    """The index of `first` along one axis, and then of the values that are not padding."""
    return (first, *map(slice, shape))


def agreed(
    parts: Sequence[Part],
    values: Mapping[int, T],
    what: str,
    remedy: str,
    show: Callable[[T], str] = str,
    **fields: Any,
) -> T:
    """The one value that these parts have."""
    holders = defaultdict[T, dict[str, None]](dict)
    for number, value in values.items():
        holders[value][parts[number].label] = None
    if len(holders) > 1:
        cases = "; ".join(f"{show(value)} in {_listed(list(labels))}" for value, labels in holders.items())
        raise BadValueError(f"The sources cannot be mixed, since {what}: {cases}.", remedy=remedy, **fields)
    return next(iter(holders))


def _listed(labels: list[str]) -> str:
    more = f" and {len(labels) - _NAMED_SOURCES} more" * (len(labels) > _NAMED_SOURCES)
    return ", ".join(labels[:_NAMED_SOURCES]) + more


def _show_window(window: Shape) -> str:
    return f"a window of {window[0]}" if window else "no window"


def forms_of(
    parts: Sequence[Part], features: Sequence[Mapping[str, Mapping[str, Any]]]
) -> tuple[dict[str, Column], dict[str, View]]:
    """`features` has each part's, by its own keys."""
    holders = defaultdict[str, dict[int, str]](dict)
    for number, part in enumerate(parts):
        for key, own in part.keys.items():
            holders[key][number] = own
    columns, views = {}, {}
    for key, owns in holders.items():
        kinds = {n: _kind(parts[n].samples.cameras.get(own)) for n, own in owns.items()}
        kind = agreed(parts, kinds, f"{key!r} differs in kind", "Give them different keys, with rename.")
        if kind == "a column":
            columns[key] = _column(parts, key, owns, {n: features[n].get(own, {}) for n, own in owns.items()})
            continue
        units = {n: parts[n].samples.cameras[own].unit for n, own in owns.items()}
        agreed(
            parts, units, f"{key!r} differs in its unit", "Open them with one depth_output_unit.", camera=key
        )
        windows = {n: parts[n].samples.window_shape(own) for n, own in owns.items()}
        # One step has a time axis for images, and none for video.
        steps = {n: () if each == (1,) else each for n, each in windows.items()}
        agreed(parts, steps, f"{key!r} differs in its window", _WINDOW_REMEDY, _show_window, camera=key)
        frames = {
            n: Frame.of(parts[n].samples.cameras[own], features[n].get(own, {})) for n, own in owns.items()
        }
        views[key] = View(max(windows.values()), frames)
    return columns, views


def _kind(camera: CameraSpec | None) -> str:
    return "a column" if camera is None else "a depth camera" if camera.is_depth else "a colour camera"


def _column(parts: Sequence[Part], key: str, owns: Mapping[int, str], features: Mapping[int, Any]) -> Column:
    forms = {n: parts[n].samples.forms[own] for n, own in owns.items()}
    windows = {n: each.window for n, each in forms.items()}
    window = agreed(parts, windows, f"{key!r} differs in its window", _WINDOW_REMEDY, _show_window)
    present, *others = {each.present for each in forms.values()}
    present = None if others else present
    dtypes = {each.dtype for each in forms.values() if each.dtype}
    if not all(each.dtype for each in forms.values()):
        return Column(window, (), None, dict.fromkeys(owns, ()), present=present)
    shapes = {n: each.shape for n, each in forms.items()}
    if any(shapes.values()):  # lerobot gives a vector of one number as that number.
        shapes = {n: shape or (1,) for n, shape in shapes.items()}
    remedy = "Give them different keys with rename, or rename one to None."
    agreed(
        parts, {n: len(each) for n, each in shapes.items()}, f"{key!r} differs in its number of axes", remedy
    )
    dtype = common_dtype(dtypes)
    masks = {n: each.mask for n, each in forms.items() if each.mask is not None}
    shape, orders = tuple(map(max, zip(*shapes.values()))), _orders(parts, key, features, shapes)
    return Column(window, shape, dtype, shapes, orders, masks, present)


def _orders(
    parts: Sequence[Part], key: str, features: Mapping[int, Any], shapes: Mapping[int, Shape]
) -> dict[int, IntArray]:
    """Parts that have the same names follow the first of them. A name that comes twice keeps its turn."""
    firsts: dict[tuple[str, ...], tuple[int, list[str]]] = {}
    orders = {}
    for part, feature in features.items():
        names = element_names(feature)
        first, wanted = firsts.setdefault(tuple(sorted(names)), (part, names))
        if names == wanted:
            continue
        if not shapes[part] == shapes[first] == (len(names),):
            raise BadValueError(
                f"The sources cannot be mixed, since {key!r} has the names {wanted} in {parts[first].label}, "
                f"and the order {names} in {parts[part].label}, but not one name for each number.",
                remedy="Give them different keys with rename, or correct their meta.features.",
            )
        orders[part] = order = np.empty(len(names), np.int64)
        order[np.argsort(wanted, kind="stable")] = np.argsort(names, kind="stable")
    return orders


def check_frames(parts: Sequence[Part], key: str, frames: Mapping[int, Frame]) -> None:
    for field, what, remedy in _PICTURE_TRAITS:
        values = {number: getattr(frame, field) for number, frame in frames.items()}
        cause = f"the pictures of {key!r} differ in {what}"
        agreed(parts, values, cause, remedy, kind="mixed_sizes", camera=key)


def labels_of(
    parts: Sequence[Part], columns: Mapping[str, Column], views: Mapping[str, View]
) -> dict[str, NDArray[Any]]:
    """The keys that a mixture adds, each with a row for each part. A source's own pads go over that."""
    labels: dict[str, NDArray[Any]] = {}
    forms: dict[str, Column | View] = {**columns, **views}
    for key, form in forms.items():
        is_present = np.array([key in part.keys for part in parts])
        windowed = [part for part in parts if part.has_window(key)]
        if not all(part.samples.source.is_bare for part in windowed):
            labels[f"{key}_is_pad"] = (~is_present)[:, None].repeat(max(form.window, default=1), 1)
        if isinstance(form, View):
            labels[f"{key}_is_present"] = is_present
        elif form.dtype is not None and (form.shape or form.masks or not is_present.all()):
            labels[f"{key}_mask"] = mask = np.zeros((len(parts), *form.window, *form.shape), bool)
            for number in form.own_shapes:
                mask[number] = form.real(number)
    labels["dataset_index"] = np.array([part.number for part in parts], np.int64)
    for part in parts:
        for key in part.keys.keys() & {*labels, "task"}:
            raise BadValueError(
                f"{part.label} has the key {key!r}, which a mixture's items need for themselves.",
                remedy="Give it another name with rename, or rename it to None.",
            )
    return labels
