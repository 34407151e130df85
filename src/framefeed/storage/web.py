"""http:// and https://."""

import hashlib
import re
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from framefeed.counters import Counters
from framefeed.errors import BadTypeError, CannotListError
from framefeed.storage.links import Link, LinkRoute, escaped, header_line, resolved
from framefeed.storage.options import RemoteOptions
from framefeed.storage.remote import RemoteFolder
from framefeed.storage.route import Reply, Route
from framefeed.storage.urls import shown

_REMEDY = "If the URL is signed, it may have expired. Else pass storage_options={'headers': {...}}."
_V4 = "Algorithm|Credential|Date|Expires|SignedHeaders|Signature|Security-Token"
# For S3, Google, their older form, CloudFront and Azure: the parameters that show a URL to be signed, and
# those that then change while the object does not. In any other URL, the same names may choose the object.
_SIGNING = (
    ({"X-Amz-Signature"}, f"X-Amz-({_V4})"),
    ({"X-Goog-Signature"}, f"X-Goog-({_V4})"),
    ({"Signature", "AWSAccessKeyId"}, "Signature|AWSAccessKeyId|Expires|x-amz-security-token"),
    ({"Signature", "GoogleAccessId"}, "Signature|GoogleAccessId|Expires"),
    ({"Signature", "Key-Pair-Id"}, "Signature|Key-Pair-Id|Expires|Policy"),
    ({"sig", "sv"}, "sig|s[eiprstv]|sip|spr|srt|sk[ot]id|sk[estv]"),
)


def _unsigned_query(query: str) -> list[str]:
    parts = [(part.partition("=")[0], part) for part in query.split("&") if part]
    names = {name for name, _ in parts}
    signing = next((pattern for marks, pattern in _SIGNING if marks <= names), None)
    return [part for name, part in parts if not (signing and re.fullmatch(signing, name))]


class WebRoute(LinkRoute):
    def __init__(self, url: str, options: RemoteOptions) -> None:
        name = shown(url)
        options.only(name, "headers")
        headers = options.service.get("headers", {})
        if not isinstance(headers, Mapping):
            raise BadTypeError(f"{name}: the headers in storage_options must be a dict.")
        self._url, self._headers = escaped(url), tuple(header_line(*header) for header in headers.items())
        # The user, the headers and the rest of the query may say which object is meant, and may be secret.
        parts = urlsplit(self._url)
        choice = parts.username, self._headers, _unsigned_query(parts.query)
        digest = hashlib.sha256(repr(choice).encode()).hexdigest()
        super().__init__(name, f"{name}?{digest}", options, _REMEDY)

    def _ask_anew(self, begin: int, end: int, refused: Link | None) -> Reply:
        return self._ask_at(resolved(Link(self._url, self._headers), self.options.timeout_s), begin, end)


class WebFolder(RemoteFolder):
    """The folder's query, such as a shared access signature, goes with each of its files."""

    def __init__(self, url: str, subfolder: str | None, options: RemoteOptions, counters: Counters) -> None:
        self._parts = urlsplit(url)
        self._parts = urlsplit(self._url((subfolder or "").strip("/")))
        super().__init__(shown(self._parts.geturl()).rstrip("/"), counters)
        self._options = options

    def _url(self, relative: str) -> str:
        path = f"{self._parts.path.rstrip('/')}/{quote(relative, errors='backslashreplace')}"
        return self._parts._replace(path=path).geturl()

    def route(self, relative: str) -> Route:
        return WebRoute(self._url(relative), self._options)

    def files_under(self, relative: str) -> list[str]:
        raise CannotListError(f"{self.name}: plain HTTP cannot list files. Name each one, or use s3://.")
