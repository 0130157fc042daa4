"""Every option gives the same reply when its worker is killed in the middle of it."""

from dataclasses import replace

from benchmarks.schemas import array, integer
from tests.coordinator.processes import eventually, free_port
from tests.coordinator.thinker import END_THINK, THINK, TOOLS

FREE = {"ignore_eos": True, "max_tokens": 150}
NUMBERS = array(integer(100, 999), 30, 30)
LONG_CALL = {"name": "sum", "parameters": {"properties": {"of": NUMBERS}, "required": ["of"]}}
REQUESTS = [
    {"min_p": 0.05, "top_logprobs": 5, "prompt_logprobs": 2, "logprobs": True, **FREE},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 1, **FREE},
    {"logit_bias": {97: 4, 98: -100}, "stop_ids": [98], "n": 3, **FREE},
    {"json_schema": NUMBERS, "logit_bias": {THINK: -100}, "n": 2},
    {
        "regex": r"\d{20}",
        "logit_bias": {THINK: 100, END_THINK: -5},
        "frequency_penalty": 2,
        "temperature": 0.5,
    },
    {
        "tools": [*TOOLS, LONG_CALL],
        "tool_choice": LONG_CALL,
        "logit_bias": {THINK: -100, ord("}"): 100},
    },
]

SLOW_WORKER = """
import time
from ggufleet_worker.scheduler.scheduler import Scheduler
def schedule(self, *arguments, quick=Scheduler.schedule):
    time.sleep(0.02)
    return quick(self, *arguments)
Scheduler.schedule = schedule
"""


def start(client):
    question = "A question that is longer than a page of the cache. " * 2
    return [client.stream_chat(question, seed=5, **options) for options in REQUESTS]


def timeless(reply):
    finish = replace(reply.finish, cached_tokens=0, first_token_seconds=0, total_seconds=0)
    return replace(reply, finish=finish, other_choices=list(map(timeless, reply.other_choices)))


def test_killing_a_worker_changes_no_reply(launch, thinker_model, thinker):
    doomed = launch.worker(thinker_model, max_sequences=16, prelude=SLOW_WORKER)
    calm = [timeless(stream.result()) for stream in start(thinker)]
    assert calm[4].reasoning
    assert calm[5].tool_calls

    port = free_port()
    coordinator = launch.coordinator(doomed, f"127.0.0.1:{port}", startup_seconds=1)
    scoring = {"prompt": list(range(250)) * 4, "prompt_logprobs": 1, "max_tokens": 0}
    streams = start(coordinator.client)
    eventually(lambda: coordinator.metric("num_requests_running") == 9)
    eventually(lambda: coordinator.metric("generation_tokens_total") > 9 * 15)
    # A step scores at most 16 tokens, so this is killed part of the way through.
    scored = coordinator.client.stream_generate(**scoring, seed=0)
    eventually(lambda: coordinator.in_flight() == 10)
    tokens = coordinator.metric("generation_tokens_total")
    eventually(lambda: coordinator.metric("generation_tokens_total") > tokens + 9 * 4)
    doomed.process.kill()
    launch.worker(thinker_model, max_sequences=16, port=port)
    assert [timeless(stream.result()) for stream in streams] == calm
    assert timeless(scored.result()) == timeless(thinker.generate(**scoring, seed=0))
    assert coordinator.metric("failovers_total") == 10
