"""What must not change between releases, observed through public names so that it runs on any of them.

A probe returns its observations by label. Two releases agree if the later one has each observation of the
earlier one, with the same value. The later one may have more.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import io
import json
import os
import warnings
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np

import framefeed as ff

TOP, WRIST, STILL, DEPTH = (f"observation.images.{name}" for name in ("top", "wrist", "still", "depth"))
FEATURES = {"observation.state": "/joint_states.position", "action": ["/joint_states.velocity"]}


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def plain(value):
    """The value as JSON would hold it, with its types, the order of its keys, and a digest of each array."""
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "is_contiguous"):
        array, kind = np.asarray(value), type(value).__module__
        content = array.tolist() if array.size <= 8 else digest(array.tobytes())
        return f"{kind} {array.dtype} {array.shape} {'C' * array.flags.c_contiguous} {content}"
    if dataclasses.is_dataclass(value):
        return plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        return {"keys": [str(key) for key in value]} | {f"[{key}]": plain(value[key]) for key in value}
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *map(plain, value)]
    if isinstance(value, BaseException):
        return error_facts(value)
    return repr(value)


def differences(earlier, later, where=""):
    """Each place at which `later` lacks or changes an observation of `earlier`."""
    if isinstance(earlier, list) and isinstance(later, list) and len(earlier) == len(later):
        earlier, later = dict(enumerate(earlier)), dict(enumerate(later))
    if isinstance(earlier, dict) and isinstance(later, dict):
        pairs = ((each, later.get(key, "<absent>"), f"{where}/{key}") for key, each in earlier.items())
        return [difference for pair in pairs for difference in differences(*pair)]
    return [] if earlier == later else [f"{where}: {earlier} became {later}"]


def observe(probe, *arguments):
    """Runs a probe. Loaders decode in this process unless the probe says otherwise."""
    with mock.patch.dict(os.environ, FRAMEFEED_HELPERS="0"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = probe(*arguments)
    assert seen, "The probe observed nothing."
    return seen | {
        "warnings": sorted({str(w.message.fault.kind) for w in caught if hasattr(w.message, "fault")})
    }


# The sources. Each takes the folder that `write_sources` filled, and the options that every dataset takes.


def _lerobot(name, **fixed):
    def opened(root, window=None, **options):
        steps = window and {TOP: window, "action": range(-1, 4)}
        return ff.LeRobotDataset(root / name, delta_steps=steps, **fixed, **options)

    return opened


def _paimon(root, window=None, **options):
    steps = window and {TOP: window, "action": range(-1, 4)}
    return ff.PaimonDataset(root / "warehouse/default.db/set", delta_steps=steps, **options)


def _recordings(root, window=None, **options):
    features = FEATURES | {"gripper": ff.Latest("/gripper_cmd.data")}
    return ff.RecordingDataset(
        [root / "bag", root / "other_bag"],
        15,
        {TOP: "/camera/front"},
        features,
        delta_steps=window and {TOP: window, "action": range(-1, 4)},
        task=ff.Latest("/instruction.data"),
        **options,
    )


def _clips(root, window=None, **options):
    return ff.ClipDataset(root / "clips", *((3, 2) if window else (1, 1)), step=2, **options)


def _selection(root, **options):
    return _lerobot("v3.0", episodes=[2, 0])(root, **options).select([*range(36, 3, -2), 5, 5, 0])


def _mixed(datasets, window=None, array_type="numpy", **options):
    sources = [each(array_type=array_type) for each in datasets]
    return ff.Mixture(sources, delta_steps=window and {TOP: window, "action": range(-1, 4)}, **options)


def _weighted(root, **options):
    sources = [
        lambda **own: _lerobot("v3.0")(root, **own),
        lambda **own: ff.LeRobotDataset(root / "wide", cameras=["top"], **own),
        lambda **own: _recordings(root, **own),
    ]
    return _mixed(sources, weights=[3, 1, 2], rename=[None, {"top": TOP}, None], samples=45, **options)


def _nested(root, **options):
    def inner(**own):
        return ff.Mixture([_lerobot("v2.1")(root, **own), _recordings(root, **own)], size_power=0.5)

    return _mixed([inner, lambda **own: _selection(root, **own)], **options)


def _from_file(root, window=None, **options):
    steps = {"delta_steps": {TOP: window, "action": range(-1, 4)}} if window else {}
    return ff.Mixture.from_file(root / "mix.toml", **steps, **options)


SOURCES = {
    "v3.0": _lerobot("v3.0"),
    "v2.1": _lerobot("v2.1"),
    "images": _lerobot("images"),
    "depth": _lerobot("depth"),
    "depth v2.1": _lerobot("depth v2.1", depth_output_unit="m"),
    "renamed": _lerobot("v3.0", cameras={"hand": WRIST, TOP: TOP}, frames_by="position"),
    "recordings": _recordings,
    "clips": _clips,
    "selection": _selection,
    "weighted": _weighted,
    "nested": _nested,
    "mix.toml": _from_file,
}
TABLES = {"lance": _lerobot("lance"), "paimon": _paimon}


def opened(root, source, **options):
    return (SOURCES | TABLES)[source](Path(root), **{"array_type": "numpy"} | options)


def _some(dataset):
    return dataset.__getitems__([len(dataset) - 1, 0, 7, 8, 7, len(dataset) // 2])


def items(root, source):
    """Keys and their order, types and values, with and without windows, one at a time and in batches."""
    single, windowed = opened(root, source), opened(root, source, window=[-2, 0, 1])
    return {
        "length": len(single),
        "one": plain(single[3]),
        "last": plain(windowed[-1]),
        "every window": plain(windowed.__getitems__(range(len(windowed)))),
        "window of one": plain(opened(root, source, window=[0])[1]),
        "batches": plain(list(islice(windowed.to_dataloader(5, shuffle=True), 2))),
    }


def tensors(root, source):
    dataset = opened(root, source, window=[-1, 0], array_type="torch")
    return {"item": plain(dataset[2]), "batch": plain(next(iter(dataset.to_dataloader(3, shuffle=True))))}


LOOKS = {
    "float": {},
    "uint8": {"return_uint8": True},
    "smaller": {"image_size": (24, 40)},
    "larger uint8": {"image_size": (80, 100), "return_uint8": True},
    "letterbox": {"image_size": (48, 48), "letterbox": True},
    "top left": {"image_size": (48, 48), "letterbox": "top_left", "return_uint8": True},
    "channels last": {"channels_last": True, "return_uint8": True},
}


def pixels(root, source):
    seen = {}
    for name, look in LOOKS.items():
        dataset = opened(root, source, **look)
        seen[name] = {"items": plain(_some(dataset)), "features": plain(dataset.meta.features)}
    cached = opened(root, source, image_size=(24, 40), cache="4MiB")
    return seen | {"cached": plain([_some(cached), _some(cached)])}


def _augments():
    colour = {"brightness": 0.3, "contrast": 0.4, "saturation": 0.5, "hue": 0.08, "sharpness": 0.5}
    geometry = {"crop_scale": (0.5, 1), "crop_ratio": (0.8, 1.2), "rotate_degrees": 8, "translate": 0.1}
    return ff.Augment(**colour, **geometry), ff.Augment(crop_scale=0.8, hue=0.1, share_cameras=True)


def draws(root, source):
    """Augmented pictures, by epoch, seed and rank, and for a sample that comes twice."""
    full, shared = _augments()
    dataset, seen = opened(root, source, augment=full, window=[-1, 0], return_uint8=True), {}
    for epoch in (0, 3):
        dataset.set_epoch(epoch)
        seen[f"epoch {epoch}"] = plain(_some(dataset))
    dataset.set_epoch(0)  # A loader starts at the dataset's epoch, which it did not in the release.
    for name, options in {
        "rank 1": {"shuffle": True, "seed": 5, "rank": 1, "world_size": 2},
        "twice": {"sampler": [4, 4, 9, 4]},
        "blocks": {"shuffle": "blocks", "block_size": 4, "pool_blocks": 2},
    }.items():
        loader = dataset.to_dataloader(4, **options)
        seen[name] = plain([next(iter(loader)) for _ in range(2)])
    for name, options in {
        "shared": {"augment": shared, "image_size": (32, 32)},
        "letterbox": {"augment": full, "image_size": (48, 48), "letterbox": True},
        "lerobot": {"augment": ff.Augment.lerobot()},
        "evaluation": {"augment": full.for_evaluation()},
        "by camera": {"augment": dict.fromkeys(dataset.meta.camera_keys[-1:], shared)},
    }.items():
        seen[name] = plain(_some(opened(root, source, **options)))
    return seen


def lossless_draws(root):
    """Augmented PNG files, which no codec's or scaler's version can change."""
    seen = {}
    for name, augment in zip(("full", "shared", "lerobot"), (*_augments(), ff.Augment.lerobot())):
        loader = opened(root, "images", augment=augment, cameras=[TOP]).to_dataloader(10, True, seed=2)
        seen[name] = [digest(next(iter(loader))[TOP].tobytes()) for _ in range(3)]
    return seen


def _order(batches):
    """The samples of each batch, as a short text: the first batch, and a digest of them all."""
    keys = ("dataset_index", "index", "video_index", "frame_indices")
    numbers = [[np.ravel(batch[key]).tolist() for key in keys if key in batch] for batch in batches]
    return f"{len(numbers)} batches from {numbers[0][-1]}: {digest(repr(numbers).encode())}"


def orders(root, source):
    """The samples of each batch, and the states that a loader saves."""
    dataset, seen = opened(root, source, image_size=(8, 8), cache="4MiB", return_uint8=True), {}
    blocks = {"shuffle": "blocks", "block_size": 4, "pool_blocks": 3, "seed": 1}
    weights = {"weights": np.arange(len(dataset)) % 4}
    for name, options in {
        "plain": {},
        "shuffled": {"shuffle": True, "seed": 7, "drop_last": True},
        "weighted": weights,
        "blocks": blocks,
        "weighted blocks": weights | blocks,
        "sampler": {"sampler": list(range(len(dataset)))[:0:-1], "shard_sampler": True},
    }.items():
        if "weights" in options and isinstance(dataset, ff.Mixture):
            continue  # A mixture that draws by weight refuses them.
        loader = dataset.to_dataloader(7, **options)
        seen[name] = [_order(loader) for _ in range(2)]
        seen[f"{name}, rank 1 of 3"] = _order(dataset.to_dataloader(4, rank=1, world_size=3, **options))
        before = dataset.to_dataloader(3, rank=0, world_size=2, **options)
        before.set_epoch(4)
        list(islice(before, 2))
        after = dataset.to_dataloader(2, rank=2, world_size=3, **options)
        after.load_state_dict(before.state_dict())
        batches = iter(after)
        first = next(batches)
        seen[f"{name}, resumed"] = [json.dumps(after.state_dict()), _order([first, *batches])]
    return seen


def through_helpers(root, source):
    del os.environ["FRAMEFEED_HELPERS"]
    dataset = opened(root, source, augment=_augments()[0], window=[-1, 0], decode_parallelism=1)
    with dataset.to_dataloader(8, shuffle=True, seed=3) as loader:
        return {"batches": plain([list(loader) for _ in range(2)])}


META_NAMES = """
    features names shapes camera_keys video_keys image_keys depth_keys fps total_frames total_episodes stats
    stats_by_source repo_id root revision robot_type storage_format chunks_size data_path video_path
    total_tasks has_language_columns url_root modality_keys data_files_size_in_mb video_files_size_in_mb
    repo_type subfolder
