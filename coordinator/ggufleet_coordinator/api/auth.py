"""Who makes a call and whether they may, over gRPC and HTTP alike."""

import contextlib
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from ggufleet.rpc.credentials import check_exposure, read_keys
from ggufleet.rpc.reloading import Reloading
from ggufleet.rpc.status import REQUEST_ID, UnauthenticatedError, check_request_id
from ggufleet_coordinator.api.accounting import Accounting
from ggufleet_coordinator.metrics import Metrics
from ggufleet_coordinator.requests.bounds import Bound, Hold
from ggufleet_coordinator.requests.context import RequestContext, current_request
from ggufleet_coordinator.requests.rates import Rate
from ggufleet_coordinator.settings import CoordinatorSettings

_TRACE_HEADERS = ("traceparent", "tracestate")


class Gate:
    """Authenticates calls, holds them to their bounds, and has each one recorded.

    Making one raises GgufleetError if the keys cannot be read, or if the settings would open the
    coordinator to the network with no keys.
    """

    def __init__(self, settings: CoordinatorSettings, metrics: Metrics) -> None:
        path = settings.api_keys_file
        check_exposure(
            settings.host, guarded=bool(path), insecure=settings.insecure, cure="--api-keys-file"
        )
        self._keys = Reloading(partial(read_keys, path), path) if path else None
        self._call_rates = defaultdict[str, Rate](partial(Rate, "requests"))
        self._token_rates = defaultdict[str, Rate](partial(Rate, "tokens"))
        self._calls = Bound(settings.max_calls, "too many calls are under way")
        self._bytes = Bound(settings.max_waiting_mib << 20, "too many large requests are waiting")
        self.accounting = Accounting(settings, metrics)

    @contextlib.contextmanager
    def receive(self, method: str, peer: str) -> Iterator[RequestContext]:
        """Make a call the current one, and record its end. `check` it before any work."""
        call = RequestContext(peer, secrets.token_hex(16), method=method)
        earlier = current_request.set(call)
        try:
            yield call
        finally:
            current_request.reset(earlier)
            call.close()
            self.accounting.record(call)

    def check(
        self, call: RequestContext, authorization: str | None, headers: Mapping[str, str]
    ) -> None:
        """Fill in the call from its headers, or raise its refusal."""
        if request_id := headers.get(REQUEST_ID):
            check_request_id(request_id)
            call.request_id = request_id
        if self._keys:
            keys = self._keys.get()
            if (caller := keys.identify(authorization)) is None:
                raise UnauthenticatedError(
                    "the API key is not one of this coordinator's; check it"
                    if authorization
                    else "there is no API key; give one as api_key, or as "
                    "`Authorization: Bearer KEY`"
                )
            call.caller, call.policy = caller, keys.policies[caller]
        call.identified = True
        call.trace_headers = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        call.draw(self._calls)
        call.memory = Hold(self._bytes, call.sharer)
        call_rate, call.token_rate = self._call_rates[call.caller], self._token_rates[call.caller]
        call_rate.limit = call.policy.requests_per_minute
        call.token_rate.limit = call.policy.tokens_per_minute
        call_rate.admit(1)

    def identify(self, authorization: str | None) -> str | None:
        """The caller's name, or None for a stranger."""
        return self._keys.get().identify(authorization) if self._keys else ""
