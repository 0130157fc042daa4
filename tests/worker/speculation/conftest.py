import pytest
from gguf import GGMLQuantizationType

from ggufleet_kernels.inventory import Inventory
from ggufleet_worker.engine.startup import read_for_serving
from ggufleet_worker.settings import WorkerSettings
from ggufleet_worker.speculation.costs import GPU, StepCost
from tests.families import write_variant


@pytest.fixture(scope="package")
def tiny_cost(tiny_model):
    _, _, model, _ = read_for_serving(WorkerSettings(tiny_model))
    model.forward(inventory := Inventory())
    return StepCost(inventory, GPU)


@pytest.fixture(scope="package")
def mtp_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "mtp.gguf"
    return write_variant(path, "qwen3.5", type=GGMLQuantizationType.F16, mtp_num_hidden_layers=1)
