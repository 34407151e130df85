"""A rosbag2 file in SQLite as a container.

A chunk is the messages of one leaf page, up to and with the next that is too large for it. So a chunk has
two ranges: the leaf, and that message's overflow pages. A message's offset is its place in the leaf.
"""

from functools import cached_property

from framefeed.formats.ros.chunks import ContainerError
from framefeed.formats.ros.container import Container, StoredMessage
from framefeed.formats.ros.db3 import pages
from framefeed.formats.ros.db3.pages import Database, text, values
from framefeed.formats.ros.index import Channel, FileIndex, IndexBuilder, interned
from framefeed.formats.ros.messages import Schema

# Each table's first columns. Later versions of rosbag2 add more, and only they have the last table.
_COLUMNS = {
    "topics": ["id", "name", "type", "serialization_format"],
    "messages": ["id", "topic_id", "timestamp", "data"],
    "message_definitions": ["id", "topic_type", "encoding", "encoded_message_definition"],
}


class Db3File(Container):
    MAGIC, SUFFIX, NOUN, STORED_AS = pages.MAGIC, ".db3", "a ROS 2 bag in SQLite", "db3-index-v2"
    REPAIR, SHRINK = (
        "sqlite3 IN.db3 .recover | sqlite3 OUT.db3",
        "Split or filter it with `ros2 bag convert`.",
    )

    @cached_property
    def _database(self) -> Database:
        return Database(self.source)

    def _read_index(self) -> FileIndex:
        database, roots = self._database, self._root_pages()
        builder = IndexBuilder(index := FileIndex(), ranges_a_chunk=2)
        definitions = {}
        if root_page := roots.get("message_definitions"):
            for _, (_, name, language, definition) in database.rows(root_page, 4):
                definitions[text(name)] = text(language), text(definition).encode()
        for row_id, (own_id, topic, name, encoding) in database.rows(roots["topics"], 4):
            # A primary key is stored as the row's id. A table that was copied with SQL has it as a column.
            number = own_id if isinstance(own_id, int) else row_id
            channel = Channel(text(topic), text(encoding), number)
            if index.channels.setdefault(number, channel) != channel:
                raise ContainerError(f"two different topics share id {number}")
            index.schemas[number] = interned(Schema(text(name), *definitions.get(text(name), ("", b""))))
        for leaf, cells in database.leaves(roots["messages"]):
            is_first = True
            for offset, cell in enumerate(cells):
                _, channel_id, time_ns = values(cell.head, 3)
                if not isinstance(channel_id, int) or not isinstance(time_ns, int):
                    raise ContainerError(f"the topic or the time of message {cell.row_id} is no whole number")
                if channel_id not in index.channels:  # Its topic was deleted, and rosbag2 passes over it too.
                    continue
                if is_first:
                    builder.add_chunk(*database.range_of(leaf), 0, 0)
                builder.add_message(channel_id, time_ns, offset)
                if is_first := bool(cell.overflow_page):
                    builder.ranges[-2], builder.ranges[-1] = database.overflow_range(cell)
        return builder.finish()

    def _root_pages(self) -> dict[str, int]:
        if (declared := self._database.declared_bytes) > self.source.size:
            cause = f"it is cut off at byte {self.source.size} of {declared}"
            remedy = f"Copy the file again, or save what is left with `{self.REPAIR}`."
            raise self.refusal(self.name, cause, "cut_short", remedy)
        tables = self._database.tables()
        for name, columns in _COLUMNS.items():
            if tables[name].columns[:4] != columns if name in tables else name != "message_definitions":
                cause = f"it has no table {name} that begins with the columns {', '.join(columns)}"
                raise self.refusal(self.name, cause, "wrong_format", "Give a file that rosbag2 wrote.")
        return {name: table.root_page for name, table in tables.items()}

    def _stored_message(self, topic: str, number: int) -> StoredMessage:
        database, (_, chunks, offsets) = self._database, self.messages(topic)
        data = self.chunk(chunks.item(number))
        cell = database.cell(data[: database.page_bytes], offsets.item(number))
        _, channel_id, _, payload = values(database.whole(cell, data[database.page_bytes :]), 4)
        if not isinstance(payload, memoryview):
            raise ContainerError("its row holds no bytes")
        return channel_id, 0, payload
