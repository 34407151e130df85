"""The sentences that `task_index` stands for."""

import copy
import importlib
import reprlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, FramefeedError, UnavailableError, warn_of
from framefeed.formats.lerobot.columns import integers_to_arrow
from framefeed.formats.lerobot.episodes import EpisodeTable
from framefeed.formats.lerobot.files import ParquetFile, as_json, bad_metadata, read_json_lines
from framefeed.storage.source import Folder


class Sentences(list[Any]):
    """A list that also answers to the pandas names for becoming one."""

    def tolist(self) -> list[Any]:
        return list(self)

    to_list = tolist


class Tasks:
    """`meta.tasks`. As in lerobot's table, `index` holds the sentences and `["task_index"]` their numbers.

    Iteration and `in` go over its columns, as there. Any other name is that of `to_pandas()`.
    """

    columns = ("task_index",)

    def __init__(self, folder: Folder, *, v3: bool) -> None:
        source = folder.open("meta/tasks.parquet" if v3 else "meta/tasks.jsonl")
        self._name = source.name
        numbers: list[Any]
        if v3:
            file = ParquetFile(source)
            # pandas stores the sentences as its index, which is the last column, under any name.
            others = [name for name in file.schema.names if name != "task_index"]
            column = others[-1] if others and "task" not in others else "task"
            table = file.read([column, *{"task_index"}.intersection(file.schema.names)])
            self.index = Sentences(table[column].to_pylist())
            numbers = table["task_index"].to_pylist() if table.num_columns > 1 else [None] * len(self.index)
        else:
            rows = read_json_lines(source).values()
            self.index = Sentences(row.get("task") for row in rows)
            numbers = [row.get("task_index") for row in rows]
        self._numbers = [int(n) if type(n) in (int, float) and n % 1 == 0 else -1 for n in numbers]
        self._other_reading: dict[int, str] = {}
        """The sentences by their stored numbers, where those are not their positions."""
        if v3:  # lerobot looks them up by position.
            stored, self._numbers = self._numbers, list(range(len(numbers)))
            if stored != self._numbers and max(stored) >= 0:
                self._other_reading = dict(zip(stored, self.index))
                at = next(at for at, number in enumerate(stored) if number != at)
                cause = (
                    f" has task_index {numbers[at]!r:.80} at position {at}, and lerobot goes by position. "
                    "Where an episode lists only the task with that number, framefeed goes by the number"
                )
                warn_of(bad_metadata(self._name, cause, "Sort or renumber it.", "task_order"), stacklevel=4)
        self._by_number: dict[int, str] = {}
        self._faults: dict[int, FramefeedError] = {}
        """By number. Each is an error only for the rows that use it."""
        for entry, (number, task) in enumerate(zip(self._numbers, self.index), 1):
            if not isinstance(task, str):
                self._faults[number] = bad_metadata(self._name, f": entry {entry} needs a task text")
            elif self._by_number.setdefault(number, task) != task:
                cause = f" gives task_index {number} two texts"
                self._faults[number] = bad_metadata(self._name, cause, "Remove one.")
        if -1 in self._numbers:
            at = self._numbers.index(-1)
            cause = f": entry {at + 1} has task_index {as_json(numbers[at])}, where a whole number is needed"
            self._faults[-1] = bad_metadata(self._name, cause)
        for number in self._faults:
            self._by_number.pop(number, None)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, column: str) -> list[int]:
        return Sentences({"task_index": self._numbers}[column])

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def to_pandas(self) -> Any:
        """lerobot's own table. Needs pandas."""
        try:
            pandas = importlib.import_module("pandas")
        except ImportError:
            raise UnavailableError("This use of meta.tasks needs pandas. Run `pip install pandas`.") from None
        return pandas.DataFrame({"task_index": self._numbers}, pandas.Index(self.index, name="task"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if "_frame" not in vars(self):
            try:
                self._frame = self.to_pandas()
            except UnavailableError as error:
                raise AttributeError(f"{name}: {error}") from None
        return getattr(self._frame, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_frame"}

    def __repr__(self) -> str:
        return f"Tasks({reprlib.repr(list(self.index))})"

    def _number(self, sentence: str) -> int | None:
        return self._numbers[self.index.index(sentence)] if sentence in self.index else None


class EpisodeTasks:
    """The chosen episodes' tasks: by their rows' numbers, and as the list of episodes spells them out."""

    def __init__(self, tasks: Tasks, episodes: EpisodeTable, positions: IntArray) -> None:
        self._tasks = copy.copy(tasks)
        self._episodes = episodes._numbers("episode_index")[positions]
        column = episodes._table["tasks"] if "tasks" in episodes.column_names else pa.nulls(len(episodes))
        self._listed = column.take(integers_to_arrow(positions))
        self._number_of: dict[str, int] = {}
        self._unnumbered: dict[int, str] = {}
        """By slot, the sentence of rows that have no `task_index`."""

    def listed(self, slot: int) -> list[str]:
        value = self._listed[slot].as_py()
        return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]

    def first_number(self, slot: int) -> int | None:
        """For rows that have no `task_index`: that of the episode's first task, or -1 if it has no number."""
        known = self._tasks._by_number
        if not (sentences := self.listed(slot) or list(known.values()) * (len(known) == 1)):
            return None
        self._number_of = self._number_of or {text: number for number, text in known.items()}
        self._unnumbered[slot] = sentences[0]
        return self._number_of.get(sentences[0], -1)

    def sentence(self, number: int, slot: int) -> str:
        if slot in self._unnumbered:
            return self._unnumbered[slot]
        tasks = self._tasks
        text, other = tasks._by_number.get(number), tasks._other_reading.get(number)
        if other is not None and other != text:
            listed = self.listed(slot)
            if text is None or (other in listed and text not in listed):
                return other
        if text is None:
            episode = int(self._episodes[slot])
            if fault := tasks._faults.get(number) or tasks._faults.get(-1):
                raise fault.at(episode)
            cause = f"episode {episode} uses task_index {number}, which {tasks._name} lacks."
            raise BadValueError(
                cause, kind="unknown_task", episode=episode, file=tasks._name, remedy="Add it."
            )
        return text
