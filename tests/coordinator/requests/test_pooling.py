"""Embedding and reranking through a real coordinator, with mock workers."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest
from openai import OpenAI

from ggufleet import AsyncClient, Client, DeadlineError, OverloadedError, RequestError, ServerError
from tests.coordinator.mock_pooling_worker import (
    CLS,
    CONTEXT,
    SEP,
    A,
    MockPoolingWorker,
    ids_of,
    vector_of,
)
from tests.coordinator.mock_worker import DIE
from tests.coordinator.processes import eventually

KEYS = "main main-key\nother other-key\nrated rated-key tokens_per_minute=10\n"
KEYS += "indexer indexer-key priority=batch\n"
WIDE = 8192
MANY = [" ".join("abcdefgh"[index % 8] * (1 + index % 29)) for index in range(100)]


@pytest.fixture(scope="module")
def fleet(module_launch, tmp_path_factory):
    def mock(**settings):
        module_launch.callback((worker := MockPoolingWorker(**settings)).stop)
        return worker

    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(KEYS)
    workers = {
        "embedder": mock(),
        "reranker": mock(ranks=True),
        "first": mock(model="pair"),
        "second": mock(model="pair"),
        "old": mock(model="rolling"),
        "new": mock(model="rolling", mark=2),
        "long": mock(model="long", context_length=1000),
        "wide": mock(model="wide", width=WIDE),
        "chat": module_launch.mock(),
    }
    coordinator = module_launch.coordinator(*workers.values(), api_keys_file=keys)
    with Client(coordinator.address, api_key="main-key") as client:
        yield SimpleNamespace(coordinator=coordinator, client=client, **workers)
    assert "Traceback" not in coordinator.log()
    assert [each.breaches for each in workers.values()] == [[]] * len(workers)


@pytest.fixture
def later():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


def post(fleet, route, **body):
    url = f"http://{fleet.coordinator.addresses[1]}{route}"
    request = Request(url, json.dumps(body).encode(), {"authorization": "Bearer main-key"})
    try:
        with urlopen(request) as response:
            return json.load(response)
    except HTTPError as error:
        with error:
            return json.load(error) | {"status": error.code}


def assert_vectors(found, texts, **more):
    np.testing.assert_allclose(found, [vector_of(ids_of(each), **more) for each in texts], 1e-6)


def test_vectors_come_in_order_and_do_not_depend_on_their_company(fleet):
    counted = fleet.coordinator.metric("pooled_inputs_total", model_name="embedder")
    found = fleet.client.embed(MANY, model="embedder")
    assert_vectors(found.vectors, MANY)
    assert fleet.coordinator.metric("pooled_inputs_total", model_name="embedder") == counted + 100
    assert np.asarray(found).tolist() == found.vectors
    assert (found.model, found.fingerprint) == ("embedder", fleet.embedder.hello.fingerprint)
    assert found.prompt_tokens == sum(len(ids_of(each)) for each in MANY)
    ids = fleet.client.tokenize(MANY[7], model="embedder", add_bos=True)
    for alone in (MANY[7], ids, [ids], np.array([ids])):
        assert fleet.client.embed(alone, model="embedder").vectors == [found.vectors[7]]


def test_the_async_client_has_both_calls(fleet):
    async def call():
        async with AsyncClient(fleet.coordinator.address, api_key="main-key") as client:
            found = await client.embed("A b", model="embedder", dimensions=2)
            return found, await client.rerank("q", ["b", "a a", "a", "b"], top_n=3)

    found, ranking = asyncio.run(call())
    assert_vectors(found.vectors, ["a b"], dimensions=2)
    assert [(each.index, each.document) for each in ranking.results] == [
        (1, "a a"),
        (2, "a"),
        (0, "b"),
    ]
    scores = [each.relevance_score for each in ranking.results]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp([-2, -1, 1])))
    assert ranking.prompt_tokens == 21


def test_an_overlong_input_is_refused_or_cut(fleet):
    texts = ["a", "b " * 40]
    with pytest.raises(RequestError, match=r"texts\[1\] has 42 tokens, .* at most 32") as caught:
        fleet.client.embed(texts, model="embedder")
    assert (caught.value.code, caught.value.field) == ("context_length_exceeded", "texts[1]")
    for inputs in (texts, [ids_of(each) for each in texts]):
        found = fleet.client.embed(inputs, model="embedder", truncate=True)
        assert_vectors(found.vectors, ["a", "b " * (CONTEXT - 2)])
        assert found.truncated == [1]
    assert_vectors(fleet.client.embed(texts, model="embedder", max_tokens=4).vectors, ["a", "b b"])
    with pytest.raises(RequestError, match=r"documents\[1\] has 44 tokens with the query, .* 32"):
        fleet.client.rerank("q", texts)
    counted = fleet.coordinator.metric("truncated_inputs_total")
    assert fleet.client.rerank("q", texts, truncate=True).truncated == [1]
    assert fleet.coordinator.metric("truncated_inputs_total") == counted + 1


def test_each_model_says_what_it_can_do_and_refuses_the_rest(fleet):
    models = {each.name: (each.task, each.dimensions) for each in fleet.client.models()}
    assert [models[name] for name in ("embedder", "reranker", "mock")] == [
        ("embed", 4),
        ("rerank", None),
        ("generate", None),
    ]
    client = fleet.client
    for call, message in [
        (lambda: client.chat("Hi", model="embedder"), "only embed; to generate, use mock"),
        (lambda: client.tokenize_chat("Hi", model="embedder"), "'embedder', which can only embed"),
        (lambda: client.sessions.create(model="reranker"), "'reranker', which can only rerank"),
        (lambda: client.embed("Hi", model="mock"), "only generate; to embed, use embedder, long"),
        (lambda: client.rerank("Hi", ["a"], model="embedder"), "to rerank, use reranker"),
    ]:
        with pytest.raises(RequestError, match=message) as caught:
            call()
        assert (caught.value.code, caught.value.field) == ("wrong_task", "model")
    with pytest.raises(RequestError, match=r"must be one of embedder, long, pair, rolling, wide$"):
        client.embed("Hi")
    fleet.chat.say(b"Hi")
    assert client.chat("Hi", max_tokens=2).text == "Hi"


def test_the_openai_package_gets_the_same_bits_in_both_encodings(fleet):
    expected = fleet.client.embed(MANY, model="embedder", dimensions=3)
    with OpenAI(base_url=f"http://{fleet.coordinator.addresses[1]}/v1", api_key="main-key") as sdk:
        for inputs, more in [(MANY, {}), (list(map(ids_of, MANY)), {"encoding_format": "float"})]:
            reply = sdk.embeddings.create(model="embedder", input=inputs, dimensions=3, **more)
            assert [each.embedding for each in reply.data] == expected.vectors
            assert [each.index for each in reply.data] == list(range(100))
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == expected.prompt_tokens
        for one in ("a", [CLS, A, SEP]):
            [only] = sdk.embeddings.create(model="embedder", input=one, user="me").data
            assert_vectors([only.embedding], ["a"])
        assert sdk.models.retrieve("embedder").task == "embed"


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking_as_cohere_and_jina_ask_for_it(fleet, route):
    documents = ["b", {"text": "a a", "id": 7}, "a " * 40]
    asked = {"query": "q", "documents": documents, "max_tokens_per_doc": 1}
    reply = post(fleet, route, **asked, top_n=None, return_documents=True, priority=0)
    assert [(each["index"], each["document"]) for each in reply["results"]] == [
        (1, documents[1]),
        (2, {"text": documents[2]}),
        (0, {"text": "b"}),
    ]
    assert reply["usage"]["total_tokens"] == reply["meta"]["tokens"]["input_tokens"] == 15
    titled = [{"title": "b", "text": "a"}, {"title": "a", "text": "b"}]
    [best] = post(fleet, route, query="q", documents=titled, rank_fields=["title"], top_n=1)[
        "results"
    ]
    assert best == {"index": 1, "relevance_score": pytest.approx(1 / (1 + np.exp(-1)))}
    assert post(fleet, route, query="q", documents=[])["results"] == []


@pytest.mark.parametrize(
    ("body", "field", "message"),
    [
        ({"input": []}, "input", "has 0 entries; it must have from 1 to 2048"),
        ({"input": ["a"] * 2049}, "input", "has 2049 entries"),
        ({"input": ["a", 1]}, "input", "is mixed"),
        ({"input": [[1], []]}, "input[1]", "has 0 tokens"),
        ({"input": [[1], [1, 9906]]}, "input[1][1]", "is 9906; it must be from 0 to 54. Send text"),
        ({"input": ["a", "a " * 31]}, "input[1]", "has 33 tokens, and the model takes at most 32"),
        ({"input": "a", "dimensions": 5}, "dimensions", "is 5; it must be from 1 to 4"),
        ({"input": "a", "dimensions": 0}, "dimensions", "is 0"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "at least 3"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "do not support"),
        ({"query": "q", "documents": [{"image": "x"}]}, "documents[0]", "no string under 'text'"),
        ({"query": "q", "documents": ["a"], "top_n": -1}, "top_n", "at least 0"),
        ({"query": "q", "documents": [], "max_chunks_per_doc": 5}, "max_chunks_per_doc", "not sup"),
    ],
)
def test_a_bad_request_is_refused_by_its_field(fleet, body, field, message):
    route, model = ("embeddings", "embedder") if "input" in body else ("rerank", "reranker")
    reply = post(fleet, f"/v1/{route}", model=model, **body)
    assert (reply["status"], reply["error"]["param"]) == (400, field)
    assert message in reply["error"]["message"]


def test_a_large_request_spreads_over_workers_and_outlives_one(fleet, later):
    fleet.first.held, fleet.second.held = [], []
    result = later(fleet.client.embed, MANY, model="pair", timeout=60)
    eventually(lambda: fleet.first.held and fleet.second.held)
    fleet.first.held = None
    fleet.first.tell(DIE)
    eventually(lambda: fleet.coordinator.metric("failovers_total", model_name="pair"))
    fleet.second.answer()
    assert_vectors(result.result().vectors, MANY)


def test_an_input_that_kills_workers_fails_alone(fleet, later):
    fleet.embedder.poison = ids_of("z")[1]
    deadly = later(fleet.client.embed, "z", model="embedder", timeout=60)
    while not deadly.done():
        assert_vectors(fleet.client.embed(MANY, model="embedder", timeout=60).vectors, MANY)
    fleet.embedder.poison = None
    with pytest.raises(ServerError, match="three workers died"):
        deadly.result()


def test_a_caller_that_leaves_takes_its_work_along(fleet):
    worker = fleet.embedder
    worker.held, worker.batches, worker.released = [], [], []
    with pytest.raises(DeadlineError):
        fleet.client.embed(MANY, model="embedder", timeout=1)
    eventually(lambda: fleet.coordinator.in_flight() == 0 and not worker.held)
    assert 0 < sum(len(batch.lengths) for batch in worker.batches) < len(MANY) / 2
    assert sorted(worker.released) == [batch.id for batch in worker.batches]
    worker.answer()


def test_a_small_request_does_not_wait_for_another_callers_large_one(fleet, later):
    worker = fleet.embedder
    worker.held = []
    large = later(fleet.client.embed, MANY, model="embedder", timeout=60)
    eventually(lambda: worker.held)
    with Client(fleet.coordinator.address, api_key="other-key") as other:
        small = later(other.embed, MANY[28], model="embedder", request_id="small", timeout=60)
        eventually(lambda: "small" in [batch.request_id for batch in worker.held])
        assert max(worker.held, key=lambda batch: batch.priority).request_id == "small"
        worker.answer()
        assert_vectors(small.result().vectors + large.result().vectors, [MANY[28], *MANY])


def test_nor_for_its_own_callers(fleet, later):
    worker = fleet.embedder
    worker.held, worker.batches = [], []
    large = later(fleet.client.embed, MANY * 4, model="embedder", timeout=60)
    eventually(lambda: worker.held)
    small = later(fleet.client.embed, "a", model="embedder", request_id="small", timeout=60)
    eventually(lambda: fleet.coordinator.in_flight() == 2)
    worker.answer()
    assert_vectors(small.result().vectors + large.result().vectors, ["a", *MANY * 4])
    assert [batch.request_id for batch in worker.batches].index("small") < len(worker.batches) / 2


def test_queries_do_not_make_a_worker_throw_away_a_long_input(fleet, later):
    worker, text = fleet.long, "a " * 900
    worker.held = []
    with Client(fleet.coordinator.address, api_key="indexer-key") as indexer:
        calls = [later(indexer.embed, text, model="long", timeout=60)]
        eventually(lambda: worker.held)
        calls += [later(fleet.client.embed, each, model="long", timeout=60) for each in "bc"]
        eventually(lambda: len(worker.batches) >= 3)
        worker.answer()
        assert_vectors([each.result().vectors[0] for each in calls], [text, "b", "c"])
    assert worker.released == []


def test_a_request_begins_again_when_its_file_is_replaced(fleet, later):
    serving = fleet.client.embed("a", model="rolling").fingerprint
    old, new = sorted((fleet.old, fleet.new), key=lambda each: each.hello.fingerprint != serving)
    old.held, old.batches = [], []
    result = later(fleet.client.embed, MANY, model="rolling", timeout=60)
    eventually(lambda: old.held)
    sent = len(old.batches)
    old.answer(2)
    eventually(lambda: len(old.batches) > sent)
    old.stop()
    assert result.result().fingerprint == new.hello.fingerprint
    assert_vectors(result.result().vectors, MANY, mark=1 if new is fleet.old else 2)


def test_tokens_count_against_a_keys_rate(fleet):
    with Client(fleet.coordinator.address, api_key="rated-key") as rated:
        assert rated.embed("a " * 28, model="embedder").prompt_tokens == 30
        with pytest.raises(OverloadedError, match="10 tokens a minute"):
            rated.rerank("q", ["a"])
    assert fleet.coordinator.metric("caller_tokens_total", caller="rated", kind="prompt") == 30


def test_vectors_that_are_still_to_come_count_as_waiting_bytes(fleet):
    texts = ["a"] * (40 * 2**20 // (4 * WIDE))  # of the 64 MiB that may wait
    fleet.wide.held = []

    async def ask_twice():
        async with AsyncClient(fleet.coordinator.address, api_key="main-key") as client:
            first = asyncio.create_task(client.embed(texts, model="wide"))
            await asyncio.to_thread(eventually, lambda: fleet.wide.held)
            with pytest.raises(OverloadedError, match="large requests are waiting"):
                await client.embed(texts, model="wide", timeout=10)
            assert_vectors((await client.embed(["a"], model="embedder")).vectors, ["a"])
            first.cancel()

    asyncio.run(ask_twice())
    eventually(lambda: not fleet.wide.held)
