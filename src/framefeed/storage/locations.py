"""From what a user wrote to the storage that it names. Network libraries load on the first URL."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from framefeed.errors import BadTypeError, BadValueError
from framefeed.storage.cloud_config import SERVICES
from framefeed.storage.local import LocalFile, LocalFolder
from framefeed.storage.options import remote_options
from framefeed.storage.source import Access, ByteSpan, Folder, Location, Source, SpanSource
from framefeed.storage.urls import WEB_SCHEMES, scheme_of, shown


def _parsed(location: object) -> tuple[str | None, str]:
    """The scheme and the URL, or None and the path."""
    if not isinstance(location, str | os.PathLike):
        raise BadTypeError(f"Expected a path or a URL, not {type(location).__name__}.")
    text = os.fsdecode(location)
    scheme = scheme_of(text)
    if scheme is None:
        start = text.partition(":/")[0]
        if start in (*WEB_SCHEMES, *SERVICES, "hf") and start != text and not os.path.exists(text):
            raise BadValueError(f"A URL must begin with {start}://. Pass it as a str: Path drops a slash.")
        return None, os.path.expanduser(text)
    if scheme == "file":
        return None, unquote(text.partition("://")[2].removeprefix("localhost"))
    if scheme not in (*WEB_SCHEMES, *SERVICES, "hf"):
        raise BadValueError(
            f"{scheme}:// cannot be read. Use a path, s3://, gs://, az://, https:// or hf://."
        )
    if scheme in WEB_SCHEMES and not _has_host(text):
        raise BadValueError(f"This {scheme}:// URL has no valid host and port. Check it.")
    return scheme, text


def _has_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def open_source(location: Location, access: Access) -> Source:
    if isinstance(location, ByteSpan):
        return SpanSource(open_source(location.source, access), location.offset, location.length)
    scheme, text = _parsed(location)
    if scheme is None:
        return LocalFile(text, access.counters)
    from framefeed.storage import cloud, hub, remote, web

    if scheme == "hf":
        place = hub.parse_hub_url(text)
        if not place.path:
            raise BadValueError(f"{shown(text)} is a whole repository. Give the URL of a file in it.")
        return hub.open_hub_folder(place._replace(path=""), access).open(place.path)
    options = remote_options(access.storage_options)
    route = web.WebRoute(text, options) if scheme in WEB_SCHEMES else cloud.cloud_route(scheme, text, options)
    return remote.open_route(route, access.counters)


def open_folder(
    location: str | os.PathLike[str],
    access: Access,
    subfolder: str | None = None,
    *,
    revision: str | None = None,
    default_revisions: Sequence[str] = ("main",),
    hub_caches: Sequence[Path] = (),
) -> Folder:
    """The keyword arguments matter on the Hub alone."""
    scheme, text = _parsed(location)
    if scheme is None:
        return LocalFolder(f"{text}/{subfolder}" if subfolder else text, access.counters)
    from framefeed.storage import cloud, hub, web

    if scheme in WEB_SCHEMES:
        return web.WebFolder(text, subfolder, remote_options(access.storage_options), access.counters)
    text = f"{text.rstrip('/')}/{subfolder.strip('/')}" if subfolder else text
    if scheme != "hf":
        return cloud.CloudFolder(scheme, text, remote_options(access.storage_options), access.counters)
    place = hub.parse_hub_url(text)
    if revision and place.revision not in (None, revision):
        raise BadValueError(f"{text} names another revision than revision={revision!r}. Give only one.")
    place = place._replace(revision=revision or place.revision)
    return hub.open_hub_folder(place, access, default_revisions, hub_caches)
