"""The kernels that write and read the KV cache.

A layer's page is [KV head, (K, V)]. Keys are [element, token], so that a vector holds one
element of a whole page and scores need no sum across lanes. Values are [token, element]. In a q8_0
cache, each is followed by its scales in the same order, with 32 elements counting as one.
"""

import math
from dataclasses import dataclass

from ggufleet.step import PAGE_TOKENS
from ggufleet_kernels.backend import KvType
from ggufleet_kernels.cpu.native.ir import F32, I8, I16, I32, I64, Operand, Value, Variable
from ggufleet_kernels.cpu.native.kernel import Task
from ggufleet_kernels.cpu.native.maths import exp, inverse_rms, max_abs, nearest
from ggufleet_kernels.cpu.native.rows import padded
from ggufleet_kernels.reference.kv_cache import KV_BLOCK

_CHUNK = 16 * PAGE_TOKENS  # positions whose scores are held at a time
_SCORES = F32 * PAGE_TOKENS


@dataclass(frozen=True)
class Heads:
    """The shape of a layer's attention."""

    size: int
    count: int
    kv_count: int
    kv_type: KvType
    page_stride: int  # bytes from one of the layer's pages to the next

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.count // self.kv_count

    @property
    def together(self) -> int:
        """How many of a group share each pass over the cache. More would not fit in registers."""
        return max(n for n in range(1, 8) if self.group % n == 0)

    @property
    def keys_bytes(self) -> int:
        """The size of one head's keys in one page, which is that of its values too."""
        elements = PAGE_TOKENS * self.size
        return elements + elements // KV_BLOCK * 2 if self.kv_type == "q8_0" else elements * 2

    def head(self, task: Task, rows: Value, count: int, index: Operand) -> Value:
        """Returns the address of one of the `count` heads in the task's row of activations."""
        return rows + (task.row * padded(count * self.size) + index * self.size) * 4

    def keys(self, cache: Value, page: Value, kv_head: Value) -> Value:
        return cache + page.to(I64) * self.page_stride + kv_head * (2 * self.keys_bytes)

    def scales(self, codes: Value) -> Value:
        return codes + PAGE_TOKENS * self.size


