"""A retried turn may cut its calls' streamed arguments anywhere."""

from itertools import product

import pytest

from ggufleet import ServerError
from ggufleet.client.replay import ReplayFilter
from ggufleet.client.streams import join_pieces
from ggufleet.v1.inference_pb2 import Reply

ARGUMENTS = '{"a":1}'


def pieces(size, arguments=ARGUMENTS):
    for index in range(2):
        yield Reply(tool_calls=[{"index": index, "id": f"c{index}", "name": "f"}])
        for start in range(0, len(arguments), size):
            yield Reply(tool_calls=[{"index": index, "arguments": arguments[start : start + size]}])
    yield Reply(finish={"seed": 1}, choice_probabilities=[{"text": "a", "probability": 1}])


def retried(first, second):
    progress = ReplayFilter()
    read = [progress.news(piece) for piece in first]
    progress.rewind()
    return join_pieces(0, [*read, *(p for p in map(progress.news, second) if p is not None)])


def test_the_reader_gets_each_part_once():
    whole = join_pieces(0, list(pieces(1)))
    for before, after in product((1, 3, 9), repeat=2):
        first = list(pieces(before))
        for cut in range(len(first) + 1):
            assert retried(first[:cut], pieces(after)) == whole
            assert retried(first[:cut], [whole]) == whole


@pytest.mark.parametrize("arguments", ['{"b":1}', '{"a'])
def test_other_arguments_are_an_error(arguments):
    with pytest.raises(ServerError, match="differs from what was already received"):
        retried(list(pieces(9))[:2], pieces(2, arguments))
