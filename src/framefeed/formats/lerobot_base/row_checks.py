"""Newly read rows, against what the metadata says of them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.columns.kinds import Numbers
from framefeed.columns.store import ColumnStore
from framefeed.errors import BadValueError, FramefeedError
from framefeed.formats.lerobot_base.files import Discrepancy, Reporter
from framefeed.formats.lerobot_base.layout import Layout, Selection
from framefeed.formats.lerobot_base.row_reader import FoundEpisode
from framefeed.formats.lerobot_base.tasks import EpisodeTasks

WRONG_FPS = "wrong_fps"
_RATE_SLACK = 0.02


class RowChecks:
    def __init__(
        self, layout: Layout, selection: Selection, tasks: EpisodeTasks, report: Reporter, has_holes: bool
    ) -> None:
        self._fps, self._info_name, self._episodes_name = layout.fps, layout.info_name, layout.episodes.name
        self._selection, self._tasks, self._report = selection, tasks, report
        self._has_holes, self._declares_tasks = has_holes, "task_index" in layout.features

    def run(self, slot: int, rows: ColumnStore, found: FoundEpisode) -> FramefeedError | None:
        """Reports the discrepancies about an episode, or gives the reason why it cannot be used."""
        name, extras = found.file, found.stored.extras
        if "task_index" in extras.absent and extras.note is None:
            cause = f"{name} has no column 'task_index', and {self._episodes_name} gives it no task."
            return BadValueError(cause, kind="unknown_task", file=name, remedy="Add one to its tasks.")
        discrepancies = list(self._absent_columns(slot, extras.absent, name))
        firsts = {"index": self._selection.first_indexes.item(slot), "frame_index": 0}
        for key, base in () if self._has_holes else firsts.items():
            values = _scalars(rows.of_episode(key, slot))
            if values is None or not (wrong := values != np.arange(base, base + len(values))).any():
                continue
            if key == "index" and (np.diff(values) < 0).any():
                cause, remedy = f"its rows in {name} are out of order.", "Sort the file by its index column."
                return BadValueError(cause, kind="wrong_rows", file=name, remedy=remedy)
            at = int(wrong.argmax())
            discrepancies.append(_misnumbered(name, key, at, values[at], base + at))
        tasks, times = rows.of_episode("task_index", slot), rows.of_episode("timestamp", slot)
        assert tasks and times
        discrepancies += self._unlisted_tasks(slot, tasks.values)
        discrepancies += self._wrong_rate(times.values)
        for discrepancy in discrepancies:
            self._report(discrepancy._replace(fault=discrepancy.fault.at(self._selection.numbers[slot])))
        return None

    def _absent_columns(self, slot: int, keys: tuple[str, ...], name: str) -> Iterator[Discrepancy]:
        for key in keys:
            is_task = key == "task_index"
            if not is_task or self._declares_tasks or len(self._tasks.listed(slot)) > 1:
                instead = "its rows get the first of its tasks" if is_task else "it is None in the items"
                cause = f"{name} has no column {key!r}, so {instead}."
                remedy = "Add the column." if is_task else "Take the feature out of meta/info.json."
                yield Discrepancy(BadValueError(cause, kind="missing_column", file=name, remedy=remedy))

    def _unlisted_tasks(self, slot: int, numbers: IntArray) -> Iterator[Discrepancy]:
        listed = self._tasks.listed(slot)
        for number in dict.fromkeys([numbers.item(0), *numbers[1:][numbers[1:] != numbers[:-1]].tolist()]):
            with suppress(BadValueError):  # The rows that use it report it.
                if listed and (sentence := self._tasks.sentence(number, slot)) not in listed:
                    cause = (
                        f"Its rows get the task {sentence!r:.200} by their task_index, but "
                        f"{self._episodes_name} lists {listed!r:.200}."
                    )
                    remedy = "Correct one of them."
                    yield Discrepancy(
                        BadValueError(cause, kind="wrong_task", file=self._episodes_name, remedy=remedy)
                    )
                    return

    def _wrong_rate(self, times_s: NDArray[np.float32]) -> Iterator[Discrepancy]:
        # Gaps move the mean step, and rounding moves the median. Another rate moves both.
        span_s, steps, fps = float(times_s[-1]) - float(times_s[0]), len(times_s) - 1, self._fps
        if not steps * _RATE_SLACK < abs(span_s * fps - steps) < np.inf:
            return
        step_s = float(np.median(np.diff(times_s)))
        if step_s > 0 and abs(step_s * fps - 1) > _RATE_SLACK:
            cause = (
                f"{self._info_name} says fps is {fps}, but the timestamps give {1 / step_s:.3g} rows a "
                f"second. Windows are counted in rows, so an offset of 1 s reaches {step_s * fps:.3g} s."
            )
            yield Discrepancy(
                BadValueError(cause, kind=WRONG_FPS, file=self._info_name, remedy="Correct fps."), True
            )


def _scalars(numbers: Numbers | None) -> NDArray[Any] | None:
    return numbers.values if numbers and numbers.values.ndim == 1 and numbers.is_null is None else None


def _misnumbered(name: str, key: str, row: int, found: Any, expected: int) -> Discrepancy:
    cause = f"Its row {row} in {name} has {key} {found}, where its position gives {expected}."
    return Discrepancy(BadValueError(cause, kind=f"wrong_{key}", file=name, remedy=f"Number {key} again."))
