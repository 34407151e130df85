"""Google's credentials. obstore reads two kinds of file itself, and google-auth all the others."""

import importlib
import json
import os
import warnings
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from framefeed.errors import AccessDeniedError, UnavailableError
from framefeed.executor import BusyError, CancellableLock
from framefeed.storage.network import Connection, bundle
from framefeed.storage.options import REMEDIES, is_true
from framefeed.storage.retry import BROKEN, Response
from framefeed.storage.source import check_descriptors

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_BEFORE_FILES = ("credential_provider", "bearer_token", "service_account_key")
_ACCOUNT_KEYS = ("service_account", "service_account_path")
_MAX_FILE_BYTES = 1 << 20


def _setting(config: Mapping[str, Any], *keys: str) -> Any:
    values = [*map(config.get, keys), *(os.environ.get(f"GOOGLE_{key.upper()}") for key in keys)]
    return next(filter(None, values), None)


def _default_file() -> str | None:
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    return path if os.path.isfile(path := f"{folder}/application_default_credentials.json") else None


def _content(name: str, path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = json.loads(file.read(_MAX_FILE_BYTES))
        cause = "it holds no JSON object"
    except (OSError, ValueError, RecursionError) as error:
        check_descriptors(path, error)
        content, cause = None, getattr(error, "strerror", "it is not JSON")
    if not isinstance(content, dict):
        raise AccessDeniedError(
            f"{name}: the credentials in {path} cannot be read: {cause}. {REMEDIES['GCS']}"
        )
    return content


def with_google_credentials(
    name: str, given: Mapping[str, Any]
) -> tuple[dict[str, Any], "GoogleCredentials | None"]:
    """obstore's configuration, and the credentials if obstore cannot find them. This sends nothing."""
    config = dict(given)
    if is_true(config.get("skip_signature", os.environ.get("GOOGLE_SKIP_SIGNATURE"))):
        # Without a provider, obstore would refuse a file that it has no need of.
        return {"credential_provider": dict} | config, None
    path = _setting(config, "application_credentials") or _default_file()
    if not path or _setting(config, *_BEFORE_FILES, *_ACCOUNT_KEYS) or os.environ.get("SERVICE_ACCOUNT"):
        return config, None
    content = _content(name, path := os.fspath(path))
    if content.get("type") in ("service_account", "authorized_user", None):
        return config | {"application_credentials": path}, None
    return config, GoogleCredentials(name, path, content)


class GoogleCredentials:
    """One process's credential provider for obstore. Thread-safe.

    `renew` comes before each use of the store. So its faults keep their causes, which obstore would blur,
    and obstore's threads never wait for an identity service.
    """

    def __init__(self, name: str, path: str, content: dict[str, Any]) -> None:
        self._lock = CancellableLock()
        self._token: dict[str, Any] = {}
        self._path, self.remedy = path, f"Check what the account in {path} may read."
        self._connection = Connection.to("https://")
        load = importlib.import_module
        try:
            auth, transport = load("google.auth"), load("google.auth.transport.requests")
            provider = load("obstore.auth.google").GoogleCredentialProvider
        except ImportError:
            raise UnavailableError(
                f"{name}: {path} holds credentials of the type {content['type']!r:.60}, which need "
                "google-auth. Run `pip install 'google-auth[requests]'`."
            ) from None
        session = load("requests").Session()
        # requests lets its variables come before a session's certificates, but not before an argument.
        session.request = partial(session.request, verify=bundle().path)
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # It is about files from strangers.
            # With scopes, loading would also look up the project, which a reader has no need of.
            credentials = auth.load_credentials_from_dict(content)[0]
            credentials = auth.credentials.with_scopes_if_required(credentials, _SCOPES)
            self._provider = provider(credentials, request=transport.Request(session))
            return
        raise AccessDeniedError(
            f"{name}: google-auth cannot use the credentials in {path}. {REMEDIES['GCS']}"
        )

    def __call__(self) -> dict[str, Any]:
        # obstore would keep a token that has time left, and only google-auth knows when that runs out.
        return self._token | {"expires_at": datetime.now(UTC)}

    def renew(self) -> Response | None:
        """Gives the reason if there is no good token."""
        try:
            with self._lock:
                if not self._provider.credentials.valid:  # That ends some minutes before the token does.
                    self._token = dict(self._provider())
            return None
        except (CancelledError, BusyError):
            raise
        except Exception as error:  # See Note [Secrets].
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                return self._connection.untrusted()
            if type(error).__name__ == "TransportError":
                return self._connection.broken(f"the token service of {self._path} cannot be reached")
            cause = f"the credentials in {self._path} give no token ({type(error).__name__})"
            is_passing = getattr(error, "retryable", False)
            return Response(BROKEN if is_passing else 401, cause=cause, remedy=REMEDIES["GCS"])
