"""Taking fp32 and fp64 values apart and together: what the math functions are made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from redkiln.codegen.language.builder import current
from redkiln.codegen.language.values import Operand, Value, constant, unify, where
from redkiln.core.dtypes import F32, F64, FLOATS, I32, I64, DType


class Format(NamedTuple):
    integer: DType
    fraction_bits: int
    bias: int


FORMATS = {F32: Format(I32, 23, 127), F64: Format(I64, 52, 1023)}


def floats(*operands: Operand) -> list[Value]:
    """The operands in one width, and all as fp32 or fp64."""
    return [x if x.dtype in FLOATS else x.to(F32) for x in unify(*operands)]


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, in one instruction where there is one."""
    values = floats(a, b, c)
    return current().pure("fma", values[0].type, *values)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = fma(x, result, coefficient)
    return result


def bits(x: Value) -> Value:
    return x.bitcast(FORMATS[x.dtype].integer)


def copysign(magnitude: Value, sign: Value) -> Value:
    """`magnitude`, which must not be negative, with the sign of `sign`."""
    return (bits(magnitude) | bits(sign) & -1 << 8 * sign.dtype.itemsize - 1).bitcast(sign.dtype)


def clamp(x: Value, low: float | None, high: float) -> Value:
    """It keeps a NaN."""
    x = where(x > high, high, x)
    return x if low is None else where(x < low, low, x)


def nearest(x: Value) -> tuple[Value, Value]:
    """The integer next to a small `x`, as a float and as an integer. Adding a large number rounds it."""
    _, fraction_bits, bias = FORMATS[x.dtype]
    large = 1.5 * 2.0**fraction_bits
    shifted = x + large
    return shifted - large, bits(shifted) - (2 * (bias + fraction_bits) + 1 << fraction_bits - 1)


def power_of_two(exponent: Value, dtype: DType) -> Value:
    """One step beyond the normal numbers it gives 0 or infinity."""
    return (exponent + FORMATS[dtype].bias << FORMATS[dtype].fraction_bits).bitcast(dtype)


def scale(x: Value, exponent: Value) -> Value:
    """x * 2**exponent, in two steps so that the result may be denormal or infinite."""
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def scale_down(x: Value, exponent: int) -> Value:
    """x * 2**-exponent, for x >= 0. An addition rounds a denormal result, and no arithmetic meets it."""
    least, factor = 2.0 ** (1 - FORMATS[x.dtype].bias), 2.0**-exponent
    before, after = (where(x < least / factor, constant(n, x.dtype), 0) for n in (least / factor, least))
    return (bits((x + before) * factor) - bits(after)).bitcast(x.dtype)


def decompose(x: Value) -> tuple[Value, Value]:
    """A positive finite `x` as m * 2**e, with m between sqrt(1/2) and sqrt(2). Both are floats."""
    _, fraction_bits, bias = FORMATS[x.dtype]
    denormal = x < 2.0 ** (1 - bias)
    pattern = bits(where(denormal, x * 2.0**fraction_bits, x))
    exponent = pattern - int((bias - 2 + 2**0.5) * 2**fraction_bits) >> fraction_bits
    mantissa = (pattern - (exponent << fraction_bits)).bitcast(x.dtype)
    return mantissa, (exponent.to(I32) - where(denormal, fraction_bits, 0)).to(x.dtype)


def unpack(x: Value) -> tuple[Value, Value]:
    """The integers m and e with |x| = m * 2**(e - bias - fraction_bits)."""
    fraction_bits, pattern = FORMATS[x.dtype].fraction_bits, bits(abs(x))
    exponent = pattern >> fraction_bits
    exponent = where(exponent == 0, 1, exponent)
    return pattern - (exponent - 1 << fraction_bits), exponent
