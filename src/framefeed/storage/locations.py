"""From what a user wrote to the storage that it names. Network libraries load on the first URL."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from framefeed.arguments import of_kind
from framefeed.errors import BadTypeError, BadValueError
from framefeed.storage.local import LocalFile, LocalFolder
from framefeed.storage.options import SERVICES, remote_options
from framefeed.storage.source import Access, ByteSpan, Folder, Location, Source, SpanSource
from framefeed.storage.urls import WEB_SCHEMES, has_query, scheme_of, shown

if TYPE_CHECKING:
    from framefeed.storage.buckets import Bucket

_SCHEMES = (*WEB_SCHEMES, *SERVICES, "hf", "file")
_SCHEME_WITHIN = re.compile(rf"://|\b({'|'.join(_SCHEMES)}):/", re.IGNORECASE)


def _text(location: object) -> str:
    if not isinstance(location, str | os.PathLike):
        raise BadTypeError(f"Expected a path or a URL, not {type(location).__name__}.")
    text = os.fsdecode(location)
    with suppress(UnicodeError):
        if b"\0" not in os.fsencode(text):
            return text
    raise BadValueError(f"{shown(text)!r} has a character that a path or a URL cannot hold. Remove it.")


def _parsed(location: object) -> tuple[str | None, str]:
    """The scheme and the URL, or None and the path."""
    text = _text(location)
    if re.match("(?i)file:/[^/]", text) and not os.path.exists(text):  # As Java and Hadoop write it.
        text = f"file://{text[5:]}"
    scheme = scheme_of(text)
    if scheme is None:
        path = os.path.expanduser(text)
        # The error for a missing file would repeat a malformed URL whole, with its secrets.
        if (_SCHEME_WITHIN.search(text) or has_query(text)) and not os.path.exists(path):
            raise BadValueError(
                f"{shown(text)!r} is neither a path that exists nor a URL. Begin a URL with its scheme, "
                "such as https://, and pass it as a str: Path drops a slash."
            )
        return None, path
    if scheme not in _SCHEMES:
        raise BadValueError(
            f"{scheme}:// cannot be read. Use a path, s3://, gs://, az://, https:// or hf://."
        )
    if scheme in WEB_SCHEMES:
        if not _has_host(text):
            raise BadValueError(f"This {scheme}:// URL has no valid host and port. Check it.")
    elif has_query(text):
        raise BadValueError(
            f"{shown(text)} is followed by a query, which {scheme}:// does not take. "
            "Give a signed URL as https://, or put credentials in storage_options."
        )
    if scheme == "file":
        return None, _text(unquote(text.partition("://")[2].removeprefix("localhost")))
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
    from framefeed.storage import hub, remote, web

    if scheme == "hf":
        place = hub.parse_hub_url(text)
        if not place.path:
            raise BadValueError(f"{shown(text)} is a whole repository. Give the URL of a file in it.")
        return hub.open_hub_file(place, access)
    if scheme in WEB_SCHEMES:
        options = remote_options(access.storage_options)
        return remote.open_object(web.WebObject(text, options), access.counters)
    bucket, key = _bucket_and_key(scheme, text, access)
    if not key:
        raise BadValueError(f"{bucket.name} is a bucket. Give the URL of an object in it.")
    return remote.open_object(bucket.object(key), access.counters)


def _bucket_and_key(scheme: str, url: str, access: Access) -> tuple["Bucket", str]:
    name, _, key = url.partition("://")[2].partition("/")
    if not re.fullmatch(r"[\w$][\w.-]*", name, re.ASCII):
        raise BadValueError(
            f"A URL must look like {scheme}://bucket/key. Put any credentials in storage_options."
        )
    options = remote_options(access.storage_options)
    if SERVICES[scheme] == "S3":
        from framefeed.storage.s3 import S3Bucket

        return S3Bucket(scheme, name, options), key.strip("/")
    from framefeed.storage.cloud import ObstoreBucket

    return ObstoreBucket(scheme, name, options), key.strip("/")


def open_folder(
    location: str | os.PathLike[str],
    access: Access,
    subfolder: str | None = None,
    *,
    revision: str | None = None,
    default_revisions: Sequence[str] = ("main",),
    hub_caches: Sequence[Path] = (),
    must_be_current: bool = False,
) -> Folder:
    """The keyword arguments matter on the Hub alone. As in lerobot, a local folder ignores `revision`."""
    of_kind("revision", revision, str, "a branch, tag or commit")
    scheme, text = _parsed(location)
    subfolder = None if subfolder is None else _text(subfolder)
    if scheme is None:
        return LocalFolder(f"{text}/{subfolder}" if subfolder else text, access.counters)
    if revision and scheme != "hf":
        raise BadValueError(
            f"{shown(text)} has no revisions, since it is not on the Hub. Leave revision= out."
        )
    from framefeed.storage import buckets, hub, web

    if scheme in WEB_SCHEMES:
        return web.WebFolder(text, subfolder, remote_options(access.storage_options), access.counters)
    text = f"{text.rstrip('/')}/{subfolder.strip('/')}" if subfolder else text
    if scheme != "hf":
        return buckets.BucketFolder(*_bucket_and_key(scheme, text, access), access.counters)
    place = hub.parse_hub_url(text)
    if revision and place.revision not in (None, revision):
        raise BadValueError(f"{text} names another revision than revision={revision!r}. Give only one.")
    place = place._replace(revision=revision or place.revision)
    return hub.open_hub_folder(place, access, default_revisions, hub_caches, must_be_current)
