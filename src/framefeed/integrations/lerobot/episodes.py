"""Which episodes and frames of each source are trained on, and which are held out, by lerobot's rules."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.dataset.dataset import Dataset
from framefeed.errors import BadValueError, warn_of
from framefeed.samples.spans import Spans


class Share(NamedTuple):
    """Some episodes of one source, less the frames that the policy drops from the ends of each."""

    episodes: list[int]
    drops: tuple[int, int]
    has_all_episodes: bool = False

    def rows(self, dataset: Dataset) -> Spans:
        source = dataset.batch_driver().samples.source
        is_taken = np.isin(source.episode_numbers, self.episodes)
        first, last = self.drops
        return Spans.between(source.edges[:-1][is_taken] + first, source.edges[1:][is_taken] - last)

    def selected_from(self, dataset: Dataset) -> Dataset:
        """The whole dataset stands for a share with no rows too, which is then given no weight."""
        rows = self.rows(dataset)
        return dataset if rows.size in (0, len(dataset)) else dataset.select(rows.values())


def split(config: Any, dataset: Dataset, name: str) -> tuple[Share, Share]:
    """A source's shares for training and for evaluation."""
    flags = config.dataset
    numbers = dict.fromkeys(dataset.batch_driver().samples.source.episode_numbers.tolist())
    asked = list(numbers) if flags.episodes is None else flags.episodes
    excluded = flags.exclude_episodes or []
    if unknown := [number for number in (*asked, *excluded) if number not in numbers]:
        warn_of(f"{name} has no episode {unknown[0]}, which the --dataset flags name. It is ignored.")
    chosen = list(filter(set(numbers).difference(excluded).__contains__, dict.fromkeys(asked)))
    held = set[int]()
    if flags.eval_split:  # Of each task's episodes, that share of the last is held out, rounded up.
        tasks, by_task = _first_tasks(dataset), defaultdict(list)
        for number in chosen:
            by_task[tasks[number]].append(number)
        for each in by_task.values():
            held.update(each[len(each) - math.ceil(len(each) * flags.eval_split) :])
    first, last = (getattr(config.trainable_config, f"drop_n_{end}_frames", 0) for end in ("first", "last"))
    kept = sorted(set(chosen) - held)
    training = Share(kept, (first, last), len(kept) == len(numbers))
    if not training.rows(dataset).size:
        raise BadValueError(
            f"{name} has nothing left to train on. Of its episodes, {len(chosen)} are chosen, "
            f"--dataset.eval_split holds out {len(held)}, and the policy drops {sum(training.drops)} frames "
            "of each.",
            remedy="Choose more, hold out less, or take the source out.",
        )
    return training, Share(sorted(held), training.drops)


def _first_tasks(dataset: Dataset) -> dict[int, str]:
    """By episode number. A list of episodes that has their tasks spares a read of every file."""
    listed, source = dataset.meta.episodes, dataset.batch_driver().samples.source
    if "tasks" in getattr(listed, "column_names", ()):
        return {
            number: str(each[0]) if each else ""
            for number, each in zip(listed["episode_index"], listed["tasks"])
        }
    positions: IntArray = np.flatnonzero(np.diff(source.edges))[::-1]  # Deleted rows may split an episode.
    source.load(positions)
    tasks = zip(source.episode_numbers[positions].tolist(), source.tasks(source.edges[positions], positions))
    return defaultdict(str, tasks)
