"""Estimates what drafts cost, in the tokens that plain decoding would yield in the same time.

Only ratios matter, so one GPU and one CPU stand for all. Their figures are fitted to steps of a
few rows on an H100 and on one Xeon core. An estimate that is off changes speed, and never a token.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ggufleet_kernels.cuda.plan import Size
from ggufleet_kernels.inventory import Inventory
from ggufleet_worker.model.weight_reads import WeightReads
from ggufleet_worker.scheduler.drafts import Draft


class Device(NamedTuple):
    """Seconds for each of these."""

    step: float  # whatever the model
    byte: float  # of weights that a step reads
    layer: float
    product: float  # of one weight and one row
    sample: float  # a sampled row, whatever the model
    run: float  # a sequence with drafts, on the host
    switch: float  # a step with any drafts
    wait: float  # the device's idle time, if a step is read before the next is scheduled
    padding: float = 0  # a row that a step's graph has to spare, as a share of one that is used


GPU = Device(0, 3.3e-13, 15e-6, 4e-15, sample=6e-6, run=15e-6, switch=1e-4, wait=3e-4, padding=1)
# A CPU computes only while it is waited for, so waiting costs it nothing.
CPU = Device(4e-4, 6e-11, 20e-6, 1.3e-11, sample=1e-4, run=15e-6, switch=1e-4, wait=0)


class StepCost:
    """The time that a model's step takes."""

    def __init__(self, inventory: Inventory, device: Device) -> None:
        self.device = device
        self._reads = WeightReads(inventory)
        layers = len(inventory.attentions) + len(inventory.delta_nets)
        self._fixed = device.step + layers * device.layer
        weights = sum(matrix.rows * matrix.columns for matrix in inventory.matrices)
        in_a_row = self._reads.nbytes(1) / sum(matrix.nbytes for matrix in inventory.matrices)
        self.row_seconds = weights * in_a_row * device.product
        """For a row that is not sampled, and reads no more weights."""

    def seconds(self, rows: int) -> float:
        """With every row sampled."""
        each = self.row_seconds + self.device.sample
        return self._fixed + self._reads.nbytes(rows) * self.device.byte + rows * each


@dataclass(frozen=True, slots=True)
class Prices:
    """In tokens. Device explains the prices, which are all 0 where drafts are to be free."""

    second: float = 0
    row: float = 0
    run: float = 0
    switch: float = 0
    wait: float = 0
    spare_row: float = 0
    sequences: int = 0  # that share the step

    @classmethod
    def under_load(cls, cost: StepCost, sequences: int) -> "Prices":
        """The more sequences share a step, the more tokens its time is worth."""
        device, step = cost.device, cost.seconds(sequences)
        second, row = sequences / step, cost.seconds(sequences + 1) - step
        spare_row = cost.row_seconds * device.padding
        row, run, switch, wait, spare_row = (
            second * each for each in (row, device.run, device.switch, device.wait, spare_row)
        )
        return cls(second, row, run, switch, wait, spare_row, sequences)

    def padding(self, drafted: int) -> float:
        """The price of the larger graph's spare rows, if so many more rows need such a graph."""
        rows = self.sequences + drafted
        if _graph_rows(rows) == _graph_rows(self.sequences):
            return 0
        return (_graph_rows(rows) - rows) * self.spare_row

    def select(self, drafts: Iterable[Draft], loss: float = 0) -> tuple[list[Draft], float]:
        """As many of the best drafts as gain most in one step, and that gain.

        Each loses `loss`, and together they pay for their padding.
        """
        ranked = sorted(drafts, key=lambda draft: -draft.gain)
        count, most, gain, drafted = 0, 0.0, 0.0, 0
        for number, draft in enumerate(ranked, 1):
            gain, drafted = gain + draft.gain - loss, drafted + draft.length
            if (net := gain - self.padding(drafted)) > most:
                count, most = number, net
        return ranked[:count], most

    def trim(
        self, most: int, acceptance: float, *, behind: int = 0, surcharge: float = 0
    ) -> tuple[int, float]:
        """The best length for a draft, and its gain.

        Each token is accepted with that probability if all before it are. `behind` more must be
        right before the first. `surcharge` is what it costs to draft a token.
        """
        length, gain, chance = 0, -self.run, acceptance ** (behind + 1)
        while length < most and chance > (price := self.row + surcharge):
            length, gain, chance = length + 1, gain + chance - price, chance * acceptance
        return length, gain


FREE = Prices()


@cache
def _graph_rows(rows: int) -> int:
    return Size.holding(rows, True).rows
