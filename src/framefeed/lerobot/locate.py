"""From lerobot's `repo_id` and `root` to a folder."""

import os
import re
from dataclasses import replace
from pathlib import Path

from framefeed.errors import StorageError
from framefeed.storage.cache_home import hub_home
from framefeed.storage.formats import wrong_path
from framefeed.storage.locations import open_folder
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
        return open_folder(
            location,
            access,
            subfolder,
            revision=revision,
            default_revisions=_DEFAULT_REVISIONS,
            hub_caches=[_lerobot_home() / "hub"],
        )
    except StorageError as error:  # A relative path with one slash looks like an id on the Hub.
        if other := wrong_path(root or repo_id, "a LeRobot dataset", type(error)):
            raise other from error
        raise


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
