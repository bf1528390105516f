"""Vector mathematics. Every lane takes the same steps, so a result never depends on its place in a batch."""

import math
import operator
from collections.abc import Callable, Sequence

from pillion.quant.simd.isa import TARGET
from pillion.quant.simd.values import F32, I32, LANES, Value, constant, maximum, minimum, overloaded, select

LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer in the low bits, biased like an exponent
_POWER_SERIES = (
    1.0,
    0.693146978,
    0.240222421,
    0.0555073374,
    0.00967151265,
    0.00132647271,
)  # a minimax fit of 2^x within 0.5 of 0


def zeros(lanes: int = LANES) -> Value:
    return constant(0.0, F32, lanes)


def fma(a: Value, b: Value | float, c: Value | float) -> Value:
    """a * b + c, for a vector `a`."""
    b, c = (
        constant(each, F32, a.lanes)
        if not isinstance(each, Value)
        else each
        if each.lanes
        else each.spread(a.lanes or 1)
        for each in (b, c)
    )
    return TARGET.get().fma(a, b, c)


def absolute(x: Value) -> Value:
    return overloaded("fabs", x)


def square_root(x: Value) -> Value:
    return overloaded("sqrt", x)


def nearest(x: Value) -> Value:
    """The nearest integers, ties to even, for values below 2^22."""
    return (x + 1.5 * 2**23).view(I32) - 0x4B400000


def across(x: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Combines a vector's lanes, halves first."""
    while x.lanes and x.lanes > 1:
        x = combine(x.pick(range(x.lanes // 2)), x.pick(range(x.lanes // 2, x.lanes)))
    return x[0]


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start with the constant term."""
    result = constant(coefficients[-1], F32, x.lanes)
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def _power_of_two(x: Value, floor: float) -> Value:
    """2^x to within 3 parts in 10^7, exactly 1 at 0, and exactly 0 below `floor`."""
    shifted = x + _ROUNDER
    fraction = polynomial(x - (shifted - _ROUNDER), _POWER_SERIES)
    return select(x < floor, 0.0, fraction * (shifted.view(I32) << 23).view(F32))


def exp2(x: Value) -> Value:
    return _power_of_two(select(x > 127.0, 127.0, x), -125.0)


def fading(x: Value) -> Value:
    """2^x for x <= 0, cut off early: products of smaller weights can be subnormal, which is slow."""
    return _power_of_two(x, -60.0)


def exp(x: Value) -> Value:
    return exp2(x * LOG2_E)


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


def silu(x: Value) -> Value:
    return x / (1.0 + exp2(x * -LOG2_E))


def gelu(x: Value) -> Value:
    """The tanh approximation, through (1 + tanh y) / 2 = sigmoid(2 y)."""
    slope = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return x / (1.0 + exp2(x * fma(x * x, 0.044715 * slope, slope)))


def tanh(x: Value) -> Value:
    # Near zero the quotient loses its leading digits, so the series takes over.
    near_zero = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return select(absolute(x) < 0.25, near_zero, 1.0 - 2.0 / (1.0 + exp2(x * (2 * LOG2_E))))


def softplus(x: Value) -> Value:
    """max(x, 0) + ln(1 + e^-|x|), with the logarithm as the series of 2 atanh."""
    small = exp2(absolute(x) * -LOG2_E)
    ratio = small / (small + 2.0)
    return fma(ratio, polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(7)]), maximum(x, 0.0))


def to_half(x: Value) -> Value:
    """Saturates, so that a large value does not poison a cache with infinity."""
    return TARGET.get().to_half(select(absolute(x) > 65504.0, maximum(minimum(x, 65504.0), -65504.0), x))


def from_half(halves: Value) -> Value:
    return TARGET.get().from_half(halves)
