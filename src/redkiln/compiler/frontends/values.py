"""What can be known about a tensor when compiling: its value, or the range of its elements."""

import enum
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from redkiln.compiler.frontends import NeedsValue
from redkiln.compiler.frontends.rounded_sizes import rounded_sizes
from redkiln.compiler.graph import Node
from redkiln.compiler.graph import build as b
from redkiln.compiler.graph.control import data_dependent_size
from redkiln.compiler.graph.evaluate import evaluate
from redkiln.compiler.graph.ir import (
    CONSTANT,
    INPUT,
    IOTA,
    READ_SIZE,
    SIZES,
    ancestors,
    known_value,
    sizes_of,
)
from redkiln.compiler.graph.limits import MOST_POSITIONS
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.compiler.graph.ops import views
from redkiln.compiler.graph.ops.ordering import ARGSORT, SCAN
from redkiln.compiler.graph.ops.reductions import REDUCE
from redkiln.core import dtypes, symbolic
from redkiln.core.symbolic import Dim, Expr, ShapeEnv
from redkiln.core.symbolic.guards import ValueUnknown

_SETTING = 16  # elements: a larger input is data, and a plan for each of its values would be useless
_TYPICAL = 16  # a guess at a size that comes from data
_EXACT = 1 << 24  # float32 holds every integer up to this
_ARITHMETIC = ew.ADD, ew.SUB, ew.MUL, ew.DIV
_FOLLOWED = *views.PLAIN_VIEWS, views.CONCAT, ew.CONVERT, ew.FLOOR, ew.CEIL, *_ARITHMETIC
_MOST_FOLLOWED = 128  # nodes behind one value

Fractions: TypeAlias = list[tuple[Dim, int]] | None


class ValueOrigin(enum.IntEnum):
    """What decides a value, from what needs the fewest plans to fix it to what no plan can fix."""

    SHAPES = enum.auto()  # and constants
    SWITCHES = enum.auto()  # single bools that are fed
    SETTINGS = enum.auto()  # a few fed integers
    FEW_NUMBERS = (
        enum.auto()
    )  # fed floats or counters, or a summary such as a sum, which many feeds have in common
    DATA = enum.auto()


def origin(node: Node) -> ValueOrigin:
    found, is_summary = ValueOrigin.SHAPES, False
    for x in ancestors([node]):
        is_summary = is_summary or x.op in (REDUCE, SCAN, ARGSORT)
        if x.op in (INPUT, READ_SIZE):
            found = max(found, _own_origin(x))
    return max(found, ValueOrigin.FEW_NUMBERS) if is_summary and found > ValueOrigin.SHAPES else found


def _own_origin(x: Node) -> ValueOrigin:
    count, is_fed = symbolic.product(x.shape), x.graph.inputs.get(x.attrs.get("name", "")) is x
    if not is_fed or x.rank > 1 or x.graph.env.example(count) > _SETTING:
        return ValueOrigin.DATA
    if x.dtype in dtypes.FLOATS or x.attrs["name"] in x.graph.varying:
        return ValueOrigin.FEW_NUMBERS
    return ValueOrigin.SWITCHES if x.dtype == dtypes.BOOL and count == 1 else ValueOrigin.SETTINGS


