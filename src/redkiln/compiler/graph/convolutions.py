"""Convolutions that are compositions of the plain one."""

import functools
from collections.abc import Sequence

from redkiln.compiler.graph import build as b
from redkiln.compiler.graph.ir import INPUT, Node
from redkiln.compiler.graph.ops.contractions import CONV
from redkiln.compiler.graph.ops.elementwise import COPY
from redkiln.compiler.graph.positions import flip
from redkiln.core import dtypes
from redkiln.core.symbolic import Dim, Shape, product
from redkiln.core.window import Window


def transposed_conv(x: Node, w: Node, groups: int, window: Window) -> Node:
    """A plain convolution gives each phase, or position within a stride, its own output channels.

    So no product is spent on the zeros that spreading the input out would insert.
    """
    # Filters that are an input would be rearranged in each run, which takes longer than a small image.
    is_small = x.graph.env.example(x.shape[0] * product(x.shape[2:])) <= x.graph.env.example(
        w.shape[0] // groups
    )
    if product(window.spans) != product(window.sizes) or (x.graph.for_cpu and w.op is INPUT and is_small):
        return _by_products(x, w, groups, window)
    if all(n == 1 for n in x.shape[2:]) and groups == 1:  # Each filter is the whole result of one point.
        y = b.matmul(b.reshape(x, x.shape[:2]), b.reshape(w, (w.shape[0], product(w.shape[1:]))))
        before, after = ((0, 0, *(-n for n in side)) for side in (window.low, window.high))
        return b.pad(b.reshape(y, (x.shape[0], *w.shape[1:])), before, after)
    rank, strides = w.rank - 2, window.strides
    zeros, kernel = (0,) * rank, window.spans
    taps = tuple((size + stride - 1) // stride for size, stride in zip(kernel, strides, strict=True))
    fill = [count * stride - size for count, stride, size in zip(taps, strides, kernel, strict=True)]
    w = b.pad(w, (0, 0, *zeros), (0, 0, *fill))
    inward, outward = w.shape[0] // groups, w.shape[1]
    batch, cells = x.shape[0], tuple(n + count - 1 for n, count in zip(x.shape[2:], taps, strict=True))

    def by_phase(w: Node, axis: int) -> Node:
        """The last phases may have one tap less. A tap of zero would turn an infinity into NaN, so they go alone."""
        if axis == rank:
            return _convolve_phases(x, w, taps, cells)
        at, short = 3 + 2 * axis, x.graph.env.specialise(fill[axis])
        parts = [b.slice_axis(w, at + 1, 0, strides[axis] - short)]
        if short:
            parts.append(
                b.slice_axis(b.slice_axis(w, at + 1, strides[axis] - short, short), at, 0, taps[axis] - 1)
            )
        return b.concat([by_phase(part, axis + 1) for part in parts], 2 + axis)

    y = by_phase(b.reshape(w, (groups, inward, outward, *_interleave(taps, strides))), 0)
    order = _interleave(tuple(range(3 + rank, 3 + 2 * rank)), tuple(range(2, 2 + rank)))
    y = b.transpose(y, (0, 1, 2 + rank, *order))  # type: ignore[arg-type]
    y = b.reshape(
        y, (batch, groups * outward, *(n * stride for n, stride in zip(cells, strides, strict=True)))
    )
    high = tuple(-n - unused for n, unused in zip(window.high, fill, strict=True))
    return b.pad(y, (0, 0, *(-n for n in window.low)), (0, 0, *high))


def _convolve_phases(x: Node, w: Node, most_taps: Shape, cells: Shape) -> Node:
    """[N, groups, *phases, outward, *cells], from [groups, inward, outward] and each axis's taps and phases."""
    (groups, inward, outward), taps, phases = w.shape[:3], w.shape[3::2], w.shape[4::2]
    shape, tap_axes = (x.shape[0], groups, *phases, outward, *cells), range(3, w.rank, 2)
    if 0 in taps:
        is_widened = x.dtype in dtypes.INTEGERS and x.dtype.itemsize < 4
        return b.full(x.graph, shape, 0, dtypes.I32 if is_widened else x.dtype)
    w = functools.reduce(flip, tap_axes, w)
    # Channels are the fastest of the outputs, so that a channels-last result keeps them together.
    w = b.transpose(w, (0, *(axis + 1 for axis in tap_axes), 2, 1, *tap_axes))
    w = b.reshape(w, (groups * product(phases) * outward, inward, *taps))
    window = Window.of(taps, low=tuple(n - 1 for n in taps), high=tuple(n - 1 for n in most_taps))
    return b.reshape(CONV(x, w, groups=groups, window=window), shape)


def _by_products(x: Node, w: Node, groups: int, window: Window) -> Node:
    """It takes the filters as they lie. With dilations, one plain convolution would have mostly taps of zero."""
    (batch, channels, *places), sizes = x.shape, tuple(map(x.graph.env.specialise, window.sizes))
    weights = b.move_axis(b.reshape(w, (groups, channels // groups, product(w.shape[1:]))), 1, 2)
    y = b.matmul(weights, b.reshape(x, (batch, groups, channels // groups, product(places))))
    sides = zip(places, window.strides, window.spans, window.low, window.high, strict=True)
    extents = tuple((n - 1) * stride + span - low - high for n, stride, span, low, high in sides)
    taps = b.reshape(y, (batch, groups * w.shape[1], *sizes, *places))
    return b.convert(overlap_add(taps, window, extents), y.dtype)


def overlap_add(x: Node, window: Window, extents: Shape) -> Node:
    """Adds each element of [N, C, *taps, *places] to the one of [N, C, *extents] which that tap sees there."""
    x = b.widen(x)
    for axis, (stride, dilation, low) in enumerate(
        zip(window.strides, window.dilations, window.low, strict=True)
    ):
        size, at = x.graph.env.specialise(x.shape[2]), x.rank - len(extents) + axis
        x, terms = b.move_axis(x, 2, at), []  # Now this axis's taps follow its places.
        together = stride if dilation == 1 else 1  # Neighbouring taps fill the gap between two places.
        for first in range(0, size, together):
            part = _fit(b.slice_axis(x, at, first, min(together, size - first)), at, 0, together)
            line = b.reshape(part, (*x.shape[: at - 1], x.shape[at - 1] * together, *x.shape[at + 1 :]))
            if together < stride:
                zeros = (0,) * line.rank
                line = b.pad(
                    line, zeros, zeros, 0, [stride - 1 if n == at - 1 else 0 for n in range(line.rank)]
                )
            terms.append(_fit(line, at - 1, first * dilation - low, extents[axis]))
        x = functools.reduce(b.add, terms)
        if x.graph.for_cpu and len(terms) > 1 and window.strides[-1] > 1 and axis == len(extents) - 2:
            x = COPY(x)  # Spreading a row out is dear, so it is done once for all the taps of other axes.
    return x


def _fit(x: Node, axis: int, start: Dim, extent: Dim) -> Node:
    return b.pad_axis(x, axis, start, extent - start - x.shape[axis])


def spread_conv(x: Node, w: Node, groups: int, spread: Sequence[int], window: Window) -> Node:
    """A convolution of `x` with `spread - 1` zeros between neighbours, as the gradient of a strided one is."""
    zeros = (0,) * x.rank
    if any(n > 1 for n in spread) and all(n == 1 for n in window.strides):
        filters, kernel = w.shape[0] // groups, w.shape[2:]
        swapped = b.move_axis(b.reshape(w, (groups, filters, *w.shape[1:])), 1, 2)
        w = functools.reduce(
            flip, range(2, w.rank), b.reshape(swapped, (groups * w.shape[1], filters, *kernel))
        )
        low, high = (
            [span - 1 - pad for span, pad in zip(window.spans, side, strict=True)]
            for side in (window.low, window.high)
        )
        return transposed_conv(x, w, groups, Window.of(kernel, spread, window.dilations, low, high))
    return CONV(b.pad(x, zeros, zeros, 0, (0, 0, *(n - 1 for n in spread))), w, groups=groups, window=window)


def _interleave(first: Shape, second: Shape) -> Shape:
    return tuple(n for pair in zip(first, second, strict=True) for n in pair)
