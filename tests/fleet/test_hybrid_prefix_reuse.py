"""A hybrid model reuses chats' prefixes, though its state can be resumed only from snapshots."""

import random
from itertools import pairwise

import pytest

from tests.coordinator.conftest import Launcher
from tests.families import write_variant

LEAST_REUSE = 0.85

# As Qwen's templates do, it opens the reasoning itself, and drops that of earlier turns.
TEMPLATE = """
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content and loop.last %}
        {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- message.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}
"""
OPTIONS = {"seed": 1, "max_tokens": 24, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    path = tmp_path_factory.mktemp("hybrid") / "model.gguf"
    write_variant(path, "qwen3.5", max_position_embeddings=8192)
    common = {"chat_template": TEMPLATE, "threads": 1, "step_stall_seconds": 60}
    with Launcher() as launch:
        caching = launch.worker(path, name="caching", **common)
        cold = launch.worker(path, name="cold", prefix_cache=False, **common)
        yield launch.coordinator(caching, cold).client


def said(role, length, seed):
    """Returns a message of `length` tokens."""
    return {"role": role, "content": "".join(random.Random(seed).choices("bcdfg", k=length))}


def ask(client, messages, *, compare):
    """Returns the chat's prompt and reply. With `compare`, a cold worker must give the same."""
    reply = client.chat(messages, model="caching", **OPTIONS)
    if compare:
        cold = client.chat(messages, model="cold", **OPTIONS)
        assert (reply.token_ids, reply.logprobs) == (cold.token_ids, cold.logprobs)
    return list(client.tokenize_chat(messages, model="caching")), reply


def assert_reused(earlier, later):
    (old_prompt, _), (prompt, reply) = earlier, later
    shared = next(i for i, (a, b) in enumerate(zip(old_prompt, prompt, strict=False)) if a != b)
    assert LEAST_REUSE * shared <= reply.finish.cached_tokens <= shared


def test_each_of_ten_turns_reuses_what_it_shares_with_the_last(client):
    messages, turns = [], []
    for turn in range(10):
        messages.append(said("user", 130 - 11 * turn, turn))
        turns.append(ask(client, messages, compare=turn in (1, 9)))
        messages.append(said("assistant", 40, ~turn) | {"reasoning": "Let me think."})
    for earlier, later in pairwise(turns):
        assert_reused(earlier, later)


def test_different_chats_reuse_a_system_prompt_of_4000_tokens(client):
    system = said("system", 4000, "system")
    chats = [
        ask(client, [system, said("user", 700, f"chat {index}")], compare=index == 1)
        for index in range(3)
    ]
    for earlier, later in pairwise(chats):
        assert_reused(earlier, later)
