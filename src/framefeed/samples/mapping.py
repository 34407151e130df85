"""`map_columns`: the user's functions on a batch's columns, and what is known of their result.

Moving one joint of the input at a time shows which joints each number of the result is made of. A joint's
name, and whether it is only a mixture's padding, then follow it through the functions.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import BadTypeError, BadValueError
from framefeed.samples.meta import Feature, column_feature, element_names

Columns: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple[int, ...]
_NUMBER = (int, float, np.number, np.bool_)
_REMEDY = "It must give the same keys, shapes and types for every batch."
Joint: TypeAlias = tuple[str, int]
"""An input's key, and a place in its vector."""
Origins: TypeAlias = Sequence[Sequence[Joint]]
"""For each number of a vector, the joints that move it."""

MOST_JOINTS = 512
"""A wider vector, such as an embedding, is not traced."""
_TRIAL_BYTES = 1 << 24


@dataclass(frozen=True)
class UserFunction:
    """A function that runs only in the trainer's process, or in torch's workers. Helpers get None for it."""

    call: Callable[..., Any]
    unseen: frozenset[str] = frozenset()
    """Columns that were added after it, and go round it."""


class ColumnForm(NamedTuple):
    """What one sample has under a key."""

    window: Shape
    """The time axis, if there is one."""
    shape: Shape
    dtype: np.dtype[Any] | None
    """None for values that stay in lists."""
    follows: str | None = None
    """The input whose window it has."""
    present: int | None = None
    """The step of its window that is the sample's own row, if one always is."""
    mask: NDArray[np.bool_] | None = None
    """Which of a row's values are real, if a mixture has padded it."""


