"""Matrix products."""

from redkiln.frontends.onnx.ops.arithmetic import as_float
from redkiln.frontends.onnx.registry import Call, operator
from redkiln.graph import Node
from redkiln.graph import build as b
from redkiln.graph.ir import require


@operator("MatMul")
def matmul(call: Call, x: Node, y: Node) -> Node:
    return b.matmul(x, y)


@operator("Gemm")
def gemm(
    call: Call,
    x: Node,
    y: Node,
    bias: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    require(x.rank == y.rank == 2, "expected two matrices", x, y)
    result = b.matmul(b.move_axis(x, 0, int(bool(transA))), b.move_axis(y, 0, int(bool(transB))))
    result = _scaled(result, alpha)
    if bias is not None and beta != 0:
        result = b.add(result, b.broadcast_to(_scaled(bias, beta), result.shape))
    return result


def _scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else b.convert(b.mul(as_float(x), factor), x.dtype)
