"""Calls in each kind of format: written by a template and read back, or written by a grammar."""

import random

import pytest

from ggufleet_coordinator.tool_calls.parser_options import Mode
from tests.coordinator.tool_calls import round_trips
from tests.coordinator.tool_calls.models import model
from tests.coordinator.tool_calls.templates import TEMPLATES

each_template = pytest.mark.parametrize("name", TEMPLATES)


@each_template
def test_calls_are_read_back(name):
    rng = random.Random(0)
    for _ in range(15):
        round_trips.check_round_trip(model(name), rng)


@each_template
def test_a_reply_may_be_cut_at_every_byte(name):
    round_trips.check_cut_at_every_byte(model(name), random.Random(1))


@each_template
def test_the_grammar_allows_only_calls_that_are_read_and_valid(name):
    rng = random.Random(0)
    assert sum(round_trips.check_grammar(model(name), rng, Mode.REQUIRED) for _ in range(4)) >= 3
    assert any(round_trips.check_grammar(model(name), rng, Mode.STRICT) for _ in range(8))
