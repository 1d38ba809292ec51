"""One pass through a plan's steps."""

import itertools
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property

from redkiln.core.symbolic import evaluate
from redkiln.core.symbolic.functions import Sizes
from redkiln.errors import DeviceError, InputError
from redkiln.plan import If, Launch, Loop, Pointer, ReadBack, Segment, Step, Tensor
from redkiln.runtime.drivers.base import Relauncher
from redkiln.runtime.drivers.operations import Copy, Fill, Item, KernelCall, Operation, Schedule, Span
from redkiln.runtime.errors import CaptureUnsupportedError, DriverError
from redkiln.runtime.program.loading import SizedPlan, geometry
from redkiln.runtime.program.results import WORTH_BINDING
from redkiln.runtime.program.status import Status
from redkiln.runtime.program.workspace import BoundSegment, Workspace
from redkiln.runtime.queue import Queue, Replay
from redkiln.runtime.strided import Strided
from redkiln.system import settings

_STEP_GRAPHS = 4  # for two states that take turns, each with its two sets of buffers

# By raising, it cancels the run.
BEFORE_EACH_STEP: ContextVar[Callable[[], None] | None] = ContextVar("before_each_step", default=None)


class Walk:
    """Gives a plan's work to a queue. `bound` holds the buffers that lie in the caller's memory."""

    def __init__(
        self,
        sized: SizedPlan,
        workspace: Workspace,
        queue: Queue,
        bound: Mapping[int, Span],
        status: Status | None,
    ) -> None:
        self.sized, self.workspace, self.queue, self.status = sized, workspace, queue, status
        self.loaded, self.plan, self.sizes = sized.loaded, sized.loaded.plan, Sizes(sized.sizes)
        self.ran: list[Sequence[Launch]] = []
        self.graphs = workspace.trusts_graphs and settings.GRAPHS.get()
        self.patient = not self.loaded.is_stepped  # Make a graph only when its sizes come a second time.
        # For one segment and its sizes. More sets of addresses than that share them.
        self.most_graphs = _STEP_GRAPHS if self.loaded.is_stepped else 1
        self._bound = dict(bound)
        if status and self.loaded.status is not None:
            self._bound[self.loaded.status] = status.word
        self._late: dict[int, int] = {}  # the bytes that this run has used of each data-dependent buffer
        # What makes memory of the caller's for a data-dependent output, once that turns out large.
        self.late_results: Mapping[int, Callable[[int], Span]] = {}
        self._results: dict[int, Span] = {}
        self._met: dict[int, BoundSegment] = {}  # for a loop's next iteration, until a size changes

    def submit(self, operation: Operation) -> None:
        self.queue.submit(operation)

    def clear_zeroed(self) -> None:
        if self.workspace.zeroed.size:
            self.submit(Fill.flat(self.workspace.zeroed))

    def span(self, index: int) -> Span:
        if index in self._bound:
            return self._bound[index]
        if index in self.sized.places:
            zeroed = self.plan.buffers[index].kind == "zeroed"
            return (self.workspace.zeroed if zeroed else self.workspace.arena).at(*self.sized.places[index])
        return self.loaded.weights[index] if index in self.loaded.weights else self._late_span(index)

    def _late_span(self, index: int) -> Span:
        buffer, used = self.plan.buffers[index], self._late.get(index)
        size = max(evaluate(buffer.size, self.sizes), 0)
        span = old = self._results.get(index) or self.workspace.late.get(index)
        if used is None and size >= WORTH_BINDING and index in self.late_results:
            span = self._results[index] = self.late_results[index](size)
        elif span is None or span.size < size:
            self._results.pop(index, None)
            span = self.workspace.grow_late(index, size)
        if buffer.kind == "zeroed" and size > (used or 0):
            self.submit(Fill.flat(span.at(0, size)))
        elif old and old is not span and used:  # A loop may carry it from one iteration to the next.
            self.submit(Copy.flat(span, old, used))
        if used is None or old is not span:
            self.queue.keep(span)
        self._late[index] = max(size, used or 0)
        return span.at(0, size)

    def tensor(self, tensor: Tensor) -> Strided:
        shape, strides, size = self.sized.geometries.get(id(tensor)) or geometry(tensor, self.sizes)
        return Strided(self.span(tensor.buffer).at(0, size), tensor.dtype, shape, strides)

    def run(self) -> None:
        self.steps(self.plan.steps)
        self._fetch_status()

    def _fetch_status(self) -> None:
        for copy in self.status.fetch if self.status else ():
            self.submit(copy)

    def steps(self, steps: Sequence[Step]) -> None:
        check = BEFORE_EACH_STEP.get()
        for step in steps:
            if check:
                check()
            if isinstance(step, Segment):
                self.segment(step)
            elif isinstance(step, ReadBack):
                self._read_back(step)
            elif isinstance(step, If):
                self.steps(step.then if self.read(step.condition, 1) else step.otherwise)
            else:
                self._loop(step)

    def _read_back(self, step: ReadBack) -> None:
        self.sizes[step.name] = size = self.read(step.source, 8)
        self._met.clear()
        if size < 0:
            raise DeviceError(f"A kernel gave the size {size}. This is a fault in redkiln: please report it.")
        if not all(guard.holds(self.sizes) for guard in step.guards):
            raise InputError(
                f"With these inputs, node {self.plan.buffers[step.source.buffer].name!r} gives the size "
                f"{size}, and the shapes of later nodes' operands do not fit each other."
            )

    def _loop(self, loop: Loop) -> None:
        if loop.condition is None:
            for _ in range(evaluate(loop.count, self.sizes)):
                self.steps(loop.body)
        else:
            while self.read(loop.condition, 1):
                self.steps(loop.body)

    def read(self, pointer: Pointer, size: int) -> int:
        source, word = self.target(pointer).at(0, size), self.workspace.fit_word()
        self.submit(Copy.flat(word, source, size))
        self._fetch_status()  # After a failed check the value means nothing.
        self.queue.drain()
        if self.status:
            self.status.check()
        return int.from_bytes(word.bytes()[:size].tobytes(), "little", signed=size > 1)

    def target(self, pointer: Pointer) -> Span:
        return self.span(pointer.buffer).at(evaluate(pointer.offset, self.sizes))

    def _call(self, launch: Launch, borrowed: Container[int] = ()) -> KernelCall | None:
        grid = tuple([evaluate(dim, self.sizes) for dim in launch.grid])
        if min(grid) <= 0:
            return None
        arguments: list[Span | float] = []
        for argument in launch.arguments:
            if isinstance(argument, Pointer):
                span = self.target(argument)
                arguments.append(span.borrowed() if argument.buffer in borrowed else span)
            else:
                arguments.append(argument if isinstance(argument, float) else evaluate(argument, self.sizes))
        return KernelCall(self.loaded.functions[launch.binary], grid, arguments)

    def bind(self, segment: Segment, borrowed: Container[int] = ()) -> BoundSegment:
        schedule, tokens, positions = Schedule(), list[tuple[int, ...]](), []
        for position, launch in enumerate(segment.launches):
            call = self._call(launch, borrowed)
            tokens.append(schedule.add([Item(call)] if call else [], (tokens[i] for i in launch.after)))
            if call:
                positions.append(position)
        return BoundSegment(schedule.items, [segment.launches[i] for i in positions], positions)

    def segment(self, segment: Segment) -> None:
        bound, driver = self._met.get(id(segment)) or self._cached(segment), self.queue.driver
        self._met[id(segment)] = bound
        self.ran.append(bound.launches)
        bound.uses += 1
        if not self.graphs or (driver.foreign_graphs and self.patient and bound.uses == 1):
            self.queue.submit_all(bound.items)
            return
        try:
            if bound.replay is None:
                bound.replay = Replay(driver, bound.items)
            elif bound.replay.items is not bound.items:
                bound.replay = bound.replay.updated(bound.items)
        except DriverError as error:
            self.queue.submit_all(bound.items)  # If this fails too, graphs are not to blame.
            self.graphs = False
            self.workspace.distrust_graphs(f"failed ({error})")
        else:
            bound.replay.launch(self.queue)

    def relauncher(self, bound: BoundSegment) -> tuple[Relauncher | None, list[tuple[int, int, int]]]:
        """With each of its slots that holds an address, the buffer that it points into, and how far."""
        calls = [item.operation for item in bound.items if isinstance(item.operation, KernelCall)]
        arguments = enumerate(x for launch in bound.launches for x in launch.arguments)
        slots = [
            (n, x.buffer, evaluate(x.offset, self.sizes)) for n, x in arguments if isinstance(x, Pointer)
        ]
        return self.queue.driver.relauncher(calls) if calls else None, slots

    def known(self, segment: Segment) -> dict[tuple[int, ...], BoundSegment]:
        """The cache's entry for the present sizes, by the addresses of the segment's movable buffers."""
        return self.workspace.graphs(*self.entry(segment))

    def entry(self, segment: Segment) -> tuple[object, ...]:
        if not self.loaded.is_stepped:
            return self.loaded, id(segment), *self.sizes.items()
        are_launched = (evaluate(size, self.sizes) > 0 for size in self.loaded.changing(segment))
        return self.loaded, id(segment), self.sized.layout.sizes, *are_launched

    def _cached(self, segment: Segment) -> BoundSegment:
        """It borrows the buffers that can move, so that it does not keep a caller's arrays alive."""
        users, known = self.loaded.movable(segment), self.known(segment)
        sizes = self.loaded.changing(segment)
        addresses = (*map(self._address, users), *(evaluate(size, self.sizes) for size in sizes))
        if bound := known.get(addresses):
            return bound
        is_only_resized = sizes and any(other[: len(users)] == addresses[: len(users)] for other in known)
        if len(known) < self.most_graphs and not is_only_resized:
            bound = self.bind(segment, users)
        else:
            nearest = min(known, key=lambda other: sum(map(operator.ne, other, addresses)))
            moved = itertools.compress(
                (*users.values(), *sizes.values()), map(operator.ne, nearest, addresses)
            )
            stale, bound = set().union(*moved), known.pop(nearest)
            bound.items = bound.items.copy()
            for index, position in enumerate(bound.positions):
                if position in stale and (call := self._call(segment.launches[position], users)):
                    bound.items[index] = Item(call, bound.items[index].after)
        known[addresses] = bound
        return bound

    def _address(self, index: int) -> int:
        if index in self._bound:
            return self._bound[index].address
        if index not in self.sized.places:
            try:
                return self.span(index).address
            except KeyError:  # Its size is not known, so only a launch with no blocks can name it.
                return 0
        return self.workspace.arena.address + self.sized.places[index][0]


class OneByOne(Walk):
    """Hands each launch to `launch`, with no graph and no cache."""

    def segment(self, segment: Segment) -> None:
        bound = self.bind(segment)
        self.ran.append(bound.launches)
        for launch, item in zip(bound.launches, bound.items, strict=True):
            self.launch(launch, item.operation)

    def launch(self, launch: Launch, call: Operation) -> None:
        self.submit(call)


class Recording(Walk):
    """Collects the work for a capture, instead of giving it to the queue."""

    _token: tuple[int, ...] = ()

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule()

    def submit(self, operation: Operation) -> None:
        self._token = self.schedule.add([Item(operation)], [self._token])

    def segment(self, segment: Segment) -> None:
        bound = self.bind(segment)
        self.ran.append(bound.launches)
        self._token = self.schedule.add(bound.items, [self._token])

    def read(self, pointer: Pointer, size: int) -> int:
        raise CaptureUnsupportedError(
            "This Program cannot be captured: the host has to read a size or a condition while it runs. "
            "Run it outside the capture."
        )
