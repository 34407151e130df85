"""The parts of lerobot that go behind the dataset to its folder. Each is served, or refused before training.

| Part                           | Reads                              | Here                              |
|--------------------------------|------------------------------------|-----------------------------------|
| RA-BC's sample weights         | scores/NAME.parquet                | Copied from remote storage        |
| SARM's stages                  | meta/temporal_proportions_*.json   | Copied from remote storage        |
| GR00T's relative actions       | Every row, through its own reader  | Given our reader, with no cameras |
| FineART-VLA's fitted tokenizer | data/chunk-*/file-*.parquet        | Only a local v3.0 folder has them |
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from framefeed.errors import BadValueError, MissingFileError
from framefeed.formats.lerobot.metadata import storage_of
from framefeed.formats.lerobot_base.storage import MetaFolderStorage
from framefeed.integrations.lerobot.patching import lerobot_module, replaced
from framefeed.storage.source import SourceFile

_SARM_HEADS = {"dual": ("sparse", "dense"), "dense_only": ("dense",)}
_RABC = "--sample_weighting.type=rabc"
_SARM = "--reward_model.type=sarm"
_FITTING = "--policy.auto_fit_fast_tokenizer=true"


def _goes_by_position(config: Any) -> str | None:
    """The flag, if any, that has lerobot look each sample up in one LeRobot dataset's list of episodes."""
    if config.sample_weighting is not None and config.sample_weighting.type == "rabc":
        return _RABC
    return _SARM if config.trainable_config.type == "sarm" else None


def refuse_without_folder(config: Any, name: str, noun: str) -> None:
    """For a source that is not a LeRobot dataset."""
    if flag := _goes_by_position(config) or (_FITTING if _fits_tokenizer(config) else None):
        raise BadValueError(
            f"{flag} reads the files of one LeRobot dataset, and {name} is {noun}.",
            remedy="Leave it out, or train on one such dataset with --dataset.root.",
        )


@contextmanager
def local_root(config: Any, meta: Any) -> Iterator[Path | str]:
    """The folder in which lerobot finds the files that this run needs: the dataset's own, or a stand-in."""
    if (flag := _goes_by_position(config)) and meta.episodes["episode_index"][-1] != len(meta.episodes) - 1:
        raise BadValueError(
            f"{meta.root} has gaps in its episode numbers, and {flag} looks episodes up by position.",
            remedy="Renumber them, or leave the flag out.",
        )
    storage = storage_of(meta)
    assert isinstance(storage, MetaFolderStorage)
    folder = storage.folder
    if _fits_tokenizer(config) and (
        folder.is_remote or not storage.layout.is_v3 or meta.storage_format != "lerobot"
    ):
        raise BadValueError(
            f"{_FITTING} reads the Parquet files of a local v3.0 dataset, which {folder.name} is not.",
            remedy="Set it to false, and name a fitted tokenizer with --policy.action_tokenizer_name.",
        )
    files = {}
    for path, flag, remedy in _needed_files(config):
        try:
            files[path] = folder.open(path)
        except MissingFileError:  # lerobot would look on the Hub, and download it into the dataset.
            name = f"{folder.name}/{path}"
            cause = f"{flag} needs {name}, which does not exist."
            raise MissingFileError(cause, kind="missing_file", file=name, remedy=remedy) from None
    if not (files and folder.is_remote):
        yield meta.root
        return
    with TemporaryDirectory(prefix="framefeed-train-") as stand_in:
        for path, source in files.items():
            Path(stand_in, path).parent.mkdir(exist_ok=True)
            with Path(stand_in, path).open("wb") as copy:
                shutil.copyfileobj(SourceFile(source), copy, 1 << 24)
        yield Path(stand_in)


@contextmanager
def rows_for_groot(
    config: Any, open_rows: Callable[[dict[str, list[int]]], Any], fps: float
) -> Iterator[None]:
    """`open_rows` takes windows in steps, and opens the dataset with no cameras."""
    policy = config.trainable_config
    if not (policy.type == "groot" and policy.use_relative_actions):
        yield
        return

    def reopen(*_: Any, delta_timestamps: dict[str, list[float]], **__: Any) -> Any:
        return open_rows({key: [round(s * fps) for s in times] for key, times in delta_timestamps.items()})

    with replaced(lerobot_module("policies.groot.processor_groot"), LeRobotDataset=reopen):
        yield


def _fits_tokenizer(config: Any) -> bool:
    policy = config.trainable_config
    names = ("auto_fit_fast_tokenizer", "enable_fast_action_loss", "recipe")
    return all(getattr(policy, name, None) for name in names)


def _needed_files(config: Any) -> Iterator[tuple[str, str, str]]:
    """Each one's path in the dataset, the flag that needs it, and how to get it."""
    if (weighting := config.sample_weighting) is not None and weighting.type == "rabc":
        name = weighting.score_name
        if not (name and weighting.signal_name) or name.startswith(".") or {"/", "\\"} & set(name):
            raise BadValueError(
                f"{_RABC} needs --sample_weighting.score_name, which names a file in the dataset's scores/ "
                "folder, and --sample_weighting.signal_name."
            )
        yield (
            f"scores/{name}.parquet",
            _RABC,
            "Make it with `lerobot-score`, or download it into that folder.",
        )
    if (model := config.trainable_config).type == "sarm":
        for head in _SARM_HEADS.get(model.annotation_mode, ()):
            flag = f"--reward_model.annotation_mode={model.annotation_mode}"
            yield f"meta/temporal_proportions_{head}.json", flag, "Annotate the dataset's subtasks first."
