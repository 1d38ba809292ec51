"""Splits a long sum with few results in two stages: many short sums, and then the sum of those.

Gradients are of this kind, as they sum over the whole batch. One block for each tile of results would
leave most of a GPU idle. This is the graph's only way to split a sum.
Shorter sums are left to the templates, which split them inside one kernel (`split_k`, shared rows).
"""

from redkiln.compiler.graph import build as b
from redkiln.compiler.graph.ir import Node
from redkiln.compiler.graph.ops.contractions import DOT
from redkiln.core import dtypes
from redkiln.core.symbolic import Shape, ceildiv, product

_BLOCKS = 256  # about what it takes to fill a large GPU
_TILE = 64  # rows and columns of a block's results
_LONG_PRODUCT, _SHORTEST_PRODUCT_PART = 8192, 128  # terms
_FEW_ROWS = 2
_MOST_SPLIT_K = 16  # parts, up to which the matmul template does as well
_LONG_SUM, _SHORTEST_SUM_PART = 4096, 32  # terms
_SMALL_SUM = 1 << 16  # elements, which take less time than a second kernel
_FEWEST_SUM_PARTS = 4


def count(extents: Shape) -> int:
    """The product of extents that are all numbers."""
    total = product(extents)
    assert isinstance(total, int)
    return total


def _divisor(number: int, most: int) -> int:
    return next((n for n in range(min(most, number), 1, -1) if number % n == 0), 1)


def product_parts(x: Node, y: Node) -> int:
    """Only in float32, where the parts' sums lose nothing by being stored."""
    depth = count(x.shape[-1:])
    if x.rank != 2 or x.dtype != dtypes.F32 or depth < _LONG_PRODUCT:
        return 1
    few, many = sorted((count(x.shape[:1]), count(y.shape[1:])))
    if x.graph.for_cpu and few <= _FEW_ROWS and many >= _TILE:  # Its threads share the results already.
        return 1
    tiles = count((ceildiv(x.shape[0], _TILE), ceildiv(y.shape[1], _TILE)))
    parts = _divisor(depth, min(2 * _BLOCKS // tiles, depth // _SHORTEST_PRODUCT_PART))
    return parts if parts > _MOST_SPLIT_K else 1


def split_product(x: Node, y: Node) -> Node:
    """`x @ y`, as a batch of shorter products if that pays."""
    if (parts := product_parts(x, y)) == 1:
        return DOT(x, y)
    (rows, depth), columns = x.shape, y.shape[1]
    left = b.move_axis(b.reshape(x, (rows, parts, depth // parts)), 1, 0)
    sums = DOT(left, b.reshape(y, (parts, depth // parts, columns)))
    return b.reshape(b.reduce(sums, [0]), (rows, columns))


def sum_parts(reduction: Node) -> int:
    """For a sum over the batch, such as the gradient of a bias. A block takes whole rows, and there are few."""
    x, results = reduction.inputs[0], count(reduction.shape)
    terms = count(x.shape) // results
    is_long = terms >= _LONG_SUM and count(x.shape) >= _SMALL_SUM
    if 0 not in reduction.attrs["axes"] or not is_long or results > 4 * _BLOCKS:
        return 1
    parts = _divisor(count(x.shape[:1]), min(_BLOCKS, terms // _SHORTEST_SUM_PART))
    return parts if parts >= _FEWEST_SUM_PARTS else 1


def split_sum(node: Node, x: Node) -> Node:
    """The reduction `node`, of `x`."""
    parts, combiner = sum_parts(node), node.attrs["combiner"]
    axes = node.attrs["axes"][1:]
    if parts != x.shape[0]:
        x, axes = b.reshape(x, (parts, x.shape[0] // parts, *x.shape[1:])), (1, *(axis + 1 for axis in axes))
    total = b.reduce(b.reduce(b.widen(x), axes, combiner), [0], combiner)
    return b.reshape(b.convert(total, node.dtype), node.shape)
