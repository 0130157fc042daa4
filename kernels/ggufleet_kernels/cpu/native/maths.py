"""Functions of vectors of floats, written out so that no library can round them its own way."""

import math

from ggufleet_kernels.cpu.native.ir import F32, I32, Value, Variable

# Floats near this are one apart, so adding it leaves the nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23
_LN2_HIGH = 0.693359375  # has few enough bits that its product with an exponent is exact


def nearest(x: Value) -> Value:
    """Rounds to the nearest integers, with ties to even. It is valid below 2**22 in size."""
    return (x + _ROUNDER).view(I32) - x.code.value(_ROUNDER, F32).view(I32)


def max_abs(x: Value) -> Value:
    """Returns `max(abs(x))`, or NaN if there is one, since as an integer NaN exceeds infinity."""
    return (x.view(I32) & 0x7FFFFFFF).fold(Value.at_least).view(F32)


def exp(x: Value) -> Value:
    """Returns exp, but never infinity, and 0 below -64, since subnormal numbers can be slow."""
    x = x.at_most(88)
    exponent = nearest(x * math.log2(math.e))
    whole = exponent.to(F32)
    rest = whole.fma(_LN2_HIGH - math.log(2), whole.fma(-_LN2_HIGH, x))
    series = x.code.value(1 / math.factorial(7), x.type)
    for power in reversed(range(7)):
        series = series.fma(rest, 1 / math.factorial(power))
    return (x < -64).where(x.code.value(0, x.type), series * (exponent + 127 << 23).view(F32))


def times_sigmoid(x: Value, logits: Value) -> Value:
    """`x * sigmoid(logits)`"""
    return x / (exp(logits * -1) + 1)


def exact_gelu(x: Value) -> Value:
    """x times the normal distribution function, whose tail is Abramowitz and Stegun's 7.1.26."""
    minus_size = _minus_abs(x)
    t = x.code.value(1, x.type) / minus_size.fma(-0.3275911 * math.sqrt(0.5), 1)
    series = x.code.value(1.061405429 / 2, x.type)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = series.fma(t, coefficient / 2)
    return minus_size.fma(series * t * exp(x * x * -0.5), x.at_least(0))


def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`, by the series of `log(1 + y) = 2 * atanh(y / (2 + y))` for y up to 1."""
    small = exp(_minus_abs(x))
    ratio = small / (small + 2)
    series = x.code.value(2 / 15, x.type)
    for power in range(13, 0, -2):
        series = series.fma(ratio * ratio, 2 / power)
    return series.fma(ratio, x.at_least(0))


def tanh(x: Value) -> Value:
    """Returns tanh with an absolute error below 2e-7."""
    small = exp(_minus_abs(x) * 2)
    size = (x.code.value(1, x.type) - small) / (small + 1)
    return (x < 0).where(size * -1, size)


def sqrt(x: Value) -> Value:
    return x.code.call("llvm.sqrt.f32", F32, x)


def inverse_rms(values: Value, length: Value, lanes: int, epsilon: Value) -> Value:
    """Returns `1 / sqrt(mean square + epsilon)` of floats that zeros pad to whole vectors."""
    code = values.code
    squares = Variable(code.value(0, F32 * lanes))
    for index in code.range(0, length, lanes):
        x = values.load(F32 * lanes, index)
        squares.set(x.fma(x, squares.get()))
    mean = squares.get().sum() / length.to(F32)
    return code.value(1, F32) / sqrt(mean + epsilon)


def _minus_abs(x: Value) -> Value:
    return (x.view(I32) | 1 << 31).view(F32)
