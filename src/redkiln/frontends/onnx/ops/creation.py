"""Tensors that are made from attributes and shapes."""

import math

import numpy as np

from redkiln import dtypes, symbolic
from redkiln.frontends.onnx.registry import Call, operator
from redkiln.frontends.onnx.tensors import dtype_of
from redkiln.graph import Node
from redkiln.graph import build as b
from redkiln.graph.ir import require


@operator("Constant")
def constant(
    call: Call,
    *,
    value: np.ndarray | None = None,
    sparse_value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
) -> Node:
    forms = [(value, None), (sparse_value, None), (value_float, dtypes.F32), (value_floats, dtypes.F32)]
    forms += [(value_int, dtypes.I64), (value_ints, dtypes.I64)]
    given = [form for form in forms if form[0] is not None]
    require(len(given) == 1, "exactly one of the value attributes must be set")
    return call.graph.constant(*given[0])


@operator("ConstantOfShape")
def constant_of_shape(call: Call, shape: Node, *, value: np.ndarray | None = None) -> Node:
    fill = np.float32(0) if value is None else value.reshape(())
    return b.broadcast_to(call.graph.constant(fill), call.shape(shape))


@operator("Range")
def arange(call: Call, start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    step = call.number(delta)
    require(step != 0, "the step of a range cannot be 0")
    if start.dtype in dtypes.INTEGERS:
        span = call.size(limit) - call.size(start)
        count = symbolic.ceildiv(span if step > 0 else -span, abs(step))
    else:
        count = math.ceil((float(call.number(limit)) - float(call.number(start))) / float(step))
    first = b.widen(b.reshape(start, ()))
    positions = b.iota(call.graph, [symbolic.maximum(count, 0)], 0, first.dtype)
    return b.convert(b.add(b.mul(positions, step), first), start.dtype)


def diagonals(x: Node) -> Node:
    """For each element of the matrices in `x`, its column minus its row."""
    require(x.rank >= 2, "expected matrices", x)
    return b.sub(b.iota(x.graph, x.shape[-2:], 1), b.iota(x.graph, x.shape[-2:], 0))


@operator("EyeLike")
def eye_like(call: Call, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    return b.convert(b.equal(diagonals(x), k), x.dtype if dtype is None else dtype_of(dtype))


@operator("Trilu")
def trilu(call: Call, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    edge = 0 if k is None else b.reshape(k, ())
    return b.where(b.less_equal(edge, diagonals(x)) if upper else b.less_equal(diagonals(x), edge), x, 0)


@operator("OneHot")
def one_hot(call: Call, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    axis, count = b.axis_of(axis, indices.rank + 1), call.size(depth)
    require(call.env.at_most(1, count) and values.shape == (2,), "expected a positive depth and two values")
    index = b.convert(b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:])), dtypes.I64)
    index = b.where(b.less(index, 0), b.add(index, count), index)
    classes = b.iota(call.graph, (count, *(1,) * (indices.rank - axis)))
    return b.where(b.equal(index, classes), b.slice_axis(values, 0, 1, 1), b.slice_axis(values, 0, 0, 1))
