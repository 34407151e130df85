"""The certificates that every client trusts: the machine's or SSL_CERT_FILE's, and any others named."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import certifi

from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.mapping import HAS_MEMORY_FILES, create_memory_file

VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]+)-----END CERTIFICATE-----")


class Bundle(NamedTuple):
    path: str
    """One file with them all. libcurl parses any other form again for each connection."""
    added: bytes
    """Those that obstore does not find by itself."""
    unusable: tuple[str, ...]
    """The settings that name no certificate."""


def _read(path: str) -> set[bytes]:
    found, place = set[bytes](), Path(os.path.expanduser(path))
    # OpenSSL finds a folder's certificates under their hashes, which end in a number.
    for file in place.glob("*.[0-9]") if os.path.isdir(place) else [place]:
        with suppress(OSError):
            found.update(b"".join(body.split()) for body in _PEM.findall(file.read_bytes()))
    return found


def _as_pem(certificates: set[bytes]) -> bytes:
    lines = (b"\n".join(re.findall(b".{1,64}", each)) for each in sorted(certificates))
    return b"".join(b"-----BEGIN CERTIFICATE-----\n%b\n-----END CERTIFICATE-----\n" % each for each in lines)


def _gathered(named: dict[str, str]) -> Bundle:
    base = named.get("SSL_CERT_FILE") or next(filter(os.path.isfile, _SYSTEM_BUNDLES), certifi.where())
    if not named:
        return Bundle(base, b"", ())
    held = {path: _read(path) for path in {base, *named.values()}}
    unusable = tuple(f"{origin} ({path})" for origin, path in named.items() if not held[path])
    everything = set[bytes]().union(*held.values())
    added = everything - held[base]
    if added and HAS_MEMORY_FILES:
        Path(base := f"/proc/self/fd/{create_memory_file('certificates')}").write_bytes(_as_pem(everything))
    elif added:
        base = next(path for path in named.values() if held[path] & added)
    return Bundle(os.path.expanduser(base), _as_pem(added), unusable)


_bundles: ProcessLocal[Lru[Bundle]] = ProcessLocal(lambda: Lru(64, lambda _: 1))


def bundle(own: str = "") -> Bundle:
    """For this process alone. `own` is the path that an AWS profile gives."""
    named = {name: path for name in VARIABLES if (path := os.environ.get(name))}
    named |= {"the AWS profile's ca_bundle": own} if own else {}
    return _bundles.get().get(tuple(named.items()), lambda: _gathered(named))
