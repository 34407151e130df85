"""From `storage_options` and the environment to obstore's configuration of a bucket."""

import hashlib
import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from framefeed.errors import AccessDeniedError, BadTypeError, UnavailableError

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
        "requester_pays": "request_payer",
    },
    "GCS": {"endpoint_url": "base_url"},
    "Azure": {"sas_token": "sas_key"},
}
_AWS_SOURCES = (
    "access_key_id",
    "web_identity_token_file",
    "container_credentials_relative_uri",
    "container_credentials_full_uri",
    "credential_provider",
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


def aws_setting(config: Mapping[str, Any], key: str) -> bool:
    """Whether the option, or else its variable, is set to anything but a false value."""
    value = config.get(key, os.environ.get(f"AWS_{key.upper()}"))
    return str(value).lower() not in ("none", "", "false", "0", "no", "off")


def with_aws_profile(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """obstore reads neither ~/.aws nor AWS_EC2_METADATA_DISABLED, so those are seen to here."""
    config = dict(config)
    profile = config.pop("profile", None)
    if aws_setting(config, "skip_signature") or (
        not profile and any(aws_setting(config, key) for key in _AWS_SOURCES)
    ):
        return config
    files = [
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    ]
    has_boto3 = importlib.util.find_spec("boto3") is not None
    if not has_boto3 and (profile or os.environ.get("AWS_PROFILE")):
        raise UnavailableError(f"{name}: an AWS profile needs boto3. Run `pip install boto3`.")
    if has_boto3 and (profile or any(os.path.isfile(os.path.expanduser(file)) for file in files)):
        return config | {"credential_provider": _profile_provider(name, profile)}
    if aws_setting({}, "ec2_metadata_disabled"):
        raise AccessDeniedError(f"{name}: no credentials were found. {REMEDIES['S3']} {PUBLIC_REMEDY}")
    return config


def _profile_provider(name: str, profile: str | None) -> Any:
    boto3 = importlib.import_module("boto3")
    provider = importlib.import_module("obstore.auth.boto3").Boto3CredentialProvider
    try:
        return provider(boto3.Session(profile_name=profile))
    except Exception as error:
        cause = type(error).__name__
    raise AccessDeniedError(
        f"{name}: ~/.aws gives no credentials ({cause}). {REMEDIES['S3']} {PUBLIC_REMEDY}"
    )
