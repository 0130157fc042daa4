"""An estimate of the room that a worker has left, in sequences and in its KV cache."""

from collections.abc import Iterator
from itertools import islice

from ggufleet.step import PAGE_TOKENS
from ggufleet.v1.worker_pb2 import Status
from ggufleet_coordinator.workers.sequence import TokenSequence


class Occupancy:
    """Starts from the worker's last heartbeat, and adds what has come and gone since.

    A wrong estimate costs time and nothing else, because a worker queues what it cannot hold.
    """

    def __init__(self, capacity: int, status: Status) -> None:
        self.capacity = capacity
        self.starting: dict[TokenSequence, int] = {}
        """The sequences for which this worker has yet to propose a token, with their lengths."""
        self.starting_biases = 0
        """How many logit biases those have, each of which the worker must check."""
        self._sequences: dict[TokenSequence, None] = {}
        self._starting_tokens = 0
        self._used = 0.0
        self._density = 1.0
        """Cache tokens used for each token of a sequence. Shared prefixes and windows lower it."""
        self.report(status)

    def __contains__(self, sequence: TokenSequence) -> bool:
        return sequence in self._sequences

    def newest_first(self) -> Iterator[TokenSequence]:
        return reversed(self._sequences)

    @property
    def idle_slots(self) -> int:
        """How many more sequences could be getting tokens."""
        return max(self.capacity - len(self._sequences) + len(self.starting), 0)

    def has_cache_for(self, sequence: TokenSequence) -> bool:
        return sequence.length + PAGE_TOKENS <= self._free_tokens()

    def fits(self, sequence: TokenSequence) -> bool:
        """Whether the worker could begin `sequence` at once."""
        return len(self._sequences) < self.capacity and self.has_cache_for(sequence)

    @property
    def crowded(self) -> bool:
        """Whether the worker has been given more than it can run at once."""
        return len(self._sequences) > self.capacity or self._free_tokens() < 0

    def add(self, sequence: TokenSequence) -> None:
        self._sequences[sequence] = None
        self.starting[sequence] = sequence.length
        self._starting_tokens += sequence.length
        self.starting_biases += len(sequence.start.logit_bias)

    def begin(self, sequence: TokenSequence) -> None:
        """Call this before the sequence takes its first token from this worker."""
        self._stop_starting(sequence)
        self._used += sequence.length * self._density

    def remove(self, sequence: TokenSequence) -> None:
        del self._sequences[sequence]
        if sequence in self.starting:
            self._stop_starting(sequence)
        else:
            self._used = max(self._used - sequence.length * self._density, 0)

    def report(self, status: Status) -> None:
        lengths = [each.length for each in self.newest_first() if each not in self.starting]
        # A worker that runs out of cache preempts its newest sequences, which then want it back.
        preempted = sum(islice(lengths, max(status.waiting - len(self.starting), 0)))
        if held := sum(lengths) - preempted:
            self._density = min(status.kv_tokens_used / held, 1.0)
        self.kv_tokens = max(status.kv_tokens, 1)
        self._used = status.kv_tokens_used + preempted * self._density

    def _stop_starting(self, sequence: TokenSequence) -> None:
        self._starting_tokens -= self.starting.pop(sequence)
        self.starting_biases -= len(sequence.start.logit_bias)

    def _free_tokens(self) -> float:
        """A worker admits a sequence only if every other can still have its next page."""
        reserved = self._starting_tokens + PAGE_TOKENS * len(self._sequences)
        return self.kv_tokens - self._used - reserved
