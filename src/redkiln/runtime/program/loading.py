"""Putting a plan's code and weights on the device, and placing its buffers for given sizes."""

from __future__ import annotations

import copy
import graphlib
import itertools
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import NamedTuple

from redkiln.core.symbolic import Dim, Expr, evaluate, variables
from redkiln.core.symbolic.functions import Sizes
from redkiln.plan import Binary, Buffer, Plan, Pointer, Segment, Tensor
from redkiln.plan.model import DRAW
from redkiln.plan.packing import pack
from redkiln.runtime.device import Device
from redkiln.runtime.drivers.operations import ALIGNMENT, LoadedKernel, Span
from redkiln.runtime.program.results import WORTH_BINDING
from redkiln.runtime.program.status import shared_reports
from redkiln.runtime.strided import reach, row_major
from redkiln.system import settings

_PORTS = "input", "output"
_MOST_PACKERS = 4  # Each holds a copy or two of one weight.
_PAGE = 4096


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class SharedAssets:
    """What a Program's plans share. A kernel or a weight stays for as long as a plan needs it."""

    def __init__(self, device: Device) -> None:
        self._device, self.pages_on_demand = device, device.context.driver.pages_on_demand
        self._functions: weakref.WeakValueDictionary[Binary, LoadedKernel] = weakref.WeakValueDictionary()
        self._weights: weakref.WeakValueDictionary[tuple[str, str], Span] = weakref.WeakValueDictionary()

    def functions(self, plan: Plan) -> list[LoadedKernel]:
        found = dict(self._functions)
        missing = [binary for binary in dict.fromkeys(plan.binaries) if binary not in found]
        found.update(zip(missing, self._device.load_all(missing), strict=True))
        self._functions.update(found)
        return [found[binary] for binary in plan.binaries]

    def weights(self, plan: Plan) -> dict[int, Span]:
        context, found = self._device.context, dict(self._weights)
        keys = {i: (b.name, repr(b.packing)) for i, b in enumerate(plan.buffers) if b.kind == "weight"}
        missing = {key: plan.buffers[index] for index, key in keys.items() if key not in found}
        sizes = [evaluate(buffer.size, {}) for buffer in missing.values()]
        if missing:
            # One block costs one call of the driver, and on the host it gets huge pages.
            *offsets, total = itertools.accumulate(map(aligned, sizes), initial=0)
            spans = list(map(context.allocate(total).at, offsets, sizes))
            with ThreadPoolExecutor(min(settings.THREADS.get(), _MOST_PACKERS)) as pool:
                list(pool.map(partial(self._store, plan), missing.values(), spans))
            found.update(zip(missing, spans, strict=True))
        self._weights.update(found)
        return {index: found[key] for index, key in keys.items()}

    def _store(self, plan: Plan, buffer: Buffer, span: Span) -> None:
        weight = pack(plan.weights[buffer.name], buffer.packing)
        if weight.nbytes > span.size:
            raise ValueError(
                f"the weight {buffer.name} has {weight.nbytes} bytes, but its buffer {span.size}"
            )
        self._device.context.write(span, weight)


class LoadedPlan:
    def __init__(self, plan: Plan, assets: SharedAssets, pairs: Mapping[str, str]) -> None:
        """`pairs` are the signature's state: {output: input}."""
        self.plan, self.aliases = plan, plan.aliases
        self.ports_last = assets.pages_on_demand
        self.takes_any_address = bool(plan.binaries) and all(x.takes_any_address for x in plan.binaries)
        self.draws = any(tensor.name == DRAW for tensor in plan.inputs)
        inputs = [tensor for tensor in plan.inputs if plan.buffers[tensor.buffer].kind == "state"]
        self.results = [tensor for tensor in plan.outputs if plan.buffers[tensor.buffer].kind != "state"]
        outputs = {pairs[x.name]: x for x in plan.outputs if plan.buffers[x.buffer].kind == "state"}
        self.state = [(tensor, outputs[tensor.name]) for tensor in inputs]  # each input, and its output
        self.fed = [tensor for tensor in plan.inputs if plan.buffers[tensor.buffer].kind != "state"]
        self.functions, self.weights = assets.functions(plan), assets.weights(plan)
        # The inputs' shapes give the early sizes. The late ones are data-dependent: a run reads them back.
        early = {var.name for tensor in plan.inputs for var in variables(*tensor.shape)}
        tensors, buffers = plan.inputs + plan.outputs, plan.buffers
        alike: dict[object, list[Tensor]] = {}
        for t in tensors:
            if t.rank is None and all(var.name in early for var in variables(*t.shape)):
                alike.setdefault((t.dtype, t.shape, t.strides), []).append(t)
        self.early_tensors = list(alike.values())  # Those of one list have one geometry.
        self.late = {i for i, b in enumerate(buffers) if any(v.name not in early for v in variables(b.size))}
        below = {index: buffer.above for index, buffer in enumerate(buffers) if buffer.kind == "scratch"}
        self.scratch_order = [i for i in graphlib.TopologicalSorter(below).static_order() if i in below]
        placed = (
            b for i, b in enumerate(buffers) if i not in self.late and b.kind not in ("weight", "state")
        )
        self.buffer_sizes = list(dict.fromkeys(buffer.size for buffer in placed))
        self.last_layout: ArenaLayout | None = None
        # A step's sizes are new in each run, but most leave its launches as they were.
        self.is_stepped = bool(self.state) and all(isinstance(step, Segment) for step in plan.steps)
        self.status = next((i for i, buffer in enumerate(buffers) if buffer.kind == "status"), None)
        self.reports = shared_reports(plan.checks, plan.watches)
        self._movable = self.late | {
            i for i, b in enumerate(buffers) if b.kind in ("input", "output", "state", "status")
        }
        self._users: dict[int, dict[int, set[int]]] = {}
        self._size_users: dict[int, dict[Dim, set[int]]] = {}

    def movable(self, segment: Segment) -> dict[int, set[int]]:
        """The segment's buffers that can lie elsewhere in the next run, each with the launches that use it."""
        if id(segment) not in self._users:
            users: dict[int, set[int]] = {}
            for position, launch in enumerate(segment.launches):
                for argument in launch.arguments:
                    if isinstance(argument, Pointer) and argument.buffer in self._movable:
                        users.setdefault(argument.buffer, set()).add(position)
            self._users[id(segment)] = users
        return self._users[id(segment)]

    def changing(self, segment: Segment) -> dict[Dim, set[int]]:
        """Likewise the open sizes in the launches of a plan that `is_stepped`."""
        if id(segment) not in self._size_users:
            users: dict[Dim, set[int]] = {}
            for position, launch in enumerate(segment.launches if self.is_stepped else ()):
                for value in (*launch.grid, *launch.arguments):
                    if isinstance(size := value.offset if isinstance(value, Pointer) else value, Expr):
                        users.setdefault(size, set()).add(position)
            self._size_users[id(segment)] = users
        return self._size_users[id(segment)]


class TensorGeometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int


def geometry(tensor: Tensor, sizes: Mapping[str, int]) -> TensorGeometry:
    shape = tuple([evaluate(dim, sizes) for dim in tensor.shape])
    if tensor.rank is not None:
        shape = shape[len(shape) - evaluate(tensor.rank, sizes) :]
    strides = row_major(shape, tensor.dtype.itemsize)
    if tensor.strides:
        strides = tuple(stride * tensor.dtype.itemsize for stride in tensor.strides)
    return TensorGeometry(shape, strides, reach(shape, strides, tensor.dtype.itemsize))


class ArenaLayout:
    """Where buffers of these sizes lie. The arena holds the inputs, the undo records, the outputs and the scratch.

    Where pages come on demand the scratch is first, so that a larger shape uses those that are there already.
    """

    def __init__(self, loaded: LoadedPlan, sizes: tuple[int, ...], holds_ports: bool = True) -> None:
        self.sizes = sizes  # one for each of `loaded.buffer_sizes`
        self.places: dict[int, tuple[int, int]] = {}  # offset and size, unless late
        buffers, size_of = loaded.plan.buffers, dict(zip(loaded.buffer_sizes, sizes, strict=True))

        def place(kind: str, offset: int) -> int:
            for index, buffer in enumerate(buffers):
                if buffer.kind == kind and index not in loaded.late:
                    self.places[index] = offset, size_of[buffer.size]
                    offset += aligned(size_of[buffer.size]) if holds_ports or kind not in _PORTS else 0
            return offset

        def place_scratch(offset: int) -> int:
            ends: dict[int, int] = {}
            for index in loaded.scratch_order:
                ends[index] = start = max((ends.get(i, 0) for i in buffers[index].above), default=0)
                if index not in loaded.late:
                    size = size_of[buffers[index].size]
                    self.places[index], ends[index] = (offset + start, size), start + aligned(size)
            return offset + max(ends.values(), default=0)

        self.inputs_end = place("input", place_scratch(0) if loaded.ports_last else 0)
        self.undo_end = place("undo", self.inputs_end)
        self.outputs_end = place("output", self.undo_end)
        self.arena_bytes = self.outputs_end if loaded.ports_last else place_scratch(self.outputs_end)
        self.zeroed_bytes = place("zeroed", 0)


def _with_room(size: int) -> int:
    """Rounded up by at most a quarter, or to a page, so that a buffer seldom moves as a state grows."""
    step = max(1 << max(size.bit_length() - 3, 0), _PAGE)
    return -(-size // step) * step


class SizedPlan:
    """A plan with its open sizes known."""

    def __init__(self, loaded: LoadedPlan, sizes: Mapping[str, int]) -> None:
        self.loaded, self.sizes = loaded, Sizes(sizes)
        self.geometries: dict[int, TensorGeometry] = {}  # by the tensor's id
        for tensors in loaded.early_tensors:
            self.geometries |= dict.fromkeys(map(id, tensors), geometry(tensors[0], self.sizes))
        fit = _with_room if loaded.is_stepped else int
        needed = tuple(
            size if isinstance(size, int) else fit(max(evaluate(size, self.sizes), 0))
            for size in loaded.buffer_sizes
        )
        layout = loaded.last_layout
        self.layout = loaded.last_layout = (
            layout if layout and layout.sizes == needed else ArenaLayout(loaded, needed)
        )
        self.places = self.layout.places

    @cached_property
    def large_ports(self) -> dict[int, Tensor]:
        """By buffer, the inputs and outputs that the CPU's kernels had better use as NumPy arrays, with no copy."""
        loaded, found = self.loaded, {}
        kept = (x for x in loaded.fed if x.name not in loaded.aliases.values())
        written = (x for x in loaded.results if loaded.plan.buffers[x.buffer].kind == "output")
        for tensor in (*kept, *written) if loaded.takes_any_address else ():
            known = self.geometries.get(id(tensor))
            if (
                known
                and known.size >= WORTH_BINDING
                and tensor.buffer in self.places
                and tensor.strides is None
            ):
                found[tensor.buffer] = tensor
        return found

    def without_ports(self) -> SizedPlan:
        """The same with a smaller arena, for runs that bind all inputs and outputs to the caller's memory."""
        other = copy.copy(self)
        other.layout = ArenaLayout(self.loaded, self.layout.sizes, holds_ports=False)
        other.places = other.layout.places
        return other
