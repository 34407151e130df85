"""Uses of framefeed that store something, through public names so that they run on any release.

Each gives what it read, and the counters that show whether it found what was stored.
"""

import dataclasses
import json

import numpy as np

import framefeed as ff
from support.probes import TOP, digest, opened, plain

VIEWS = {
    "full size": dict,
    "resized": lambda: {"image_size": (24, 40), "return_uint8": True},
    "letterbox": lambda: {"image_size": (48, 48), "letterbox": "top_left"},
    "sized by camera": lambda: {"image_size": {TOP: (32, 32)}},
    "augmented": lambda: {"image_size": (32, 32), "augment": ff.Augment(crop_scale=(0.8, 1), hue=0.1)},
}
_held = []


def _result(reader, content):
    return {"content": digest(json.dumps(plain(content)).encode()), **dataclasses.asdict(reader.counters)}


def _read_all(dataset):
    return _result(dataset, dataset.__getitems__(range(len(dataset))))


def read_source(root, source, view="full size", options=()):
    return _read_all(opened(root, source, decode_parallelism=1, **VIEWS[view](), **dict(options)))


def read_dataset(place, options=()):
    return _read_all(ff.LeRobotDataset(place, array_type="numpy", decode_parallelism=1, **dict(options)))


def read_and_hold(place, options=()):
    """What lies in memory lasts as long as its dataset, which is kept until `let_go`."""
    _held.append(ff.LeRobotDataset(place, array_type="numpy", **dict(options)))
    return _read_all(_held[-1])


def let_go():
    _held.clear()


def open_video(place):
    video = ff.Video(place)
    return _result(video, [video.timestamps_ns, video.keyframes])


def read_video(url):
    video = ff.Video(url, storage_options={"disk_cache": "50MB"})
    return _result(video, video.frames_at_indices(range(len(video))).data)


def open_recording(place):
    features = {"state": "/joint_states.position", "gripper": ff.Latest("/gripper_cmd.data")}
    dataset = ff.RecordingDataset(place, 15, features=features, task="fold", array_type="numpy")
    return _result(dataset, [dataset.meta.episodes, dataset.compute_stats()])


def count_samples(place, path, is_latest):
    """How many samples a path gives beside the first joint, or the kind of the error that refuses it."""
    features = {"x": ["/joint_states.position[0]", ff.Latest(path) if is_latest else path]}
    try:
        dataset = ff.RecordingDataset(place, 30, features=features, array_type="numpy")
    except ff.FramefeedError as error:
        return error.kind
    return len(dataset)


def open_episode(place):
    episode = ff.Episode(place)
    return _result(episode, episode.timestamps("/joint_states"))


def open_clips(place):
    dataset = ff.ClipDataset(place, 4, array_type="numpy")
    return _result(dataset, [dataset.clip_counts, dataset.meta.features, dataset.meta.fps])


def gop_groups(path, frames):
    return [dataclasses.astuple(group) for group in ff.gop_groups([(path, frames)])]


def decode_groups(groups):
    groups = [ff.GopGroup(*each) for each in groups]
    (frames,) = ff.scatter(groups, ff.Decoder().decode_groups(groups))
    return np.asarray(frames.data)


def save_state(root, options, batches):
    """The state after so many batches of epoch 1, as JSON, and the samples that come after it."""
    loader = ff.LeRobotDataset(root, array_type="numpy", cameras=[]).to_dataloader(4, **options)
    loader.set_epoch(1)
    given = iter(loader)
    for _ in range(batches):
        next(given)
    return json.dumps(loader.state_dict()), [batch["index"].tolist() for batch in given]


def pictures(place, options=()):
    """Each item's picture, read alone, and how many came from the cache. A folder of videos gives frames."""
    options = {"array_type": "numpy", **dict(options)}
    is_clips = not (place / "meta").exists()
    dataset = ff.ClipDataset(place, 1, **options) if is_clips else ff.LeRobotDataset(place, **options)
    return [
        dataset[n]["video" if is_clips else "cam"] for n in range(len(dataset))
    ], dataset.counters.cache_hits
