"""For tests of the clients and of HTTP: one fleet that is scripted, and one that is real."""

import pytest

from tests.coordinator.conftest import Launcher, client, coordinator, launch, worker
from tests.coordinator.mock_worker import vocabulary
from tests.coordinator.tool_calls.templates import HERMES
from tests.tiny import IM_END, MERGES, write_tiny_model

__all__ = ["client", "coordinator", "launch", "pair", "real", "worker"]

WEATHER = {
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}

THOUGHT_AND_CALLS = (
    b"<think>\nHmm.\n</think>\n\n"
    b'<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    b'<tool_call>\n{"name": "weather", "arguments": {"city": "Lima"}}\n</tool_call>',
    IM_END,
)
"""A script for the mock worker."""


@pytest.fixture(scope="package")
def pair(tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "sessions.db"
    with Launcher() as launcher:
        mock = launcher.mock(vocabulary=vocabulary(chat_template=HERMES))
        yield mock, launcher.coordinator(mock, sessions=str(store))


@pytest.fixture(scope="package")
def real(tmp_path_factory):
    """A coordinator, over a real worker with a tiny model."""
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    write_tiny_model(path, context=1024, metadata={"tokenizer.chat_template": HERMES})
    with Launcher() as launcher:
        yield launcher.coordinator(launcher.worker(path))


def last_prompt(mock):
    """What the mock was last given. Control tokens are left out."""
    merged = [merge.replace(" ", "").replace("Ġ", " ").encode() for merge in MERGES]
    spellings = dict(enumerate([*(bytes([byte]) for byte in range(256)), *merged]))
    return b"".join(spellings.get(t, b"") for t in mock.sequences[-1].start.tokens).decode()
