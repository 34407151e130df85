"""From lerobot's `repo_id` and `root` to a folder."""

import os
from pathlib import Path

from framefeed.storage.locations import open_folder
from framefeed.storage.source import Access, Folder


def _lerobot_home() -> Path:
    hub_home = os.environ.get("HF_HOME") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    return Path(os.environ.get("HF_LEROBOT_HOME") or Path(hub_home, "lerobot")).expanduser()


def locate_dataset(
    repo_id: str, root: str | os.PathLike[str] | None, subfolder: str | None, access: Access
) -> Folder:
    """`root` if it is given; else `repo_id` if it is a dataset's folder; else lerobot's local copy."""
    if not root:
        is_path = os.path.isabs(repo_id) or Path(repo_id).expanduser().joinpath("meta").is_dir()
        root = repo_id if is_path else _lerobot_home() / repo_id
    return open_folder(f"{os.fspath(root)}/{subfolder}" if subfolder else root, access)
