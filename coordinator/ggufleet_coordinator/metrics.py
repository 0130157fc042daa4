"""The coordinator's metrics. Label values come from workers, key names or this file."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ggufleet.rpc.server import LATENCY_BUCKETS

OUTCOMES = ("end_of_turn", "tool_calls", "stop", "length", "deadline", "cancelled", "error")

_LENGTH_BUCKETS = tuple(2**power for power in range(21))

Scrape = Callable[[], Awaitable[Collector]]
"""Returns the metrics of all of the coordinator's processes."""


class Gaps:
    """The times between one model's tokens, counted in LATENCY_BUCKETS.

    A Histogram's lock would be too slow for every token, so only the event loop may write these.
    """

    __slots__ = ("counts", "last_bucket", "last_gap", "seconds")

    def __init__(self) -> None:
        self.counts = [0] * (len(LATENCY_BUCKETS) + 1)
        self.seconds = 0.0
        self.last_gap, self.last_bucket = 0.0, 0
        """The sequences of one step mostly have the same gap, so its bucket is looked up once."""


class _TokenGaps(Collector):
    def __init__(self) -> None:
        self.by_model = defaultdict[str, Gaps](Gaps)

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(
            "ggufleet_inter_token_latency_seconds",
            "From one token of a reply to the next.",
            labels=["model_name"],
        )
        bounds = [*map(str, LATENCY_BUCKETS), "+Inf"]
        for name, gaps in self.by_model.items():
            buckets = list(zip(bounds, accumulate(gaps.counts), strict=True))
            family.add_metric([name], buckets, gaps.seconds)
        yield family


class _LoopTime(Collector):
    def __init__(self, process: str) -> None:
        self._process = process

    def collect(self) -> Iterator[CounterMetricFamily]:
        """Call this on the event loop's thread."""
        family = CounterMetricFamily(
            "ggufleet_event_loop_cpu_seconds",
            "Processor time of each process's event loop, which can use one core at most.",
            labels=["process"],
        )
        family.add_metric([self._process], time.thread_time())
        yield family


class Metrics:
    """Those of one process."""

    def __init__(self, process: str = "coordinator") -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_LoopTime(process))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model_name", *labels], registry=self.registry)

        def gauge(name: str, meaning: str, label: str = "model_name") -> Gauge:
            return Gauge(name, meaning, [label], registry=self.registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(name, meaning, ["model_name"], registry=self.registry, buckets=buckets)

        def seconds(name: str, meaning: str) -> Histogram:
            return histogram(name, meaning, LATENCY_BUCKETS)

        self.workers = gauge("ggufleet_workers", "Workers, by state.", "state")
        self.running = gauge("ggufleet_num_requests_running", "Requests that are getting tokens.")
        self.waiting = gauge(
            "ggufleet_num_requests_waiting", "Requests that await a worker, or its first token."
        )
        self.prompt_tokens = counter(
            "ggufleet_prompt_tokens", "Prompt tokens of the requests that got a first token."
        )
        self.generation_tokens = counter("ggufleet_generation_tokens", "Tokens committed.")
        self.finished = counter(
            "ggufleet_request_success", "Requests that ended, by reason.", "finished_reason"
        )
        self.pooled_inputs = counter("ggufleet_pooled_inputs", "Inputs embedded or ranked.")
        self.truncated_inputs = counter("ggufleet_truncated_inputs", "Inputs that were cut to fit.")
        self.rewinds = counter("ggufleet_rewinds", "Guesses of workers that were overruled.")
        self.grammar_misses = counter(
            "ggufleet_grammar_misses", "Tokens that ran ahead of a grammar and were drawn again."
        )
        self.grammar_corrections = counter(
            "ggufleet_grammar_corrections", "Misses that a worker spared itself by a cached mask."
        )
        self.preemptions = counter(
            "ggufleet_preemptions", "Replies taken off a worker for others, by reason.", "reason"
        )
        self.failovers = counter("ggufleet_failovers", "Requests that moved from a lost worker.")
        self.sessions = Counter(
            "ggufleet_sessions",
            "Session calls that succeeded, by operation.",
            ["operation"],
            registry=self.registry,
        )
        self.session_store_errors = Counter(
            "ggufleet_session_store_errors",
            "Operations on the session store that failed.",
            registry=self.registry,
        )
        self.front_end_restarts = Counter(
            "ggufleet_front_end_restarts", "Front ends that died.", registry=self.registry
        )
        self.requests = Counter(
            "ggufleet_requests", "Calls that ended, by status.", ["status"], registry=self.registry
        )
        self.refusals = Counter(
            "ggufleet_refusals", "Calls refused, by reason.", ["reason"], registry=self.registry
        )
        self.caller_requests = Counter(
            "ggufleet_caller_requests",
            "Calls that ended, by caller and status.",
            ["caller", "status"],
            registry=self.registry,
        )
        self.caller_tokens = counter(
            "ggufleet_caller_tokens", "Tokens of calls that ended, by caller.", "caller", "kind"
        )
        self.prompt_length = histogram(
            "ggufleet_request_prompt_tokens", "The lengths of prompts.", _LENGTH_BUCKETS
        )
        self.reply_length = histogram(
            "ggufleet_request_generation_tokens", "The lengths of replies.", _LENGTH_BUCKETS
        )
        self.token_gaps = _TokenGaps()
        self.registry.register(self.token_gaps)
        self.queue_time = seconds(
            "ggufleet_request_queue_time_seconds", "From a request's arrival until it is placed."
        )
        self.first_token = seconds(
            "ggufleet_time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self.latency = seconds(
            "ggufleet_e2e_request_latency_seconds", "From a request's arrival to its end."
        )


class ModelMetrics:
    """One model's series, which exist from the start and need no look-up when they are used."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self.running = metrics.running.labels(name)
        self.waiting = metrics.waiting.labels(name)
        self.prompt_tokens = metrics.prompt_tokens.labels(name)
        self.generation_tokens = metrics.generation_tokens.labels(name)
        self.finished = {outcome: metrics.finished.labels(name, outcome) for outcome in OUTCOMES}
        self.pooled_inputs = metrics.pooled_inputs.labels(name)
        self.truncated_inputs = metrics.truncated_inputs.labels(name)
        self.rewinds = metrics.rewinds.labels(name)
        self.grammar_misses = metrics.grammar_misses.labels(name)
        self.grammar_corrections = metrics.grammar_corrections.labels(name)
        self.preemptions = {
            reason: metrics.preemptions.labels(name, reason) for reason in ("share", "stalled")
        }
        self.failovers = metrics.failovers.labels(name)
        self.prompt_length = metrics.prompt_length.labels(name)
        self.reply_length = metrics.reply_length.labels(name)
        self.token_gaps = metrics.token_gaps.by_model[name]
        self.queue_time = metrics.queue_time.labels(name)
        self.first_token = metrics.first_token.labels(name)
        self.latency = metrics.latency.labels(name)
