"""Brings products, convolutions and reductions into the forms that the templates are good at."""

import functools
import math
from collections.abc import Callable

from redkiln.compiler.graph import build
from redkiln.compiler.graph.ir import CONSTANT, INPUT, Graph, Node
from redkiln.compiler.graph.ops.contractions import CONV, DOT
from redkiln.compiler.graph.ops.elementwise import COPY, Elementwise
from redkiln.compiler.graph.ops.reductions import POOL, REDUCE, identity
from redkiln.compiler.graph.ops.views import TRANSPOSE, VIEWS, with_extent
from redkiln.core import dtypes
from redkiln.core.symbolic import minimum, product
from redkiln.core.window import Window

_LARGE_WINDOW = 32  # taps, which threads had better share
_SHORT_SUM, _TINY_SIDE, _MANY_RESULTS = 4, 8, 16384


def simplify_contractions(graph: Graph) -> None:
    # What comes straight from the inputs lies in the caller's layout: no kernel has had a say in it.
    raw: set[Node] = set()
    for node in graph.nodes():
        inline = node.op in VIEWS or isinstance(node.op, Elementwise)
        if node.op in (INPUT, CONSTANT) or (inline and raw.issuperset(node.inputs)):
            raw.add(node)

    def replace(node: Node, new: Callable[[Node], Node]) -> Node | None:
        if node.op in (REDUCE, POOL, DOT, CONV) and any(0 in x.shape for x in node.inputs):
            return build.full(
                graph, node.shape, identity(node.attrs.get("combiner", "add"), node.dtype), node.dtype
            )
        if node.op is DOT and node.inputs[0].shape[-1] == 1:
            return build.mul(*(build.convert(new(x), node.dtype) for x in node.inputs))
        if node.op is DOT and _maps_points(node):
            return _by_elements(node, *map(new, node.inputs))
        if node.op is POOL:
            x = new(node.inputs[0])
            return _as_reduction(node, x) or _axis_by_axis(node, x, node.inputs[0] in raw)
        if node.op is not CONV:
            return None
        x, w = map(new, node.inputs)
        if _outweighs_image(node):
            return None
        is_first = node.inputs[0] in raw and node.attrs["groups"] == 1
        return (is_first and _first_convolution(node, x, w)) or CONV(x, _filters(w, w), **node.attrs)

    graph.rewrite(replace)


def _outweighs_image(node: Node) -> bool:
    """Whether a CPU had better gather each window than copy filters that are an input."""
    w, example = node.inputs[1], node.graph.env.example
    pixels, filters = node.shape[0] * product(node.shape[2:]), w.shape[0] // node.attrs["groups"]
    return node.graph.for_cpu and w.op is INPUT and 4 * example(pixels) <= example(filters)


def _maps_points(node: Node) -> bool:
    """As an affine map does. So short a sum is not worth a CPU's tiles, and elementwise it fuses.

    A GPU would spend a whole block on each of many tiny matrices.
    """
    depth, example = node.inputs[0].shape[-1], node.graph.env.example
    if not isinstance(depth, int) or example(product(node.shape)) < _MANY_RESULTS:
        return False
    is_tiny = depth <= _TINY_SIDE and example(product(node.shape[-2:])) <= _TINY_SIDE**2
    return is_tiny or (node.graph.for_cpu and depth <= _SHORT_SUM)


def _by_elements(node: Node, left: Node, right: Node) -> Node:
    left, right = (build.convert(x, dtypes.accumulator(node.dtype)) for x in (left, right))
    terms = (
        build.mul(build.slice_axis(left, -1, n, 1), build.slice_axis(right, -2, n, 1))
        for n in range(node.graph.env.specialise(left.shape[-1]))
    )
    return build.convert(functools.reduce(build.add, terms), node.dtype)


def _axis_by_axis(node: Node, x: Node, is_raw: bool) -> Node | None:
    """The extreme of a large window is that of its rows' extremes, which neighbouring windows share.

    A CPU also gains where it must gather along a row, since the other axes have then left fewer rows.
    """
    window, example = node.attrs["window"], node.graph.env.example
    axes = [axis for axis in range(x.rank) if window.covers(axis)]
    taps, apart = example(product(window.sizes)), sum(example(window.sizes[axis]) for axis in axes)
    is_extreme = node.attrs["combiner"] in ("maximum", "minimum")
    is_shared = is_extreme and taps >= 4 * apart * math.prod(window.strides)
    is_gathered = node.graph.for_cpu and is_raw and len(axes) > 1 and window.strides[-1] > 2
    if not is_shared and not (is_gathered and (is_extreme or x.dtype == dtypes.accumulator(x.dtype))):
        return None
    for axis in axes:
        passing = Window.of((1,) * x.rank)
        line = Window._make(
            with_extent(plain, axis, own[axis]) for plain, own in zip(passing, window, strict=True)
        )
        x = POOL(x, combiner=node.attrs["combiner"], window=line)
    return x


def _as_reduction(node: Node, x: Node) -> Node | None:
    """A large window that never slides. It may also reach far into the padding, which is then not visited."""
    env, window = node.graph.env, node.attrs["window"]
    if env.example(product(window.sizes)) < _LARGE_WINDOW:
        return None
    axes = [axis for axis in range(x.rank) if window.covers(axis)]
    for axis in axes:
        size, low, count = window.sizes[axis], window.low[axis], node.shape[axis]
        is_plain = isinstance(size, int) and isinstance(low, int) and 0 <= low < size
        slides = env.is_data_dependent(count) or env.example(count) != 1
        if slides or not is_plain or window.dilations[axis] != 1:
            return None
    for axis in axes:
        env.specialise(node.shape[axis])
        x = build.slice_axis(x, axis, 0, minimum(x.shape[axis], window.sizes[axis] - window.low[axis]))
    return build.reshape(build.reduce(x, axes, node.attrs["combiner"]), node.shape)


def _first_convolution(node: Node, x: Node, w: Node) -> Node | None:
    """Copy the input once, so that its channels can be innermost, and fill whole vectors."""
    channels = w.shape[1]
    if product(w.shape[2:]) == 1 or not isinstance(channels, int):
        return None
    step = 4 if channels <= 4 else 8
    if channels % step == 0 and _has_unit_stride(x, 1):
        return None
    extra = -channels % step if (w.op is CONSTANT or _has_taps_innermost(w)) and channels > 1 else 0
    return CONV(
        COPY(build.pad_axis(x, 1, 0, extra)), _filters(w, build.pad_axis(w, 1, 0, extra)), **node.attrs
    )


def _has_taps_innermost(w: Node) -> bool:
    return w.rank > 2 and product(w.shape[2:]) != 1 and _has_unit_stride(w, w.rank - 1)


def _filters(w: Node, padded: Node) -> Node:
    """Filters that are inputs cannot be packed at load. Kernels read them by channels, so each run copies them."""
    return COPY(padded) if _has_taps_innermost(w) else padded


def _has_unit_stride(x: Node, axis: int) -> bool:
    if x.op is TRANSPOSE:
        return _has_unit_stride(x.inputs[0], x.attrs["axes"][axis])
    strides = x.graph.port_strides.get(x.attrs["name"]) if x.op is INPUT else None
    return x.op is INPUT and (strides[axis] if strides else product(x.shape[axis + 1 :])) == 1
