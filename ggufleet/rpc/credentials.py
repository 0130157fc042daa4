"""Tokens, API keys and TLS. Secrets come from files, and no message here ever quotes one."""

import hashlib
import ipaddress
import re
import socket
import ssl
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import grpc

from ggufleet.errors import GgufleetError
from ggufleet.rpc.policy import Policy, is_option, read_option
from ggufleet.rpc.reloading import Reloading

_SECRET = re.compile(r"[!-~]{1,1024}")  # what a header can carry
_MAX_FILE_BYTES = 2**24
_DATE_FAULTS = {9: "is not valid yet", 10: "has expired"}  # by OpenSSL's codes


class Keys:
    """Holds secrets by name. A check takes the same time however close a guess comes."""

    def __init__(
        self,
        secrets: Mapping[str, str | Sequence[str]],
        policies: Mapping[str, Policy] | None = None,
    ) -> None:
        # Looking a digest up can betray only that digest, which tells nothing of a secret.
        self._names = {
            _digest(secret): name
            for name, own in secrets.items()
            for secret in ([own] if isinstance(own, str) else own)
        }
        self.policies = {name: (policies or {}).get(name, Policy()) for name in secrets}

    def identify(self, authorization: str | None) -> str | None:
        """The name of the secret in an Authorization header, "Bearer SECRET". None if unknown."""
        scheme, _, secret = (authorization or "").partition(" ")
        return self._names.get(_digest(secret.strip())) if scheme.lower() == "bearer" else None


def is_secret(text: str) -> bool:
    """Whether the text has the form of a key or a token."""
    return bool(_SECRET.fullmatch(text))


def bearer(secret: str | None) -> tuple[tuple[str, str], ...]:
    """The gRPC metadata that presents `secret`."""
    return (("authorization", f"Bearer {secret}"),) if secret else ()


def authorization(metadata: Iterable[tuple[str, str | bytes]] | None) -> str | None:
    """The Authorization header among a gRPC call's metadata."""
    return next((str(value) for key, value in metadata or () if key == "authorization"), None)


def read_token(path: Path) -> str:
    """Read the one word in the file of --worker-token-file."""
    token = _read(path, "--worker-token-file").strip()
    if not _SECRET.fullmatch(token):
        raise GgufleetError(
            f"--worker-token-file {path} must hold one word of up to 1024 ASCII characters; "
            "`openssl rand -hex 32` makes one, to be saved as UTF-8"
        )
    return token


def read_keys(path: Path) -> Keys:
    """Read the file of --api-keys-file: `NAME KEY [OPTION=VALUE ...]` lines, and # comments.

    A name may have several lines, each with a key. Its options may stand on any of them.
    """
    secrets: dict[str, list[str]] = {}
    options: dict[str, dict[str, Any]] = {}
    seen: set[str] = set()
    for number, line in enumerate(_read(path, "--api-keys-file").split("\n"), 1):
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        where = f"line {number} of --api-keys-file {path}"
        if len(words) < 2 or not all(map(_SECRET.fullmatch, words[:2])):
            raise GgufleetError(
                f"{where} must be a name and a key: two words in ASCII, saved as UTF-8"
            )
        name, secret, *rest = words
        if secret in seen:
            raise GgufleetError(f"{where} repeats a key; give each once")
        if is_option(secret):
            raise GgufleetError(f"{where} has an option in place of its key; put the key first")
        seen.add(secret)
        secrets.setdefault(name, []).append(secret)
        for word in takewhile(lambda each: not each.startswith("#"), rest):
            option, value = read_option(word, where)
            if options.setdefault(name, {}).setdefault(option, value) != value:
                raise GgufleetError(f"{where} gives its caller a second {option}; keep one")
    if not secrets:
        raise GgufleetError(f"--api-keys-file {path} holds no key; add a line `NAME KEY`")
    return Keys(secrets, {name: Policy(**own) for name, own in options.items()})


