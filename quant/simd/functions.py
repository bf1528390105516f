"""Vector mathematics. Every lane takes the same steps, so a result never depends on its place in a batch."""

import math
import operator
from collections.abc import Callable, Sequence

from pillion.quant.simd.isa import TARGET
from pillion.quant.simd.values import F32, I32, LANES, Value, constant, maximum, minimum, overloaded, select

LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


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
    return (x + _ROUNDER).view(I32) - 0x4B400000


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


def exp2(x: Value, floor: float = -125.0) -> Value:
    """2^x to within 2 parts in 10^7, exactly 1 at 0, and exactly 0 below `floor`."""
    x = select(x > 127.0, 127.0, x)
    shifted = x + _ROUNDER
    fraction = polynomial(x - (shifted - _ROUNDER), [math.log(2) ** n / math.factorial(n) for n in range(7)])
    return select(x < floor, 0.0, fraction * ((shifted.view(I32) + 127) << 23).view(F32))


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
