"""Objects behind HTTP links, which may redirect and may expire, and so http:// and https:// themselves."""

import hashlib
import math
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from framefeed.counters import Counters
from framefeed.errors import BadTypeError, BadValueError, CannotListError
from framefeed.storage.curl import Request, get_later, get_now
from framefeed.storage.network import DEFAULTS, Connection, NetworkOptions
from framefeed.storage.options import RemoteOptions
from framefeed.storage.remote import RemoteFolder, RemoteObject
from framefeed.storage.retry import UNUSABLE, Response
from framefeed.storage.urls import shown

MAX_PAGE_BYTES = 1 << 26
MAX_REDIRECTS = 10
# S3 answers an expired signature with 403, and an expired session token with 400.
_MAYBE_EXPIRED = (400, 401, 403, 404, 410)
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


def escaped(url: str) -> str:
    """Percent-encode what a URL cannot hold, and leave what is encoded already."""
    return quote(url, "%/:?#[]@!$&'()*+,;=", errors="surrogateescape")


def header_line(name: object, value: object) -> str:
    line = f"{name}: {str(value).strip()}"
    if not (line.isascii() and line.isprintable()):
        raise BadValueError(f"The value for the header {name!r} must be one line of ASCII. Check the token.")
    return line


@dataclass(frozen=True)
class Link:
    """A URL, and the headers that only its own host may see. See Note [Secrets]."""

    url: str = field(repr=False)
    headers: tuple[str, ...] = field(default=(), repr=False)
    network: NetworkOptions = field(default=DEFAULTS, repr=False)
    expires_at: float = math.inf

    @cached_property
    def connection(self) -> Connection:
        return Connection.to(self.url, self.network)

    def request(self, headers: list[str], max_bytes: int, timeout_s: float) -> Request:
        return Request(self.url, [*self.headers, *headers], max_bytes, timeout_s, self.connection)

    def to(self, target: str) -> "Link":
        """Where a redirect or a next page points. A `ValueError` if that is malformed, or drops TLS."""
        url = escaped(urljoin(self.url, target))
        here, there = urlsplit(self.url), urlsplit(url)
        if there.scheme not in (here.scheme, "https"):
            raise ValueError
        same = (here.scheme, here.hostname, here.port) == (there.scheme, there.hostname, there.port)
        return Link(url, self.headers if same else (), self.network, self.expires_at)


def follow(
    link: Link, headers: list[str], max_bytes: int, timeout_s: float, only: str = ""
) -> tuple[Response, Link]:
    """One try, through any redirects, and the last link. It stops before one whose path lacks `only`."""
    for _ in range(MAX_REDIRECTS + 1):
        if only not in link.url.partition("?")[0]:
            return Response(200), link
        response = get_now(link.request(headers, max_bytes, timeout_s))
        if response.status not in (301, 302, 303, 307, 308) or "location" not in response.headers:
            return response, link
        try:
            link = link.to(response.headers["location"])
        except ValueError:
            return Response(UNUSABLE, cause="it redirects to a malformed or less secure URL"), link
    return Response(UNUSABLE, cause=f"it redirects more than {MAX_REDIRECTS} times"), link


def resolved(link: Link, timeout_s: float) -> Link | Response:
    """The link that a Hub's resolver gives for any range. Other links are their own.

    The Hub signs a link for the `Range` of the request that resolves it, so that request must have none.
    """
    response, link = follow(link, [], 0, timeout_s, only="/resolve/")
    return link if response.ok else response


def _range_headers(begin: int, end: int) -> list[str]:
    return [f"Range: bytes={begin}-{end - 1}", "Accept-Encoding: identity"]


class LinkedObject(RemoteObject):
    """Keeps the link that last answered, so that signing and redirects are paid for once an object."""

    _link: Link | None = None

    @abstractmethod
    def _get_with_new_link(self, begin: int, end: int, stale_link: object) -> Response:
        """One try with another link than `stale_link`."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_link": None}

    def get_range(self, begin: int, end: int, stale_link: object) -> Response:
        if stale_link or (link := self._link) is None or link.expires_at < time.time():
            return self._get_with_new_link(begin, end, stale_link)
        response = self._get_at(link, begin, end)
        return response._replace(stale_link=link) if response.status in _MAYBE_EXPIRED else response

    def _get_at(self, link: Link | Response, begin: int, end: int) -> Response:
        """In place of a link, `link` may be why there is none."""
        if isinstance(link, Response):
            return link
        response, answered = follow(link, _range_headers(begin, end), end - begin, self.options.timeout_s)
        if response.ok:
            self._link = answered
        return response

    def start_get(
        self, begin: int, end: int, wanted: Future[Any], on_response: Callable[[Response], None]
    ) -> bool:
        if (link := self._link) is None or link.expires_at < time.time():
            return False
        request = link.request(_range_headers(begin, end), end - begin, self.options.timeout_s)
        get_later(request, wanted, on_response)
        return True


def _unsigned_query(query: str) -> list[str]:
    parts = [(part.partition("=")[0], part) for part in query.split("&") if part]
    names = {name for name, _ in parts}
    signing = next((pattern for marks, pattern in _SIGNING if marks <= names), None)
    return [part for name, part in parts if not (signing and re.fullmatch(signing, name))]


class WebObject(LinkedObject):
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

    def _get_with_new_link(self, begin: int, end: int, stale_link: object) -> Response:
        return self._get_at(resolved(Link(self._url, self._headers), self.options.timeout_s), begin, end)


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

    def _object(self, relative: str) -> RemoteObject:
        return WebObject(self._url(relative), self._options)

    def _list(self, relative: str, **how: bool) -> list[str]:
        raise CannotListError(f"{self.name}: plain HTTP cannot list files. Name each one, or use s3://.")
