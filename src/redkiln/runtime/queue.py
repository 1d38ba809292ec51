"""Streams and executables without the rules: what the public classes and Programs are both built on."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from redkiln.plan.packing import copy_into, in_row_order
from redkiln.runtime.drivers.base import Driver
from redkiln.runtime.drivers.operations import Copy, Fill, Item, KernelCall, Operation, Span
from redkiln.runtime.errors import OutOfMemoryError
from redkiln.runtime.failures.log import FailureLog
from redkiln.system import settings
from redkiln.system.forks import Lock

# Raises if work that has ended went wrong in a way that the driver does not know of.
Check: TypeAlias = Callable[[], None]
_Held: TypeAlias = dict[int, tuple[object, Sequence[Check]]]
_BATCH = 128


class DeviceContext:
    """What all users of one driver share."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.lock = Lock()  # for the state of captures
        self.busy: dict[Queue, None] = {}  # users' streams that may have work left
        self.reliefs: list[Callable[[], None]] = []  # Each frees what a caching allocator holds idle.
        self.failures = FailureLog(self)
        self.transfers = self.private_queue()

    def private_queue(self) -> Queue:
        """A queue whose user always waits for it."""
        return Queue(self, self.driver.create_stream(inline=True), public=False)

    def reap(self) -> None:
        """Let go of what is held for streams that nobody can wait for any more."""
        for queue in list(self.busy):
            if queue.abandoned:
                queue.retire_if_done()

    def allocate(self, size: int, pinned: bool = False) -> Span:
        self.reap()
        try:
            return Span.whole(self.driver.allocate(size, pinned))
        except OutOfMemoryError:
            for relieve in self.reliefs:
                relieve()
        return Span.whole(self.driver.allocate(size, pinned))

    def order_after_all(self, stream: Any) -> None:
        """Make a driver's stream wait for the work that users' streams have been given."""
        for queue in list(self.busy):
            event = self.driver.create_event(timing=False)
            self.driver.record(event, queue.handle)
            self.driver.wait(stream, event)
            queue.uses += 1

    def write(self, target: Span, array: np.ndarray) -> None:
        """Store an array in row-major order, and wait."""
        if not array.size:
            return
        if target.memory.on_host and target.memory.written is None:
            copy_into(target.bytes()[: array.nbytes].view(array.dtype).reshape(array.shape), array)
        else:
            self.transfers.run(Copy.flat(target, Span.of_array(in_row_order(array)), array.nbytes))

    def read(self, source: Span) -> np.ndarray:
        result = np.empty(source.size, np.uint8)
        if result.size:
            self.transfers.run(Copy.flat(Span.of_array(result), source, result.size))
        return result


