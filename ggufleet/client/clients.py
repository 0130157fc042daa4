"""Clients of a coordinator: one that blocks, and one for asyncio."""

from collections.abc import Iterable, Sequence
from typing import Self, Unpack

import grpc

from ggufleet.client.coordinators import Attempts, ConnectionOptions, Coordinators, Send, sender
from ggufleet.client.embeddings import (
    Embeddings,
    EmbedOptions,
    Inputs,
    Ranking,
    RerankOptions,
    embed_request,
    read_embeddings,
    read_ranking,
    rerank_request,
)
from ggufleet.client.options import (
    ChatOptions,
    Conversation,
    Options,
    build,
    chat_request,
    generate_request,
)
from ggufleet.client.replies import Model, Reply, read_models, read_response
from ggufleet.client.resuming import AsyncResumingCall, ResumeCursor, ResumingCall
from ggufleet.client.sessions import AsyncSessions, Sessions
from ggufleet.client.streams import AsyncStream, Stream
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub

_DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """A blocking client, which any number of threads may share.

    Of several addresses it uses one until that is unavailable, and then the next. A stream
    goes on there from the last token received, and any other call is sent again.

    `model` may be left out while only one model can take the call. `timeout` is in seconds, and
    covers the whole call. Every failure is a GgufleetError with the server's message, code and
    field.
    """

    def __init__(
        self, address: str | Sequence[str] = _DEFAULT_ADDRESS, **options: Unpack[ConnectionOptions]
    ) -> None:
        self._coordinators = Coordinators(address, grpc, **options)
        self.sessions = Sessions(self._coordinators)

    def chat(
        self,
        messages: Conversation,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply:
        """Answer a user's message, or a conversation of {"role": ..., "content": ...}."""
        request = chat_request(api.ChatRequest, messages, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        return read_response(attempts.call(_sender("Chat", request)))

    def stream_chat(
        self,
        messages: Conversation,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        """Like `chat`, piece by piece."""
        request = chat_request(api.StreamChatRequest, messages, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        send, choices = _sender("StreamChat", request), request.options.n or 1
        return Stream(ResumingCall(send, attempts, ResumeCursor(request), choices))

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Continue token ids, or text, in which control tokens are parsed."""
        request = generate_request(api.GenerateRequest, prompt, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        return read_response(attempts.call(_sender("Generate", request)))

    def stream_generate(
        self,
        prompt: str | Sequence[int],
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        """Like `generate`, piece by piece."""
        request = generate_request(api.StreamGenerateRequest, prompt, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        send, choices = _sender("StreamGenerate", request), request.options.n or 1
        return Stream(ResumingCall(send, attempts, ResumeCursor(request), choices))

    def embed(
        self,
        inputs: Inputs,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings:
        """Turn up to 2,048 texts, or lists of token ids, into vectors. One alone will do too."""
        request = embed_request(inputs, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        return read_embeddings(attempts.call(_sender("Embed", request)))

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> Ranking:
        """Order up to 2,048 documents by their relevance to the query."""
        request = rerank_request(query, documents, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        return read_ranking(request, attempts.call(_sender("Rerank", request)))

    def tokenize(
        self,
        text: str,
        *,
        model: str = "",
        add_bos: bool = False,
        parse_control: bool = False,
        timeout: float | None = None,
    ) -> list[int]:
        """The text's token ids. Without `parse_control`, a control token's spelling stays text."""
        flags = {"add_bos": add_bos, "parse_control": parse_control}
        request = build(api.TokenizeRequest, model=model, text=text, **flags)
        attempts = Attempts(self._coordinators, timeout)
        return list(attempts.call(_sender("Tokenize", request)).token_ids)

    def tokenize_chat(
        self,
        messages: Conversation,
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """The token ids of the prompt that `chat` would answer. It may exceed the context."""
        request = api.TokenizeChatRequest(chat=chat_request(api.ChatRequest, messages, options))
        attempts = Attempts(self._coordinators, timeout)
        return list(attempts.call(_sender("TokenizeChat", request)).token_ids)

    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        model: str = "",
        spell_control: bool = False,
        timeout: float | None = None,
    ) -> str:
        """The tokens' text. Without `spell_control`, a control token adds none."""
        fields = {"model": model, "token_ids": token_ids, "spell_control": spell_control}
        send = _sender("Detokenize", build(api.DetokenizeRequest, **fields))
        return str(Attempts(self._coordinators, timeout).call(send).text)

    def models(self, *, timeout: float | None = None) -> list[Model]:
        """The models that have a worker, by name."""
        attempts = Attempts(self._coordinators, timeout)
        return read_models(attempts.call(_sender("ListModels", api.ListModelsRequest())))

    def close(self) -> None:
        """Close the connections, which ends any call under way."""
        for channel in self._coordinators.retire():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """Client's methods for asyncio. Cancelling a task cancels the call that it awaits.

    It may be made anywhere, and belongs to the event loop that first uses it.
    """

    def __init__(
        self, address: str | Sequence[str] = _DEFAULT_ADDRESS, **options: Unpack[ConnectionOptions]
    ) -> None:
        self._coordinators = Coordinators(address, grpc.aio, **options)
        self.sessions = AsyncSessions(self._coordinators)

    async def chat(
        self,
        messages: Conversation,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply:
        request = chat_request(api.ChatRequest, messages, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        return read_response(await attempts.call_async(_sender("Chat", request)))

    def stream_chat(
        self,
        messages: Conversation,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncStream:
        request = chat_request(api.StreamChatRequest, messages, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        send, choices = _sender("StreamChat", request), request.options.n or 1
        return AsyncStream(AsyncResumingCall(send, attempts, ResumeCursor(request), choices))

    async def generate(
        self,
        prompt: str | Sequence[int],
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        request = generate_request(api.GenerateRequest, prompt, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        return read_response(await attempts.call_async(_sender("Generate", request)))

    def stream_generate(
        self,
        prompt: str | Sequence[int],
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> AsyncStream:
        request = generate_request(api.StreamGenerateRequest, prompt, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        send, choices = _sender("StreamGenerate", request), request.options.n or 1
        return AsyncStream(AsyncResumingCall(send, attempts, ResumeCursor(request), choices))

    async def embed(
        self,
        inputs: Inputs,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings:
        request = embed_request(inputs, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        return read_embeddings(await attempts.call_async(_sender("Embed", request)))

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> Ranking:
        request = rerank_request(query, documents, options)
        attempts = Attempts(self._coordinators, timeout, request_id)
        return read_ranking(request, await attempts.call_async(_sender("Rerank", request)))

    async def tokenize(
        self,
        text: str,
        *,
        model: str = "",
        add_bos: bool = False,
        parse_control: bool = False,
        timeout: float | None = None,
    ) -> list[int]:
        flags = {"add_bos": add_bos, "parse_control": parse_control}
        request = build(api.TokenizeRequest, model=model, text=text, **flags)
        attempts = Attempts(self._coordinators, timeout)
        return list((await attempts.call_async(_sender("Tokenize", request))).token_ids)

    async def tokenize_chat(
        self,
        messages: Conversation,
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        request = api.TokenizeChatRequest(chat=chat_request(api.ChatRequest, messages, options))
        attempts = Attempts(self._coordinators, timeout)
        return list((await attempts.call_async(_sender("TokenizeChat", request))).token_ids)

    async def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        model: str = "",
        spell_control: bool = False,
        timeout: float | None = None,
    ) -> str:
        fields = {"model": model, "token_ids": token_ids, "spell_control": spell_control}
        send = _sender("Detokenize", build(api.DetokenizeRequest, **fields))
        return str((await Attempts(self._coordinators, timeout).call_async(send)).text)

    async def models(self, *, timeout: float | None = None) -> list[Model]:
        request = api.ListModelsRequest()
        attempts = Attempts(self._coordinators, timeout)
        return read_models(await attempts.call_async(_sender("ListModels", request)))

    async def close(self) -> None:
        for channel in self._coordinators.retire():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _sender(method: str, request: object) -> Send:
    return sender(InferenceServiceStub, method, request)
