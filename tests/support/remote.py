"""Fixtures that put a folder behind each kind of URL. Every address is loopback and every key a dummy."""

import os
import shutil
import socket
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from framefeed.process import ProcessLocal
from framefeed.storage import network, retry
from support.object_server import HubServer, ObjectServer, SignedServer

SECRET = "c2VjcmV0LXZhbHVl"
COMMIT = "a" * 40
SERVICES = ("http", "s3", "s3-public", "gs", "az", "hf")


def cloud_options(service, url):
    return {
        "s3": {"endpoint": url, "access_key_id": "dummy", "secret_access_key": SECRET, "token": SECRET},
        "s3-public": {"endpoint_url": url, "anon": True},
        "gs": {"base_url": url, "bearer_token": SECRET},
        "az": {"endpoint": url, "account_name": "dummy", "sas_key": f"sig={SECRET}"},
    }[service]


@dataclass
class Served:
    server: ObjectServer
    """The one that sends the bytes of videos and tables."""
    folder: object
    base: str
    options: dict
    query: str = ""
    hub: HubServer | None = None

    def url(self, path=""):
        return f"{self.base}/{path}{self.query}"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No credentials, caches or proxies of whoever runs the tests, and short waits between tries.

    Gives the URL of a port that is ours and refuses connections. Every default address is pointed at it.
    """
    for name in list(os.environ):
        is_clouds = name.startswith(
            ("AWS_", "GOOGLE_", "CLOUDSDK_", "AZURE_", "HF_", "HUGGINGFACE_", "TRANSFORMERS_")
        )
        if is_clouds or name.lower().endswith("_proxy") or name in network.CERTIFICATE_VARIABLES:
            monkeypatch.delenv(name)
    closed = socket.socket()
    closed.bind(("127.0.0.1", 0))
    nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
    for name, value in {
        "HOME": tmp_path / "home",
        "FRAMEFEED_CACHE_HOME": tmp_path / "cache",
        "HF_HOME": tmp_path / "hf",
        "HF_ENDPOINT": nowhere,
        "HF_TOKEN": SECRET,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": nowhere,
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), nowhere.removeprefix("http://")),
        # Should a fault ever choose a real service, whose address is https://, the request ends here.
        "https_proxy": nowhere,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("framefeed.storage.retry.FIRST_BACKOFF_S", 0.002)
    monkeypatch.setattr(retry, "_pauses", ProcessLocal(dict))
    with closed:
        yield nowhere


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """`serve(service, folder)` serves a copy of the folder."""

    def start(service, folder):
        top = tmp_path / "served"
        copy = shutil.copytree(folder, top / COMMIT if service == "hf" else top / "bucket/in here")
        if service == "hf":
            content = servers.enter_context(SignedServer(top))
            hub = servers.enter_context(HubServer(top, content, {"main": COMMIT}))
            hub.token = SECRET
            monkeypatch.setenv("HF_ENDPOINT", hub.url)
            return Served(content, copy, f"hf://datasets/{hub.repo}", {}, hub=hub)
        server = servers.enter_context(ObjectServer(top))
        if service == "http":
            base = server.url.replace("//", f"//user:{SECRET}@") + "/bucket/in here"
            return Served(server, copy, base, {}, f"?Signature={SECRET}&Key-Pair-Id=K")
        return Served(server, copy, f"{service[:2]}://bucket/in here", cloud_options(service, server.url))

    with ExitStack() as servers:
        yield start
