"""Serves /v1/responses and the routes below it."""

from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec import Raw, Struct

from ggufleet.client.streams import join_pieces
from ggufleet.errors import RequestError
from ggufleet.rpc.status import UnknownSessionError
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.stored_response_pb2 import StoredResponse
from ggufleet_coordinator.api.http.blocks import BlockStream, blocks_of
from ggufleet_coordinator.api.http.body import parse
from ggufleet_coordinator.api.http.exchange import Exchange, run
from ggufleet_coordinator.api.openai.responses import bodies, translate
from ggufleet_coordinator.api.openai.responses.writer import ResponseWriter, locate_item
from ggufleet_coordinator.requests.context import current_request
from ggufleet_coordinator.requests.inference import Inference
from ggufleet_coordinator.requests.validation import MAX_REQUEST_BYTES
from ggufleet_coordinator.sessions.responses import ResponseStore
from ggufleet_coordinator.sessions.turn import answer_of

_INLINE_ITEMS = 64
"""Translating this many messages holds the loop for about a millisecond. More go to a thread."""


class _Output(Struct):
    output: list[Raw]


class ResponsesRoutes:
    def __init__(self, inference: Inference, store: ResponseStore) -> None:
        self._inference = inference
        self._store = store

    async def create(self, exchange: Exchange) -> None:
        body, request, earlier = await self._read(exchange)
        with await self._inference.chat(request, earlier=earlier) as replies:
            writer = ResponseWriter(body, replies.model)
            if body.stream:
                exchange.failure_events = writer.failed
                stream, pieces = BlockStream(writer), list[api.Reply]()
                async for piece in replies:
                    events = [*(() if pieces else writer.began()), *stream.push(piece)]
                    pieces.append(piece)
                    await exchange.send_events(events)
                reply, blocks = join_pieces(0, pieces), stream.blocks
            else:
                [reply] = await replies.whole()
                blocks = blocks_of(reply)
        response = writer.response(blocks, reply.finish)
        document = msgspec.json.encode(response)
        # The client hears of the end only once the response is stored, so it can always go on.
        if body.store is not False:
            conversation = request.messages[1 if body.instructions else 0 :]
            stored = StoredResponse(messages=[*conversation, answer_of(reply)], json=document)
            stored.tokens.extend(replies.prompt)
            stored.tokens.extend(reply.token_ids)
            await self._store.save(writer.id, current_request.get().caller, stored)
        if body.stream:
            await exchange.send_events([writer.ended(response)], last=True)
        else:
            await exchange.send_json(document)

    async def count_tokens(self, exchange: Exchange) -> None:
        _, request, _ = await self._read(exchange)
        count = len((await self._inference.tokenize_chat(request)).token_ids)
        await exchange.send_json({"object": "response.input_tokens", "input_tokens": count})

    async def retrieve(self, exchange: Exchange) -> None:
        if exchange.request.query_params.get("stream") == "true":
            raise RequestError.about("stream", "is not supported for a stored response")
        await exchange.send_json((await self._load(exchange.request.path_params["id"])).json)

    async def delete(self, exchange: Exchange) -> None:
        id = exchange.request.path_params["id"]
        await self._store.delete(id, current_request.get().caller)
        await exchange.send_json({"id": id, "object": "response.deleted", "deleted": True})

    async def _read(
        self, exchange: Exchange
    ) -> tuple[bodies.ResponsesBody, api.ChatRequest, Sequence[int]]:
        """Returns the body, the whole conversation, and the previous response's tokens."""

        def read(payload: bytes) -> tuple[bodies.ResponsesBody, list[bodies.Item]]:
            body = parse(bodies.ResponsesBody, payload)
            return body, translate.input_items(body)

        body, items = await exchange.read(read)
        previous = await self._previous(body.previous_response_id)
        await self._resolve_references(items)
        build = partial(translate.chat_request, body, previous.messages, items)
        slow = len(items) + len(previous.messages) > _INLINE_ITEMS
        request, exchange.field_names = await run(build, slow=slow)
        _check_size(request.ByteSize())
        return body, request, list(previous.tokens)

    async def _previous(self, id: str | None) -> StoredResponse:
        try:
            return await self._load(id) if id else StoredResponse()
        except UnknownSessionError as error:
            raise RequestError(
                str(error), code="previous_response_not_found", field="previous_response_id"
            ) from None

    async def _resolve_references(self, items: list[bodies.Item]) -> None:
        """Replace each item_reference with the output item of a stored response that it names."""
        outputs: dict[str, list[Raw]] = {}
        size = 0
        for index, item in enumerate(items):
            if not isinstance(item, bodies.ItemReference):
                continue
            field = f"input[{index}].id"
            id, place = locate_item(item.id) or ("", 0)
            try:
                if id not in outputs:
                    document = (await self._load(id)).json
                    output = msgspec.json.decode(document, type=_Output).output
                    outputs[id] = [raw.copy() for raw in output]  # This frees the document.
                raw = outputs[id][place]
            except (UnknownSessionError, IndexError):
                raise RequestError.about(
                    field,
                    f"is {item.id[:60]!r}, which no stored response has; send the item itself",
                ) from None
            _check_size(size := size + len(raw))
            items[index] = translate.parse_item(raw, field)

    async def _load(self, id: str) -> StoredResponse:
        return await self._store.load(id, current_request.get().caller)


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise RequestError.about(
            "input",
            f"has over {MAX_REQUEST_BYTES} bytes with the stored responses that it follows; "
            "start a new conversation",
        )
