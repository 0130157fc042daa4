from tests.ggufleet.client.fleets import *  # noqa: F403
