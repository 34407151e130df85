"""RLDS datasets, written and read with the protobuf library, which framefeed's own parser does not use."""

import json
import struct
import zlib

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from support.media import paint
from support.recordings import image_file


def _example_class(is_packed):
    """A map is on the wire what a list of entries is, and a list lets a test choose their order."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto2")
    lists = {"bytes": kinds.TYPE_BYTES, "floats": kinds.TYPE_FLOAT, "integers": kinds.TYPE_INT64}
    messages = {name.title(): [("value", kind, True)] for name, kind in lists.items()} | {
        "Feature": [(name, name.title(), False) for name in lists],
        "Entry": [("key", kinds.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field, kind, is_repeated) in enumerate(fields, 1):
            of_type = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            label = kinds.LABEL_REPEATED if is_repeated else kinds.LABEL_OPTIONAL
            added = message.field.add(name=field, number=number, label=label, **of_type)
            if name in ("Floats", "Integers"):
                added.options.packed = is_packed
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_EXAMPLES = {is_packed: _example_class(is_packed) for is_packed in (False, True)}
TEXT = {"text": {}}


def tensor(dtype, *shape, encoding="none"):
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def image(*shape, dtype="uint8"):
    return {"image": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype}}


def sequence(feature, length=-1):
    return {"sequence": {"feature": feature, "length": str(length)}}


def nested(by_path):
    features = {}
    for head in dict.fromkeys(path.partition("/")[0] for path in by_path):
        inner = {
            path.partition("/")[2]: each for path, each in by_path.items() if path.startswith(f"{head}/")
        }
        features[head] = nested(inner) if inner else by_path[head]
    return {"featuresDict": {"features": features}}


def example(entries, is_packed=True):
    """From pairs of a key and a list of bytes or text, or an array."""
    message = _EXAMPLES[is_packed]()
    for key, values in entries:
        feature = message.features.feature.add(key=key).value
        if not isinstance(values, np.ndarray):
            feature.bytes.value.extend(each.encode() if isinstance(each, str) else each for each in values)
        elif values.dtype.kind == "f":
            feature.floats.value.extend(values.ravel().tolist())
        else:
            feature.integers.value.extend(values.astype(np.int64).ravel().tolist())
    return message.SerializeToString()


def record(payload):
    def with_checksum(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)

    return with_checksum(struct.pack("<Q", len(payload))) + with_checksum(payload)


def read_shard(path):
    """Each record as a dict from key to list."""
    data, position, episodes = path.read_bytes(), 0, []
    while position < len(data):
        (length,) = struct.unpack_from("<Q", data, position)
        entries = _EXAMPLES[True].FromString(data[position + 12 : position + 12 + length]).features.feature
        episodes.append(
            {e.key: [*e.value.bytes.value, *e.value.floats.value, *e.value.integers.value] for e in entries}
        )
        position += 16 + length
    return episodes


def write_rlds(folder, steps, shards, others=None, name="set", split="train"):
    """`steps` and `others` have the features by path. Each shard is a list of episodes.

    An episode is its payload, or a dict by path. A path is within the steps unless `others` has it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    others = others or {}

    def payload(episode):
        if isinstance(episode, bytes):
            return episode
        return example((path if path in others else f"steps/{path}", each) for path, each in episode.items())

    for number, episodes in enumerate(shards):
        path = folder / f"{name}-{split}.tfrecord-{number:05}-of-{len(shards):05}"
        path.write_bytes(b"".join(record(payload(each)) for each in episodes))
    splits = [{"name": split, "shardLengths": [str(len(each)) for each in shards]}]
    info = {"name": name, "fileFormat": "tfrecord", "splits": splits}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(json.dumps(nested({"steps": sequence(nested(steps))} | others)))
    return folder


def write_bridge(folder, shards=((5, 3), (4,)), name="bridge_dataset", size=(64, 96)):
    """`shards` has the episodes' lengths. A frame is painted with its row, which begins its action."""
    steps = {
        "observation/image_0": image(*size, 3),
        "observation/state": tensor("float32", 2),
        "action": tensor("float32", 7),
        "is_first": tensor("bool"),
        "language_instruction": TEXT,
    }
    edges = np.cumsum([0, *(length for shard in shards for length in shard)]).tolist()

    def episode(number):
        rows = np.arange(edges[number], edges[number + 1])
        return {
            "observation/image_0": [image_file(paint(row, size), "JPEG") for row in rows],
            "observation/state": rows[:, None] * [-1.0, 0.5],
            "action": rows[:, None] + np.arange(7) / 8,
            "is_first": rows == edges[number],
            "language_instruction": [f"task {number % 2}"] * len(rows),
            "episode_metadata/file_path": [f"run {number}"],
        }

    numbers = iter(range(len(edges)))
    episodes = [[episode(next(numbers)) for _ in shard] for shard in shards]
    return write_rlds(folder, steps, episodes, {"episode_metadata/file_path": TEXT}, name)


def every_kind():
    """The features and the episode of a dataset with each way to store a value, and the values by step."""
    random = np.random.default_rng(0)
    doubles, counts = random.normal(size=(3, 2)), np.array([[-(2**63)], [300], [2**63 - 1]])
    contacts = [random.normal(size=(n, 2)).astype(np.float32) for n in (2, 0, 3)]
    grids = [random.integers(-9, 9, shape, np.int16) for shape in ((1, 2), (3, 1), (2, 2))]
    pairs = random.integers(0, 2**64, (3, 2), np.uint64)
    kinds = {
        "rounded": (tensor("float64", 2), {"": doubles}, doubles.astype(np.float32).astype(np.float64)),
        "exact": (
            tensor("float64", 2, encoding="bytes"),
            {"": [each.tobytes() for each in doubles]},
            doubles,
        ),
        "zipped": (
            tensor("float64", 2, encoding="zlib"),
            {"": [zlib.compress(each.tobytes()) for each in doubles]},
            doubles,
        ),
        "count": (tensor("int64", 1), {"": counts}, counts),
        "label": ({"classLabel": {"numClasses": "3"}}, {"": np.arange(3)}, np.arange(3)),
        "done": (tensor("bool"), {"": np.arange(3) == 2}, np.arange(3) == 2),
        "contacts": (
            sequence(tensor("float32", 2)),
            {"/ragged_flat_values": np.concatenate(contacts), "/ragged_row_lengths_0": np.array([2, 0, 3])},
            contacts,
        ),
        "pairs": (
            sequence(tensor("uint64"), 2),
            {"/ragged_flat_values": pairs, "/ragged_row_lengths_0": np.full(3, 2)},
            pairs,
        ),
        "points": (
            tensor("float32", -1, 2, encoding="bytes"),
            {"": [c.tobytes() for c in contacts]},
            contacts,
        ),
        "grid": (
            tensor("int16", -1, -1, encoding="zlib"),
            {
                "/value": [zlib.compress(each.tobytes()) for each in grids],
                "/shape": np.array([each.shape for each in grids]),
            },
            grids,
        ),
        "note": (tensor("string"), {"": ["café", "", b"x\x9c"]}, ["café", "", "x\udc9c"]),
        "words": (
            sequence(TEXT),
            {"/ragged_flat_values": ["a", "b", "c"], "/ragged_row_lengths_0": np.array([1, 0, 2])},
            [("a",), (), ("b", "c")],
        ),
    }
    episode = {path + end: each for path, (_, lists, _) in kinds.items() for end, each in lists.items()}
    return {path: each[0] for path, each in kinds.items()}, episode, {p: each[2] for p, each in kinds.items()}