def server_credentials(
    cert: Path | None, key: Path | None, ca: Path | None = None
) -> grpc.ServerCredentials | None:
    """Read --tls-cert and --tls-key, if given. With --tls-ca, clients need a certificate too.

    A new connection gets the files as they are then.
    """
    if not (cert or key):
        if ca:
            raise GgufleetError("--tls-ca needs --tls-cert and --tls-key; give all three")
        return None

    def load() -> grpc.ServerCertificateConfiguration:
        identity = _read_identity(cert, key, "--tls")
        assert identity
        roots = _read_certificates(ca, "--tls-ca") if ca else None
        return grpc.ssl_server_certificate_configuration([identity], roots)

    files = Reloading(load, cert, key, ca)
    in_use = files.get()

    def fetch() -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this before each handshake, and takes None for no change."""
        nonlocal in_use
        earlier, in_use = in_use, files.get()
        return None if in_use is earlier else in_use

    return grpc.dynamic_ssl_server_credentials(in_use, fetch, bool(ca))  # type: ignore[arg-type]


def server_context(cert: Path, key: Path) -> ssl.SSLContext:
    """Read --tls-cert and --tls-key for an HTTP server."""
    _read_identity(cert, key, "--tls")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key)
    except OSError:
        raise GgufleetError(f"--tls-cert {cert} or its key changed while it was read") from None
    return context


def channel_credentials(
    ca: Path | None, cert: Path | None = None, key: Path | None = None, *, flags: str = "--tls"
) -> grpc.ChannelCredentials | None:
    """Read the files for dialling with TLS, if any. Errors name `flags`-ca, -cert and -key."""
    identity = _read_identity(cert, key, flags)
    if not (ca or identity):
        return None
    roots = _read_certificates(ca, f"{flags}-ca") if ca else None
    return grpc.ssl_channel_credentials(roots, *identity or ())


def check_exposure(host: str, *, guarded: bool, insecure: bool, cure: str) -> None:
    """Refuse to listen beyond loopback unless callers must say who they are, or `insecure`.

    `cure` names the flags that would guard the server. TLS alone is no guard: it lets anybody in.
    """
    if guarded or insecure:
        return
    try:
        addresses = [each[4][0] for each in socket.getaddrinfo(host or None, 0)]
    except (OSError, UnicodeError):
        raise GgufleetError(f"cannot listen on {host!r}: no such host; check --host") from None
    if not (host and all(ipaddress.ip_address(each).is_loopback for each in addresses)):
        raise GgufleetError(
            f"--host {host} would let in anybody who can reach it; pass {cure}, or --insecure"
        )


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def _read(path: Path, flag: str) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            contents = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise GgufleetError(f"cannot read {flag} {path}: {error.strerror}") from None
    if len(contents) > _MAX_FILE_BYTES:
        raise GgufleetError(f"{flag} {path} is over {_MAX_FILE_BYTES >> 20} MiB; check the path")
    return contents


def _read_certificates(path: Path, flag: str) -> bytes:
    pem = _read(path, flag).encode()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError:
        raise GgufleetError(f"{flag} {path} must hold certificates in PEM form") from None
    return pem


def _read_identity(cert: Path | None, key: Path | None, flags: str) -> tuple[bytes, bytes] | None:
    """Read and check (key, certificate chain). gRPC would fail late, and not say in which."""
    if not (cert and key):
        if cert or key:
            raise GgufleetError(f"{flags}-cert and {flags}-key go together; give both")
        return None
    identity = _read(key, f"{flags}-key").encode(), _read_certificates(cert, f"{flags}-cert")

    def refuse_password() -> str:
        raise GgufleetError(f"{flags}-key {key} is encrypted; give one with no password")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except OSError:
        raise GgufleetError(
            f"{flags}-key {key} must hold the private key of {cert}, in PEM form"
        ) from None
    if fault := _date_fault(context, cert):
        raise GgufleetError(f"{flags}-cert {cert} {fault}; renew it, or check the clock")
    return identity


def _date_fault(server: ssl.SSLContext, cert: Path) -> str | None:
    """The ssl module reads a certificate's dates only in a handshake, so hold one in memory."""
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    client.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    client.load_verify_locations(cert)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    caller, callee = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    for side in (caller, callee, caller):
        try:
            side.do_handshake()
        except ssl.SSLCertVerificationError as error:
            return _DATE_FAULTS.get(error.verify_code)
        except ssl.SSLError:
            continue  # it is the other side's turn
    return None
