"""s3://, gs:// and az://, through obstore."""

import hashlib
import re
from collections.abc import Callable
from concurrent.futures import CancelledError
from datetime import timedelta
from email.utils import formatdate
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from framefeed.counters import Counters
from framefeed.errors import BadValueError, CannotListError, FramefeedError, StorageError
from framefeed.executor import BusyError
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.aws import AwsSettings
from framefeed.storage.certificates import bundle
from framefeed.storage.cloud_config import (
    PUBLIC_REMEDY,
    REMEDIES,
    SERVICES,
    aws_setting,
    cloud_variables,
    store_config,
)
from framefeed.storage.gcs import with_google_login
from framefeed.storage.links import Link, LinkRoute
from framefeed.storage.login import Login
from framefeed.storage.network import Transit, first_variable, network_variables, obstore_options
from framefeed.storage.obstore_runtime import obstore
from framefeed.storage.options import RemoteOptions
from framefeed.storage.remote import RemoteFolder
from framefeed.storage.route import UNUSABLE, Reply, Route, refusal, retried

LINK_LIFETIME = timedelta(hours=1)
_MAX_STORES = 64
_PLACE_KEYS = ("endpoint", "endpoint_url_s3", "base_url", "account_name", "prefix")
# What a signed link cannot carry.
_NEEDS_HEADERS = (
    "skip_signature",
    "request_payer",
    "s3_express",
    "sse_customer_key_base64",
    "client_options",
    "proxy_url",
    "allow_invalid_certificates",
)
_ENDPOINTS = {
    "GCS": ("base_url", "GOOGLE_BASE_URL"),
    "Azure": ("endpoint", "AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_RENEW = "Get new credentials, or use a profile or a role, which are renewed."
# S3's own words for a refusal, which it gives with 400 or 403.
_S3_REFUSALS = {
    "ExpiredToken": ("the session token has expired", _RENEW),
    "TokenRefreshRequired": ("the session token has expired", _RENEW),
    "InvalidToken": ("the session token is not valid", _RENEW),
    "RequestTimeTooSkewed": ("this machine's clock is too far from the server's", "Set the clock."),
}


class _Store(NamedTuple):
    """obstore's, in one process."""

    native: Any
    login: Login | None
    certificates: str


# A store holds connections and credentials, which a thousand `Video`s of one bucket should share.
_stores: ProcessLocal[Lru[_Store]] = ProcessLocal(lambda: Lru(_MAX_STORES, lambda _: 1))


def _without_key(text: str, key: str) -> str:
    """obstore's message, less the words that the user chose. The URL of a request for credentials stays."""
    text = re.sub(f"(location|path) {re.escape(key)}[ :]", "", text, count=1)
    url = re.search(r"GET (([^\s?]+)\S*)", text)
    if url and (unquote(url[2]).endswith(f"/{key}") or re.search("list-type=2|comp=list", url[1])):
        return text.replace(url[1], "")
    return text


def _s3_refusal(body: str) -> Reply | None:
    code = re.search(rf"<Code>({'|'.join(_S3_REFUSALS)})</Code>", body)
    return Reply(403, {}, b"", *_S3_REFUSALS[code[1]]) if code else None


def _failure(error: Exception, key: str, certificates: str) -> Reply:
    """obstore gives the status only in its message, which goes no further. See Note [Secrets]."""
    if isinstance(error, UnicodeError) or str(error).startswith("Could not parse path"):
        return Reply(UNUSABLE, cause="its key has an empty part or a character that is not text")
    text = _without_key(str(error).partition("\n")[0], key)
    status = re.search(r"status code: (\d{3})", text)
    url = re.search(r"Error performing [A-Z]+ (https?://[^/\s]+)", str(error))
    transit = Transit.to(url[1] if url else "", certificates)
    inner = "" if status else str(error).rpartition("HttpError {")[2].partition("source:")[2]
    if "InvalidCertificate" in inner:
        return transit.untrusted()
    if "ProxyAuthRequired" in inner or (status and status[1] == "407"):
        return transit.refused(407)
    if "TunnelUnsuccessful" in inner:
        return transit.refused(None)
    if status and (refused := _s3_refusal(str(error))):
        return refused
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
    return transit.broken("the connection broke, stalled, or gave other bytes than were asked for")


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
        aws = AwsSettings(bucket, self._config) if self._service == "S3" else None
        settings = (
            self.name,
            self._config,
            options.timeout_s,
            variables,
            network_variables(),
            aws and vars(aws),
        )
        # A digest, so that the environment's secrets stay out of pickles.
        self._key = hashlib.sha256(ascii(settings).encode()).digest()
        places = [str(self._config.get(key, "")) for key in _PLACE_KEYS]
        places += [value for key, value in variables if re.search("ENDPOINT|BASE_URL|ACCOUNT_NAME", key)]
        places += [aws.profile_endpoint] if aws and aws.profile_endpoint else []
        self.place = f"{self.name}@{','.join(re.sub('//.*@|[?].*', '', place) for place in places)}"

    def attempt(self, call: Callable[[_Store], Reply], key: str) -> Reply:
        """One try with fresh credentials."""
        store = _stores.get().get((self._key, self._config.get("region")), self._new_store)
        if store.login and (fault := store.login.renew()):
            return fault
        try:
            reply = call(store)
        except (FramefeedError, CancelledError, BusyError):
            raise
        except Exception as error:
            reply = _failure(error, key, store.certificates)
        if store.login and reply.status in (401, 403) and not reply.remedy:
            return reply._replace(remedy=f"{store.login.remedy} {PUBLIC_REMEDY}")
        return reply

    def move_to(self, region: str) -> None:
        self._config = self._config | {"region": region}

    def _new_store(self) -> _Store:
        new = getattr(obstore.get()._store, f"{self._service}Store")
        config, login, certificates = dict(self._config), None, ""
        if self._service == "S3":
            aws = AwsSettings(self._bucket, config)
            config, login, endpoint, certificates = (
                aws.store_config(),
                aws.login(),
                aws.endpoint,
                aws.certificates,
            )
        else:
            key, *variables = _ENDPOINTS[self._service]
            endpoint = str(config.get(key) or first_variable(*variables))
        if self._service == "GCS":
            config, login = with_google_login(self.name, config)
        config |= {"credential_provider": login} if login else {}
        patience = timedelta(seconds=self.options.timeout_s)
        client = {"allow_http": True, "connect_timeout": patience, "read_timeout": patience, "timeout": "1h"}
        try:
            client |= obstore_options(endpoint, certificates) | config.pop("client_options", {})
            native = new(self._bucket, client_options=client, retry_config={"max_retries": 0}, **config)
            return _Store(native, login, certificates)
        except Exception as error:
            named = re.search(r"key: ['\"](\w+)['\"]", str(error))
            cause = f"it does not know the key {named[1]!r}" if named else type(error).__name__
        if not named and bundle(certificates).unusable:
            raise StorageError(
                f"{self.name}: TLS cannot be set up.",
                remedy=Transit.to("https://", certificates).untrusted().remedy,
            )
        raise BadValueError(
            f"{self.name}: obstore's {self._service}Store refuses storage_options or the environment "
            f"({cause}). {REMEDIES[self._service]}"
        )

    def route(self, key: str) -> Route:
        return (_SignedRoute if self.signs_links else _DirectRoute)(self, key)

    def keys_under(self, prefix: str, *, one_page: bool = False, is_deep: bool = True) -> list[str]:
        keys: list[str] = []

        def list_all(store: _Store) -> Reply:
            if is_deep:
                pages = obstore.get().list(store.native, prefix, chunk_size=1000)
                entries: Any = next(pages, []) if one_page else pages.collect()
            else:
                entries = obstore.get().list_with_delimiter(store.native, prefix)["objects"]
            keys[:] = [entry["path"] for entry in entries]
            return Reply(200)

        name = f"{self.name}/{prefix}"
        reply = retried(name, self.options, partial(self.attempt, list_all, prefix))
        if reply.status in (401, 403) and not reply.cause:
            raise CannotListError(
                f"{name}: listing is denied ({reply.status}). {reply.remedy or self.remedy}"
            )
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
        return self._bucket.attempt(partial(self._get, begin, end), self._key)

    def _get(self, begin: int, end: int, store: _Store) -> Reply:
        result = obstore.get().get(store.native, self._key, options={"range": (begin, end)})
        meta, (first, stop) = result.meta, result.range
        headers = {"content-range": f"bytes {first}-{stop - 1}/{meta['size']}", "etag": meta["e_tag"] or ""}
        if meta["e_tag"]:  # Without one, the time would pass for a version, and obstore may have made it up.
            headers["last-modified"] = formatdate(meta["last_modified"].timestamp(), usegmt=True)
        return Reply(206, headers, memoryview(result.bytes()))


class _SignedRoute(_BucketRoute, LinkRoute):
    """obstore signs a link, and the cheaper HTTP thread reads it. Only S3 lets every reader sign."""

    def _ask_anew(self, begin: int, end: int, refused: Link | None) -> Reply:
        return self._bucket.attempt(partial(self._ask_signed, begin, end), self._key)

    def _ask_signed(self, begin: int, end: int, store: _Store) -> Reply:
        url = obstore.get().sign(store.native, "GET", self._key, LINK_LIFETIME)
        reply = self._ask_at(Link(url, certificates=store.certificates), begin, end)
        return (reply.status in (400, 403) and _s3_refusal(bytes(reply.body).decode("latin-1"))) or reply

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

    def files_at_top(self) -> list[str]:
        keys = self._bucket.keys_under(self._prefix, is_deep=False)
        return sorted(key.removeprefix(self._prefix) for key in keys if key.startswith(self._prefix))
