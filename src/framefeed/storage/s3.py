"""s3://. Each request is signed in its headers, as AWS's own tools do, and libcurl sends it."""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementTree

from framefeed.errors import BadValueError
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.aws import AwsSettings, Keys
from framefeed.storage.buckets import MAX_CLIENTS, Bucket
from framefeed.storage.network import NetworkOptions
from framefeed.storage.options import PUBLIC_REMEDY, RemoteOptions
from framefeed.storage.remote import RemoteObject
from framefeed.storage.retry import UNUSABLE, Response, retried
from framefeed.storage.shared_answers import is_for_helpers
from framefeed.storage.web import MAX_PAGE_BYTES, Link, LinkedObject, follow, header_line

SIGNATURE_LIFETIME_S = 720
"""S3 takes a signature for 15 minutes. It does not cover the range, so it serves all reads of its object."""
# The options are obstore's. Those that only tune its HTTP client, or that concern writing, have no effect.
_OPTIONS = re.compile(
    "access_key_id|secret_access_key|session_token|credential_provider|profile|skip_signature|(default_)?region|"
    "endpoint(_url_s3)?|virtual_hosted_style_request|prefix|request_payer|s3_express|sse_customer_key_base64|"
    "web_identity_token_file|role_arn|role_session_name|sts_endpoint|metadata_endpoint|"
    "container_(credentials_(full|relative)_uri|authorization_token_file)|default_headers|user_agent|"
    "proxy_(url|excludes|ca_certificate)|root_certificate|allow_invalid_certificates|"
    "allow_http|(connect_|read_|pool_idle_)?timeout|http[12]_.*|pool_max_idle_per_host|randomize_addresses|"
    "default_content_type|imdsv1_fallback|unsigned_payload|checksum_algorithm|conditional_put|copy_if_not_exists|"
    "disable_(tagging|bulk_delete)|server_side_encryption|sse_(bucket_key_enabled|kms_key_id)|bucket(_name)?"
)
_RENEW = "Get new credentials, or use a profile or a role, which are renewed."
# The cause and the remedy for each of S3's own words for a refusal, which it gives with 400 or 403.
_REFUSALS = {
    "ExpiredToken": ("the session token has expired", _RENEW),
    "TokenRefreshRequired": ("the session token has expired", _RENEW),
    "InvalidToken": ("the session token is not valid", _RENEW),
    "RequestTimeTooSkewed": ("this machine's clock is too far from the server's", "Set the clock."),
}


_EMPTY_DIGEST = hashlib.sha256().hexdigest()


def signed(url: str, headers: Mapping[str, str], keys: Keys, region: str, service: str) -> dict[str, str]:
    """The headers of a GET of this URL, which is escaped already, with AWS's Signature Version 4."""
    parts, now = urlsplit(url), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = {**headers, "x-amz-date": now, "x-amz-content-sha256": _EMPTY_DIGEST}
    if keys.token:
        headers["x-amz-s3session-token" if service == "s3express" else "x-amz-security-token"] = keys.token
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    lowered = {"host": host} | {name.lower(): " ".join(str(value).split()) for name, value in headers.items()}
    names = sorted(name for name in lowered if name == "host" or name.startswith(("x-amz-", "content-")))
    query = "&".join(sorted(parts.query.split("&")))
    lines = [f"{name}:{lowered[name]}" for name in names]
    request = "\n".join(["GET", parts.path, query, *lines, "", ";".join(names), _EMPTY_DIGEST])
    scope = f"{now[:8]}/{region}/{service}/aws4_request"
    statement = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    digest = f"AWS4{keys.secret_key}".encode()
    for message in (*scope.split("/"), statement):
        digest = hmac.digest(digest, message.encode(), "sha256")
    fields = f"Credential={keys.access_key}/{scope}, SignedHeaders={';'.join(names)}"
    return headers | {"Authorization": f"AWS4-HMAC-SHA256 {fields}, Signature={digest.hex()}"}


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value or "")


class _Signer:
    """One process's credentials and headers for a bucket. Thread-safe."""

    def __init__(self, settings: AwsSettings) -> None:
        self.credentials, self._is_express = settings.login(), settings.bucket.endswith("--x-s3")

        def option(key: str) -> str:
            return _text(settings.get(key))

        self._network = NetworkOptions(
            settings.ca_bundle,
            option("root_certificate") + option("proxy_ca_certificate"),
            option("proxy_url"),
            option("proxy_excludes"),
            verify=not settings.is_on("allow_invalid_certificates"),
            path_as_is=True,
        )
        self._headers = {
            name: _text(value) for name, value in settings.config.get("default_headers", {}).items()
        }
        self._headers |= {"User-Agent": agent} if (agent := option("user_agent")) else {}
        self._headers |= {"x-amz-request-payer": "requester"} if settings.is_on("request_payer") else {}
        self._object_headers = _encryption_headers(settings.bucket, option("sse_customer_key_base64"))

    def keys(self) -> Keys | Response | None:
        """None for a bucket that is read unsigned."""
        return self.credentials.current(self._is_express) if self.credentials else None

    def link(self, url: str, region: str, lent: Keys | None) -> Link | Response:
        """A signed request, or why there can be none."""
        headers = self._headers | ({} if "?" in url else self._object_headers)
        if isinstance(keys := lent or self.keys(), Response):
            return keys
        if keys:
            headers = signed(url, headers, keys, region, "s3express" if self._is_express else "s3")
        lines = tuple(header_line(*header) for header in headers.items())
        return Link(url, lines, self._network, time.time() + SIGNATURE_LIFETIME_S)


