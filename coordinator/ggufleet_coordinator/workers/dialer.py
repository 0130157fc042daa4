"""How a coordinator presents itself to workers, and what it makes of being turned away."""

import re

import grpc

from ggufleet.rpc.channel import CHANNEL_OPTIONS
from ggufleet.rpc.credentials import bearer, channel_credentials, read_token
from ggufleet.rpc.local import socket_name
from ggufleet.rpc.reloading import Reloading
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.workers.streams import LocalStream

_HANG_UP = re.compile("Socket closed|Connection reset|Broken pipe|End of TCP stream")


class Dialer:
    """Opens channels to workers. Raises GgufleetError if a credentials file cannot be used."""

    def __init__(self, settings: CoordinatorSettings) -> None:
        self._socket_prefix = settings.socket_prefix
        token_file = settings.worker_token_file
        self.metadata = bearer(read_token(token_file) if token_file else None)
        files = settings.worker_tls_ca, settings.worker_tls_cert, settings.worker_tls_key
        self._tls = Reloading(lambda: channel_credentials(*files, flags="--worker-tls"), *files)

    def open(self, address: str, name: str | None) -> grpc.aio.Channel:
        """`name` is what resolved to `address`, and so what the worker's certificate is for."""
        options = [*CHANNEL_OPTIONS, *([("grpc.default_authority", name)] if name else [])]
        if tls := self._tls.get():
            return grpc.aio.secure_channel(address, tls, options)
        return grpc.aio.insecure_channel(address, options)

    async def open_local(self, address: str) -> LocalStream | None:
        """The shorter way to a worker that was started beside this coordinator, if it has one."""
        prefix = self._socket_prefix
        return await LocalStream.open(socket_name(prefix, address)) if prefix else None

    def refusal(self, error: grpc.aio.AioRpcError) -> str | None:
        """What is wrong with a worker, if `error` is one that trying again will not cure."""
        if error.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED):
            return "is not a ggufleet worker"
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            fault = "refuses the token" if self.metadata else "wants a token"
            return f"{fault}; give both sides the same --worker-token-file"
        # gRPC has one code for every failure to connect, and tells them apart only in words.
        details = error.details() or ""
        if "CERTIFICATE_VERIFY_FAILED" in details:
            return "has a certificate that has expired, or that --worker-tls-ca did not sign"
        if "Hostname Verification" in details:
            return "has a certificate for another name; issue one for the name that is dialled"
        if "WRONG_VERSION_NUMBER" in details:
            return "does not speak TLS; give it --tls-cert and --tls-key"
        return None

    def absence(self, error: grpc.aio.AioRpcError) -> str:
        """Says why a worker cannot be reached.

        A TLS server that rejects a client just hangs up, but so does a proxy for a dead worker.
        """
        if not _HANG_UP.search(error.details() or ""):
            return "does not answer"
        if self._tls.get():
            return "hangs up at once; if it has --tls-ca, check --worker-tls-cert"
        return "hangs up at once; if it has --tls-cert, pass --worker-tls-ca"
