"""A loopback HTTP proxy, and a certificate authority for loopback servers."""

import asyncio
import base64
import ipaddress
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.object_server import ObjectServer


class ProxyServer(ObjectServer):
    """Passes requests and tunnels on to one loopback server, and refuses any other target."""

    login = None
    """The "user:password" that it wants."""

    def __init__(self, target):
        self.target = target
        super().__init__("")

    def protocol(self):
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._serve)

    async def _serve(self, reader, writer):
        self.transports.add(writer.transport)
        with suppress(OSError, asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            method, target, _ = head.split(b" ", 2)
            self.seen.append(method.decode())
            host = target if method == b"CONNECT" else urlsplit(target).netloc
            if self.login and base64.b64encode(self.login.encode()) not in head:
                writer.write(b"HTTP/1.1 407 X\r\nProxy-Authenticate: Basic\r\nContent-Length: 0\r\n\r\n")
            elif not self.target or host != b"127.0.0.1:%d" % self.target.port:
                writer.write(b"HTTP/1.1 403 X\r\nContent-Length: 0\r\n\r\n")
            else:
                their_reader, their_writer = await asyncio.open_connection("127.0.0.1", self.target.port)
                self.transports.add(their_writer.transport)
                if method == b"CONNECT":
                    writer.write(b"HTTP/1.1 200 X\r\n\r\n")
                origin = b"" if method == b"CONNECT" else b"http://" + host
                their_writer.write(head.replace(origin, b"", 1) if origin else b"")
                await asyncio.gather(_copy(reader, their_writer, origin), _copy(their_reader, writer))
        writer.close()


async def _copy(reader, writer, left_out=b""):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data.replace(left_out, b"", 1))
    writer.close()


def _certificate(name, key, issuer, issuer_key, *extensions):
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (name, issuer))
    now, day = datetime.now(UTC), timedelta(1)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    for extension in (
        *extensions,
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
    ):
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def new_authority(path):
    """Writes its certificate to `path`, and gives the context of a server that it vouches for."""
    own, servers = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    signs = x509.KeyUsage(*[False] * 5, True, True, False, False)
    path.write_bytes(_certificate(path.stem, own, path.stem, own, x509.BasicConstraints(True, None), signs))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (pair := path.with_suffix(".key")).write_bytes(
        _certificate("server", servers, path.stem, own, address) + servers.private_bytes(*form)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pair)
    return context
