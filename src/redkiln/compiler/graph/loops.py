"""Builders for loops. A body is traced once, on placeholders, and then becomes a graph of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from redkiln.compiler.graph import build as b
from redkiln.compiler.graph import control
from redkiln.compiler.graph.ir import (
    CONSTANT,
    INPUT,
    READ_SIZE,
    Graph,
    Node,
    ShapeMismatch,
    ancestors,
    uniform_value,
)
from redkiln.compiler.graph.loop_ops import LOOP, RESULT
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.compiler.graph.ops.views import BROADCAST, PLAIN_VIEWS
from redkiln.compiler.graph.passes import optimise
from redkiln.compiler.graph.predicates import predicates_of
from redkiln.core.dtypes import I64
from redkiln.core.symbolic import Dim, Shape, Var, maximum, variables

# Takes the number of the iteration and the carried values. Gives the next ones, then any rows to stack.
Step = Callable[..., Sequence[Node]]
Axes = set[tuple[int, int]]  # each the number of a carried value, and one of its axes

_TYPICAL = 16  # a guess at an extent that changes
_LIGHT = *PLAIN_VIEWS, ew.CONVERT, ew.ADD, ew.SUB, ew.MUL, ew.LESS, ew.LESS_EQUAL, ew.AND, ew.NOT


class Irregular(ShapeMismatch):
    """A loop's values do not have the same types and shapes in every iteration."""


@dataclass(eq=False)
class _Carried:
    first: Node
    parameter: Node
    next: Node

    @classmethod
    def of(cls, first: Node) -> "_Carried":
        parameter = first.graph.placeholder(first.dtype, first.shape)
        return cls(first, parameter, parameter)


