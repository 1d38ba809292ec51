"""Divides a graph into kernels, in one greedy pass. `groups` says what is legal, and `budgets` what pays."""

import math
from collections import Counter
from typing import NamedTuple

from redkiln.compiler.graph import Graph, Node
from redkiln.compiler.graph.index_maps import (
    generic_index,
    is_tangled,
    overhanging_index,
    source_index,
)
from redkiln.compiler.graph.ir import CONSTANT, IOTA, READ_SIZE, Users, uniform_value
from redkiln.compiler.graph.loop_ops import LOOP, RESULT
from redkiln.compiler.graph.ops.custom import CUSTOM
from redkiln.compiler.graph.ops.elementwise import CONVERT, COPY, Elementwise
from redkiln.compiler.graph.ops.indexing import UPDATE
from redkiln.compiler.graph.ops.quantised import DEQUANTISE
from redkiln.compiler.graph.ops.reductions import REDUCE
from redkiln.compiler.graph.ops.views import BROADCAST, CONCAT, PLAIN_VIEWS, RESHAPE
from redkiln.compiler.graph.predicates import predicates_of
from redkiln.compiler.lowering import budgets, donation, few_rows, joins, overwriting
from redkiln.compiler.lowering.budgets import LOAD, Use, is_free
from redkiln.compiler.lowering.groups import Group, is_inline, is_read_in_place
from redkiln.compiler.lowering.layout import Layouts
from redkiln.core import dtypes
from redkiln.core.symbolic import Shape, product
from redkiln.core.targets import Target

# These bound the size of a kernel, and the depth of recursion.
_MOST_MEMBERS = 80
_DEEPEST = 48
# With these, its arguments fit the 4 KB that a GPU allows.
_MOST_OPERAND_COST, _MOST_DELIVERIES = 900, 64
_FEW_RESHAPES = 2  # in a chain, which is then too short to be worth measuring
_MOST_INLINE_PARTS = 8  # of a concat, each of which costs its readers a masked load
_LONG_RUN = 512  # elements, which two kernels copy sooner than one that masks its loads


class _Cost(NamedTuple):
    """Of computing an element inline."""

    instructions: int
    depth: int


_STORED = _Cost(LOAD, 0)


