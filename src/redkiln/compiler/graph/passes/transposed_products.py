"""Forms that differentiation and einsum leave behind: transposed results, filters as large as images, long sums."""

from collections.abc import Callable
from functools import partial

from redkiln.compiler.graph import build as b
from redkiln.compiler.graph.ir import INPUT, Graph, Node, Users, sizes_of
from redkiln.compiler.graph.ops.contractions import CONV, DOT
from redkiln.compiler.graph.ops.quantised import is_weight
from redkiln.compiler.graph.ops.reductions import REDUCE
from redkiln.compiler.graph.ops.views import RESHAPE, TRANSPOSE, with_extent
from redkiln.compiler.graph.passes.long_sums import count, product_parts, split_product, split_sum, sum_parts
from redkiln.core.symbolic import Dim, product


def straighten_gradients(graph: Graph) -> None:
    users = graph.users()
    ways = {node: way for node in users if (way := _way(node, users))}

    def replace(node: Node, new: Callable[[Node], Node]) -> Node | None:
        return ways[node](*map(new, node.inputs)) if node in ways else None

    if ways:
        graph.rewrite(replace)


def _way(node: Node, users: Users) -> Callable[..., Node] | None:
    if node.op not in (DOT, CONV, REDUCE):
        return None
    if not all(x.is_static and 0 not in x.shape for x in node.inputs) or sizes_of(node):
        return None
    if node.op is REDUCE:
        return partial(split_sum, node) if sum_parts(node) > 1 else None
    if is_weight(node.inputs[1]):  # A weight is packed for the product as it stands.
        return None
    if node.op is CONV:
        slides_little = count(node.inputs[1].shape[2:]) > max(count(node.shape[2:]), 9)
        if not slides_little or node.attrs["groups"] != 1:
            return None
        window, (x, w) = node.attrs["window"], node.inputs
        is_whole = (
            x.shape[2:] == w.shape[2:] and window.spans == window.sizes and not any(window.low + window.high)
        )
        return partial(_as_they_lie if is_whole and x.op is w.op is INPUT else _by_patches, node)
    if _is_used_transposed(node, users):
        return lambda x, y: b.swapped(split_product(b.swapped(y), b.swapped(x)))
    return split_product if product_parts(*node.inputs) > 1 else None


def _is_used_transposed(dot: Node, users: Users) -> bool:
    """Whether its only user makes the last of the rows' axes the innermost."""
    view = dot
    while len(users[view]) == 1 and users[view][0] is not view:
        operand, view = view, users[view][0]
        if view.op is TRANSPOSE:
            inner = view.attrs["axes"][-1]
            return dot.shape[-2] != 1 and product(operand.shape[inner + 1 :]) == dot.shape[-1] != 1
        if view.op is not RESHAPE:
            break
    return False


def _as_they_lie(conv: Node, x: Node, w: Node) -> Node:
    """Each filter covers a whole image, so the order of the terms is free, and can be that of memory."""
    depth = product(w.shape[1:])
    rows, filters = (b.reshape(factor, (factor.shape[0], depth)) for factor in (x, w))
    return b.reshape(split_product(rows, b.swapped(filters)), conv.shape)


def _by_patches(conv: Node, x: Node, w: Node) -> Node:
    """The gradient of a filter is a convolution with the batch for its channels, and an image for its filter.

    As a product with a view of the patches, both factors are read along the images' real channels.
    """
    window, rank, places = conv.attrs["window"], conv.rank - 2, conv.shape[2:]
    x = b.pad(b.move_axis(x, 0, -1), (0, *window.low, 0), (0, *window.high, 0))
    for axis in range(rank):
        steps = window.strides[axis], window.dilations[axis]
        x = _overlapping(x, 1 + 2 * axis, (places[axis], w.shape[2 + axis]), steps)
    patches = b.transpose(x, (*range(1, 2 * rank, 2), 2 * rank + 1, *range(0, 2 * rank + 1, 2)))
    depth = product(w.shape[1:])
    sums = split_product(
        b.reshape(patches, (product(places) * conv.shape[0], depth)),
        b.reshape(b.move_axis(w, 0, -1), (depth, w.shape[0])),
    )
    return b.transpose(b.reshape(sums, (*places, *conv.shape[:2])), (rank, rank + 1, *range(rank)))


def _overlapping(x: Node, axis: int, counts: tuple[Dim, Dim], steps: tuple[int, int]) -> Node:
    """Two axes in place of one: [i, j] is the element at i * steps[0] + j * steps[1].

    Copies of the axis laid end to end, and cut into rows that are a little too long, give just that.
    The index simplifier sees through it, so nothing is copied.
    """
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    row = extent + steps[0]
    copies = -(-counts[0] * row // extent)
    single = b.reshape(x, (*before, 1, extent, *after))
    line = b.reshape(
        b.broadcast_to(single, with_extent(single.shape, axis, copies)), (*before, copies * extent, *after)
    )
    rows = b.reshape(b.slice_axis(line, axis, 0, counts[0] * row), (*before, counts[0], row, *after))
    return b.slice_axis(rows, axis + 1, 0, counts[1], steps[1])
