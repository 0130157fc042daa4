"""Real workers with --cpu-experts. They need a GPU."""

import pytest

from tests.coordinator.processes import Server
from tests.families import write_variant
from tests.splits import first_gpu
from tests.worker.conftest import Launcher
from tests.worker.peer import prompt


@pytest.mark.parametrize(
    ("variant", "changes"), [("qwen3.5-moe", {"mtp_num_hidden_layers": 1}), ("gemma-4-moe", {})]
)
def test_a_crowd_gets_the_same_bits_on_one_gpu_and_on_two(tmp_path, variant, changes):
    gpu = first_gpu()
    path = write_variant(tmp_path / "model.gguf", variant, **changes)
    prompts = [prompt(length, seed=length) for length in (1, 17, 30, 41, 50)]
    limits = {"max_batch_tokens": 16, "max_sequences": 8, "kv_tokens": 1024, "threads": 2}
    with Launcher(path) as launcher:

        def start(device, **settings):
            worker = Server(
                "worker", model=path, device=device, cpu_experts=True, **limits, **settings
            )
            launcher.callback(worker.stop)
            return worker

        one = start(gpu, speculate="mtp" if changes else "off")
        two = start(f"{gpu},{gpu}", speculate="off")
        alone = launcher.peer(one)
        assert "with experts on cpu" in alone.hello.device
        expected = [alone.generate([each], 12)[0] for each in prompts]
        for worker in one, two:
            peer = launcher.peer(worker)
            assert peer.generate(prompts, 12) == expected
            assert peer.hello.arithmetic == alone.hello.arithmetic
            for device in gpu, "cpu":
                assert worker.metric("memory_read_bytes_total", device=device)
                assert worker.metric("device_memory_bytes", device=device, purpose="weights")
