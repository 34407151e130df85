"""Certificates and proxies, which mean the same to libcurl and to obstore."""

# ruff: noqa: F811

import pickle
import shutil
import traceback
from contextlib import ExitStack
from pathlib import Path

import pytest

from framefeed.storage.locations import open_folder
from framefeed.storage.network import CERTIFICATE_VARIABLES, Connection, obstore_options
from framefeed.storage.source import Access
from support.loading import eventually
from support.object_server import ObjectServer
from support.proxy import ProxyServer, new_authority
from support.remote import SECRET, cloud_options, isolated  # noqa: F401

# libcurl reads the first two, and obstore the last.
SERVICES = ("http", "s3", "gs")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """`start(scheme)` gives a server. That of https has its authority's certificate in ours.pem."""
    monkeypatch.delenv("https_proxy")
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/file").write_bytes(b"content")
    with ExitStack() as stack:
        yield lambda scheme: stack.enter_context(
            ObjectServer(tmp_path, tls=new_authority(tmp_path / "ours.pem") if scheme == "https" else None)
        )


def folder_on(server, service, **options):
    if service == "http":
        return open_folder(f"{server.url}/bucket", Access(storage_options=options))
    return open_folder(
        f"{service}://bucket", Access(storage_options=cloud_options(service, server.url) | options)
    )


def assert_readable(server, service, **options):
    folder = folder_on(server, service, **options)
    assert folder.open("file").read(0, 7) == b"content"
    assert service == "http" or folder.files_under("") == ["file"]
    return folder


def assert_fails(server, service, text, **options):
    folder = folder_on(server, service, **options)
    for call in [lambda: folder.open("file")] + [lambda: folder.files_under("")] * (service != "http"):
        with pytest.raises(OSError, match=text) as caught:
            call()
        assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("variable", CERTIFICATE_VARIABLES)
def test_each_variable_adds_certificates_for_both_clients(start, tmp_path, monkeypatch, service, variable):
    server, ours = start("https"), tmp_path / "ours.pem"
    new_authority(tmp_path / "other.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "other.pem"))
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "other.pem"))
    ours.write_bytes(
        b"\xef\xbb\xbf# Ours\r\n" + ours.read_bytes().replace(b"\n", b"\r\n")
        if variable != "SSL_CERT_FILE"
        else ours.read_bytes()
    )
    if variable == "SSL_CERT_DIR":
        (tmp_path / "hashed").mkdir()
        ours = Path(shutil.copy(ours, tmp_path / "hashed/0123abcd.0")).parent
    monkeypatch.setenv(variable, str(ours))
    assert_readable(server, service)


def test_a_profile_names_certificates(start, tmp_path):
    server = start("https")
    (Path.home() / ".aws").mkdir(parents=True)
    (Path.home() / ".aws/config").write_text(
        f"[default]\nca_bundle={tmp_path}/ours.pem\nendpoint_url={server.url}\n"
        "aws_access_key_id=a\naws_secret_access_key=b"
    )
    folder = open_folder("s3://bucket", Access())
    assert folder.open("file").size == 7 and folder.files_under("") == ["file"]


@pytest.mark.parametrize("service", SERVICES)
def test_an_untrusted_certificate_is_named_and_not_retried(start, tmp_path, monkeypatch, service):
    server = start("https")
    assert_fails(server, service, r"the server's certificate is not trusted\. .*SSL_CERT_FILE")
    for variable in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.setenv(variable, str(tmp_path / "absent.pem"))
        assert_fails(server, service, rf"No certificate can be read from {variable} \(.*absent.pem\)")
    assert not server.seen


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "ALL_PROXY"])
def test_both_clients_take_the_proxy(start, tmp_path, monkeypatch, service, variable):
    server = start("https" if variable == "HTTPS_PROXY" else "http")
    if variable == "HTTPS_PROXY":
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ours.pem"))
    with ProxyServer(server) as proxy:
        proxy.login = f"user:{SECRET}"
        monkeypatch.setenv(variable, f"{proxy.login}@127.0.0.1:{proxy.port}")
        folder = assert_readable(server, service)
        assert eventually(lambda: len(proxy.seen) == server.connections > 0)  # One may be in its handshake.
        # obstore frees a connection on another thread, so its next request may not find it yet.
        assert server.connections == 1 or service == "gs"
        assert proxy.login.encode() not in pickle.dumps(folder)
        proxy.target = None
        for exempt in ("*", "example.org, 127.0.0.0/8", f"127.0.0.1:{server.port}"):
            monkeypatch.setenv("NO_PROXY", exempt)
            assert_readable(server, service)


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_errors_name_the_proxy(start, monkeypatch, isolated, service, scheme):
    server, variable = start(scheme), f"{scheme.upper()}_PROXY"
    with ProxyServer(None) as proxy:
        proxy.login, name = "user:right", f"the proxy 127.0.0.1:{proxy.port}"
        monkeypatch.setenv(variable, proxy.url.replace("//", f"//user:{SECRET}@"))
        assert_fails(server, service, rf"{name} refuses the request \(407\)\. .* password into {variable}")
        if scheme == "https":
            proxy.login = None
            assert_fails(server, service, f"{name} refuses the request.* NO_PROXY", retries=1)
    monkeypatch.setenv(variable, isolated)
    assert_fails(server, service, f"through the proxy {isolated[7:]}.* Check {variable}", retries=1)
    assert not server.seen


@pytest.mark.parametrize(
    ("exempt", "host", "is_proxied"),
    [
        ("b.invalid", "a.b.invalid", False),
        (".b.invalid", "B.invalid", False),
        ("*.b.invalid", "a.b.invalid", False),
        ("b.invalid", "ab.invalid", True),
        ("b.invalid:81", "b.invalid:82", True),
        ("::1", "[::1]:80", False),
        ("10.0.0.0/8", "11.0.0.1", True),
    ],
)
def test_no_proxy(monkeypatch, exempt, host, is_proxied):
    monkeypatch.setenv("NO_PROXY", exempt)
    assert bool(Connection.to(f"https://{host}/a").proxy) == is_proxied


def test_a_machines_own_credentials_are_not_asked_of_the_proxy(isolated):
    options = obstore_options("")
    assert options["proxy_url"] == isolated and "169.254.0.0/16" in options["proxy_excludes"]
