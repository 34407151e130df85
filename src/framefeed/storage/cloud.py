"""s3://, gs:// and az://, through obstore."""

import hashlib
import re
from collections.abc import Callable
from datetime import timedelta
from email.utils import formatdate
from functools import partial
from typing import Any
from urllib.parse import unquote

from framefeed.counters import Counters
from framefeed.errors import BadValueError, CannotListError, FramefeedError
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.cloud_config import (
    PUBLIC_REMEDY,
    REMEDIES,
    SERVICES,
    aws_setting,
    cloud_variables,
    store_config,
    with_aws_profile,
)
from framefeed.storage.links import Link, LinkRoute
from framefeed.storage.obstore_runtime import obstore
from framefeed.storage.options import RemoteOptions
from framefeed.storage.remote import RemoteFolder
from framefeed.storage.route import BROKEN, UNUSABLE, Reply, Route, refusal, retried

LINK_LIFETIME = timedelta(hours=1)
_MAX_STORES = 64
_PLACE_KEYS = ("endpoint", "aws_endpoint_url_s3", "base_url", "account_name", "prefix")
# What a signed link cannot carry.
_NEEDS_HEADERS = (
    "skip_signature",
    "request_payer",
    "s3_express",
    "sse_customer_key_base64",
    "client_options",
)

# A store holds connections and credentials, which a thousand `Video`s of one bucket should share.
_stores: ProcessLocal[Lru[Any]] = ProcessLocal(lambda: Lru(_MAX_STORES, lambda _: 1))


def _without_key(text: str, key: str) -> str:
    """obstore's message, less the words that the user chose. The URL of a request for credentials stays."""
    text = re.sub(f"(location|path) {re.escape(key)}[ :]", "", text, count=1)
    url = re.search(r"GET (([^\s?]+)\S*)", text)
    if url and (unquote(url[2]).endswith(f"/{key}") or re.search("list-type=2|comp=list", url[1])):
        return text.replace(url[1], "")
    return text


def _failure(error: Exception, key: str) -> Reply:
    """obstore gives the status only in its message, which goes no further. See Note [Secrets]."""
    if isinstance(error, UnicodeError) or str(error).startswith("Could not parse path"):
        return Reply(UNUSABLE, cause="its key has an empty part or a character that is not text")
    text = _without_key(str(error).partition("\n")[0], key)
    status = re.search(r"status code: (\d{3})", text)
    if status and int(status[1]) >= 429:
        return Reply(int(status[1]))
    if re.search(r"(?i)token request|credential|/api/token|metadata/identity", text.partition("code: ")[0]):
        return Reply(401)
    if status:
        return Reply(int(status[1]))
    if "non-partial response" in text:
        return Reply(200)
    if "redirect" in text:
        return Reply(UNUSABLE, cause="the bucket is in another region")
    return Reply(BROKEN, cause="the connection broke, stalled, or gave other bytes than were asked for")


def _attempt(call: Callable[[], Reply], key: str) -> Reply:
    try:
        return call()
    except FramefeedError:
        raise
    except Exception as error:
        return _failure(error, key)


class _Bucket:
    """Pickles as its configuration."""

    def __init__(self, scheme: str, bucket: str, options: RemoteOptions) -> None:
        self.name = f"{scheme}://{bucket}"
        self.options = options
        self._bucket = bucket
        self._service = SERVICES[scheme]
        self._config = store_config(self._service, options.service)
        self.remedy = f"{REMEDIES[self._service]} {PUBLIC_REMEDY}"
        self.signs_links = self._service == "S3" and not any(
            aws_setting(self._config, key) for key in _NEEDS_HEADERS
        )
        variables = cloud_variables()
        # A digest, so that the environment's secrets stay out of pickles.
        settings = self.name, self._config, options.timeout_s, variables
        self._key = hashlib.sha256(ascii(settings).encode()).digest()
        places = [str(self._config.get(key, "")) for key in _PLACE_KEYS]
        places += [value for key, value in variables if re.search("ENDPOINT|BASE_URL|ACCOUNT_NAME", key)]
        self.place = f"{self.name}@{','.join(re.sub('//.*@|[?].*', '', place) for place in places)}"

    def store(self) -> Any:
        return _stores.get().get((self._key, self._config.get("region")), self._new_store)

    def move_to(self, region: str) -> None:
        self._config = self._config | {"region": region}

    def _new_store(self) -> Any:
        new = getattr(obstore.get()._store, f"{self._service}Store")
        config = with_aws_profile(self.name, self._config) if self._service == "S3" else dict(self._config)
        patience = timedelta(seconds=self.options.timeout_s)
        client = {"allow_http": True, "connect_timeout": patience, "read_timeout": patience, "timeout": "1h"}
        try:
            client |= config.pop("client_options", {})
            return new(self._bucket, client_options=client, retry_config={"max_retries": 0}, **config)
        except Exception as error:
            named = re.search(r"key: ['\"](\w+)['\"]", str(error))
            cause = f"it does not know the key {named[1]!r}" if named else type(error).__name__
        raise BadValueError(
            f"{self.name}: obstore's {self._service}Store refuses storage_options or the environment "
            f"({cause}). {REMEDIES[self._service]}"
        )

    def route(self, key: str) -> Route:
        return (_SignedRoute if self.signs_links else _DirectRoute)(self, key)

    def keys_under(self, prefix: str, *, one_page: bool = False) -> list[str]:
        keys: list[str] = []

        def list_all() -> Reply:
            pages = obstore.get().list(self.store(), prefix, chunk_size=1000)
            keys[:] = [entry["path"] for entry in (next(pages, []) if one_page else pages.collect())]
            return Reply(200)

        name = f"{self.name}/{prefix}"
        reply = retried(name, self.options, partial(_attempt, list_all, prefix))
        if reply.status in (401, 403):
            raise CannotListError(f"{name}: listing is denied ({reply.status}). {self.remedy}")
        if not reply.is_good:
            raise refusal(name, reply, self.remedy)
        return keys


