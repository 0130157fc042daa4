"""Cuts a model's `forward` into runs of layers, each of which is a Forward of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, cast

from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.crossing import Crossing, StageOps
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.ops import Forward, Ops
from ggufleet_kernels.weights import Attention, LayerEmbeddings, Norm

_MIXERS = "qkv", "delta_net"  # Each layer begins with one of these operations.


@dataclass(frozen=True, eq=False)
class _Call:
    """An operation that `forward` called. It stands for its result in later calls' arguments."""

    name: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def first(self, kind: type) -> Any:
        """Returns its first argument of this type, or None."""
        values = *self.arguments, *self.options.values()
        return next((value for value in values if isinstance(value, kind)), None)


class _Tracer:
    """Ops that only note their calls."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def __getattr__(self, name: str) -> Callable[..., _Call]:
        def note(*arguments: Any, **options: Any) -> _Call:
            self.calls.append(_Call(name, arguments, options))
            return self.calls[-1]

        return note


class _Cut(NamedTuple):
    crossing: Crossing
    x: _Call
    embeddings: _Call | None


@dataclass(frozen=True, eq=False)
class Part:
    """A Forward for some layers. It starts with `receive` and ends with `send` where it is cut."""

    layers: range
    _calls: list[_Call]
    _before: _Cut | None
    _after: _Cut | None

    @property
    def receives(self) -> Crossing | None:
        return self._before.crossing if self._before else None

    @property
    def sends(self) -> Crossing | None:
        return self._after.crossing if self._after else None

    def __call__(self, ops: Ops[Any]) -> Any:
        stage_ops = cast(StageOps[Any], ops)
        results: dict[_Call | None, Any] = {}
        if cut := self._before:
            results[cut.x], results[cut.embeddings] = stage_ops.receive(cut.crossing)

        def resolved(value: object) -> object:
            return results[value] if isinstance(value, _Call) else value

        for call in self._calls:
            options = {name: resolved(value) for name, value in call.options.items()}
            results[call] = getattr(ops, call.name)(*map(resolved, call.arguments), **options)
        if cut := self._after:
            stage_ops.send(cut.crossing, results[cut.x], results.get(cut.embeddings))
            return None
        return results[self._calls[-1]]


class Outline:
    """A model's layers, and where it can be cut."""

    def __init__(self, forward: Forward) -> None:
        tracer, self.inventory = _Tracer(), Inventory()
        forward(cast(Ops[Any], tracer))
        forward(self.inventory)
        self._calls = tracer.calls
        self._starts = [i for i, call in enumerate(self._calls) if call.name in _MIXERS]
        self.layers = len(self._starts)

        attentions = [self._calls[start].first(Attention) for start in self._starts]
        reads = [
            attentions.index(own.kv_source) if own and own.kv_source else layer
            for layer, own in enumerate(attentions)
        ]
        earliest = list(accumulate(reversed(reads), min))[::-1]
        self.cuts = [layer for layer in range(1, self.layers) if earliest[layer] == layer]
        """The layers with which a stage may begin. Those that share a KV cache stay together."""

    def part(self, layers: range) -> Part:
        """Returns these layers, which must start and stop at `cuts` or at the model's ends."""
        before = self._cut(layers.start) if layers.start else None
        after = self._cut(layers.stop) if layers.stop < self.layers else None
        begin = self._starts[layers.start] if before else None
        end = self._starts[layers.stop] if after else None
        return Part(layers, self._calls[begin:end], before, after)

    def shape(self, capacity: Capacity) -> CacheShape:
        """Returns the whole model's cache, for `common_layout`, which prices its slots."""
        return CacheShape(self.inventory.attentions, len(self.inventory.delta_nets), capacity)

    def stage_capacity(self, capacity: Capacity, stages: int) -> Capacity:
        """Returns the capacity with which to plan each of so many parts."""
        return replace(capacity, stages=stages, groups=self.shape(capacity).groups)

    def _cut(self, layer: int) -> _Cut:
        assert layer in self.cuts, f"layer {layer} shares a KV cache with one before it"
        x = self._calls[self._starts[layer]].first(_Call)
        embedded = next((call for call in self._calls if call.name == "embed_layers"), None)
        embeddings = embedded.first(LayerEmbeddings) if embedded else None
        return _Cut(Crossing(x.first(Norm), embeddings), x, embedded)
