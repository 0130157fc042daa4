"""Replies through a coordinator, from real workers with speculation on and off."""

import signal

import pytest

from tests.coordinator.conftest import Launcher

LOOP = {"logit_bias": {97: 9, 98: 9, 99: 9}}
SCHEMA = {"type": "array", "items": {"enum": ["a rather long constant", "another"]}, "minItems": 3}
CASES = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9, "n": 3, "top_logprobs": 2, "prompt_logprobs": 1},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.1, "presence_penalty": 0.3, **LOOP},
    {"stop": "cabba", **LOOP},
    {"stop_ids": [100], "logit_bias": LOOP["logit_bias"] | {100: 7}},
    {"json_schema": SCHEMA, "ignore_eos": False},
    {"regex": "[a-c]{40}", "ignore_eos": False, **LOOP},
]
# A kill from the test could come after the replies' end. Only the last test's get this long.
DIES_IN_A_LONG_REPLY = """
import os, signal
from ggufleet_worker.scheduler.scheduler import Scheduler
def schedule(self, *arguments, usual=Scheduler.schedule):
    if any(each.committed > 100 for each in self.running):
        os.kill(os.getpid(), signal.SIGKILL)
    return usual(self, *arguments)
Scheduler.schedule = schedule
"""


@pytest.fixture(scope="module")
def fleet(tiny_model):
    with Launcher() as launch:
        usual = {"threads": 1, "max_sequences": 16}
        workers = [
            launch.worker(tiny_model, name="off", speculate="off", **usual),
            launch.worker(tiny_model, name="on", speculate="lookup", **usual),
            launch.worker(
                tiny_model,
                name="on",
                speculate="draft",
                draft_model=tiny_model,
                prelude=DIES_IN_A_LONG_REPLY,
                **usual,
            ),
        ]
        yield launch.coordinator(*workers, routing="round-robin"), *workers


def begin(client, model, **options):
    usual = {"seed": 1, "max_tokens": 48, "ignore_eos": True, "logprobs": True}
    return client.stream_generate("hello", model=model, **usual | options)


def contents(reply):
    return [
        (each.text, each.token_ids, each.logprobs, each.tokens, each.prompt, each.finish.reason)
        for each in (reply, *reply.other_choices)
    ]


def test_no_option_changes_a_reply_and_each_counts_its_drafts(fleet):
    coordinator, _, lookup, draft = fleet
    finishes = []
    for options in CASES:
        plain, *others = [begin(coordinator.client, m, **options) for m in ("off", "on", "on")]
        assert plain.result().finish.drafted_tokens == 0
        for reply in (each.result() for each in others):
            assert contents(reply) == contents(plain.result())
            finishes += [each.finish for each in (reply, *reply.other_choices)]
    assert all(f.accepted_tokens <= min(f.drafted_tokens, f.completion_tokens) for f in finishes)
    for count, metric in ("drafted_tokens", "draft_tokens"), ("accepted_tokens",) * 2:
        name = f"spec_decode_num_{metric}_total"
        exported = lookup.metric(name, drafter="lookup"), draft.metric(name, drafter="draft")
        assert min(exported) > 0
        # A worker also counts what it drafted past a stop string or a grammar's end.
        assert 0.7 * sum(exported) < sum(getattr(f, count) for f in finishes) <= sum(exported)


def test_a_reply_fails_over_from_one_drafter_to_another(fleet):
    coordinator, *_, draft = fleet
    options = {"max_tokens": 300, "frequency_penalty": 0.01, **LOOP}
    plain = begin(coordinator.client, "off", **options).result()
    streams = [begin(coordinator.client, "on", **options) for _ in range(4)]
    assert [contents(stream.result()) for stream in streams] == [contents(plain)] * 4
    assert draft.process.wait(10) == -signal.SIGKILL
    assert coordinator.metric("failovers_total") > 0
