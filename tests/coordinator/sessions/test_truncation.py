"""Sessions at the context limit."""

import pytest

from ggufleet import RequestError
from tests.tiny import IM_END

CONTEXT = 400
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def worker(module_launch):
    worker = module_launch.mock(context_length=CONTEXT)
    worker.say(b"ok", IM_END)
    return worker


@pytest.fixture(scope="module")
def client(module_launch, worker, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "sessions.db"
    return module_launch.coordinator(worker, sessions=str(path)).client


def question(number):
    return {"role": "user", "content": f"question {number:02} " + "?" * 20}


def last_prompt(client, worker):
    return client.detokenize(list(worker.sequences[-1].start.tokens))


def test_a_full_session_names_the_ways_on_and_a_fork_takes_one(client, worker):
    id = client.sessions.create([SYSTEM]).id
    client.sessions.chat(id, "a" * 300)
    with pytest.raises(RequestError, match="fork the session with drop_oldest_turns") as refusal:
        client.sessions.chat(id, "b" * 100)
    assert refusal.value.code == "context_length_exceeded"

    fork = client.sessions.fork(id, drop_oldest_turns=True)
    assert client.sessions.chat(fork.id, "b" * 100).text == "ok"
    prompt = last_prompt(client, worker)
    assert ("Be brief." in prompt, "aaa" in prompt) == (True, False)
    with pytest.raises(RequestError, match="no more turns can be dropped, so send less"):
        client.sessions.chat(fork.id, "c" * CONTEXT)
    assert client.sessions.fork(fork.id).dropped_turns == 1
    assert client.sessions.fork(fork.id, drop_oldest_turns=False).dropped_turns == 0


def test_old_turns_go_several_at_a_time_and_stay_in_the_record(client, worker):
    id, dropped = client.sessions.create(drop_oldest_turns=True).id, []
    client.sessions.chat(id, [SYSTEM, question(0)])
    for number in range(1, 16):
        finish = client.sessions.chat(id, [question(number)], max_tokens=100).finish
        assert finish.prompt_tokens <= CONTEXT - 100
        dropped.append(client.sessions.get(id).dropped_turns)
        prompt = last_prompt(client, worker)
        assert "Be brief." in prompt
        seen = [each for each in range(16) if question(each)["content"] in prompt]
        assert seen == list(range(dropped[-1], number + 1))
    assert 2 < len(set(dropped)) < dropped[-1]
    assert len(client.sessions.get(id).messages) == 1 + 2 * 16


def test_a_tools_result_is_never_cut_from_its_call(client, worker):
    id = client.sessions.create(drop_oldest_turns=True).id
    client.sessions.chat(id, "a" * 100)
    client.sessions.chat(id, "b" * 100)
    client.sessions.chat(id, [{"role": "tool", "content": "c" * 150}])
    assert client.sessions.get(id).dropped_turns == 1
