"""Changes of element type."""

from redkiln.frontends.onnx.registry import Call, operator
from redkiln.frontends.onnx.tensors import dtype_of
from redkiln.graph import Node
from redkiln.graph import build as b
from redkiln.graph.ops import elementwise as ew


@operator("Cast")
def cast(call: Call, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    return b.convert(x, dtype_of(to))


@operator("CastLike")
def cast_like(call: Call, x: Node, like: Node, *, saturate: int = 1, round_mode: str = "up") -> Node:
    return b.convert(x, like.dtype)


@operator("BitCast")
def bit_cast(call: Call, x: Node, *, to: int) -> Node:
    return ew.BITCAST(x, dtype=dtype_of(to))
