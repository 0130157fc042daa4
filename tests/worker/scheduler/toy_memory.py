"""A device's cache that holds each step to the contract of ggufleet.step.

In place of keys, values and state it stores entries, each a hash of a sequence up to one token.
"""

from collections import Counter

from ggufleet.step import CONV_TAPS, NO_SLOT, PAGE_TOKENS, STATE_RING

POISON = 50  # a token whose entry, and every later one, is not finite
DIRT, NOT_FINITE = -1, -2

_chains = {}  # by entry, all those of its sequence so far


def entry(earlier, token):
    """What the cache gets for a token, given the entries of all before it."""
    if token == POISON or NOT_FINITE in earlier:
        return NOT_FINITE
    new = hash((*earlier, token)) >> 8
    _chains[new] = (*earlier, new)
    return new


class ToyMemory:
    def __init__(self, layout):
        self.layout = layout
        self.blocks = [{} for _ in range(layout.blocks)]
        self.states = [(None, DIRT)] * layout.state_slots  # (position, last entry)
        self.rings = [[None] * STATE_RING for _ in range(layout.state_slots)]  # (position, token)

    def compute(self, step, runs):
        """The entries of a step's rows, given each run's tokens."""
        self._readers, self._writers = Counter(), set()
        rows = []
        for index, tokens in enumerate(runs):
            start = int(step.starts[index])
            pasts = [self._read(step, group, index, start) for group in self.layout.groups]
            entries = self._recall(pasts, start)
            for token in tokens:
                entries.append(entry(entries, token))
            for group in self.layout.groups:
                self._write(step, group, index, start, entries)
            if self.layout.state_slots:
                self._recur(step.states[index].tolist(), start, tokens, entries)
            rows += entries[start:]
        assert all(self._readers[memory] == 1 for memory in self._writers), "it is shared"
        return rows

    def _places(self, step, group, index, first, end):
        """The block and the key of each position from `first` to `end`."""
        offset, places = int(step.table_offsets(group.window)[index]), []
        for start in range(first - first % PAGE_TOKENS, end, PAGE_TOKENS):
            at = offset + start // PAGE_TOKENS
            assert at >= 0
            block, page = divmod(int(step.pages[at]), group.pages)
            cells = range(max(first - start, 0), min(end - start, PAGE_TOKENS))
            places += [(block, (group, page, cell)) for cell in cells]
        return places

    def _read(self, step, group, index, start):
        first = max(start - group.window + 1, 0) if group.window else 0
        places = self._places(step, group, index, first, start + int(step.counts[index]))
        self._readers.update({block for block, _ in places})
        return [self.blocks[block].get(key, DIRT) for block, key in places[: start - first]]

    def _write(self, step, group, index, start, entries):
        places = self._places(step, group, index, start, len(entries))
        for (block, key), value in zip(places, entries[start:], strict=True):
            self._writers.add(block)
            owner, _, _ = next(iter(self.blocks[block]), key)
            if owner != group:
                self.blocks[block].clear()  # groups' pages overlap in a block
            self.blocks[block][key] = value

    def _recall(self, pasts, start):
        """The entries before `start`, on which every group's pages must agree."""
        if not start:
            return []
        (last,) = {past[-1] for past in pasts}
        if last == NOT_FINITE:
            return [NOT_FINITE] * start
        chain = list(_chains[last])
        assert len(chain) == start
        assert all(past == chain[-len(past) :] for past in pasts)
        return chain

    def _recur(self, record, start, tokens, entries):
        source, position, slot, settle, snapshots = record
        snapshots = [tuple(pair) for pair in snapshots.tolist() if pair[1] != NO_SLOT]
        end, history = start + len(tokens), CONV_TAPS - 1
        assert position <= min(start, settle) <= settle <= end <= settle - history + STATE_RING
        assert len(tokens) > 1 or end <= position - history + STATE_RING
        assert snapshots == sorted(snapshots)
        assert all(start < at <= settle for at, _ in snapshots)
        written = {slot, *(each for _, each in snapshots)}
        self._readers.update(("slot", each) for each in written | {source})
        self._writers.update(("slot", each) for each in written)

        inputs = dict(enumerate(tokens, start))
        assert (source == NO_SLOT) == (start == 0)
        if source != NO_SLOT:
            for at in range(max(position - history, 0), start):
                found, inputs[at] = self.rings[source][at % STATE_RING]
                assert found == at
                assert entries[at] in (NOT_FINITE, entry(entries[:at], inputs[at]))
            assert self.states[source][0] == position
            assert entries[position - 1] in (NOT_FINITE, self.states[source][1])
        for at, target, kept in [*((at, each, at) for at, each in snapshots), (settle, slot, end)]:
            self.states[target] = at, entries[at - 1]
            for earlier in range(max(at - history, 0), kept):
                self.rings[target][earlier % STATE_RING] = earlier, inputs[earlier]
