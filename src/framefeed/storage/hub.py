"""hf://: datasets and buckets on the Hugging Face Hub, read in place or from its cache on disk."""

import json
import re
import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from framefeed.errors import AccessDeniedError, BadValueError, MissingFileError, StorageError, warn_of
from framefeed.storage.local import LocalFolder
from framefeed.storage.options import RemoteOptions, hub_constants, remote_options
from framefeed.storage.remote import ObjectInfo, RemoteFolder, RemoteObject
from framefeed.storage.retry import Response, refusal, retried
from framefeed.storage.source import Access, Folder, Source, ignoring_os_errors
from framefeed.storage.stored import PrivateFormat
from framefeed.storage.urls import shown
from framefeed.storage.web import MAX_PAGE_BYTES, Link, LinkedObject, follow, header_line, resolved

# The Hub signs a link for an hour.
LINKS = PrivateFormat("hub/v1", ".link", max_age_s=3600)
FILE_INFOS = PrivateFormat("hub/v1", ".file", max_age_s=30 * 86400)
MAX_PAGES = 1000
_RETRIES_BEFORE_A_DOWNLOAD = 1
_REMEDY = (
    "The Hub says the same of one that does not exist, so check the name. If it is private or gated, "
    "accept its terms, and pass token=, set HF_TOKEN or run `hf auth login`."
)
_COMMIT = re.compile("[0-9a-f]{40}")
_URL = re.compile(
    r"hf://(datasets|buckets)/(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(.*))?",
    re.ASCII | re.IGNORECASE | re.DOTALL,
)


class HubPath(NamedTuple):
    kind: str
    repo: str
    revision: str | None
    path: str


def parse_hub_url(url: str) -> HubPath:
    found = _URL.fullmatch(url)
    if not found or ".." in url.split("/"):
        raise BadValueError(
            f"{shown(url)} is not of the form hf://datasets/OWNER/NAME[@REVISION]/PATH or "
            "hf://buckets/OWNER/NAME/PATH. Check it."
        )
    return HubPath(found[1].lower(), found[2], found[3] and unquote(found[3]), (found[4] or "").strip("/"))


def _segment(text: str, safe: str = "") -> str:
    return quote(text, safe, errors="backslashreplace")


class _Hub:
    """An endpoint and a way to log in. Pickles."""

    def __init__(self, name: str, options: RemoteOptions) -> None:
        options.only(name, "token", "endpoint")
        self.options = options
        self._name = name
        constants = hub_constants()
        endpoint = options.service.get("endpoint") or constants.ENDPOINT
        self.endpoint = str(endpoint or "https://huggingface.co").rstrip("/")
        self._sends_stored_token = not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN

    def link(self, path: str) -> Link:
        """The stored token is looked up each time, since the Hub's library renews it."""
        token = self.options.service.get("token")
        if token is True or (token is None and self._sends_stored_token):
            from huggingface_hub import get_token

            is_required, token = token, get_token()
            if is_required and not token:
                raise AccessDeniedError(f"{self._name}: token=True, but none is stored. Run `hf auth login`.")
        return Link(self.endpoint + path, (header_line("Authorization", f"Bearer {token}"),) if token else ())

    def get(self, link: Link) -> Response:
        once = partial(follow, link, [], MAX_PAGE_BYTES, self.options.timeout_s)
        try:
            return retried(self._name, self.options, lambda _: once()[0])
        except StorageError as error:
            error.remedy = f"{error.remedy} To read a downloaded copy alone, set HF_HUB_OFFLINE=1."
            raise

    def commit(self, repo: str, revisions: Sequence[str]) -> str:
        """That of the first of these revisions that exists."""
        for revision in revisions:
            if _COMMIT.fullmatch(revision):
                return revision
            response = self.get(self.link(f"/api/datasets/{repo}/revision/{_segment(revision)}?expand=sha"))
            if response.headers.get("x-error-code") == "RevisionNotFound":
                continue
            if not response.ok:
                raise refusal(self._name, response, _REMEDY)
            with suppress(ValueError, LookupError, TypeError):
                if _COMMIT.fullmatch(commit := json.loads(bytes(response.body))["sha"]):
                    return str(commit)
            raise self._not_a_hub()
        raise MissingFileError(
            f"{self._name} has no revision {revisions[-1]!r}. Pass a branch, tag or commit."
        )

    def files(self, path: str, *, one_page: bool = False, recursive: bool = True) -> list[str]:
        link, found = self.link(f"{path.rstrip('/')}?recursive={str(recursive).lower()}"), list[str]()
        for _ in range(MAX_PAGES):
            response = self.get(link)
            if response.status == 404 and not found:
                return []
            if not response.ok:
                raise refusal(self._name, response, _REMEDY)
            following = re.search(r'<([^>]*)>[^,]*\brel="?next', response.headers.get("link", ""))
            try:
                entries: Any = json.loads(bytes(response.body))
                found += [str(entry["path"]) for entry in entries if entry["type"] == "file"]
                found += [f"{each['path']}/" for each in entries if each["type"] != "file" and not recursive]
                if one_page or not following:
                    return found
                link = link.to(following[1])
            except (ValueError, LookupError, TypeError):
                break
        raise self._not_a_hub()

    def _not_a_hub(self) -> StorageError:
        return StorageError(
            f"{self._name}: {shown(self.endpoint)} does not answer as a Hub. Check HF_ENDPOINT."
        )


