"""hf://: datasets and buckets on the Hugging Face Hub, read in place or from its cache on disk."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from framefeed.errors import AccessDeniedError, BadValueError, MissingFileError, StorageError
from framefeed.storage.cache_home import hub_home
from framefeed.storage.links import Link, LinkRoute, follow, header_line
from framefeed.storage.local import LocalFolder
from framefeed.storage.options import RemoteOptions, remote_options
from framefeed.storage.remote import RemoteFolder
from framefeed.storage.route import Reply, Route, refusal, retried
from framefeed.storage.source import Access, Folder, Source
from framefeed.storage.urls import shown

MAX_PAGE_BYTES = 1 << 26
MAX_PAGES = 1000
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
        endpoint = options.service.get("endpoint") or os.environ.get("HF_ENDPOINT")
        self.endpoint = str(endpoint or "https://huggingface.co").rstrip("/")

    def link(self, path: str) -> Link:
        """The stored token is looked up each time, since the Hub's library renews it."""
        token = self.options.service.get("token")
        if token is True or (token is None and not _is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
            from huggingface_hub import get_token

            is_required, token = token, get_token()
            if is_required and not token:
                raise AccessDeniedError(f"{self._name}: token=True, but none is stored. Run `hf auth login`.")
        return Link(self.endpoint + path, (header_line("Authorization", f"Bearer {token}"),) if token else ())

    def ask(self, link: Link) -> Reply:
        once = partial(follow, link, [], MAX_PAGE_BYTES, self.options.timeout_s)
        try:
            return retried(self._name, self.options, lambda: once()[0])
        except StorageError as error:
            error.remedy = f"{error.remedy} To read a downloaded copy alone, set HF_HUB_OFFLINE=1."
            raise

    def commit(self, repo: str, revisions: Sequence[str]) -> str:
        """That of the first of these revisions that exists."""
        for revision in revisions:
            if _COMMIT.fullmatch(revision):
                return revision
            reply = self.ask(self.link(f"/api/datasets/{repo}/revision/{_segment(revision)}?expand=sha"))
            if reply.headers.get("x-error-code") == "RevisionNotFound":
                continue
            if not reply.is_good:
                raise refusal(self._name, reply, _REMEDY)
            with suppress(ValueError, LookupError, TypeError):
                if _COMMIT.fullmatch(commit := json.loads(bytes(reply.body))["sha"]):
                    return str(commit)
            raise self._garbled()
        raise MissingFileError(
            f"{self._name} has no revision {revisions[-1]!r}. Pass a branch, tag or commit."
        )

    def files(self, path: str, *, one_page: bool = False) -> list[str]:
        link, found = self.link(f"{path}?recursive=true"), list[str]()
        for _ in range(MAX_PAGES):
            reply = self.ask(link)
            if reply.status == 404 and not found:
                return []
            if not reply.is_good:
                raise refusal(self._name, reply, _REMEDY)
            following = re.search(r'<([^>]*)>[^,]*\brel="?next', reply.headers.get("link", ""))
            try:
                entries: Any = json.loads(bytes(reply.body))
                found += [str(entry["path"]) for entry in entries if entry["type"] == "file"]
                if one_page or not following:
                    return found
                link = link.to(following[1])
            except (ValueError, LookupError, TypeError):
                break
        raise self._garbled()

    def _garbled(self) -> StorageError:
        return StorageError(
            f"{self._name}: {shown(self.endpoint)} does not answer as a Hub. Check HF_ENDPOINT."
        )


class _HubRoute(LinkRoute):
    """The Hub limits the rate of these look-ups, but not of reads from the link that one gives."""

    def __init__(self, hub: _Hub, name: str, path: str) -> None:
        super().__init__(name, shown(hub.endpoint) + path, hub.options, _REMEDY)
        self._hub = hub
        self._path = path

    def _new_link(self) -> Link:
        return self._hub.link(self._path)


class _HubFolder(RemoteFolder):
    """One commit. Files that `snapshot` has are read from there: a cached download is often partial."""

    def __init__(self, hub: _Hub, place: HubPath, snapshot: Folder | None, access: Access) -> None:
        kind, repo, commit, path = place
        super().__init__(
            f"hf://{kind}/{repo}{f'@{commit}' if commit else ''}/{path}".rstrip("/"), access.counters
        )
        self._hub, self._is_fixed = hub, bool(commit)
        self._snapshot = snapshot
        self._prefix = f"{path}/" if path else ""
        at = f"{commit}/" if commit else ""
        self._resolve, self._tree = f"/{kind}/{repo}/resolve/{at}", f"/api/{kind}/{repo}/tree/{at}"
        self._unescaped = "/" if commit else ""

    def _open(self, relative: str) -> Source:
        if self._snapshot and relative not in self._opened:
            with suppress(MissingFileError):
                return self._snapshot.open(relative)
        return super()._open(relative)

    def route(self, relative: str) -> Route:
        path = self._resolve + _segment(self._prefix + relative, self._unescaped)
        return _HubRoute(self._hub, f"{self.name}/{relative}", path)

    def files_under(self, relative: str) -> list[str]:
        whole = self._prefix + relative
        found = self._hub.files(self._tree + _segment(whole))
        return sorted(path.removeprefix(self._prefix) for path in found if path.startswith(f"{whole}/"))

    def first_files(self) -> list[str]:
        found = self._hub.files((self._tree + _segment(self._prefix.rstrip("/"))).rstrip("/"), one_page=True)
        return [path.removeprefix(self._prefix) for path in found if path.startswith(self._prefix)]


class _OfflineFolder(LocalFolder):
    why_partial = " The download in the Hub's cache may be partial: unset HF_HUB_OFFLINE to read the rest."

    def _open(self, relative: str) -> Source:
        try:
            return super()._open(relative)
        except MissingFileError as error:
            cause = f"{error.detail}{self.why_partial}"
            raise MissingFileError(cause, kind=error.kind, file=error.file) from None


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


def _cached_snapshot(repo: str, revisions: Sequence[str], caches: Sequence[Path]) -> Path | None:
    usual = Path(os.environ.get("HF_HUB_CACHE") or hub_home() / "hub").expanduser()
    for revision in revisions:
        for cache in (*caches, usual):
            folder = cache / f"datasets--{repo.replace('/', '--')}"
            with suppress(OSError, ValueError):
                is_commit = _COMMIT.fullmatch(revision)
                commit = revision if is_commit else (folder / "refs" / revision).read_text().strip()
                if _COMMIT.fullmatch(commit) and (folder / "snapshots" / commit).is_dir():
                    return folder / "snapshots" / commit
    return None


def open_hub_folder(
    place: HubPath, access: Access, defaults: Sequence[str] = ("main",), caches: Sequence[Path] = ()
) -> Folder:
    """Without a revision, the first of `defaults` that exists. `caches` come before the Hub's own."""
    name = f"hf://{place.kind}/{place.repo}"
    hub = _Hub(name, remote_options(access.storage_options))
    is_versioned, is_offline = place.kind == "datasets", _is_on("HF_HUB_OFFLINE")
    if place.revision and not is_versioned:
        raise BadValueError(f"{name} is a bucket, which has no revisions. Leave the revision out.")
    revisions = [place.revision] if place.revision else defaults
    # Online, the cache settles only the first default. A named branch may have moved, and a cached
    # fallback must not stand in for a preferred revision that only the Hub has.
    known = revisions if is_offline else [] if place.revision else defaults[:1]
    cached = _cached_snapshot(place.repo, known, caches) if is_versioned else None
    if is_offline:
        if not cached:
            raise MissingFileError(
                f"{name} is not in the Hub's cache at revision {revisions[0]!r}, and HF_HUB_OFFLINE is set. "
                "Unset it, or give the path of a local copy."
            )
        return _OfflineFolder(str(cached / place.path), access.counters)
    if is_versioned:
        commit = cached.name if cached else hub.commit(place.repo, revisions)
        cached = cached or _cached_snapshot(place.repo, [commit], caches)
        place = place._replace(revision=commit)
    snapshot = LocalFolder(str(cached / place.path), access.counters) if cached else None
    return _HubFolder(hub, place, snapshot, access)
