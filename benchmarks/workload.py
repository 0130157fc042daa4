"""The decoding load that the bare engine and the service are both given, and how it is scored."""

import random
import statistics
from collections.abc import Iterator, Sequence

from ggufleet.errors import GgufleetError
from ggufleet_cli.measure import Arrivals, Case, shared_window

TEMPERATURE = 0.8
TOP_P = 0.95
REPLY_TOKENS = 192
"""This leaves 128 tokens decoded together, after the first of 128 streams' head start."""


def prompts(label: str, count: int, length: int, vocabulary_size: int) -> list[list[int]]:
    """Random token ids that depend on `label`, so that runs share no prefix unless they share it.

    The sampling seed of each is its index.
    """
    rng = random.Random(label)
    return [rng.choices(range(vocabulary_size), k=length) for _ in range(count)]


def runs(case: Case, repeats: int, vocabulary_size: int) -> Iterator[list[list[int]]]:
    """The prompts of a warm-up, and then of each repeat."""
    for run in range(1 + repeats):
        yield prompts(f"{case.name} {run}", case.streams, case.prompt_tokens, vocabulary_size)


def median_rate(results: Sequence[Sequence[Arrivals]], reply_tokens: int) -> float:
    """Tokens a second while all streams ran, given what they received in each of `runs`."""
    rates = []
    for streams in results[1:]:
        seconds, counts = shared_window(streams)
        if min(counts) < reply_tokens / 4:
            raise GgufleetError(
                f"the streams ran together for only {min(counts)} tokens; raise --reply-tokens"
            )
        rates.append(sum(counts) / seconds)
    return statistics.median(rates)