class _BucketRoute(Route):
    def __init__(self, bucket: _Bucket, key: str) -> None:
        super().__init__(f"{bucket.name}/{key}", f"{bucket.place}/{key}", bucket.options, bucket.remedy)
        self._bucket = bucket
        self._key = key


class _DirectRoute(_BucketRoute):
    """obstore makes the request, on a thread that waits for it."""

    def ask(self, begin: int, end: int) -> Reply:
        return _attempt(partial(self._get, begin, end), self._key)

    def _get(self, begin: int, end: int) -> Reply:
        result = obstore.get().get(self._bucket.store(), self._key, options={"range": (begin, end)})
        meta, (first, stop) = result.meta, result.range
        headers = {"content-range": f"bytes {first}-{stop - 1}/{meta['size']}", "etag": meta["e_tag"] or ""}
        if meta["e_tag"]:  # Without one, the time would pass for a version, and obstore may have made it up.
            headers["last-modified"] = formatdate(meta["last_modified"].timestamp(), usegmt=True)
        return Reply(206, headers, memoryview(result.bytes()))


class _SignedRoute(_BucketRoute, LinkRoute):
    """obstore signs a link, and the cheaper HTTP thread reads it. Only S3 lets every reader sign."""

    def _new_link(self) -> Link | Reply:
        store = self._bucket.store()
        try:
            return Link(obstore.get().sign(store, "GET", self._key, LINK_LIFETIME))
        except Exception as error:
            return _failure(error, self._key)

    def ask(self, begin: int, end: int) -> Reply:
        reply = super().ask(begin, end)
        region = reply.headers.get("x-amz-bucket-region", "")
        if reply.status in (301, 400) and re.fullmatch(r"[a-z0-9-]+", region):
            self._bucket.move_to(region)
            return super().ask(begin, end)
        return reply


def _bucket_and_key(scheme: str, url: str, options: RemoteOptions) -> tuple[_Bucket, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    if not re.fullmatch(r"[\w$][\w.-]*", bucket, re.ASCII):
        raise BadValueError(
            f"A URL must look like {scheme}://bucket/key. Put any credentials in storage_options."
        )
    return _Bucket(scheme, bucket, options), key.strip("/")


def cloud_route(scheme: str, url: str, options: RemoteOptions) -> Route:
    bucket, key = _bucket_and_key(scheme, url, options)
    if not key:
        raise BadValueError(f"{bucket.name} is a bucket. Give the URL of an object in it.")
    return bucket.route(key)


class CloudFolder(RemoteFolder):
    def __init__(self, scheme: str, url: str, options: RemoteOptions, counters: Counters) -> None:
        self._bucket, key = _bucket_and_key(scheme, url, options)
        self._prefix = f"{key}/" if key else ""
        super().__init__(f"{self._bucket.name}/{key}".rstrip("/"), counters)

    def route(self, relative: str) -> Route:
        return self._bucket.route(self._prefix + relative)

    def files_under(self, relative: str) -> list[str]:
        return sorted(
            key.removeprefix(self._prefix) for key in self._bucket.keys_under(self._prefix + relative)
        )

    def first_files(self) -> list[str]:
        keys = self._bucket.keys_under(self._prefix, one_page=True)
        return [key.removeprefix(self._prefix) for key in keys]
