"""Endpoints and credentials of S3 and Google Cloud Storage. Every service that they name is on loopback."""

# ruff: noqa: F811

import hashlib
import json
import pickle
import sys
import traceback
from pathlib import Path

import pytest
from botocore import credentials

import framefeed as ff
from framefeed.storage.aws import AwsSettings
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.source import Access
from support.identity_server import IdentityServer
from support.object_server import Fault, ObjectServer
from support.proxy import new_authority
from support.remote import SECRET, isolated  # noqa: F401

BLOB = bytes(range(256)) * 200
KEYS = f"aws_access_key_id = file\naws_secret_access_key = {SECRET}\n"
SSO = "sso_start_url = start\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = reader\n"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "served/bucket").mkdir(parents=True)
    (tmp_path / "served/bucket/blob").write_bytes(BLOB)
    return tmp_path / "served"


@pytest.fixture
def plain(root):
    with ObjectServer(root) as server:
        yield server


@pytest.fixture
def guarded(root, monkeypatch):
    """It is also STS and SSO."""
    with IdentityServer(root) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


def hide(monkeypatch, *modules):
    for name in modules:
        monkeypatch.setitem(sys.modules, name, None)


def write(relative, text):
    (path := Path.home() / relative).parent.mkdir(parents=True, exist_ok=True)
    (new := path.with_name("new")).write_bytes(text.encode())
    return new.replace(path)


def opened(scheme="s3", **options):
    return open_source(f"{scheme}://bucket/blob", Access(storage_options=options))


def read(source):
    return source.start_read(30_000, 9)() == BLOB[30_000:30_009]


def fails(error, text, call=opened):
    with pytest.raises(error, match=text) as caught:
        call()
    told = "".join(traceback.format_exception(caught.value))
    assert isinstance(caught.value, ff.FramefeedError) and SECRET not in told and "secret-token" not in told


def signer(server):
    return server.seen[-1].signer


@pytest.mark.parametrize("first", range(6))
@pytest.mark.parametrize("options", [{}, {"anon": True}], ids=["signed", "public"])
def test_endpoints_come_in_the_order_of_aws(plain, monkeypatch, isolated, first, options):
    option, *variables, service, profile = [""] * first + [plain.url] + [isolated] * (5 - first)
    for name, url in zip(("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"), variables):
        if url:
            monkeypatch.setenv(name, url)
    services = f"[services lab]\nsts =\n  endpoint_url = {isolated}\ns3 =\n  endpoint_url = {service}\n"
    write(".aws/config", f"[default]\n{KEYS}services = lab\nendpoint_url = {profile}\n{services}")
    options = options | {"retries": 0, "endpoint_url": option or None}
    assert read(opened(**options))
    assert open_folder("s3://bucket", Access(storage_options=options)).files_under("") == ["blob"]


def test_settings_that_lead_off_this_machine(monkeypatch):
    """Nothing is sent."""

    def endpoint(**options):
        settings = AwsSettings("bkt", options)
        return settings.bucket_url(settings.region)

    assert endpoint() == "https://bkt.s3.amazonaws.com"
    profile = "[default]\nregion = eu-west-3\nendpoint_url = https://s3.invalid/\n"
    write(".aws/config", f"{profile}s3 =\n    addressing_style = virtual\n")
    assert endpoint() == "https://bkt.s3.invalid"
    write(".aws/config", f"{profile}ignore_configured_endpoint_urls = true\n")
    assert endpoint() == "https://bkt.s3.eu-west-3.amazonaws.com"
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "https://variable.invalid")
    assert endpoint() == "https://bkt.s3.eu-west-3.amazonaws.com"
    assert endpoint(endpoint="https://given.invalid") == "https://given.invalid/bkt"
    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "false")
    assert endpoint() == "https://variable.invalid/bkt"


def test_profiles_of_keys(plain, root, monkeypatch):
    with ObjectServer(root) as other:
        config = f"[default]\nendpoint_url = {plain.url}\n[profile 'my lab']\nendpoint_url = {other.url}\n"
        write(".aws/config", f"# Ours\n{config}Region = auto\n".replace("\n", "\r\n"))
        write(".aws/credentials", f"[default]\n{KEYS}[my lab]\n{KEYS.replace('file', 'lab')}")
        first = opened()
        assert signer(plain) == ("file", "us-east-1") and SECRET.encode() not in pickle.dumps(first)
        monkeypatch.setenv("AWS_PROFILE", "my lab")
        assert opened().identity != first.identity and signer(other) == ("lab", "auto")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "variable")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-3")
        assert opened() and signer(other) == ("variable", "eu-west-3")
        assert opened(profile="default") and signer(plain) == ("file", "eu-west-3")


def test_a_server_and_its_keys_are_not_mixed_with_the_default_profile(plain):
    write(".aws/config", "[default]\nregion = eu-west-3\n")
    assert opened(endpoint=plain.url, key="given", secret=SECRET) and signer(plain) == ("given", "us-east-1")


def test_given_keys_do_not_take_the_token_of_other_keys(plain, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "variable")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "its-token")
    for key, token in (("given", None), ("variable", "its-token")):
        assert opened(endpoint=plain.url, key=key, secret=SECRET) and signer(plain)[0] == key
        assert plain.seen[-1].headers.get("x-amz-security-token") == token


@pytest.mark.parametrize(
    ("config", "error", "text"),
    [
        ("[default]\n", PermissionError, "has no profile 'lab'"),
        ("[profile lab]\naws_access_key_id = a\n", PermissionError, "lacks aws_secret_access_key"),
        (f"[profile lab]\n{SECRET}\n", ValueError, "config cannot be read: line 2 is malformed"),
        (f"{KEYS}", ValueError, "config cannot be read: line 1 is malformed"),
        ("[profile lab]\nservices = s\n", ValueError, r"names \[services s\]"),
    ],
)
def test_faults_of_a_profile(guarded, monkeypatch, config, error, text):
    write(".aws/config", config)
    fails(error, text, lambda: opened(profile="lab"))
    assert not guarded.seen


