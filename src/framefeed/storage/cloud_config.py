"""From `storage_options` and the environment to a bucket's configuration, under obstore's names."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

from framefeed.errors import BadTypeError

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
    """What a reader was opened with. Pickles, with no secret."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._has_code = _has_code(storage_options)
        self._variables = _digest_of_variables()

    def can_travel(self) -> bool:
        """Whether a process with today's environment, and none of the user's code, would get the same."""
        return not self._has_code and self._variables == _digest_of_variables()


def _has_code(value: Any) -> bool:
    return any(map(_has_code, value.values())) if isinstance(value, Mapping) else callable(value)


def _digest_of_variables() -> bytes:
    return hashlib.sha256(ascii(cloud_variables()).encode()).digest()


def is_true(value: object) -> bool:
    return str(value).lower() not in ("none", "", "false", "0", "no", "off")
