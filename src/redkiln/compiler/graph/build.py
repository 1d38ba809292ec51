"""NumPy-like builders over the primitives: they broadcast, and take plain numbers and negative axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from redkiln.compiler.graph import limits
from redkiln.compiler.graph.ir import CONSTANT, IOTA, Graph, Node, Op, ShapeMismatch, known_value, require
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.compiler.graph.ops.contractions import DOT
from redkiln.compiler.graph.ops.indexing import GATHER
from redkiln.compiler.graph.ops.reductions import REDUCE, Combiner
from redkiln.compiler.graph.ops.views import BROADCAST, CONCAT, PAD, RESHAPE, SLICE, TRANSPOSE, with_extent
from redkiln.core import dtypes, symbolic
from redkiln.core.dtypes import DType
from redkiln.core.symbolic import Dim, Expr, Shape, ShapeEnv, product

Operand: TypeAlias = Node | Dim | float


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def scalar(graph: Graph, value: Dim | float, dtype: DType) -> Node:
    if isinstance(value, Expr):
        return convert(graph.sizes(value, dtypes.I64), dtype)
    with np.errstate(over="ignore"):
        return graph.constant(value, dtype)


def full(graph: Graph, shape: Sequence[Dim], value: Dim | float, dtype: DType) -> Node:
    return broadcast_to(scalar(graph, value, dtype), shape)


def iota(graph: Graph, shape: Sequence[Dim], axis: int = 0, dtype: DType = dtypes.I64) -> Node:
    line = with_extent((1,) * len(shape), axis, shape[axis])
    if shape[axis] == 1:
        return full(graph, shape, 0, dtype)
    if dtype == dtypes.I32:
        limits.require_positions(graph.env, shape[axis])
    positions = graph.add(IOTA, (), {"dtype": dtypes.I64, "shape": line, "axis": axis})
    return broadcast_to(convert(positions, dtype), shape)


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    return RESHAPE(x, shape=tuple(shape))


def transpose(x: Node, axes: Sequence[int]) -> Node:
    return TRANSPOSE(x, axes=tuple(axis_of(axis, x.rank) for axis in axes))


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = list(range(x.rank))
    axes.insert(axis_of(destination, x.rank), axes.pop(axis_of(source, x.rank)))
    return transpose(x, axes)


def swapped(x: Node) -> Node:
    return move_axis(x, -1, -2)


def flat(x: Node) -> Node:
    return reshape(x, (product(x.shape),))


def joint_shape(env: ShapeEnv, *shapes: Sequence[Dim]) -> Shape:
    """The shape that `shapes` broadcast to."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            both = result[axis], extent
            result[axis] = _joint_extent(env, *both)
            if not all(_stretches_to(env, n, result[axis]) for n in both):
                raise ShapeMismatch(f"cannot broadcast {[list(s) for s in shapes]} together")
    return tuple(result)


def _joint_extent(env: ShapeEnv, a: Dim, b: Dim) -> Dim:
    if a == 1 or b in (1, a):
        return b if a == 1 else a
    if not env.is_data_dependent(a, b):
        return a if env.equal(a, b) or env.equal(b, 1) else b
    # One that is not 1 is the result, and one that is known before the run is the better name for it.
    for own, other in (a, b), (b, a):
        if not env.is_data_dependent(own):
            return other if env.equal(own, 1) else own
    if env.is_assumed_equal(a, b):
        return a
    return next((n for n in (a, b) if not symbolic.may_equal(n, 1)), symbolic.broadcast(a, b))


def _stretches_to(env: ShapeEnv, have: Dim, want: Dim) -> bool:
    if have in (1, want):
        return True
    if _run_decides_if_stretched(env, have, want):
        return env.assume_equal((have - 1) * (have - want), 0)
    return _is_one(env, have, want) or env.assume_equal(have, want)


def _run_decides_if_stretched(env: ShapeEnv, have: Dim, want: Dim) -> bool:
    return (
        env.is_data_dependent(have) and symbolic.may_equal(have, 1) and not env.is_assumed_equal(have, want)
    )