@dataclass(frozen=True, eq=False)
class ColumnMapping:
    name: str
    functions: tuple[UserFunction, ...]
    before: Callable[[Columns, IntArray], Columns] | None = None
    """What makes the functions' input of the gathered columns. A mixture merges its sources here."""
    trial: tuple[Mapping[str, Feature], IntArray] | None = None
    """The features of the input, and the rows on which the functions were tried."""
    forms: Mapping[str, ColumnForm] = field(default_factory=dict)
    """Of the result's columns, which do not include pads, masks and the task."""
    features: Mapping[str, Feature] = field(default_factory=dict)
    layout: Mapping[str, Any] = field(default_factory=dict)
    """For each key of the result, the shape and type of a sample's value, or None for a list."""

    def inputs(self, columns: Columns, rows: IntArray) -> Columns:
        return self.before(columns, rows) if self.before else columns

    def result(self, inputs: Columns, count: int) -> Columns:
        result = self._called(inputs, count)
        if self.functions and result.keys() != self.layout.keys():
            key = min(result.keys() ^ self.layout.keys())
            raise self._error(f"gives the key {key!r} for some batches, and not for others")
        for key, (shape, dtype) in ((k, v) for k, v in self.layout.items() if v):
            # A column that has rows with no value is a list in the batches that have those.
            value = result[key]
            if isinstance(value, np.ndarray) and (value.shape[1:], value.dtype) != (shape, dtype):
                now = f"{value.dtype} of shape {value.shape[1:]}"
                raise self._error(f"gave a sample's {key!r} as {dtype} of shape {shape}, and now as {now}")
        return result

    def pads(self, inputs: Columns, result: Columns) -> Columns:
        """`<key>_is_pad` for each of the result's windows, whether or not the functions have kept that."""
        pads: Columns = {}
        for key, form in self.forms.items():
            own = result.get(f"{key}_is_pad")
            pad = own if np.shape(own)[1:] == form.window else inputs.get(f"{form.follows}_is_pad")  # type: ignore[arg-type]
            pads |= {f"{key}_is_pad": pad} if form.window and pad is not None else {}
        return pads

    def _called(self, inputs: Columns, count: int) -> Columns:
        columns = inputs
        for function in self.functions:
            unseen = {key: columns[key] for key in columns if key in function.unseen}
            given = function.call({key: each for key, each in columns.items() if key not in unseen})
            if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
                cause = (
                    f"{self.name}: the function of map_columns must return a dict by key, not {given!r:.80}."
                )
                raise BadTypeError(cause, remedy="End it with `return batch`.")
            columns = {
                key: self._value(key, each, columns.get(key), count) for key, each in given.items()
            } | unseen
        return columns

    def _value(self, key: str, value: Any, own_input: Any, count: int) -> Any:
        """An array with memory of its own, or a list."""
        if value is not own_input:
            if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
                cause = f"gave {key!r} as a masked array, whose hidden values would count as real"
                raise self._error(cause, "Give its filled(), and its mask under another key.")
            is_list = isinstance(value, list | tuple) and not all(isinstance(v, _NUMBER) for v in value)
            value = list(value) if is_list else np.asarray(value).copy()
            if isinstance(value, np.ndarray) and not value.dtype.isnative:  # torch takes no other order.
                value = value.astype(value.dtype.newbyteorder("="))
        if (length := len(value) if getattr(value, "ndim", 1) else None) != count:
            given = "a single value" if length is None else f"{length} samples"
            raise self._error(
                f"was given {count} samples, and gave {given} under {key!r}", "To drop samples, use select."
            )
        return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc" else value

    def _error(self, cause: str, remedy: str = _REMEDY) -> BadValueError:
        return BadValueError(
            f"{self.name}: the function of map_columns {cause}.", kind="bad_function", remedy=remedy
        )

    def probed(
        self, inputs: Columns, forms: Mapping[str, ColumnForm], features: Mapping[str, Feature]
    ) -> Self:
        """With the forms and features that it gives for these inputs, which have those forms and features."""
        count = len(next(iter(inputs.values())))
        if not (result := self._called(deepcopy(inputs), count)):
            raise self._error("gives no key at all", "For pictures alone, keep the key 'index'.")
        layout = {k: (v.shape[1:], v.dtype) if isinstance(v, np.ndarray) else None for k, v in result.items()}
        own_forms = {
            key: self._form(key, result, inputs, forms)
            for key in result
            if not _is_label(key, result, inputs, forms)
        }
        # Indexes are not moved, since a function may look things up by them.
        movable = {
            key: each
            for key, each in forms.items()
            if isinstance(inputs[key], np.ndarray) and (each.shape or inputs[key].dtype.kind == "f")
        }
        vectors = {k: each for k, each in own_forms.items() if each.shape and layout[k]}
        origins = _traced(self._called, inputs, _widths(movable), _widths(vectors))
        masks = {key: mask for key in forms if (mask := _mask(key, inputs, forms[key])) is not None}
        masks = masks if _is_mixed(inputs, forms) else {}
        own_features = {}
        for key, form in own_forms.items():
            is_alike = key in forms and forms[key].shape == form.shape
            stored, joints = features.get(key), origins.get(key)
            joints = _with_unmoved(key, joints) if joints and is_alike else joints
            if _is_mixed(inputs, forms) and form.dtype:
                mask = _mask(key, result, form)
                if mask is None:
                    mask = _real_among(joints, masks) if joints else masks.get(key) if is_alike else None
                own_forms[key] = form._replace(mask=mask)
            if form.dtype is None:
                own_features[key] = _list_feature(result[key], stored, inputs.get(key))
            elif stored and is_alike:
                dtype = stored["dtype"] if forms[key].dtype == form.dtype else form.dtype.name
                own_features[key] = stored | {"dtype": dtype}
                if joints and any(each != [(key, place)] for place, each in enumerate(joints)):
                    own_features[key]["names"] = _names_of(key, joints, features)
            elif stored or key not in inputs:
                names = _names_of(key, joints, features) if joints else None
                own_features[key] = column_feature(form.dtype.name, form.shape, names)
        return replace(self, forms=own_forms, features=own_features, layout=layout)

    def _form(
        self, key: str, result: Columns, inputs: Columns, forms: Mapping[str, ColumnForm]
    ) -> ColumnForm:
        value = result[key]
        is_numeric = key in forms and forms[key].dtype
        if is_numeric and isinstance(value, list) and isinstance(inputs.get(key), list):
            return forms[key]  # The rows that were tried happen to include one with no value.
        self._check_pad(key, result, inputs)
        follows, window = self._window(key, result, inputs, forms)
        present = forms[follows].present if follows and forms[follows].window == window else None
        if isinstance(value, list):
            return ColumnForm(window, (), None, follows, present)
        return ColumnForm(window, value.shape[1 + len(window) :], value.dtype, follows, present)

    def _check_pad(self, key: str, result: Columns, inputs: Columns) -> None:
        """Refuse a window that was cut or thinned out, while its padding was left as it was."""
        values = inputs.get(key), result[key], result.get(f"{key}_is_pad")
        before, after, pad = (list(getattr(each, "shape", ())) for each in values)
        if min(map(len, (before, after, pad))) < 2 or before[2:] != after[2:]:
            return
        if after[1] != before[1] == pad[1]:
            raise self._error(
                f"gives {key!r} {after[1]} steps, but leaves {pad[1]} in '{key}_is_pad'",
                "Take the same steps of both.",
            )

    def _window(
        self, key: str, result: Columns, inputs: Columns, forms: Mapping[str, ColumnForm]
    ) -> tuple[str | None, Shape]:
        """The input whose window a key of the result has, and its time axis.

        An axis may be as long as a window by chance, so the functions are tried on windows of another length.
        """
        value, own = result[key], key if key in forms and forms[key].window else None
        axis = value.shape[1:2] if isinstance(value, np.ndarray) else forms[key].window if own else ()
        alike = [name for name, form in forms.items() if axis and form.window == axis]
        # Windows of one length may have other offsets, and so other padding.
        stepwise = [name for name in alike if len(alike) > 1 and self._is_stepwise(key, name, result, inputs)]
        follows = own if own in (stepwise or alike) else next(iter(stepwise or alike), own)
        if (
            axis
            and np.shape(result.get(f"{key}_is_pad", ()))[1:] == axis
            and not (own and self._is_other(key, result, inputs, alike))
        ):
            return follows, axis
        return (follows, axis) if alike and not self._is_other(key, result, inputs, alike) else (None, ())

    def _is_stepwise(self, key: str, name: str, result: Columns, inputs: Columns) -> bool:
        """Whether a change at one end of the input `name` moves that end of a key, and not its other end."""
        for end, other_end in (0, -1), (-1, 0):
            with suppress(Exception), np.errstate(all="ignore"):  # The functions may refuse made-up values.
                changed = deepcopy(inputs)
                changed[name][:, end] = changed[name][:, end] == 0
                moved = self._called(changed, len(result[key]))[key]
                is_same: Any = np.isclose(moved, result[key], rtol=0, atol=0, equal_nan=True)
                if not is_same[:, end].all() and (moved.shape[1] == 1 or is_same[:, other_end].all()):
                    return True
        return False

    def _is_other(self, key: str, result: Columns, inputs: Columns, alike: list[str]) -> bool:
        """Whether a key's shape stays the same when the windows of the inputs `alike` grow by a step."""
        longer, value = deepcopy(inputs), result[key]
        for name in (name + suffix for name in alike for suffix in ("", "_is_pad", "_mask", "_steps")):
            if isinstance(given := longer.get(name), np.ndarray):
                longer[name] = np.concatenate([given, given[:, -1:]], axis=1)
            elif given is not None:
                longer[name] = [[*each, each[-1]] for each in given]
        with suppress(Exception):  # The functions may count on the length that they were written for.
            is_same = self._called(longer, len(value))[key].shape == value.shape
            return bool(alike) and isinstance(value, np.ndarray) and is_same
        return False


