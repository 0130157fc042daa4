"""Stored responses, in both stores: between coordinators, and between releases."""

from tests.coordinator.api.wire import RESPONSES, call
from tests.ggufleet.client.fleets import last_prompt
from tests.tiny import IM_END

VERSION_1 = b'\n\x0b\n\x04user\x12\x03Hi!\n\x10\n\tassistant\x12\x03Yo!\x12\x01a\x1a\x0b{"id": "a"}'
"""A StoredResponse as format version 1 writes it. Never write it again."""


def test_any_coordinator_goes_on_from_a_response_of_version_1(launch, store):
    worker = launch.mock()
    worker.say(b"one", IM_END)
    first, second = (launch.coordinator(worker, sessions=store.location) for _ in range(2))
    id = call(first, RESPONSES, {"input": "Hello"})[1]["id"]

    def go_on():
        return call(second, RESPONSES, {"input": "More", "previous_response_id": id})[0]

    assert (go_on(), last_prompt(worker).split()[1::2]) == (200, ["Hello", "one", "More"])
    store.set_entry(f"{id}:", 1, VERSION_1)
    assert (go_on(), last_prompt(worker).split()[1::2]) == (200, ["Hi!", "Yo!", "More"])
    assert call(second, f"{RESPONSES}/{id}", None, "GET") == (200, {"id": "a"})

    store.set_entry(f"{id}:", 0, b"2")
    assert (go_on(), call(second, f"{RESPONSES}/{id}", None, "DELETE")[0]) == (503, 503)
    assert f"{id}:" in store.lists()