class _HubObject(LinkedObject):
    """The Hub limits the rate of these look-ups, but not of reads from the link that one gives.

    So links are shared by all the processes that have the same token, and what a commit holds is kept.
    """

    def __init__(self, hub: _Hub, name: str, path: str, open_id: str, uses_cached_info: bool) -> None:
        """`open_id` is empty for a commit's file. For a bucket, it keeps links to one opened folder."""
        super().__init__(name, shown(hub.endpoint) + path, hub.options, _REMEDY)
        self._hub, self._path, self._open_id, self._uses_cached_info = hub, path, open_id, uses_cached_info

    def _entry(self, stored: PrivateFormat, resolver: Link) -> AbstractContextManager[Any]:
        return stored.entry(ascii((resolver.url, resolver.headers, self._open_id)), self.options.timeout_s)

    def _get_with_new_link(self, begin: int, end: int, stale_link: object) -> Response:
        resolver = self._hub.link(self._path)
        with self._entry(LINKS, resolver) as (stored, store):
            if stored == 404:
                return Response(404)
            link: Link | Response | None = resolver.to(stored) if isinstance(stored, str) else None
            if is_new := link in (None, stale_link):
                link = resolved(resolver, self.options.timeout_s)
                if isinstance(link, Link):
                    store(link.url)
                elif link.headers.get("x-error-code") == "EntryNotFound" and not self._open_id:
                    store(404)  # A commit never gains a file.
        assert link is not None
        response = self._get_at(link, begin, end)
        is_final = is_new or response.ok or response.status in (416, 429)
        return response if is_final else response._replace(stale_link=link)

    def cached_info(self) -> ObjectInfo | None:
        if self._uses_cached_info and not self._open_id:
            with self._entry(FILE_INFOS, self._hub.link(self._path)) as (stored, _), suppress(TypeError):
                return ObjectInfo(*stored)
        return None

    def cache_info(self, info: ObjectInfo | None) -> None:
        if not self._open_id:
            with self._entry(FILE_INFOS, self._hub.link(self._path)) as (_, store):
                store(info if info and info.version else None)


class _HubFolder(RemoteFolder):
    """One commit. Files that `snapshot` has are read from there: a cached download is often partial."""

    uses_cached_info = True
    """Whether to open a file with no request where that is possible, since a cache may have all of it."""

    def __init__(self, hub: _Hub, place: HubPath, snapshot: Folder | None, access: Access) -> None:
        kind, repo, commit, path = place
        name = f"hf://{kind}/{repo}{f'@{commit}' if commit else ''}/{path}".rstrip("/")
        super().__init__(name, access.counters)
        self._hub, self._is_fixed = hub, bool(commit)
        self._snapshot, self._open_id = snapshot, "" if commit else secrets.token_hex(16)
        self._prefix = f"{path}/" if path else ""
        at = f"{commit}/" if commit else ""
        self._resolve, self._tree = f"/{kind}/{repo}/resolve/{at}", f"/api/{kind}/{repo}/tree/{at}"
        self._unescaped = "/" if commit else ""

    def _open(self, relative: str, head_bytes: int = 0) -> Source:
        if self._snapshot and relative not in self._opened:
            with suppress(MissingFileError):
                return self._snapshot.open(relative)
        return super()._open(relative, head_bytes)

    def _object(self, relative: str) -> RemoteObject:
        path = self._resolve + _segment(self._prefix + relative, self._unescaped)
        return _HubObject(self._hub, f"{self.name}/{relative}", path, self._open_id, self.uses_cached_info)

    def _list(self, relative: str, **how: bool) -> list[str]:
        whole = (self._prefix + relative).strip("/")
        found, start = self._hub.files(self._tree + _segment(whole), **how), whole and f"{whole}/"
        return sorted(path.removeprefix(self._prefix) for path in found if path.startswith(start))


