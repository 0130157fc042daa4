from tests.coordinator.text.conftest import *  # noqa: F403
