import pytest

from tests.coordinator.conftest import Launcher
from tests.coordinator.mock_worker import vocabulary
from tests.coordinator.text.conftest import *  # noqa: F403
from tests.coordinator.thinker import VOCABULARY


@pytest.fixture(scope="package")
def scripted_thinker():
    """A mock worker with the vocabulary of thinker.py, and its coordinator."""
    with Launcher() as launcher:
        worker = launcher.mock(vocabulary=vocabulary(**VOCABULARY))
        yield worker, launcher.coordinator(worker)