class _OfflineFolder(LocalFolder):
    def __init__(self, path: Path, access: Access, remedy: str) -> None:
        super().__init__(str(path), access.counters)
        self.why_partial = f" The download in the Hub's cache may be partial: {remedy} to read the rest."

    def _open(self, relative: str) -> Source:
        try:
            return super()._open(relative)
        except MissingFileError as error:
            cause = f"{error.detail}{self.why_partial}"
            raise MissingFileError(cause, kind=error.kind, file=error.file) from None


def _cached_snapshot(repo: str, revisions: Sequence[str], caches: Sequence[Path]) -> Path | None:
    usual = Path(hub_constants().HF_HUB_CACHE)
    for revision in revisions:
        for cache in (*caches, usual):
            folder = cache / f"datasets--{repo.replace('/', '--')}"
            with suppress(ValueError), ignoring_os_errors(repo):
                is_commit = _COMMIT.fullmatch(revision)
                commit = revision if is_commit else (folder / "refs" / revision).read_text().strip()
                if _COMMIT.fullmatch(commit) and (folder / "snapshots" / commit).is_dir():
                    return folder / "snapshots" / commit
    return None


def open_hub_file(place: HubPath, access: Access) -> Source:
    folder = open_hub_folder(place._replace(path=""), access)
    if isinstance(folder, _HubFolder):  # A lone file has no cache of frames, so it will need its link.
        folder.uses_cached_info = remote_options(access.storage_options).disk_cache != 0
    return folder.open(place.path)


def open_hub_folder(
    place: HubPath,
    access: Access,
    defaults: Sequence[str] = ("main",),
    caches: Sequence[Path] = (),
    must_be_current: bool = False,
) -> Folder:
    """Without a revision, the first of `defaults` that exists. `caches` come before the Hub's own.

    If the Hub cannot say which commit is meant, a download stands in for it, unless it `must_be_current`.
    """
    name = f"hf://{place.kind}/{place.repo}"
    hub = _Hub(name, remote_options(access.storage_options))
    is_versioned, is_offline = place.kind == "datasets", hub_constants().HF_HUB_OFFLINE
    if place.revision and not is_versioned:
        raise BadValueError(f"{name} is a bucket, which has no revisions. Leave the revision out.")
    revisions = [place.revision] if place.revision else defaults
    if is_offline:
        if not (cached := _cached_snapshot(place.repo, revisions, caches) if is_versioned else None):
            raise MissingFileError(
                f"{name} is not in the Hub's cache at revision {revisions[0]!r}, and HF_HUB_OFFLINE or "
                "TRANSFORMERS_OFFLINE is set. Unset it, or give the path of a local copy."
            )
        return _OfflineFolder(cached / place.path, access, "unset HF_HUB_OFFLINE")
    if not is_versioned:
        return _HubFolder(hub, place, None, access)
    # A download of a later default must not stand in for an earlier one that only the Hub has.
    download = None if must_be_current else _cached_snapshot(place.repo, revisions[:1], caches)
    retries = min(hub.options.retries, _RETRIES_BEFORE_A_DOWNLOAD) if download else hub.options.retries
    try:
        commit = _Hub(name, replace(hub.options, retries=retries)).commit(place.repo, revisions)
    except StorageError as error:
        if not download or isinstance(error, MissingFileError):
            raise
        cause = f"{error.cause} Its download at commit {download.name} is read, which may be out of date."
        warn_of(
            StorageError(cause, kind="stale_copy", file=name, remedy="Set HF_HUB_OFFLINE=1 to skip asking.")
        )
        return _OfflineFolder(download / place.path, access, "open it when the Hub answers")
    cached = _cached_snapshot(place.repo, [commit], caches)
    snapshot = LocalFolder(str(cached / place.path), access.counters) if cached else None
    return _HubFolder(hub, place._replace(revision=commit), snapshot, access)
