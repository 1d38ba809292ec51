"""What can be known about a tensor when compiling: its value, or the range of its elements."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from redkiln import dtypes, symbolic
from redkiln.errors import UnsupportedError
from redkiln.frontends import NeedsValue
from redkiln.graph import Node
from redkiln.graph.evaluate import evaluate
from redkiln.graph.ir import CONSTANT, INPUT, IOTA, SIZES, ancestors, known_value
from redkiln.graph.ops import elementwise as ew
from redkiln.graph.ops import views
from redkiln.symbolic import Dim, Expr

_SETTING = 64  # elements: a larger input is data, and a plan for each of its values would be useless
_REARRANGING = views.RESHAPE, views.TRANSPOSE, views.BROADCAST, views.SLICE


def depends_on_data(node: Node) -> bool:
    """Whether only the run can find this value, as opposed to shapes and small inputs deciding it."""
    env = node.graph.env
    return any(
        env.is_late(*_sizes_in(x)) or (x.op is INPUT and env.example(symbolic.product(x.shape)) > _SETTING)
        for x in ancestors([node])
    )


def fixed_value(node: Node, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """The value of `node`. The plan then requires the sizes and the input values that gave it."""
    graph, known = node.graph, known_value(node)
    if known is not None and known.dtype != object:
        return known
    if depends_on_data(node):
        raise UnsupportedError(
            "an operand that must be known when compiling is computed from the model's data. "
            "Export the model with a constant there."
        )
    for x in ancestors([node]):
        for size in _sizes_in(x):
            graph.env.specialise(size)
        if x.op is INPUT:
            name = x.attrs["name"]
            if name not in values:
                raise NeedsValue(name)
            graph.fixed_inputs[name] = np.array(values[name])
    return evaluate([node], graph.fixed_inputs, graph.env.examples)[node]


def _sizes_in(node: Node) -> list[Expr]:
    found: list[Any] = [*node.shape]
    for value in node.attrs.values():
        found += value if isinstance(value, tuple) else [value]
    return [size for size in found if isinstance(size, Expr)]


def value_range(node: Node) -> tuple[Dim, Dim] | None:
    """Bounds on the elements of an integer tensor, both included, where they are plain to see."""
    if node.op is CONSTANT:
        value = node.attrs["value"]
        return (int(value.min()), int(value.max())) if value.size else None
    if node.op is IOTA:
        return 0, node.shape[node.attrs["axis"]] - 1
    if node.op is SIZES and len(node.attrs["values"]) == 1:
        return node.attrs["values"][0], node.attrs["values"][0]
    widens = node.op is ew.CONVERT and node.dtype == dtypes.I64 and node.inputs[0].dtype in dtypes.SIGNED
    if widens or node.op in _REARRANGING:
        return value_range(node.inputs[0])
    if node.op in (ew.ADD, ew.SUB) and node.dtype == dtypes.I64:
        a, b = map(value_range, node.inputs)
        if a and b:
            return (a[0] + b[0], a[1] + b[1]) if node.op is ew.ADD else (a[0] - b[1], a[1] - b[0])
    return None
