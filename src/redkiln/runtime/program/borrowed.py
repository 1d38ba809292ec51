"""Running a Program on memory that another library owns, and keeps valid in the order of a stream.

It is all addresses: nothing is checked, copied or kept alive, and the arena has no room for inputs or outputs.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from redkiln.plan import Segment
from redkiln.runtime.device import Device
from redkiln.runtime.drivers.base import Relauncher
from redkiln.runtime.drivers.operations import ALIGNMENT, NO_BYTES, Allocation, Span
from redkiln.runtime.program import replay_check
from redkiln.runtime.program.interpreter import Walk
from redkiln.runtime.program.program import Program
from redkiln.runtime.program.status import Status
from redkiln.runtime.program.workspace import Workspace
from redkiln.runtime.queue import Queue
from redkiln.runtime.stream import Stream

# A library's allocator hands out the same few addresses in turn, and each set of them gets a graph.
_MOST_GRAPHS = 8
_FEW_LAUNCHES = 3  # So many take no longer one by one than as a graph, whose nodes would have to be patched.


def new_stream(device: Device) -> Stream:
    """On the host, its work is done at once: the kernels take every core, so nothing could overlap."""
    driver = device.context.driver
    return Stream(device, Queue(device.context, driver.create_stream(inline=driver.shares_host_memory)))


class _ShortRun(NamedTuple):
    """A few launches with no working memory, as of an eager operation: any addresses cost the same."""

    relauncher: Relauncher
    moves: list[tuple[int, int, int]]  # a slot, the input or output that it points into, and how far

    def launch(self, addresses: tuple[int, ...], queue: Queue) -> None:
        slots, launch = self.relauncher
        for slot, port, offset in self.moves:
            slots[slot] = addresses[port] + offset
        launch(queue.handle)
        if not queue.driver.shares_host_memory:  # There it has ended.
            queue.keep(self)


class BorrowedRun:
    """For one set of shapes. Runs of one Program must take turns, on one stream or on ordered ones.

    Addresses are those of the signature's inputs, then of its outputs. One in `aliases` has its input's.
    """

    def __init__(self, program: Program, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._program, self._shapes, self.workspace = program, shapes, program.workspace
        self._adopt_plan()

    def _adopt_plan(self) -> None:
        ports = self._program.signature
        feed = {x.name: np.broadcast_to(np.zeros((), x.dtype), self._shapes[x.name]) for x in ports.inputs}
        self._sized = self._program.accept(feed, None)[1].without_ports()
        plan = self.plan = self._sized.loaded.plan
        self.aliases, self.arena_bytes = plan.aliases, self._sized.layout.arena_bytes
        self.alignment = 1 if all(binary.takes_any_address for binary in plan.binaries) else ALIGNMENT
        buffers = {tensor.name: tensor.buffer for tensor in (*plan.inputs, *plan.outputs)}
        self._buffers = [buffers[port.name] for port in (*ports.inputs, *ports.outputs)]
        self.byte_sizes = [self._sized.places[buffer][1] for buffer in self._buffers]
        self._addresses, self._bound = [-1] * len(self._buffers), dict[int, Span]()
        self.status: Status | None = None
        self._queue: Queue | None = None  # for which `status` and the two below are right
        self._entry: tuple[Any, ...] = ()  # of the plan's one segment, in the workspace's cache of graphs
        self._key: Callable[[Sequence[int]], Any] = tuple
        is_flat = (
            len(plan.steps) == 1 and isinstance(plan.steps[0], Segment) and self._sized.loaded.status is None
        )
        has_scratch = self.arena_bytes or self._sized.layout.zeroed_bytes
        self._is_short = is_flat and not has_scratch and len(plan.launches) <= _FEW_LAUNCHES
        self._short: _ShortRun | None = None

    def replay(self, addresses: tuple[int, ...], queue: Queue) -> bool:
        """The quick way, for addresses that have a graph or need none. A failed check only sets `status.word`."""
        if self._short and math.gcd(self.alignment, *addresses) == self.alignment:
            self._short.launch(addresses, queue)
            return True
        if queue is not self._queue or self.workspace.dirty:
            return False
        if self.status:
            addresses += (self.status.word.address,)
        known = self.workspace.graphs(*self._entry).get(self._key(addresses))
        if not known or not known.replay or known.replay.items is not known.items:
            return False
        known.replay.launch(queue)
        return True

    def launch(self, addresses: tuple[int, ...], queue: Queue) -> None:
        """Puts a run on the queue. It waits for a run whose graph is still on trial."""
        if self._is_short and (short := self._short or self._prepare_short(addresses, queue)):
            return short.launch(addresses, queue)
        program, workspace, loaded = self._program, self.workspace, self._sized.loaded
        workspace.fit(self._sized)
        self.status = None if loaded.status is None else workspace.status(loaded.reports, queue)
        bound = self._bind(addresses, queue.driver.shares_host_memory)
        new_walk = partial(Walk, self._sized, workspace, queue, bound, self.status)
        trust = program._trust.setdefault(loaded, replay_check.Trust())
        on_trial = queue.driver.foreign_graphs and trust.wants_check(self._sized.sizes, addresses)
        if on_trial and new_walk().graphs:
            workspace.dirty = True
            replay_check.check(new_walk)  # Its walks keep one graph, so new addresses try a patch.
        walk = new_walk()
        walk.most_graphs = _MOST_GRAPHS
        if workspace.dirty:
            walk.clear_zeroed()
        workspace.dirty = True
        walk.run()
        workspace.dirty = False
        match self.plan.steps:
            case [Segment() as segment] if walk.graphs and not on_trial:
                if not self._entry:
                    order = {buffer: place for place, buffer in enumerate([*self._buffers, loaded.status])}
                    self._key = _picker([order[buffer] for buffer in loaded.movable(segment)])
                self._queue, self._entry = queue, walk.entry(segment)
        if on_trial and not self.plan.watches:
            self._wait(queue)

    def _prepare_short(self, addresses: tuple[int, ...], queue: Queue) -> _ShortRun | None:
        (segment,), driver = self.plan.steps, queue.driver
        assert isinstance(segment, Segment)
        walk = Walk(
            self._sized, self.workspace, queue, self._bind(addresses, driver.shares_host_memory), None
        )
        relauncher, slots = walk.relauncher(walk.bind(segment))
        if relauncher:
            ports = {buffer: port for port, buffer in enumerate(self._buffers)}
            moves = [(slot, ports[buffer], offset) for slot, buffer, offset in slots if buffer in ports]
            self._short = _ShortRun(relauncher, moves)
        self._is_short = self._short is not None
        return self._short

    def _bind(self, addresses: tuple[int, ...], on_host: bool) -> dict[int, Span]:
        """Most are weights, which lie where they lay the last time."""
        for place in itertools.compress(itertools.count(), map(operator.ne, addresses, self._addresses)):
            span = Span.whole(Allocation(addresses[place], self.byte_sizes[place], on_host))
            self._bound[self._buffers[place]], self._addresses[place] = span, addresses[place]
        return self._bound

    def complete(self, addresses: tuple[int, ...], queue: Queue) -> None:
        """Runs it, waits, and raises what went wrong. What does not fit 16 bits is widened, and run again."""
        is_first = True

        def attempt() -> None:
            nonlocal is_first
            if not is_first:
                self._adopt_plan()
            is_first = False
            if not self.replay(addresses, queue):
                self.launch(addresses, queue)
            self._wait(queue)

        self._program._until_it_fits(attempt)

    def _wait(self, queue: Queue) -> None:
        queue.run(*(self.status.fetch if self.status else ()))
        if self.status:
            self.status.check()


class SharedArena:
    """One working memory for all runs on a queue, so that they need that of the largest and not their sum."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._workspaces = queue, weakref.WeakSet[Workspace]()

    def lend(self, run: BorrowedRun) -> None:
        """Call it before a launch. If the block is too small, that launch allocates the next."""
        if run.arena_bytes <= run.workspace.arena.size:
            return
        self._workspaces.add(run.workspace)
        largest = max((x.arena for x in self._workspaces), key=lambda arena: arena.size)
        if run.arena_bytes <= largest.size:
            run.workspace.use_arena(largest)
        elif largest.size:
            self.release(spared=run.workspace)

    def release(self, spared: Workspace | None = None) -> None:
        """Not while a run is being launched."""
        self._queue.drain()  # It holds the graphs that point into the block.
        for workspace in set(self._workspaces) - {spared}:
            workspace.use_arena(NO_BYTES)


def _picker(places: Sequence[int]) -> Callable[[Sequence[int]], Any]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda found: tuple(found[n] for n in places)
