"""An upgrade: the release's coordinator and then today's, each over a worker of both versions."""

import json
import re
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ggufleet import Client
from tests.cli.command import ggufleet, running
from tests.deploy.tools import http_status

WORKERS = "old", "new"
REQUESTS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "n": 2},
    "penalized": {"repetition_penalty": 1.3, "presence_penalty": 1, "logit_bias": {101: 2}},
    "formatted": {"regex": "[a-z ]{30}"},
    "drafted": {"temperature": 0, "logit_bias": {97: 50}},
    "scored": {"top_logprobs": 3, "prompt_logprobs": 1},
}


def answers(address):
    def answer(model, options):
        reply = client.chat(
            "Hello there", model=model, seed=7, max_tokens=40, logprobs=True, **options
        )
        choices = reply, *reply.other_choices
        return [
            (each.text, each.token_ids, each.logprobs, each.tokens, each.prompt) for each in choices
        ]

    with Client(address) as client:
        return {
            (m, name): answer(m, options) for m in WORKERS for name, options in REQUESTS.items()
        }


def series(address):
    with urlopen(f"http://{address}/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    return {(each.name, each.type) for each in families} | {
        (sample.name, label)
        for each in families
        for sample in each.samples
        for label in sample.labels
    }


@pytest.fixture(scope="module")
def upgrade(release, today, tiny_model, tmp_path_factory):
    """Today's servers, still running, and what was seen of the release's coordinator."""
    ports = "--port", 0, "--http-port", 0
    store = tmp_path_factory.mktemp("sessions") / "sessions.db"
    with ExitStack() as stack:
        workers = [
            stack.enter_context(
                running("worker", tiny_model, *ports, "--name", n, **tree.variables)
            )
            for n, tree in zip(WORKERS, (release, today), strict=True)
        ]
        addresses = ",".join(worker.ready()[0] for worker in workers)
        flags = "coordinator", "--worker", addresses, "--sessions", store, *ports
        with running(*flags, **release.variables) as coordinator:
            grpc, http = coordinator.ready()
            with Client(grpc) as client:
                id = client.sessions.create("Remember 42.", model="old").id
                turn = client.sessions.chat(id, "Hi", request_id="first", max_tokens=8)
                session = client.sessions.get(id)
            old = SimpleNamespace(answers=answers(grpc), turn=turn, session=session)
            old.series = series(http)
            with urlopen(f"http://{workers[1].ready()[1]}/metrics") as response:
                old.worker_metrics = response.read().decode()
        grpc, http = stack.enter_context(running(*flags, **today.variables)).ready()
        yield SimpleNamespace(old=old, workers=workers, grpc=grpc, http=http, answers=answers(grpc))


@pytest.mark.parametrize("name", REQUESTS)
def test_every_mix_of_versions_gives_the_releases_tokens(upgrade, name):
    released = upgrade.old.answers["old", name]
    assert len(released[0][1]) > 5
    assert upgrade.old.answers["new", name] == released
    assert upgrade.answers["old", name] == released
    assert upgrade.answers["new", name] == released


def test_todays_worker_speculates_for_the_releases_coordinator(upgrade):
    assert re.search(r"accepted_tokens_total\{.*lookup.*\} [1-9]", upgrade.old.worker_metrics)


def test_both_versions_take_one_file_for_the_same_so_streams_move_between_them(upgrade):
    new, old = json.loads(ggufleet("status", upgrade.grpc, "--json", "--files")[0])
    assert new["fingerprint"] == old["fingerprint"] != ""


def test_the_releases_client_calls_todays_coordinator(upgrade, release):
    script = f"""
import ggufleet
with ggufleet.Client({upgrade.grpc!r}) as client:
    stream = client.stream_chat("Hello there", model="new", temperature=0, max_tokens=40)
    print(stream.result().token_ids)
    try:
        client.sessions.get("0" * 32)
    except ggufleet.UnknownSessionError:
        print(len(client.models()))
"""
    token_ids, models = map(json.loads, release.python("-c", script).splitlines())
    assert (token_ids, models) == (upgrade.old.answers["old", "greedy"][0][1], 2)


def test_a_stored_session_opens_and_goes_on(upgrade):
    stored = upgrade.old.session
    with Client(upgrade.grpc) as client:
        assert client.sessions.get(stored.id).messages == stored.messages
        retried = client.sessions.chat(stored.id, "Hi", request_id="first", max_tokens=8)
        assert retried.token_ids == upgrade.old.turn.token_ids
        client.sessions.chat(stored.id, "More.", max_tokens=1)
        assert client.sessions.get(stored.id).turns == 2


def test_metrics_keep_their_names_types_and_labels(upgrade):
    old_worker, new_worker = (series(worker.ready()[1]) for worker in upgrade.workers)
    assert old_worker - new_worker == set()
    assert upgrade.old.series - series(upgrade.http) == set()


def test_routes(upgrade, release):
    source = (release.root / "coordinator/ggufleet_coordinator/http/app.py").read_text()
    routes = re.findall(r'Route\("([^"{]+)(\{)?.*?(POST.*)?$', source, re.MULTILINE)
    assert len(routes) == 7
    for path, named, post in routes:
        url = f"http://{upgrade.http}{path}{'old' if named else ''}"
        if post:
            asked = (
                {"messages": [{"role": "user", "content": "Hi"}]}
                if "chat" in path
                else {"prompt": "Hi"}
            )
            with urlopen(
                url, json.dumps(asked | {"model": "old", "max_tokens": 1}).encode()
            ) as reply:
                assert json.load(reply)["usage"]["completion_tokens"] == 1
        else:
            assert http_status(url) == 200, path
    for path in ("/healthz", "/readyz"):
        assert http_status(f"http://{upgrade.workers[1].ready()[1]}{path}") == 200