def _encryption_headers(bucket: str, key: str) -> dict[str, str]:
    if not key:
        return {}
    try:
        digest = base64.b64encode(hashlib.md5(base64.b64decode(key), usedforsecurity=False).digest()).decode()
    except ValueError:
        raise BadValueError(f"s3://{bucket}: sse_customer_key_base64 must be base64.") from None
    values = {"algorithm": "AES256", "key": key, "key-MD5": digest}
    return {f"x-amz-server-side-encryption-customer-{name}": value for name, value in values.items()}


_signers: ProcessLocal[Lru[_Signer]] = ProcessLocal(lambda: Lru(MAX_CLIENTS))


class S3Bucket(Bucket):
    """A helper signs with the trainer's keys until S3 refuses them, and only then looks for its own."""

    _lent: Keys | None = None
    _has_refused_lent = False

    def __init__(self, scheme: str, bucket: str, options: RemoteOptions) -> None:
        super().__init__(scheme, bucket, options)
        config = dict(self._config)
        config |= config.pop("client_options", {})
        if unknown := [key for key in config if not _OPTIONS.fullmatch(key)]:
            raise BadValueError(
                f"{self.name}: storage_options has the unknown key {unknown[0]!r}. Remove it."
            )
        settings = self._settings = AwsSettings(bucket, config)
        if settings.profile_endpoint:
            self.address = self._address(settings.profile_endpoint)
        self._root = f"{root}/" if (root := str(config.get("prefix", "")).strip("/")) else ""
        self._region_and_url = settings.region, settings.bucket_url(settings.region)

    def __getstate__(self) -> dict[str, Any]:
        keys = self._signer().keys() if is_for_helpers.get() else None
        return self.__dict__ | {"_lent": keys if isinstance(keys, Keys) else None}

    def _signer(self) -> _Signer:
        key = self._client_key, self._settings.endpoint, self._settings.ca_bundle
        return _signers.get().get(key, partial(_Signer, self._settings))

    def object(self, key: str) -> RemoteObject:
        return _S3Object(self, key)

    def link(self, key: str | None, **query: str) -> Link | Response:
        """A request for an object, or with no key for a listing."""
        region, url = self._region_and_url
        try:
            path = f"?{urlencode(query, quote_via=quote)}" if key is None else f"/{quote(self._root + key)}"
        except UnicodeError:
            return Response(UNUSABLE, cause="its key has a character that is not text")
        url += "/" * (key is None and url.count("/") == 2) + path
        return self._signer().link(url, region, None if self._has_refused_lent else self._lent)

    def explained(self, response: Response, link: Link | Response) -> Response:
        """S3's answer with its cause. If it names another region, the next try goes there."""
        if response.ok or isinstance(link, Response):
            return response
        body = bytes(response.body).decode("latin-1")
        named = re.search("<Region>([a-z0-9-]+)</Region>", body)
        region = response.headers.get("x-amz-bucket-region") or (named[1] if named else "")
        if response.status in (301, 307, 400) and re.fullmatch("[a-z0-9-]+", region):
            self._region_and_url = region, self._settings.bucket_url(region)
            response = response._replace(stale_link=link)
        elif self._lent and response.status in (400, 401, 403):
            self._has_refused_lent, response = True, response._replace(stale_link=link)
        if code := re.search(f"<Code>({'|'.join(_REFUSALS)})</Code>", body):
            return Response(403, {}, b"", *_REFUSALS[code[1]], response.stale_link)
        if response.status == 301:
            return response._replace(
                cause="the bucket is in another region", remedy="Set region and endpoint."
            )
        if response.status in (401, 403) and (credentials := self._signer().credentials):
            return response._replace(remedy=response.remedy or f"{credentials.remedy} {PUBLIC_REMEDY}")
        return response

    def keys_under(self, prefix: str, *, recursive: bool = True, one_page: bool = False) -> list[str]:
        query = {"list-type": "2", "prefix": self._root + prefix} | ({} if recursive else {"delimiter": "/"})

        def send(_stale_link: object) -> Response:
            if isinstance(link := self.link(None, **query), Response):
                return link
            return self.explained(follow(link, [], MAX_PAGE_BYTES, self.options.timeout_s)[0], link)

        keys, tokens = list[str](), set[str]()
        while (response := retried(f"{self.name}/{prefix}", self.options, send)).ok:
            page = _parsed_listing(bytes(response.body))
            if page is None or (token := page[1]) in tokens:
                response = Response(UNUSABLE, cause="the server's answer is not a whole listing")
                break
            keys += [key.removeprefix(self._root) for key in page[0]]
            if one_page or not token:
                return keys
            tokens.add(token)
            query["continuation-token"] = token
        raise self._listing_error(prefix, response)


def _parsed_listing(body: bytes) -> tuple[list[str], str] | None:
    """A page's keys, and the token for the next page if there is one."""
    with suppress(ElementTree.ParseError):
        page = ElementTree.fromstring(body)
        token = page.findtext("{*}NextContinuationToken") or ""
        if page.tag.endswith("ListBucketResult") and (token or page.findtext("{*}IsTruncated") != "true"):
            keys = [key.text for key in page.iterfind("{*}Contents/{*}Key") if key.text]
            folders = [each.text for each in page.iterfind("{*}CommonPrefixes/{*}Prefix") if each.text]
            return [key for key in keys if not key.endswith("/")] + folders, token
    return None


class _S3Object(LinkedObject):
    def __init__(self, bucket: S3Bucket, key: str) -> None:
        super().__init__(f"{bucket.name}/{key}", f"{bucket.address}/{key}", bucket.options, bucket.remedy)
        self._bucket, self._key = bucket, key

    def _get_with_new_link(self, begin: int, end: int, stale_link: object) -> Response:
        link = self._bucket.link(self._key)
        return self._bucket.explained(self._get_at(link, begin, end), link)
