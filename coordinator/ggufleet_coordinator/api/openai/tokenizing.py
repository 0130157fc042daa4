"""Serves /tokenize and /detokenize, which vLLM and llama-server add to OpenAI's routes."""

from msgspec import field

from ggufleet.errors import RequestError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.body import Int32, Strict, parse
from ggufleet_coordinator.api.http.exchange import Exchange
from ggufleet_coordinator.api.openai import bodies, translate
from ggufleet_coordinator.requests.inference import Inference


class _TokenizeBody(bodies.ChatBody, kw_only=True):
    """Holds vLLM's `prompt`, llama-server's `content`, or a chat as it would be sent."""

    UNSUPPORTED = bodies.ChatBody.UNSUPPORTED | {
        "return_token_strs": (False,),
        "with_pieces": (False,),
    }

    messages: list[bodies.Message] = field(default_factory=list)
    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = None
    parse_special: bool | None = None


class _DetokenizeBody(Strict, kw_only=True):
    model: str | None = None
    tokens: list[Int32]


async def tokenize(inference: Inference, exchange: Exchange) -> None:
    def read(payload: bytes) -> api.ChatRequest | api.TokenizeRequest:
        body = parse(_TokenizeBody, payload)
        if [body.prompt is not None, body.content is not None, bool(body.messages)].count(
            True
        ) != 1:
            raise RequestError("the body must hold exactly one of prompt, content and messages")
        if body.messages:
            chat, exchange.field_names = translate.chat_request(body)
            return chat
        # By default vLLM adds BOS to its `prompt`, and llama-server adds none to its `content`.
        add_bos = body.add_special if body.add_special_tokens is None else body.add_special_tokens
        return api.TokenizeRequest(
            model=body.model or "",
            text=body.prompt or body.content or "",
            add_bos=body.prompt is not None if add_bos is None else add_bos,
            parse_control=body.parse_special is not False,
        )

    request = await exchange.read(read)
    if isinstance(request, api.ChatRequest):
        ids = list((await inference.tokenize_chat(request)).token_ids)
    else:
        ids = list((await inference.tokenize(request)).token_ids)
    context = inference.model(request.model, task=None).context_length
    await exchange.send_json({"count": len(ids), "max_model_len": context, "tokens": ids})


async def detokenize(inference: Inference, exchange: Exchange) -> None:
    def read(payload: bytes) -> api.DetokenizeRequest:
        body = parse(_DetokenizeBody, payload)
        model = body.model or ""
        return api.DetokenizeRequest(model=model, token_ids=body.tokens, spell_control=True)

    exchange.field_names = {"token_ids": "tokens"}
    text = (await inference.detokenize(await exchange.read(read))).text
    await exchange.send_json({"prompt": text, "content": text})
