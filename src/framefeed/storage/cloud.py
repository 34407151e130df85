"""gs:// and az://, through obstore."""

import importlib
import importlib.util
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import CancelledError
from datetime import timedelta
from email.utils import formatdate
from functools import partial
from importlib.machinery import ExtensionFileLoader
from typing import Any
from urllib.parse import unquote

from framefeed.errors import BadValueError, FramefeedError, StorageError, UnavailableError
from framefeed.executor import BusyError
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.buckets import MAX_CLIENTS, Bucket
from framefeed.storage.gcs import GoogleCredentials, with_google_credentials
from framefeed.storage.mapping import HAS_MEMORY_FILES, create_memory_file
from framefeed.storage.network import Connection, bundle, first_variable, obstore_options
from framefeed.storage.options import PUBLIC_REMEDY, REMEDIES
from framefeed.storage.remote import RemoteObject
from framefeed.storage.retry import UNUSABLE, Response, retried

_ENDPOINTS = {
    "GCS": ("base_url", "GOOGLE_BASE_URL"),
    "Azure": ("endpoint", "AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_NATIVE = "obstore._obstore"
# Loading the library puts these into sys.modules.
_SUBMODULES = ("obstore._store", "obstore.exceptions")


def _load() -> Any:
    """obstore's native module, in a form that works in a forked child.

    obstore's threads start once for each loaded copy of its library. A forked child inherits a copy whose
    threads are gone, and hangs on its first request. So a process that finds the library loaded already
    loads a copy of its own.
    """
    if _NATIVE not in sys.modules:
        return importlib.import_module(_NATIVE)
    installed = {name: sys.modules[name] for name in _SUBMODULES if name in sys.modules}
    try:
        if HAS_MEMORY_FILES:
            # The descriptor stays open, since the dynamic loader knows a library by its path.
            return _load_copy(f"/proc/self/fd/{create_memory_file('obstore')}")
        with tempfile.TemporaryDirectory() as folder:
            return _load_copy(os.path.join(folder, "_obstore.so"))
    except (OSError, ImportError) as error:
        raise UnavailableError(
            f"obstore cannot be loaded afresh in this process ({error}). Leave num_workers at 0, or pass "
            'multiprocessing_context="spawn", and do not import obstore before framefeed reads.'
        ) from None
    finally:
        sys.modules.update(installed)


def _load_copy(path: str) -> Any:
    shutil.copyfile(str(sys.modules[_NATIVE].__file__), path)
    loader = ExtensionFileLoader(f"framefeed_{os.getpid()}._obstore", path)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


obstore = ProcessLocal(_load)
_stores: ProcessLocal[Lru[tuple[Any, GoogleCredentials | None]]] = ProcessLocal(lambda: Lru(MAX_CLIENTS))


def _without_key(text: str, key: str) -> str:
    """obstore's message, less the words that the user chose. The URL of a request for credentials stays."""
    text = re.sub(f"(location|path) {re.escape(key)}[ :]", "", text, count=1)
    url = re.search(r"GET (([^\s?]+)\S*)", text)
    if url and (unquote(url[2]).endswith(f"/{key}") or re.search("list-type=2|comp=list", url[1])):
        return text.replace(url[1], "")
    return text


def _failure(error: Exception, key: str) -> Response:
    """obstore gives the status only in its message, which goes no further. See Note [Secrets]."""
    if isinstance(error, UnicodeError) or str(error).startswith("Could not parse path"):
        return Response(UNUSABLE, cause="its key has an empty part or a character that is not text")
    text = _without_key(str(error).partition("\n")[0], key)
    status = re.search(r"status code: (\d{3})", text)
    url = re.search(r"Error performing [A-Z]+ (https?://[^/\s]+)", str(error))
    connection = Connection.to(url[1] if url else "")
    inner = "" if status else str(error).rpartition("HttpError {")[2].partition("source:")[2]
    if "InvalidCertificate" in inner:
        return connection.untrusted()
    if "ProxyAuthRequired" in inner or (status and status[1] == "407"):
        return connection.refused(407)
    if "TunnelUnsuccessful" in inner:
        return connection.refused(None)
    if status and int(status[1]) >= 429:
        return Response(int(status[1]))
    if re.search(r"(?i)token request|credential|/api/token|metadata/identity", text.partition("code: ")[0]):
        return Response(401)
    if status:
        return Response(int(status[1]))
    if "non-partial response" in text:
        return Response(200)
    if "redirect" in text:
        return Response(UNUSABLE, cause="it redirects, and does not say where to")
    return connection.broken("the connection broke, stalled, or gave other bytes than were asked for")


class ObstoreBucket(Bucket):
    def send(self, call: Callable[[Any], Response], key: str) -> Response:
        """One try at a call that takes obstore's store, with fresh credentials."""
        store, credentials = _stores.get().get(self._client_key, self._new_store)
        if credentials and (fault := credentials.renew()):
            return fault
        try:
            response = call(store)
        except (FramefeedError, CancelledError, BusyError):
            raise
        except Exception as error:
            response = _failure(error, key)
        if credentials and response.status in (401, 403) and not response.remedy:
            return response._replace(remedy=f"{credentials.remedy} {PUBLIC_REMEDY}")
        return response

    def _new_store(self) -> tuple[Any, GoogleCredentials | None]:
        new = getattr(obstore.get()._store, f"{self._service}Store")
        config, credentials = dict(self._config), None
        key, *variables = _ENDPOINTS[self._service]
        endpoint = str(config.get(key) or first_variable(*variables))
        if self._service == "GCS":
            config, credentials = with_google_credentials(self.name, config)
        config |= {"credential_provider": credentials} if credentials else {}
        patience = timedelta(seconds=self.options.timeout_s)
        client = {"allow_http": True, "connect_timeout": patience, "read_timeout": patience, "timeout": "1h"}
        try:
            client |= obstore_options(endpoint) | config.pop("client_options", {})
            store = new(self._bucket, client_options=client, retry_config={"max_retries": 0}, **config)
            return store, credentials
        except Exception as error:
            named = re.search(r"key: ['\"](\w+)['\"]", str(error))
            cause = f"it does not know the key {named[1]!r}" if named else type(error).__name__
        if not named and bundle().unusable:
            raise StorageError(
                f"{self.name}: TLS cannot be set up.",
                remedy=Connection.to("https://").untrusted().remedy,
            )
        raise BadValueError(
            f"{self.name}: obstore's {self._service}Store refuses storage_options or the environment "
            f"({cause}). {REMEDIES[self._service]}"
        )

    def object(self, key: str) -> RemoteObject:
        return _ObstoreObject(self, key)

    def keys_under(self, prefix: str, *, recursive: bool = True, one_page: bool = False) -> list[str]:
        keys: list[str] = []

        def list_keys(store: Any) -> Response:
            if recursive:
                pages = obstore.get().list(store, prefix, chunk_size=1000)
                entries: Any = next(pages, []) if one_page else pages.collect()
            else:
                found = obstore.get().list_with_delimiter(store, prefix)
                entries = found["objects"] + [{"path": f"{each}/"} for each in found["common_prefixes"]]
            keys[:] = [entry["path"] for entry in entries]
            return Response(200)

        response = retried(f"{self.name}/{prefix}", self.options, lambda _: self.send(list_keys, prefix))
        if not response.ok:
            raise self._listing_error(prefix, response)
        return keys


class _ObstoreObject(RemoteObject):
    """obstore makes the request, on a thread that waits for it."""

    def __init__(self, bucket: ObstoreBucket, key: str) -> None:
        super().__init__(f"{bucket.name}/{key}", f"{bucket.address}/{key}", bucket.options, bucket.remedy)
        self._bucket, self._key = bucket, key

    def get_range(self, begin: int, end: int, stale_link: object) -> Response:
        return self._bucket.send(partial(self._get, begin, end), self._key)

    def _get(self, begin: int, end: int, store: Any) -> Response:
        result = obstore.get().get(store, self._key, options={"range": (begin, end)})
        meta, (first, stop) = result.meta, result.range
        headers = {"content-range": f"bytes {first}-{stop - 1}/{meta['size']}", "etag": meta["e_tag"] or ""}
        if meta["e_tag"]:  # Without one, the time would pass for a version, and obstore may have made it up.
            headers["last-modified"] = formatdate(meta["last_modified"].timestamp(), usegmt=True)
        return Response(206, headers, memoryview(result.bytes()))
