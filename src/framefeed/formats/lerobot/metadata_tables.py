"""`meta.episodes` and `meta.tasks`: small tables that stand in for those of `datasets` and pandas."""

import importlib
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from framefeed.errors import UnavailableError


class EpisodeTable:
    """`meta.episodes`: a string gives a column as a list, and an integer gives a row as a dict."""

    def __init__(self, table: Any, renamed: Mapping[str, str]) -> None:
        """`renamed` leads from new names of cameras to stored keys. The `videos/` columns follow it."""
        cameras = {
            each: each.removeprefix("videos/").rpartition("/")[0] if each.startswith("videos/") else None
            for each in table.column_names
        }
        replaced = {*renamed, *renamed.values()}
        stored = {each: each for each, camera in cameras.items() if camera not in replaced}
        for name, key in renamed.items():
            own = [each for each, camera in cameras.items() if camera == key]
            stored |= {f"videos/{name}/{each.rpartition('/')[2]}": each for each in own}
        self._table = table.select(list(stored.values())).rename_columns(list(stored))

    @property
    def column_names(self) -> list[str]:
        return list(self._table.column_names)

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __getitem__(self, key: str | int) -> Any:
        if isinstance(key, str):
            return self._table[key].to_pylist()
        return self._table.slice(range(len(self))[key], 1).to_pylist()[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (row for batch in self._table.to_batches(1024) for row in batch.to_pylist())

    def to_pandas(self) -> Any:
        """The table as a DataFrame. It needs pandas."""
        return self._table.to_pandas()


class PandasLikeList(list[Any]):
    """A list that also answers to the pandas names for becoming one."""

    def tolist(self) -> list[Any]:
        return list(self)

    to_list = tolist


class Tasks:
    """`meta.tasks`. As in lerobot's table, `index` holds the sentences and `["task_index"]` their numbers.

    Iteration and `in` go over its columns, as there. Any other name is that of `to_pandas()`.
    """

    columns = ("task_index",)

    def __init__(self, sentences: list[Any], numbers: list[int]) -> None:
        self.index, self._numbers = PandasLikeList(sentences), numbers

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, column: str) -> list[int]:
        return PandasLikeList({"task_index": self._numbers}[column])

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