def _is_mixed(inputs: Columns, forms: Mapping[str, ColumnForm]) -> bool:
    return "dataset_index" in inputs and "dataset_index" not in forms


def _is_label(key: str, result: Columns, inputs: Columns, forms: Mapping[str, ColumnForm]) -> bool:
    """Whether a key of the result only says something of the others, as a pad or a mixture's mask does."""
    suffixes = ("_is_pad", "_mask") if _is_mixed(inputs, forms) and key not in forms else ("_is_pad",)
    is_beside = any(key.endswith(each) and key.removesuffix(each) in result for each in suffixes)
    return is_beside or key == "task" or (key in inputs and key not in forms)


def _widths(forms: Mapping[str, ColumnForm]) -> dict[str, int]:
    widths = {key: prod(form.shape) for key, form in forms.items() if len(form.shape) < 2}
    return {key: width for key, width in widths.items() if 0 < width <= MOST_JOINTS}


def _mask(key: str, columns: Columns, form: ColumnForm) -> NDArray[np.bool_] | None:
    """One row of `<key>_mask`, if that fits the key."""
    mask = columns.get(f"{key}_mask")
    if not (isinstance(mask, np.ndarray) and mask.shape[1:] == form.window + form.shape):
        return None
    return np.asarray(mask.any(axis=tuple(range(1 + len(form.window)))))


