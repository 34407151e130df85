"""S3's endpoint, region and credentials, in the order of precedence of AWS's own tools."""

import configparser
import importlib
import importlib.util
import os
import re
import shlex
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from framefeed.errors import AccessDeniedError, BadValueError, UnavailableError
from framefeed.storage.certificates import bundle
from framefeed.storage.cloud_config import PUBLIC_REMEDY, REMEDIES, aws_setting, is_true
from framefeed.storage.login import Login
from framefeed.storage.network import Transit, first_variable
from framefeed.storage.route import Reply
from framefeed.storage.versions import Version, version_at

_BEFORE_PROFILES = ("skip_signature", "access_key_id", "web_identity_token_file", "credential_provider")
_NEEDS_BOTO3 = ("role_arn", "sso_session", "sso_start_url", "credential_process", "login_session")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_CONTAINER_KEYS = ("credentials_relative_uri", "credentials_full_uri", "authorization_token_file")

_Sections = dict[str, dict[str, str]]


def _file(variable: str, default: str) -> _Sections:
    path = os.path.expanduser(os.path.expandvars(os.environ.get(variable, default)))
    return _sections(path, version_at(path)) if os.path.isfile(path) else {}


@lru_cache(8)
def _sections(path: str, _: Version | None) -> _Sections:
    parser = configparser.RawConfigParser(strict=False)
    try:
        with open(path, encoding="utf-8-sig") as file:
            parser.read_file(file)
        return {" ".join(shlex.split(name)): dict(parser[name]) for name in parser.sections()}
    except (OSError, ValueError, configparser.Error) as error:
        # The parser's message repeats the line, which may be a key.
        line = getattr(error, "lineno", None) or getattr(error, "errors", [[None]])[0][0]
        cause = f"line {line} is malformed" if line else getattr(error, "strerror", "it is not UTF-8 INI")
    raise BadValueError(f"{path} cannot be read: {cause}.", file=path, remedy="Correct it.")


def _nested(section: Mapping[str, str], key: str) -> dict[str, str]:
    """The indented settings under a key."""
    return dict(re.findall(r"^\s*(\w+)\s*=\s*(.*?)\s*$", section.get(key, ""), re.MULTILINE))


