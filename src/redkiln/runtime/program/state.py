"""What a Program keeps on the device from one run to the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from redkiln.errors import InputError
from redkiln.plan.model import StatePair, describe
from redkiln.runtime.buffer import Closeable
from redkiln.runtime.device import Device
from redkiln.runtime.drivers.operations import NO_BYTES, Copy, Fill, Span
from redkiln.runtime.errors import OutOfMemoryError
from redkiln.runtime.program.loading import SizedPlan
from redkiln.runtime.queue import Queue
from redkiln.system.forks import Lock

_FEWEST_ROWS = 256  # of a tensor that grows. Its capacity doubles from there, so copying stays linear.


@dataclass(eq=False, slots=True)
class Held:
    """One tensor of a State. The axis that grows is outermost, and zeros fill the rest of `span`."""

    pair: StatePair
    dtype: np.dtype
    shape: tuple[int, ...]
    span: Span = NO_BYTES
    spare: Span = NO_BYTES  # for a plan that does not write in place. The two then change places.
    is_sized: bool = True  # False until a run or the caller tells the extents that follow a fed input

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def in_memory_order(self, array: np.ndarray) -> np.ndarray:
        return array if self.pair.axis is None else np.moveaxis(array, self.pair.axis, 0)

    def read_on(self, queue: Queue) -> np.ndarray:
        result = np.empty(self.shape, self.dtype)
        view = self.in_memory_order(result)
        view[...] = queue.context.read(self.span.at(0, self.nbytes)).view(self.dtype).reshape(view.shape)
        return result


class State(Closeable):
    """`Program.new_state` makes it. `state[name]` copies the tensor of an input to or from the host."""

    def __init__(self, device: Device, pairs: Sequence[StatePair]) -> None:
        self.device, self.pairs, self.lock = device, pairs, Lock()
        self._queue = device.context.transfers
        self._held: dict[str, Held] | None = {}
        for pair in pairs:
            shape = tuple(n if isinstance(n, int) else 0 for n in pair.input.shape or ())
            self._held[pair.input.name] = held = Held(
                pair, pair.input.dtype, shape, is_sized=not pair.follows
            )
            held.span = self._zeros(held, shape)

    def __repr__(self) -> str:
        return f"<State of {len(self.pairs)} tensors on {self.device.name}>"

    @property
    def held(self) -> dict[str, Held]:
        if self._held is None:
            raise self.closed_error()
        return self._held

    def __iter__(self) -> Iterator[str]:
        return iter(self.held)

    def _named(self, name: str) -> Held:
        if name not in self.held:
            raise InputError(f"The state has no input {name!r}. It holds {', '.join(map(repr, self.held))}.")
        return self.held[name]

    def __getitem__(self, name: str) -> np.ndarray:
        with self.lock:
            return self._named(name).read_on(self._queue)

    def __setitem__(self, name: str, value: np.ndarray) -> None:
        port, array = self._named(name).pair.input, np.asarray(value)
        shape = port.shape or ()
        extents = zip(shape, array.shape, strict=False)
        has_shape = array.ndim == len(shape) and all(a == b for a, b in extents if isinstance(a, int))
        if array.dtype != port.dtype or not has_shape:
            raise InputError(
                f"The state {name!r} is {describe(port.dtype, port.shape)}, so it cannot hold "
                f"{describe(array.dtype, array.shape)}."
            )
        with self.lock:
            held = self._named(name)  # A first run, perhaps another thread's, replaces it.
            span = self._zeros(held, array.shape)
            self.device.context.write(span, held.in_memory_order(array))
            held.span, held.shape, held.is_sized = span, array.shape, True

    def copy(self) -> State:
        """One that goes its own way from here."""
        twin = State(self.device, ())
        twin.pairs = self.pairs
        with self.lock:
            for name, held in self.held.items():
                span = self._moved(held, held.shape)
                twin.held[name] = Held(held.pair, held.dtype, held.shape, span, is_sized=held.is_sized)
        return twin

    __copy__ = copy  # Python's own would share the tensors.

    def __deepcopy__(self, memo: object) -> State:
        return self.copy()

    def close(self) -> None:
        with self.lock:
            self._held = None

    def _zeros(self, held: Held, shape: tuple[int, ...]) -> Span:
        size = math.prod(shape) * held.dtype.itemsize
        if not size:
            return NO_BYTES
        capacity = size
        if held.pair.axis is not None:
            rows = shape[held.pair.axis]
            capacity = size // rows * max(1 << rows.bit_length(), _FEWEST_ROWS)
        try:
            span = self.device.context.allocate(capacity)
        except OutOfMemoryError:
            span = self.device.context.allocate(size)
        self._queue.run(Fill.flat(span))
        return span

    def _moved(self, held: Held, shape: tuple[int, ...]) -> Span:
        """Its content, in new memory with room for `shape`."""
        span = self._zeros(held, shape)
        if held.nbytes:
            self._queue.run(Copy.flat(span, held.span, held.nbytes))
        return span

    def inputs(self, fed: Mapping[str, Any]) -> dict[str, Held]:
        """Its tensors for a run on `fed`. Those that are sized only now become its own if the run succeeds."""
        inputs = dict(self.held)
        for name, held in self.held.items():
            if not held.is_sized:
                extents = {axis: fed[source].shape[place] for axis, source, place in held.pair.follows}
                shape = tuple(extents.get(axis, extent) for axis, extent in enumerate(held.shape))
                inputs[name] = Held(held.pair, held.dtype, shape, self._zeros(held, shape))
        return inputs

    def require_same_batch(self, fed: Mapping[str, Any]) -> None:
        """For a feed that no plan serves: this is the likeliest cause."""
        for name, held in self.held.items():
            for axis, source, place in held.pair.follows if held.is_sized else ():
                if (extent := fed[source].shape[place]) != held.shape[axis]:
                    raise InputError(
                        f"The input {source!r} has {extent} along axis {place}, but the state {name!r} was begun "
                        f"with {held.shape[axis]}. Use a new state."
                    )

    def bind(self, inputs: Mapping[str, Held], sized: SizedPlan, queue: Queue) -> dict[int, Span]:
        """Make room for a run's results. This changes no value."""
        bound = {}
        for source, result in sized.loaded.state:
            held, (shape, _, size) = inputs[source.name], sized.geometries[id(result)]
            if result.buffer == source.buffer:
                if size > held.span.size:
                    held.span = self._moved(held, shape)
                held.spare = NO_BYTES
            else:
                if size > held.spare.size:
                    held.spare = self._zeros(held, shape)
                elif size < held.spare.size:
                    queue.submit(Fill.flat(held.spare.at(size)))
                bound[result.buffer] = held.spare
            bound[source.buffer] = held.span
        return bound

    def commit(self, inputs: dict[str, Held], sized: SizedPlan) -> None:
        for source, result in sized.loaded.state:
            held = inputs[source.name]
            held.shape = sized.geometries[id(result)].shape
            if result.buffer != source.buffer:
                held.span, held.spare = held.spare, held.span
        self._held = inputs

    def roll_back(self, inputs: Mapping[str, Held], sized: SizedPlan, span: Callable[[int], Span]) -> None:
        """Undo what a failed run wrote in place. Its work must have ended. `span` finds the plan's buffers."""
        context = self.device.context
        for source, _ in sized.loaded.state:  # Ctrl-C may have come in the middle of `commit`.
            held = inputs[source.name]
            held.shape = sized.geometries[id(source)].shape
            if held.span is not span(source.buffer):
                held.span, held.spare = held.spare, held.span
        for undo in reversed(sized.loaded.plan.undo):
            kind = np.dtype(f"V{undo.itemsize}")
            places, values = (context.read(span(index)) for index in (undo.places, undo.values))
            written = np.flatnonzero(places.view(np.int64) >= 0)
            if written.size:
                places = places.view(np.int64)[written]
                first, count = int(places.min()), int(np.ptp(places)) + 1
                part = span(undo.state).at(first * undo.itemsize, count * undo.itemsize)
                content = context.read(part)
                content.view(kind)[places - first] = values.view(kind)[written]
                context.write(part, content)
        for held in inputs.values():
            if held.span.size > held.nbytes:
                self._queue.run(Fill.flat(held.span.at(held.nbytes)))
