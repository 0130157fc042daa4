"""What the coordinator offers, whatever the protocol that asks: requests in, replies out.

A request is validated, takes a place in its model's queue, is tokenized, and becomes a
PreparedRequest with a Generation for each choice, which the queue hands to the workers.
"""

import asyncio
import os
import secrets
import time
from array import array
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeAlias, TypeVar

from google.protobuf.message import Message

from ggufleet.errors import GgufleetError, RequestError
from ggufleet.rpc.status import OverloadedError
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.worker_pb2 import CAPABILITY_BRANCH_POINTS
from ggufleet_coordinator.requests import validation
from ggufleet_coordinator.requests.admission import Ticket
from ggufleet_coordinator.requests.batch_queue import ReplacedError
from ggufleet_coordinator.requests.bounds import CallerSemaphores
from ggufleet_coordinator.requests.chat import (
    ChatRequest,
    ReplyRules,
    compile_grammars,
    encode_chat,
)
from ggufleet_coordinator.requests.context import current_request
from ggufleet_coordinator.requests.dispatch import Dispatch
from ggufleet_coordinator.requests.generation import Generation
from ggufleet_coordinator.requests.model_text import ModelText, ModelTexts
from ggufleet_coordinator.requests.output import ReplyOutput
from ggufleet_coordinator.requests.pacing import Pacer
from ggufleet_coordinator.requests.pooling import Pooling
from ggufleet_coordinator.requests.prepared import PreparedRequest, check_fit
from ggufleet_coordinator.requests.replies import Replies
from ggufleet_coordinator.requests.resume import OtherOriginError, origin_of, replay_choices
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.text.detokenize import detokenize
from ggufleet_coordinator.workers.catalog import Catalog, ModelFile

_INLINE_CHARACTERS = 2000
"""Tokenizing this much holds the loop for about a millisecond. More goes to a thread."""

_LONG_CHARACTERS = 2**16
_LONG_AT_ONCE = 2
"""Longer texts take turns, which bounds their memory and leaves threads for the shorter."""

_SHORT_AT_ONCE = min(os.cpu_count() or 1, 16)
"""One caller's shorter texts may have this many of the loop's threads, which leaves some free."""

_CHOICE_BYTES = 1024
"""About what a waiting choice holds, beside its own copy of the options."""

_CHARACTERS_PER_MESSAGE = 50
"""A template adds about this much to each message."""

_REPLAY_COST = 10
"""About how many characters can be tokenized while a byte of a Resume is replayed."""

_IDS_AT_ONCE = 2**14
"""Copying this many ids into a message holds the GIL for half a millisecond."""

_SEED_BITS = 53
"""A drawn seed survives JSON, in which many readers take every number for a double."""

_Streamed = api.StreamGenerateRequest | api.StreamChatRequest
_Request = api.GenerateRequest | api.ChatRequest | _Streamed
_Begin = Callable[[ModelFile], Awaitable[Replies]]
"""Starts a request on one file. Its time limit counts from its arrival, however often it does."""
_Task: TypeAlias = api.Task.ValueType | None
"""What a model must be able to do. With None, any will do."""
_Result = TypeVar("_Result")
_Tokenized = TypeVar("_Tokenized", api.TokenizeResponse, api.TokenizeChatResponse)


