"""Adds up the metrics of a coordinator's processes, so that any of them can answer a scrape."""

from collections.abc import Iterable

from prometheus_client import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

_TIMES = ("_created", "_start_time_seconds")


class MergedMetrics(Collector):
    def __init__(self, processes: Iterable[list[Metric]]) -> None:
        self._processes = processes

    def collect(self) -> list[Metric]:
        families: dict[str, tuple[Metric, dict[object, Sample]]] = {}
        for family in (each for process in self._processes for each in process):
            _, samples = families.setdefault(family.name, (family, {}))
            for sample in family.samples:
                key = sample.name, *sample.labels.items()
                if earlier := samples.get(key):
                    values = earlier.value, sample.value
                    merged = min(values) if sample.name.endswith(_TIMES) else sum(values)
                    sample = sample._replace(value=merged)
                samples[key] = sample
        return [_family(first, samples.values()) for first, samples in families.values()]


def lasting(families: list[Metric]) -> list[Metric]:
    """Returns what still counts of a process that has died. A counter must never fall."""
    return [each for each in families if each.type != "gauge"]


def _family(like: Metric, samples: Iterable[Sample]) -> Metric:
    family = Metric(like.name, like.documentation, like.type, like.unit)
    family.samples = list(samples)
    return family
