"""Reductions over sliding windows: pooling, its gradient, and running totals."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from redkiln.compiler.frontends.composites.pooling import pool
from redkiln.compiler.frontends.stablehlo.ops.contractions import padding_of
from redkiln.compiler.frontends.stablehlo.ops.reductions import (
    Combine,
    combiner_of,
    combining,
    operands_of,
    with_initial,
)
from redkiln.compiler.frontends.stablehlo.scope import HloCall, Ints, operation
from redkiln.compiler.frontends.stablehlo.syntax import Operation
from redkiln.compiler.graph import Node, limits, positions
from redkiln.compiler.graph import build as b
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.compiler.graph.ops.reductions import identity
from redkiln.compiler.graph.ops.views import SLICE, with_extent
from redkiln.core import dtypes
from redkiln.core.symbolic import Dim
from redkiln.core.window import Window
from redkiln.errors import UnsupportedError

_FEW_TAPS = 16
_FEW_WINDOWS = 32


@operation("reduce_window")
def reduce_window(
    call: HloCall,
    *operands: Node,
    window_dimensions: Ints = (),
    window_strides: Ints = (),
    base_dilations: Ints = (),
    window_dilations: Ints = (),
    padding: np.ndarray | None = None,
    running: tuple[int, bool] | None = None,
) -> list[Node]:
    (values, initial), region = operands_of(call, operands), call.op.regions[0]
    if 0 in call.shape or 0 in values[0].shape:
        return initial
    if not call.shape:
        return combining(call, region)(initial, values)
    rank, gaps = len(call.shape), [n - 1 for n in base_dilations]
    window = Window.of(window_dimensions, window_strides, window_dilations, *padding_of(padding, rank))
    if (combiner := combiner_of(region)) is None:
        # As in XLA, the initial value counts once even if it is not neutral, and padding and gaps do not count.
        marked = *values, b.full(call.graph, values[0].shape, True, dtypes.BOOL)
        padded = [b.pad(x, window.low, window.high, 0, gaps) for x in marked]
        first = [b.broadcast_to(x, call.shape) for x in (*initial, call.graph.constant(True))]
        return _slide(_skipping(combining(call, region)), padded, window, call.shape, first)[:-1]
    if running := running or running_axis(call.op):
        return [
            with_initial(positions.scan(values[0], running[0], combiner, running[1]), initial[0], combiner)
        ]
    x = b.pad(values[0], (0,) * rank, (0,) * rank, identity(combiner, values[0].dtype), gaps)
    return [with_initial(pool(x, combiner, window), initial[0], combiner)]


def running_axis(op: Operation) -> tuple[int, bool] | None:
    """JAX spells cumsum and its kin as a window as long as the axis. With the axis comes whether it runs back."""
    kind, attrs = op.operand_types[0], op.attrs
    steps = (
        n for name in ("window_strides", "base_dilations", "window_dilations") for n in attrs.get(name, ())
    )
    if kind.dtype == dtypes.BOOL or any(n != 1 for n in steps):
        return None
    rank = len(kind.shape)
    window = Window.of(attrs["window_dimensions"], (), (), *padding_of(attrs.get("padding"), rank))
    for axis, extent in enumerate(kind.shape):
        sizes, reach = with_extent((1,) * rank, axis, extent), with_extent((0,) * rank, axis, extent - 1)
        if window in (Window.of(sizes, low=reach), Window.of(sizes, high=reach)):
            return axis, window.low != reach
    return None


def _skipping(combine: Combine) -> Combine:
    """For lists that end in a tensor which says where they have an element."""

    def skipping(first: Sequence[Node], second: Sequence[Node]) -> list[Node]:
        (*xs, has_x), (*ys, has_y) = first, second
        triples = zip(xs, ys, combine(xs, ys), strict=True)
        return [*(b.where(has_x, b.where(has_y, both, x), y) for x, y, both in triples), ew.OR(has_x, has_y)]

    return skipping


def _slide(
    combine: Combine, values: Sequence[Node], window: Window, shape: Sequence[Dim], *first: list[Node]
) -> list[Node]:
    """Each window's elements combined in row-major order, after any `first`. `values` are padded already."""
    sizes = [values[0].graph.env.example(size) for size in window.sizes]
    strides, dilations = window.strides, window.dilations
    if math.prod(sizes) <= _FEW_TAPS:
        firsts = (tuple(t * d for t, d in zip(tap, dilations, strict=True)) for tap in np.ndindex(*sizes))
        taps = [[SLICE(x, starts=at, steps=strides, shape=tuple(shape)) for x in values] for at in firsts]
        return functools.reduce(combine, [*first, *taps])
    for axis in reversed(range(len(shape))):
        values = _slide_along(combine, values, axis, sizes[axis], strides[axis], dilations[axis], shape[axis])
    return functools.reduce(combine, [*first, list(values)])


