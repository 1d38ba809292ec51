"""Operators that make tensors, or only move elements."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from redkiln.compiler.frontends.aten.ops.registry import Expected, operator, supported
from redkiln.compiler.frontends.composites.shapes import pieces, squeezed, tiled, unsqueezed
from redkiln.compiler.graph import Node, positions
from redkiln.compiler.graph import build as b
from redkiln.compiler.graph import narrow as narrow_floats
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.compiler.graph.ops.views import with_extent
from redkiln.compiler.graph.updates import update
from redkiln.core import dtypes, symbolic
from redkiln.core.symbolic import Dim, product


@operator("getitem")
def getitem(out: Expected, results: Sequence[Node | None], number: int) -> Node | None:
    return results[number] if number < len(results) else None


@operator("alias", "clone", "_to_copy", "lift_fresh_copy", "convert_element_type", "device_put")
def copied(out: Expected, x: Node, *_: Any) -> Node:
    if x.dtype == out.dtype:
        return x
    supported(out.dtype not in dtypes.NARROW, "rounding to fp8")
    return out.cast(narrow_floats.decode(x))


@operator("copy")
def copy(out: Expected, target: Node, x: b.Operand, non_blocking: bool = False) -> Node:
    x = out.cast(x)
    return b.broadcast_to(squeezed(x, range(max(x.rank - target.rank, 0))), target.shape)


@operator("full", "full_like", "fill")
def full(out: Expected, like: Any, value: b.Operand) -> Node:
    return b.broadcast_to(out.cast(value), out.shape)


@operator("scalar_tensor")
def scalar_tensor(out: Expected, value: b.Operand) -> Node:
    return out.cast(value)


@operator("empty", "empty_strided", "empty_permuted", "new_empty_strided")
def empty(out: Expected, *_: Any) -> Node:
    return b.full(out.graph, out.shape, 0, out.dtype)


@operator("arange.start_step")
def arange(out: Expected, start: b.Operand, end: b.Operand, step: b.Operand = 1) -> Node:
    is_whole = out.dtype in dtypes.INTEGERS or not any(isinstance(n, (float, Node)) for n in (start, step))
    dtype = dtypes.I64 if is_whole else dtypes.F32 if out.dtype in dtypes.HALVES else dtypes.F64
    steps = b.mul(b.iota(out.graph, out.shape, 0, dtype), out.cast(step, dtype))
    return b.add(steps, out.cast(start, dtype))


@operator("hamming_window")
def cosine_window(
    out: Expected, length: Dim, periodic: bool = True, *weights: float, usual: Sequence[float] = (0.54, 0.46)
) -> Node:
    count = b.scalar(out.graph, length - (not periodic), dtypes.working(out.dtype))
    turns = b.div(b.iota(out.graph, out.shape, 0, count.dtype), count)
    terms = (
        b.mul(ew.COS(b.mul(turns, 2 * math.pi * n)), weight * (-1) ** n)
        for n, weight in enumerate((*weights, *usual[len(weights) :]))
    )
    return b.where(b.equal(b.scalar(out.graph, length, dtypes.I64), 1), 1, functools.reduce(b.add, terms))


operator("hann_window")(functools.partial(cosine_window, usual=(0.5, 0.5)))
operator("blackman_window")(functools.partial(cosine_window, usual=(0.42, 0.5, 0.08)))


@operator("view", "unsqueeze", "squeeze", "view_copy", "unsqueeze_copy")
def view(out: Expected, x: Node, *_: Any) -> Node:
    return b.reshape(x, out.shape)


@operator("permute", "permute_copy")
def permute(out: Expected, x: Node, dims: Sequence[int]) -> Node:
    return b.transpose(x, dims) if x.rank else x


@operator("expand")
def expand(out: Expected, x: Node, size: Any, *, implicit: bool = False) -> Node:
    return b.broadcast_to(x, out.shape)


@operator("repeat")
def repeat(out: Expected, x: Node, repeats: Sequence[Dim]) -> Node:
    return b.reshape(tiled(unsqueezed(x, range(len(repeats) - x.rank)), repeats), out.shape)


def _position(x: Node, dim: int, index: Dim | None, default: Dim) -> Dim:
    """As in a Python slice."""
    env, extent = x.graph.env, x.shape[dim]
    if index is None:
        return default
    if env.at_most(0, index):
        return index if env.at_most(index, extent) else extent
    return index + extent if env.at_most(0, index + extent) else 0


@operator("slice")
def sliced(
    out: Expected, x: Node, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: Dim = 1
) -> Node:
    return b.slice_axis(x, dim, _position(x, dim, start, 0), out.shape[dim], *out.numbers([step]))


@operator("narrow_copy")
def narrow(out: Expected, x: Node, dim: int, start: Dim, length: Dim) -> Node:
    return sliced(out, x, dim, start)


@operator("select")
def select(out: Expected, x: Node, dim: int, index: Dim) -> Node:
    return squeezed(b.slice_axis(x, dim, _position(x, dim, index, 0), 1), [dim])


@operator("slice_scatter")
def slice_scatter(
    out: Expected,
    x: Node,
    part: Node,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: Dim = 1,
) -> Node:
    axis, first, part = b.axis_of(dim, x.rank), _position(x, dim, start, 0), out.cast(part)
    (gap,), count, zeros = out.numbers([step - 1]), part.shape[axis], (0,) * x.rank
    if 0 in part.shape:
        return x
    rest = x.shape[axis] - first - count - (count - 1) * gap
    if not gap:
        before, after = b.slice_axis(x, axis, 0, first), b.slice_axis(x, axis, first + count, rest)
        return b.concat([before, part, after], axis)
    low, high, gaps = (with_extent(zeros, axis, n) for n in (first, rest, gap))
    covered = b.full(out.graph, with_extent((1,) * x.rank, axis, count), True, dtypes.BOOL)
    mask, spread = (b.pad(y, low, high, 0, out.numbers(gaps)) for y in (covered, part))
    return b.where(mask, spread, x)


@operator("split_with_sizes")
def split(out: Expected, x: Node, lengths: Sequence[Dim], dim: int = 0) -> list[Node]:
    return pieces(x, dim, lengths)


@operator("cat")
def cat(out: Expected, parts: Sequence[Node], dim: int = 0) -> Node:
    """A vector with no elements goes with any shape."""
    parts = [out.cast(part) for part in parts if part.shape != (0,)]
    return b.concat(parts, dim) if parts else empty(out)


@operator("flip")
def flip(out: Expected, x: Node, dims: Sequence[int]) -> Node:
    return functools.reduce(positions.flip, dims, x) if x.rank else x


@operator("constant_pad_nd")
def pad(out: Expected, x: Node, pads: Sequence[Dim], value: b.Operand = 0) -> Node:
    """`pads` begins with the two ends of the last axis."""
    pads = [*pads, *[0] * (2 * x.rank - len(pads))]
    return b.pad(x, pads[-2::-2], pads[::-2], out.cast(value))


@operator("diagonal")
def diagonal(out: Expected, x: Node, offset: int = 0, first: int = 0, second: int = 1) -> Node:
    index = [b.iota(out.graph, out.shape, axis) for axis in range(x.rank - 1)]
    along = index.pop()
    pair = {b.axis_of(first, x.rank): max(-offset, 0), b.axis_of(second, x.rank): max(offset, 0)}
    for axis in sorted(pair):
        index.insert(axis, b.add(along, pair[axis]))
    return b.gather(x, index)


@operator("unfold")
def unfold(out: Expected, x: Node, dim: int, size: int, step: int) -> Node:
    if not x.rank:
        return b.broadcast_to(x, out.shape)
    *index, tap = (b.iota(out.graph, out.shape, axis) for axis in range(x.rank + 1))
    index[dim] = b.add(b.mul(index[dim], step), tap)
    return b.gather(x, index)


def _in_memory(
    out: Expected, x: Node, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim, order: Sequence[int]
) -> tuple[Node, Node]:
    """The elements of `x`, whose axes lie in memory in this `order`, and the places of a view's among them."""
    shape = [1 if stride == 0 else extent for extent, stride in zip(shape, strides, strict=True)]
    place = b.full(out.graph, shape, offset, dtypes.I64)
    for axis, stride in enumerate(strides):
        place = b.add(place, b.mul(b.iota(out.graph, shape, axis), stride))
    return b.reshape(permute(out, x, order), (symbolic.maximum(product(x.shape), 1),)), place


@operator("from_memory")
def from_memory(
    out: Expected, x: Node, strides: Sequence[Dim], offset: Dim = 0, order: Sequence[int] = (0,)
) -> Node:
    """Ours, not ATen's: the view of `x` with these strides."""
    if 0 in out.shape:
        return empty(out)
    flat, place = _in_memory(out, x, out.shape, strides, offset, order)
    return b.broadcast_to(b.gather(flat, [place]), out.shape)


@operator("to_memory")
def to_memory(
    out: Expected, x: Node, source: Node, strides: Sequence[Dim], offset: Dim, order: Sequence[int]
) -> Node:
    """Likewise: `x` with `source` in that view."""
    if 0 in source.shape:
        return x
    flat, place = _in_memory(out, x, source.shape, strides, offset, order)
    flat = update(flat, [place], out.cast(source))
    return permute(
        out, b.reshape(flat, [x.shape[axis] for axis in order]), [*map(order.index, range(x.rank))]
    )
