"""Gated DeltaNet's recurrence, and the slots of state that ggufleet.step.STATE describes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ggufleet.step import CONV_TAPS, NO_SLOT, STATE_RING
from ggufleet_kernels.reference.elementwise import sigmoid, silu
from ggufleet_kernels.reference.matmul import aligned
from ggufleet_kernels.reference.runs import Run
from ggufleet_kernels.weights import DeltaNet, Floats

_HISTORY = CONV_TAPS - 1
_L2_EPSILON = np.float32(1e-6)


@dataclass(frozen=True)
class StateSlots:
    """One layer's recurrent state.

    Whatever STATE does not promise a slot to hold is NaN, so that a run which reads it shows.
    """

    states: Floats  # [slot, V head, element of k, element of v]
    rings: Floats  # [slot, position % STATE_RING, the outputs of qkv, beta and alpha end to end]


StateCache = Mapping[DeltaNet, StateSlots]


def new_state_cache(layers: Iterable[DeltaNet], slots: int) -> StateCache:
    def unwritten(*shape: int) -> Floats:
        return np.full((slots, *shape), np.nan, np.float32)

    return {
        layer: StateSlots(
            unwritten(layer.heads, layer.head_size, layer.head_size),
            unwritten(STATE_RING, layer.qkv.rows + 2 * layer.heads),
        )
        for layer in layers
    }


def recur(own_inputs: Floats, layer: DeltaNet, run: Run, slots: StateSlots) -> Floats:
    """Returns [row, V head, element] `q @ S` for one run, and updates the slots that it names.

    `own_inputs` has the run's outputs of qkv, beta and alpha, end to end.
    """
    record = run.step.states[run.index]
    source, position, settle = (int(record[name]) for name in ("source", "position", "settle"))
    snapshots = [(at, slot) for at, slot in record["snapshots"].tolist() if slot != NO_SLOT]
    _check(run, record, [at for at, _ in snapshots])

    first = position - _HISTORY  # the position of inputs[0]
    inputs = np.zeros((run.end - first, own_inputs.shape[1]), np.float32)
    inputs[run.start - first :] = own_inputs
    state = aligned(np.zeros(slots.states.shape[1:]))
    if source != NO_SLOT:
        state[...] = slots.states[source]
        earlier = np.arange(max(first, 0), run.start)
        inputs[earlier - first] = slots.rings[source, earlier % STATE_RING]

    # Each is (how many tokens the state has seen, its slot, the end of the inputs in its ring).
    saves = [(settle, int(record["slot"]), run.end), *((at, slot, at) for at, slot in snapshots)]

    def save(seen: int) -> None:
        for at, slot, end in saves:
            if at == seen:
                kept = np.arange(max(at - _HISTORY, 0), end)
                slots.states[slot], slots.rings[slot] = state, np.nan
                slots.rings[slot, kept % STATE_RING] = inputs[kept - first]

    outputs = []
    save(position)
    for q, k, v, strength, decay in zip(*_prepare(inputs, layer), strict=True):
        state *= decay
        state += k.mT * (strength * (v - k @ state))
        outputs.append((q @ state)[:, 0])
        save(position + len(outputs))
    return np.array(outputs[run.start - position :])


def _prepare(inputs: Floats, layer: DeltaNet) -> tuple[Floats, ...]:
    """Returns q, k, v, the update's strength and the decay, each [token, V head, 1, element].

    The first CONV_TAPS - 1 inputs only feed the convolution of those after them.
    """
    count = len(inputs) - _HISTORY
    qkv, beta, alpha = np.split(inputs, [layer.qkv.rows, -layer.heads], axis=1)
    convolved = np.zeros((count, layer.qkv.rows), np.float32)
    for tap in range(CONV_TAPS):
        convolved += layer.conv[:, tap] * qkv[tap : tap + count]
    heads = silu(convolved).reshape(count, -1, 1, layer.head_size)
    q, k, v = np.split(heads, [layer.key_heads, -layer.heads], axis=1)
    q, k = (x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + _L2_EPSILON) for x in (q, k))
    q /= np.sqrt(np.float32(layer.head_size))
    key_head = np.arange(layer.heads) % layer.key_heads
    strength = sigmoid(beta[_HISTORY:])
    decay = np.exp(layer.decay_rate * np.logaddexp(alpha[_HISTORY:] + layer.decay_bias, 0))
    q, k = aligned(q[:, key_head]), aligned(k[:, key_head])
    return q, k, v, strength[..., None, None], decay[..., None, None]


def _check(run: Run, record: np.void, snapshots: list[int]) -> None:
    """The kernels trust a STATE record, so the reference is where a test finds a wrong one."""
    position, settle = record["position"], record["settle"]
    oldest = position if run.end - run.start == 1 else settle
    rules = {
        "without a source, a run starts at 0": record["source"] != NO_SLOT or run.start == 0,
        "a run needs a slot": record["slot"] != NO_SLOT,
        "a run starts at its position or later": 0 <= position <= run.start,
        "a run settles between its position and its end": position <= settle <= run.end,
        "the inputs must fit the ring": run.end - oldest + _HISTORY <= STATE_RING,
        "snapshots lie after the start, up to `settle`": all(
            run.start < at <= settle for at in snapshots
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"{rule}, but positions {run.start} to {run.end} have {record}")
