"""What the coordinator offers, whatever the protocol that asks: requests in, replies out."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from ggufleet.errors import RequestError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.auth import current_call
from ggufleet_coordinator.requests import validation as limits
from ggufleet_coordinator.requests.admission import Line, Ticket
from ggufleet_coordinator.requests.chat import answering, encode_chat
from ggufleet_coordinator.requests.generation import Generation
from ggufleet_coordinator.requests.pacing import Pacer
from ggufleet_coordinator.requests.prepared import Answering, Plan
from ggufleet_coordinator.requests.replies import Replies
from ggufleet_coordinator.requests.resume import Draft, origin_of, resumed_drafts
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.text.reuse import reuse_tokens
from ggufleet_coordinator.workers.pools import Fleet, Pool

_INLINE_CHARACTERS = 2000
"""Tokenizing this much holds the loop for about a millisecond. More goes to a thread."""

_LONG_CHARACTERS = 2**16
_LONG_AT_ONCE = 2
"""Longer texts take turns, which bounds their memory and leaves threads for the shorter."""

_CHARACTERS_PER_MESSAGE = 50
"""What a template adds to each."""

_REPLAY_COST = 10
"""About how many characters can be tokenized while a byte of a Resume is replayed."""

_IDS_AT_ONCE = 2**14
"""Copying them into a message holds the GIL for half a millisecond."""

_Streamed = api.StreamGenerateRequest | api.StreamChatRequest
_Request = api.GenerateRequest | api.ChatRequest | _Streamed
_Result = TypeVar("_Result")


class Inference:
    """It serves the `current_call`, whose size in bytes has been checked.

    Its failures are those of ggufleet.rpc.status. `whole` says that the reply will be kept in one
    piece, which limits its size.
    """

    def __init__(self, fleet: Fleet, settings: CoordinatorSettings) -> None:
        self._fleet = fleet
        self._stall_seconds = settings.stall_seconds
        self._share_prefixes = settings.share_prefixes
        self._max_waiting = settings.max_waiting
        self._lines: dict[str, Line] = {}
        self._pacer = Pacer()
        self._long_threads = ThreadPoolExecutor(_LONG_AT_ONCE, "encode")

    async def generate(
        self, request: api.GenerateRequest | api.StreamGenerateRequest, *, whole: bool = False
    ) -> Replies:
        if not request.HasField("prompt"):
            raise RequestError("prompt is not set; give text or tokens")
        pool = self._fleet.find(request.model)
        tokenizer = pool.text.tokenizer
        limits.check_options(request.options, tokenizer.size)
        with self._join(pool) as ticket:
            # Ids stay in their message: protobuf copies them 100 times faster than via a list.
            prompt: Sequence[int] = request.tokens.ids
            if request.HasField("text"):
                encode = partial(tokenizer.encode, request.text, add_bos=True, parse_control=True)
                prompt = await self._encode(encode, len(request.text))
            elif len(prompt) <= pool.context:
                limits.check_token_ids("tokens.ids", prompt, tokenizer.size)
            return await self._start(ticket, prompt, request, whole)

    async def chat(
        self,
        request: api.ChatRequest | api.StreamChatRequest,
        *,
        whole: bool = False,
        earlier: Sequence[int] = (),
    ) -> Replies:
        """The prompt uses the ids of `earlier`, a past turn, as far as its text is the same."""
        pool = self._fleet.find(request.model)
        limits.check_options(request.options, pool.text.tokenizer.size)
        limits.check_messages(request.messages)
        limits.check_tools(request)
        with self._join(pool) as ticket:
            template = pool.text.template
            size = request.ByteSize() + len(request.messages) * _CHARACTERS_PER_MESSAGE
            prompt, calls = await self._encode(partial(encode_chat, request, template), size)
            if earlier:
                reuse = partial(reuse_tokens, earlier, prompt, pool.text.tokenizer)
                prompt = await self._encode(reuse, size)
            chat = answering(request, template)
            return await self._start(ticket, prompt, request, whole, chat, calls)

    async def tokenize(self, request: api.TokenizeRequest) -> api.TokenizeResponse:
        tokenizer, text = self._fleet.find(request.model).text.tokenizer, request.text

        def encode() -> api.TokenizeResponse:
            ids = tokenizer.encode(
                text, add_bos=request.add_bos, parse_control=request.parse_control
            )
            response = api.TokenizeResponse()
            for start in range(0, len(ids), _IDS_AT_ONCE):
                response.token_ids.extend(ids[start : start + _IDS_AT_ONCE])
            return response

        return await self._encode(encode, len(text))

    def models(self) -> list[api.Model]:
        return [
            api.Model(
                name=pool.name,
                architecture=pool.architecture,
                context_length=pool.context,
                vocabulary_size=pool.text.tokenizer.size,
                devices=[link.device for link in pool.links],
            )
            for pool in self._fleet.attached()
        ]

    def _join(self, pool: Pool) -> Ticket:
        if pool.name not in self._lines:
            self._lines[pool.name] = Line(pool, self._max_waiting)
        call = current_call()
        return self._lines[pool.name].join(pool, call.caller or call.peer)

    async def _encode(self, encode: Callable[[], _Result], characters: int) -> _Result:
        if characters <= _INLINE_CHARACTERS:
            return encode()
        threads = self._long_threads if characters > _LONG_CHARACTERS else None
        return await asyncio.get_running_loop().run_in_executor(threads, encode)

    async def _start(
        self,
        ticket: Ticket,
        prompt: Sequence[int],
        request: _Request,
        whole: bool,
        chat: Answering | None = None,
        calls: str | None = None,
    ) -> Replies:
        """`calls` is the grammar of a required call."""
        pool, arrival = ticket.pool, ticket.arrival
        context, options = pool.context, request.options
        limits.check_prompt_length(len(prompt), context, options)
        if whole:
            limits.check_whole_reply(context - len(prompt), options)
        grammar = None
        if calls:
            grammar = await pool.text.grammars.compile_calls(calls)
        elif options.HasField("format"):
            grammar = await pool.text.grammars.compile_format(options.format)
        seed = options.seed if options.HasField("seed") else secrets.randbits(53)  # safe in JSON
        call = current_call()
        plan = Plan(
            *(prompt, options, seed, pool.text.tokenizer, context, arrival, grammar, chat),
            cache_salt=b"" if self._share_prefixes else call.caller.encode(),
            request_id=call.request_id,
            origin=origin_of(pool.fingerprint, prompt),
        )
        if isinstance(request, _Streamed) and request.HasField("resume"):
            replay = partial(resumed_drafts, plan, request.resume)
            drafts = await self._encode(replay, request.resume.ByteSize() * _REPLAY_COST)
        else:
            drafts = [Draft(plan, choice) for choice in range(options.n or 1)]
        choices = [
            Generation(plan, draft, self._stall_seconds, self._pacer, pool.metrics)
            for draft in drafts
        ]
        ticket.submit(choices)
        return Replies(pool.name, prompt, choices)
