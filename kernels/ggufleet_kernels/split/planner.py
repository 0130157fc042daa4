"""Divides a model's layers among GPUs so that the most cache fits. Needs no GPU."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ggufleet.cache_layout import CacheLayout
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cuda.delta_net import slot_bytes
from ggufleet_kernels.cuda.layout import matrix_bytes
from ggufleet_kernels.cuda.memory import gpu_needs
from ggufleet_kernels.cuda.plan import Plan
from ggufleet_kernels.cuda.program import Target
from ggufleet_kernels.drafter import Drafter
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.split.parts import Outline
from ggufleet_kernels.split.placement import Needs, Placement, Share, common_layout

_ROUNDS = 3  # of dividing by estimates, and correcting those by exact plans


@dataclass(frozen=True)
class GpuRoom:
    device: str
    free: int  # bytes, once its context is made
    target: Target


@dataclass(frozen=True)
class Fit:
    """A way to divide a model. `layout` is the cache that the GPUs then have room for."""

    placement: Placement
    needs: Sequence[Needs]  # of each GPU
    layout: CacheLayout

    def holds(self, least: CacheLayout) -> bool:
        return self.layout.blocks >= least.blocks


class Planner:
    """An exact plan takes about a second, so candidates are compared by their weights and caches.

    What else a stage takes hardly depends on its layers, and is learned from the plans so far.
    A `drafter` counts only where one GPU has all the layers, since a split runs none.
    """

    def __init__(
        self,
        outline: Outline,
        capacity: Capacity,
        cpu_experts: bool,
        drafter: Drafter | None = None,
    ) -> None:
        self.outline, self.capacity, self.drafter = outline, capacity, drafter
        self.cpu_experts = cpu_experts and bool(outline.inventory.mixtures)
        self.shape = outline.shape(capacity)
        self._edges = [0, *outline.cuts, outline.layers]
        self._pieces = {a: self._weigh(range(a, b)) for a, b in pairwise(self._edges)}
        self._overheads = {False: 0, True: 0}  # by whether a stage has the head
        self._estimate = functools.cache(self._estimate_anew)
        self.plan = functools.cache(self._plan_anew)
        """The plan of some layers on a target, as one of so many stages."""

    def most_gpus(self, first: int) -> int:
        """Returns how many stages the layers from `first` on can make."""
        return sum(edge > first for edge in self._edges)

    def allowed(self, gpu: GpuRoom) -> int:
        return int(gpu.free * self.capacity.memory_fraction)

    def fits(self, gpus: Sequence[GpuRoom], first: int, least: CacheLayout) -> bool:
        """Whether `fit` has room for this cache. It makes no plan where the estimates say no."""
        if len(gpus) > self.most_gpus(first):
            return False
        if first or len(gpus) > 1:
            runs = self._divide(gpus, first, least)
            if any(self._load(*pair, least) > 1 for pair in zip(gpus, runs, strict=True)):
                return False
        return any(fit.holds(least) for fit in self._attempts(gpus, first))

    def fit(self, gpus: Sequence[GpuRoom], first: int) -> Fit:
        """Divides the layers from `first` on, and leaves those before it to the CPU."""
        fits = list(self._attempts(gpus, first))
        return next((fit for fit in reversed(fits) if fit.holds(self.shape.least())), fits[-1])

    def _attempts(self, gpus: Sequence[GpuRoom], first: int) -> Iterator[Fit]:
        """Each is made with better estimates than the last. One that repeats costs no plan."""
        least, failed = self.shape.least(), False
        for _ in range(_ROUNDS):
            wanted = least if failed else self._pooled(gpus, first)
            fit = self._exactly(gpus, self._divide(gpus, first, wanted))
            failed = not fit.holds(least)
            yield fit

    def _exactly(self, gpus: Sequence[GpuRoom], runs: Sequence[range]) -> Fit:
        placement = [Share("cpu", range(runs[0].start))] if runs[0].start else []
        stages, needs = len(placement) + len(gpus), []
        for gpu, layers in zip(gpus, runs, strict=True):
            placement.append(Share(gpu.device, layers, self.cpu_experts))
            needs.append(gpu_needs(self.plan(layers, gpu.target, stages)))
            if stages > 1 or not self.drafter:
                overhead = needs[-1].fixed - self._estimate(layers).fixed
                self._overheads[layers.stop == self.outline.layers] = overhead
        layout = common_layout(self.shape, zip(needs, map(self.allowed, gpus), strict=True))
        return Fit(placement, needs, layout)

    def _pooled(self, gpus: Sequence[GpuRoom], first: int) -> CacheLayout:
        """Returns the cache that would fit if the GPUs' memories were one."""
        needs, least = self._estimate(range(first, self.outline.layers)), self.shape.least()
        overheads = self._overheads[True] + (len(gpus) - 1) * self._overheads[False]
        layout = common_layout(self.shape, [(needs, sum(map(self.allowed, gpus)) - overheads)])
        return layout if layout.blocks >= least.blocks else least

    def _divide(self, gpus: Sequence[GpuRoom], first: int, cache: CacheLayout) -> list[range]:
        def load(index: int, layers: range) -> float:
            return self._load(gpus[index], layers, cache)

        return balance([edge for edge in self._edges if edge >= first], len(gpus), load)

    def _load(self, gpu: GpuRoom, layers: range, cache: CacheLayout) -> float:
        overhead = self._overheads[layers.stop == self.outline.layers]
        return (self._estimate(layers).total(cache) + overhead) / max(self.allowed(gpu), 1)

    def _weigh(self, layers: range) -> tuple[int, Inventory]:
        inventory = Inventory()
        self.outline.part(layers)(inventory)
        matrices = {*inventory.tables, *inventory.matrices}
        if self.cpu_experts:
            matrices -= {matrix for experts in inventory.mixtures for matrix in experts.routed}
        return sum(map(matrix_bytes, matrices)), inventory

    def _estimate_anew(self, layers: range) -> Needs:
        pieces = [piece for start, piece in self._pieces.items() if start in layers]
        attentions = [layer for _, inventory in pieces for layer in inventory.attentions]
        state = sum(slot_bytes(layer) for _, inventory in pieces for layer in inventory.delta_nets)
        shape = CacheShape(attentions, state, self._staged)
        return Needs(sum(weights for weights, _ in pieces), shape.block_bytes, state)

    @functools.cached_property
    def _staged(self) -> Capacity:
        return self.outline.stage_capacity(self.capacity, 1)

    def _plan_anew(self, layers: range, target: Target, stages: int) -> Plan:
        capacity = self.outline.stage_capacity(self.capacity, stages)
        drafter = self.drafter if stages == 1 else None
        return Plan(self.outline.part(layers), capacity, target, drafter, self.cpu_experts)


def balance(edges: Sequence[int], count: int, load: Callable[[int, range], float]) -> list[range]:
    """Cuts at `edges` into `count` runs, whose highest `load(index, run)` is the least it can be.

    Of the ways that tie, it prefers those whose next highest is lower.
    """

    @functools.cache
    def best(index: int, at: int) -> tuple[list[float], list[range]]:
        if index == count - 1:
            run = range(edges[at], edges[-1])
            return [load(index, run)], [run]
        ways = []
        for end in range(at + 1, len(edges) - (count - 1 - index)):
            run, (loads, rest) = range(edges[at], edges[end]), best(index + 1, end)
            ways.append((sorted([load(index, run), *loads], reverse=True), [run, *rest]))
        return min(ways, key=lambda way: way[0])

    return best(0, 0)[1]