class TracedLoop:
    """One traced iteration. `counted` or `tested` then makes the loop, and gives its values and its stacks.

    `entered` is a bool scalar that says whether there is any iteration. Without `changing`, an extent that
    differs between iterations raises Irregular. With it, each such axis is added to it and the body is
    traced again, with a data-dependent size there.
    """

    def __init__(
        self, entered: Node, initial: Sequence[Node], step: Step, changing: Axes | None = None
    ) -> None:
        self._graph, self._entered, self._changing = entered.graph, entered, changing
        while True:
            known = set(changing or ())
            try:
                with control.tentatively(self._graph):
                    self._trace(initial, step, sorted(known))
                return
            except Irregular:
                if known == set(changing or ()):
                    raise

    def _trace(self, initial: Sequence[Node], step: Step, axes: list[tuple[int, int]]) -> None:
        graph, firsts = self._graph, list(initial)
        # The sizes that the host reads again at the end of each iteration, and from which carried scalar.
        self._resized: dict[Dim, _Carried] = {}
        for number, axis in axes:
            if axis < firsts[number].rank:
                size = self._resizable(maximum(firsts[number].shape[axis], 0))
                firsts[number] = control.fitted(firsts[number], axis, size)
        self.counter, self._values = _Carried.of(graph.constant(0, I64)), list(map(_Carried.of, firsts))
        with control.only_if(self._entered) as self._branch:
            extents = {size: x.parameter for size, x in self._resized.items()}
            results = step(self.counter.parameter, *(_cut(x.parameter, extents) for x in self._values))
        self.counter.next = b.add(self.counter.parameter, 1)
        self.rows = list(results[len(firsts) :])
        for value, after in zip(self._values, results, strict=False):
            value.next = after
        if uniform_value(self._entered) is not False:
            self._compare_shapes()

    def _resizable(self, first: Dim) -> Dim:
        scalar = b.scalar(self._graph, first, I64)
        size = control.new_size(scalar, max(self._graph.env.example(first), _TYPICAL))
        self._resized[size] = _Carried.of(scalar)
        return size

    def _compare_shapes(self) -> None:
        found: Axes = set()
        for number, value in enumerate(self._values):
            before, after = value.first, value.next
            if (before.dtype, before.rank) != (after.dtype, after.rank):
                raise Irregular(f"a value that a loop carries changes from {before} to {after}")
            for axis, (old, new) in enumerate(zip(before.shape, after.shape, strict=True)):
                if old in self._resized:
                    self._resized[old].next = b.scalar(self._graph, new, I64)
                elif not self._graph.env.equal(old, new):
                    found.add((number, axis))
        if found:
            if self._changing is not None:
                self._changing |= found
            raise Irregular("the shape of a value that a loop carries changes")

    def stack_instead(self, rows: dict[int, Node]) -> None:
        """Carry the values with these numbers no longer, since nothing reads them, and stack these rows."""
        self._values = [x for number, x in enumerate(self._values) if number not in rows]
        self.rows += rows.values()

    def counted(self, count: Dim) -> list[Node]:
        if count == 0:
            inner_sizes = self._inner_sizes([self.counter, *self._values])
            shapes = ([0, *(0 if variables(n) & inner_sizes else n for n in row.shape)] for row in self.rows)
            stacks = (
                b.full(self._graph, shape, 0, row.dtype) for shape, row in zip(shapes, self.rows, strict=True)
            )
            return [*(x.first for x in self._values), *stacks]
        return self._close([self.counter], count, count)

    def tested(self, again: Node) -> list[Node]:
        """Iterate for as long as the bool scalar `again`, which the step has computed, is true."""
        if uniform_value(self._entered) is False:
            return self.counted(0)
        going = _Carried.of(control.both(self._graph.condition, self._entered))
        going.next = again
        capacity: Dim = 0
        if (
            self.rows
        ):  # Doubling the stacks keeps the copying linear, and the sizes of most launches the same.
            capacity = self._resizable(0)
            room, needed = self._resized[capacity], self.counter.next
            room.next = b.where(b.less(room.parameter, needed), b.mul(needed, 2), room.parameter)
        return self._close([self.counter, going], None, capacity)

    def _close(self, leading: list[_Carried], count: Dim | None, capacity: Dim) -> list[Node]:
        graph, own = self._graph, [*leading, *self._values]
        inner_sizes = self._inner_sizes(own)
        stacks = tuple((capacity, *self._row_shape(row, inner_sizes)) for row in self.rows)
        carried = [*own, *self._resized.values()]
        results = [*(x.next for x in carried), *self.rows]
        body, captured = _extract(graph, [x.parameter for x in carried], results, self._varying(own))
        for number, x in enumerate(carried[len(leading) : len(own)], len(leading)):
            if self._resized.keys().isdisjoint(x.first.shape):
                body.aliases[str(number)] = str(number)
        operands = [*(x.first for x in carried), *self._with_predicates(captured, results)]
        start = self._branch.start
        if self._branch.predicates != graph.predicates and self._branch.can_do_harm(
            ancestors(captured, start)
        ):
            # What has moved out of the body is still needed only if there is an iteration.
            operands = [self._branch.skippable(x) if x.id > start else x for x in operands]
            operands[0] = self._branch.skippable(operands[0])  # So the predicate is read, whatever has moved.
        resized = tuple((str(size), carried.index(x)) for size, x in self._resized.items())
        loop = LOOP(*operands, body=body, carried=len(carried), count=count, stacks=stacks, resized=resized)
        shapes = [*(x.first.shape for x in carried), *stacks]
        ends = [
            RESULT(loop, number=number, dtype=result.dtype, shape=shape)
            for number, (result, shape) in enumerate(zip(results, shapes, strict=True))
        ]
        extents = {
            size: ends[0 if size == capacity else carried.index(x)] for size, x in self._resized.items()
        }
        return [_cut(x, extents) for x in (*ends[len(leading) : len(own)], *ends[len(carried) :])]

    def _with_predicates(self, captured: list[Node], results: list[Node]) -> list[Node]:
        """What has moved out of a branch in the body is still needed only if that is taken."""
        start = self._branch.start
        found = predicates_of(ancestors(results, start), results)
        needs = (sorted(found[x], key=str) if x.id > start and x.inputs else () for x in captured)
        return [
            ew.PREDICATED(x, predicates=tuple(own)) if own else x
            for x, own in zip(captured, needs, strict=True)
        ]

    def _row_shape(self, row: Node, inner_sizes: set[Var]) -> Shape:
        """An extent that an iteration finds must be the same in all, and is carried out of the loop."""
        shape = list(row.shape)
        for axis, extent in enumerate(shape):
            if variables(extent) & inner_sizes:
                if self._changing is None:
                    raise Irregular("the shape of a loop's result may change from iteration to iteration")
                shape[axis] = self._resizable(0)
                last, now = self._resized[shape[axis]], b.scalar(self._graph, extent, I64)
                is_same = ew.OR(b.equal(self.counter.parameter, 0), b.equal(last.parameter, now))
                last.next = b.check(
                    now, is_same, f"node {self._graph.source!r} stacks rows of unequal shapes"
                )
        return tuple(shape)

    def _inner_sizes(self, own: list[_Carried]) -> set[Var]:
        return variables(*(x.attrs["size"] for x in self._varying(own) if x.op is READ_SIZE))

    def _varying(self, own: list[_Carried]) -> set[Node]:
        """The nodes that have to be computed in each iteration."""
        graph, carried = self._graph, [*own, *self._resized.values()]
        results = [*(x.next for x in carried), *self.rows]
        nodes = ancestors(results, self._branch.start)
        varying, predicates = {x.parameter for x in carried}, predicates_of(nodes, results)
        # An inner loop changes these sizes, so they are read afresh before each of its runs.
        spent = {name for node in nodes if node.op is LOOP for name, _ in node.attrs["resized"]}
        for node in nodes:
            # What only a branch needs stays in it: for other runs, its shapes need not fit.
            deciders = (graph.size_readers[var] for var in variables(*predicates[node]))
            needs = (*node.inputs, *graph.readers_for(node), *(deciders if node.inputs else ()))
            if not varying.isdisjoint(needs) or (node.op is READ_SIZE and str(node.attrs["size"]) in spent):
                varying.add(node)
        return varying


