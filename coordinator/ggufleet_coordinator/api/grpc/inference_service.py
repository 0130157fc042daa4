"""The public API over gRPC: a thin adapter on Inference."""

import grpc

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.grpc.embeddings import embed_response
from ggufleet_coordinator.api.grpc.handling import Context, RpcHandlers
from ggufleet_coordinator.requests.inference import Inference
from ggufleet_coordinator.requests.replies import Replies

SERVICE_NAME: str = api.DESCRIPTOR.services_by_name["InferenceService"].full_name


class InferenceService:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def add_to(self, server: grpc.aio.Server, rpc: RpcHandlers) -> None:
        handlers = {
            "Generate": rpc.unary(api.GenerateRequest, self._generate),
            "StreamGenerate": rpc.stream(api.StreamGenerateRequest, self._stream_generate),
            "Chat": rpc.unary(api.ChatRequest, self._chat),
            "StreamChat": rpc.stream(api.StreamChatRequest, self._stream_chat),
            "Embed": rpc.unary(api.EmbedRequest, self._embed),
            "Rerank": rpc.unary(api.RerankRequest, self._rerank),
            "Tokenize": rpc.unary(api.TokenizeRequest, self._tokenize),
            "TokenizeChat": rpc.unary(api.TokenizeChatRequest, self._tokenize_chat),
            "Detokenize": rpc.unary(api.DetokenizeRequest, self._detokenize),
            "ListModels": rpc.unary(api.ListModelsRequest, self._list_models),
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)]
        )

    async def _generate(self, request: api.GenerateRequest, _: Context) -> api.GenerateResponse:
        with await self._inference.generate(request, whole=True) as replies:
            first, *others = await replies.whole()
        return api.GenerateResponse(reply=first, other_choices=others)

    async def _stream_generate(self, request: api.StreamGenerateRequest, context: Context) -> None:
        await _stream(await self._inference.generate(request), api.StreamGenerateResponse, context)

    async def _chat(self, request: api.ChatRequest, _: Context) -> api.ChatResponse:
        with await self._inference.chat(request, whole=True) as replies:
            first, *others = await replies.whole()
        return api.ChatResponse(reply=first, other_choices=others)

    async def _stream_chat(self, request: api.StreamChatRequest, context: Context) -> None:
        await _stream(await self._inference.chat(request), api.StreamChatResponse, context)

    async def _embed(self, request: api.EmbedRequest, _: Context) -> api.EmbedResponse:
        return await embed_response(await self._inference.pooling.embed(request))

    async def _rerank(self, request: api.RerankRequest, _: Context) -> api.RerankResponse:
        return await self._inference.pooling.rerank(request)

    async def _tokenize(self, request: api.TokenizeRequest, _: Context) -> api.TokenizeResponse:
        return await self._inference.tokenize(request)

    async def _tokenize_chat(
        self, request: api.TokenizeChatRequest, _: Context
    ) -> api.TokenizeChatResponse:
        return await self._inference.tokenize_chat(request.chat)

    async def _detokenize(
        self, request: api.DetokenizeRequest, _: Context
    ) -> api.DetokenizeResponse:
        return await self._inference.detokenize(request)

    async def _list_models(self, *_: object) -> api.ListModelsResponse:
        return api.ListModelsResponse(models=self._inference.models())


async def _stream(
    replies: Replies,
    response: type[api.StreamGenerateResponse | api.StreamChatResponse],
    context: Context,
) -> None:
    with replies:
        async for piece in replies:
            await context.write(response(reply=piece))
