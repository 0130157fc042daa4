"""A full queue refuses at once, and from the caller that has most in it."""

import json
from contextlib import ExitStack
from http.client import HTTPConnection

import pytest

from ggufleet import Client, OverloadedError, RequestError
from tests.coordinator.conftest import Launcher
from tests.coordinator.processes import eventually

CAPACITY, SPARE, MAX_WAITING = 2, 2, 6


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("flood flood-key\nmodest modest-key\n")
    with Launcher() as launcher:
        mock = launcher.mock(max_sequences=CAPACITY)
        yield mock, launcher.coordinator(mock, api_keys_file=keys, max_waiting=MAX_WAITING)


class Scene(ExitStack):
    def __init__(self, mock, server):
        super().__init__()
        self.mock, self.server = mock, server
        self.flood = self.enter_context(Client(server.address, api_key="flood-key"))
        self.modest = self.enter_context(Client(server.address, api_key="modest-key"))
        self.streams = {}

    def send(self, client, name, **options):
        """Returns once the coordinator has it, so that requests arrive in order."""
        before = self.server.in_flight()
        self.streams[name] = client.stream_generate("x", request_id=name, timeout=60, **options)
        eventually(lambda: self.server.in_flight() > before)

    def fill(self, waiting):
        """The flood takes the worker, which then begins nothing more."""
        self.mock.say(b"a")
        for index in range(CAPACITY):
            self.send(self.flood, f"running-{index}")
        eventually(lambda: self.server.metric("num_requests_running") == CAPACITY)
        self.mock.say()
        for index in range(waiting):
            self.send(self.flood, f"flood-{index}")

    def started(self, count):
        eventually(lambda: len(self.mock.sequences) >= count)
        return [sequence.start.request_id for sequence in self.mock.sequences]


@pytest.fixture
def scene(servers):
    mock, server = servers
    mock.sequences.clear()
    with Scene(mock, server) as scene:
        yield scene
    eventually(lambda: server.in_flight() == 0)
    assert server.log() == ""


def test_a_full_queue_refuses_before_it_reads_the_prompt(scene):
    refused = scene.server.metric("refusals_total", reason="overloaded")
    scene.fill(MAX_WAITING)
    with pytest.raises(OverloadedError, match="waiting for mock; try again in") as caught:
        scene.flood.generate("too long " * 10_000)
    assert 0.1 <= caught.value.retry_seconds <= 30

    connection = HTTPConnection(scene.server.addresses[1])
    body = json.dumps({"prompt": "x", "stream": True})
    connection.request("POST", "/v1/completions", body, {"authorization": "Bearer flood-key"})
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (429, "rate_limit_exceeded")
    assert (
        100
        <= int(response.headers["retry-after-ms"])
        <= 1000 * int(response.headers["retry-after"])
    )
    connection.close()
    assert scene.server.metric("refusals_total", reason="overloaded") == refused + 2
    assert len(scene.started(CAPACITY + SPARE)) == CAPACITY + SPARE


def test_a_flood_gives_up_its_newest_place(scene):
    scene.fill(MAX_WAITING)
    scene.streams["modest"] = scene.modest.stream_generate("x", request_id="modest")
    with pytest.raises(OverloadedError):
        scene.streams[f"flood-{MAX_WAITING - 1}"].result()
    assert scene.started(CAPACITY + SPARE + 1)[CAPACITY + SPARE] == "modest"


def test_every_way_out_of_the_queue_frees_a_place(scene):
    scene.fill(MAX_WAITING - 1)
    for _ in range(3):
        with pytest.raises(RequestError, match="the prompt has"):
            scene.flood.generate("too long " * 10_000)
        assert scene.flood.generate("x", time_limit_seconds=0.01).finish.reason == "deadline"
        scene.send(scene.flood, "left")
        scene.streams["left"].cancel()
        eventually(lambda: scene.server.in_flight() == CAPACITY + MAX_WAITING - 1)
    assert len(scene.started(CAPACITY + SPARE)) == CAPACITY + SPARE


def test_with_no_keys_callers_are_told_apart_by_address(launch):
    mock = launch.mock(max_sequences=1)
    server = launch.coordinator(mock, max_waiting=3)

    def post(source):
        connection = HTTPConnection(server.addresses[1], timeout=60, source_address=(source, 0))
        launch.callback(connection.close)
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "x"}))
        return connection

    for count in (1, 2, 3, 4):
        newest = post("127.0.0.1")
        eventually(lambda count=count: server.in_flight() == count)
    with pytest.raises(OverloadedError):  # gRPC and HTTP from one address are one caller
        server.client.generate("x", timeout=60)
    post("127.0.0.2")
    assert newest.getresponse().status == 429
