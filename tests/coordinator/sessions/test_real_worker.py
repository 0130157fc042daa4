"""Sessions on a real worker, and those that an earlier release stored."""

import shutil
from pathlib import Path

import pytest

from ggufleet.step import PAGE_TOKENS
from tests.coordinator.sessions.stores import SqliteFile

VERSION_1 = Path(__file__).with_name("version-1.db")
"""Written by release 0.1.0, with its expiry then moved far ahead. Never write it again."""
VERSION_1_ID = "74041009311f53759831009598753dfd"

# Letters that the tiny tokenizer merges, which the model mostly writes one by one.
WORDY = {"regex": "(hello| the| in| on){12}", "temperature": 2}


@pytest.fixture(scope="module")
def worker(module_launch, tiny_model):
    return module_launch.worker(tiny_model, max_sequences=4)


def test_each_turn_reuses_the_cache_of_the_last_reply(launch, worker, tmp_path):
    coordinator = launch.coordinator(worker, sessions=str(tmp_path / "sessions.db"))
    client = coordinator.client
    id, computed = client.sessions.create().id, 0
    for turn in range(4):
        reply = client.sessions.chat(id, f"question {turn}", seed=turn, **WORDY)
        assert reply.token_ids[:20] != client.tokenize(reply.text)[:20]
        assert reply.finish.cached_tokens >= computed // PAGE_TOKENS * PAGE_TOKENS
        computed = reply.finish.prompt_tokens + reply.finish.completion_tokens - 1

    coordinator.process.terminate()
    assert coordinator.process.wait() == 0
    assert [path.name for path in tmp_path.iterdir()] == ["sessions.db"]


def test_version_1_still_opens(launch, worker, store, tmp_path):
    file = store if isinstance(store, SqliteFile) else SqliteFile(tmp_path)
    file.path.parent.mkdir()
    shutil.copy(VERSION_1, file.path)
    if store is not file:
        for key, entries in file.lists().items():
            store.client.rpush(f"ggufleet:session:{key}", *entries)
    sessions = launch.coordinator(worker, sessions=store.location).client.sessions

    session = sessions.get(VERSION_1_ID)
    assert (session.model, session.turns, session.ttl_seconds) == ("tiny", 2, 3600)
    assert [(message["role"], message["content"]) for message in session.messages] == [
        ("system", "Be brief."),
        ("user", "Grüß dich"),
        ("assistant", "hellohellohello"),
        ("user", "And then?"),
        ("assistant", " thehellohello"),
    ]
    bias = {5: 1.5, 3: -2}
    retried = sessions.chat(
        session.id, "Grüß dich", request_id="first", regex="(hello| the){3}", logit_bias=bias
    )
    assert (retried.text, retried.token_ids) == ("hellohellohello", [265, 265, 265])
    assert sessions.chat(session.id, "More.", max_tokens=1).finish.prompt_tokens == 105
    assert sessions.get(session.id).turns == 3
