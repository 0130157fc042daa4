"""End to end on the GPU, with real weights and at large models' shapes. Run with -s for figures."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from benchmarks import synthetic
from ggufleet import Client
from ggufleet.modelfile import read_model
from ggufleet.modelfile.vocabulary import read_vocabulary
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_coordinator.text.template import ChatTemplate
from ggufleet_coordinator.text.tokenizer import Tokenizer
from ggufleet_kernels.devices import open_backend
from ggufleet_kernels.inventory import Inventory
from ggufleet_worker.settings import WorkerSettings
from tests.driver import drive, log_softmax, make_step, read
from tests.kernels.cuda.oracle import exact_logits

pytestmark = pytest.mark.parametrize("cuda", ["auto"], indirect=True)

TEXT = " ".join((Path(__file__).parents[3] / "LICENSE").read_text().split())
TOPICS = (
    "rain tides bread chess bees volcanoes violins glass maps sleep rust owls tea kites ice salt"
)


def tokenizer_of(path):
    return Tokenizer(read_vocabulary(read_model(path)))


def check_divergence(name, exact, found):
    exact, found = log_softmax(exact.astype(float)), log_softmax(found.astype(float))
    divergence = (np.exp(exact) * (exact - found)).sum(axis=1)
    print(f"\n{name}: KL divergence {divergence.mean():.1e}, at most {divergence.max():.1e}")
    assert divergence.mean() < 0.002


def check_text(cuda, path, length):
    model = read(path, context=2048)
    tokens = tokenizer_of(path).encode(TEXT, add_bos=True, parse_control=False)[:length]
    with drive(
        open_backend(cuda), model, batch_tokens=length, sequences=length, state_slots=128
    ) as driver:
        (prompt,) = driver.logits([tokens])
        np.testing.assert_array_equal(driver.logits([tokens], [[1]])[0], prompt)
        crowd = [tokens[i : i + 8] for i in range(128)]
        np.testing.assert_array_equal(driver.logits(crowd, [[1]] * 128)[0], prompt[:8])
    check_divergence(path.name, exact_logits(model, tokens), prompt)


def four_layers(shape, folder):
    path = folder / f"{shape}-Q4_K_M.gguf"
    synthetic.write(synthetic.SHAPES[shape]._replace(layers=4), "Q4_K_M", path)
    return path


def test_the_real_model_is_close_to_float32(cuda, smollm2):
    check_text(cuda, smollm2, 512)


@pytest.mark.timeout(900)  # the oracle decodes every expert in NumPy
@pytest.mark.parametrize("shape", ["8b", "qwen35-27b", "qwen35moe-35b"])
def test_four_layers_of_a_large_model_are_close_to_float32(cuda, shape, tmp_path):
    check_text(cuda, four_layers(shape, tmp_path), 384)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("shape", ["qwen35-27b", "qwen35moe-35b"])
def test_recurrent_state_does_not_drift(cuda, shape, tmp_path):
    """Some heads are made to forget so slowly that they remember the whole text."""
    path = four_layers(shape, tmp_path)
    model, inventory = read(path, context=8192), Inventory()
    model.forward(inventory)
    for layer in inventory.delta_nets:
        vars(layer)["decay_rate"] = -np.geomspace(1e-4, 1, layer.heads, dtype="f4")
    tokens = tokenizer_of(path).encode(TEXT * 2, add_bos=True, parse_control=False)[:8000]
    assert len(tokens) == 8000
    limits = {"batch_tokens": 500, "sequences": 500, "kv_tokens": 8192, "state_slots": 2}
    with drive(open_backend(cuda), model, **limits) as driver:
        (table,) = driver.page_tables([8000])
        for start in range(0, 8000, 500):
            run = tokens[start : start + 500], start, table
            _, found = driver.run(make_step([run], None if start == 7500 else []))
    check_divergence(f"{path.name} from 7,500", exact_logits(model, tokens, 7500), found)


def test_sixteen_clients_at_once_get_what_the_cpu_would_say(cuda, smollm2):
    chats = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in TOPICS.split()]
    worker = WorkerSettings(smollm2, device=cuda, port=0, kv_tokens=8192)
    with LocalFleet([worker], LogStyle("warning", stamped=False), port=0) as fleet:
        address = fleet.wait_ready().grpc

        def ask(chat):
            with Client(address) as client:
                stream = client.stream_chat(chat, temperature=0, max_tokens=48, logprobs=True)
                return stream.result()

        with ThreadPoolExecutor(len(chats)) as pool:
            replies = list(pool.map(ask, chats))
        alone = ask(chats[5])
    assert (alone.token_ids, alone.logprobs) == (replies[5].token_ids, replies[5].logprobs)

    template = ChatTemplate(tokenizer_of(smollm2))
    wholes = [
        template.encode(chat) + list(r.token_ids) for chat, r in zip(chats, replies, strict=True)
    ]
    with drive(open_backend("cpu"), read(smollm2), batch_tokens=2048, sequences=2048) as driver:
        on_cpu = driver.logits([whole[:-1] for whole in wholes])
    print(f"\n{replies[0].text}")
    for reply, logits in zip(replies, on_cpu, strict=True):
        expected = log_softmax(logits[-len(reply.token_ids) :])
        chosen = expected[np.arange(len(expected)), list(reply.token_ids)]
        np.testing.assert_allclose(reply.logprobs, chosen, rtol=0, atol=0.05)
        np.testing.assert_allclose(chosen, expected.max(axis=1), rtol=0, atol=0.05)  # or a near tie
