"""A batch without its damaged samples, in the process that decodes it. For `on_error="skip"`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import numpy as np

from framefeed.codecs.stream import RENUMBERED
from framefeed.engine.engine import Engine, Request, Step, Stores
from framefeed.errors import BadValueError, FramefeedError, MissingFileError
from framefeed.loader.batch import Batch, Decoded, OutputSpec, Stage
from framefeed.pixels.output import OutputBuffer
from framefeed.pixels.picture import Orientation, Picture
from framefeed.samples.indices import BatchIndices
from framefeed.samples.samples import Samples


def is_damage(error: Exception) -> TypeGuard[FramefeedError]:
    """Whether an error of reading is the data's own. A server that is down, or a changed file, is not."""
    return isinstance(error, BadValueError | MissingFileError) and error.kind not in (
        "changed",
        "mixed_sizes",
    )


class _Nowhere(OutputBuffer):
    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        """All that matters is that it has decoded."""

    def take(self, block: int) -> Any:
        raise KeyError(block)


class SkippingBatch:
    """Used as a `Batch`, at the same cost until that fails. Then each sample is tried by itself.

    All faults are found before the first stage, so no transform runs for a sample that is left out.
    """

    def __init__(
        self, samples: Samples, engine: Engine, picks: BatchIndices, form: OutputSpec, stores: Stores
    ) -> None:
        self._samples, self._engine, self._picks, self._stores = samples, engine, picks, stores
        self._plan = partial(Batch, samples, engine, form=form, stores=stores)
        self._batch: Batch | None = None
        self._renumbered: set[str | None] = set()
        """The files whose indexes have been rebuilt meanwhile. That calls for a new plan, and no skip."""
        try:
            self._batch = self._plan(picks)
        except FramefeedError as error:
            if not is_damage(error):
                raise

    def decode(self, priority: int) -> Decoded:
        faults: dict[int, FramefeedError] = {}
        places = list(range(len(self._picks.rows)))
        while places:
            try:
                self._batch = self._batch or self._plan(self._picks.part(np.array(places)))
                decoded = self._batch.decode(priority)
                self._engine.start(self._trial(*self._batch.staged_reads()), priority).wait()
                return decoded._replace(faults=faults)
            except FramefeedError as error:
                if not is_damage(error):
                    raise
                # What fails in planning, such as a missing file, is found again with no decode.
                was_planned, self._batch, rebuilt = self._batch is not None, None, len(self._renumbered)
                found = {} if self._is_renumbering(error) else self._faults(places, was_planned, priority)
                if not found and len(self._renumbered) == rebuilt:
                    raise
                faults |= found
                places = [place for place in places if place not in found]
        return Decoded({}, {}, 0, faults)

    def next_stage(self) -> Stage:
        assert self._batch
        return self._batch.next_stage()

    def _trial(self, requests: Sequence[Request], stores: Stores) -> list[Step]:
        """Steps that decode whichever of these frames are not kept already."""
        requests = [replace(each, output=_Nowhere(each.output.pixels, 1)) for each in requests]
        return self._engine.plan(requests, stores, with_kept=False)

    def _faults(self, places: list[int], with_frames: bool, priority: int) -> dict[int, FramefeedError]:
        found, jobs = {}, {}
        for place in places:
            try:
                cameras = self._samples.gather(self._picks.rows[place : place + 1])[1]
                if with_frames:
                    requests = [r for each in cameras for r in each.requests(_Nowhere(each.camera.pixels, 1))]
                    jobs[place] = self._engine.start(self._trial(requests, self._stores), priority)
            except FramefeedError as error:
                found[place] = self._fault(error, place)
        for place, job in jobs.items():
            try:
                job.wait()
            except FramefeedError as error:
                if not self._is_renumbering(error):
                    found[place] = self._fault(error, place)
        return found

    def _is_renumbering(self, error: FramefeedError) -> bool:
        if error.kind == RENUMBERED:
            self._renumbered.add(error.file)
        return error.kind == RENUMBERED

    def _fault(self, error: FramefeedError, place: int) -> FramefeedError:
        """A copy with its episode, and with no traceback to keep the batch alive."""
        if not is_damage(error):
            raise error
        return error.at(self._samples.describe("", self._picks.rows, 1, place)[0])


def plan_batch(
    samples: Samples, engine: Engine, picks: BatchIndices, form: OutputSpec, stores: Stores
) -> Batch | SkippingBatch:
    return (SkippingBatch if picks.skips else Batch)(samples, engine, picks, form, stores)
