"""`storage_options` and the environment: what framefeed reads itself, and what it hands to a service."""

import hashlib
import importlib.util
import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from framefeed.arguments import whole_number
from framefeed.errors import BadTypeError, BadValueError
from framefeed.storage.shared_file import byte_count

FETCH_AHEAD_BYTES = 1 << 28
_OWN = ("fetch_ahead", "disk_cache", "retries", "timeout_s")
SERVICES = {"s3": "S3", "s3a": "S3", "gs": "GCS", "gcs": "GCS", "az": "Azure"}
REMEDIES = {
    "S3": "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION, or AWS_PROFILE.",
    "GCS": "Check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
    "Azure": "Check AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY.",
}
PUBLIC_REMEDY = "For a public bucket, pass storage_options={'skip_signature': True}."
_PREFIXES = {"S3": ("aws_",), "GCS": ("google_",), "Azure": ("azure_storage_", "azure_")}
# fsspec's names, which many users have written down already.
_ALIASES = {
    "S3": {
        "key": "access_key_id",
        "secret": "secret_access_key",
        "token": "session_token",
        "endpoint_url": "endpoint",
        "region_name": "region",
        "profile_name": "profile",
        "requester_pays": "request_payer",
    },
    "GCS": {"endpoint_url": "base_url"},
    "Azure": {"sas_token": "sas_key"},
}


@dataclass(frozen=True)
class RemoteOptions:
    """Immutable; pickles with its credentials, and never prints them."""

    fetch_ahead: int
    disk_cache: int | None
    """Bytes: 0 for no cache, and None for a size that suits the disk."""
    retries: int
    timeout_s: float
    service: Mapping[str, Any] = field(repr=False)

    def only(self, name: str, *allowed: str) -> None:
        """Refuse the service options that `name` has no use for."""
        if unknown := [key for key in self.service if key not in allowed]:
            raise BadValueError(
                f"{name}: storage_options has the unknown key {unknown[0]!r}. "
                f"Choose from {[*allowed, *_OWN]}."
            )


def remote_options(given: Mapping[str, Any] | None) -> RemoteOptions:
    if not isinstance(given, Mapping | None):
        raise BadTypeError(f"storage_options must be a dict, not {type(given).__name__}.")
    given = {key: value for key, value in (given or {}).items() if value is not None}
    timeout_s = given.get("timeout_s", 20.0)
    if not isinstance(timeout_s, int | float) or not 0 < timeout_s < math.inf:
        raise BadValueError(f"timeout_s must be a positive number of seconds, not {timeout_s!r}.")
    fetch_ahead, disk_cache = given.get("fetch_ahead", "auto"), given.get("disk_cache", 0)
    return RemoteOptions(
        FETCH_AHEAD_BYTES if fetch_ahead == "auto" else byte_count("fetch_ahead", fetch_ahead),
        None if disk_cache == "auto" else byte_count("disk_cache", disk_cache),
        whole_number("retries", given.get("retries", 7), 0),
        timeout_s,
        {key: value for key, value in given.items() if key not in _OWN},
    )


def store_config(service: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options under obstore's short names."""
    config, nested = {}, given.get("client_kwargs", {})
    if not isinstance(nested, Mapping):
        raise BadTypeError(f"client_kwargs in storage_options must be a dict, not {type(nested).__name__}.")
    for key, value in {**nested, **given}.items():
        key = str(key).lower()
        for prefix in _PREFIXES[service]:
            key = key.removeprefix(prefix)
        config["skip_signature" if key == "anon" else _ALIASES[service].get(key, key)] = value
    config.pop("client_kwargs", None)
    config.pop("allow_http", None)  # An endpoint that begins with http:// says so already.
    return config


def cloud_variables() -> list[tuple[str, str]]:
    return sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))


class Credentials:
    """Where a reader's credentials came from when it was opened. Pickles, with no secret."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._has_code = _has_code(storage_options)
        self._variables = digest_of(cloud_variables())

    def can_travel(self) -> bool:
        """Whether a process with today's environment, and none of the user's code, would get the same."""
        return not self._has_code and self._variables == digest_of(cloud_variables())


def _has_code(value: Any) -> bool:
    return any(map(_has_code, value.values())) if isinstance(value, Mapping) else callable(value)


def digest_of(settings: object) -> bytes:
    """Stands for settings in a pickle, which must not hold the environment's secrets."""
    return hashlib.sha256(ascii(settings).encode()).digest()


def is_true(value: object) -> bool:
    return str(value).lower() not in ("none", "", "false", "0", "no", "off")


def hub_constants() -> Any:
    """huggingface_hub's `constants` for the present environment. Its own copy keeps that of its import."""
    return _hub_constants(frozenset(os.environ.items()))


@lru_cache(1)
def _hub_constants(_environment: object) -> Any:
    spec = importlib.util.find_spec("huggingface_hub.constants")
    assert spec and spec.loader
    with warnings.catch_warnings(action="ignore"):  # They are about downloads, which framefeed does not make.
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
