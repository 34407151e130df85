"""Nothing above `Container` asks which format a file has. A small one in SQLite stands in for a second."""

import pickle
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from mcap.reader import make_reader

import framefeed as ff
from framefeed.formats.ros import bags
from framefeed.formats.ros.container import Channel, Container, FileIndex, MessageIndex
from framefeed.formats.ros.messages import Schema
from support.recordings import GRIPPER, INSTRUCTION, JOINTS, make_bag, numbers

ROWS_A_CHUNK = 16


class SqliteFile(Container):
    MAGIC, SUFFIX, NOUN = b"SQLite format 3\0", ".db3", "a bag in SQLite"
    REPAIR, SHRINK = "sqlite3 .recover", "Split it."

    def _rows(self, query, *values):
        with closing(sqlite3.connect(self.name)) as database:
            return database.execute(query, values).fetchall()

    def _read_index(self):
        topics, [(count,)] = self._rows("select * from topics"), self._rows("select count(*) from messages")
        return FileIndex(
            {n: Schema(*schema) for n, _, _, *schema in topics},
            {n: Channel(topic, encoding, n) for n, topic, encoding, *_ in topics},
            {n for n, *_ in topics},
            np.zeros((count // ROWS_A_CHUNK + 1, 2), np.int64),
        )

    def _read_channel(self, channel_id):
        times, rows = np.array(self._rows("select time, rowid from messages where topic = ?", channel_id)).T
        return MessageIndex(times, *divmod(rows.astype(np.int32), ROWS_A_CHUNK))

    def _stored_message(self, topic, number):
        _, chunks, offsets = self.messages(topic)
        row = int(chunks[number] * ROWS_A_CHUNK + offsets[number])
        return self._rows("select topic, 0, data from messages where rowid = ?", row)[0]


def convert(path):
    with open(path, "rb") as file, closing(sqlite3.connect(path.with_suffix(".db3"))) as database, database:
        database.execute("create table topics (id primary key, topic, encoding, type, language, definition)")
        database.execute("create table messages (topic, time, data)")
        for schema, channel, message in make_reader(file).iter_messages(log_time_order=False):
            topic = channel.id, channel.topic, channel.message_encoding, schema.name, schema.encoding
            database.execute("replace into topics values (?, ?, ?, ?, ?, ?)", (*topic, schema.data))
            database.execute(
                "insert into messages values (?, ?, ?)", (channel.id, message.log_time, message.data)
            )
    path.unlink()


def items(bag):
    features = {"x": [f"{JOINTS}.position", ff.Latest(f"{GRIPPER}.data")]}
    dataset = ff.RecordingDataset(
        bag, 30, features=features, task=ff.Latest(f"{INSTRUCTION}.data"), array_type="numpy"
    )
    dataset = pickle.loads(pickle.dumps(dataset))
    return [{key: np.asarray(each).tobytes() for key, each in item.items()} for item in dataset[:]]


@pytest.mark.parametrize("splits", ["bag_*.mcap", "bag_1.mcap"])
def test_a_second_container_gives_the_same_samples(tmp_path, monkeypatch, splits):
    bag = make_bag(tmp_path / "bag")
    expected = items(bag)
    for path in bag.glob(splits):
        convert(path)
    monkeypatch.setattr(bags, "CONTAINERS", (*bags.CONTAINERS, SqliteFile))
    assert len(expected) == 60 and items(bag) == items(bag) == expected
    assert numbers(ff.Episode(bag).frames(fps=None)) == list(range(60))