def _profile(name: str) -> dict[str, str] | None:
    """With the endpoint that it gives S3 as `endpoint_url`."""
    config = _file("AWS_CONFIG_FILE", "~/.aws/config")
    parts = [config.get("default") if name == "default" else None, config.get(f"profile {name}")]
    parts.append(_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials").get(name))
    if all(part is None for part in parts):
        return None
    profile = {key: value for part in parts for key, value in (part or {}).items() if value}
    if services := profile.get("services"):
        if (section := config.get(f"services {services}")) is None:
            raise BadValueError(
                f"The AWS profile {name!r} names [services {services}], which ~/.aws/config lacks. Add it."
            )
        if endpoint := _nested(section, "s3").get("endpoint_url"):
            profile["endpoint_url"] = endpoint
    return profile


class AwsSettings:
    """What `storage_options`, the variables and ~/.aws say now. Making one sends nothing."""

    def __init__(self, bucket: str, config: Mapping[str, Any]) -> None:
        self._bucket, self._config = bucket, dict(config)
        self._chosen = self._config.pop("profile", None)
        self._named = str(self._chosen or first_variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE"))
        self._name = self._named or "default"
        self._has_keys = aws_setting(config, "skip_signature") or (
            not self._chosen and any(aws_setting(config, key) for key in _BEFORE_PROFILES)
        )
        given = self._config.pop("endpoint", "")
        given = self._config.pop("endpoint_url_s3", given)
        variable = first_variable(*_ENDPOINT_VARIABLES)
        # Whoever gives both a server and its keys does not mean the account in [default].
        is_whole = self._has_keys and (given or variable) and not self._named
        self._found = None if is_whole else _profile(self._name)
        self._profile = profile = self._found or {}
        ignoring = first_variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")
        is_ignored = is_true(ignoring or profile.get("ignore_configured_endpoint_urls"))
        self.profile_endpoint = "" if given or variable or is_ignored else profile.get("endpoint_url", "")
        self.endpoint = str(given or ("" if is_ignored else variable) or self.profile_endpoint).rstrip("/")
        """Empty for Amazon's."""
        self.certificates = profile.get("ca_bundle", "")

    def store_config(self) -> dict[str, Any]:
        config, endpoint, profile = dict(self._config), self.endpoint, self._profile
        regions = (
            config.get("region"),
            os.environ.get("AWS_REGION"),
            config.get("default_region"),
            os.environ.get("AWS_DEFAULT_REGION"),
            profile.get("region"),
        )
        config["region"] = next(filter(None, regions), "us-east-1")
        if endpoint and not re.match(r"(?i)https?://[^/\s]+", endpoint):
            raise BadValueError(f"s3://{self._bucket}: its endpoint must begin with https:// or http://.")
        is_hosted = aws_setting(config, "virtual_hosted_style_request")
        if not endpoint and first_variable(*_ENDPOINT_VARIABLES):  # Else obstore would use the variable.
            endpoint = f"https://{f'{self._bucket}.' * is_hosted}s3.{config['region']}.amazonaws.com"
        elif self.profile_endpoint and _nested(profile, "s3").get("addressing_style") == "virtual":
            endpoint = endpoint.replace("://", f"://{self._bucket}.", 1)
            config["virtual_hosted_style_request"] = True
        if endpoint:  # Only under this key does it come before AWS_ENDPOINT_URL_S3.
            config["aws_endpoint_url_s3"] = endpoint
        metadata = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
        if metadata := metadata or profile.get("ec2_metadata_service_endpoint"):
            config.setdefault("metadata_endpoint", metadata.rstrip("/"))
        return config

    def login(self) -> Login | None:
        """None where obstore finds the credentials itself."""
        name, config, profile = f"s3://{self._bucket}", self._config, self._profile
        if self._has_keys:
            # obstore would add the variables' token to keys that it does not belong to.
            is_other = config.get("access_key_id") not in (None, os.environ.get("AWS_ACCESS_KEY_ID"))
            is_alone = "secret_access_key" in config and not {"session_token", "credential_provider"} & {
                *config
            }
            return (
                _GivenLogin(config) if is_other and is_alone and first_variable("AWS_SESSION_TOKEN") else None
            )
        if self._named and self._found is None:
            raise AccessDeniedError(
                f"{name}: ~/.aws has no profile {self._name!r}. Check its name, or run `aws configure`."
            )
        source = f"the AWS profile {self._name!r}"
        if not any(key in profile for key in _NEEDS_BOTO3):
            if "aws_access_key_id" in profile:
                return _KeysLogin(self._name)
            has = {key: aws_setting(config, f"container_{key}") for key in _CONTAINER_KEYS}
            if has["credentials_relative_uri"] or (
                has["credentials_full_uri"] and has["authorization_token_file"]
            ):
                return None
            if not has["credentials_full_uri"]:
                if aws_setting({}, "ec2_metadata_disabled"):  # obstore does not read this.
                    remedy = f"{REMEDIES['S3']} {PUBLIC_REMEDY}"
                    raise AccessDeniedError(f"{name}: no credentials were found. {remedy}")
                return None
            source = "AWS_CONTAINER_CREDENTIALS_FULL_URI"
            if "container_credentials_full_uri" in config:
                raise BadValueError(
                    f"{name}: with no token file, container_credentials_full_uri cannot be one of "
                    f"storage_options. Set {source}."
                )
        if importlib.util.find_spec("boto3") is None:
            raise UnavailableError(f"{name}: credentials from {source} need boto3. Run `pip install boto3`.")
        return _Boto3Login(self._chosen, self._name, source, self.certificates)


class _GivenLogin(Login):
    remedy = "Check the keys in storage_options, and what they may read."

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self._keys = {key: config[key] for key in ("access_key_id", "secret_access_key")}

    def _fresh(self) -> dict[str, Any]:
        return self._keys | {"token": None}


class _KeysLogin(Login):
    """Keys that stand in a profile. Other programs write new ones there as the old expire."""

    def __init__(self, profile: str) -> None:
        super().__init__()
        self._profile = profile
        self.remedy = f"Check the keys of the AWS profile {profile!r}, and what they may read."

    def _fresh(self) -> dict[str, Any] | Reply:
        profile = _profile(self._profile) or {}
        key, secret = profile.get("aws_access_key_id"), profile.get("aws_secret_access_key")
        if key and secret:
            token = profile.get("aws_session_token") or profile.get("aws_security_token")
            return {"access_key_id": key, "secret_access_key": secret, "token": token}
        # A file that is being rewritten is empty for a moment.
        cause = f"the AWS profile {self._profile!r} lacks aws_secret_access_key"
        return self._current or Reply(401, cause=cause, remedy="Run `aws configure`.")


class _Boto3Login(Login):
    """Roles, SSO, processes and containers. boto3 renews their tokens in time, if it is asked each time."""

    def __init__(self, chosen: str | None, profile: str, source: str, certificates: str) -> None:
        super().__init__()
        self._chosen, self._profile, self._source = chosen, profile, source
        self._bundle, self._transit = bundle(certificates), Transit.to("https://", certificates)
        self._credentials: Any = None
        self.remedy = f"Check what the credentials from {source} may read."

    def _fresh(self) -> dict[str, Any] | Reply:
        try:
            if self._credentials is None:
                session = importlib.import_module("botocore.session").Session(profile=self._chosen)
                session.set_config_variable("ca_bundle", self._bundle.path)
                session.set_config_variable("region", session.get_config_variable("region") or "us-east-1")
                self._credentials = session.get_credentials()
            key, secret, token = self._credentials.get_frozen_credentials()[:3]
        except Exception as error:
            self._credentials = None  # So that a new login is seen.
            return self._failure(error)
        return {"access_key_id": key, "secret_access_key": secret, "token": token}

    def _failure(self, error: Exception) -> Reply:
        """See Note [Secrets]."""
        kinds, source = {kind.__name__ for kind in type(error).__mro__}, self._source
        for command, marks in (("sso login", {"SSOError", "TokenRetrievalError"}), ("login", {"LoginError"})):
            if kinds & marks:
                remedy = f"Run `aws {command} --profile {shlex.quote(self._profile)}`."
                return Reply(401, cause=f"{source} is logged out", remedy=remedy)
        if "SSLError" in kinds:
            return self._transit.untrusted()
        if kinds & {"ConnectionError", "HTTPClientError"}:
            return self._transit.broken(f"the service that gives credentials for {source} cannot be reached")
        remedy = "`aws sts get-caller-identity` shows why."
        return Reply(401, cause=f"{source} gives no credentials ({type(error).__name__})", remedy=remedy)