def _slide_along(
    combine: Combine, runs: Sequence[Node], axis: int, size: int, stride: int, dilation: int, count: Dim
) -> list[Node]:
    """Runs of 1, 2, 4, ... elements each come from two of the run before, and some add up to `size`."""
    pieces, done, length = [], 0, 1
    while True:
        if size & length:
            pieces.append([b.slice_axis(x, axis, done * dilation, count, stride) for x in runs])
            done += length
        if done == size:
            return functools.reduce(combine, pieces)
        shift = length * dilation
        room = runs[0].shape[axis] - shift
        runs = combine(*([b.slice_axis(x, axis, start, room) for x in runs] for start in (0, shift)))
        length *= 2


@operation("select_and_scatter")
def select_and_scatter(
    call: HloCall,
    x: Node,
    source: Node,
    initial: Node,
    *,
    window_dimensions: Ints,
    window_strides: Ints = (),
    padding: np.ndarray | None = None,
) -> Node:
    if 0 in x.shape or 0 in source.shape:
        return initial
    (select, scatter), graph, shape = call.op.regions, call.graph, call.shape
    strides, (low, high) = window_strides or (1,) * x.rank, padding_of(padding, x.rank)
    moving = [axis for axis in range(x.rank) if window_dimensions[axis] > 1]
    limits.require_positions(graph.env, math.prod(shape[axis] for axis in moving))
    index = [b.iota(graph, shape, axis, dtypes.I32) for axis in range(x.rank)]
    place = b.full(graph, shape, 0, dtypes.I32)  # It tells the elements of one window apart; -1 is padding.
    for axis in moving:
        place = b.add(b.mul(place, shape[axis]), index[axis])

    def better(first: Sequence[Node], second: Sequence[Node]) -> list[Node]:
        stays = call.run(select, first[0], second[0])[0]
        if max((*low, *high), default=0) > 0:
            stays = ew.OR(b.less(second[1], 0), b.apply(ew.AND, stays, b.less_equal(0, first[1])))
        return [b.where(stays, *pair) for pair in zip(first, second, strict=True)]

    padded = [b.pad(x, low, high), b.pad(place, low, high, -1)]
    counts = source.shape
    chosen = _slide(better, padded, Window.of(window_dimensions, strides), counts)[1]
    result = b.broadcast_to(initial, shape)
    # An element lies in at most this many windows along each axis.
    covering = [-(-size // stride) for size, stride in zip(window_dimensions, strides, strict=True)]
    covering = [
        min(most, n) if isinstance(n, int) else most for most, n in zip(covering, counts, strict=True)
    ]
    if math.prod(covering) > _FEW_WINDOWS:
        if (merge := combiner_of(scatter)) is None:
            raise UnsupportedError("with windows this large, it can only add, multiply or take an extreme")
        found = dict(
            zip(moving, positions.coordinates(chosen, [shape[axis] for axis in moving]), strict=True)
        )
        own = [b.sub(b.mul(b.iota(graph, counts, a, dtypes.I32), strides[a]), low[a]) for a in range(x.rank)]
        return positions.scatter(result, [found.get(a, own[a]) for a in range(x.rank)], source, merge)
    last = [b.div(b.add(i, before), stride) for i, before, stride in zip(index, low, strides, strict=True)]
    for steps in itertools.product(*(reversed(range(n)) for n in covering)):
        window = [b.sub(b.minimum(i, n - 1), back) for i, n, back in zip(last, counts, steps, strict=True)]
        hit = b.equal(b.gather(chosen, window), place)
        for axis, i in enumerate(window):
            if axis not in moving and (strides[axis], low[axis], high[axis]) != (1, 0, 0):
                hit = ew.AND(hit, b.equal(b.mul(i, strides[axis]), b.add(index[axis], low[axis])))
            elif steps[axis]:
                hit = ew.AND(hit, b.less_equal(0, i))
        result = b.where(hit, call.run(scatter, result, b.gather(source, window))[0], result)
    return result
