"""Tensors that are made from attributes and shapes."""

import math
from typing import Any

import numpy as np

from redkiln.compiler.frontends.onnx import tensors
from redkiln.compiler.frontends.onnx.registry import operator
from redkiln.compiler.frontends.onnx.scope import Call
from redkiln.compiler.frontends.onnx.tensors import dtype_of
from redkiln.compiler.frontends.values import ValueOrigin, origin
from redkiln.compiler.graph import Node
from redkiln.compiler.graph import build as b
from redkiln.compiler.graph.control import data_dependent_size
from redkiln.compiler.graph.ir import require, uniform_value
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.core import dtypes, symbolic


@operator("Constant")
def constant(
    call: Call,
    *,
    value: tensors.Stored | None = None,
    sparse_value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
) -> Node:
    forms: list[tuple[Any, Any]] = [
        (value, None),
        (sparse_value, None),
        (value_float, dtypes.F32),
        (value_floats, dtypes.F32),
    ]
    forms += [(value_int, dtypes.I64), (value_ints, dtypes.I64)]
    given = [form for form in forms if form[0] is not None]
    require(len(given) == 1, "exactly one of the value attributes must be set")
    stored, dtype = given[0]
    return tensors.constant(call.graph, stored if dtype is None else np.array(stored, dtype))


@operator("ConstantOfShape")
def constant_of_shape(call: Call, shape: Node, *, value: np.ndarray | None = None) -> Node:
    fill = np.float32(0) if value is None else value.reshape(())
    return b.broadcast_to(call.graph.constant(fill), call.shape(shape))


@operator("Range")
def arange(call: Call, start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    first, end, step = (b.widen(b.reshape(x, ())) for x in (start, limit, delta))
    if max(map(origin, (first, end, step))) > ValueOrigin.SHAPES:
        count = data_dependent_size(_steps(first, end, step), typical=64)
    else:
        stride = call.number(step)
        require(stride != 0, "the step of a range cannot be 0")
        if step.dtype in dtypes.INTEGERS or (
            float(stride).is_integer() and all(map(_is_whole, (first, end)))
        ):
            span = call.size(end) - call.size(first)
            count = symbolic.ceildiv(span if stride > 0 else -span, int(abs(stride)))
        else:
            count = math.ceil((call.number(end) - call.number(first)) / stride)
    positions = b.iota(call.graph, [symbolic.maximum(count, 0)], 0, first.dtype)
    return b.convert(b.add(b.mul(positions, step), first), start.dtype)


def _is_whole(x: Node) -> bool:
    while x.op is ew.CONVERT or x.op.repeats:
        x = x.inputs[0]
    value = uniform_value(x)
    return x.dtype in dtypes.INTEGERS or (value is not None and float(value).is_integer())


def _steps(first: Node, end: Node, step: Node) -> Node:
    step = b.check(step, b.not_equal(step, 0), f"node {step.graph.source!r} got a step of 0")
    first, end, step = (
        b.convert(x, dtypes.F64 if x.dtype in dtypes.FLOATS else dtypes.I64) for x in (first, end, step)
    )
    if step.dtype == dtypes.F64:
        return ew.CEIL(b.div(b.sub(end, first), step))
    span = b.where(b.less(step, 0), b.sub(first, end), b.sub(end, first))
    return b.div(b.add(span, b.sub(ew.ABS(step), 1)), ew.ABS(step))


def diagonals(x: Node) -> Node:
    """For each element of the matrices in `x`, its column minus its row."""
    require(x.rank >= 2, "expected matrices", x)
    return b.sub(*(b.iota(x.graph, x.shape[-2:], axis, dtypes.I32) for axis in (1, 0)))


def _diagonal(k: Node) -> Node:
    """In 32 bits, of which a vector compares twice as many. Those beyond them lie outside any matrix alike."""
    return b.convert(b.maximum(b.minimum(k, 2**31 - 1), -(2**31)), dtypes.I32)


@operator("EyeLike")
def eye_like(call: Call, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    is_on = b.equal(diagonals(x), _diagonal(x.graph.constant(k, dtypes.I64)))
    return b.convert(is_on, x.dtype if dtype is None else dtype_of(dtype))


@operator("Trilu")
def trilu(call: Call, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    edge = 0 if k is None else _diagonal(b.reshape(k, ()))
    return b.where(b.less_equal(edge, diagonals(x)) if upper else b.less_equal(diagonals(x), edge), x, 0)


@operator("OneHot")
def one_hot(call: Call, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    axis, count = b.axis_of(axis, indices.rank + 1), call.size(depth)
    require(
        call.env.assume_at_most(1, count) and values.shape == (2,), "expected a positive depth and two values"
    )
    index = b.convert(b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:])), dtypes.I64)
    index = b.where(b.less(index, 0), b.add(index, count), index)
    classes = b.iota(call.graph, (count, *(1,) * (indices.rank - axis)))
    return b.where(b.equal(index, classes), b.slice_axis(values, 0, 1, 1), b.slice_axis(values, 0, 0, 1))
