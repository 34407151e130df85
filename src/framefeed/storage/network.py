"""Which proxy a request goes through and which certificates it trusts, decided here for every client.

libcurl and obstore each read another set of variables, so neither is left to choose.
"""

import ipaddress
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import certifi

from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.mapping import HAS_MEMORY_FILES, create_memory_file
from framefeed.storage.retry import BROKEN, UNUSABLE, Response
from framefeed.storage.source import ignoring_os_errors

CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "AWS_CA_BUNDLE",
)
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]+)-----END CERTIFICATE-----")
# obstore asks for a machine's own credentials with the client that reads the bucket. No proxy can reach them.
_METADATA_HOSTS = "169.254.0.0/16,fd00:ec2::/32,metadata.google.internal"


class NetworkOptions(NamedTuple):
    """What one service's settings add to the environment's."""

    ca_bundle: str = ""
    """The path of more certificates to trust."""
    pem: str = ""
    """The text of more certificates to trust."""
    proxy: str = ""
    no_proxy: str = ""
    verify: bool = True
    path_as_is: bool = False
    """Whether "." and ".." in a URL's path are names like any other, as they are in a key."""


DEFAULTS = NetworkOptions()


def first_variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def network_variables() -> list[tuple[str, str]]:
    return sorted(
        item
        for item in os.environ.items()
        if item[0] in CERTIFICATE_VARIABLES or item[0].lower().endswith("_proxy")
    )


class Bundle(NamedTuple):
    path: str
    """One file with them all. libcurl parses any other form again for each connection."""
    added: bytes
    """Those that obstore does not find by itself."""
    unusable: tuple[str, ...]
    """The settings that name no certificate."""


def _certificates_in(text: bytes) -> set[bytes]:
    return {b"".join(body.split()) for body in _PEM.findall(text)}


def _read(path: str) -> set[bytes]:
    found, place = set[bytes](), Path(os.path.expanduser(path))
    # OpenSSL finds a folder's certificates under their hashes, which end in a number.
    for file in place.glob("*.[0-9]") if os.path.isdir(place) else [place]:
        with ignoring_os_errors(path):
            found |= _certificates_in(file.read_bytes())
    return found


def _as_pem(certificates: set[bytes]) -> bytes:
    lines = (b"\n".join(re.findall(b".{1,64}", each)) for each in sorted(certificates))
    return b"".join(b"-----BEGIN CERTIFICATE-----\n%b\n-----END CERTIFICATE-----\n" % each for each in lines)


def _gathered(named: dict[str, str], pem: str) -> Bundle:
    base = named.get("SSL_CERT_FILE") or next(filter(os.path.isfile, _SYSTEM_BUNDLES), certifi.where())
    if not named and not pem:
        return Bundle(base, b"", ())
    held = {path: _read(path) for path in {base, *named.values()}}
    unusable = tuple(f"{origin} ({path})" for origin, path in named.items() if not held[path])
    everything = set[bytes]().union(*held.values(), _certificates_in(pem.encode()))
    added = everything - held[base]
    if added and HAS_MEMORY_FILES:
        Path(base := f"/proc/self/fd/{create_memory_file('certificates')}").write_bytes(_as_pem(everything))
    elif added:
        base = next((path for path in named.values() if held[path] & added), base)
    return Bundle(os.path.expanduser(base), _as_pem(added), unusable)


_bundles: ProcessLocal[Lru[Bundle]] = ProcessLocal(lambda: Lru(64))


def bundle(options: NetworkOptions = DEFAULTS) -> Bundle:
    """The certificates to trust: the machine's or SSL_CERT_FILE's, and any others that are named or given."""
    named = {name: path for name in CERTIFICATE_VARIABLES if (path := os.environ.get(name))}
    named |= {"the AWS profile's ca_bundle": options.ca_bundle} if options.ca_bundle else {}
    return _bundles.get().get((*named.items(), options.pem), lambda: _gathered(named, options.pem))


