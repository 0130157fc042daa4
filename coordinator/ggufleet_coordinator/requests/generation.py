"""One reply in the making: when it ends, and when its reader is woken."""

import asyncio
import logging
from collections.abc import Sequence

from ggufleet.errors import GgufleetError
from ggufleet.rpc.status import INTERNAL_ERROR, DeadlineError, ServerError
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.worker_pb2 import Scores
from ggufleet_coordinator.metrics import ModelMetrics
from ggufleet_coordinator.requests.logprobs import Logprobs
from ggufleet_coordinator.requests.output import Reason, ReplyOutput
from ggufleet_coordinator.requests.pacing import Pacer
from ggufleet_coordinator.requests.prepared import PreparedRequest
from ggufleet_coordinator.requests.recorder import MetricsRecorder
from ggufleet_coordinator.workers.sequence import TokenSequence

log = logging.getLogger(__name__)

MAX_BACKLOG = 256
"""A stream pauses at this many unread tokens. Those that the worker has run ahead come on top."""


class Generation(TokenSequence):
    """Joins a choice's tokens (TokenSequence) to their text (ReplyOutput) and their metrics.

    A Link feeds it. One reader drains it through `watch` and `take`, and calls `cancel` when it
    leaves, for whatever reason. A resumed reply begins with the tokens that the caller `received`,
    which `output` has replayed.
    """

    def __init__(
        self,
        request: PreparedRequest,
        output: ReplyOutput,
        received: Sequence[int],
        stall_seconds: float,
        pacer: Pacer,
        metrics: ModelMetrics,
    ) -> None:
        options, prompt = request.options, request.prompt
        super().__init__(prompt, received, request.start(output.choice, output.stop_ids))
        self.output = output
        self.error: GgufleetError | None = None
        self._request = request
        self._recorder = MetricsRecorder(metrics, request.arrival, len(prompt))
        self._logprobs = Logprobs(request) if Logprobs.wanted(options) else None
        self.needs_logprobs = self._logprobs is not None
        if self._logprobs and output.choice == 0 and not received:
            self.prompt_logprobs_due = self._logprobs.begin_prompt()
        self._mask_pending = False
        self._drafted = 0
        self._accepted = bytearray()
        """1 for each of the reply's tokens that was a draft. It may reach past the reply's end."""
        self._finish: api.Finish | None = None

        self._loop = asyncio.get_running_loop()
        self._pacer = pacer
        self._reader: asyncio.Future[None] | None = None
        self._streamed = True
        self._read_count = self._resumed_count = len(received)
        self._stall_seconds = stall_seconds
        self._stall_timer: asyncio.TimerHandle | None = None
        self._limit_timer: asyncio.TimerHandle | None = None

        if self.length == self.max_length and not self.prompt_logprobs_due:
            self._conclude(api.FINISH_REASON_LENGTH)
            return
        if options.time_limit_seconds:
            left = options.time_limit_seconds - self._recorder.elapsed()
            self._limit_timer = self._loop.call_later(
                left, self._conclude, api.FINISH_REASON_DEADLINE
            )
        if output.constraint and self.length < self.max_length:
            self.prepare_mask()

    def begin(self, cached_tokens: int) -> None:
        self._recorder.set_running(True)
        if len(self.reply) == self._resumed_count:
            self.cached_tokens = min(cached_tokens, len(self.prompt))
            self._recorder.record_prompt()
            self._recorder.record_first_token()
            if self.on_advance:
                self.on_advance()

    def accept(self, token: int, logprob: float, top_logprobs: bytes | None, now: float) -> None:
        reason = self.output.push(token)
        if self._logprobs:
            self._logprobs.add(token, logprob, top_logprobs)
        self._gain((token,), reason, now)

    def accept_run(self, tokens: Sequence[int], now: float) -> None:
        count, reason = self.output.push_run(tokens[: self.max_length - self.length])
        self._gain(tokens[:count], reason, now)

    def count_drafts(self, position: int, drafted: int, accepted: int) -> None:
        self._drafted += drafted
        before = position - len(self.prompt)
        del self._accepted[before:]  # Those tokens were overruled.
        self._accepted += bytes(before - len(self._accepted)) + b"\1" * accepted

    def accept_prompt_logprobs(self, scores: Scores) -> None:
        assert self._logprobs
        self._logprobs.add_prompt(self.prompt_logprobs_due, scores)
        self.prompt_logprobs_due = self.prompt_logprobs_due[len(scores.logprobs) :]
        if self.length == self.max_length and not self.prompt_logprobs_due:
            self._recorder.record_prompt()
            self._conclude(api.FINISH_REASON_LENGTH)

    def prepare_mask(self) -> None:
        assert self.output.constraint
        if self._mask_pending:
            return
        if self.quick_mask() is None:
            self._mask_pending = True
            self.output.constraint.next_mask().add_done_callback(self._set_mask)
        elif self.on_change:
            self.on_change()

    def quick_mask(self) -> bytes | None:
        assert self.output.constraint
        if self.mask is None:
            self.mask = self.output.constraint.quick_mask()
        return self.mask

    def allows(self, token: int) -> bool:
        assert self.output.constraint
        return self.output.constraint.allows(token)

    def forced_tokens(self) -> list[int]:
        assert self.output.constraint
        return self.output.constraint.forced_tokens()

    def lose_worker(self) -> None:
        super().lose_worker()
        self._recorder.set_running(False)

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
        """Resolve `reader` at the reply's end or, if it is streamed, once a token is unread."""
        self._reader, self._streamed = reader, streamed
        if self.ended:
            self._wake()
        elif streamed and len(self.reply) > self._read_count:
            self._pacer.wake(reader)

    @property
    def readable(self) -> bool:
        """Whether `take` has a piece or an error to give."""
        return self.ended or len(self.reply) > self._read_count

    def take(self) -> api.Reply:
        """Returns all since the last piece. The last has `finish`, or else `error` is raised."""
        if self.error and len(self.reply) == self._read_count:
            raise self.error
        piece = api.Reply(token_ids=self.reply[self._read_count :], choice=self.output.choice)
        self.output.move_to(piece)
        if self._logprobs:
            self._logprobs.move_to(piece)
        if self._read_count == 0:
            opening = piece.opening
            opening.seed, opening.origin = self._request.seed, self._request.origin
            opening.prompt_tokens, opening.cached_tokens = len(self.prompt), self.cached_tokens
        if self._finish:
            piece.finish.CopyFrom(self._finish)
        self._read_count, self._reader = len(self.reply), None
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer, self.paused = None, False
            if self.on_change:
                self.on_change()
        return piece

    def _gain(self, tokens: Sequence[int], reason: Reason | None, now: float) -> None:
        """Append tokens that `output` has taken, and end the reply or see to its reader."""
        before, count = len(self.reply), len(tokens)
        self._recorder.record_tokens(count, now)
        self.reply += tokens
        self.length += count
        if reason or self.length == self.max_length:
            self._conclude(reason or api.FINISH_REASON_LENGTH)
            return
        self.mask = None
        if not self._streamed:
            return
        if before == self._resumed_count:
            self._wake()
        elif before == self._read_count and self._reader:
            self._pacer.wake(self._reader)
        if before < self._read_count + MAX_BACKLOG <= before + count:
            self.paused = True
            self._stall_timer = self._loop.call_later(self._stall_seconds, self._stall)

    def _set_mask(self, mask: asyncio.Future[bytes]) -> None:
        self._mask_pending = False
        try:
            self.mask = mask.result()
        except GgufleetError as error:
            self.fail(error)
        except Exception:
            log.exception("a mask failed", extra={"request_id": self._request.request_id})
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

    def _conclude(self, reason: Reason) -> None:
        reason, stop = self.output.finish(reason), self.output.stop
        answer_start = self.output.answer_start
        self._finish = api.Finish(
            reason=reason,
            stop=stop or "",
            stop_id=self.reply[-1] if reason == api.FINISH_REASON_STOP and stop is None else None,
            seed=self._request.seed,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            completion_tokens=len(self.reply),
            reasoning_tokens=len(self.reply) if answer_start is None else answer_start,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted.count(1, 0, len(self.reply)),
            first_token_seconds=self._recorder.first_token_seconds,
            total_seconds=self._recorder.elapsed(),
            request_id=self._request.request_id,
        )
        if reason == api.FINISH_REASON_LENGTH:
            wanted, limit = self._request.length_limit()
            self._finish.limit = limit if self.max_length == wanted else api.LENGTH_LIMIT_CONTEXT
        self._end(api.FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower())

    def _end(self, outcome: str) -> None:
        self.ended = True
        self._wake()
        for timer in (self._stall_timer, self._limit_timer):
            if timer:
                timer.cancel()
        self._recorder.record_end(outcome, len(self.reply))
        if self.on_advance:
            self.on_advance()
        self.on_advance = None
        if self.on_change:
            self.on_change()
            self.on_change = None