"""
DATASET_NAMES = """
    fps features num_frames num_episodes episodes repo_id root revision tolerance_s frames_by delta_timestamps
    delta_steps depth_output_unit image_transforms absolute_to_relative_idx clock gaps spans tasks videos
    clip_counts left_out weights cumulative_sizes tag_name
"""


def _attributes(owner, names):
    return {name: plain(getattr(owner, name)) for name in names.split() if hasattr(owner, name)}


def meta(root, source):
    dataset = opened(root, source, window=[-1, 0])
    described = dataset.meta
    seen = _attributes(described, META_NAMES)
    if hasattr(described, "episodes"):
        columns = ("episode_index", "length", "dataset_from_index", "dataset_to_index")
        seen["episodes"] = {name: plain(described.episodes[name]) for name in columns}
    if isinstance(dataset, ff.LeRobotDataset):
        seen["episode rows"] = plain(list(described.episodes))
        seen["tasks"] = plain([list(described.tasks.index), described.get_task_index("put it down")])
        seen["info"] = plain(described.info.to_dict())
        seen["long episodes"] = described.filter_episodes(lambda row: row["length"] > 15)
    return seen


def statistics(root, source):
    dataset = opened(root, source, window=[-1, 0])
    part = dataset.select(range(1, len(dataset), 3))
    return {"whole": plain(dataset.compute_stats()), "part": plain(part.compute_stats())}


def attributes(root, source):
    dataset = opened(root, source, window=[-1, 0])
    seen = {"whole": _attributes(dataset, DATASET_NAMES)}
    seen["part"] = _attributes(dataset.select(slice(2, 9)), DATASET_NAMES)
    seen["classes"] = [name for name in CLASSES if isinstance(dataset, getattr(ff, name))]
    seen["sources"] = [len(each) for each in getattr(dataset, "datasets", [])]
    seen["sum"] = plain(_some(dataset + dataset))
    if isinstance(dataset, ff.LeRobotDataset):
        seen["raw item"] = plain(dataset.get_raw_item(4))
        seen["column"] = plain(dataset.select_columns("action")[2:5])
    return seen


SOURCE_PROBES = [items, pixels, draws, orders, meta, statistics, attributes]

CLASSES = ("LeRobotDataset", "PaimonDataset", "RecordingDataset", "ClipDataset", "Mixture")
_EVERY_DATASET = "select compute_stats to_dataloader set_epoch set_image_transforms clear_image_transforms"
CALLS = {
    "LeRobotDataset": f"{_EVERY_DATASET} get_raw_item select_columns",
    "PaimonDataset": _EVERY_DATASET,
    "RecordingDataset": _EVERY_DATASET,
    "ClipDataset": _EVERY_DATASET,
    "Mixture": f"{_EVERY_DATASET} from_file",
    "LeRobotDatasetMetadata": "filter_episodes get_data_file_path get_video_file_path get_task_index",
    "Video": "frames_at_indices frames_at_times",
    "Episode": "timestamps frames frames_at_indices video",
    "Decoder": "decode_groups close",
    "Augment": "lerobot for_evaluation",
    **dict.fromkeys(("ByteSpan", "Frames", "GopGroup", "Latest", "check", "gop_groups", "scatter"), ""),
}


def signatures():
    """Each argument's default, and the position of each that may be given by position."""
    seen = dict.fromkeys(ff.__all__, "exported")
    for name, methods in CALLS.items():
        owner = getattr(ff, name)
        for label, call in [(name, owner), *((f"{name}.{m}", getattr(owner, m)) for m in methods.split())]:
            seen[f"{label}()"] = arguments = {}
            for position, each in enumerate(inspect.signature(call).parameters.values()):
                if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                    arguments[each.name] = (
                        "a function" if inspect.isfunction(each.default) else repr(each.default)
                    )
                if each.kind == each.POSITIONAL_OR_KEYWORD:
                    arguments[f"position {position}"] = each.name
    return seen


