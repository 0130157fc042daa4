"""The state of the workers over gRPC, for `ggufleet status`."""

from operator import attrgetter

import grpc

from ggufleet.v1 import fleet_pb2 as api
from ggufleet_coordinator.api.grpc.handling import RpcHandlers
from ggufleet_coordinator.requests.dispatch import LocalDispatch
from ggufleet_coordinator.workers.catalog import TASK_NAMES
from ggufleet_coordinator.workers.connection import Connection, State
from ggufleet_coordinator.workers.discovery import Discovery
from ggufleet_coordinator.workers.pools import Pools

SERVICE_NAME: str = api.DESCRIPTOR.services_by_name["FleetService"].full_name


class FleetService:
    def __init__(self, discovery: Discovery, pools: Pools, dispatch: LocalDispatch) -> None:
        self._dispatch = dispatch
        self._discovery = discovery
        self._pools = pools

    def add_to(self, server: grpc.aio.Server, rpc: RpcHandlers) -> None:
        handlers = {"ListWorkers": rpc.unary(api.ListWorkersRequest, self._list_workers)}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)]
        )

    async def _list_workers(self, *_: object) -> api.ListWorkersResponse:
        connections = sorted(self._discovery.connections, key=attrgetter("address"))
        response = api.ListWorkersResponse(workers=map(self._describe, connections))
        for pool in self._pools.files():
            queued = self._dispatch.queued(pool)
            if pool.serving or pool.workers or queued:
                response.files.add(
                    model=pool.name,
                    fingerprint=pool.fingerprint,
                    serving=pool.serving,
                    workers=len(pool.links),
                    queued=queued,
                    task=TASK_NAMES[pool.task],
                )
        return response

    def _describe(self, connection: Connection) -> api.Worker:
        if not connection.attached:
            return api.Worker(
                address=connection.address, health=connection.state, problem=connection.problem
            )
        pool, link = connection.attached
        return api.Worker(
            address=connection.address,
            health="serving" if connection.health == State.ATTACHED else connection.health,
            model=pool.name,
            fingerprint=pool.fingerprint,
            device=link.device,
            version=link.version,
            running=link.status.running,
            waiting=link.status.waiting,
            max_sequences=link.capacity,
            kv_tokens_used=link.status.kv_tokens_used,
            kv_tokens=link.status.kv_tokens,
            memory=link.status.memory,
        )
