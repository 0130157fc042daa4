import pytest

from tests.coordinator.api.wire import anthropic_of, openai_of
from tests.ggufleet.client.fleets import *  # noqa: F403


@pytest.fixture
def api(coordinator):
    """OpenAI's client, of the scripted fleet."""
    with openai_of(coordinator) as client:
        yield client


@pytest.fixture
def real_api(real):
    with openai_of(real) as client:
        yield client


@pytest.fixture
def claude(coordinator):
    """Anthropic's client, of the scripted fleet."""
    with anthropic_of(coordinator) as client:
        yield client
