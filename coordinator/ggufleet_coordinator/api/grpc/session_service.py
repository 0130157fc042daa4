"""The session API over gRPC: a thin adapter on Sessions."""

import grpc

from ggufleet.v1 import session_pb2 as wire
from ggufleet.v1.inference_pb2 import Reply
from ggufleet_coordinator.api.grpc.handling import Context, RpcHandlers
from ggufleet_coordinator.requests.context import current_request
from ggufleet_coordinator.sessions.sessions import Sessions

SERVICE_NAME: str = wire.DESCRIPTOR.services_by_name["SessionService"].full_name


class SessionService:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def add_to(self, server: grpc.aio.Server, rpc: RpcHandlers) -> None:
        handlers = {
            "CreateSession": rpc.unary(wire.CreateSessionRequest, self._create),
            "ContinueSession": rpc.unary(wire.ContinueSessionRequest, self._continue),
            "StreamContinueSession": rpc.stream(wire.StreamContinueSessionRequest, self._stream),
            "GetSession": rpc.unary(wire.GetSessionRequest, self._get),
            "ForkSession": rpc.unary(wire.ForkSessionRequest, self._fork),
            "DeleteSession": rpc.unary(wire.DeleteSessionRequest, self._delete),
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)]
        )

    async def _create(
        self, request: wire.CreateSessionRequest, context: Context
    ) -> wire.CreateSessionResponse:
        session = await self._sessions.create(request, current_request.get().caller)
        return wire.CreateSessionResponse(session=session)

    async def _continue(
        self, request: wire.ContinueSessionRequest, context: Context
    ) -> wire.ContinueSessionResponse:
        first, *others = await self._sessions.take_turn(request, current_request.get().caller)
        return wire.ContinueSessionResponse(reply=first, other_choices=others)

    async def _stream(self, request: wire.StreamContinueSessionRequest, context: Context) -> None:
        async def send(piece: Reply) -> None:
            await context.write(wire.StreamContinueSessionResponse(reply=piece))

        for piece in await self._sessions.take_turn(request, current_request.get().caller, send):
            await send(piece)

    async def _get(
        self, request: wire.GetSessionRequest, context: Context
    ) -> wire.GetSessionResponse:
        session = await self._sessions.read(request, current_request.get().caller)
        return wire.GetSessionResponse(session=session)

    async def _fork(
        self, request: wire.ForkSessionRequest, context: Context
    ) -> wire.ForkSessionResponse:
        session = await self._sessions.fork(request, current_request.get().caller)
        return wire.ForkSessionResponse(session=session)

    async def _delete(
        self, request: wire.DeleteSessionRequest, context: Context
    ) -> wire.DeleteSessionResponse:
        await self._sessions.delete(request, current_request.get().caller)
        return wire.DeleteSessionResponse()
