"""A worker's metrics. Where vLLM has the same quantity, the name ends as vLLM's does."""

from collections.abc import Iterator
from operator import methodcaller

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ggufleet_worker.engine.base import BaseEngine
from ggufleet_worker.engine.engine import Engine
from ggufleet_worker.speculation.setup import DRAFTERS
from ggufleet_worker.telemetry.sensors import Sensors


class EngineMetrics(Collector):
    """Reads counts and sensors when it is scraped, and never waits for a step."""

    def __init__(self, engine: BaseEngine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        model, status = engine.hello.model, engine.status()
        yield from _counters(
            model,
            ("prompt_tokens", engine.prompt_tokens, "Prompt tokens read, cached ones included."),
            ("pooled_inputs", engine.pooled_inputs, "Inputs embedded or scored."),
        )
        yield from _gauges(
            model,
            ("num_requests_running", status.running, "Sequences, or pooled inputs, that run."),
            ("num_requests_waiting", status.waiting, "Those that are queued or preempted."),
        )
        yield from _devices(model, engine.sensors)
        if isinstance(engine, Engine):
            yield from _generation(engine)

        meaning, labels = "Time spent loading the model.", ["model_name", "stage"]
        gauge = GaugeMetricFamily("ggufleet_load_seconds", meaning, labels=labels)
        for stage, seconds in engine.load_seconds.items():
            gauge.add_metric([model, stage], seconds)
        yield gauge

        labels = ["model_name", "device", "version"]
        info = GaugeMetricFamily("ggufleet_worker_info", "Always 1.", labels=labels)
        info.add_metric([model, engine.hello.device, engine.hello.version], 1)
        yield info

        for histogram in engine.meter.histograms:
            yield from histogram.collect()


def _devices(model: str, sensors: Sensors) -> Iterator[Metric]:
    """Only a split model's devices have names. To Prometheus, an empty label is no label."""
    labels = ["model_name", "device", "purpose"]
    gauge = GaugeMetricFamily(
        "ggufleet_device_memory_bytes", "Each device's memory.", labels=labels
    )
    for device, each in sensors.devices.items():
        # Every model has the same series, so that one query suits a fleet of several kinds.
        for purpose, nbytes in ({"kv_cache": 0, "recurrent_state": 0} | each.memory()).items():
            gauge.add_metric([model, device, purpose], nbytes)
    yield gauge

    for name, read, meaning in (
        ("utilization_ratio", methodcaller("utilization"), "The share of time in kernels."),
        ("power_watts", methodcaller("watts"), "What the GPU's board draws."),
        ("temperature_celsius", methodcaller("celsius"), "The temperature of the GPU's die."),
    ):
        gauge = GaugeMetricFamily(f"ggufleet_gpu_{name}", meaning, labels=labels[:2])
        for device, each in sensors.devices.items():
            if each.gpu and (level := read(each.gpu)) is not None:
                gauge.add_metric([model, device], level)
        if gauge.samples:
            yield gauge


def _generation(engine: Engine) -> Iterator[Metric]:
    model, scheduler, status = engine.hello.model, engine.scheduler, engine.status()
    yield from _counters(
        model,
        ("generation_tokens", engine.generation_tokens, "Proposals that became final tokens."),
        ("prefix_cache_queries", scheduler.queried_tokens, "Prompt tokens admitted."),
        ("prefix_cache_hits", scheduler.cached_tokens, "Prompt tokens found in the cache."),
        ("num_preemptions", scheduler.preemptions, "Sequences preempted for lack of KV cache."),
    )
    meaning, labels = "Weights and KV cache that steps read.", ["model_name", "device"]
    counter = CounterMetricFamily("ggufleet_memory_read_bytes", meaning, labels=labels)
    for device, nbytes in engine.meter.bytes_read.items():
        counter.add_metric([model, device], nbytes)
    yield counter
    for name, meaning in (
        ("drafts", "Drafts that a step checked."),
        ("draft_tokens", "Tokens in those drafts."),
        ("accepted_tokens", "Draft tokens that the model drew too."),
    ):
        labels = ["model_name", "drafter"]
        counter = CounterMetricFamily(f"ggufleet_spec_decode_num_{name}", meaning, labels=labels)
        for drafter in DRAFTERS:
            counts = engine.speculator and engine.speculator.counts.get(drafter)
            counter.add_metric([model, drafter], getattr(counts, name, 0))
        yield counter

    used, state_used = status.kv_tokens_used / status.kv_tokens, 0.0
    if recurrent := scheduler.cache.recurrent:
        state_used = 1 - recurrent.pool.free / recurrent.pool.size
    yield from _gauges(
        model,
        ("kv_cache_usage_perc", used, "The share of the KV cache in use, from 0 to 1."),
        ("state_usage_ratio", state_used, "The share of recurrent state's slots in use."),
    )


def _counters(model: str, *rows: tuple[str, float, str]) -> Iterator[Metric]:
    for name, value, meaning in rows:
        counter = CounterMetricFamily(f"ggufleet_{name}", meaning, labels=["model_name"])
        counter.add_metric([model], value)
        yield counter


def _gauges(model: str, *rows: tuple[str, float, str]) -> Iterator[Metric]:
    for name, level, meaning in rows:
        gauge = GaugeMetricFamily(f"ggufleet_{name}", meaning, labels=["model_name"])
        gauge.add_metric([model], level)
        yield gauge
