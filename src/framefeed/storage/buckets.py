"""What s3://, gs:// and az:// have in common: a bucket, its identity, and a prefix of it as a folder."""

import re
from abc import ABC, abstractmethod

from framefeed.counters import Counters
from framefeed.errors import CannotListError, StorageError
from framefeed.storage.network import network_variables
from framefeed.storage.options import (
    PUBLIC_REMEDY,
    REMEDIES,
    SERVICES,
    RemoteOptions,
    cloud_variables,
    digest_of,
    store_config,
)
from framefeed.storage.remote import RemoteFolder, RemoteObject
from framefeed.storage.retry import Response, refusal
from framefeed.storage.source import Source

MAX_CLIENTS = 64
"""How many buckets' credentials and connections a process keeps, for all of their readers to share."""
_ADDRESS_OPTIONS = ("endpoint", "endpoint_url_s3", "base_url", "account_name", "prefix")


class Bucket(ABC):
    """Thread-safe. Pickles as its configuration."""

    def __init__(self, scheme: str, bucket: str, options: RemoteOptions) -> None:
        self.name, self.options = f"{scheme}://{bucket}", options
        self._bucket, self._service = bucket, SERVICES[scheme]
        self._config = store_config(self._service, options.service)
        self.remedy = f"{REMEDIES[self._service]} {PUBLIC_REMEDY}"
        settings = self.name, self._config, options.timeout_s, cloud_variables(), network_variables()
        self._client_key = digest_of(settings)
        self.address = self._address()

    def _address(self, *more: str) -> str:
        """Tells the bucket from those of its name on other servers, in the keys of stored files."""
        parts = [str(self._config.get(key, "")) for key in _ADDRESS_OPTIONS]
        parts += [
            value for key, value in cloud_variables() if re.search("ENDPOINT|BASE_URL|ACCOUNT_NAME", key)
        ]
        return f"{self.name}@{','.join(re.sub('//.*@|[?].*', '', part) for part in (*parts, *more))}"

    @abstractmethod
    def object(self, key: str) -> RemoteObject: ...

    @abstractmethod
    def keys_under(self, prefix: str, *, recursive: bool = True, one_page: bool = False) -> list[str]:
        """The keys below a prefix, which is empty or ends with a slash.

        Unless it is `recursive`, it gives each folder there as one key that ends with a slash.
        """

    def _listing_error(self, prefix: str, response: Response) -> StorageError:
        name = f"{self.name}/{prefix}"
        if response.status in (401, 403) and not response.cause:
            remedy = response.remedy or self.remedy
            return CannotListError(f"{name}: listing is denied ({response.status}). {remedy}")
        return refusal(name, response, self.remedy)


class BucketFolder(RemoteFolder):
    def __init__(self, bucket: Bucket, key: str, counters: Counters) -> None:
        super().__init__(f"{bucket.name}/{key}".rstrip("/"), counters)
        self._bucket, self._prefix = bucket, f"{key}/" if key else ""
        self._odd_names = frozenset[str]()
        """Listed names such as "a//b", which as paths would lead to another key."""

    def open(self, relative: str, head_bytes: int = 0) -> Source:
        return self._open(relative if relative in self._odd_names else self._inside(relative), head_bytes)

    def _object(self, relative: str) -> RemoteObject:
        return self._bucket.object(self._prefix + relative)

    def _list(self, relative: str, **how: bool) -> list[str]:
        prefix = self._prefix + (relative.strip("/") and f"{relative.strip('/')}/")
        keys = self._bucket.keys_under(prefix, **how)
        names = sorted(key.removeprefix(self._prefix) for key in keys if key.startswith(prefix))
        self._odd_names |= {name for name in names if {"", "."} & {*name.removesuffix("/").split("/")}}
        return names
