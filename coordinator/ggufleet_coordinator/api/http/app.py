"""The routes."""

import time
from functools import partial

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from ggufleet.rpc.status import UnknownModelError
from ggufleet_coordinator.api.openai import answers, bodies, failures, requests
from ggufleet_coordinator.api.openai.completions import Calls, Completions, Job, Order
from ggufleet_coordinator.requests.inference import Inference


def make_app(inference: Inference, registry: CollectorRegistry, calls: Calls) -> Starlette:
    started = int(time.time())

    def read_chat(payload: bytes) -> Order:
        body = bodies.parse(bodies.ChatBody, payload)
        request = requests.chat_request(body)
        start = partial(inference.chat, request, whole=not body.stream)
        return Order(body, [Job(start, answers.ChatChoices(request))])

    def read_completion(payload: bytes) -> Order:
        body = bodies.parse(bodies.CompletionBody, payload)
        start = partial(inference.generate, whole=not body.stream)
        jobs = [
            Job(partial(start, request), answers.TextChoices(request))
            for request in requests.completion_requests(body)
        ]
        return Order(body, jobs)

    async def list_models(_: Request) -> Response:
        entries = [answers.model_entry(model, started) for model in inference.models()]
        return JSONResponse({"object": "list", "data": entries})

    async def show_model(request: Request) -> Response:
        name, models = request.path_params["name"], {m.name: m for m in inference.models()}
        if name not in models:
            raise UnknownModelError(f"model is {name[:100]!r}; /v1/models lists those that serve")
        return JSONResponse(answers.model_entry(models[name], started))

    async def show_metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), media_type=kind)

    async def show_liveness(_: Request) -> Response:
        return PlainTextResponse("200 OK\n")

    async def show_readiness(_: Request) -> Response:
        if calls.draining or not inference.models():
            return PlainTextResponse("503 Service Unavailable\n", 503)
        return PlainTextResponse("200 OK\n")

    return Starlette(
        routes=[
            Route("/v1/chat/completions", Completions(read_chat, calls), methods=["POST"]),
            Route("/v1/completions", Completions(read_completion, calls), methods=["POST"]),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", show_model),
            Route("/metrics", show_metrics),
            Route("/healthz", show_liveness),
            Route("/readyz", show_readiness),
        ],
        exception_handlers={HTTPException: _refuse, UnknownModelError: _refuse},
    )


async def _refuse(_: Request, failure: Exception) -> Response:
    return failures.respond(failure)