class Fusion:
    """`groups` are in an order in which they can run. `stored` are the members that other groups read."""

    def __init__(self, graph: Graph, target: Target, layouts: Layouts, is_body: bool = False) -> None:
        self.users, self._outputs = graph.users(), set(graph.outputs.values())
        self._target, self._layouts = target, layouts
        self.groups: list[Group] = []
        self.group_of: dict[Node, Group] = {}
        self.assembled: list[Node] = []  # concats whose parts are written straight into them
        self.calls: list[Node] = []  # loops and users' kernels, whose operands are written straight to them
        self.updates: dict[Node, Group] = {}  # They are in memory, and have no epilogue.
        self.opened: dict[Node, str] = {}  # why an inline node got a kernel of its own
        self.refused: dict[Node, str] = {}  # why a node is no member of the kernel that makes its operand
        self._stage: dict[Node, int] = {}  # the last group that a node waits for
        self._cost: dict[Node, _Cost] = {}
        self._operand_cost, self._deliveries = Counter[Group](), Counter[Group]()
        self._reshapes: dict[Node, int] = {}  # the most on one way down to an anchor or an input
        self._uses = budgets.uses_of(self.users, target)
        self.few_rows = {x for x in self.users if few_rows.has_few_rows(x, layouts, target)}
        # Anchors that their readers compute as they load them.
        self._prologues = joins.window_prologues(self.users, target)
        self._prologues |= few_rows.norm_prologues(self.users, self.few_rows, target)
        self._prologues |= {x for x in self.users if x.op is DEQUANTISE}
        order = _scalars_first(self.users)
        self._weights = _computed_weights(order)
        self.predicates = predicates_of(order, self._outputs)  # All members of a group have the same.
        for node in order:
            self._place(node)
        self.output_of = overwriting.served_outputs(graph, self.updates)
        for name, node in graph.outputs.items():
            is_there = self.output_of.get(node) == name or node is graph.inputs.get(
                graph.aliases.get(name, "")
            )
            if not is_there and node not in self.assembled and not self._is_delivered(node):
                self.groups.append(Group(node, node.shape, destination=name))
        donated = {} if is_body else donation.candidates(graph)
        self.stored = self._members_to_store({graph.outputs[name] for name in donated})
        for host, rows in joins.row_tails(self.groups, self._stage, layouts, target):
            if self.predicates[host.anchor] == self.predicates[rows.anchor]:
                host.tail = rows
                self.groups.remove(rows)
        in_memory = {*self.stored, *self.assembled}
        self.in_place = overwriting.updates_in_place(graph, self.groups, in_memory)
        for update, group in self.updates.items():
            if update not in self.in_place and (x := update.inputs[0]) not in self.group_of:
                self.groups.insert(self.groups.index(group), Group(x, x.shape, destination=(update, 0)))
        # The input in which each of these outputs lies.
        self.donors = donated and donation.overwrite_inputs(donated, self.groups, in_memory, self.users)

    def _place(self, node: Node) -> None:
        needed = *node.inputs, *node.graph.readers_for(node)
        self._stage[node] = stage = max((self._stage[x] for x in needed), default=-1)
        self._cost[node] = self._inline_cost(node)
        below = max((self._reshapes[x] for x in node.inputs), default=0)
        self._reshapes[node] = below + (node.op is RESHAPE) if is_inline(node) else 0
        if node.op in (LOOP, CUSTOM):
            self._deliver_operands(node)
            self.calls.append(node)
            self.groups.append(Group(node, ()))
            self._stage[node] = len(self.groups) - 1
        elif 0 in node.shape or not node.inputs or node.op is RESULT or node in self._prologues:
            return
        elif node.op is REDUCE:
            self._place_reduction(node, stage)
        elif node.op is UPDATE:
            self._place_update(node, stage)
        elif node in self.few_rows:
            self._place_product(node, stage)
        elif not is_inline(node):
            self._open(node, node.shape, generic_index(node.shape))
        elif node.op is RESHAPE and self._tangles(node):
            self.opened[node] = "it ends a chain of views whose index arithmetic doubles with each step"
            self._open(node, node.shape, generic_index(node.shape))
        elif stage >= 0 and self._joins(node, stage):
            return
        elif node.op is CONCAT and self._is_worth_assembling(node):
            self._deliver_operands(node)
            self.assembled.append(node)
        elif reason := self._reason_to_store(node):
            self.opened[node] = reason
            self._open(node, node.shape, generic_index(node.shape))

    def _inline_cost(self, node: Node) -> _Cost:
        if node.op is CONSTANT and node.attrs["value"].size == 1:
            return _Cost(0, 1)
        costs = [self._cost[x] for x in node.inputs]
        instructions = budgets.own_cost(node) + sum(cost.instructions for cost in costs)
        return _Cost(instructions, 1 + max((cost.depth for cost in costs), default=0))

    def _tangles(self, reshape: Node) -> bool:
        """Whether an element's index grows too long on some way down from this node."""
        if self._reshapes[reshape] <= _FEW_RESHAPES:
            return False
        pending, seen = [(reshape, overhanging_index(reshape.shape))], set()
        while pending:
            node, index = visit = pending.pop()
            if visit in seen or not self._reshapes[node]:
                continue
            seen.add(visit)
            index = source_index(node, index) if node.op in PLAIN_VIEWS else index
            if is_tangled(index):
                return True
            pending += [
                (x, index if x.rank == len(index) else overhanging_index(x.shape)) for x in node.inputs
            ]
        return False

    def _reason_to_store(self, node: Node) -> str | None:
        if node in self._outputs:
            return "it is an output"
        if node.op is COPY:
            return "its reader wants a copy in another layout"
        if overwriting.reads_before_overwriting(node, self.users):
            return "an update is about to overwrite what it reads"
        cost = self._cost[node]
        if cost.depth > _DEEPEST:
            return f"it ends a chain of over {_DEEPEST} nodes"
        # Weights that are computed, as quantised ones are, stay small in memory.
        use = Use.ONCE if node in self._weights else self._uses[node]
        if is_free(node) or cost.instructions <= use.budget:
            return None
        return f"an element costs {cost.instructions} instructions, and {use.budget} pay where {use.phrase}"

    def _open(self, node: Node, domain: Shape, index: Shape) -> None:
        self.groups.append(Group(node, domain))
        self._reshapes[node] = 0
        self._add(node, len(self.groups) - 1, index)

    def _add(self, node: Node, stage: int, index: Shape) -> None:
        self.groups[stage].members[node] = index
        self._operand_cost[self.groups[stage]] += self._inline_operands(node)
        self.group_of[node], self._stage[node], self._cost[node] = self.groups[stage], stage, _STORED

    def _inline_operands(self, node: Node) -> int:
        """Their instructions, which bound the number of arrays that they load."""
        return sum(self._cost[x].instructions for x in node.inputs if x not in self.group_of)

    def _obstacle(self, group: Group, node: Node) -> str | None:
        """What keeps a node out of a group into which its elements would fit."""
        if self.predicates[node] != self.predicates[group.anchor]:
            return "lies in another branch"
        if len(group.members) >= _MOST_MEMBERS:
            return f"would make the kernel longer than {_MOST_MEMBERS} nodes"
        if self._operand_cost[group] + self._inline_operands(node) > _MOST_OPERAND_COST:
            return "would give the kernel too many operands"
        if node.op is BROADCAST and budgets.wants_many_blocks(group.anchor, self._layouts, self._target):
            return "would leave rows so long to so few blocks that most of the GPU idles"
        return None

    def _joins(self, node: Node, stage: int) -> bool:
        """Make the node a member of the last group that it waits for, if it can be one."""
        group = self.groups[stage]
        index = group.index_for(node, [x for x in node.inputs if self._stage[x] == stage])
        if index is None:
            self.refused[node] = "reads other elements than the one in hand"
        elif obstacle := self._obstacle(group, node):
            self.refused[node] = obstacle
        else:
            self._add(node, stage, index)
        return node in self.group_of

    def _place_reduction(self, node: Node, stage: int) -> None:
        operand, axes = node.inputs[0], node.attrs["axes"]
        everywhere = generic_index(operand.shape)
        index = tuple(0 if axis in axes else position for axis, position in enumerate(everywhere))
        # Join the group that computes the operand, or else the one just before, which may read it too.
        for number in sorted({stage, len(self.groups) - 1} - {-1}):
            group = self.groups[number]
            is_ready = stage < number or group.members.get(operand) == everywhere
            if is_ready and group.has_rows_of(node) and not self._obstacle(group, node):
                self._add(node, number, index)
                return
        self._open(node, operand.shape, index)

    def _place_update(self, node: Node, stage: int) -> None:
        """Independent updates of one shape share a kernel, as those of a layer's keys and values do."""
        domain, last = node.inputs[-1].shape, next(reversed(self.updates), None)
        is_alone = len(self.users[overwriting.target_of(node)]) == 1
        if last and is_alone and stage < self._stage[last] and self.updates[last].domain == domain:
            number = None if self._obstacle(self.updates[last], node) else self._stage[last]
        else:
            number = None
        if number is None:
            number = len(self.groups)
            self.groups.append(Group(node, domain))
        self.groups[number].members[node] = generic_index(domain)
        self.updates[node], self._stage[node], self._cost[node] = self.groups[number], number, _STORED

    def _place_product(self, node: Node, stage: int) -> None:
        """One of few rows joins another of the same rows, if its right factor is there by then."""
        index = generic_index(node.shape)
        for other in self.users[node.inputs[0]]:
            group = self.group_of.get(other) if other in self.few_rows else None
            is_ready = group is not None and stage < self._stage[other]
            if group and is_ready and few_rows.is_twin(node, group) and not self._obstacle(group, node):
                self._add(node, self._stage[other], index)
                return
        self._open(node, node.shape, index)

    def _is_worth_assembling(self, concat: Node) -> bool:
        if concat.graph.readers_for(concat):  # Its size is not known when its first part is computed.
            return False
        is_needed_in_memory = concat in self._outputs or self._uses[concat] <= Use.MANY_TIMES
        saves_a_copy = is_needed_in_memory and any(part in self.group_of for part in concat.inputs)
        # An output needs a copy in any case, and on the CPU a kernel for each part costs next to nothing.
        run = concat.graph.env.example(product(concat.shape[concat.attrs["axis"] :]))
        is_cpu_output = concat in self._outputs and not self._target.is_gpu
        is_cpu_output &= len(concat.inputs) > 2 or run >= _LONG_RUN
        return saves_a_copy or is_cpu_output or len(concat.inputs) > _MOST_INLINE_PARTS

    def _is_delivered(self, node: Node) -> bool:
        """Has a member's own kernel write it to one more place, if that can. Any other needs a kernel for it."""
        if (group := self.group_of.get(node)) is None:
            return False
        self._deliveries[group] += 1
        return self._deliveries[group] <= _MOST_DELIVERIES

    def _deliver_operands(self, node: Node) -> None:
        for number, part in enumerate(node.inputs):
            if not self._is_delivered(part) and not is_read_in_place(part, node):
                self.groups.append(Group(part, part.shape, destination=(node, number)))
                self._stage[node] = len(self.groups) - 1
        self._cost[node], self._reshapes[node] = _STORED, 0

    def _members_to_store(self, replacing: set[Node]) -> set[Node]:
        """One that is `replacing` an input cannot be computed from that again."""
        delivered_to = {*self.assembled, *self.calls}
        wanted = {node for node in self.group_of if node.op is READ_SIZE}
        wanted |= {x.anchor for x in self.groups if x.destination is not None and x.anchor in self.group_of}
        for node, group in self.group_of.items():
            readers = (user for user in self.users[node] if user is not node and user not in delivered_to)
            readers = (user for user in readers if user.op is not UPDATE or node in user.inputs[1:])
            if any(self.group_of.get(user) is not group for user in readers):
                wanted.add(self._best_to_store(node, group))
        # A member that follows cheaply from stored ones is computed again by those who read it.
        stored: set[Node] = set()
        cost: dict[Node, float] = {}  # of doing so
        for node, group in self.group_of.items():
            if node is group.anchor or not is_inline(node):
                cost[node] = math.inf
            else:
                parts = (
                    cost[x] if x in group.members else self._cost[x].instructions for x in set(node.inputs)
                )
                cost[node] = sum(parts) + (node.op.cost if isinstance(node.op, Elementwise) else 0)
            if node in wanted and (node in replacing or not self._is_recomputed(node, cost[node], stored)):
                stored.add(node)
                cost[node] = LOAD
        return stored

    def _is_recomputed(self, node: Node, instructions: float, stored: set[Node]) -> bool:
        use = self._uses[node]
        if instructions <= budgets.recomputing_budget(node, use):
            return True
        return self._target.is_gpu and budgets.is_cheaper_to_recompute(node, use, instructions, stored)

    def _best_to_store(self, node: Node, group: Group) -> Node:
        """The last of a chain of views, unless others share an earlier one or it would be stored scattered.

        What was widened from 16 bits is stored as it was before, except for a product, which reads plain memory.
        """
        best, may_narrow = node, self._uses[node] > Use.PROLOGUE
        while node is not group.anchor and (node.op in PLAIN_VIEWS or (may_narrow and _widens(node))):
            operand = node.inputs[0]
            if (
                node.op in (BROADCAST, CONVERT)
                or len(self.users[operand]) > 1
                or self._layouts.scatters(node)
            ):
                best = operand
            node = operand
        return best


