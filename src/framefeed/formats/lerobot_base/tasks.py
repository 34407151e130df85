"""The sentences that `task_index` stands for."""

from typing import Any

import pyarrow as pa

from framefeed.arguments import IntArray
from framefeed.columns.kinds import integers_to_arrow
from framefeed.columns.parquet import ParquetFile
from framefeed.errors import BadValueError, FramefeedError, warn_of
from framefeed.formats.lerobot_base.episodes import EpisodeList
from framefeed.formats.lerobot_base.files import as_json, bad_metadata, read_json_lines
from framefeed.storage.source import Folder


class TaskList:
    """Each entry's sentence and number."""

    def __init__(self, name: str, sentences: list[Any], numbers: list[Any], *, v3: bool) -> None:
        self.name, self.sentences = name, sentences
        self.numbers = [int(n) if type(n) in (int, float) and n % 1 == 0 else -1 for n in numbers]
        self.by_stored_number: dict[int, str] = {}
        """The sentences by their stored numbers, where those are not their positions."""
        if v3:  # lerobot looks them up by position.
            stored, self.numbers = self.numbers, list(range(len(numbers)))
            if stored != self.numbers and max(stored) >= 0:
                self.by_stored_number = dict(zip(stored, sentences))
                at = next(at for at, number in enumerate(stored) if number != at)
                cause = (
                    f" has task_index {numbers[at]!r:.80} at position {at}, and lerobot goes by position. "
                    "Where an episode lists only the task with that number, framefeed goes by the number"
                )
                warn_of(bad_metadata(name, cause, "Sort or renumber it.", "task_order"), stacklevel=4)
        self.by_number: dict[int, str] = {}
        self.faults: dict[int, FramefeedError] = {}
        """By number. Each is an error only for the rows that use it."""
        for entry, (number, task) in enumerate(zip(self.numbers, sentences), 1):
            if not isinstance(task, str):
                self.faults[number] = bad_metadata(name, f": entry {entry} needs a task text")
            elif self.by_number.setdefault(number, task) != task:
                cause = f" gives task_index {number} two texts"
                self.faults[number] = bad_metadata(name, cause, "Remove one.")
        if -1 in self.numbers:
            at = self.numbers.index(-1)
            cause = f": entry {at + 1} has task_index {as_json(numbers[at])}, where a whole number is needed"
            self.faults[-1] = bad_metadata(name, cause)
        for number in self.faults:
            self.by_number.pop(number, None)


def read_tasks(folder: Folder, *, v3: bool) -> TaskList:
    source = folder.open("meta/tasks.parquet" if v3 else "meta/tasks.jsonl")
    if v3:
        file = ParquetFile(source)
        # pandas stores the sentences as its index, which is the last column, under any name.
        others = [name for name in file.schema.names if name != "task_index"]
        column = others[-1] if others and "task" not in others else "task"
        table = file.read([column, *{"task_index"}.intersection(file.schema.names)])
        rows = table.rename_columns(["task", "task_index"][: table.num_columns]).to_pylist()
    else:
        rows = read_json_lines(source).values()
    sentences, numbers = ([row.get(key) for row in rows] for key in ("task", "task_index"))
    return TaskList(source.name, sentences, numbers, v3=v3)


class EpisodeTasks:
    """The chosen episodes' tasks: by their rows' numbers, and as the list of episodes spells them out."""

    def __init__(self, tasks: TaskList, episodes: EpisodeList, positions: IntArray) -> None:
        self._tasks = tasks
        self.unambiguous = {} if tasks.by_stored_number else tasks.by_number
        """By number, the sentences that do not depend on the episode."""
        self._episodes = episodes.numbers("episode_index")[positions]
        column = episodes.table["tasks"] if "tasks" in episodes.column_names else pa.nulls(len(episodes))
        self._listed = column.take(integers_to_arrow(positions))
        self._number_of: dict[str, int] = {}
        self._unnumbered: dict[int, str] = {}
        """By slot, the sentence of rows that have no `task_index`."""

    def listed(self, slot: int) -> list[str]:
        value = self._listed[slot].as_py()
        return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]

    def first_number(self, slot: int) -> int | None:
        """For rows that have no `task_index`: that of the episode's first task, or -1 if it has no number."""
        known = self._tasks.by_number
        if not (sentences := self.listed(slot) or list(known.values()) * (len(known) == 1)):
            return None
        self._number_of = self._number_of or {text: number for number, text in known.items()}
        self._unnumbered[slot] = sentences[0]
        return self._number_of.get(sentences[0], -1)

    def sentence(self, number: int, slot: int) -> str:
        if slot in self._unnumbered:
            return self._unnumbered[slot]
        tasks = self._tasks
        text, other = tasks.by_number.get(number), tasks.by_stored_number.get(number)
        if other is not None and other != text:
            listed = self.listed(slot)
            if text is None or (other in listed and text not in listed):
                return other
            if other in listed or text not in listed:
                cause = (
                    f": task_index {number} is {other!r:.200} by its number and {text!r:.200} by its "
                    "position, and the episode's own tasks do not say which is meant"
                )
                raise bad_metadata(tasks.name, cause, "Sort or renumber it.", "task_order").at(
                    self._episodes[slot]
                )
        if text is None:
            episode = int(self._episodes[slot])
            if fault := tasks.faults.get(number) or tasks.faults.get(-1):
                raise fault.at(episode)
            cause = f"episode {episode} uses task_index {number}, which {tasks.name} lacks."
            raise BadValueError(
                cause, kind="unknown_task", episode=episode, file=tasks.name, remedy="Add it."
            )
        return text
