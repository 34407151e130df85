"""S3's endpoint, region and credentials: `storage_options` first, and then whatever botocore finds.

Importing botocore takes about 0.2 s, so it waits until something has to be looked for.
"""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any, NamedTuple

from framefeed.errors import AccessDeniedError, BadValueError, FramefeedError
from framefeed.executor import CancellableLock
from framefeed.storage.local import version_at
from framefeed.storage.network import Connection, NetworkOptions, bundle, first_variable
from framefeed.storage.options import PUBLIC_REMEDY, REMEDIES, cloud_variables, is_true
from framefeed.storage.retry import Response, refusal
from framefeed.storage.source import check_descriptors

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_ROLE_OPTIONS = ("web_identity_token_file", "role_arn", "role_session_name")
_IN_FILES = ("shared-credentials-file", "config-file")
"""botocore's names for keys that stand in a profile, which it never reads again."""
_RENEWAL_MARGIN = timedelta(minutes=5)


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return "Keys(...)"  # See Note [Secrets].


def _files_now() -> tuple[object, ...]:
    """Differs once either of AWS's files has changed."""
    paths = (os.path.expanduser(os.path.expandvars(os.environ.get(*each))) for each in _FILES.items())
    return tuple((path, version_at(path)) for path in paths)


def _new_session(profile: str | None) -> tuple[Any, bool]:
    """botocore's session, and whether its profile exists. Only a search for credentials needs it to."""
    import botocore.session

    check_descriptors("~/.aws")  # botocore takes a file that it cannot open for an empty one.
    session = botocore.session.Session(profile=profile)
    try:
        profiles = session.full_config["profiles"]
    except botocore.exceptions.ConfigParseError as error:
        # The parser's own message repeats the line, which may hold a key.
        path, parser = error.kwargs["path"], error.__context__
        line = getattr(parser, "lineno", None) or getattr(parser, "errors", [[None]])[0][0]
    else:
        exists = session.profile is None or session.profile in profiles
        profiles.setdefault(session.profile or "default", {})
        return session, exists
    cause = f"line {line} is malformed" if line else "it is not UTF-8 INI"
    raise BadValueError(f"{path} cannot be read: {cause}.", file=path, remedy="Correct it.")


@lru_cache(8)
def _profile(name: str | None, _environment: object) -> dict[str, Any]:
    """A profile's settings, with the endpoint that it gives S3 as `endpoint_url`."""
    session = _new_session(name)[0]
    profile = dict(session.get_scoped_config())
    if services := profile.get("services"):
        if (section := session.full_config.get("services", {}).get(services)) is None:
            raise BadValueError(f"The AWS profile names [services {services}], which its file lacks. Add it.")
        profile["endpoint_url"] = _nested(section, "s3").get("endpoint_url") or profile.get("endpoint_url")
    return profile


def _nested(section: Mapping[str, Any], key: str) -> dict[str, str]:
    return value if isinstance(value := section.get(key), dict) else {}


class _NotSentError(Exception):
    """Carries the URL of a request that botocore has built."""


@lru_cache(64)
def _amazon_url(bucket: str, region: str, profile: str | None, _environment: object) -> str:
    """botocore knows each partition's domain, and the FIPS, dual-stack and zonal ones. Nothing is sent."""
    import botocore.config

    def stop(params: Mapping[str, Any], **_: object) -> None:
        raise _NotSentError(params["url"])

    config = botocore.config.Config(signature_version=botocore.UNSIGNED, ignore_configured_endpoint_urls=True)
    try:
        client = _new_session(profile)[0].create_client("s3", region, config=config)
        client.meta.events.register("before-call.s3", stop)
        client.head_bucket(Bucket=bucket)
    except _NotSentError as error:
        return str(error.args[0]).rstrip("/")
    except (botocore.exceptions.BotoCoreError, ValueError) as error:
        raise BadValueError(f"s3://{bucket} has no address in the region {region!r}: {error}") from None
    raise AssertionError("botocore sent a request")


