"""What pays in fusion: how much a reader can spend on computing an element before storing it is cheaper."""

import enum
from collections.abc import Container, Mapping

from redkiln.compiler.graph import Node
from redkiln.compiler.graph.ir import Users
from redkiln.compiler.graph.ops.attention import ATTENTION, ATTENTIONS, factors_of
from redkiln.compiler.graph.ops.contractions import CONV, DOT
from redkiln.compiler.graph.ops.elementwise import Elementwise
from redkiln.compiler.graph.ops.indexing import GATHER
from redkiln.compiler.graph.ops.reductions import POOL
from redkiln.compiler.graph.ops.views import BROADCAST, CONCAT, PAD, PLAIN_VIEWS, is_zero_padding
from redkiln.compiler.lowering.groups import is_inline
from redkiln.compiler.lowering.layout import Layouts, is_depthwise
from redkiln.core import symbolic
from redkiln.core.targets import Target

LOAD = 2  # instructions, like all costs here
_LONG_ROW = 1 << 15  # elements, which take one block as long as two more kernels would
_TINY, _FEW_QUERIES, _FEW_ROWS = 8192, 16, 2


class Use(enum.IntEnum):
    """How a node's elements are read, from the way that repeats most work to the one that repeats none."""

    FACTOR = enum.auto()
    WINDOW = enum.auto()
    PROLOGUE = enum.auto()
    MANY_TIMES = enum.auto()
    A_FEW_TIMES = enum.auto()
    ALONG_A_ROW = enum.auto()
    ONCE = enum.auto()

    @property
    def budget(self) -> int:
        return _USES[self][0]

    @property
    def phrase(self) -> str:
        return _USES[self][1]


_USES = {
    Use.FACTOR: (0, "a product loads each element for many tiles"),
    Use.WINDOW: (2 * LOAD, "windows overlap on each element"),
    Use.PROLOGUE: (8, "a product loads each element for a few tiles"),
    Use.MANY_TIMES: (16, "a broadcast or a gather repeats each element"),
    Use.A_FEW_TIMES: (32, "several nodes read each element"),
    Use.ALONG_A_ROW: (48, "a whole row shares each element"),
    Use.ONCE: (400, "each element is read once"),
}


def is_free(node: Node) -> bool:
    return node.op in PLAIN_VIEWS or is_zero_padding(node)


def own_cost(node: Node) -> int:
    """Of an element, beyond that of its operands."""
    return node.op.cost if isinstance(node.op, Elementwise) else 0 if is_free(node) else LOAD


def recomputing_budget(node: Node, use: Use) -> int:
    """What readers can spend on working a member out again from stored ones, so that it need not be stored."""
    return LOAD if is_free(node) else 0 if use <= Use.PROLOGUE else LOAD + 2


def is_cheaper_to_recompute(node: Node, use: Use, instructions: float, stored: Container[Node]) -> bool:
    """On a GPU, whose readers wait for memory: whether each would load no more bytes that way.

    A norm's gradient has several such products in fp32, of the same 16-bit values.
    """
    if use < Use.A_FEW_TIMES or _is_tiny(node) or instructions > Use.MANY_TIMES.budget:
        return False
    pending, seen, loaded = list(node.inputs), set[Node](), 0
    while pending:
        if (x := pending.pop()) in seen or x.op is BROADCAST or _is_tiny(x):
            continue
        seen.add(x)
        if x in stored or not (isinstance(x.op, Elementwise) or x.op in PLAIN_VIEWS):
            loaded += x.dtype.itemsize
        else:
            pending += x.inputs
    return loaded <= node.dtype.itemsize


def uses_of(users: Users, target: Target) -> dict[Node, Use]:
    """For each node, the most demanding way in which it is read."""
    uses: dict[Node, Use] = {}
    for node in reversed(list(users)):
        is_shared = len(users[node]) != 1
        by_readers = (_use(node, reader, uses, target) for reader in users[node] if reader is not node)
        use = min([*by_readers, Use.A_FEW_TIMES if is_shared else Use.ONCE])
        uses[node] = Use.FACTOR if use is Use.PROLOGUE and is_shared else use
    return uses


def _is_tiny(node: Node) -> bool:
    """Whether work that is repeated for each of its elements takes less time than a launch."""
    return node.graph.env.example(symbolic.product(node.shape)) <= _TINY


def _use(node: Node, reader: Node, uses: Mapping[Node, Use], target: Target) -> Use:
    if reader.op in (BROADCAST, GATHER) and _is_tiny(reader) and uses[reader] > Use.MANY_TIMES:
        return min(uses[reader], Use.ALONG_A_ROW)
    if reader.op is BROADCAST:
        # Along the last axis a whole vector, and often a whole row, shares one computation.
        is_along_rows = node.shape[-1:] == (1,) and reader.shape[-1:] != (1,)
        return min(uses[reader], Use.ALONG_A_ROW if is_along_rows else Use.MANY_TIMES)
    if is_free(reader):
        return uses[reader]
    if reader.op is POOL or is_depthwise(reader):
        return Use.WINDOW
    is_right_factor = reader.op is DOT and node is not reader.inputs[0] and isinstance(node.op, Elementwise)
    if is_right_factor and not target.is_gpu and reader.graph.env.example(reader.shape[-2]) <= _FEW_ROWS:
        return Use.MANY_TIMES  # Such a product packs nothing, and loads it once for each row.
    if reader.op is DOT or (reader.op is CONV and symbolic.product(reader.inputs[1].shape[2:]) == 1):
        # Each element of the left factor is loaded once for every tile of columns.
        columns = reader.graph.env.example(reader.shape[-1 if reader.op is DOT else 1])
        has_few_tiles = node is reader.inputs[0] and columns <= (128 if target.is_gpu else 1024)
        return Use.PROLOGUE if has_few_tiles and node.op not in (CONCAT, GATHER, PAD) else Use.FACTOR
    if reader.op is ATTENTION and node is reader.inputs[0] and node not in reader.inputs[1:]:
        # A block loads its queries once. Only where they are many does it matter that they are plain.
        return Use.ONCE if node.graph.env.example(node.shape[-2]) <= _FEW_QUERIES else Use.FACTOR
    if reader.op is CONV or (reader.op in ATTENTIONS and node in factors_of(reader)):
        return Use.FACTOR
    return Use.MANY_TIMES if reader.op is GATHER and node is reader.inputs[0] else Use.ONCE


def wants_many_blocks(reduction: Node, layouts: Layouts, target: Target) -> bool:
    """Whether its rows are too few and long for a GPU. Blocks can share a row for one pass only."""
    x, example = reduction.inputs[0], reduction.graph.env.example
    is_across = layouts.order(x)[-1] not in reduction.attrs["axes"]
    blocks = max(example(symbolic.product(reduction.shape)) // (16 if is_across else 1), 1)
    # Where rows alternate in pieces, as the groups of channels-last data do, a block wastes much of what it loads.
    is_turned = layouts.order(x)[-1] != x.rank - 1 and x.shape[-1] != 1
    waste = 2 if not is_across and (is_turned or layouts.buried_axis(x, is_inline)) else 1
    idle = 1 - blocks / target.compute_units
    return target.is_gpu and example(symbolic.product(x.shape)) / blocks * idle * waste >= _LONG_ROW
