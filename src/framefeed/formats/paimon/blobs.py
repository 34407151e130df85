"""The files that a table's descriptors point into. Paimon never changes a file that it has written."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from framefeed.formats.lerobot_base.libraries import LibrarySource
from framefeed.formats.paimon.snapshot import Snapshot
from framefeed.formats.paimon.warehouse import S3_SCHEMES, local_path, s3_options
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.locations import open_source
from framefeed.storage.options import remote_options, store_config
from framefeed.storage.source import Access, Source
from framefeed.storage.urls import scheme_of, shown

MAX_OPEN_FILES = 1 << 16


class BlobFiles:
    """Those on disk and on S3 are read as any other file is. The rest need pypaimon and its catalog."""

    def __init__(self, snapshot: Snapshot, catalog: Mapping[str, Any] | None, access: Access) -> None:
        self._snapshot, self._catalog, self._access = snapshot, catalog, access
        self._files: ProcessLocal[Lru[Source]] = ProcessLocal(partial(Lru, MAX_OPEN_FILES))

    def open(self, uri: str) -> Source:
        if (file := self._files.get().peek(uri)) is not None:
            return file
        with self._snapshot.files.missing_as_changed():
            return self._files.get().get(uri, partial(self._open, uri))

    def _open(self, uri: str) -> Source:
        if path := local_path(uri):
            return open_source(path, self._access)
        if self._catalog is None or scheme_of(uri) not in S3_SCHEMES:
            return _CatalogFile(self._snapshot, uri, self._access)
        given = store_config("S3", self._access.storage_options or {})
        options = s3_options(self._catalog, urlsplit(uri).netloc)
        if "endpoint" in given:
            options.pop("virtual_hosted_style_request", None)
        if {"access_key_id", "credential_provider", "profile", "skip_signature"} & given.keys():
            options = {
                key: each for key, each in options.items() if not key.endswith(("_id", "_key", "_token"))
            }
        return open_source(uri, Access(self._access.counters, options | given))


class _CatalogFile(LibrarySource):
    def __init__(self, snapshot: Snapshot, uri: str, access: Access) -> None:
        super().__init__(access.counters, remote_options(access.storage_options))
        self._snapshot, self._uri = snapshot, uri
        self.name, self.size = shown(uri), snapshot.with_files(lambda files: files.get_file_size(uri))
        self.identity = f"{self.name}:{self.size}"

    def _read(self, offset: int, length: int) -> bytes:
        def read(files: Any) -> bytes:
            with files.new_input_stream(self._uri) as stream:
                stream.seek(offset)
                data = b""
                while len(data) < length and (more := stream.read(length - len(data))):
                    data += more
            return data

        return self._snapshot.with_files(read)
