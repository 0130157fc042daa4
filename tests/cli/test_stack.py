"""How `serve` names several models, and divides flags and a device among them."""

import shutil
from contextlib import ExitStack

import pytest

from ggufleet.errors import GgufleetError
from ggufleet.rpc.server import Addresses
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor import local_fleet
from ggufleet_cli.supervisor.stack import plan_models
from tests.encoders import write_encoder

FLAGS = {
    "name": None,
    "device": "cuda:0",
    "threads": 3,
    "step_stall_seconds": 5,
    "max_batch_tokens": 64,
    "context": 100,
    "memory_fraction": 0.8,
}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("models") / "a=b.gguf")


def test_names_and_flags(tiny_model, embedder):
    arguments = [str(tiny_model), f"team/e5={embedder}", str(embedder)]
    models, _ = plan_models(arguments, FLAGS | {"name": "chat"})
    assert [(each.name, each.model, each.context, each.threads) for each in models] == [
        ("chat", tiny_model, 100, 3),
        ("team/e5", embedder, None, 3),
        ("a=b", embedder, None, 3),
    ]
    models, _ = plan_models(arguments[1:], FLAGS)
    assert [each.context for each in models] == [100, 100]


def test_two_models_cannot_have_one_name(tiny_model, embedder):
    with pytest.raises(GgufleetError, match="two models are called tiny; name them"):
        plan_models([str(tiny_model), f"tiny={embedder}"], FLAGS)


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_an_embedder_loads_first_and_the_others_divide_the_rest(
    device, tiny_model, embedder, tmp_path, monkeypatch
):
    large = shutil.copy(tiny_model, tmp_path / "large.gguf")
    arguments = str(tiny_model), f"large={large}", str(embedder)
    models, claims = plan_models(arguments, FLAGS | {"device": device})
    assert claims[embedder] == 0 < claims[large] == claims[tiny_model]
    claims[large] *= 3
    taken = {}

    class Child:
        """It sees what is free of 84 GiB as it starts. The embedder needs 4."""

        addresses, pid = None, 0

        def __init__(self, name, settings, logs):
            self.name, self._settings, self._free = name, settings, 84 - sum(taken.values())
            always_readable = files.enter_context(tiny_model.open())
            self.fileno, self.stop = always_readable.fileno, lambda *_: None

        def receive(self):
            if self.name != "coordinator" and not self.addresses:
                allowed = self._free * self._settings.memory_fraction
                taken[self._settings.name] = 4 if self._settings.model == embedder else allowed
            self.addresses = Addresses("127.0.0.1:1", None)

    monkeypatch.setattr(local_fleet, "Child", Child)
    with ExitStack() as files, local_fleet.LocalFleet(models, LogStyle(), claims) as fleet:
        fleet.wait_ready()
    assert taken == pytest.approx({"a=b": 4, "tiny": 16, "large": 48})