def _list_feature(values: list[Any], stored: Feature | None, own_input: Any) -> Feature:
    """The feature of a result that stays a list: text, or arrays whose shapes may differ by sample."""
    if stored and isinstance(own_input, list):
        return stored
    with suppress(ValueError):
        if (first := np.asarray(next((v for v in values if v is not None), ""))).dtype.kind in "biufc":
            return column_feature(first.dtype.name) | {"shape": (None,) * first.ndim or (1,)}
    return column_feature("string")


def _traced(
    function: Callable[[dict[str, Any], int], Mapping[str, Any]],
    inputs: Mapping[str, Any],
    widths: Mapping[str, int],
    result_widths: Mapping[str, int],
) -> dict[str, Origins]:
    """The origins of the result's vectors among the input's. Both are given by their widths."""
    joints = [(key, place) for key, width in widths.items() for place in range(width)]
    origins = {key: [list[Joint]() for _ in range(width)] for key, width in result_widths.items()}
    step = max(1, _TRIAL_BYTES // (1 + sum(getattr(each[0], "nbytes", 0) for each in inputs.values())))
    for begin in range(0, len(joints) if origins else 0, step):
        moved = joints[begin : begin + step]
        count = len(moved) + 1  # The last sample stays as it is.
        batch: dict[str, Any] = {
            key: [each[0]] * count if isinstance(each, list) else each[:1].repeat(count, axis=0)
            for key, each in inputs.items()
        }
        with suppress(Exception), np.errstate(all="ignore"):  # The function may refuse the made-up values.
            for row, (key, place) in enumerate(moved):
                values = batch[key][row : row + 1].reshape(-1, widths[key])[:, place]
                values[...] = np.where(np.abs(values) <= 1, 1 + values, 0)
            result = function(batch, count)
            for key, by_place in origins.items():
                values = result[key].reshape(count, -1, len(by_place))
                is_same: Any = np.isclose(values[:-1], values[-1], rtol=0, atol=0, equal_nan=True)
                for row, place in np.argwhere(~is_same.all(axis=1)).tolist():
                    by_place[place].append(moved[row])
    return dict(origins)


def _with_unmoved(key: str, origins: Origins) -> Origins:
    """For a vector that has kept its key and width, where each joint stays itself unless others take over."""
    return [
        [(key, place)] if not joints or (key, place) in joints else joints
        for place, joints in enumerate(origins)
    ]


def _names_of(key: str, origins: Origins, features: Mapping[str, Feature]) -> list[str] | None:
    """The names of a vector's numbers, if each has one. Joints of the same key count before others."""
    known, names = {name: element_names(each) for name, each in features.items()}, []
    for joints in origins:
        found = {
            known[name][place] if place < len(known.get(name, ())) else ""
            for name, place in [each for each in joints if each[0] == key] or joints
        }
        names.append(found.pop() if len(found) == 1 else "")
    return names if all(names) else None


def _real_among(origins: Origins, masks: Mapping[str, NDArray[np.bool_]]) -> NDArray[np.bool_]:
    """A number is padding if it is made only of padding. `masks` has a mixture's, by key, for one row."""
    return np.array(
        [
            not joints or any(key not in masks or masks[key].flat[place] for key, place in joints)
            for joints in origins
        ]
    )
