"""`image_transforms` in a mixture: each source's own run first, and a missing camera stays zero."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError
from framefeed.loader.arrays import ArrayType, as_array_type, empty_batch
from framefeed.loader.driver import Transform, Transforms
from framefeed.mixture.forms import agreed, check_frames
from framefeed.mixture.samples import MixedSource
from framefeed.samples.samples import Samples


@dataclass(frozen=True)
class MixedTransforms(Transforms):
    source: MixedSource = field(kw_only=True)

    def chain(self, key: str, row: int) -> tuple[Transform, ...]:
        return self.chains[int(self.source.parts_of(np.asarray(row)))][key]

    def over(self, samples: Samples) -> Transforms:
        assert isinstance(samples.source, MixedSource)
        return replace(self, source=samples.source)

    def check_pictures(self, array_type: ArrayType) -> None:
        """Refuse a camera whose sources' pictures cannot share an array, even after the transforms."""
        parts = self.source.parts
        for key, view in self.source.views.items():
            if key not in self.cameras or len(set(view.frames.values())) == 1:
                check_frames(parts, key, view.frames)
                continue
            given = {part: self._of_zeros(key, part, array_type) for part in view.frames}
            forms = {
                part: f"{tuple(getattr(each, 'shape', ()))} {getattr(each, 'dtype', type(each))}"
                for part, each in given.items()
            }
            what = f"the pictures of {key!r} differ after image_transforms"
            agreed(parts, forms, what, "Give the mixture image_size=.", kind="mixed_sizes", camera=key)

    def fill_missing(self, batch: Any, rows: IntArray, array_type: ArrayType) -> None:
        parts, is_batch = self.source.parts_of(rows).tolist(), isinstance(batch, dict)
        for key, view in self.source.views.items():
            lacking = [place for place, part in enumerate(parts) if part not in view.frames]
            if key not in self.cameras or not lacking:
                continue
            present = next((place for place, part in enumerate(parts) if part in view.frames), None)
            if present is None:
                like = self._of_zeros(key, next(iter(view.frames)), array_type)
            else:
                like = batch[key][present] if is_batch else batch[present][key]
            if not is_batch:
                for place in lacking:
                    batch[place][key] = _zeros(1, like)[0] if hasattr(like, "shape") else None
            elif not hasattr(like, "shape"):
                cause = "image_transforms must give arrays for them to form a batch."
                raise BadValueError(cause, remedy="Pass collate_fn.").at(camera=key)
            elif present is None:
                batch[key] = _zeros(len(parts), like)
            else:
                batch[key][lacking] = 0

    def _of_zeros(self, key: str, part: int, array_type: ArrayType) -> Any:
        """Only a call tells what shape a transform gives."""
        view = self.source.views[key]
        frame = view.frames[part]
        window = as_array_type(np.zeros((*view.window, *frame.shape), frame.dtype), array_type)
        for transform in self.chains[part][key]:
            window = transform(window)
        return window


def _zeros(count: int, like: Any) -> Any:
    zeros = empty_batch(count, like)
    zeros[...] = 0
    return zeros
