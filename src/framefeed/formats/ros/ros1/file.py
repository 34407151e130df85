"""A ROS 1 bag as a container."""

from framefeed.formats.ros.chunks import ContainerError, LimitError
from framefeed.formats.ros.container import Container, StoredMessage
from framefeed.formats.ros.index import FileIndex
from framefeed.formats.ros.messages import MessageError
from framefeed.formats.ros.ros1 import records
from framefeed.formats.ros.ros1.indexing import scanned_index, stated_index
from framefeed.storage.source import Buffer


class Ros1File(Container):
    MAGIC, SUFFIX, NOUN, STORED_AS = records.MAGIC, ".bag", "a ROS 1 bag", "ros1-index-v1"
    REPAIR, SHRINK = (
        "rosbag reindex",
        "Rewrite it with `rosbag compress --lz4`, or cut it with `rosbag filter`.",
    )
    ENDING = "index"

    def _read_index(self) -> FileIndex:
        source = self.source
        header = records.read_record(source.read, len(self.MAGIC), source.size)
        if header.opcode != records.BAG_HEADER:
            raise ContainerError("it does not begin with a bag's header")
        if header.fields.get(b"encryptor", b"") not in (b"", b"rosbag/NoEncryptor"):
            raise self.refusal(self.name, "it is encrypted", "unsupported", "Run `rosbag decrypt` on it.")
        # The index is written last. Until then, its position is 0.
        if not 0 < header.fields.number(b"index_pos", 8) <= source.size:
            return scanned_index(source, header, "")
        try:
            return stated_index(source, header)
        except LimitError:
            raise
        except ContainerError as error:
            return scanned_index(source, header, str(error))

    def _unpacked(self, stored: Buffer) -> Buffer:
        return records.unpacked(stored)

    def _stored_message(self, topic: str, number: int) -> StoredMessage:
        times_ns, chunks, offsets = self.messages(topic)
        for _, record, data in records.walk(self.chunk(chunks.item(number)), offsets.item(number)):
            if record.opcode != records.CONNECTION:  # Some writers index the one before a first message.
                connection, time_ns = record.fields.number(b"conn"), record.fields.time_ns
                is_listed = connection in self.topics[topic] and time_ns == times_ns.item(number)
                if record.opcode == records.MESSAGE and is_listed:
                    return connection, 0, data
                break
        raise MessageError("the file's index disagrees with the messages in its chunk")
