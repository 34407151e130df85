"""From lerobot's `repo_id` and `root` to a folder."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from framefeed.errors import FramefeedError, MissingFileError, StorageError
from framefeed.storage.cache_home import hub_home
from framefeed.storage.formats import wrong_file, wrong_folder
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.source import Access, Folder
from framefeed.storage.urls import scheme_of

# lerobot reads the tag of its format. Older and untagged datasets are on their main branch.
_DEFAULT_REVISIONS = ("v3.0", "main")


def _lerobot_home() -> Path:
    return Path(os.environ.get("HF_LEROBOT_HOME") or hub_home() / "lerobot").expanduser()


def locate_dataset(
    repo_id: str | os.PathLike[str],
    root: str | os.PathLike[str] | None,
    subfolder: str | None,
    access: Access,
    revision: str | None = None,
    token: str | bool | None = None,
    repo_type: str = "dataset",
) -> Folder:
    """`root` if it is given; else `repo_id` as a URL or a folder, as lerobot's local copy, or on the Hub."""
    location = root or _default_root(repo_id, subfolder or "", revision, repo_type)
    if token is not None and scheme_of(os.fspath(location)) == "hf":
        access = replace(access, storage_options={**(access.storage_options or {}), "token": token})
    try:
        folder = open_folder(
            location,
            access,
            subfolder,
            revision=revision,
            default_revisions=_DEFAULT_REVISIONS,
            hub_caches=[_lerobot_home() / "hub"],
        )
    except StorageError as error:  # A relative path with one slash looks like an id on the Hub.
        if os.path.exists(path := os.fspath(root or repo_id)):
            _refuse_by_format(path, open_folder(path, access), access, type(error))
        raise
    try:
        folder.open("meta/info.json")
    except MissingFileError:  # If the format is unknown too, it is for the metadata to complain.
        _refuse_by_format(location, folder, access, MissingFileError)
    return folder


def _refuse_by_format(
    location: str | os.PathLike[str], folder: Folder, access: Access, raised: type[StorageError]
) -> None:
    wanted = "a LeRobot dataset"
    error = wrong_folder(folder, wanted, raised)
    with suppress(FramefeedError):
        error = error or wrong_file(open_source(location, access), wanted, raised)
    if error:
        raise error from None


def _default_root(repo_id: str | os.PathLike[str], subfolder: str, revision: str | None, kind: str) -> str:
    text = os.fspath(repo_id)
    if ":/" in text or os.path.isabs(text) or Path(text, subfolder, "meta").expanduser().is_dir():
        return text
    copy = _lerobot_home() / text
    has_copy = (copy / subfolder / "meta/info.json").is_file()
    if not isinstance(repo_id, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII):
        return str(copy) if has_copy else text
    # Nothing says which revision a local copy is of, so it cannot stand in for one that was asked for.
    if has_copy and kind == "dataset" and revision in (None, "", _DEFAULT_REVISIONS[0]):
        return str(copy)
    return f"hf://{kind}s/{text}"
