"""Serves /v1/chat/completions and /v1/completions."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.body import parse
from ggufleet_coordinator.api.http.exchange import Exchange, Json, run
from ggufleet_coordinator.api.openai import answers, bodies, translate
from ggufleet_coordinator.requests.inference import Inference
from ggufleet_coordinator.requests.replies import Replies

_INLINE_TOKENS = 16
"""Writing this many tokens' logprobs holds the loop for about a millisecond."""


@dataclass(frozen=True)
class _Prompt:
    """How to start the work for one prompt, and how to write its choices."""

    start: Callable[[], Awaitable[Replies]]
    choices: answers.ChatChoices | answers.TextChoices


async def chat_completions(inference: Inference, exchange: Exchange) -> None:
    def read(payload: bytes) -> tuple[bodies.Body, list[_Prompt]]:
        body = parse(bodies.ChatBody, payload)
        request, exchange.field_names = translate.chat_request(body)
        start = partial(inference.chat, request, whole=not body.stream)
        return body, [_Prompt(start, answers.ChatChoices(request))]

    await _answer(exchange, *await exchange.read(read))


async def completions(inference: Inference, exchange: Exchange) -> None:
    def read(payload: bytes) -> tuple[bodies.Body, list[_Prompt]]:
        body = parse(bodies.CompletionBody, payload)
        requests, exchange.field_names = translate.completion_requests(body)
        start = partial(inference.generate, whole=not body.stream)
        return body, [_Prompt(partial(start, each), answers.TextChoices(each)) for each in requests]

    await _answer(exchange, *await exchange.read(read))


async def _answer(exchange: Exchange, body: bodies.Body, prompts: Sequence[_Prompt]) -> None:
    if body.stream:
        [prompt] = prompts
        await _stream(exchange, prompt, body.stream_options or bodies.StreamOptions())
    else:
        await _whole(exchange, prompts)


async def _whole(exchange: Exchange, prompts: Sequence[_Prompt]) -> None:
    async def finish(prompt: _Prompt) -> tuple[str, list[api.Reply]]:
        with await prompt.start() as replies:
            return replies.model, await replies.whole()

    tasks = [asyncio.create_task(finish(prompt)) for prompt in prompts]
    try:
        models, results = zip(*await asyncio.gather(*tasks), strict=True)
    finally:
        for task in tasks:
            task.cancel()
    pairs = [(p.choices, reply) for p, each in zip(prompts, results, strict=True) for reply in each]

    def write() -> bytes:
        choices: list[Json] = []
        usage, style = answers.UsageTotals(), prompts[0].choices
        for writer, reply in pairs:
            choices.append(writer.whole(reply) | {"index": len(choices)})
            usage.add(reply)
        heading = answers.heading(style.prefix, style.whole_kind, models[0])
        return msgspec.json.encode(heading | {"choices": choices, "usage": usage.json()})

    slow = sum(_logprob_count(reply) for _, reply in pairs) > _INLINE_TOKENS
    await exchange.send_json(await run(write, slow=slow))


async def _stream(exchange: Exchange, prompt: _Prompt, options: bodies.StreamOptions) -> None:
    usage = answers.UsageTotals()

    def write(piece: api.Reply) -> bytes:
        return msgspec.json.encode(heading | {"choices": [prompt.choices.piece(piece)]})

    with await prompt.start() as replies:
        heading = answers.heading(prompt.choices.prefix, prompt.choices.chunk_kind, replies.model)
        if options.include_usage:
            heading["usage"] = None
        events: list[Json | bytes] = []
        openings = prompt.choices.openings()
        async for piece in replies:
            if options.include_usage:
                usage.add(piece)
                if options.continuous_usage_stats:
                    heading["usage"] = usage.json()
            if openings:
                events += [heading | {"choices": [each]} for each in openings]
                openings = []
            slow = _logprob_count(piece) > _INLINE_TOKENS
            events.append(await asyncio.to_thread(write, piece) if slow else write(piece))
            if not replies.finished:  # The last piece shares its write with the stream's end.
                await exchange.send_events(events)
                events = []
    total = [heading | {"choices": [], "usage": usage.json()}] if options.include_usage else []
    await exchange.send_events([*events, *total, b"[DONE]"], last=True)


def _logprob_count(reply: api.Reply) -> int:
    return len(reply.tokens) + len(reply.prompt)
