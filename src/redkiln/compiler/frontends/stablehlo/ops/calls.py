"""Calls, which are all inlined, and ops that mean nothing on one device."""

import numpy as np

from redkiln.compiler.frontends.stablehlo import reading
from redkiln.compiler.frontends.stablehlo.ops.arithmetic import erf
from redkiln.compiler.frontends.stablehlo.ops.ordering import top_k
from redkiln.compiler.frontends.stablehlo.scope import SEVERAL_DEVICES, HloCall, operation
from redkiln.compiler.graph import Node
from redkiln.compiler.graph import build as b
from redkiln.errors import UnsupportedError

AMONG_GROUPS = "all_reduce", "all_gather", "all_to_all", "reduce_scatter"


@operation("func.call", moves=True)
def inline(call: HloCall, *operands: Node, callee: str) -> list[Node]:
    return call.importer.run(call.importer.function(callee), operands, {})


@operation("composite", moves=True)
def composite(call: HloCall, *operands: Node, name: str, decomposition: str, k: int = 0) -> list[Node]:
    if name == "chlo.erf":
        return [erf(call, *operands)]
    if name == "chlo.top_k":
        return top_k(call, *operands, k=k)
    return inline(call, *operands, callee=decomposition)


@operation("chlo", moves=True)
def expand(call: HloCall, *operands: Node) -> list[Node]:
    if call.op.regions or len(call.op.results) != 1:
        raise UnsupportedError("redkiln does not have this operation")
    return call.importer.run(reading.expansion(call.op), operands, {})


@operation(
    "optimization_barrier", "sdy.sharding_constraint", "sdy.reshard", "@Sharding", "@LayoutConstraint",
    "@annotate_device_placement", "@xla.sdy.FuncResultSharding", moves=True,
)  # fmt: skip
def identity(call: HloCall, *operands: Node) -> tuple[Node, ...]:
    return operands


@operation(*AMONG_GROUPS, moves=True)
def collective(call: HloCall, *operands: Node, replica_groups: np.ndarray) -> tuple[Node, ...]:
    """Programs that use `pmap` or `shard_map` have these even on one device."""
    if np.shape(replica_groups) != (1, 1):
        raise UnsupportedError(SEVERAL_DEVICES)
    return operands


@operation("collective_permute", moves=True)
def permute(call: HloCall, x: Node, *, source_target_pairs: np.ndarray) -> Node:
    """A device to which nothing is sent gets zeros."""
    if source_target_pairs.any():
        raise UnsupportedError(SEVERAL_DEVICES)
    return x if source_target_pairs.size else call.graph.constant(False)


@operation("partition_id", "replica_id")
def own_number(call: HloCall) -> Node:
    return call.graph.constant(0, call.dtype)


@operation("create_token", "after_all", moves=True)
def token(call: HloCall, *tokens: Node) -> Node:
    return b.full(call.graph, call.shape, False, call.dtype)