class Inference:
    """Serves the `current_request`, whose size in bytes its protocol has checked.

    It raises the errors of ggufleet.rpc.status. `whole` says that the reply will be kept in one
    piece, which limits its size. `exact` says that the model's name is no alias.
    """

    def __init__(
        self,
        pools: Catalog[ModelFile],
        dispatch: Dispatch,
        texts: ModelTexts,
        settings: CoordinatorSettings,
    ) -> None:
        self._pools = pools
        self._texts = texts
        self._settings = settings
        self._dispatch = dispatch
        self.pacer = Pacer()
        self._long_threads = ThreadPoolExecutor(_LONG_AT_ONCE, "encode")
        self._long_turns = CallerSemaphores(_LONG_AT_ONCE)
        self._turns = CallerSemaphores(_SHORT_AT_ONCE)
        self.pooling = Pooling(pools, dispatch, texts, self._run)

    async def generate(
        self, request: api.GenerateRequest | api.StreamGenerateRequest, *, whole: bool = False
    ) -> Replies:
        return await self._route(request, partial(self._generate, request, whole, time.monotonic()))

    async def chat(
        self,
        request: ChatRequest,
        *,
        whole: bool = False,
        earlier: Sequence[int] = (),
        exact: bool = False,
    ) -> Replies:
        """The prompt uses the ids of `earlier`, a past turn, as far as its text is the same."""
        begin = partial(self._chat, request, whole, earlier, time.monotonic())
        return await self._route(request, begin, exact)

    async def _route(self, request: _Request, begin: _Begin, exact: bool = False) -> Replies:
        """Begin a request on its model's file, or resume it on the file that it began on."""
        pool = self._find(request.model, api.TASK_GENERATE, exact)
        if not _resumes(request):
            return await self._begin(request, begin, pool)
        files = self._pools.files(request.model or pool.name)
        files = [each for each in files if each.task == pool.task]
        errors: list[GgufleetError] = []
        for each in (pool, *(other for other in files if other.workers and other is not pool)):
            try:
                return await self._begin(request, begin, each)
            except (OtherOriginError, OverloadedError, RequestError) as error:
                errors.append(error)
        # A file whose queue is full may be the right one, so its retry delay is the best answer.
        raise next((each for each in errors if isinstance(each, OverloadedError)), errors[0])

    async def _begin(self, request: _Request, begin: _Begin, pool: ModelFile) -> Replies:
        defaulted = self._fill_defaults(request.options, self._texts[pool])
        try:
            replies = await begin(pool)
        except GgufleetError as error:
            if isinstance(error, ReplacedError) and not _resumes(request):
                return await self._begin_again(request, begin, pool.name, defaulted)
            _clear(request.options, defaulted)
            raise
        if not _resumes(request):
            replies.begin_again = partial(self._begin_again, request, begin, pool.name, defaulted)
        return replies

    async def _begin_again(
        self, request: _Request, begin: _Begin, model: str, defaulted: list[str]
    ) -> Replies:
        _clear(request.options, defaulted)
        return await self._begin(request, begin, self._pools.find(model, task=api.TASK_GENERATE))

    async def _generate(
        self,
        request: api.GenerateRequest | api.StreamGenerateRequest,
        whole: bool,
        arrival: float,
        pool: ModelFile,
    ) -> Replies:
        text = self._texts[pool]
        validation.check_generate(request, text.tokenizer.size, pool.context)
        with await self._admit(pool, arrival) as ticket:
            # Ids stay in their message: protobuf copies them 100 times faster than via a list.
            prompt: Sequence[int] = request.tokens.ids
            if request.HasField("text"):
                encode = partial(text.tokenizer.encode, add_bos=True, parse_control=True)
                prompt = await self._run(partial(encode, request.text), len(request.text))
            return await self._start(ticket, request, prompt, whole)

    async def _chat(
        self,
        request: ChatRequest,
        whole: bool,
        earlier: Sequence[int],
        arrival: float,
        pool: ModelFile,
    ) -> Replies:
        text = self._texts[pool]
        validation.check_chat(request, text.tokenizer.size)
        with await self._admit(pool, arrival) as ticket:
            branches = CAPABILITY_BRANCH_POINTS in pool.capabilities
            encode = partial(encode_chat, request, text, earlier, branches=branches)
            prompt, rules, branch_points = await self._run(encode, _characters(request))
            return await self._start(ticket, request, prompt, whole, rules, branch_points)

    async def tokenize(self, request: api.TokenizeRequest) -> api.TokenizeResponse:
        tokenizer = self._texts.tokenizer(pool := self._find(request.model))

        def encode() -> api.TokenizeResponse:
            ids = tokenizer.encode(
                request.text, add_bos=request.add_bos, parse_control=request.parse_control
            )
            if request.add_bos and pool.task != api.TASK_GENERATE:
                ids += self._texts.layout(pool).closing
            return _with_ids(api.TokenizeResponse(), ids)

        return await self._run(encode, len(request.text))

    async def tokenize_chat(
        self, request: api.ChatRequest, *, exact: bool = False
    ) -> api.TokenizeChatResponse:
        text = self._texts[self._find(request.model, api.TASK_GENERATE, exact)]
        validation.check_conversation(request)

        def encode() -> api.TokenizeChatResponse:
            return _with_ids(api.TokenizeChatResponse(), encode_chat(request, text).prompt)

        return await self._run(encode, _characters(request))

    async def detokenize(self, request: api.DetokenizeRequest) -> api.DetokenizeResponse:
        tokenizer = self._texts.tokenizer(self._find(request.model))

        def decode() -> api.DetokenizeResponse:
            validation.check_token_ids("token_ids", request.token_ids, tokenizer.size)
            text = detokenize(tokenizer, request.token_ids, spell_control=request.spell_control)
            return api.DetokenizeResponse(text=text)

        return await self._run(decode, len(request.token_ids))

    def models(self) -> list[api.Model]:
        """An alias is described as its heaviest model, with the shortest context of them all."""
        models = {pool.name: self._describe(pool) for pool in self._pools.attached()}
        for alias, pools in self._pools.aliases().items():
            model = models[alias] = self._describe(pools[0])
            model.name, model.context_length = alias, min(pool.context for pool in pools)
        return [model for _, model in sorted(models.items())]

    def model(
        self, name: str, *, exact: bool = False, task: _Task = api.TASK_GENERATE
    ) -> api.Model:
        """Describes the model that a request with this name, which may be empty, would get."""
        return self._describe(self._find(name, task, exact))

    def _describe(self, pool: ModelFile) -> api.Model:
        tokenizer = self._texts.tokenizer(pool)
        return api.Model(
            name=pool.name,
            architecture=pool.architecture,
            context_length=pool.context,
            vocabulary_size=tokenizer.size,
            devices=pool.devices,
            sampling_defaults=tokenizer.vocabulary.sampling_defaults,
            task=pool.task,
            dimensions=pool.pooling.width if pool.task == api.TASK_EMBED else 0,
        )

    def _find(self, model: str, task: _Task = None, exact: bool = False) -> ModelFile:
        return self._pools.find(model, None if exact else current_request.get().request_id, task)

    def _fill_defaults(self, options: api.GenerationOptions, text: ModelText) -> list[str]:
        """Set what the request leaves out to what the file recommends, and return those fields."""
        defaulted = []
        if self._settings.sampling_defaults == "model":
            given = {field.name for field, _ in options.ListFields()}
            given |= {name for name in ("top_k", "min_p") if f"{name}_is_set" in given}
            for field, value in text.tokenizer.vocabulary.sampling_defaults.ListFields():
                if field.name not in given:
                    setattr(options, field.name, value)
                    defaulted.append(field.name)
        return defaulted

    async def _admit(self, pool: ModelFile, arrival: float) -> Ticket:
        return await self._dispatch.join(pool, current_request.get(), arrival)

    async def _run(self, work: Callable[[], _Result], characters: int) -> _Result:
        """Run `work`, which costs as much as tokenizing `characters`, without stalling the loop."""
        if characters <= _INLINE_CHARACTERS:
            return work()
        long = characters > _LONG_CHARACTERS
        threads, turns = (self._long_threads, self._long_turns) if long else (None, self._turns)
        async with turns.of(current_request.get().sharer):
            return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def _start(
        self,
        ticket: Ticket,
        request: _Request,
        prompt: Sequence[int],
        whole: bool,
        rules: ReplyRules | None = None,
        branch_points: Sequence[int] = (),
    ) -> Replies:
        if ticket.refusal:  # It lost its place while it was being tokenized.
            raise ticket.refusal
        pool, options, context = ticket.pool, request.options, current_request.get()
        text, context_length = self._texts[pool], pool.context
        check_fit(len(prompt), context_length, options, whole=whole)
        context.hold_memory(max(options.n - 1, 0) * (_CHOICE_BYTES + options.ByteSize()))
        if isinstance(prompt, list):  # A list of ids takes ten times the memory while it waits.
            prompt = array("i", prompt)
        await context.prepay(len(prompt))
        prepared = PreparedRequest(
            prompt=prompt,
            options=options,
            seed=options.seed if options.HasField("seed") else secrets.randbits(_SEED_BITS),
            text=text,
            context=context_length,
            arrival=ticket.usage.arrival,
            grammars=await compile_grammars(options, rules, text),
            rules=rules,
            branch_points=branch_points,
            cache_salt=b"" if self._settings.share_prefixes else context.caller.encode(),
            request_id=context.request_id,
            origin=origin_of(pool.fingerprint, prompt),
        )
        if isinstance(request, _Streamed) and request.HasField("resume"):
            replay = partial(replay_choices, prepared, request.resume)
            outputs = await self._run(replay, request.resume.ByteSize() * _REPLAY_COST)
        else:
            outputs = [(ReplyOutput(prepared, choice), ()) for choice in range(options.n or 1)]
        stall_seconds = self._settings.stall_seconds
        choices = [
            Generation(prepared, output, received, stall_seconds, self.pacer, pool.metrics)
            for output, received in outputs
        ]
        ticket.submit(choices)
        return Replies(prepared, pool, choices)


def _resumes(request: _Request) -> bool:
    return isinstance(request, _Streamed) and request.HasField("resume")


def _clear(options: Message, fields: Sequence[str]) -> None:
    for field in fields:
        options.ClearField(field)


def _characters(request: ChatRequest) -> int:
    return request.ByteSize() + len(request.messages) * _CHARACTERS_PER_MESSAGE


def _with_ids(response: _Tokenized, ids: Sequence[int]) -> _Tokenized:
    for start in range(0, len(ids), _IDS_AT_ONCE):
        response.token_ids.extend(ids[start : start + _IDS_AT_ONCE])
    return response
