"""Sessions through two coordinators on one store, in front of a scripted worker."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from ggufleet import (
    AsyncClient,
    Client,
    DeadlineError,
    RequestError,
    ServerError,
    UnavailableError,
    UnknownModelError,
    UnknownSessionError,
)
from ggufleet.v1.worker_pb2 import Failure
from tests.coordinator.mock_worker import vocabulary
from tests.coordinator.processes import eventually
from tests.coordinator.thinker import CALL, END_CALL, END_THINK, THINK, TOOLS, VOCABULARY
from tests.tiny import IM_END

SYSTEM = [{"role": "system", "content": "Be brief."}]
REFUSING = "{% if messages[-1].content == 'rude' %}{{ raise_exception('Manners!') }}{% endif %}"


@pytest.fixture(scope="module")
def worker(module_launch):
    template = REFUSING + VOCABULARY["chat_template"]
    return module_launch.mock(vocabulary=vocabulary(**VOCABULARY | {"chat_template": template}))


@pytest.fixture(scope="module")
def coordinators(module_launch, worker, store):
    return [module_launch.coordinator(worker, sessions=store.location) for _ in range(2)]


@pytest.fixture
def here(coordinators, worker):
    worker.sequences.clear()
    worker.say(b"hello", IM_END)
    yield coordinators[0].client.sessions
    for coordinator in coordinators:
        eventually(lambda: coordinator.in_flight() == 0)  # noqa: B023
        assert "Traceback" not in coordinator.log()


@pytest.fixture
def there(coordinators):
    return coordinators[1].client.sessions


@pytest.fixture
def id(here):
    return here.create(SYSTEM).id


def said(session):
    return [message["content"] for message in session.messages]


def test_a_life_across_coordinators(here, there, coordinators):
    def done():
        operations = ("create", "continue", "retry", "read", "fork", "delete")
        return [
            sum(c.metric("sessions_total", operation=o) for c in coordinators) for o in operations
        ]

    before = done()
    made = here.create(SYSTEM)
    assert (made.model, made.messages, made.turns, made.ttl_seconds) == ("mock", SYSTEM, 0, 86400)
    assert there.chat(made.id, "one").text == "hello"
    assert "".join(piece.text for piece in here.stream_chat(made.id, "two")) == "hello"
    read = there.get(made.id)
    assert read.turns == 2
    assert read.messages == [
        *SYSTEM,
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "hello"},
        {"role": "user", "content": "two"},
        {"role": "assistant", "content": "hello"},
    ]
    fork = here.fork(made.id)
    there.delete(made.id)
    assert here.get(fork.id).messages == read.messages
    assert [now - then for now, then in zip(done(), before, strict=True)] == [1, 2, 0, 2, 1, 1]
    assert_unknown(here, made.id)


def assert_unknown(sessions, id):
    calls = [
        sessions.get,
        sessions.fork,
        sessions.delete,
        lambda id: sessions.chat(id, "x"),
        lambda id: sessions.stream_chat(id, "x").result(),
    ]
    for call in calls:
        with pytest.raises(UnknownSessionError, match="there is no session"):
            call(id)


@pytest.mark.parametrize("id", ["", "0" * 32, "*", "\0' OR 1 --", "é" * 10**5], ids=len)
def test_an_unknown_id(here, id):
    assert_unknown(here, id)


def test_a_session_does_not_exist_for_other_keys(launch, here, worker, store, id, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("search key-of-the-search-team\nbilling key-of-the-billing-team\n")
    address = launch.coordinator(worker, sessions=store.location, api_keys_file=keys).address
    with (
        Client(address, api_key="key-of-the-search-team") as owner,
        Client(address, api_key="key-of-the-billing-team") as other,
    ):
        own = owner.sessions.create().id
        owner.sessions.chat(own, "x")
        fork = owner.sessions.fork(own).id
        for sessions, hidden in [(other.sessions, own), (other.sessions, fork), (here, own)]:
            assert_unknown(sessions, hidden)
        assert_unknown(owner.sessions, id)  # which was made with no key
        assert said(owner.sessions.get(own)) == said(owner.sessions.get(fork)) == ["x", "hello"]
    assert not [key for key in store.lists() if "key-of" in key]


def test_a_prompt_begins_with_the_very_ids_of_the_last_turn(here, there, worker, id):
    assert here.chat(id, "one").token_ids == [*b"hello", IM_END]  # and not the token "hello"
    there.stream_chat(id, "two").result()
    here.chat(id, "three")
    here.chat(there.fork(id, turns=1).id, "two")
    first, second, third, forked = (list(each.start.tokens) for each in worker.sequences)
    for earlier, later in [(first, second), (second, third)]:
        assert later[: len(earlier) + 6] == [*earlier, *b"hello", IM_END]
    assert forked == second


def test_a_fork_goes_its_own_way(here, id):
    for text in ("one", "two"):
        here.chat(id, text, request_id=text)
    fork = here.fork(id, turns=1, ttl_seconds=500)
    assert (fork.turns, fork.ttl_seconds) == (1, 500)
    here.chat(fork.id, "other", request_id="one")
    assert said(here.get(fork.id))[1::2] == ["one", "other"]
    assert said(here.get(id))[1::2] == ["one", "two"]
    assert here.fork(fork.id, turns=0).messages == SYSTEM
    assert here.fork(fork.id).ttl_seconds == 500


def test_tools_results_and_reasoning(here, there, worker, coordinators, id):
    call = CALL, b'{"name":"weather",  "arguments": {"city": "Oslo"}}', END_CALL
    worker.say(THINK, b"Hm.", END_THINK, *call, IM_END)
    reply = here.stream_chat(id, "Rain?", tools=TOOLS).result()
    [made] = reply.tool_calls
    assert json.loads(made.arguments) == {"city": "Oslo"}
    worker.say(b"No.", IM_END)
    result = {"role": "tool", "content": "dry", "tool_call_id": made.id}
    assert there.chat(id, [result], tools=TOOLS).text == "No."

    messages = here.get(id).messages
    asked = {"role": "assistant", "content": "", "reasoning": "Hm.", "tool_calls": [made]}
    assert messages[2:4] == [asked, result]
    coordinators[0].client.chat(messages[:-1], tools=TOOLS)
    in_session, alone = worker.sequences[-2:]
    assert in_session.start.tokens == alone.start.tokens


def test_a_turn_may_bring_no_message(here):
    id = here.create("Say it.").id
    here.chat(id, [])
    assert said(here.get(id)) == ["Say it.", "hello"]


def test_a_turn_puts_off_the_expiry_and_a_read_does_not(here):
    id = here.create(ttl_seconds=1000).id
    eventually(lambda: here.get(id).expires_in_seconds < 999.9)
    began = time.monotonic()
    here.chat(id, "x")
    assert here.get(id).expires_in_seconds > 1000 - (time.monotonic() - began) - 0.01

    id = here.create(ttl_seconds=0.01).id
    time.sleep(0.02)
    assert_unknown(here, id)


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        ("rude", {}, "Manners!"),
        ("x", {"temperature": -1}, "temperature is -1"),
        ("x", {"model": "other"}, "model is 'other'; it must be empty or the session's, mock"),
        ("x", {"request_id": "r" * 129}, "request_id has 129 characters; the limit is 128"),
        ("x" * 9000, {}, "the model's context holds 8192"),
        ([{"role": "", "content": "x"}], {}, r"messages\[0\].role is empty"),
        ([{"role": "user"}] * 4096, {}, "messages has 4097 entries.* fork the session"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refused_turn_changes_nothing(here, there, id, messages, options, words):
    with pytest.raises(RequestError, match=words):
        here.chat(id, messages, **{"request_id": "mine"} | options)
    there.chat(id, "polite", request_id="mine")
    assert said(here.get(id)) == ["Be brief.", "polite", "hello"]


def test_other_refusals(here, id):
    for seconds in (0, -1, float("nan"), float("inf"), 366 * 86400):
        with pytest.raises(RequestError, match=r"ttl_seconds is .*at most 31536000"):
            here.create(ttl_seconds=seconds)
    for turns in (-1, 1):
        with pytest.raises(RequestError, match=f"turns is {turns}; it must be from 0 to 0"):
            here.fork(id, turns=turns)
    with pytest.raises(UnknownModelError, match="the fleet serves mock"):
        here.create(model="other")
    with pytest.raises(RequestError, match="messages has 0 entries"):
        here.chat(here.create().id, [])
    with pytest.raises(RequestError, match=r"the request has .* the limit is 2097152"):
        here.create("x" * 2**21)
    with pytest.raises(RequestError, match=r"the session and this turn have .* limit is 2097152"):
        here.chat(here.create("x" * 2**20).id, "x" * 2**20)


def test_a_turn_that_fails_or_is_cancelled_changes_nothing(here, there, worker, id):
    worker.say(b"hel", Failure(message="a bad kernel"))
    with pytest.raises(ServerError):
        here.stream_chat(id, "fails").result()
    worker.say(b"hel")
    with pytest.raises(DeadlineError):
        there.chat(id, "times out", timeout=0.3)
    with here.stream_chat(id, "is left") as stream:
        next(iter(stream))
    worker.say(b"hello", IM_END)
    there.chat(id, "works")
    assert said(here.get(id)) == ["Be brief.", "works", "hello"]


def test_a_reply_that_is_cut_short_is_a_turn(here, worker, id):
    assert here.chat(id, "one", stop="ll").text == "he"
    worker.say(b"hel")
    assert here.chat(id, "two", max_tokens=2).finish.reason == "length"
    assert said(here.get(id))[2::2] == ["he", "he"]


def test_racing_turns_each_see_all_that_came_before(here, there, worker, id):
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda n: (here, there)[n % 2].chat(id, f"turn {n}"), range(6)))
    contents = said(here.get(id))
    assert sorted(contents[1::2]) == [f"turn {n}" for n in range(6)]
    assert contents[2::2] == ["hello"] * 6
    prompts = [bytes(t for t in each.start.tokens if t < 256) for each in worker.sequences]
    assert [prompt.count(b"hello") for prompt in prompts] == list(range(6))


def test_a_session_that_is_deleted_mid_turn_stays_deleted(here, there, worker, store, id):
    worker.say(b"hel")
    stream = here.stream_chat(id, "x")
    eventually(lambda: worker.sequences)
    there.delete(id)
    worker.go_on(worker.sequences[0], IM_END)
    with pytest.raises(UnknownSessionError):
        stream.result()
    assert not [key for key in store.lists() if id in key]


def test_a_retry_gives_the_same_reply_and_no_second_turn(here, there, worker, id):
    options = {"request_id": "first", "logprobs": True, "n": 2, "logit_bias": {1: 2, 3: 4, 5: 6}}
    reply = here.stream_chat(id, "one", **options).result()
    assert len(reply.other_choices) == 1
    here.chat(id, "two")
    worker.say(b"never")
    assert there.chat(id, "one", **options) == reply
    assert there.stream_chat(id, "one", **options).result() == reply
    for text, change in [("one!", {}), ("one", {"seed": 1})]:
        with pytest.raises(RequestError, match="'first', which a different turn of this session"):
            there.chat(id, text, **options | change)
    assert said(here.get(id))[1:] == ["one", "hello", "two", "hello"]


def test_attempts_at_once_make_one_turn(here, there, id):
    def attempt(n):
        sessions = (here, there)[n % 2]
        if n < 4:
            return sessions.chat(id, "x", request_id="same")
        return sessions.stream_chat(id, "x", request_id="same").result()

    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(attempt, range(8)))
    assert len({(reply.text, reply.finish.seed) for reply in replies}) == 1
    assert here.get(id).turns == 1


def test_turns_without_a_seed_vary(here, id):
    forks = [here.fork(id).id for _ in range(2)]
    seeds = [here.chat(fork, "x", request_id=name).finish.seed for fork in forks for name in "ab"]
    assert len(set(seeds)) == 4
    assert here.chat(id, "x", seed=0).finish.seed == 0


def test_a_newer_format_is_refused_untouched(here, store, id):
    [key] = [key for key in store.lists() if id in key]
    store.set_entry(key, 0, b"2")
    store.set_entry(key, 1, b"\xff not protobuf")
    before = store.lists()[key]
    for call in (here.get, here.fork, here.delete, lambda id: here.chat(id, "x")):
        with pytest.raises(UnavailableError, match="format version 2 and this release reads up"):
            call(id)
    assert store.lists()[key] == before


def test_the_async_client(here, coordinators):
    async def talk():
        async with AsyncClient(coordinators[1].address) as client:
            sessions = client.sessions
            id = (await sessions.create(SYSTEM)).id
            whole = await sessions.chat(id, "one", request_id="r")
            assert await sessions.stream_chat(id, "one", request_id="r").result() == whole
            pieces = [piece.text async for piece in sessions.stream_chat(id, "two")]
            assert "".join(pieces) == "hello"
            fork = await sessions.fork(id)
            assert replace(await sessions.get(id), id=fork.id, expires_in_seconds=86400) == fork
            await sessions.delete(id)
            with pytest.raises(UnknownSessionError):
                await sessions.chat(id, "three")
            with pytest.raises(UnknownSessionError):
                await sessions.stream_chat(id, "three").result()

    asyncio.run(talk())


def test_health_and_reflection_know_the_service(coordinators):
    name = "ggufleet.v1.SessionService"
    with grpc.insecure_channel(coordinators[0].address, [("grpc.enable_http_proxy", 0)]) as channel:
        assert name in ProtoReflectionDescriptorDatabase(channel).get_services()
        request = health_pb2.HealthCheckRequest(service=name)
        answer = health_pb2_grpc.HealthStub(channel).Check(request)
        assert answer.status == answer.SERVING
