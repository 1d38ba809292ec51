"""Takes the mean and the variance of long rows in one pass over memory.

The sums of x and of its squares would lose all digits where the mean is large. So both are taken of x less a guess at
the mean, from a sample. If that is one element in n, the guess's squared error is at most n times the variance.
"""

import math
from collections.abc import Callable

from redkiln.compiler.graph import build as b
from redkiln.compiler.graph.ir import Graph, Node
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.compiler.graph.ops.reductions import REDUCE
from redkiln.compiler.graph.ops.views import BROADCAST
from redkiln.core import dtypes
from redkiln.core.symbolic import ceildiv, product

# Elements of a row, and of all rows. Less stays in a cache, and a second pass costs no more than the sample.
_LONG_ROW, _LARGE = 1 << 15, 1 << 21
_STRIDE = 251  # a prime, so that no common period of the data matches it


def _is_sum(node: Node) -> bool:
    return node.op is REDUCE and node.attrs["combiner"] == "add" and node.dtype == dtypes.F32


def _mean_and_sum(squares: Node) -> tuple[Node, Node] | None:
    """If `squares` is the sum of (x - mean) ** 2 along long rows, where the mean scales the sum of x along those."""
    if not _is_sum(squares) or (term := squares.inputs[0]).op is not ew.MUL or len(set(term.inputs)) != 1:
        return None
    if (centred := term.inputs[0]).op is not ew.SUB or centred.inputs[1].op is not BROADCAST:
        return None
    x, mean, axes = centred.inputs[0], centred.inputs[1].inputs[0], squares.attrs["axes"]
    total = mean.inputs[0] if mean.op in (ew.DIV, ew.MUL) else mean
    if not (_is_sum(total) and total.inputs[0] is x and total.attrs["axes"] == axes):
        return None
    example = x.graph.env.example
    is_long = example(product(x.shape[axis] for axis in axes)) >= _LONG_ROW
    return (mean, total) if is_long and example(product(x.shape)) >= _LARGE and _is_never_empty(x) else None


def _is_never_empty(x: Node) -> bool:
    return not any(map(x.graph.env.is_data_dependent, x.shape))


def merge_variances(graph: Graph) -> None:
    found = {node: match for node in graph.nodes() if (match := _mean_and_sum(node))}
    totals = {total for _, total in found.values()}
    moments: dict[Node, tuple[Node, Node, Node]] = {}  # for each sum: the guess, and the two sums around it

    def replace(node: Node, new: Callable[[Node], Node]) -> Node | None:
        if node not in totals and node not in found:
            return None
        count = product(node.inputs[0].shape[axis] for axis in node.attrs["axes"])
        if node in totals:
            guess, first, _ = moments[node] = _moments(new(node.inputs[0]), node.attrs["axes"])
            return b.add(b.mul(guess, count), first)
        mean, total = found[node]
        guess, first, second = moments[total]
        error = b.sub(new(mean), guess)
        excess = b.mul(error, b.sub(b.add(first, first), b.mul(error, count)))
        return b.apply(ew.MAXIMUM, b.sub(second, excess), 0)

    if found:
        graph.rewrite(replace)


def _moments(x: Node, axes: tuple[int, ...]) -> tuple[Node, Node, Node]:
    axis = max(axes, key=lambda axis: x.graph.env.example(x.shape[axis]))
    guess = b.mean(b.slice_axis(x, axis, 0, ceildiv(x.shape[axis], _STRIDE), _STRIDE), axes)
    guess = b.where(
        b.apply(ew.LESS, ew.ABS(guess), math.inf), guess, 0
    )  # An infinite mean must not become NaN.
    centred = b.sub(x, guess)
    return guess, b.reduce(centred, axes), b.reduce(b.mul(centred, centred), axes)
