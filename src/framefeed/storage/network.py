"""Which proxy a request goes through and which certificates it trusts, decided here for every client.

libcurl and obstore each read another set of variables, so neither is left to choose.
"""

import ipaddress
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import urlsplit

from framefeed.storage import certificates
from framefeed.storage.route import BROKEN, UNUSABLE, Reply

# obstore asks for a machine's own credentials with the client that reads the bucket. No proxy can reach them.
_METADATA_HOSTS = "169.254.0.0/16,fd00:ec2::/32,metadata.google.internal"


def first_variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def network_variables() -> list[tuple[str, str]]:
    return sorted(
        item
        for item in os.environ.items()
        if item[0] in certificates.VARIABLES or item[0].lower().endswith("_proxy")
    )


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


def _is_exempt(url: str) -> bool:
    for entry in _exempt_hosts():
        with suppress(ValueError):
            host = (parts := urlsplit(url)).hostname or ""
            name = entry.removesuffix(f":{parts.port}").lstrip("*.").strip("[]")
            if entry == "*" or f".{host}".endswith(f".{name}"):
                return True
            if ipaddress.ip_address(host) in ipaddress.ip_network(name, strict=False):
                return True
    return False


@dataclass(frozen=True)
class Transit:
    """How this process reaches one host, and the words for what goes wrong on the way."""

    proxy: str = field(repr=False)
    proxy_variable: str
    bundle: certificates.Bundle | None = field(repr=False)
    """None where neither the host nor the proxy speaks TLS."""

    @staticmethod
    def to(url: str, own_certificates: str = "") -> "Transit":
        proxy, variable = _proxy_for(url)
        if proxy and _is_exempt(url):
            proxy = variable = ""
        has_tls = "https:" in (url[:6].lower(), proxy[:6].lower())
        return _shared(proxy, variable, certificates.bundle(own_certificates) if has_tls else None)

    def untrusted(self) -> Reply:
        remedy = (
            "Name a PEM file with its issuer in SSL_CERT_FILE or REQUESTS_CA_BUNDLE. If one does, check the "
            "certificate's dates and host name."
        )
        if self.bundle and self.bundle.unusable:
            remedy = f"No certificate can be read from {self.bundle.unusable[0]}: name a PEM file there."
        cause = f"the server's certificate is not trusted{self._through()}"
        return Reply(UNUSABLE, cause=cause, remedy=remedy)

    def refused(self, status: int | None) -> Reply:
        """By the proxy."""
        cause = f"{self._proxy_name()} refuses the request" + (f" ({status})" if status else "")
        wanted = "Put its user and password into" if status == 407 else "Check"
        is_passing = status is None or Reply(status).is_transient
        remedy = f"{wanted} {self.proxy_variable}, or add the host to NO_PROXY."
        return Reply(BROKEN if is_passing else UNUSABLE, cause=cause, remedy=remedy)

    def broken(self, cause: str) -> Reply:
        remedy = f"Check {self.proxy_variable}, or add the host to NO_PROXY." if self.proxy else ""
        return Reply(BROKEN, cause=cause + self._through(), remedy=remedy)

    def _proxy_name(self) -> str:
        return f"the proxy {self.proxy.rpartition('@')[2].rpartition('://')[2]}".removesuffix("/").strip()

    def _through(self) -> str:
        return f", through {self._proxy_name()}" if self.proxy else ""


_shared = lru_cache(64)(Transit)  # Each open file has one.


def obstore_options(endpoint: str, own_certificates: str) -> dict[str, str | bytes]:
    """Its client's options. With no `endpoint`, obstore chooses a host, which speaks HTTPS."""
    url, options = endpoint or "https://", dict[str, str | bytes]()
    if proxy := _proxy_for(url)[0]:
        # obstore knows no ports in NO_PROXY, and takes no * for an address.
        own = urlsplit(url).hostname if _is_exempt(url) else None
        exempt = ",".join(filter(None, [*_exempt_hosts(), _METADATA_HOSTS, own]))
        options = {"proxy_url": proxy, "proxy_excludes": exempt}
    if added := certificates.bundle(own_certificates).added:
        options["root_certificate"] = added
    return options
