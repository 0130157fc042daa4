"""How many bytes of weights a step reads."""

from collections import Counter

from ggufleet_kernels.inventory import Inventory


class WeightReads:
    """Only the device knows which experts a step read, so rows are taken to choose them evenly."""

    def __init__(self, inventory: Inventory) -> None:
        self._expert_bytes = Counter[float]()  # by the share of its experts that a row takes
        for mixture in inventory.mixtures:
            routed = sum(matrix.nbytes for matrix in mixture.routed)
            self._expert_bytes[mixture.used / mixture.count] += routed
        self._dense_bytes = sum(m.nbytes for m in inventory.matrices) - self._expert_bytes.total()

    def nbytes(self, rows: int) -> int:
        read = self._dense_bytes
        for share, size in self._expert_bytes.items():
            read += round(size * (1 - (1 - share) ** rows))
        return read
