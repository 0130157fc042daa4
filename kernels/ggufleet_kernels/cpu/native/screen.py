"""The kernel that does ggufleet.sampling.screen_tokens, the slowest part of a proposal in NumPy."""

from ggufleet_kernels.cpu.native.ir import F32, I16, I32, Value, Variable
from ggufleet_kernels.cpu.native.kernel import Task

_LANES = 16


def screen(
    task: Task, *, key: Value, weights: Value, tokens: Value, bound: Value, out: Value
) -> None:
    """Writes to `out` how many of the `tokens` pass, and then their ids."""
    code = task.code
    low, high = key.to(I32), (key >> 32).to(I32)
    count = Variable(code.value(0))

    def passes(first: Value, lanes: int) -> Value:
        ids = first.to(I32) + code.vector(I32, range(lanes))
        halved = _mix32(_mix32(ids ^ low) + high) >> 1  # which makes it positive as a signed word
        return halved.to(F32) * 2 < weights.load(F32 * lanes, first) * bound

    def keep(first: Value, end: Value) -> None:
        for token in code.range(first, end):
            with code.when(passes(token, 1)):
                count.set(count.get() + 1)
                out.store(token.to(I32), count.get())

    whole = tokens - tokens % _LANES
    for first in code.range(0, whole, _LANES):
        with code.when((passes(first, _LANES).view(I16).to(I32) & 0xFFFF) > 0):
            keep(first, first + _LANES)
    keep(whole, tokens)
    out.store(count.get().to(I32))


def _mix32(x: Value) -> Value:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