class Queue:
    """A driver's stream. It keeps what its work touches alive until that work has ended."""

    def __init__(self, context: DeviceContext, handle: Any, public: bool = True) -> None:
        self.context, self.driver, self.handle, self._public = context, context.driver, handle, public
        self.abandoned = False
        self.uses = 0  # It grows whenever work is given to the stream, or made to wait for it.
        self._lock = Lock()
        self._held: _Held = {}
        self._batches: deque[tuple[Any, _Held]] = deque()
        self._failure: Exception | None = None

    def submit(self, operation: Operation) -> None:
        self.driver.submit(self.handle, operation)
        self.keep(operation)

    def submit_all(self, items: Sequence[Item], checks: Sequence[Check] = ()) -> None:
        try:
            for item in items:
                self.driver.submit(self.handle, item.operation)
        finally:
            self.keep(items, checks)

    def run(self, *operations: Operation) -> None:
        for operation in operations:
            self.submit(operation)
        self.finish()

    def keep(self, value: object, checks: Sequence[Check] = ()) -> None:
        """Hold `value` until the work given so far has ended, then run `checks`."""
        with self._lock:
            self._held[id(value)] = value, checks
            self.uses += 1
            if self._public:
                self.context.busy[self] = None
            if len(self._held) < _BATCH:
                return
            # Someone who never waits must not pile things up.
            event = self.driver.create_event(timing=False)
            self.driver.record(event, self.handle)
            self._batches.append((event, self._held))
            self._held = {}
            while self._batches and self.driver.event_done(self._batches[0][0]):
                self._retire([self._batches.popleft()[1]])

    def holds(self, value: object) -> bool:
        with self._lock:
            return id(value) in self._held or any(id(value) in held for _, held in self._batches)

    def keep_all(self, values: Sequence[object]) -> None:
        """Like `keep` for each, but quick for those that are held already, as a loop's buffers are."""
        held = self._held
        for value in values:
            if id(value) not in held:
                self.keep(value)

    def _retire(self, batches: Iterable[_Held]) -> None:
        for check in (check for held in batches for _, checks in held.values() for check in checks):
            try:
                check()
            except Exception as error:
                self._failure = self._failure or error

    def _take(self) -> list[_Held]:
        with self._lock:
            batches = [*(held for _, held in self._batches), self._held]
            self._held, self._batches = {}, deque()
            return batches

    def _rest(self) -> None:
        with self._lock:
            if not self._held and not self._batches and (self.abandoned or not self._failure):
                self.context.busy.pop(self, None)

    def retire_if_done(self) -> None:
        with self._lock:
            if self.driver.stream_done(self.handle):
                self._retire(self._take())
                self._rest()

    def drain(self) -> None:
        """Wait for the work given so far. Only the driver's failures are raised: checks wait for `finish`."""
        batches = self._take()
        try:
            self.driver.finish_stream(self.handle)
        except Exception:
            self._retire(batches)
            raise
        except BaseException:  # Ctrl-C: the work goes on.
            with self._lock:
                self._held.update(pair for held in batches for pair in held.items())
            raise
        self._retire(batches)

    def finish(self) -> None:
        """Wait for the work given so far, and raise the first thing that went wrong in it."""
        try:
            self.drain()
        finally:
            failure, self._failure = self._failure, None
            if self._public:
                self._rest()
        if failure:
            raise failure


def _parameters(operation: Operation) -> object:
    fields = operation if isinstance(operation, tuple) else ()
    return type(operation), [field.address if isinstance(field, Span) else field for field in fields]


class Replay:
    """Items that a driver has made ready to be launched again and again."""

    def __init__(self, driver: Driver, items: Sequence[Item], handle: Any = None) -> None:
        self.driver, self.items, self._handle = driver, items, handle
        self._retired: Any = None  # a handle that launches under way may still need
        if handle is None and items and settings.GRAPHS.get():
            self._handle = driver.instantiate(items)

    def launch(self, queue: Queue, checks: Sequence[Check] = ()) -> None:
        if self._handle is None:
            queue.submit_all(self.items, checks)
        else:
            self.driver.launch(self._handle, queue.handle)
            queue.keep(self, checks)

    def updated(self, items: Sequence[Item]) -> Replay:
        """The same with other items, changed in place where only kernels' grids and arguments differ.

        Launches under way are not affected. If this raises, `self` still runs its own items.
        """
        calls = self._changed_calls(items)
        if calls is not None and self._handle is not None:
            self._handle, self._retired = None, self._handle
            if self.driver.patch(self._retired, calls):
                return Replay(self.driver, items, self._retired)
        return Replay(self.driver, items)

    def _changed_calls(self, items: Sequence[Item]) -> dict[int, KernelCall] | None:
        if len(items) != len(self.items):
            return None
        calls = {}
        for index in itertools.compress(itertools.count(), map(operator.is_not, self.items, items)):
            (old, old_after), (new, after) = self.items[index], items[index]
            if after != old_after:
                return None
            if old is new or (isinstance(old, (Copy, Fill)) and _parameters(old) == _parameters(new)):
                continue
            if not (
                isinstance(old, KernelCall) and isinstance(new, KernelCall) and old.function is new.function
            ):
                return None
            if (old.grid, old.slots) != (new.grid, new.slots):
                calls[index] = new
        return calls
