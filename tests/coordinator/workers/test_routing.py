"""Which worker gets a request."""

import asyncio
from types import SimpleNamespace

import pytest

from benchmarks.routing import BAR, reused_share
from ggufleet.step import PAGE_TOKENS
from ggufleet.v1.worker_pb2 import Hello, Start, Status
from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.routing import Affinity

CAPACITY = 32


def link(others=0, kv_pages=100):
    status = Status(running=others, kv_tokens=kv_pages * PAGE_TOKENS)
    return Link("a mock", Hello(max_sequences=CAPACITY), status, 0, None)


def pages(*tokens):
    return [token for token in tokens for _ in range(PAGE_TOKENS)]


def request(*tokens, reply=(), salt=b""):
    """Its prompt has a page of each token, and it goes one token further."""
    return SimpleNamespace(
        prompt=pages(*tokens), reply=[*pages(*reply), 0], start=Start(cache_salt=salt)
    )


def test_the_longest_prefix_wins_and_replies_count():
    router, links = Affinity(), [link(), link(1), link(2)]
    router.remember(links[1], request(1, 2))
    router.remember(links[2], request(1, reply=[2, 3]))
    assert router.choose(links, request(1, 2, 3, 4)) is links[2]
    assert router.choose(links, request(1, 2, 9)) is links[1]
    assert router.choose(links, request(9, 2, 3)) is links[0]
    assert router.choose(links, request(1, 2, 3, salt=b"another")) is links[0]


@pytest.mark.parametrize(
    ("least", "holder", "stays"),
    [(0, 4, True), (0, 5, False), (10, 24, True), (10, 25, False), (30, 32, False), (33, 50, True)],
)
def test_a_much_busier_worker_is_passed_over(least, holder, stays):
    router, links = Affinity(), [link(least), link(holder)]
    router.remember(links[1], request(1))
    assert router.choose(links, request(1, 2)) is links[stays]


def test_no_more_is_remembered_than_a_worker_can_hold():
    router, links = Affinity(), [link(), link(1, kv_pages=4)]
    for first in (1, 2, 3):
        router.remember(links[1], request(first, 0))
    assert [router.choose(links, request(first, 0)) for first in (3, 2, 1)] == [
        links[1],
        links[1],
        links[0],
    ]


def test_idle_workers_take_turns():
    router, links = Affinity(), [link(), link(), link()]
    assert [router.choose(links, request(first)) for first in range(6)] == links * 2


def test_conversations_find_their_cache_and_not_under_round_robin(launch, tiny_model):
    workers = [launch.worker(tiny_model, max_sequences=8) for _ in range(2)]
    affine, blind = (launch.coordinator(*workers, routing=r) for r in ("affinity", "round-robin"))
    assert asyncio.run(reused_share(affine.address, conversations=3, turns=4, seed=0)) > BAR
    assert asyncio.run(reused_share(blind.address, conversations=1, turns=2, seed=1)) == 0