def _proxy_for(url: str) -> tuple[str, str]:
    """Its URL and its variable, whatever the host."""
    scheme = url.partition(":")[0].lower()
    for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY"):
        # In a CGI program, HTTP_PROXY is a header of whoever called it.
        if (proxy := os.environ.get(name)) and (name != "HTTP_PROXY" or "REQUEST_METHOD" not in os.environ):
            return proxy if "://" in proxy else f"http://{proxy}", name
    return "", ""


def _exempt_hosts() -> list[str]:
    return first_variable("no_proxy", "NO_PROXY").lower().replace(",", " ").split()


def _is_exempt(url: str, more: str = "") -> bool:
    for entry in _exempt_hosts() + more.lower().replace(",", " ").split():
        with suppress(ValueError):
            host = (parts := urlsplit(url)).hostname or ""
            name = entry.removesuffix(f":{parts.port}").lstrip("*.").strip("[]")
            if entry == "*" or f".{host}".endswith(f".{name}"):
                return True
            if ipaddress.ip_address(host) in ipaddress.ip_network(name, strict=False):
                return True
    return False


@dataclass(frozen=True)
class Connection:
    """How this process reaches one host, and the words for what goes wrong on the way."""

    proxy: str = field(repr=False)
    proxy_variable: str
    bundle: Bundle | None = field(repr=False)
    """None where neither the host nor the proxy speaks TLS."""
    options: NetworkOptions = field(repr=False)

    @staticmethod
    def to(url: str, options: NetworkOptions = DEFAULTS) -> "Connection":
        proxy, variable = (options.proxy, "proxy_url") if options.proxy else _proxy_for(url)
        if proxy and _is_exempt(url, options.no_proxy):
            proxy = variable = ""
        has_tls = "https:" in (url[:6].lower(), proxy[:6].lower())
        return _shared(proxy, variable, bundle(options) if has_tls else None, options)

    def untrusted(self) -> Response:
        remedy = (
            "Name a PEM file with its issuer in SSL_CERT_FILE or REQUESTS_CA_BUNDLE. If one does, check the "
            "certificate's dates and host name."
        )
        if self.bundle and self.bundle.unusable:
            remedy = f"No certificate can be read from {self.bundle.unusable[0]}: name a PEM file there."
        cause = f"the server's certificate is not trusted{self._through()}"
        return Response(UNUSABLE, cause=cause, remedy=remedy)

    def refused(self, status: int | None) -> Response:
        """The response for a request that the proxy refuses."""
        cause = f"{self._proxy_name()} refuses the request" + (f" ({status})" if status else "")
        wanted = "Put its user and password into" if status == 407 else "Check"
        is_passing = status is None or Response(status).is_transient
        remedy = f"{wanted} {self.proxy_variable}, or add the host to NO_PROXY."
        return Response(BROKEN if is_passing else UNUSABLE, cause=cause, remedy=remedy)

    def broken(self, cause: str) -> Response:
        remedy = f"Check {self.proxy_variable}, or add the host to NO_PROXY." if self.proxy else ""
        return Response(BROKEN, cause=cause + self._through(), remedy=remedy)

    def _proxy_name(self) -> str:
        return f"the proxy {self.proxy.rpartition('@')[2].rpartition('://')[2]}".removesuffix("/").strip()

    def _through(self) -> str:
        return f", through {self._proxy_name()}" if self.proxy else ""


_shared = lru_cache(64)(Connection)  # Each open file has one.


def obstore_options(endpoint: str) -> dict[str, str | bytes]:
    """Its client's options. With no `endpoint`, obstore chooses a host, which speaks HTTPS."""
    url, options = endpoint or "https://", dict[str, str | bytes]()
    if proxy := _proxy_for(url)[0]:
        # obstore knows no ports in NO_PROXY, and takes no * for an address.
        own = urlsplit(url).hostname if _is_exempt(url) else None
        exempt = ",".join(filter(None, [*_exempt_hosts(), _METADATA_HOSTS, own]))
        options = {"proxy_url": proxy, "proxy_excludes": exempt}
    if added := bundle().added:
        options["root_certificate"] = added
    return options