def error_facts(error):
    """What a program can match on: the classes, the kind, the episode, the camera and the file's name."""
    classes = [each.__name__ for each in type(error).__mro__[:-3]]
    kind, episode, camera, file = (getattr(error, key, None) for key in ("kind", "episode", "camera", "file"))
    return (
        f"{'/'.join(classes)} kind={kind} episode={episode} camera={camera} file={file and Path(file).name}"
    )


def _bad_calls(root):
    def lerobot(name="v3.0", **options):
        return ff.LeRobotDataset(root / name, array_type="numpy", **options)

    def recording(name="bag", fps=15, **options):
        return ff.RecordingDataset(root / name, fps, array_type="numpy", **options)

    def clips(name="clips", **options):
        return ff.ClipDataset(root / name, array_type="numpy", **options)

    def resumed(**options):
        state = lerobot().to_dataloader(4, True).state_dict()
        lerobot().to_dataloader(4, shuffle=True, seed=1).load_state_dict(state | options)

    calls = {
        "lerobot: absent": lambda: lerobot("absent"),
        "lerobot: a recording": lambda: lerobot("bag"),
        "lerobot: broken info.json": lambda: lerobot("bad/info"),
        "lerobot: missing video": lambda: lerobot("bad/missing video")[40],
        "lerobot: missing rows": lambda: lerobot("bad/missing rows")[40],
        "lerobot: damaged rows": lambda: lerobot("bad/damaged rows")[40],
        "lerobot: not a video": lambda: lerobot("bad/not a video")[40],
        "lerobot: short video": lambda: lerobot("bad/short video")[49],
        "lerobot: narrow column": lambda: lerobot("bad/narrow column")[40],
        "lerobot: unknown camera": lambda: lerobot(cameras=["absent"]),
        "lerobot: unknown episode": lambda: lerobot(episodes=[9]),
        "lerobot: window between rows": lambda: lerobot(delta_timestamps={"action": [0.01]}),
        "lerobot: frames_by": lambda: lerobot(frames_by="luck"),
        "lerobot: no modality.json": lambda: lerobot(modality_keys=["state.arm"]),
        "recording: absent": lambda: recording("absent.mcap"),
        "recording: a video": lambda: recording("clips/a.mp4"),
        "recording: fps": lambda: recording(fps=0),
        "recording: clock": lambda: recording(clock="sundial"),
        "recording: unknown camera": lambda: recording(cameras=["/absent"]),
        "recording: unknown topic": lambda: recording(features={"x": "/absent.data"}),
        "recording: unknown field": lambda: recording(features={"x": "/joint_states.absent"}),
        "recording: missing split": lambda: recording("bad/bag"),
        "clips: absent": lambda: clips("absent"),
        "clips: no videos": lambda: clips("bag"),
        "clips: too short": lambda: clips(clip_len=500),
        "clips: stride": lambda: clips(stride=0),
        "clips: not a video": lambda: clips("bad/not a video"),
        "mixture: empty": lambda: ff.Mixture([]),
        "mixture: not a dataset": lambda: ff.Mixture([lerobot(), [1, 2]]),
        "mixture: too few weights": lambda: ff.Mixture([lerobot(), lerobot()], [1]),
        "mixture: negative weight": lambda: ff.Mixture([lerobot(), lerobot()], [1, -1]),
        "mixture: sizes": lambda: ff.Mixture([lerobot(), lerobot(image_size=(8, 8))]),
        "mixture: unknown rename": lambda: ff.Mixture([lerobot()], rename=[{"absent": "x"}]),
        "mixture: absent file": lambda: ff.Mixture.from_file(root / "absent.toml"),
        **{
            f"mixture: {path.name}": lambda path=path: ff.Mixture.from_file(path, array_type="numpy")
            for path in sorted(root.glob("bad/*.toml"))
        },
        "loader: batch_size": lambda: lerobot().to_dataloader(0),
        "loader: shuffle": lambda: lerobot().to_dataloader(2, "often"),
        "loader: sampler and shuffle": lambda: lerobot().to_dataloader(2, True, sampler=[1]),
        "loader: too few weights": lambda: lerobot().to_dataloader(2, weights=[1, 2]),
        "loader: rank": lambda: next(iter(lerobot().to_dataloader(2, rank=2, world_size=2))),
        "loader: state of another seed": resumed,
        "loader: state of a later version": lambda: resumed(version=99),
        "video: absent": lambda: ff.Video(root / "absent.mp4"),
        "video: a table": lambda: ff.Video(root / "v3.0/meta/tasks.parquet"),
        "video: past the end": lambda: ff.Video(root / "clips/a.mp4").frames_at_indices([500]),
        "video: no frame then": lambda: ff.Video(root / "clips/a.mp4").frames_at_times([99.0]),
        "augment: range": lambda: ff.Augment(crop_scale=(1, 0.5)),
        "check: absent": lambda: ff.check(root / "absent"),
    }
    for name, dataset in (("lerobot", lerobot), ("recording", recording), ("clips", clips)):
        calls |= {
            f"{name}: past the end": lambda dataset=dataset: dataset()[500],
            f"{name}: a text index": lambda dataset=dataset: dataset()["one"],
            f"{name}: empty selection": lambda dataset=dataset: dataset().select([]),
            f"{name}: selection past the end": lambda dataset=dataset: dataset().select([500]),
        }
        for option, value in {
            "image_size": (0, 5),
            "letterbox": True,
            "augment": "strong",
            "cache": "plenty",
            "cache_dir": 5,
            "delta_steps": {"absent": [0]},
            "image_transforms": 5,
            "decode_parallelism": 0,
            "channels_last": "yes",
            "hardware_decode": "maybe",
        }.items():
            calls[f"{name}: {option}"] = lambda dataset=dataset, given={option: value}: dataset(**given)
    return calls


def errors(root):
    seen = {}
    for name, call in _bad_calls(Path(root)).items():
        try:
            call()
        except Exception as error:
            seen[name] = error_facts(error)
        else:
            seen[name] = "no error"
    return seen


def commands(root, path):
    """The exit status and the JSON of `info` and `check`, byte for byte."""
    from framefeed.cli.app import main

    seen = {}
    for command in ("info", "check", "check --decode"):
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
            status = main([*command.split(), "--json", os.path.join(root, path)])
        text = output.getvalue()
        seen[command] = {"status": status, "json": text and json.loads(text), "bytes": digest(text.encode())}
    return seen
