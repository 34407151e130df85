"""http:// and https://."""

import hashlib
import re
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from framefeed.counters import Counters
from framefeed.errors import BadTypeError, CannotListError
from framefeed.storage.links import Link, LinkRoute, escaped, header_line
from framefeed.storage.options import RemoteOptions
from framefeed.storage.remote import RemoteFolder
from framefeed.storage.route import Route
from framefeed.storage.urls import shown

_REMEDY = "If the URL is signed, it may have expired. Else pass storage_options={'headers': {...}}."
# The parts of the signed URLs of S3, CloudFront, Google and Azure. They change while the object does not.
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[eprstv]|spr|srt|sk[a-z]+)=.*",
    re.IGNORECASE,
)


class WebRoute(LinkRoute):
    def __init__(self, url: str, options: RemoteOptions) -> None:
        name = shown(url)
        options.only(name, "headers")
        headers = options.service.get("headers", {})
        if not isinstance(headers, Mapping):
            raise BadTypeError(f"{name}: the headers in storage_options must be a dict.")
        self._first = Link(escaped(url), tuple(header_line(*header) for header in headers.items()))
        # The rest of the query may say which object is meant, and may be secret too.
        rest = [part for part in urlsplit(self._first.url).query.split("&") if not _SIGNING.fullmatch(part)]
        digest = hashlib.sha256("&".join(rest).encode()).hexdigest()
        super().__init__(name, f"{name}?{digest}", options, _REMEDY)

    def _new_link(self) -> Link:
        return self._first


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