def _widens(node: Node) -> bool:
    return node.op is CONVERT and node.dtype == dtypes.F32 and node.inputs[0].dtype in dtypes.HALVES


def _scalars_first(nodes: Users) -> list[Node]:
    """An optimiser works out its rates last. Done first, they let each update join its gradient's kernel."""
    early: dict[Node, None] = {}
    for node in nodes:
        ready = all(x in early for x in (*node.inputs, *node.graph.readers_for(node)))
        if node.is_static and set(node.shape) <= {1} and is_inline(node) and ready:
            early[node] = None
    return [*early, *(node for node in nodes if node not in early)]


def _computed_weights(nodes: list[Node]) -> set[Node]:
    """The nodes that follow from constants alone, or from those and positions, by which packed ones are split."""
    weights: set[Node] = set()
    positional: set[Node] = set()  # These follow from positions and single numbers.
    for node in nodes:
        if node.op in (LOOP, CUSTOM):
            continue
        if node.op is CONSTANT or (node.inputs and weights.issuperset(node.inputs)):
            weights.add(node)
        elif node.op is IOTA or (node.inputs and all(x in positional or x in weights for x in node.inputs)):
            has_weight = any(x in weights and x.is_static and uniform_value(x) is None for x in node.inputs)
            (weights if has_weight else positional).add(node)
    return weights
