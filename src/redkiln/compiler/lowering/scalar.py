"""Kernel code for each op of `graph.ops.elementwise.TABLE`, with that table's meaning."""

import operator
from collections.abc import Callable, Sequence

from redkiln.codegen.language import Value, constant, function, math, where
from redkiln.codegen.language.values import binary, unify
from redkiln.compiler.templates.sites import fold
from redkiln.core.dtypes import BOOL, FLOATS, SIGNED


def apply(name: str, operands: Sequence[Value], fast: bool = False) -> Value:
    """With `fast`, an fp32 result need only be good enough to be stored as a 16-bit float."""
    if name == "where":
        return where(*operands)
    values = unify(*operands)
    if values[0].dtype in FLOATS and name in _MAY_BE_FAST:
        return _MAY_BE_FAST[name](*values, fast=fast)
    own = _FLOATS if values[0].dtype in FLOATS else _BOOLS if values[0].dtype == BOOL else _INTEGERS
    return (own.get(name) or _ANY_TYPE[name])(*values)


def _never_traps(b: Value) -> bool:
    return b.constant not in (None, 0, -1)


def _safe_divisor(b: Value) -> Value:
    return where((b == 0) | (b == -1) if b.dtype in SIGNED else b == 0, 1, b)


def _divide(a: Value, b: Value) -> Value:
    if _never_traps(b):
        return binary("div", a, b)
    quotient = binary("div", a, _safe_divisor(b))
    quotient = where(b == -1, -a, quotient) if a.dtype in SIGNED else quotient
    return where(b == 0, ~constant(0, a.dtype), quotient)


def _remainder(a: Value, b: Value) -> Value:
    return binary("rem", a, b) if _never_traps(b) else where(b == 0, a, binary("rem", a, _safe_divisor(b)))


@function
def _power(a: Value, b: Value) -> Value:
    """By squaring. It wraps, as multiplication does."""
    result, square, rest = constant(1, a.dtype, a.width), a, b
    if b.constant is not None and b.constant >= 0:
        for bit in reversed(f"{b.constant:b}"):
            result, square = result * square if bit == "1" else result, square * square
        return result
    rest = where(b < 0, b & 1, b)
    while fold(rest, operator.or_) != 0:
        result, square, rest = where(rest & 1 != 0, result * square, result), square * square, rest >> 1
    return where((b < 0) & (abs(a) != 1), 0, result)


def _within_width(amount: Value) -> Value:
    return amount.to(f"u{amount.dtype.itemsize}") < 8 * amount.dtype.itemsize


def _shift(shift: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return where(_within_width(b), shift(a, b & 8 * a.dtype.itemsize - 1), 0)


def _shift_right(a: Value, b: Value) -> Value:
    if a.dtype in SIGNED:
        return a >> where(_within_width(b), b, 8 * a.dtype.itemsize - 1)
    return _shift(operator.rshift, a, b)


Table = dict[str, Callable[..., Value]]

_ANY_TYPE: Table = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg, "abs": abs,
    "minimum": math.minimum, "maximum": math.maximum,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "equal": operator.eq, "less": operator.lt, "less_equal": operator.le,
}  # fmt: skip
_MAY_BE_FAST: Table = {
    "div": math.divide, "pow": math.pow, "sqrt": math.sqrt, "rsqrt": math.rsqrt, "exp": math.exp,
    "sigmoid": math.sigmoid, "tanh": math.tanh, "erf": math.erf,
}  # fmt: skip
_FLOATS: Table = {
    "rem": math.fmod, "floor": math.floor, "ceil": math.ceil, "round": math.round, "expm1": math.expm1,
    "log": math.log, "log1p": math.log1p, "sin": math.sin, "cos": math.cos, "atan2": math.atan2,
    "exp2": math.exp2, "fma": math.fma,
}  # fmt: skip
_INTEGERS: Table = {
    "div": _divide, "rem": _remainder, "pow": _power,
    "shift_left": lambda a, b: _shift(operator.lshift, a, b), "shift_right": _shift_right,
}  # fmt: skip
_BOOLS: Table = {
    "minimum": operator.and_, "maximum": operator.or_,
    "less": lambda a, b: ~a & b, "less_equal": lambda a, b: ~a | b,
}  # fmt: skip