def fixed_value(node: Node, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """The value of `node`. The plan then requires the sizes and the input values that gave it."""
    graph, known = node.graph, known_value(node)
    if known is not None and known.dtype != object:
        return known
    if origin(node) is ValueOrigin.DATA:
        raise ValueUnknown(
            "an operand that must be known when compiling is computed from the model's data. "
            "Export the model with a constant there."
        )
    for x in ancestors([node]):
        for size in sizes_of(x):
            graph.env.specialise(size)
        if x.op is INPUT:
            name = x.attrs["name"]
            if name not in values:
                raise NeedsValue(name)
            graph.fixed_inputs[name] = np.array(values[name])
    return evaluate([node], graph.fixed_inputs, graph.env.examples)[node]


def as_sizes(node: Node, values: Mapping[str, np.ndarray], signed: bool = False) -> list[Dim]:
    """The elements of `node` as sizes: open where they come from shapes, else data-dependent."""
    if (exact := _fractions(node, {})) is not None:
        return [_whole(node.graph.env, *pair, ew.CONVERT) for pair in exact]
    if node.op is views.RESHAPE or (node.op is views.CONCAT and node.rank == 1):
        return [size for part in node.inputs for size in as_sizes(part, values, signed)]
    if origin(node) <= ValueOrigin.SETTINGS:
        return [int(number) for number in fixed_value(node, values).flat]
    return data_dependent_sizes(node, signed)


def data_dependent_sizes(node: Node, signed: bool = False) -> list[Dim]:
    count = node.graph.env.specialise(symbolic.product(node.shape))
    line = b.reshape(node, (count,))
    if not signed:
        line = b.check(line, b.less_equal(0, line), f"node {node.graph.source!r} got a negative size")
    # Signed ones are clamped: "to the end" is often written as the greatest int64.
    limits = (-MOST_POSITIONS, MOST_POSITIONS) if signed else ()
    return [data_dependent_size(b.slice_axis(line, 0, n, 1), _TYPICAL, *limits) for n in range(count)]


def _fractions(node: Node, seen: dict[Node, Fractions]) -> Fractions:
    """Each element as a numerator and a denominator. Exporters compute sizes in floats: floor(h * 0.5)."""
    if node not in seen and len(seen) < _MOST_FOLLOWED:
        seen[node] = None
        exact = _exact_fractions(node, seen)
        seen[node] = _rounded_fractions(node) if exact is None else exact
    return seen.get(node)


def _rounded_fractions(node: Node) -> Fractions:
    truncates = node.op is ew.CONVERT and node.dtype in (dtypes.I32, dtypes.I64)
    real = node.inputs[0] if truncates else node
    if real.dtype in dtypes.FLOATS and (truncates or node.op in (ew.FLOOR, ew.CEIL, ew.ROUND)):
        sizes = rounded_sizes(real)
        return None if sizes is None else [(size, 1) for size in sizes]
    return None


def _exact_fractions(node: Node, seen: dict[Node, Fractions]) -> Fractions:
    known, env = known_value(node), node.graph.env
    if known is not None:
        if node.dtype not in dtypes.FLOATS:
            return [(n if isinstance(n, Expr) else int(n), 1) for n in known.flat]
        return (
            [Fraction(float(n)).as_integer_ratio() for n in known.flat] if np.isfinite(known).all() else None
        )
    if not node.is_static or node.dtype not in (dtypes.I32, dtypes.I64, dtypes.F32, dtypes.F64):
        return None
    if node.op not in _FOLLOWED or symbolic.bounds(symbolic.product(node.shape))[1] > _SETTING:
        return None
    operands = []
    for x in node.inputs:
        if (operand := _fractions(x, seen)) is None:
            return None
        operands.append(operand)
    if node.op in (*views.PLAIN_VIEWS, views.CONCAT):
        if sizes_of(node):
            return None
        pairs = zip(operands, node.inputs, strict=True)
        arrays = (np.fromiter(flat, object).reshape([env.example(n) for n in x.shape]) for flat, x in pairs)
        return list(node.op.evaluate(*arrays, **node.attrs).flat)
    results = [_compute(env, node, *pairs) for pairs in zip(*operands, strict=True)]
    return None if None in results else results


def _compute(env: ShapeEnv, node: Node, first: tuple[Dim, int], second: tuple[Dim, int] = (1, 1)) -> Any:
    (p, q), (r, s) = first, second
    # Only a quotient may be inexact, and then only rounding may follow it.
    if node.op in _ARITHMETIC and (q & (q - 1) or s & (s - 1)):
        return None
    if node.op is ew.DIV:
        if not isinstance(r, int) or r <= 0:
            return None
        p, q = p * s, q * r
    elif node.op is ew.MUL:
        p, q = p * r, q * s
    elif node.op in (ew.ADD, ew.SUB):
        p, q = p * s + r * q * (1 if node.op is ew.ADD else -1), q * s
    if q > 1024 or env.is_data_dependent(p):
        return None
    if node.dtype in dtypes.FLOATS and not (env.at_most(p, _EXACT) and env.at_most(-_EXACT, p)):
        return None
    if node.dtype in dtypes.INTEGERS:
        return env.wrapped(_whole(env, p, q, node.op), 8 * node.dtype.itemsize), 1
    return (_whole(env, p, q, node.op), 1) if node.op in (ew.FLOOR, ew.CEIL) else (p, q)


def _whole(env: ShapeEnv, numerator: Dim, denominator: int, op: Any) -> Dim:
    """Rounded as `op` does: down, up, or else towards zero."""
    if denominator == 1:
        return numerator
    down = op is ew.FLOOR or (op is not ew.CEIL and env.at_most(0, numerator))
    return numerator // denominator if down else -(-numerator // denominator)


def value_range(node: Node, depth: int = 8) -> tuple[Dim, Dim] | None:
    """Bounds on the elements of an integer tensor, both included, where they are plain to see."""
    if depth == 0:  # Sums of sums would take time exponential in it.
        return None
    if node.op is CONSTANT:
        value = node.attrs["value"]
        return (int(value.min()), int(value.max())) if value.size else None
    if node.op is IOTA:
        return 0, node.shape[node.attrs["axis"]] - 1
    if node.op is SIZES and len(node.attrs["values"]) == 1:
        return node.attrs["values"][0], node.attrs["values"][0]
    widens = node.op is ew.CONVERT and node.dtype == dtypes.I64 and node.inputs[0].dtype in dtypes.SIGNED
    if widens or node.op in views.PLAIN_VIEWS:
        return value_range(node.inputs[0], depth)
    if node.op in (ew.ADD, ew.SUB) and node.dtype == dtypes.I64:
        a, b = (value_range(x, depth - 1) for x in node.inputs)
        if a and b:
            return (a[0] + b[0], a[1] + b[1]) if node.op is ew.ADD else (a[0] - b[1], a[1] - b[0])
    return None
