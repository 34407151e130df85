"""One Paimon table at one snapshot, in any process."""

import hashlib
import importlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np

from framefeed.arguments import IntArray
from framefeed.columns.kinds import arrow_to_numpy, integers_to_arrow
from framefeed.errors import BadValueError
from framefeed.formats.lerobot_base.libraries import import_extra, library_errors
from framefeed.formats.paimon.warehouse import local_path
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.source import changed_error
from framefeed.storage.urls import shown

T = TypeVar("T")

ROW_ID = "_ROW_ID"
MAX_OPEN_TABLES = 256
_GONE = "If its snapshot has expired, open it again, by a tag to keep its files. If not, restore it."

# A table holds connections, which a forked child must not share with its parent, nor close.
_tables: ProcessLocal[Lru[tuple[Any, list[Any]]]] = ProcessLocal(lambda: Lru(MAX_OPEN_TABLES, lambda _: 1))


class Snapshot:
    """The tag's, or else the latest. Thread-safe, fork-safe and pickles, with the catalog's credentials.

    Its files are listed once. So it reads on whatever is committed, retagged or expired, while they exist.
    """

    def __init__(self, table: Any, tag_name: str | None) -> None:
        path = local_path(str(table.table_path))
        self.name, self.is_remote = path or shown(table.table_path), path is None
        self.options: dict[str, str] = dict(table.table_schema.options)
        with self._errors():
            if tag_name is not None and not table.tag_manager().tag_exists(tag_name):
                raise BadValueError(
                    f"{self.name} has no tag {tag_name!r}. Its tags are {table.list_tags()!r:.300}.",
                    kind="no_tag",
                    file=self.name,
                    remedy="Choose one, or tag all of a dataset's tables with create_lerobot_tag.",
                )
            pin = {} if tag_name is None else {"scan.tag-name": tag_name}
            table = table.copy(pin | {"blob-as-descriptor": "true"})
            builder = table.new_read_builder()
            splits = builder.new_scan().plan().splits()
            self.schema = builder.new_read().to_arrow([]).schema
            if any(hasattr(split, "auth_result") for split in splits):
                cause = f"{self.name}: its catalog filters its rows or masks its columns for this user."
                raise BadValueError(cause, kind="unsupported", file=self.name, remedy="Ask for all of it.")
            names = sorted(file.file_name for split in splits for file in split.files)
            self.digest = hashlib.sha256(repr((names, self.schema)).encode()).hexdigest()
            """Of its data files, whose names are never used twice. Deleting rows does not change it."""
            self._packed, self._token = pickle.dumps((table, splits)), uuid4().int

    def _errors(self) -> AbstractContextManager[None]:
        return library_errors(self.name, self.is_remote, _GONE)

    def _opened(self) -> tuple[Any, list[Any]]:
        def unpack() -> Any:
            import_extra("pypaimon", "paimon", f"{self.name} is a Paimon table")
            with self._errors():
                return pickle.loads(self._packed)

        return _tables.get().get(self._token, unpack)

    def with_files(self, use: Callable[[Any], T]) -> T:
        """`use` of pypaimon's `FileIO`, which has the catalog's credentials."""
        table, _ = self._opened()
        with self._errors():
            return use(table.file_io)

    def all_rows(self, columns: Sequence[str]) -> Any:
        table, splits = self._opened()
        with self._errors():
            return _reader(table, columns).to_arrow(splits, parallelism=1)

    def batches(self, columns: Sequence[str]) -> Iterator[Any]:
        table, splits = self._opened()
        with self._errors():
            yield from _reader(table, columns).to_arrow_batch_reader(splits)

    def take(self, columns: Sequence[str], row_ids: IntArray) -> Any:
        """These distinct rows, in this order. A filter on a column would read all of the table."""
        table, splits = self._opened()
        ordered = np.sort(row_ids)
        begins = np.flatnonzero(np.diff(ordered, prepend=-2) != 1)
        firsts, lasts = ordered[begins], ordered[np.append(begins[1:], len(ordered)) - 1]
        with self._errors():
            narrowed = [part for split in splits if (part := _within(split, firsts, lasts))]
            found = _reader(table, [*columns, ROW_ID]).to_arrow(narrowed, parallelism=1)
        found_ids = arrow_to_numpy(found[ROW_ID].combine_chunks())
        if np.array_equal(found_ids, row_ids):
            return found.select(columns)
        order = found_ids.argsort()
        if not np.array_equal(found_ids[order], ordered):
            raise changed_error(self.name, "the table gives other rows than when it was opened")
        return found.select(columns).take(integers_to_arrow(order[ordered.searchsorted(row_ids)]))


def _reader(table: Any, columns: Sequence[str]) -> Any:
    return table.new_read_builder().with_projection(list(columns)).new_read()


def _within(split: Any, firsts: IntArray, lasts: IntArray) -> Any:
    """The split's part in these ranges of row ids, or None."""
    held = [file.row_id_range() for file in split.files]
    if not any(firsts.searchsorted(each.to, "right") > lasts.searchsorted(each.from_) for each in held):
        return None
    range_type = type(held[0])
    wanted = list(map(range_type, firsts.tolist(), lasts.tolist()))
    ranges = range_type.and_(wanted, range_type.sort_and_merge_overlap(held, True))
    return importlib.import_module("pypaimon.globalindex.indexed_split").IndexedSplit(split, ranges)
