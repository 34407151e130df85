"""Objects behind HTTP links, which may redirect and may expire."""

from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from framefeed.errors import BadValueError
from framefeed.storage.curl import Get, get_later, get_now
from framefeed.storage.network import Transit
from framefeed.storage.route import UNUSABLE, Reply, Route

MAX_REDIRECTS = 10
# S3 answers an expired signature with 403, and an expired session token with 400.
_MAYBE_EXPIRED = (400, 401, 403, 404, 410)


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
    certificates: str = ""
    """The path of any that its service trusts besides the usual."""

    @cached_property
    def transit(self) -> Transit:
        return Transit.to(self.url, self.certificates)

    def get(self, headers: list[str], max_bytes: int, timeout_s: float) -> Get:
        return Get(self.url, [*self.headers, *headers], max_bytes, timeout_s, self.transit)

    def to(self, target: str) -> "Link":
        """Where a redirect or a next page points. A `ValueError` if that is malformed, or drops TLS."""
        url = escaped(urljoin(self.url, target))
        here, there = urlsplit(self.url), urlsplit(url)
        if there.scheme not in (here.scheme, "https"):
            raise ValueError
        same = (here.scheme, here.hostname, here.port) == (there.scheme, there.hostname, there.port)
        return Link(url, self.headers if same else (), self.certificates)


def follow(
    link: Link, headers: list[str], max_bytes: int, timeout_s: float, only: str = ""
) -> tuple[Reply, Link]:
    """One try, through any redirects, and the last link. It stops before one whose path lacks `only`."""
    for _ in range(MAX_REDIRECTS + 1):
        if only not in link.url.partition("?")[0]:
            return Reply(200), link
        reply = get_now(link.get(headers, max_bytes, timeout_s))
        if reply.status not in (301, 302, 303, 307, 308) or "location" not in reply.headers:
            return reply, link
        try:
            link = link.to(reply.headers["location"])
        except ValueError:
            return Reply(UNUSABLE, cause="it redirects to a malformed or less secure URL"), link
    return Reply(UNUSABLE, cause=f"it redirects more than {MAX_REDIRECTS} times"), link


def resolved(link: Link, timeout_s: float) -> Link | Reply:
    """The link that a Hub's resolver gives for any range. Other links are their own.

    The Hub signs a link for the `Range` of the request that resolves it, so that request must have none.
    """
    reply, link = follow(link, [], 0, timeout_s, only="/resolve/")
    return link if reply.is_good else reply


def _range_headers(begin: int, end: int) -> list[str]:
    return [f"Range: bytes={begin}-{end - 1}", "Accept-Encoding: identity"]


class LinkRoute(Route):
    """Keeps the link that last answered, so that signing and redirects are paid for once an object."""

    _link: Link | None = None

    @abstractmethod
    def _ask_anew(self, begin: int, end: int, refused: Link | None) -> Reply:
        """One try with another link than that which has just been refused."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_link": None}

    def ask(self, begin: int, end: int) -> Reply:
        if (kept := self._link) is not None:
            reply = self._ask_at(kept, begin, end)
            if reply.status not in _MAYBE_EXPIRED:
                return reply
        return self._ask_anew(begin, end, kept)

    def _ask_at(self, link: Link | Reply, begin: int, end: int) -> Reply:
        """In place of a link, `link` may be why there is none."""
        if isinstance(link, Reply):
            return link
        reply, answered = follow(link, _range_headers(begin, end), end - begin, self.options.timeout_s)
        if reply.is_good:
            self._link = answered
        return reply

    def ask_later(self, begin: int, end: int, wanted: Future[Any], on_reply: Callable[[Reply], None]) -> bool:
        if (link := self._link) is None:
            return False
        get_later(link.get(_range_headers(begin, end), end - begin, self.options.timeout_s), wanted, on_reply)
        return True
