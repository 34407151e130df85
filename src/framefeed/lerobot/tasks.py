"""The sentences that `task_index` stands for."""

import numpy as np

from framefeed.errors import BadValueError
from framefeed.lerobot.files import ParquetFile, read_json_lines
from framefeed.storage.source import Folder


class Tasks:
    """`meta.tasks`. As in lerobot's table, `index` holds the sentences and `["task_index"]` their numbers."""

    def __init__(self, folder: Folder, *, v3: bool) -> None:
        source = folder.open("meta/tasks.parquet" if v3 else "meta/tasks.jsonl")
        self._name = source.name
        if v3:
            file = ParquetFile(source)
            # pandas stores the sentences as its index, under this name if they had none.
            column = "task" if "task" in file.schema.names else "__index_level_0__"
            self.index: list[str] = file.read([column])[column].to_pylist()
            numbers = list(range(len(self.index)))  # lerobot looks them up by position.
        else:
            rows = read_json_lines(source).values()
            self.index = [row.get("task") for row in rows]  # type: ignore[misc]
            numbers = [row.get("task_index") for row in rows]  # type: ignore[misc]
        self._by_number: dict[int, str] = {}
        for entry, (number, task) in enumerate(zip(numbers, self.index), 1):
            if type(number) not in (int, float) or not isinstance(task, str):
                raise BadValueError(f"{self._name}: entry {entry} needs a task_index number and a task text.")
            if self._by_number.setdefault(number, task) != task:
                raise BadValueError(f"{self._name} gives task_index {number} two texts. Remove one.")
        self._numbers = np.array(numbers, np.int64)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, column: str) -> list[int]:
        numbers: list[int] = {"task_index": self._numbers}[column].tolist()
        return numbers

    def _number(self, sentence: str) -> int | None:
        return int(self._numbers[self.index.index(sentence)]) if sentence in self.index else None

    def _sentence(self, number: int, episode: int) -> str:
        if number not in self._by_number:
            raise BadValueError(
                f"episode {episode} uses task_index {number}, which {self._name} lacks. Add it."
            )
        return self._by_number[number]
