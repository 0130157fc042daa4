import pytest

from tests.coordinator.api.openai.wire import openai_of
from tests.ggufleet.client.fleets import *  # noqa: F403


@pytest.fixture
def api(coordinator):
    """The official client, of the scripted fleet."""
    with openai_of(coordinator) as client:
        yield client


@pytest.fixture
def real_api(real):
    with openai_of(real) as client:
        yield client