class AwsSettings:
    """What `storage_options`, the variables and ~/.aws say of one bucket. Making one sends nothing.

    Pickles, with no credentials but those of `storage_options`.
    """

    def __init__(self, bucket: str, config: Mapping[str, Any]) -> None:
        """`config` is `storage_options`, under obstore's names."""
        provided = getattr(config.get("credential_provider"), "config", None) or {}
        self.bucket, self.config = bucket, {**provided, **config}
        self.chosen_profile: str | None = config.get("profile")
        given = config.get("endpoint_url_s3") or config.get("endpoint")
        variable = first_variable(*_ENDPOINT_VARIABLES)
        is_named = self.chosen_profile or first_variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
        has_keys = any(map(self.get, ("access_key_id", "web_identity_token_file", "credential_provider")))
        # Whoever gives both a server and its keys does not mean the account in [default].
        is_complete = (given or variable) and (has_keys or self.is_on("skip_signature")) and not is_named
        profile = {} if is_complete else _profile(self.chosen_profile, self._environment())
        ignoring = first_variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")
        is_ignored = is_true(ignoring or profile.get("ignore_configured_endpoint_urls"))
        self.profile_endpoint = "" if given or variable or is_ignored else profile.get("endpoint_url") or ""
        self.endpoint = str(given or ("" if is_ignored else variable) or self.profile_endpoint).rstrip("/")
        """Empty for Amazon's."""
        if self.endpoint and not re.match(r"(?i)https?://[^/\s]+", self.endpoint):
            raise BadValueError(f"s3://{bucket}: its endpoint must begin with https:// or http://.")
        # As in obstore, the option means that the endpoint names the bucket already.
        self._names_bucket = self.is_on("virtual_hosted_style_request")
        if self.profile_endpoint and _nested(profile, "s3").get("addressing_style") == "virtual":
            self.endpoint, self._names_bucket = self.endpoint.replace("://", f"://{bucket}.", 1), True
        self.region = str(
            self.get("region") or self.get("default_region") or profile.get("region") or "us-east-1"
        )
        self.ca_bundle: str = profile.get("ca_bundle", "")

    def _environment(self) -> object:
        return _files_now(), tuple(cloud_variables())

    def get(self, key: str) -> Any:
        """The option, or else its variable."""
        return self.config.get(key, os.environ.get(f"AWS_{key.upper()}"))

    def is_on(self, key: str) -> bool:
        return is_true(self.get(key))

    def bucket_url(self, region: str) -> str:
        if self.endpoint:
            return self.endpoint if self._names_bucket else f"{self.endpoint}/{self.bucket}"
        return _amazon_url(self.bucket, region, self.chosen_profile, self._environment())

    def login(self) -> "AwsCredentials | None":
        """None for a bucket that is read unsigned."""
        return None if self.is_on("skip_signature") else AwsCredentials(self)

    def library_config(self) -> dict[str, Any]:
        """The same settings under obstore's names, for a library that reads the bucket by itself.

        Such a library finds and renews the machine's credentials. Any others are asked for their keys now.
        """
        config = {
            key: value for key, value in self.config.items() if key not in ("profile", "credential_provider")
        }
        endpoint, names_bucket = self.endpoint, self._names_bucket
        if not endpoint:
            url = self.bucket_url(self.region)
            is_usual = url.removesuffix(f"/{self.bucket}").endswith(f"s3.{self.region}.amazonaws.com")
            # Without an endpoint, a library would take that of a variable which is meant to be ignored.
            if first_variable(*_ENDPOINT_VARIABLES) or not (is_usual or self.region == "us-east-1"):
                endpoint, names_bucket = url, True
        config.pop("endpoint_url_s3", None)
        if endpoint:  # Only under the longer key does it come before AWS_ENDPOINT_URL_S3.
            config |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
            config |= {"virtual_hosted_style_request": True} if names_bucket else {}
        if endpoint or self.region != "us-east-1":  # With no region, a library asks Amazon for the bucket's.
            config["region"] = self.region
        if (self.chosen_profile or self.config.get("credential_provider")) and (login := self.login()):
            if isinstance(keys := login.current(), Response):
                raise refusal(f"s3://{self.bucket}", keys, login.remedy)
            config |= dict(zip(("access_key_id", "secret_access_key", "session_token"), keys))
        return config


def _keys_of(found: Any) -> Keys:
    return found if isinstance(found, Keys) else Keys(*found.get_frozen_credentials()[:3])


