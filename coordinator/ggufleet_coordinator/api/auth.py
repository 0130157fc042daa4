"""Who makes a call and whether they may, over gRPC and HTTP alike."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from ggufleet.rpc.credentials import Keys, check_exposure, read_keys
from ggufleet.rpc.reloading import Reloading
from ggufleet.rpc.status import REQUEST_ID, UnauthenticatedError, check_request_id
from ggufleet_coordinator.api.accounting import Accounting
from ggufleet_coordinator.api.saturation import Saturation
from ggufleet_coordinator.metrics import Metrics
from ggufleet_coordinator.requests.bounds import Bound, Hold, Holdings, LocalHoldings
from ggufleet_coordinator.requests.context import RequestContext, current_request
from ggufleet_coordinator.requests.rates import LocalRates, Rates
from ggufleet_coordinator.settings import CoordinatorSettings

_TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(frozen=True)
class Ledger:
    """What the Gates of a coordinator's processes must agree on. The defaults are a lone one's."""

    keys: Callable[[], Keys] | None = None
    """Returns the present keys, which the Gate otherwise reads itself."""
    rates: Rates = field(default_factory=LocalRates)
    calls: Holdings = field(default_factory=LocalHoldings)
    waiting_bytes: Holdings = field(default_factory=LocalHoldings)


class Gate:
    """Authenticates calls, holds them to their bounds, and has each one recorded.

    Making one raises GgufleetError if the keys cannot be read, or if the settings would open the
    coordinator to the network with no keys.
    """

    def __init__(
        self, settings: CoordinatorSettings, metrics: Metrics, ledger: Ledger | None = None
    ) -> None:
        path, ledger = settings.api_keys_file, ledger or Ledger()
        check_exposure(
            settings.host, guarded=bool(path), insecure=settings.insecure, cure="--api-keys-file"
        )
        self._keys = (
            (ledger.keys or Reloading(partial(read_keys, path), path).get) if path else None
        )
        self._rates = ledger.rates
        self._calls = Bound(settings.max_calls, "too many calls are under way", ledger.calls)
        self._bytes = Bound(
            settings.max_waiting_mib << 20,
            "too many large requests are waiting",
            ledger.waiting_bytes,
        )
        self.saturation = Saturation()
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

    async def check(
        self, call: RequestContext, authorization: str | None, headers: Mapping[str, str]
    ) -> None:
        """Fill in the call from its headers, or raise its refusal."""
        if request_id := headers.get(REQUEST_ID):
            check_request_id(request_id)
            call.request_id = request_id
        if self._keys:
            keys = self._keys()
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
        self.saturation.admit(call)
        call.draw(self._calls)
        call.memory = Hold(self._bytes, call.sharer)
        call.rates, call.streams = self._rates, self.saturation.streams
        if limit := call.policy.requests_per_minute:
            await self._rates.admit(call.caller, "requests", limit, 1)

    def identify(self, authorization: str | None) -> str | None:
        """The caller's name, or None for a stranger."""
        return self._keys().identify(authorization) if self._keys else ""
