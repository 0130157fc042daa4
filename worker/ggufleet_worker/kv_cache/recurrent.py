"""The cache group of recurrent layers. ggufleet.step.STATE says what a slot holds."""

from dataclasses import dataclass, field

from ggufleet.step import CONV_TAPS, MAX_SNAPSHOTS, NO_SLOT, PAGE_TOKENS, STATE_RING
from ggufleet_worker.kv_cache.block_pool import BlockPool
from ggufleet_worker.kv_cache.group import CachedSequence

# Writing a state costs as much as reading it, and replaying a token far less. So a decoding
# sequence writes its state only when that moves it on by this many tokens.
_SETTLE_EVERY = 4
_RUN_AHEAD = STATE_RING - CONV_TAPS - _SETTLE_EVERY  # uncommitted tokens that the ring has room for
_LEAST_GAIN = 64  # tokens that make a branch worth a snapshot, when nobody announced it


@dataclass(slots=True)
class _State:
    slot: int
    source: int  # `slot`, but before its first run a snapshot that it holds, or NO_SLOT
    position: int  # of the state in `source`
    branches: list[int]  # where it is still to take snapshots, in rising order
    snapshots: dict[bytes, int] = field(default_factory=dict)  # that the step being laid out takes
    borrowed: int = NO_SLOT  # the snapshot that it holds


class RecurrentState:
    """A running sequence has one slot. Free slots keep snapshots for the prefix cache.

    State can be reused only from the very token at which it was saved. So a sequence saves it where
    later requests are likely to branch: at its `branch_points`, or lacking those at the end of its
    prompt, and where it has itself parted from an earlier sequence. See CacheGroup.
    """

    def __init__(self, slots: int, prefix_cache: bool) -> None:
        self.pool = BlockPool(slots)
        self.max_run_ahead: int | None = _RUN_AHEAD
        self._prefix_cache = prefix_cache
        self._states: dict[CachedSequence, _State] = {}

    def longest_hit(self, sequence: CachedSequence, limit: int) -> int:
        lengths = range(limit - limit % PAGE_TOKENS, 0, -PAGE_TOKENS)
        return next((length for length in lengths if sequence.key_at(length) in self.pool), 0)

    def blocks_to_admit(self, sequence: CachedSequence, hit: int, running: int) -> int:
        return 2 - self.pool.count_in_use([sequence.key_at(hit)]) if hit else 1

    def admit(self, sequence: CachedSequence, hit: int, shared: int) -> None:
        source = self.pool.share(sequence.key_at(hit)) if hit else NO_SLOT
        branches = _branches(sequence, hit, shared) if self._prefix_cache else []
        self._states[sequence] = _State(self.pool.take(), source, hit, branches, borrowed=source)

    def extend(self, sequence: CachedSequence, length: int) -> int:
        return sequence.stable + _RUN_AHEAD

    def plan_run(self, sequence: CachedSequence) -> list[int]:
        """The words of a STATE record, for the run that has just brought it to `computed`."""
        state, final = self._states[sequence], sequence.final
        snapshots: list[int] = []
        while state.branches and state.branches[0] <= final:
            key = sequence.key_at(position := state.branches.pop(0))
            if self.pool.free and key not in self.pool:
                slot = state.snapshots[key] = self.pool.take()
                snapshots += position, slot
        due = snapshots or state.source != state.slot or final - state.position >= _SETTLE_EVERY
        settle = final if due else state.position
        record = [state.source, state.position, state.slot, settle, *snapshots]
        state.source, state.position = state.slot, settle
        return record + [NO_SLOT] * (2 * MAX_SNAPSHOTS - len(snapshots))

    def publish(self, sequence: CachedSequence) -> None:
        state = self._states[sequence]
        if state.borrowed not in (NO_SLOT, state.source):
            self.pool.release([state.borrowed])
            state.borrowed = NO_SLOT
        for key, slot in state.snapshots.items():
            self.pool.publish(slot, key)
            self.pool.release([slot])
        state.snapshots.clear()

    def release(self, sequence: CachedSequence) -> None:
        state = self._states.pop(sequence)
        self.pool.release(slot for slot in (state.slot, state.borrowed) if slot != NO_SLOT)

    def forget(self, sequence: CachedSequence) -> None:
        for key in sequence.keys:
            self.pool.forget(key)


def _branches(sequence: CachedSequence, hit: int, shared: int) -> list[int]:
    """Where it should take snapshots. A prompt's last token is never part of a hit."""
    last = sequence.committed - 1
    wanted = [min(point, last) for point in sequence.branch_points or [last]]
    if shared - hit >= _LEAST_GAIN:
        wanted.append(shared)
    aligned = {point - point % PAGE_TOKENS for point in wanted}
    return sorted(point for point in aligned if point > hit)[-MAX_SNAPSHOTS:]
