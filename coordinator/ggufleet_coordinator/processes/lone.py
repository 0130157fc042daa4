"""A coordinator that does all in one process."""

import asyncio
import contextlib
import gc
from collections.abc import Callable

from prometheus_client import CollectorRegistry

from ggufleet.rpc.server import Addresses
from ggufleet.v1.fleet_pb2 import ListWorkersResponse
from ggufleet_coordinator.api.ports import Fleet, Ports
from ggufleet_coordinator.metrics import Metrics
from ggufleet_coordinator.requests.dispatch import LocalDispatch
from ggufleet_coordinator.requests.fleet_status import fleet_status
from ggufleet_coordinator.requests.inference import Inference
from ggufleet_coordinator.requests.model_text import ModelTexts
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.tasks import cancel, first, stop_signals
from ggufleet_coordinator.workers.discovery import Discovery
from ggufleet_coordinator.workers.pools import Pools


async def serve_alone(settings: CoordinatorSettings, on_ready: Callable[[Addresses], None]) -> None:
    signals = stop_signals()
    metrics, texts = Metrics(), ModelTexts()
    pools = Pools(settings, metrics, texts.load)
    dispatch = LocalDispatch(settings.max_waiting)

    async def list_workers() -> ListWorkersResponse:
        return fleet_status(discovery, pools, dispatch)

    async def scrape() -> CollectorRegistry:
        return metrics.registry

    async def start() -> None:
        await discovery.await_workers()
        gc.freeze()  # Each full collection would otherwise walk every module and vocabulary.
        on_ready(addresses)
        await asyncio.Future()

    inference = Inference(pools, dispatch, texts, settings)
    fleet = Fleet(inference, list_workers, scrape, pools.intake.await_round)
    ports = Ports(settings, metrics, fleet)
    discovery = Discovery(settings, pools, metrics, ports.report_health)
    # The workers are kept until the last call has ended.
    async with contextlib.AsyncExitStack() as workers, ports.open() as addresses:
        workers.push_async_callback(cancel, asyncio.create_task(discovery.run()))
        await first(start(), signals.get())
        await first(ports.drain(), signals.get())
