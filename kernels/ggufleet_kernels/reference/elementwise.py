"""Norms and activation functions, in float32."""

import math

import numpy as np

from ggufleet_kernels.weights import Activation, Floats, Norm

_SWIGLU_LIMIT = 7
_SWIGLU_SLOPE = 1.702


def normalize(x: Floats, norm: Norm) -> Floats:
    """Applies RMS normalization along the last axis."""
    mean_square = (x * x).mean(axis=-1, keepdims=True)
    normed: Floats = x / np.sqrt(mean_square + np.float32(norm.epsilon)) * norm.gain
    return normed


def times_sigmoid(x: Floats, logits: Floats) -> Floats:
    """`x * sigmoid(logits)`"""
    with np.errstate(over="ignore"):  # dividing by infinity gives the right limit
        gated: Floats = x / (1 + np.exp(-logits))
    return gated


def sigmoid(x: Floats) -> Floats:
    return times_sigmoid(np.ones_like(x), x)


def silu(x: Floats) -> Floats:
    return times_sigmoid(x, x)


def gelu(x: Floats) -> Floats:
    """The tanh form, whose `(1 + tanh(u)) / 2` is the sigmoid of 2u."""
    logits = math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)
    return times_sigmoid(x, logits.astype(np.float32))


def activate(gate: Floats, up: Floats, activation: Activation) -> Floats:
    """Joins the two halves of a gated feed-forward block."""
    if activation == "clamped_swiglu":
        gate = np.minimum(gate, _SWIGLU_LIMIT)
        up = up.clip(-_SWIGLU_LIMIT, _SWIGLU_LIMIT)
        return times_sigmoid(gate, _SWIGLU_SLOPE * gate) * (up + 1)
    return (silu(gate) if activation == "silu" else gelu(gate)) * up
