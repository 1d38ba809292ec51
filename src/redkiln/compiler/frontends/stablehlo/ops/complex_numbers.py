"""Complex tensors. Each is a real one with a last axis of 2, which its type in the module does not show."""

import math

import numpy as np

from redkiln.compiler.frontends.composites.complex_numbers import (
    FORMULAS,
    Pair,
    interleaved,
    multiply,
    parts_of,
)
from redkiln.compiler.frontends.stablehlo.ops.calls import AMONG_GROUPS
from redkiln.compiler.frontends.stablehlo.ops.reductions import reduce_by_region
from redkiln.compiler.frontends.stablehlo.scope import HloCall, Ints, operation
from redkiln.compiler.graph import Node
from redkiln.compiler.graph import build as b
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.compiler.graph.positions import flip
from redkiln.core.symbolic import product
from redkiln.errors import UnsupportedError

_CARRYING = {
    "func.call",
    "composite",
    "while",
    "case",
    "if",
    "constant",
    "optimization_barrier",
    "sort",
    "collective_permute",
    *AMONG_GROUPS,
}
_LINEAR = {
    "reshape", "transpose", "broadcast_in_dim", "slice", "reverse", "concatenate", "pad", "gather", "select",
    "dynamic_slice", "dynamic_update_slice", "add", "subtract", "negate", "reduce", "reduce_window", "scatter",
}  # fmt: skip
_LINEAR_REGIONS = (("add", "", 0, 1),), (("add", "", 1, 0),), (("subtract", "", 0, 1),), (1,)
_DIRECT = 64  # A longer transform is split into two shorter ones.
_LARGEST_PRIME = 4096


@operation("on complex numbers", "complex", "fft", moves=True)
def on_complex_numbers(call: HloCall, *operands: Node) -> list[Node]:
    op = call.op
    if op.name in _CARRYING or op.name.startswith(("chlo.", "sdy.")) or op.name == "custom_call":
        return call.as_real(*operands)
    pairs = [parts_of(x, kind.is_complex) for x, kind in zip(operands, op.operand_types, strict=True)]
    result: Pair | Node
    if op.name in _LINEAR and all(region.results() in _LINEAR_REGIONS for region in op.regions):
        kinds = list(zip(pairs, op.operand_types, strict=True))
        with call.importer.one_part():
            result = Pair(*(call.as_real(*(z[part * t.is_complex] for z, t in kinds))[0] for part in (0, 1)))
    elif op.name == "scatter" and all(kind.is_complex for kind in op.types):
        return call.as_real(*operands)
    elif op.name == "reduce":
        return reduce_by_region(call, operands, op.attrs["dimensions"])
    elif op.name in ("dot_general", "convolution"):
        result = multiply(pairs[0], pairs[1], lambda x, y: call.as_real(x, y)[0])
    elif op.name == "compare" and op.attrs["comparison_direction"] in ("EQ", "NE"):
        same = b.apply(ew.AND, *map(b.equal, *pairs))
        result = same if op.attrs["comparison_direction"] == "EQ" else ew.NOT(same)
    elif op.name == "convert" and call.dtype.kind == "b":
        result = ew.OR(*pairs[0].each(b.convert, call.dtype))
    elif op.name == "iota":
        result = parts_of(b.convert(call.as_real()[0], call.dtype), False)
    elif op.name == "fft":
        result = _fft(pairs[0], op.attrs["fft_type"], op.attrs["fft_length"])
    elif op.name in FORMULAS:
        result = FORMULAS[op.name](*pairs)
    else:
        raise UnsupportedError("redkiln has this operation only for real numbers")
    if not op.types[0].is_complex:
        return [result.real if isinstance(result, Pair) else result]
    assert isinstance(result, Pair)
    shape = b.joint_shape(call.graph.env, result.real.shape, result.imag.shape, call.shape)
    return [interleaved(result.each(b.convert, call.dtype).each(b.broadcast_to, shape))]


def _fft(z: Pair, kind: str, lengths: Ints) -> Pair:
    if 0 in z.real.shape:
        return Pair(*(b.scalar(z.real.graph, 0, z.real.dtype),) * 2)
    sign = 1 if kind.startswith("I") else -1
    for axis in range(-len(lengths), 0):
        if axis == -1 and kind == "IRFFT":  # The upper half mirrors the lower.
            upper = z.each(b.slice_axis, -1, 1, (lengths[-1] - 1) // 2).each(flip, -1)
            z = Pair(b.concat([z.real, upper.real], -1), b.concat([z.imag, ew.NEG(upper.imag)], -1))
        z = _transform(z.each(b.move_axis, axis, -1), lengths[axis], sign).each(b.move_axis, -1, axis)
    if kind == "RFFT":
        return z.each(b.slice_axis, -1, 0, lengths[-1] // 2 + 1)
    return z.each(b.div, product(lengths)) if sign > 0 else z


def _transform(z: Pair, length: int, sign: int) -> Pair:
    """Cooley and Tukey's method along the last axis, with matrix products for the short transforms."""

    def roots(rows: int, columns: int) -> Pair:
        angles = np.outer(np.arange(rows), np.arange(columns)) % length * (sign * 2 * math.pi / length)
        return Pair(*(z.real.graph.constant(part(angles), z.real.dtype) for part in (np.cos, np.sin)))

    inner = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _DIRECT or inner == 1:
        if length > _LARGEST_PRIME:
            raise UnsupportedError(f"its length has the large prime factor {length}. Pad it to a rounder one")
        return multiply(z, roots(length, length), b.matmul)
    lead, outer = z.real.shape[:-1], length // inner
    columns = _transform(z.each(b.reshape, (*lead, outer, inner)).each(b.move_axis, -1, -2), outer, sign)
    rows = _transform(multiply(columns, roots(inner, outer)).each(b.move_axis, -1, -2), inner, sign)
    return rows.each(b.move_axis, -1, -2).each(b.reshape, (*lead, length))
