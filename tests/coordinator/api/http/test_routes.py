"""What holds for every route: keys, CORS, health, cancellation and failover."""

import anthropic
import openai
import pytest

from ggufleet import GgufleetError
from ggufleet_coordinator.settings import CoordinatorSettings
from tests.coordinator.api.wire import (
    CHAT,
    HELLO,
    MESSAGES,
    RESPONSES,
    anthropic_of,
    call,
    events,
    openai_of,
    send,
)
from tests.coordinator.mock_worker import DIE
from tests.coordinator.processes import eventually
from tests.tiny import IM_END

ORIGIN = "http://localhost:3000"
BODIES = {CHAT: {"messages": HELLO}, RESPONSES: {"input": "Hello"}, MESSAGES: {"messages": HELLO}}


@pytest.fixture(scope="module")
def keyed(module_launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    (folder / "keys").write_text("search sesame-one\nsupport sesame-two\n")
    worker = module_launch.mock()
    worker.say(b"ok", IM_END)
    settings = {"api_keys_file": folder / "keys", "sessions": str(folder / "sessions.db")}
    return module_launch.coordinator(worker, cors_origins=("http://LocalHost:3000/",), **settings)


def cors(server, method, origin, **headers):
    """The status, and the origin that the answer allows. With none, it has no CORS header."""
    with send(server, CHAT, None, method, Origin=origin, **headers) as connection:
        response = connection.getresponse()
    allowed = response.getheader("access-control-allow-origin")
    assert allowed or not any(name.startswith("access-control") for name in response.headers)
    return response.status, allowed


def test_cors_is_for_listed_origins_only(keyed, coordinator):
    preflight = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-api-key",
    }
    assert cors(keyed, "OPTIONS", ORIGIN, **preflight) == (200, ORIGIN)
    assert cors(keyed, "POST", ORIGIN) == (401, ORIGIN)
    assert cors(keyed, "OPTIONS", "http://localhost:3001", **preflight) == (401, None)
    assert cors(keyed, "POST", "http://localhost:3001") == (401, None)
    assert cors(coordinator, "OPTIONS", ORIGIN, **preflight) == (405, None)


@pytest.mark.parametrize("origin", ["localhost:3000", "http://a/app", "http://a,http://b", ""])
def test_what_is_no_origin_is_refused(origin):
    with pytest.raises(GgufleetError, match=r"it must be \* or SCHEME://HOST"):
        CoordinatorSettings(("worker:1",), cors_origins=(origin,))


def test_health_needs_no_key_and_follows_the_workers(keyed, launch):
    assert call(keyed, "/health", None, "GET") == (200, {"status": "ok"})
    worker = launch.mock()
    coordinator = launch.coordinator(worker)
    assert call(coordinator, "/v1/health", None, "GET")[0] == 200
    worker.stop()
    eventually(lambda: call(coordinator, "/health", None, "GET")[0] == 503)


def test_x_api_key(keyed):
    options = {"model": "mock", "messages": HELLO, "max_tokens": 5}
    with anthropic_of(keyed, "sesame-one") as claude:
        assert claude.messages.create(**options).content[0].text == "ok"
    with (
        anthropic_of(keyed, "wrong") as claude,
        pytest.raises(anthropic.AuthenticationError, match="authentication_error"),
    ):
        claude.messages.create(**options)
    both = {"x-api-key": "sesame-one", "Authorization": "Bearer placeholder"}
    assert call(keyed, MESSAGES, options, **both)[0] == 200


def test_a_response_belongs_to_its_key(keyed):
    with openai_of(keyed, "sesame-one") as owner, openai_of(keyed, "sesame-two") as other:
        response = owner.responses.create(model="", input="x")
        for attempt in (other.responses.retrieve, other.responses.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(response.id)
        for options in (
            {"input": "y", "previous_response_id": response.id},
            {"input": [{"id": response.output[0].id}]},
        ):
            with pytest.raises(openai.BadRequestError):
                other.responses.create(model="", **options)
        assert owner.responses.retrieve(response.id).output_text == "ok"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_dropped_connection_cancels_the_work(coordinator, worker, path, stream):
    worker.say(b"abc")
    with send(coordinator, path, BODIES[path] | {"stream": stream}):
        eventually(lambda: worker.sequences)
    eventually(lambda: worker.sequences[0].released)


@pytest.mark.parametrize(
    ("path", "field"),
    [(CHAT, "guided_json"), (RESPONSES, "json_schema"), (MESSAGES, "guided_json")],
)
def test_a_reply_that_breaks_its_schema_ends_in_an_error(coordinator, worker, path, field):
    worker.say(b"[1,1]", IM_END)
    body = BODIES[path] | {field: {"type": "array", "uniqueItems": True}}
    status, answer = call(coordinator, path, body)
    [streamed] = [event["error"] for event in events(coordinator, path, body) if "error" in event]
    assert (status, streamed) == (422, answer["error"])
    assert (streamed["code"], streamed["param"]) == ("schema_violation", field)
    assert "uniqueItems" in streamed["message"]


def test_a_stream_outlives_its_worker(launch, tmp_path):
    worker = launch.mock()
    coordinator = launch.coordinator(worker, sessions=str(tmp_path / "sessions.db"))

    def stream(path):
        worker.scripts = [[*b"ab", DIE], [*b"cd", IM_END]]
        return events(coordinator, path, BODIES[path])

    assert "".join(e["delta"] for e in stream(RESPONSES) if "delta" in e) == "abcd"
    assert "".join(e["delta"].get("text", "") for e in stream(MESSAGES) if "delta" in e) == "abcd"
    assert coordinator.metric("failovers_total") == 2
