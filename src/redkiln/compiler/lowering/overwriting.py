"""Which updates write over their operand. Any other starts from a copy, so the graph stays functional."""

from collections.abc import Collection, Iterator, Sequence

from redkiln.compiler.graph import Graph, Node
from redkiln.compiler.graph.ir import INPUT, Users
from redkiln.compiler.graph.loop_ops import LOOP, RESULT
from redkiln.compiler.graph.ops.custom import CUSTOM
from redkiln.compiler.graph.ops.indexing import GATHER, UPDATE
from redkiln.compiler.graph.ops.views import PAD, PLAIN_VIEWS, SLICE, is_zero_padding, with_extent
from redkiln.compiler.lowering.groups import Group
from redkiln.core.symbolic import is_nonnegative, product


def target_of(update: Node) -> Node:
    """The tensor whose memory it would take. A growing state has zeros behind its end, so padding it is free."""
    x = update.inputs[0]
    if x.op is PAD and is_zero_padding(x) and (held := x.inputs[0]).op is INPUT:
        axis, zeros, high = x.graph.state.get(held.attrs["name"]), (0,) * x.rank, x.attrs["high"]
        is_longer = axis is not None and with_extent(high, axis, 0) == zeros and is_nonnegative(high[axis])
        if is_longer and x.attrs["low"] == zeros:
            return held
    return x


def _is_writable(x: Node) -> bool:
    return x.op is UPDATE or (x.op is INPUT and x.attrs["name"] in x.graph.aliases.values())


def served_outputs(graph: Graph, updates: Collection[Node]) -> dict[Node, str]:
    """An update lies in one place only, so it serves one output, and is copied to any other.

    That place may be an input's, which only that input's alias can take.
    """

    def origin(x: Node) -> Node:
        while x.op is UPDATE:
            x = target_of(x)
        return x

    own = (y for y, name in graph.aliases.items() if origin(graph.outputs[y]) is graph.inputs.get(name))
    names = [*graph.outputs, *graph.aliases, *own]  # The last one counts.
    return {graph.outputs[name]: name for name in names if graph.outputs[name] in updates}


def reads_before_overwriting(node: Node, users: Users) -> bool:
    """Whether it takes a small part of a tensor that an update wants. Left inline, it would be read too late."""
    if node.op not in (GATHER, SLICE):
        return False
    x, example = node.inputs[0], node.graph.env.example
    while x.op in PLAIN_VIEWS:
        x = x.inputs[0]
    is_wanted = _is_writable(x) and any(
        y.op is UPDATE and y.inputs[0] is x and y.id > node.id for y in users[x]
    )
    return is_wanted and 2 * example(product(node.shape)) <= example(product(x.shape))


def loads(group: Group, in_memory: Collection[Node]) -> Iterator[Node]:
    """What its kernel reads from memory, but for an update's target."""
    own, seen = group.computed, set[Node]()
    pending = list(own) or list(group.anchor.inputs if group.anchor.op in (LOOP, CUSTOM) else [group.anchor])
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if node not in own and (node in in_memory or node.op in (INPUT, UPDATE, RESULT)):
                yield node
            else:
                is_taken = node.op is UPDATE and _is_writable(target_of(node))
                pending += node.inputs[1:] if is_taken else node.inputs


def updates_in_place(graph: Graph, groups: Sequence[Group], in_memory: Collection[Node]) -> set[Node]:
    """Those whose target no kernel reads from then on, their own included. Of an input, only its alias may."""
    updates = {x: n for n, group in enumerate(groups) for x in group.members if x.op is UPDATE}
    if not updates:
        return set()
    last_read = {x: n for n, group in enumerate(groups) for x in loads(group, in_memory)}
    last_taken = {target_of(x): n for x, n in updates.items()}  # An earlier update would start from a copy.
    outputs, taken, found = set(graph.outputs.values()), set[Node](), set[Node]()
    for update, number in updates.items():
        x = target_of(update)
        is_dead = last_read.get(x, -1) < number or (update.attrs["appends"] and update in outputs)
        # The record from which a failed run puts a state back must have its size before the run.
        is_dead = is_dead and not (graph.state and graph.env.is_data_dependent(*update.inputs[-1].shape))
        if _is_writable(x) and is_dead and last_taken[x] == number and x not in outputs and x not in taken:
            found.add(update)
            taken.add(x)
    allowed = {x for x in found if target_of(x).op is UPDATE}
    for output, name in graph.aliases.items():
        first = graph.outputs[output]
        while first in allowed and target_of(first).op is UPDATE:
            first = target_of(first)
        if first in found and target_of(first) is graph.inputs[name]:
            allowed.add(first)
    return allowed
