"""One reply in the making: its tokens, its text, its end, and what its reader has yet to see."""

import asyncio
import logging
import time
from collections.abc import Callable

from ggufleet.errors import GgufleetError
from ggufleet.rpc.status import INTERNAL_ERROR, DeadlineError, ServerError
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.worker_pb2 import Scores
from ggufleet_coordinator.metrics import ModelMetrics
from ggufleet_coordinator.requests.logprobs import Logprobs
from ggufleet_coordinator.requests.pacing import Pacer
from ggufleet_coordinator.requests.prepared import Plan
from ggufleet_coordinator.requests.resume import Draft

log = logging.getLogger(__name__)

MAX_BACKLOG = 256
"""Unread tokens at which a stream pauses. Those that the worker has run ahead come on top."""


class Generation:
    """The truth of one sequence. A worker holds only what can be rebuilt from its tokens.

    A link feeds it through `score`, `begin` and `accept`. One reader drains it through `watch` and
    `take`, and calls `cancel` when it leaves, for whatever reason.
    """

    def __init__(
        self, plan: Plan, draft: Draft, stall_seconds: float, pacer: Pacer, metrics: ModelMetrics
    ) -> None:
        options, prompt, arrival = plan.options, plan.prompt, plan.arrival
        self._choice = choice = draft.choice
        self._text, self._turn, self._constraint = draft.text, draft.turn, draft.constraint
        self._single_call = plan.chat is not None and plan.chat.single_call
        opens = choice == 0 and not draft.tokens
        self._logprobs = Logprobs(plan, opens=opens) if Logprobs.wanted(options) else None
        self._stop_ids = frozenset(options.stop_ids)
        self._end_ids = draft.end_ids
        self._opening = api.Opening(seed=plan.seed, prompt_tokens=len(prompt), origin=plan.origin)

        self.cache_salt = plan.cache_salt
        """It may share cached prefixes only with generations that have the same."""
        self.request_id = plan.request_id
        self.prompt = prompt
        self.reply = draft.tokens
        self.length = len(prompt) + len(self.reply)
        """Of both together."""
        self.max_length, self._limit = plan.length_limit()
        self.start = plan.start(choice, self._end_ids | self._text.stop_ids)
        self.mask: bytes | None = None
        """Under a grammar, what the next token may be, once that is known."""
        self.ended = False
        self.on_change: Callable[[], None] | None = None
        """Tells its holder that it has ended, has a mask, or is no longer paused."""
        self.on_begin: Callable[[], None] | None = None
        """Called once, when a worker has read the prompt."""
        self.on_advance: Callable[[], None] | None = None
        """Tells its line that it has begun, and later that it has ended."""

        self._arrival = arrival
        self._first_token_seconds = 0.0
        self._last_token_at = 0.0
        self._finish: api.Finish | None = None
        self.error: GgufleetError | None = None
        self._metrics = metrics
        self._gauge = metrics.waiting
        self._gauge.inc()

        self._loop = asyncio.get_running_loop()
        self._pacer = pacer
        self._reader: asyncio.Future[None] | None = None
        self._streamed = True
        self._read_count = self._resumed_count = len(self.reply)
        self._unread_text = ""
        self._read_calls = len(self._turn.calls) if self._turn else 0
        self._stall_seconds = stall_seconds
        self._stall_timer: asyncio.TimerHandle | None = None
        self._limit_timer: asyncio.TimerHandle | None = None

        if self.length == self.max_length and not self.unscored:
            self._conclude(api.FINISH_REASON_LENGTH)
            return
        if options.time_limit_seconds:
            left = arrival + options.time_limit_seconds - time.monotonic()
            self._limit_timer = self._loop.call_later(
                left, self._conclude, api.FINISH_REASON_DEADLINE
            )
        if self._constraint and self.length < self.max_length:
            self._constraint.next_mask().add_done_callback(self._offer)

    @property
    def paused(self) -> bool:
        """Whether the reader is so far behind that the worker should be held back."""
        return self._stall_timer is not None

    @property
    def unscored(self) -> range:
        """The positions in the prompt that a worker has yet to score."""
        return self._logprobs.unscored if self._logprobs else range(0)

    def score(self, scores: Scores) -> None:
        """Take the scores of the first of `unscored`. That may end the reply."""
        assert self._logprobs
        self._logprobs.add_scores(scores)
        if self.length == self.max_length and not self.unscored:
            self._metrics.prompt_tokens.inc(len(self.prompt))
            self._conclude(api.FINISH_REASON_LENGTH)

    def begin(self, cached_tokens: int) -> None:
        """Note that a worker is about to deliver its first token."""
        self._gauge.dec()
        self._gauge = self._metrics.running
        self._gauge.inc()
        if len(self.reply) == self._resumed_count:
            self._opening.cached_tokens = min(cached_tokens, len(self.prompt))
            self._first_token_seconds = time.monotonic() - self._arrival
            self._metrics.first_token.observe(self._first_token_seconds)
            self._metrics.prompt_tokens.inc(len(self.prompt))
            if self.on_advance:
                self.on_advance()
            if self.on_begin:
                self.on_begin()
                self.on_begin = None

    def lose_worker(self) -> None:
        self.on_change = None
        self._gauge.dec()
        self._gauge = self._metrics.waiting
        self._gauge.inc()

    def accept(self, token: int, logprob: float, alternatives: bytes | None) -> None:
        """Append a token for good. It may end the reply."""
        now = time.monotonic()
        if self._last_token_at:
            self._metrics.token_gaps.observe(now - self._last_token_at)
        self._last_token_at = now
        self.reply.append(token)
        self.length += 1
        if self._logprobs:
            self._logprobs.add(token, logprob, alternatives)
        if token in self._end_ids:
            stopped = token in self._stop_ids
            self._conclude(api.FINISH_REASON_STOP if stopped else api.FINISH_REASON_END_OF_TURN)
            return
        self._unread_text += self._text.push(token)
        count = len(self.reply)
        if self._text.stop is not None:
            self._conclude(api.FINISH_REASON_STOP)
        elif (self._constraint or self._single_call) and self._completes(token):
            self._conclude(api.FINISH_REASON_END_OF_TURN)
        elif self.length == self.max_length:
            self._conclude(api.FINISH_REASON_LENGTH)
        elif not self._streamed:
            pass
        elif count == self._resumed_count + 1:
            self._wake()
        elif count == self._read_count + 1 and self._reader:
            self._pacer.wake(self._reader)
        elif count == self._read_count + MAX_BACKLOG:
            self._stall_timer = self._loop.call_later(self._stall_seconds, self._stall)

    def fail(self, error: GgufleetError) -> None:
        """End the reply. Its reader gets the tokens so far, and then `error`."""
        if not self.ended:
            self.error = error
            self._end("error")

    def cancel(self) -> None:
        """End the reply, unless it has ended."""
        if not self.ended:
            self._conclude(api.FINISH_REASON_CANCELLED)

    def watch(self, reader: asyncio.Future[None], *, streamed: bool) -> None:
        """Resolve `reader` at the reply's end or, if it is streamed, once there is news."""
        self._reader, self._streamed = reader, streamed
        if self.ended:
            self._wake()
        elif streamed and len(self.reply) > self._read_count:
            self._pacer.wake(reader)

    @property
    def has_news(self) -> bool:
        return self.ended or len(self.reply) > self._read_count

    def take(self) -> api.Reply:
        """All that has come since the last piece. The last has `finish`, or `error` is raised."""
        if self.error and len(self.reply) == self._read_count:
            raise self.error
        token_ids = self.reply[self._read_count :]
        piece = api.Reply(text=self._unread_text, token_ids=token_ids, choice=self._choice)
        if self._logprobs:
            self._logprobs.move_to(piece)
        if self._turn:
            piece.reasoning = self._turn.take_reasoning()
            for call in self._turn.calls[self._read_calls : 1 if self._single_call else None]:
                piece.tool_calls.add(
                    id=call.id, name=call.name, arguments=call.arguments, index=call.index
                )
                self._read_calls += 1
        if self._read_count == 0:
            piece.opening.CopyFrom(self._opening)
        if self._finish:
            piece.finish.CopyFrom(self._finish)
        self._read_count, self._unread_text, self._reader = len(self.reply), "", None
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
            if self.on_change:
                self.on_change()
        return piece

    def _completes(self, token: int) -> bool:
        """Whether the reply now has all that it may. If not, its next mask is on the way."""
        if self._single_call and self._turn and self._turn.calls:
            return True
        if self._constraint:
            self.mask = None
            if self._constraint.consume(token):
                return True
            if self.length < self.max_length:
                self._constraint.next_mask().add_done_callback(self._offer)
        return False

    def _offer(self, mask: asyncio.Future[bytes]) -> None:
        try:
            self.mask = mask.result()
        except GgufleetError as error:
            self.fail(error)
        except Exception:
            log.exception("a mask failed", extra={"request_id": self.request_id})
            self.fail(ServerError(INTERNAL_ERROR))
        if self.on_change:
            self.on_change()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _stall(self) -> None:
        self.fail(
            DeadlineError(
                f"the stream went unread for {self._stall_seconds:g} s and was ended; "
                "read it as it comes, or ask for the whole reply"
            )
        )

    def _conclude(self, reason: api.FinishReason.ValueType) -> None:
        self._unread_text += self._text.flush()
        if reason == api.FINISH_REASON_END_OF_TURN and self._turn and self._turn.calls:
            reason = api.FINISH_REASON_TOOL_CALLS
        elif self._text.stop is not None:  # it may have been among the text that was held back
            reason = api.FINISH_REASON_STOP
        by_id = reason == api.FINISH_REASON_STOP and self._text.stop is None
        self._finish = api.Finish(
            reason=reason,
            limit=self._limit
            if reason == api.FINISH_REASON_LENGTH
            else api.LENGTH_LIMIT_UNSPECIFIED,
            stop=self._text.stop or "",
            stop_id=self.reply[-1] if by_id else None,
            seed=self._opening.seed,
            prompt_tokens=len(self.prompt),
            cached_tokens=self._opening.cached_tokens,
            completion_tokens=len(self.reply),
            first_token_seconds=self._first_token_seconds,
            total_seconds=time.monotonic() - self._arrival,
            request_id=self.request_id,
        )
        self._end(api.FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower())

    def _end(self, outcome: str) -> None:
        self.ended = True
        self._wake()
        for timer in (self._stall_timer, self._limit_timer):
            if timer:
                timer.cancel()
        self._gauge.dec()
        self._metrics.finished[outcome].inc()
        self._metrics.prompt_length.observe(len(self.prompt))
        self._metrics.reply_length.observe(len(self.reply))
        self._metrics.latency.observe(time.monotonic() - self._arrival)
        if self.on_advance:
            self.on_advance()
        self.on_advance = self.on_begin = None
        if self.on_change:
            self.on_change()
            self.on_change = None
