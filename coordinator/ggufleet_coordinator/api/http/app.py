"""The table of HTTP routes. To add one, write a handler of an Exchange and list it here."""

import time
from functools import partial

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Scope

from ggufleet.rpc.status import OverloadedError, UnknownModelError
from ggufleet_coordinator.api.anthropic import messages
from ggufleet_coordinator.api.anthropic import models as anthropic_models
from ggufleet_coordinator.api.anthropic.errors import anthropic_error
from ggufleet_coordinator.api.cohere.rerank import rerank, rerank_error
from ggufleet_coordinator.api.http.errors import ErrorShape, report
from ggufleet_coordinator.api.http.exchange import Endpoint, Handler, InFlight
from ggufleet_coordinator.api.openai import completions, embeddings, tokenizing
from ggufleet_coordinator.api.openai import models as openai_models
from ggufleet_coordinator.api.openai.errors import openai_error
from ggufleet_coordinator.api.openai.responses.routes import ResponsesRoutes
from ggufleet_coordinator.metrics import Scrape
from ggufleet_coordinator.requests.inference import Inference
from ggufleet_coordinator.sessions.responses import ResponseStore

OPEN_PATHS = frozenset({"/health", "/v1/health", "/healthz", "/readyz", "/metrics"})
"""Probes and scrapes need no API key, and are not counted as requests."""


def make_app(
    inference: Inference, store: ResponseStore, scrape: Scrape, in_flight: InFlight
) -> Starlette:
    started = int(time.time())
    responses = ResponsesRoutes(inference, store)

    def route(method: str, path: str, handler: Handler, shape: ErrorShape = openai_error) -> Route:
        return Route(path, Endpoint(handler, shape, in_flight), methods=[method])

    async def show_models(request: Request) -> Response:
        writer = anthropic_models if speaks_anthropic(request.scope) else openai_models
        models = {model.name: model for model in inference.models()}
        if not (name := request.path_params.get("name")):
            return JSONResponse(writer.model_list(list(models.values()), started))
        if name not in models:
            raise UnknownModelError.about(
                "model", f"is {name[:100]!r}; /v1/models lists those that serve"
            )
        return JSONResponse(writer.model_entry(models[name], started))

    async def show_metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(await scrape()), media_type=kind)

    def ready() -> bool:
        return not in_flight.draining and bool(inference.models())

    async def show_liveness(_: Request) -> Response:
        return PlainTextResponse("200 OK\n")

    async def show_readiness(_: Request) -> Response:
        if not ready():
            return PlainTextResponse("503 Service Unavailable\n", 503)
        return PlainTextResponse("200 OK\n")

    async def show_health(_: Request) -> Response:
        if not ready():
            return JSONResponse({"status": "unavailable"}, 503)
        return JSONResponse({"status": "ok"})

    create_message = partial(messages.create_message, inference)
    count_message_tokens = partial(messages.count_tokens, inference)
    return Starlette(
        routes=[
            route("POST", "/v1/chat/completions", partial(completions.chat_completions, inference)),
            route("POST", "/v1/completions", partial(completions.completions, inference)),
            route("POST", "/v1/responses", responses.create),
            route("POST", "/v1/responses/input_tokens", responses.count_tokens),
            route("GET", "/v1/responses/{id}", responses.retrieve),
            route("DELETE", "/v1/responses/{id}", responses.delete),
            route("POST", "/v1/messages", create_message, anthropic_error),
            route("POST", "/v1/messages/count_tokens", count_message_tokens, anthropic_error),
            route("POST", "/v1/embeddings", partial(embeddings.embeddings, inference.pooling)),
            *(
                route("POST", path, partial(rerank, inference.pooling), rerank_error)
                for path in ("/v1/rerank", "/v2/rerank", "/rerank")
            ),
            route("POST", "/tokenize", partial(tokenizing.tokenize, inference)),
            route("POST", "/detokenize", partial(tokenizing.detokenize, inference)),
            Route("/v1/models", show_models),
            Route("/v1/models/{name:path}", show_models),
            Route("/metrics", show_metrics),
            Route("/health", show_health),
            Route("/v1/health", show_health),
            Route("/healthz", show_liveness),
            Route("/readyz", show_readiness),
        ],
        exception_handlers=dict.fromkeys(
            (HTTPException, UnknownModelError, OverloadedError), _refuse
        ),
    )


def speaks_anthropic(scope: Scope) -> bool:
    """The header tells the two protocols apart on /v1/models, which both have."""
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def refusal(scope: Scope, failure: Exception) -> Response:
    """Answers a request that reaches no handler, in the shape that its client expects."""
    return report(failure).response(anthropic_error if speaks_anthropic(scope) else openai_error)


async def _refuse(request: Request, failure: Exception) -> Response:
    return refusal(request.scope, failure)