def _is_one(env: ShapeEnv, have: Dim, want: Dim) -> bool:
    """Equal extents need no answer, which spares the plan a guard."""
    return have == 1 or (not env.equal(have, want) and env.equal(have, 1))


def broadcast_to(x: Node, shape: Sequence[Dim]) -> Node:
    shape, env = tuple(shape), x.graph.env
    if x.shape == shape:
        return x
    pairs = list(zip(reversed(x.shape), reversed(shape), strict=False))
    if x.rank > len(shape) or not all(_stretches_to(env, *pair) for pair in pairs):
        raise ShapeMismatch(f"cannot broadcast to {list(shape)}; got {x}")
    narrow: list[Dim] = [1] * len(shape)
    for back, (have, want) in enumerate(pairs, 1):
        if _run_decides_if_stretched(env, have, want):  # Whether it is 1 or not, a clamped index serves.
            x = take(x, iota(x.graph, [want]), -back)
        narrow[-back] = 1 if _is_one(env, x.shape[-back], want) else x.shape[-back]
    return BROADCAST(reshape(x, narrow), shape=shape)


def slice_axis(x: Node, axis: int, start: Dim, length: Dim, step: int = 1) -> Node:
    """`length` elements from `start` on, all of which must exist."""
    axis = axis_of(axis, x.rank)
    starts, steps = with_extent((0,) * x.rank, axis, start), with_extent((1,) * x.rank, axis, step)
    return SLICE(x, starts=starts, steps=steps, shape=with_extent(x.shape, axis, length))


def pad(
    x: Node, low: Sequence[Dim], high: Sequence[Dim], fill: Operand = 0, interior: Sequence[int] = ()
) -> Node:
    fill = fill if isinstance(fill, Node) else scalar(x.graph, fill, x.dtype)
    return PAD(x, fill, low=tuple(low), high=tuple(high), interior=tuple(interior) or (0,) * x.rank)


def pad_axis(x: Node, axis: int, low: Dim, high: Dim, fill: Operand = 0) -> Node:
    axis, zeros = axis_of(axis, x.rank), (0,) * x.rank
    return pad(x, with_extent(zeros, axis, low), with_extent(zeros, axis, high), fill)


def concat(parts: Sequence[Node], axis: int) -> Node:
    return CONCAT(*parts, axis=axis_of(axis, parts[0].rank))


def _aligned(operands: Sequence[Operand], like: Node) -> list[Node]:
    nodes = [x if isinstance(x, Node) else scalar(like.graph, x, like.dtype) for x in operands]
    shape = joint_shape(like.graph.env, *(x.shape for x in nodes))
    return [broadcast_to(x, shape) for x in nodes]


def apply(op: Op, *operands: Operand) -> Node:
    """An elementwise op. A number takes the type of the other operands."""
    return op(*_aligned(operands, next(x for x in operands if isinstance(x, Node))))


add, sub, mul, div = (partial(apply, op) for op in (ew.ADD, ew.SUB, ew.MUL, ew.DIV))
minimum, maximum = partial(apply, ew.MINIMUM), partial(apply, ew.MAXIMUM)
equal, less, less_equal = (partial(apply, op) for op in (ew.EQUAL, ew.LESS, ew.LESS_EQUAL))


def not_equal(a: Operand, b: Operand) -> Node:
    return ew.NOT(equal(a, b))


def within(index: Node, extent: Dim) -> Node:
    return ew.AND(less_equal(0, index), less(index, extent))


def where(condition: Node, a: Operand, b: Operand) -> Node:
    like = a if isinstance(a, Node) else b
    assert isinstance(like, Node), "one of the choices must be a node, to give the type"
    return ew.WHERE(*_aligned((condition, a, b), like))


def convert(x: Node, dtype: DType) -> Node:
    # Folding would write a broadcast out, even for the same type.
    return x if x.dtype == dtype else ew.CONVERT(x, dtype=dtype)


def widen(x: Node) -> Node:
    """16-bit floats as fp32, for a formula whose inner values may not fit them. It costs nothing."""
    return convert(x, dtypes.working(x.dtype))


