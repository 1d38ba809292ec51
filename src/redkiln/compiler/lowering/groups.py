"""What one kernel is able to compute. Whether that pays is for `budgets` to say.

A *group* is one kernel: an anchor, which needs a template of its own, and the *members* that follow
from it element by element (its epilogue). Every other node is *inline*: whichever kernel needs it
computes it while loading (its prologue).
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from redkiln.compiler.graph import Node
from redkiln.compiler.graph.index_maps import generic_index, result_index
from redkiln.compiler.graph.ir import CONSTANT, INPUT, IOTA, SIZES
from redkiln.compiler.graph.loop_ops import RESULT
from redkiln.compiler.graph.ops.custom import CUSTOM
from redkiln.compiler.graph.ops.elementwise import Elementwise
from redkiln.compiler.graph.ops.indexing import GATHER, UPDATE
from redkiln.compiler.graph.ops.reductions import REDUCE
from redkiln.compiler.graph.ops.views import BROADCAST, RESHAPE, TRANSPOSE, VIEWS
from redkiln.core.symbolic import Shape


def is_inline(node: Node) -> bool:
    """Whether any element can be computed by itself, from any kernel."""
    return (
        node.op in VIEWS
        or isinstance(node.op, Elementwise)
        or node.op in (GATHER, IOTA, SIZES, CONSTANT, INPUT)
    )


def is_read_in_place(operand: Node, reader: Node) -> bool:
    """A user's kernel takes row-major arrays of the declared types, as these are already."""
    is_result = operand.op is RESULT and operand.inputs[0].op is CUSTOM
    return reader.op is CUSTOM and (operand.op is CONSTANT or is_result or _is_row_major_input(operand))


def _is_row_major_input(node: Node) -> bool:
    """A state has the axis that grows outermost."""
    name = node.attrs["name"] if node.op is INPUT else None
    return name is not None and name not in node.graph.port_strides and not node.graph.state.get(name)


@dataclass(eq=False)
class Group:
    """`members` has each one's index, in terms of `generic_index(domain)`. An inline anchor is just visited."""

    anchor: Node
    domain: Shape
    members: dict[Node, Shape] = field(default_factory=dict)
    # Set for a group that only copies its anchor: to an operand of this node, or to this output.
    destination: tuple[Node, int] | str | None = None
    tail: "Group | None" = None  # reductions over a product's rows, which the same kernel does last

    @property
    def computed(self) -> Collection[Node]:
        return self.members if self.tail is None else self.members.keys() | self.tail.members.keys()

    def index_for(self, node: Node, operands: Sequence[Node]) -> Shape | None:
        """The node's index as a member, if each of its elements follows from one element of the domain.

        `operands` are those of its inputs that are not there before this kernel runs.
        """
        if self.anchor.op is UPDATE or not operands or any(x not in self.members for x in operands):
            return None
        index = self.members[operands[0]]
        if isinstance(node.op, Elementwise):
            return index if all(self.members[x] == index for x in operands) else None
        if node.op in (RESHAPE, TRANSPOSE):
            return result_index(node, index)
        # A row's total goes back over the row, as in a softmax.
        is_over_rows = node.op is BROADCAST and self.anchor.op is REDUCE and node.shape == self.domain
        return generic_index(self.domain) if is_over_rows and index == self.members[self.anchor] else None

    def has_rows_of(self, reduction: Node) -> bool:
        """Whether this kernel passes over the very rows that `reduction` reduces."""
        is_reducing = self.anchor.op is REDUCE and bool(self.members)
        return (
            is_reducing
            and self.domain == reduction.inputs[0].shape
            and self.anchor.attrs["axes"] == reduction.attrs["axes"]
        )
