"""Times one reply, and records it in its model's metrics."""

import time
from bisect import bisect_left

from ggufleet.rpc.server import LATENCY_BUCKETS
from ggufleet_coordinator.metrics import ModelMetrics


class MetricsRecorder:
    """A reply counts as waiting from the moment that its recorder is made."""

    def __init__(self, metrics: ModelMetrics, arrival: float, prompt_tokens: int) -> None:
        self._metrics = metrics
        self._gaps = metrics.token_gaps
        self._arrival = arrival
        self._prompt_tokens = prompt_tokens
        self.first_token_seconds = 0.0
        self._last_token_at = 0.0
        self._gauge = metrics.waiting
        self._gauge.inc()

    def elapsed(self) -> float:
        """Returns the seconds since the request arrived."""
        return time.monotonic() - self._arrival

    def set_running(self, running: bool) -> None:
        """Count the reply as getting tokens, or else as waiting for a worker."""
        self._gauge.dec()
        self._gauge = self._metrics.running if running else self._metrics.waiting
        self._gauge.inc()

    def record_prompt(self) -> None:
        self._metrics.prompt_tokens.inc(self._prompt_tokens)

    def record_first_token(self) -> None:
        self.first_token_seconds = self.elapsed()
        self._metrics.first_token.observe(self.first_token_seconds)

    def record_tokens(self, count: int, now: float) -> None:
        """Tokens that come together have no time between them."""
        self._gaps.counts[0] += count - 1
        if self._last_token_at:
            seconds, gaps = now - self._last_token_at, self._gaps
            if seconds != gaps.last_gap:
                gaps.last_gap, gaps.last_bucket = seconds, bisect_left(LATENCY_BUCKETS, seconds)
            gaps.counts[gaps.last_bucket] += 1
            gaps.seconds += seconds
        self._last_token_at = now

    def record_end(self, outcome: str, reply_tokens: int) -> None:
        """`outcome` is one of ggufleet_coordinator.metrics.OUTCOMES."""
        self._gauge.dec()
        self._metrics.finished[outcome].inc()
        self._metrics.prompt_length.observe(self._prompt_tokens)
        self._metrics.reply_length.observe(reply_tokens)
        self._metrics.latency.observe(self.elapsed())
