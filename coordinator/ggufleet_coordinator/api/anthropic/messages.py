"""Serves /v1/messages and /v1/messages/count_tokens."""

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.anthropic.bodies import MessagesBody
from ggufleet_coordinator.api.anthropic.translate import chat_request
from ggufleet_coordinator.api.anthropic.writer import MessageWriter
from ggufleet_coordinator.api.http.blocks import BlockStream, Kind
from ggufleet_coordinator.api.http.body import parse
from ggufleet_coordinator.api.http.exchange import Exchange
from ggufleet_coordinator.requests.inference import Inference


async def create_message(inference: Inference, exchange: Exchange) -> None:
    body, request = await _read(exchange)
    with await inference.chat(request) as replies:
        writer = MessageWriter(replies.model)
        if not body.stream:
            [reply] = await replies.whole()
            await exchange.send_json(writer.message(reply))
            return
        stream = BlockStream(writer)
        async for piece in replies:
            events = [writer.began(piece.opening)] if piece.HasField("opening") else []
            events += stream.push(piece)
            if last := piece.HasField("finish"):
                called = any(block.kind is Kind.CALL for block in stream.blocks)
                events += writer.ended(piece.finish, called=called)
            await exchange.send_events(events, last=last)


async def count_tokens(inference: Inference, exchange: Exchange) -> None:
    _, request = await _read(exchange)
    count = len((await inference.tokenize_chat(request)).token_ids)
    await exchange.send_json({"input_tokens": count})


async def _read(exchange: Exchange) -> tuple[MessagesBody, api.ChatRequest]:
    def read(payload: bytes) -> tuple[MessagesBody, api.ChatRequest]:
        body = parse(MessagesBody, payload)
        request, exchange.field_names = chat_request(body)
        return body, request

    return await exchange.read(read)