def check(x: Node, valid: Node, message: str) -> Node:
    """`x`, but a run that gets here fails with `message` unless all of `valid` is true."""
    if (known := known_value(valid)) is not None and known.all():
        return x
    if x.graph.condition is not None:
        valid = apply(ew.OR, valid, ew.NOT(x.graph.condition))
    # Each layer of a decoder checks the same positions. If they shared no check, they would share no work.
    operands = tuple(_aligned((x, valid), x))
    if operands not in x.graph.checks:
        x.graph.checks[operands] = ew.CHECK(*operands, message=message)
    return x.graph.checks[operands]


def gather(x: Node, indices: Sequence[Operand]) -> Node:
    """`x[indices[0], indices[1], ...]`, with the indices broadcast together and clamped."""
    graph, positions = x.graph, _aligned(indices, x.graph.constant(0, dtypes.I64))
    shape = positions[0].shape if positions else ()
    if 0 in x.shape and (graph.condition is not None or graph.env.is_data_dependent(*shape)):
        # It is valid for as long as no run gets here with an index.
        is_empty = equal(graph.sizes(product(shape), dtypes.I64), 0)
        return check(
            full(graph, shape, 0, x.dtype), is_empty, f"node {graph.source!r} has nothing to gather from"
        )
    for axis, (index, extent) in enumerate(zip(positions, x.shape, strict=False)):
        # A kernel clamps an index in its own type, which has to hold the end of the axis.
        if index.dtype.itemsize < 8 and not graph.env.at_most(extent, limits.MOST_POSITIONS):
            positions[axis] = convert(index, dtypes.I64)
    return GATHER(x, *positions)


def take(x: Node, index: Node, axis: int) -> Node:
    """NumPy's `take`, with the index clamped."""
    axis, env = axis_of(axis, x.rank), x.graph.env
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    known = known_value(index)
    position = known.item() if known is not None and known.size == 1 else -1
    if env.at_most(0, position) and env.at_most(position + 1, x.shape[axis]):
        return reshape(slice_axis(x, axis, position, 1), shape)
    is_few_numbers = known is not None and known.dtype != object and known.size <= 64
    if known is not None and is_few_numbers and (table := known_value(x)) is not None:
        values: Any = np.take(table, known.astype(np.int64), axis, mode="clip")
        return x.graph.sizes(values, x.dtype) if table.dtype == object else x.graph.constant(values, x.dtype)
    after = range(axis + index.rank, len(shape))
    spread = reshape(index, (1,) * axis + index.shape + (1,) * len(after))
    positions = [iota(x.graph, shape, other) for other in (*range(axis), *after)]
    return gather(x, [*positions[:axis], spread, *positions[axis:]])


def reduce(x: Node, axes: Sequence[int], combiner: Combiner = "add") -> Node:
    """The reduced axes stay, with extent 1."""
    return REDUCE(x, axes=tuple(sorted({axis_of(axis, x.rank) for axis in axes})), combiner=combiner)


def mean(x: Node, axes: Sequence[int]) -> Node:
    count = product(x.shape[axis] for axis in {axis_of(axis, x.rank) for axis in axes})
    return convert(div(reduce(widen(x), axes), count), x.dtype)


def softmax(x: Node, axes: Sequence[int]) -> Node:
    wide = widen(x)
    weights = ew.EXP(sub(wide, reduce(wide, axes, "maximum")))
    return convert(div(weights, reduce(weights, axes)), x.dtype)


def matmul(a: Node, b: Node) -> Node:
    """NumPy's `matmul`."""
    require(a.rank > 0 and b.rank > 0, "cannot multiply scalars as matrices", a, b)
    batch = joint_shape(a.graph.env, a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))
    a = reshape(a, (1, *a.shape)) if a.rank == 1 else a
    b = reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    if a.rank > b.rank == 2 or (b.op is CONSTANT and product(b.shape[:-2]) == 1):
        # One matrix serves the whole batch, so the batch is just more rows.
        return reshape(DOT(reshape(a, (product(a.shape[:-1]), a.shape[-1])), reshape(b, b.shape[-2:])), shape)
    return reshape(DOT(broadcast_to(a, batch + a.shape[-2:]), broadcast_to(b, batch + b.shape[-2:])), shape)
