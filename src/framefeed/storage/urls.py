"""Telling URLs from paths, and showing them without their secrets."""

import re

WEB_SCHEMES = ("http", "https")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)


def scheme_of(location: str) -> str | None:
    """In lower case, or None for a path."""
    found = _URL.fullmatch(location)
    return found[1].lower() if found else None


def shown(location: str) -> str:
    """A URL without its user name, password, query and fragment. Paths and object keys stay whole."""
    if (scheme := scheme_of(location)) is None:
        return location
    rest = location.partition("://")[2]
    if scheme in WEB_SCHEMES:
        rest = re.split("[?#]", rest)[0]
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