def _cut(x: Node, extents: dict[Dim, Node]) -> Node:
    """Where a size changes with the iterations, go by the scalar that holds its value for this moment."""
    for axis, size in enumerate(x.shape):
        if size in extents:
            x = b.slice_axis(
                x, axis, 0, control.data_dependent_size(extents[size], x.graph.env.example(size))
            )
    return x


def repeat(graph: Graph, count: Dim, initial: Sequence[Node], step: Step) -> list[Node]:
    """Take `count` steps. Returns the last carried values, then the stacks."""
    if count == 1:
        results = step(graph.constant(0, I64), *initial)
        return [*results[: len(initial)], *(b.reshape(x, (1, *x.shape)) for x in results[len(initial) :])]
    return TracedLoop(b.less(0, b.scalar(graph, count, I64)), initial, step, set()).counted(count)


def _extract(
    graph: Graph, parameters: Sequence[Node], results: Sequence[Node], varying: set[Node]
) -> tuple[Graph, list[Node]]:
    """The body, and the nodes that it reads. What is the same in every iteration is computed before the loop."""
    body, order, guards = Graph(graph.env), ancestors(results), dict(graph.env.deferred_guards)
    # Weights, and what costs nothing to compute again, belong inside: there they can be packed and fused.
    light: set[Node] = set()
    for node in order:
        is_leaf = not node.inputs and node.op is not INPUT
        if node not in varying and (is_leaf or (node.op in _LIGHT and light.issuperset(node.inputs))):
            light.add(node)
    # Outside, a broadcast would be written out in full, as a mask would for every head.
    inside = varying | light | {node for node in order if node.op is BROADCAST}
    needed = set(results) | {node for node in varying if node.op is READ_SIZE}
    for node in reversed(order):
        if node in needed and node in inside:
            needed.update(node.inputs)
    captured = [node for node in order if node in needed and node not in inside]
    # The sizes that the body takes from outside must be read before it starts.
    readers = {reader for node in needed for reader in graph.readers_for(node)} - varying - needed
    captured += [node for node in order if node in readers]
    copies = {
        x: body.input(str(number), x.dtype, x.shape) for number, x in enumerate((*parameters, *captured))
    }
    for node in body.copying(x for x in order if x in needed and x not in copies):
        copies[node] = (
            body.constant(node.attrs["value"])
            if node.op is CONSTANT
            else body.add(node.op, [copies[x] for x in node.inputs], node.attrs)
        )
    graph.env.deferred_guards = guards  # The copies have required all again, and without its predicates.
    body.outputs = {str(number): copies[node] for number, node in enumerate(results)}
    optimise(body)
    return body, captured
