"""One Paimon table at one snapshot, in any process."""

import hashlib
import importlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np

from framefeed.arguments import IntArray
from framefeed.columns.kinds import arrow_to_numpy, integers_to_arrow
from framefeed.errors import BadValueError, warn_of
from framefeed.extras import import_extra
from framefeed.formats.lerobot_base.libraries import PinnedFiles, library_errors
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
_tables: ProcessLocal[Lru[tuple[Any, list[Any]]]] = ProcessLocal(lambda: Lru(MAX_OPEN_TABLES))


class Snapshot:
    """The tag's, or else the latest. Thread-safe, fork-safe and pickles, with the catalog's credentials.

    Its files are listed once. So it reads on whatever is committed, retagged or expired, while they exist.
    """

    def __init__(self, table: Any, tag_name: str | None) -> None:
        path = local_path(str(table.table_path))
        self.name, self.is_remote = path or shown(table.table_path), path is None
        self.options: dict[str, str] = dict(table.table_schema.options)
        self.files = PinnedFiles(self.name, self.is_remote, _GONE)
        with library_errors(self.name, self.is_remote, _GONE):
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
            outranked = sorted({column for split in splits for column in _rank_by_age(split.files)})
            self._packed, self._token = pickle.dumps((table, splits)), uuid4().int
        if outranked:
            cause = (
                f"{self.name}: pictures of {outranked} were replaced, but older files outrank the "
                "replacement, so pypaimon's own reader may show the old ones. framefeed gives the new ones."
            )
            remedy = "For other readers, import the dataset again with the new videos."
            warn_of(
                BadValueError(cause, kind="outranked_replacement", file=self.name, remedy=remedy),
                stacklevel=5,
            )

    def _opened(self) -> tuple[Any, list[Any]]:
        def unpack() -> Any:
            import_extra("pypaimon", "paimon", f"{self.name} is a Paimon table")
            with self.files.errors():
                return pickle.loads(self._packed)

        return _tables.get().get(self._token, unpack)

    def with_files(self, use: Callable[[Any], T]) -> T:
        """`use` of pypaimon's `FileIO`, which has the catalog's credentials."""
        table, _ = self._opened()
        with self.files.errors():
            return use(table.file_io)

    def all_rows(self, columns: Sequence[str]) -> Any:
        table, splits = self._opened()
        with self.files.errors():
            return _reader(table, columns).to_arrow(splits, parallelism=1)

    def batches(self, columns: Sequence[str]) -> Iterator[Any]:
        table, splits = self._opened()
        with self.files.errors():
            yield from _reader(table, columns).to_arrow_batch_reader(splits)

    def take(self, columns: Sequence[str], row_ids: IntArray) -> Any:
        """These distinct rows, in this order. A filter on a column would read all of the table."""
        table, splits = self._opened()
        ordered = np.sort(row_ids)
        begins = np.flatnonzero(np.diff(ordered, prepend=-2) != 1)
        firsts, lasts = ordered[begins], ordered[np.append(begins[1:], len(ordered)) - 1]
        with self.files.errors():
            narrowed = [part for split in splits if (part := _within(split, firsts, lasts))]
            found = _reader(table, [*columns, ROW_ID]).to_arrow(narrowed, parallelism=1)
        found_ids = arrow_to_numpy(found[ROW_ID].combine_chunks())
        if np.array_equal(found_ids, row_ids):
            return found.select(columns)
        order = found_ids.argsort()
        if not np.array_equal(found_ids[order], ordered):
            raise changed_error(self.name, "the table gives other rows than when it was opened")
        return found.select(columns).take(integers_to_arrow(order[ordered.searchsorted(row_ids)]))


def _rank_by_age(files: list[Any]) -> Iterator[str]:
    """Make each blob file outrank the older ones that have its rows. Gives the columns that needed it.

    The file with the highest sequence number counts, which should be the number of its snapshot. But
    pypaimon 2.1 gives a count of rows to each file after the first of one write.
    """
    misnumbered: dict[str, list[Any]] = defaultdict(list)
    blobs = [file for file in files if file.is_blob_file(file.file_name) and file.write_cols]
    for file in sorted(blobs, key=lambda each: each.creation_time_epoch_millis() or 0):
        older, first = misnumbered[file.write_cols[0]], file.first_row_id
        ranks = [
            each.max_sequence_number
            for each in older
            if -file.row_count < first - each.first_row_id < each.row_count
        ]
        if is_outranked := max(ranks, default=-1) >= file.max_sequence_number:
            file.max_sequence_number = max(ranks) + 1
            yield file.write_cols[0]
        if is_outranked or file.min_sequence_number != file.max_sequence_number or file.row_count == 1:
            older.append(file)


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
