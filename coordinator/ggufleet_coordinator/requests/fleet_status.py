"""Describes the workers, their files and the queues for them, for `ggufleet status`."""

from operator import attrgetter

from ggufleet.v1 import fleet_pb2 as api
from ggufleet_coordinator.requests.dispatch import LocalDispatch
from ggufleet_coordinator.workers.catalog import TASK_NAMES
from ggufleet_coordinator.workers.connection import Connection, State
from ggufleet_coordinator.workers.discovery import Discovery
from ggufleet_coordinator.workers.pools import Pools


def fleet_status(
    discovery: Discovery, pools: Pools, dispatch: LocalDispatch
) -> api.ListWorkersResponse:
    connections = sorted(discovery.connections, key=attrgetter("address"))
    response = api.ListWorkersResponse(workers=map(_describe, connections))
    for pool in pools.files():
        queued = dispatch.queued(pool)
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


def _describe(connection: Connection) -> api.Worker:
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
