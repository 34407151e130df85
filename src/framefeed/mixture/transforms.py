"""`image_transforms` in a mixture: each source's own run first, and a missing camera stays zero."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError
from framefeed.loader.arrays import ArrayType, as_array_type, empty_batch
from framefeed.mixture.forms import View


@dataclass(frozen=True)
class Chains:
    """One camera's transforms, by part. Calling it does nothing, since `apply` has run by then."""

    by_part: Mapping[int, tuple[Any, ...]]

    def __call__(self, window: Any) -> Any:
        return window

    def apply(self, part: int, window: Any, array_type: ArrayType) -> Any:
        window = as_array_type(window, array_type)
        for transform in self.by_part[part]:
            window = transform(window)
        return window

    def of_zeros(self, part: int, view: View, array_type: ArrayType) -> Any:
        """Only a call tells what shape a transform gives."""
        frame = view.frames[part]
        return self.apply(part, np.zeros((*view.window, *frame.shape), frame.dtype), array_type)

    def blank(self, read: Any, key: str, view: View, parts: IntArray, array_type: ArrayType) -> None:
        """Write zeros for the samples, in a batch or a list of items, whose parts lack the camera."""
        lacking = [place for place, part in enumerate(parts.tolist()) if part not in view.frames]
        if not lacking:
            return
        is_batch = isinstance(read, dict)
        present = next((place for place, part in enumerate(parts.tolist()) if part in view.frames), None)
        if present is None:
            like = self.of_zeros(next(iter(view.frames)), view, array_type)
        else:
            like = read[key][present] if is_batch else read[present][key]
        if is_batch and not hasattr(like, "shape"):
            raise BadValueError(
                "image_transforms must give arrays for them to form a batch.", remedy="Pass collate_fn."
            ).at(camera=key)
        if not is_batch:
            for place in lacking:
                read[place][key] = _zeros(1, like)[0] if hasattr(like, "shape") else None
        elif present is None:
            read[key] = _zeros(len(parts), like)
        else:
            read[key][lacking] = 0


def _zeros(count: int, like: Any) -> Any:
    zeros = empty_batch(count, like)
    zeros[...] = 0
    return zeros
