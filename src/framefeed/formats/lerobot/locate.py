"""From lerobot's `repo_id` and `root` to a folder. Where lerobot would download, the Hub is read in place."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from framefeed.arguments import of_kind, one_of
from framefeed.errors import BadTypeError, FramefeedError, MissingFileError, StorageError, warn_of
from framefeed.formats.lance.storage import LanceStorage, MetaTable, has_meta_table, is_lance
from framefeed.formats.lerobot.folder import FolderStorage
from framefeed.formats.lerobot_base.storage import GIVE_THE_FOLDER, MetaFolderStorage, read_info
from framefeed.storage.formats import wrong_file, wrong_folder
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.options import hub_constants
from framefeed.storage.source import Access, Folder
from framefeed.storage.urls import is_hub_id, scheme_of, shown

# lerobot reads the tag of its format. Older and untagged datasets are on their main branch.
_DEFAULT_REVISIONS = ("v3.0", "main")
# The Hub's library leaves this in any folder that it downloads into.
_DOWNLOAD_MARK = ".cache/huggingface/download"


def _lerobot_home() -> Path:
    return Path(os.environ.get("HF_LEROBOT_HOME") or Path(hub_constants().HF_HOME, "lerobot")).expanduser()


@dataclass(frozen=True)
class Address:
    """lerobot's arguments that say where a dataset is."""

    repo_id: str | os.PathLike[str]
    root: str | os.PathLike[str] | None = None
    revision: str | None = None
    force_cache_sync: bool = False
    repo_type: str = "dataset"
    token: str | bool | None = field(default=None, repr=False)
    subfolder: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.repo_id, str | os.PathLike):
            raise BadTypeError(
                f"repo_id must be one Hub id, path or URL, not {self.repo_id!r:.200}. "
                "With root=, any name does. To join datasets, use ff.Mixture."
            )
        of_kind("root", self.root, str | os.PathLike, "a path or a URL")
        of_kind("subfolder", self.subfolder, str | os.PathLike, "a path within the dataset's root")
        of_kind("revision", self.revision, str, 'a branch, tag or commit, such as "v3.0"')
        one_of("repo_type", self.repo_type, "dataset", "bucket")

    @property
    def label(self) -> str:
        return shown(os.fspath(self.repo_id))

    @property
    def hub_url(self) -> str | None:
        """None unless `repo_id` can be an id on the Hub. A relative path with one slash looks like one."""
        is_id = isinstance(self.repo_id, str) and is_hub_id(self.repo_id)
        return f"hf://{self.repo_type}s/{self.repo_id}" if is_id else None

    def folder(self, access: Access) -> Folder:
        """`root` if it has a dataset; else `repo_id` as a URL, a folder, lerobot's copy, or on the Hub."""
        if self.root:
            return self._open_root(os.fspath(self.root), access)
        text = os.fspath(self.repo_id)
        if ":/" in text or os.path.isabs(text) or os.path.isdir(self._path_in(text, "meta")):
            return self._open(text, access)
        copy = str(_lerobot_home() / text)
        has_copy = self._holds_dataset(copy)
        if not self.hub_url:
            return self._open(copy if has_copy else text, access)
        # Nothing says which revision a local copy is of, so it cannot stand in for one that was asked for.
        is_default = self.repo_type == "dataset" and self.revision in (None, "", _DEFAULT_REVISIONS[0])
        if not (has_copy and is_default):
            return self._open(self.hub_url, access)
        if self.force_cache_sync:
            return self._hub_in_place_of(copy, access)
        if os.path.exists(Path(copy, _DOWNLOAD_MARK)):
            # lerobot once downloaded every revision into this one folder.
            hub = self._hub_if_reachable(f"{copy} is a download that may be out of date", access)
            return hub or self._open(copy, access)
        return self._open(copy, access)

    def is_download(self, folder: Folder) -> bool:
        """Whether it is a `root` into which some of the Hub's files were downloaded, if not all."""
        if not self.root or not self.hub_url or folder.is_remote:
            return False
        root = os.path.expanduser(self.root)
        is_root = folder.name == os.path.abspath(self._path_in(root))
        return is_root and os.path.exists(Path(root, _DOWNLOAD_MARK))

    def hub_for_partial_download(self, lacking: str, access: Access) -> Folder | None:
        """The Hub's folder, in place of a download that lacks a file. None if it cannot be reached."""
        cause = f"{lacking} was not downloaded"
        if hub := self._hub_if_reachable(cause, access):
            _warn_of_the_hub(cause, hub)
        return hub

    def _open_root(self, root: str, access: Access) -> Folder:
        if not self.hub_url or ":/" in root or os.path.isfile(os.path.expanduser(root)):
            return self._open(root, access)
        if self._holds_dataset(root):
            return self._hub_in_place_of(root, access) if self.force_cache_sync else self._open(root, access)
        local = self._open(root, access)  # Data of another format is refused here.
        with suppress(MissingFileError):  # So is a folder that may not be read.
            local.open("meta/info.json")
        name = f"{local.name}/meta/info.json"
        try:
            hub = self._on_the_hub(access)
        except StorageError as error:
            cause = f"{name} does not exist, and the Hub cannot give the dataset either: {error.cause}"
            remedy = f"{GIVE_THE_FOLDER} Or, for the Hub: {error.remedy}" if error.remedy else GIVE_THE_FOLDER
            raise MissingFileError(cause, kind="missing_file", file=name, remedy=remedy) from None
        _warn_of_the_hub(f"{local.name} holds no dataset", hub)
        return hub

    def _hub_in_place_of(self, copy: str, access: Access) -> Folder:
        try:
            return self._on_the_hub(access)
        except StorageError as error:
            error.remedy = (
                f"{error.remedy or ''} To read {copy} as it is, leave force_cache_sync out.".strip()
            )
            raise

    def _hub_if_reachable(self, doubt: str, access: Access) -> Folder | None:
        try:
            return self._on_the_hub(access)
        except StorageError as error:
            cause = f"{doubt}. The copy is read as it is, since the Hub's cannot be: {error.cause}"
            warn_of(StorageError(cause, kind="local_copy"), stacklevel=4)
            return None

    def _on_the_hub(self, access: Access) -> Folder:
        assert self.hub_url
        folder = self._open(self.hub_url, access)
        folder.open("meta/info.json")
        return folder

    def _path_in(self, root: str, relative: str = "") -> str:
        return os.path.expanduser(f"{root}/{os.fspath(self.subfolder or '')}/{relative}")

    def _holds_dataset(self, root: str) -> bool:
        return os.path.isfile(self._path_in(root, "meta/info.json"))

    def _open(self, location: str, access: Access) -> Folder:
        if self.token is not None and scheme_of(location) == "hf":
            access = replace(access, storage_options={**(access.storage_options or {}), "token": self.token})
        try:
            folder = open_folder(
                location,
                access,
                None if self.subfolder is None else os.fspath(self.subfolder),
                revision=self.revision,
                default_revisions=_DEFAULT_REVISIONS,
                hub_caches=[_lerobot_home() / "hub"] if scheme_of(location) == "hf" else (),
                must_be_current=bool(self.force_cache_sync),
            )
        except StorageError as error:
            if not self.root and location == self.hub_url:
                self._explain_as_path(error, access)
            raise
        try:
            folder.open("meta/info.json")
        except MissingFileError:  # If the format is unknown too, it is for the metadata to complain.
            if not has_meta_table(folder):
                _refuse_by_format(location, folder, access, MissingFileError)
        return folder

    def _explain_as_path(self, error: StorageError, access: Access) -> None:
        """What the Hub does not know may have been meant as a path."""
        if os.path.exists(path := os.fspath(self.repo_id)):
            _refuse_by_format(path, open_folder(path, access), access, type(error))
        if os.path.isdir(os.path.dirname(path)):
            as_path = f"As a path, {os.path.abspath(self._path_in(path, 'meta'))} does not exist either."
            error.remedy = f"{error.remedy or ''} {as_path}".strip()


def open_storage(folder: Folder, access: Access) -> MetaFolderStorage:
    """The dataset in this folder, whether files or Lance tables hold its rows and videos."""
    try:
        info = read_info(folder)
    except MissingFileError:
        if not has_meta_table(folder):
            raise
        folder = MetaTable(folder, access)
        return LanceStorage(folder, read_info(folder), access)
    return LanceStorage(folder, info, access) if is_lance(folder, info) else FolderStorage(folder, info)


def _warn_of_the_hub(cause: str, hub: Folder) -> None:
    remedy = "Nothing is downloaded. Correct root= to read a local copy, or leave it out."
    warn_of(StorageError(f"{cause}, so {hub.name} is read.", kind="local_copy", remedy=remedy), stacklevel=5)


def _refuse_by_format(location: str, folder: Folder, access: Access, raised: type[StorageError]) -> None:
    wanted = "a LeRobot dataset"
    error = wrong_folder(folder, wanted, raised)
    with suppress(FramefeedError):
        error = error or wrong_file(open_source(location, access), wanted, raised)
    if error:
        raise error from None
