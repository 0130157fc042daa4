"""Who makes a call and whether they may, over gRPC and HTTP alike."""

import contextlib
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator

from grpc import StatusCode

from ggufleet.rpc.credentials import check_exposure, read_keys
from ggufleet.rpc.status import STATUS_CODES, UnauthenticatedError, check_request_id
from ggufleet_coordinator.metrics import Metrics
from ggufleet_coordinator.requests.context import RequestContext, current_request
from ggufleet_coordinator.requests.rates import Rate
from ggufleet_coordinator.settings import CoordinatorSettings

log = logging.getLogger(__name__)

_REFUSALS = {
    StatusCode.UNAUTHENTICATED: "unauthenticated",
    StatusCode.RESOURCE_EXHAUSTED: "overloaded",
    StatusCode.INVALID_ARGUMENT: "invalid",
    StatusCode.NOT_FOUND: "not_found",
}
_ROUTINE = {StatusCode.OK, StatusCode.CANCELLED, *_REFUSALS}
"""Any caller can bring these about by the thousand, so they are logged only for debugging."""


class Gate:
    """Authenticates, counts and logs requests.

    Making one raises GgufleetError if the keys cannot be read, or if the settings would open the
    coordinator to the network with no keys.
    """

    def __init__(self, settings: CoordinatorSettings, metrics: Metrics) -> None:
        path = settings.api_keys_file
        check_exposure(
            settings.host, guarded=bool(path), insecure=settings.insecure, cure="--api-keys-file"
        )
        self._keys = read_keys(path) if path else None
        self._rates = defaultdict[str, tuple[Rate, Rate]](
            lambda: (Rate("requests"), Rate("tokens"))
        )
        statuses = {*STATUS_CODES.values(), *_ROUTINE}
        self._ended = {each: metrics.requests.labels(each.name) for each in statuses}
        self._refused = {each: metrics.refusals.labels(why) for each, why in _REFUSALS.items()}

    @contextlib.contextmanager
    def receive(self, method: str, peer: str) -> Iterator[RequestContext]:
        """Make a call the current one, and count and log its end. `check` it before any work."""
        began = time.monotonic()
        call = RequestContext(peer, secrets.token_hex(16))
        earlier = current_request.set(call)
        try:
            yield call
        finally:
            current_request.reset(earlier)
            if call.token_rate:
                used = sum(usage.computed_tokens for usage in call.usages)
                call.token_rate.spend(used - call.prepaid_tokens)
            self._ended[call.status].inc()
            if call.status in self._refused:
                self._refused[call.status].inc()
            # An error's message may quote the request, so it stays out of the log.
            log.log(
                logging.DEBUG if call.status in _ROUTINE else logging.INFO,
                "%s from %s ended with %s after %.3f s",
                *(method, call.caller or peer, call.status.name, time.monotonic() - began),
                extra={"request_id": call.request_id},
            )

    def check(
        self, call: RequestContext, authorization: str | None, request_id: str | None
    ) -> None:
        """Fill in the call from its headers, or raise its refusal."""
        if request_id:
            check_request_id(request_id)
            call.request_id = request_id
        if (caller := self.identify(authorization)) is None:
            raise UnauthenticatedError(
                "the API key is not one of this coordinator's; check it"
                if authorization
                else "there is no API key; give one as api_key, or as `Authorization: Bearer KEY`"
            )
        call.caller = caller
        if self._keys:
            call.policy = policy = self._keys.policies[caller]
            calls, call.token_rate = self._rates[caller]
            calls.limit, call.token_rate.limit = (
                policy.requests_per_minute,
                policy.tokens_per_minute,
            )
            calls.admit(1)

    def identify(self, authorization: str | None) -> str | None:
        """The caller's name, or None for a stranger."""
        return self._keys.identify(authorization) if self._keys else ""
