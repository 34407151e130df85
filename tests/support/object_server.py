"""A loopback server of a folder, with ranges, latency and injected faults.

It speaks as much of plain HTTP, S3, Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub as
a reader needs. It checks no cloud signature. The first part of a path is the bucket, container or owner.
Run as `python -m support.object_server FOLDER LATENCY_S`, it prints its port and serves until killed.
"""

import asyncio
import json
import os
import re
import socket
import struct
import sys
import threading
import time
from dataclasses import dataclass, field
from email.utils import formatdate
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

DATE = formatdate(1700000000, usegmt=True)


@dataclass
class Seen:
    method: str
    path: str
    query: dict
    headers: dict
    sent: int = 0
    body: bytes = b""

    @property
    def signer(self):
        """The key and the region that S3's request was signed with, or None."""
        found = re.search(r"Credential=([^/]+)/\d+/([^/]+)/", self.headers.get("authorization", ""))
        return found and found.groups()


@dataclass
class Fault:
    """`kind` is a status, "reset", "stall", "short", "stall_body", "ignore_range" or "wrong_range"."""

    kind: int | str
    times: float = 1
    path: str = ""
    headers: dict = field(default_factory=dict)


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self.server, self.pending = server, b""

    def connection_made(self, transport):
        self.transport = transport
        self.server.transports.add(transport)
        self.server.connections += 1

    def connection_lost(self, _):
        self.server.transports.discard(self.transport)

    def data_received(self, data):
        self.pending += data
        while b"\r\n\r\n" in self.pending:
            head, _, rest = self.pending.partition(b"\r\n\r\n")
            first, *lines = head.decode("latin-1").split("\r\n")
            method, target, _ = first.split(" ")
            path, _, query = target.partition("?")
            headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
            request = Seen(method, unquote(path), dict(parse_qsl(query, True)), headers)
            if len(rest) < (length := int(headers.get("content-length", 0))):
                return
            request.body, self.pending = rest[:length], rest[length:]
            server = self.server
            server.seen.append(request)
            server.held.append((self, request))
            if len(server.held) >= server.hold_until:
                held, server.held, server.hold_until = server.held, [], 0
                for connection, each in held:
                    server.loop.call_later(server.latency_s, connection.answer, each)

    def answer(self, request):
        server, transport = self.server, self.transport
        fault = next((f for f in server.faults if f.times > 0 and f.path in request.path), None)
        kind = fault and fault.kind
        if fault:
            fault.times -= 1
        if kind == "stall" or transport.is_closing():
            return
        if kind == "reset":
            linger = struct.pack("ii", 1, 0)
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            return transport.abort()
        if kind == "ignore_range":
            request.headers.pop("range", None)
        if kind == "wrong_range":
            request.headers["range"] = "bytes=1-9"
        if isinstance(kind, int):
            # Like S3's, an error's body repeats what was asked, secrets included.
            status, headers, body = kind, fault.headers, escape(repr(request)).encode()
        else:
            status, headers, body = server.respond(request)
        lines = "".join(f"{k}: {v}\r\n" for k, v in ({"Content-Length": len(body)} | headers).items())
        body = b"" if request.method == "HEAD" else body
        body = body[: len(body) // 2] if kind in ("short", "stall_body") else body
        request.sent = len(body)
        transport.write(f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + body)
        if kind == "short":
            transport.close()


class ObjectServer:
    """Serves on a thread while it is entered. `seen` lists its requests, and `faults` what goes wrong."""

    page_size = 1000
    etags = True
    honours_if_match = True
    hold_until = 0
    """Once, nothing is answered until this many requests wait. A reader that has fewer under way stalls."""

    def __init__(self, folder, latency_s=0.0, tls=None):
        """`tls` is a server's `ssl.SSLContext`."""
        self.folder, self.latency_s = str(folder), latency_s
        self.seen, self.faults, self.transports = [], [], set()
        self.held, self.connections = [], 0
        self.loop = asyncio.new_event_loop()
        listen = self.loop.create_server(self.protocol, "127.0.0.1", 0, backlog=1024, ssl=tls)
        self._listener = self.loop.run_until_complete(listen)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    def protocol(self):
        return _Connection(self)

    def __enter__(self):
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        def stop():
            self._listener.close()
            for transport in list(self.transports):
                transport.abort()
            self.loop.call_soon(self.loop.stop)

        self.loop.call_soon_threadsafe(stop)
        self._thread.join()
        if tasks := asyncio.all_tasks(self.loop):
            self.loop.run_until_complete(asyncio.wait(tasks))
        self.loop.call_soon(stop)  # For the connections that came in as it stopped.
        self.loop.run_forever()
        self.loop.close()

    def requests_for(self, text):
        return [request for request in self.seen if text in request.path]

    def respond(self, request):
        if "list-type" in request.query or request.query.get("comp") == "list":
            return self._listing(request)
        return self.file(request, self.folder + request.path)

    def file(self, request, path):
        if ".." in path.split("/") or not os.path.isfile(path):
            return 404, {}, b""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            size, etag = status.st_size, f'"{status.st_mtime_ns:x}-{status.st_ino:x}"'
            headers = {"ETag": etag, "Last-Modified": DATE} if self.etags else {}
            if self.honours_if_match and request.headers.get("if-match", etag) != etag:
                return 412, {}, b""
            if request.method == "HEAD":
                return 200, headers | {"Content-Length": size, "Accept-Ranges": "bytes"}, b""
            if "range" not in request.headers:
                return 200, headers, os.pread(descriptor, size, 0)
            first, last = request.headers["range"][6:].split("-")
            begin = int(first) if first else max(0, size - int(last))
            end = min(size, int(last) + 1) if first and last else size
            if begin >= size:
                return 416, {"Content-Range": f"bytes */{size}"}, b""
            headers["Content-Range"] = f"bytes {begin}-{end - 1}/{size}"
            return 206, headers, os.pread(descriptor, end - begin, begin)
        finally:
            os.close(descriptor)

    def page(self, root, prefix, start, is_deep=True):
        """A page of the (name, size) of files under `root`, and where the next starts."""
        files = ((p.relative_to(root).as_posix(), p) for p in Path(root).rglob("*") if p.is_file())
        found = sorted((name, p.stat().st_size) for name, p in files if name.startswith(prefix))
        if not is_deep:  # A folder is listed once, with a slash and no size.
            parts = ((name.removeprefix(prefix).partition("/"), size) for name, size in found)
            found = sorted(
                {(prefix + name + slash, None if slash else size) for (name, slash, _), size in parts}
            )
        stop = int(start or 0) + self.page_size
        return found[int(start or 0) : stop], stop if stop < len(found) else ""

    def _listing(self, request):
        query = request.query
        start = query.get("continuation-token") or query.get("marker")
        files, more = self.page(
            self.folder + request.path, query.get("prefix", ""), start, "delimiter" not in query
        )
        if "comp" in query:
            entries = "".join(
                f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
                f"<Content-Length>{size}</Content-Length><Content-Type>a/b</Content-Type></Properties></Blob>"
                if size is not None
                else f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>"
                for name, size in files
            )
            xml = f"<EnumerationResults><Blobs>{entries}</Blobs><NextMarker>{more}</NextMarker>"
            return 200, {}, f"{xml}</EnumerationResults>".encode()
        entries = "".join(
            f"<Contents><Key>{escape(name)}</Key><Size>{size}</Size>"
            "<LastModified>2023-11-14T22:13:20.000Z</LastModified></Contents>"
            if size is not None
            else f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
            for name, size in files
        )
        entries += f"<IsTruncated>{str(bool(more)).lower()}</IsTruncated>"
        entries += f"<NextContinuationToken>{more}</NextContinuationToken>" if more else ""
        return 200, {}, f"<ListBucketResult>{entries}</ListBucketResult>".encode()


class SignedServer(ObjectServer):
    """A content network: it takes only the current signature, so changing that expires all links.

    A link that was signed for a range is good for that range alone.
    """

    signature = "secret-signature-1"

    def respond(self, request):
        if request.query.get("Signature") != self.signature:
            return 403, {}, b"Access denied"
        if request.query.get("Policy", request.headers.get("range")) != request.headers.get("range"):
            return 403, {}, b"Auth failed: invalid range"
        return super().respond(request)


class HubServer(ObjectServer):
    """Serves `folder/COMMIT/` as the dataset `repo`, and `folder/bucket/` as a bucket of that name.

    As on the Hub, large files redirect to a signed URL on another host, and small ones to its own cache.
    The link is bound to the `Range` of the request, if that has one.
    """

    repo = "owner/robot"
    token = None
    quota = float("inf")
    """The resolves allowed in a window, which lasts `window_s` from the first that is refused."""
    window_s = 1.0

    def __init__(self, folder, network, refs, tls=None):
        super().__init__(folder, tls=tls)
        self.network, self.refs = network, refs
        self.refused, self._used, self._reset_at = [], 0, None

    @property
    def resolves(self):
        return self.requests_for("/resolve/")

    def _over_quota(self, request):
        if self._reset_at and time.monotonic() >= self._reset_at:
            self._used, self._reset_at = 0, None
        self._used += 1
        if self._used <= self.quota:
            return None
        self._reset_at = self._reset_at or time.monotonic() + self.window_s
        self.refused.append(request)
        return {
            "RateLimit": f'"resolvers";r=0;t={int(self._reset_at - time.monotonic())}',
            "RateLimit-Policy": f'"fixed window";"resolvers";q={self.quota};w=300',
        }

    def respond(self, request):
        if request.path.startswith("/api/resolve-cache/"):
            return self.file(request, self.folder + request.path.removeprefix("/api/resolve-cache"))
        pattern = r"(?:/api)?/(datasets|buckets)/([^/]+/[^/]+)/(revision|tree|resolve)/?(.*)"
        kind, repo, action, rest = re.fullmatch(pattern, request.path).groups()
        if repo != self.repo or (
            self.token and request.headers.get("authorization") != f"Bearer {self.token}"
        ):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if action == "revision":
            commit = self.refs.get(rest, rest)
            if commit not in os.listdir(self.folder):
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            return 200, {}, json.dumps({"sha": commit}).encode()
        commit, _, path = ("bucket", "", rest) if kind == "buckets" else rest.partition("/")
        if action == "tree":
            deep, prefix = request.query.get("recursive", "false"), f"{path.rstrip('/')}/".lstrip("/")
            files, more = self.page(
                f"{self.folder}/{commit}", prefix, request.query.get("cursor"), deep == "true"
            )
            link = f'<{self.url}{quote(request.path)}?recursive={deep}&cursor={more}>; rel="next"'
            entries = [{"type": "directory", "path": path}] * (deep == "true") + [
                {"type": "directory" if size is None else "file", "path": name.rstrip("/")}
                for name, size in files
            ]
            return 200 if files else 404, {"Link": link} if more else {}, json.dumps(entries).encode()
        if limit := self._over_quota(request):
            return 429, limit, b""
        if not os.path.isfile(f"{self.folder}/{commit}/{path}"):
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        place = quote(f"/{commit}/{path}")
        if path.endswith((".json", ".jsonl")):
            return 307, {"Location": f"/api/resolve-cache{place}"}, b""
        query = f"Signature={self.network.signature}"
        query += f"&Policy={quote(request.headers['range'])}" if "range" in request.headers else ""
        return 302, {"Location": f"{self.network.url}{place}?{query}"}, b"Found."


if __name__ == "__main__":
    alone = ObjectServer(sys.argv[1], float(sys.argv[2]))
    print(alone.port, flush=True)
    alone.loop.run_forever()