class AwsCredentials:
    """One process's credentials for a bucket, which are found on first use and renewed. Thread-safe."""

    def __init__(self, settings: AwsSettings) -> None:
        self._settings = settings
        self._lock = CancellableLock()
        self._found: Any = None
        """`Keys` that were given, or botocore's credentials, which renew themselves."""
        self._files: object = None
        """The state of AWS's files when they were last read."""
        self._expires_at: datetime | None = None
        self._express: tuple[Any, Any] = None, None
        config, has_token = settings.config, settings.get("web_identity_token_file")
        self._names_role = bool(has_token and {*_ROLE_OPTIONS, "sts_endpoint"} & config.keys())
        self._container = {f"AWS_{k.upper()}": v for k, v in config.items() if k.startswith("container_")}
        self._profile = settings.chosen_profile or first_variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
        self._source = f"the AWS profile {self._profile!r}" if self._profile else "AWS's configuration"
        self.remedy = f"Check what {self._source} may read." if self._profile else REMEDIES["S3"]
        """What to do when S3 refuses them."""

    def current(self, of_express_session: bool = False) -> Keys | Response:
        """The keys, or a `Response` that says why there are none.

        A directory bucket of S3 Express takes only those of a session that was opened with it.
        """
        with self._lock:
            try:
                is_expiring = self._expires_at and self._expires_at < datetime.now(UTC) + _RENEWAL_MARGIN
                if self._found is None or is_expiring:
                    self._found = self._given() or self._find()
                elif getattr(self._found, "method", "") in _IN_FILES and self._files != _files_now():
                    # Other programs write new keys into a profile. Its file is then empty for a moment, and
                    # the machine's own role must not take their place.
                    with suppress(Exception):
                        self._found = new if (new := self._find()).method in _IN_FILES else self._found
                keys = _keys_of(self._found)
                return _keys_of(self._express_session(keys)) if of_express_session else keys
            except FramefeedError:
                raise
            except Exception as error:
                self._found = None  # The next request then sees a new login.
                return self._failure(error)

    def _given(self) -> Keys | None:
        """The keys that the options, or else their variables, spell out. Nothing is looked for."""
        settings, config = self._settings, self._settings.config
        if settings.chosen_profile:
            return None
        if provider := config.get("credential_provider"):
            keys = provider()
            self._expires_at = keys.get("expires_at")
            return Keys(keys["access_key_id"], keys["secret_access_key"], keys.get("token"))
        key, secret = settings.get("access_key_id"), settings.get("secret_access_key")
        if not {"access_key_id", "secret_access_key"} & config.keys():
            if not (key and secret) or self._names_role or self._container:
                return None
        elif not (key and secret):
            raise BadValueError(f"s3://{settings.bucket}: give both access_key_id and secret_access_key.")
        # The variable's token belongs to the variable's key alone.
        lookup = settings.get if key == os.environ.get("AWS_ACCESS_KEY_ID") else config.get
        return Keys(key, secret, lookup("session_token") or lookup("security_token"))

    def _find(self) -> Any:
        from botocore import credentials

        settings, config = self._settings, self._settings.config
        self._files = _files_now()
        session, has_profile = self._session()
        if not has_profile and (settings.chosen_profile or not settings.get("access_key_id")):
            raise AccessDeniedError(
                f"s3://{settings.bucket}: ~/.aws has no profile {session.profile!r}. "
                "Check its name, or run `aws configure`."
            )
        # Options that stand for botocore's variables go to the provider that would read those.
        if self._names_role:
            profiles = {"profiles": {"": {key: settings.get(key) for key in _ROLE_OPTIONS}}}
            sts = partial(session.create_client, endpoint_url=config.get("sts_endpoint"))
            found = credentials.AssumeRoleWithWebIdentityProvider(
                lambda: profiles, sts, "", None, True
            ).load()
        elif self._container:
            found = credentials.ContainerProvider(os.environ | self._container).load()
        else:
            found = session.get_credentials()
        if found is None:
            raise AccessDeniedError(
                f"s3://{settings.bucket}: no credentials were found. {REMEDIES['S3']} {PUBLIC_REMEDY}"
            )
        return found

    def _express_session(self, keys: Any) -> Any:
        if self._express[0] != keys:
            from botocore.credentials import RefreshableCredentials
            from botocore.utils import S3ExpressIdentityCache

            named = dict(zip(("aws_access_key_id", "aws_secret_access_key", "aws_session_token"), keys))
            client = self._session()[0].create_client(
                "s3", endpoint_url=self._settings.endpoint or None, **named
            )
            sessions = S3ExpressIdentityCache(client, RefreshableCredentials)
            self._express = keys, sessions.get_credentials(self._settings.bucket)
        return self._express[1]

    def _session(self) -> tuple[Any, bool]:
        """A session with the region, the certificates and the metadata service of these settings."""
        settings = self._settings
        session, has_profile = _new_session(settings.chosen_profile)
        session.set_config_variable("region", settings.region)
        session.set_config_variable("ca_bundle", bundle(NetworkOptions(settings.ca_bundle)).path)
        if endpoint := settings.config.get("metadata_endpoint") or (
            session.get_config_variable("ec2_metadata_service_endpoint") or settings.get("metadata_endpoint")
        ):
            session.set_config_variable("ec2_metadata_service_endpoint", endpoint)
        return session, has_profile

    def _failure(self, error: Exception) -> Response:
        """See Note [Secrets]."""
        from botocore import exceptions

        kinds, source = {kind.__name__ for kind in type(error).__mro__}, self._source
        for command, marks in (("sso login", {"SSOError", "TokenRetrievalError"}), ("login", {"LoginError"})):
            if kinds & marks:
                remedy = f"Run `aws {command} --profile {shlex.quote(self._profile or 'default')}`."
                return Response(401, cause=f"{source} is logged out", remedy=remedy)
        if isinstance(error, exceptions.PartialCredentialsError):
            return Response(
                401, cause=f"{source} lacks {error.kwargs['cred_var']}", remedy="Run `aws configure`."
            )
        connection = Connection.to("https://", NetworkOptions(self._settings.ca_bundle))
        if isinstance(error, exceptions.SSLError):
            return connection.untrusted()
        if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
            return connection.broken(f"the service that gives credentials for {source} cannot be reached")
        remedy = "`aws sts get-caller-identity` shows why."
        return Response(401, cause=f"{source} gives no credentials ({type(error).__name__})", remedy=remedy)
