"""A mixture of experts: routing, and the sum of the chosen experts' results."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.reference.elementwise import activate, times_sigmoid
from ggufleet_kernels.weights import Experts, Floats, Matrix

Matmul = Callable[[Matrix, Floats], Floats]
"""Multiplies each of [vector, column] by a matrix."""


def route(logits: Floats, experts: Experts) -> tuple[NDArray[np.intp], Floats]:
    """Returns each row's experts, from the highest logit down, and their weights."""
    if experts.router_bias is not None:
        logits = logits + experts.router_bias
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : experts.used]
    highest = np.take_along_axis(logits, chosen, axis=1)
    weights = np.exp(highest - highest[:, :1])
    weights /= weights.sum(axis=1, keepdims=True)
    return chosen, weights if experts.scales is None else weights * experts.scales[chosen]


def mix(inputs: Floats, router_inputs: Floats, experts: Experts, matmul: Matmul) -> Floats:
    """Returns [row, width], the weighted sum of each row's experts and of the shared one."""
    chosen, weights = route(matmul(experts.router, router_inputs), experts)
    results = np.empty((*chosen.shape, inputs.shape[1]), np.float32)
    for index in np.unique(chosen).tolist():
        rows, ranks = np.nonzero(chosen == index)
        results[rows, ranks] = _run_expert(inputs[rows], experts, index, matmul)
    total = np.zeros_like(inputs)
    for rank in range(experts.used):
        total += results[:, rank] * weights[:, rank, None]
    if shared := experts.shared:
        gate, up = matmul(shared.gate, inputs), matmul(shared.up, inputs)
        result = matmul(shared.down, activate(gate, up, experts.activation))
        total += times_sigmoid(result, matmul(shared.router, inputs)) if shared.router else result
    return total


def _run_expert(inputs: Floats, experts: Experts, index: int, matmul: Matmul) -> Floats:
    def linear(part: int, vectors: Floats) -> Floats:
        outputs = matmul(_unstack(experts.routed[part], index), vectors)
        return outputs if experts.biases is None else outputs + experts.biases[part][index]

    return linear(2, activate(linear(0, inputs), linear(1, inputs), experts.activation))


def _unstack(stack: Matrix, index: int) -> Matrix:
    height = stack.rows // stack.stack
    rows = slice(index * height, (index + 1) * height)
    return replace(stack, data=stack.read(rows), order=None, stack=1)