def log_in(token="logged-in", until="2100-01-01T00:00:00Z"):
    name = hashlib.sha1(b"start").hexdigest()
    write(f".aws/sso/cache/{name}.json", json.dumps({"accessToken": token, "expiresAt": until}))


@pytest.fixture
def sso_cache(monkeypatch):
    """botocore finds the home folder when it is imported."""
    monkeypatch.setattr(credentials.SSOProvider, "_SSO_TOKEN_CACHE_DIR", str(Path.home() / ".aws/sso/cache"))


@pytest.mark.parametrize("kind", ["keys", "process", "role", "sso", "container", "container with a token"])
def test_tokens_are_renewed_as_they_expire(guarded, monkeypatch, sso_cache, kind):
    def hand_out():
        write("lent.json", json.dumps(guarded.aws_credentials()))
        write(".aws/credentials", f"[keys]\n{KEYS}aws_session_token = {guarded.token}\n")

    profiles = {
        "process": f"credential_process = cat {Path.home()}/lent.json",
        "role": "role_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = keys",
        "sso": SSO,
    }
    write(".aws/config", "".join(f"[profile {name}]\n{text}\n" for name, text in profiles.items()))
    log_in()
    hand_out()
    if kind.startswith("container"):
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{guarded.url}/container")
        if "token" in kind:
            guarded.container_token = SECRET
            monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", SECRET)
    else:
        monkeypatch.setenv("AWS_PROFILE", kind)
    source = opened(retries=0)
    for _ in range(2):
        guarded.expire()
        hand_out()
        assert read(source)


def test_a_token_that_nothing_renews_is_said_to_have_expired(guarded):
    source = opened(key="a", secret=SECRET, token=guarded.token)
    guarded.expire()
    fails(PermissionError, "session token has expired. Get new", lambda: read(source))


def test_a_logged_out_profile_says_so_until_it_is_logged_in(guarded, monkeypatch, sso_cache):
    write(".aws/config", f"[profile lab]\n{SSO}")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    text = "profile 'lab' is logged out. Run `aws sso login --profile lab`.$"
    fails(PermissionError, text)
    fails(PermissionError, text, lambda: open_folder("s3://bucket", Access()).files_under(""))
    for token in ({"token": "lapsed", "until": "2020-01-01T00:00:00Z"}, {"token": "revoked"}):
        log_in(**token)
        fails(PermissionError, text)
    log_in()
    assert read(opened())


def test_a_container_with_a_token_file(guarded, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{guarded.url}/container")
    guarded.container_token = SECRET
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(write("token", SECRET)))
    assert read(opened())


@pytest.fixture
def google(root, tmp_path, monkeypatch):
    """google-auth impersonates over TLS alone. Older versions would not take a file's URL for it."""
    pytest.importorskip("google.auth", "2.63")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ours.pem"))
    with IdentityServer(root, tls=new_authority(tmp_path / "ours.pem")) as server:
        yield server


def google_file(kind, url):
    impersonation = {"service_account_impersonation_url": f"{url}/v1/serviceAccounts/a@b:generateAccessToken"}
    external = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/locations/global/workforcePools/pool/providers/provider",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "credential_source": {"file": str(write("subject", SECRET))},
    }
    if kind == "external":
        return external | {"token_url": f"{url}/v1/token"}
    if kind == "external, impersonating":
        return external | impersonation | {"token_url": f"{url}/source/token"}
    # The source is not a user's login, whose token URL google-auth does not let a file choose.
    source = {"type": "external_account_authorized_user", "token_url": f"{url}/source/token"}
    source |= dict.fromkeys(("audience", "refresh_token", "client_id", "client_secret"), SECRET)
    return impersonation | {"type": "impersonated_service_account", "source_credentials": source}


@pytest.mark.parametrize("kind", ["external", "external, impersonating", "impersonated"])
@pytest.mark.parametrize("is_default", [False, True])
def test_google_credentials_that_obstore_lacks(google, monkeypatch, kind, is_default):
    name = ".config/gcloud/application_default_credentials.json" if is_default else "login.json"
    path = write(name, "\ufeff" + json.dumps(google_file(kind, google.url)))
    if not is_default:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    source = opened("gs", base_url=google.url, retries=0)
    google.expire()
    google.lifetime_s = 3600
    assert read(source)
    google.seen.clear()
    assert read(pickle.loads(pickle.dumps(source))) and len(google.seen) == 1


def test_faults_of_google_credentials(google, plain, monkeypatch):
    content = google_file("external", google.url)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(Path.home() / "login.json"))

    def call():
        return opened("gs", base_url=google.url)

    fails(PermissionError, "login.json cannot be read: No such file", call)
    for text, cause in ((SECRET, "it is not JSON"), ('{"type": "external_account"}', "cannot use the cred")):
        write("login.json", text)
        fails(PermissionError, cause, call)
    write("login.json", json.dumps(content))
    with monkeypatch.context() as patch:
        hide(patch, "google.auth")
        fails(RuntimeError, "type 'external_account', which need google-auth", call)
        assert read(opened("gs", base_url=plain.url, skip_signature=True))
    write("subject", "revoked")
    fails(PermissionError, "login.json give no token.*gcloud auth", call)
    write("subject", SECRET)
    google.faults.append(Fault("reset", 2, "/v1/token"))
    assert read(call())
