import pytest

from ggufleet_kernels.inventory import Inventory
from ggufleet_worker.engine.startup import read_for_serving
from ggufleet_worker.settings import WorkerSettings
from ggufleet_worker.speculation.costs import GPU, StepCost


@pytest.fixture(scope="package")
def tiny_cost(tiny_model):
    _, _, model, _ = read_for_serving(WorkerSettings(tiny_model))
    model.forward(inventory := Inventory())
    return StepCost(inventory, GPU)