def rotate_and_store(
    task: Task,
    heads: Heads,
    norms: int,
    store: bool,
    *,
    q: Value,
    k: Value,
    v: Value,
    gains: Value,
    epsilons: Value,
    rotations: Value,
    positions: Value,
    tables: Value,
    pages: Value,
    cache: Value,
) -> None:
    """Norms and rotates the queries of one KV head of a row, and if `store`, caches its K and V.

    Of Q, K and V, the first `norms` have a norm in `gains` and `epsilons`.
    """
    code, floats = task.code, F32 * math.gcd(heads.size, KV_BLOCK)
    lanes = range(floats.lanes)

    def prepare(head: Value, which: int) -> None:
        """Norms a head of Q (0), K (1) or V (2) in place, and rotates it unless it is V."""
        normed = which < norms
        if normed:
            factor = inverse_rms(
                head, code.value(heads.size), len(lanes), epsilons.load(F32, which)
            )
        for element in code.range(0, heads.size, len(lanes)):
            x = head.load(floats, element)
            if normed:
                x = x * factor * gains.load(floats, element + which * heads.size)
            if which < 2:
                x = rotate(x, rotations.load(floats, task.row * heads.size + element))
            head.store(x, element)

    for index in code.range(0, heads.group):
        prepare(heads.head(task, q, heads.count, task.part * heads.group + index), 0)
    if not store:
        return
    key, value = (heads.head(task, rows, heads.kv_count, task.part) for rows in (k, v))
    prepare(key, 1)
    if norms > 2:
        prepare(value, 2)

    position = positions.load(I32, task.row).to(I64)
    page = pages.load(I32, tables.load(I32, task.row).to(I64) + position // PAGE_TOKENS)
    token = position % PAGE_TOKENS
    keys = heads.keys(cache, page, task.part)
    values = keys + heads.keys_bytes
    for element in code.range(0, heads.size, len(lanes)):
        stored_key, key_scale = _encode(task, heads, key.load(floats, element))
        stored_value, value_scale = _encode(task, heads, value.load(floats, element))
        for lane in lanes:
            keys.store(stored_key.lane(lane), (element + lane) * PAGE_TOKENS + token)
        values.store(stored_value, token * heads.size + element)
        if key_scale is not None and value_scale is not None:
            heads.scales(keys).store(key_scale, element // KV_BLOCK * PAGE_TOKENS + token)
            heads.scales(values).store(value_scale, (token * heads.size + element) // KV_BLOCK)


def attend(
    task: Task,
    heads: Heads,
    *,
    q: Value,
    scale: Value,
    window: Value,
    sinks: Value,
    positions: Value,
    tables: Value,
    pages: Value,
    cache: Value,
    out: Value,
) -> None:
    """Attends for a few heads of one row, with a running softmax over chunks of positions.

    What the row may not see is never multiplied by zero, since it might be NaN.
    """
    code, together = task.code, range(heads.together)
    floats = F32 * math.gcd(heads.size, PAGE_TOKENS)
    first_head = task.part * heads.together
    queries, mixed = (heads.head(task, rows, heads.count, first_head) for rows in (q, out))
    end = positions.load(I32, task.row).to(I64) + 1
    start = (end - window).at_least(0)
    table = pages + tables.load(I32, task.row).to(I64) * 4

    def keys_at(position: Value) -> Value:
        page = table.load(I32, position // PAGE_TOKENS)
        return heads.keys(cache, page, first_head // heads.group)

    scores = [code.allocate(F32, _CHUNK) for _ in together]
    # A sink is the softmax's first logit, with a weight of 1 so far. One of -inf fades to nothing.
    peaks = [Variable(sinks.load(F32, first_head + h)) for h in together]
    totals = [Variable(code.vector(F32, [1, *[0] * (PAGE_TOKENS - 1)])) for _ in together]
    for element in code.range(0, heads.together * heads.size, floats.lanes):
        mixed.store(code.value(0, floats), element)

    for chunk in code.range(start - start % PAGE_TOKENS, end, _CHUNK):
        length = (end - chunk).at_most(_CHUNK)
        highest = [Variable(code.value(peak.get(), _SCORES)) for peak in peaks]
        for at in code.range(0, length, PAGE_TOKENS):
            upcoming = keys_at((chunk + at + PAGE_TOKENS).at_most(end - 1))
            dots = _score_page(task, heads, queries, keys_at(chunk + at), upcoming)
            position = (chunk + at).to(I32) + code.vector(I32, range(PAGE_TOKENS))
            seen = (position >= start.to(I32)) & (position < end.to(I32))
            for h in together:
                score = seen.where(dots[h] * scale, -math.inf)
                scores[h].store(score, at)
                highest[h].set(highest[h].get().at_least(score))

        fades = []  # the factors that rescale what earlier chunks have added
        for h in together:
            peak = highest[h].get().fold(Value.at_least)
            fades.append(exp(peaks[h].get() - peak))
            peaks[h].set(peak)
            totals[h].set(totals[h].get() * fades[h])
            for at in code.range(0, length, PAGE_TOKENS):
                weights = exp(scores[h].load(_SCORES, at) - peak)
                scores[h].store(weights, at)
                totals[h].set(totals[h].get() + weights)

        for element in code.range(0, heads.size, floats.lanes):
            places = [mixed + (element + h * heads.size) * 4 for h in together]
            sums = [Variable(places[h].load(floats) * fades[h]) for h in together]
            for at in code.range(0, length, PAGE_TOKENS):
                values = keys_at(chunk + at) + heads.keys_bytes
                visible = (start - chunk - at).at_least(0), (length - at).at_most(PAGE_TOKENS)
                for token in code.range(*visible):
                    index = token * heads.size + element
                    value = _decode(task, heads, values, floats.lanes, index, 1, index // KV_BLOCK)
                    for h in together:
                        sums[h].set(value.fma(scores[h].load(F32, at + token), sums[h].get()))
            for h in together:
                places[h].store(sums[h].get())

    for h in together:
        total = totals[h].get().sum()
        for element in code.range(h * heads.size, (h + 1) * heads.size, floats.lanes):
            mixed.store(mixed.load(floats, element) / total, element)


def rotate(x: Value, pairs: Value) -> Value:
    """Rotates each adjacent pair of `x` by its (cosine, sine) in `pairs`."""
    lanes = range(x.type.lanes)
    cosine, sine = pairs.pick(i & ~1 for i in lanes), pairs.pick(i | 1 for i in lanes)
    across = x.pick(i ^ 1 for i in lanes) * x.code.vector(F32, (i % 2 * 2 - 1 for i in lanes))
    return x * cosine + across * sine


def _score_page(
    task: Task, heads: Heads, queries: Value, keys: Value, upcoming: Value
) -> list[Value]:
    """Returns each head's Q.K with a page's tokens, and prefetches the next page's K and V."""
    sums = [Variable(task.code.value(0, _SCORES)) for _ in range(heads.together)]
    for element in task.code.range(0, heads.size):
        (upcoming + element * (2 * heads.keys_bytes // heads.size)).prefetch()
        index, scale_index = element * PAGE_TOKENS, element // KV_BLOCK * PAGE_TOKENS
        key = _decode(task, heads, keys, PAGE_TOKENS, index, PAGE_TOKENS, scale_index)
        for h, total in enumerate(sums):
            total.set(key.fma(queries.load(F32, element + h * heads.size), total.get()))
    return [total.get() for total in sums]


def _encode(task: Task, heads: Heads, x: Value) -> tuple[Value, Value | None]:
    """Returns floats as the cache stores them: fp16, or else int8 and their fp16 scale."""
    if heads.kv_type == "f16":
        return task.instructions.to_fp16(x), None
    scale = task.instructions.to_fp16(max_abs(x) / 127)
    steps = x / task.instructions.from_fp16(scale)
    return nearest(steps.at_least(-127).at_most(127)).to(I8), scale


def _decode(
    task: Task, heads: Heads, stored: Value, lanes: int, index: Value, scales: int, at: Value
) -> Value:
    """Reads `lanes` elements from `index` on. In q8_0, they have `scales` scales from `at` on."""
    if heads.kv_type == "f16":
        return task.instructions.from_fp16(stored.load(I16 * lanes, index))
    scale = task.instructions.from_fp16(heads.scales(stored).load(I16 * scales, at))
    return stored.load(I8 * lanes, index).to(F32) * scale
