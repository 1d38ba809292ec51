"""Builders that change a part of a tensor, at the cost of that part wherever a plan can write in place."""

from collections.abc import Sequence

from redkiln.compiler.graph import build as b
from redkiln.compiler.graph.ir import INPUT, Node
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.compiler.graph.ops.indexing import UPDATE
from redkiln.compiler.graph.ops.views import RESHAPE, TRANSPOSE, with_extent
from redkiln.core import dtypes
from redkiln.core.symbolic import Dim, product

_SMALL = 4096  # elements, which are all rewritten in less time than a launch takes


def is_state(x: Node) -> bool:
    while x.op in (UPDATE, RESHAPE, TRANSPOSE):
        x = x.inputs[0]
    return x.op is INPUT and x.attrs["name"] in x.graph.state


def grows(x: Node, axis: int) -> bool:
    return x.op is INPUT and x.graph.state.get(x.attrs["name"]) == axis


def pays_in_place(x: Node, count: Dim) -> bool:
    """Whether changing `count` elements of `x` deserves a kernel. A pass over all of it fuses with its neighbours."""
    size, count = map(x.graph.env.example, (product(x.shape), count))
    return x.rank > 0 and size >= 2 * count and (size > _SMALL or is_state(x))


def update(x: Node, indices: Sequence[Node], values: Node, appends: bool = False) -> Node:
    """`x` after `x[indices] = values`, for distinct positions. Those outside `x` are skipped."""
    if 0 in values.shape or 0 in x.shape:
        return x
    indices = [b.broadcast_to(b.convert(index, dtypes.I64), values.shape) for index in indices]
    # Exporters turn a cache round to index it, and back again. Only the cache itself can be overwritten.
    if x.op is TRANSPOSE:
        turned = [indices[x.attrs["axes"].index(axis)] for axis in range(x.rank)]
        return TRANSPOSE(update(x.inputs[0], turned, values), **x.attrs)
    if x.op is RESHAPE and [n for n in x.shape if n != 1] == (
        long := [n for n in x.inputs[0].shape if n != 1]
    ):
        kept = [index for index, extent in zip(indices, x.shape, strict=True) if extent != 1]
        for index, extent in zip(indices, x.shape, strict=True):
            if extent == 1 and long:
                kept[0] = b.where(b.equal(index, 0), kept[0], -1)
        if long:
            inner = [x.graph.constant(0) if extent == 1 else kept.pop(0) for extent in x.inputs[0].shape]
            return b.reshape(update(x.inputs[0], inner, values), x.shape)
    return UPDATE(x, *indices, values, appends=appends, merge=None)


def window_indices(values: Node, starts: Sequence[Node | Dim]) -> list[Node]:
    """The starts are added before the broadcast, or folding would give each element a stored position."""
    shapes = (with_extent((1,) * values.rank, axis, extent) for axis, extent in enumerate(values.shape))
    lines = (b.iota(values.graph, shape, axis) for axis, shape in enumerate(shapes))
    moved = (line if start == 0 else b.add(line, start) for line, start in zip(lines, starts, strict=True))
    return [b.broadcast_to(line, values.shape) for line in moved]


def with_window(x: Node, values: Node, starts: Sequence[Node | Dim], wanted: Node | None = None) -> Node:
    """`x` with `values` at `starts`, if `wanted`. An axis that `values` fills must start at 0.

    The int64 starts may vary along the axes that it fills, as those of a batch do.
    """
    starts = [0 if n == m else start for start, n, m in zip(starts, values.shape, x.shape, strict=True)]
    if pays_in_place(x, product(values.shape)):
        indices = window_indices(values, starts)
        if wanted is not None:
            indices[0] = b.where(wanted, indices[0], -1)
        return update(x, indices, values)
    inside = x.graph.constant(True) if wanted is None else wanted
    indices = [b.sub(b.iota(x.graph, x.shape, axis), start) for axis, start in enumerate(starts)]
    for index, size, extent in zip(indices, values.shape, x.shape, strict=True):
        if size != extent:
            inside = b.apply(ew.AND, inside, b.within(index, size))
    return b.where(inside, b.gather(values, indices) if x.rank else values, x)
