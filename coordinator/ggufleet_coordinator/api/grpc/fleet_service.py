"""The state of the workers over gRPC, for `ggufleet status`."""

from collections.abc import Awaitable, Callable

import grpc

from ggufleet.v1 import fleet_pb2 as api
from ggufleet_coordinator.api.grpc.handling import RpcHandlers

SERVICE_NAME: str = api.DESCRIPTOR.services_by_name["FleetService"].full_name

ListWorkers = Callable[[], Awaitable[api.ListWorkersResponse]]


class FleetService:
    def __init__(self, list_workers: ListWorkers) -> None:
        self._list_workers = list_workers

    def add_to(self, server: grpc.aio.Server, rpc: RpcHandlers) -> None:
        handlers = {
            "ListWorkers": rpc.unary(api.ListWorkersRequest, lambda *_: self._list_workers())
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)]
        )
