"""One run of a Program: getting the inputs in, walking the plan, and getting the outputs out."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar, TypeVar

import numpy as np

from redkiln.errors import InputError
from redkiln.plan import Tensor
from redkiln.plan.model import describe
from redkiln.runtime.buffer import Buffer
from redkiln.runtime.device import Device
from redkiln.runtime.drivers.operations import ALIGNMENT, Allocation, Copy, Fill, Span
from redkiln.runtime.program.host_run import large_arrays
from redkiln.runtime.program.inputs import Value
from redkiln.runtime.program.interpreter import Walk
from redkiln.runtime.program.loading import SizedPlan
from redkiln.runtime.program.workspace import Workspace
from redkiln.runtime.queue import Queue
from redkiln.runtime.strided import Strided, copies
from redkiln.runtime.work import overlap

W = TypeVar("W", bound=Walk)


class Execution:
    """A blocking one may use the workspace's pinned memory, because nothing else is under way."""

    walker: ClassVar[type[Walk]] = Walk
    stages_inputs: ClassVar[bool] = True

    def __init__(
        self,
        device: Device,
        sized: SizedPlan,
        workspace: Workspace,
        queue: Queue,
        inputs: Mapping[str, Value],
        blocking: bool,
    ) -> None:
        self.device, self.sized, self.workspace, self.queue = device, sized, workspace, queue
        self.plan, self._inputs, self._blocking = sized.loaded.plan, inputs, blocking
        self.bound: dict[int, Span] = {}
        self.has_begun = False  # From then on, the undo records are this run's.
        self._outputs: dict[str, Buffer] = {}
        self._given: list[Allocation] = []  # memory that kernels write in place, and the caller then owns
        self._late_results: dict[int, Callable[[int], Span]] = {}
        workspace.fit(sized)
        self.status = None if sized.loaded.status is None else workspace.status(sized.loaded.reports, queue)
        for tensor in self.sized.loaded.fed:
            if isinstance(value := inputs[tensor.name], Buffer):
                self._bind(tensor, value)

    def walk(self, kind: type[W]) -> W:
        walk = kind(self.sized, self.workspace, self.queue, self.bound, self.status)
        walk.late_results = self._late_results
        return walk

    def _bind(self, tensor: Tensor, buffer: Buffer) -> None:
        """Let the kernels use the caller's memory, if it is as they expect. Else it is copied."""
        given, place = buffer.strided, self.sized.places.get(tensor.buffer)
        near = self.queue.driver.shares_host_memory or not given.span.memory.on_host
        fits = (
            place
            and 0 < self.sized.geometries[id(tensor)].size <= given.span.size
            and given.span.address % ALIGNMENT == 0
        )
        if near and fits and given.has_strides(self.sized.geometries[id(tensor)].strides):
            self.bound.setdefault(tensor.buffer, given.span)

    def bind_arrays(self) -> None:
        """Let the CPU's kernels read large inputs, and write large outputs, as NumPy arrays with no copy."""
        loaded, memory, given = self.sized.loaded, self.workspace.results, self._given
        for buffer, (array, _) in large_arrays(self.sized, self._inputs, memory).items():
            self.bound[buffer] = span = Span.of_array(array)
            if self.plan.buffers[buffer].kind == "output":
                given.append(span.memory)

        def result(name: str, size: int) -> Span:
            """It does not refer to this run, or a cycle would keep the caller's arrays alive."""
            span = Span.of_array(memory.take(name, size, may_grow=True)[0])
            given.append(span.memory)
            return span

        for tensor in loaded.results if loaded.takes_any_address else ():
            if tensor.buffer in loaded.late and self.plan.buffers[tensor.buffer].kind == "output":
                self._late_results[tensor.buffer] = partial(result, tensor.name)

    def bind_outputs(self, given: Mapping[str, Buffer]) -> None:
        """Use these buffers, and make the others, except where the run has yet to find a shape."""
        taken = {name: value for name, value in self._inputs.items() if isinstance(value, Buffer)}
        aliases = self.sized.loaded.aliases
        self._outputs = {name: taken[other] for name, other in aliases.items() if other in taken} | dict(
            given
        )
        for name, buffer in given.items():
            for other, value in taken.items():
                is_alias = aliases.get(name) == other and buffer.address == value.address
                if not is_alias and overlap(buffer.strided, value.strided):
                    raise InputError(f"The output {name!r} shares memory with {other!r}. Give it its own.")
            taken[name] = buffer
        for tensor in self.sized.loaded.results:
            if known := self.sized.geometries.get(id(tensor)):
                buffer = self._output(tensor, known.shape)
                if self.plan.buffers[tensor.buffer].kind == "output":
                    self._bind(tensor, buffer)

    def _output(self, tensor: Tensor, shape: tuple[int, ...]) -> Buffer:
        buffer = self._outputs.get(tensor.name)
        if buffer is None:
            span = self.device.context.allocate(int(np.prod(shape)) * tensor.dtype.itemsize)
            buffer = self._outputs[tensor.name] = Buffer(self.device, span, tensor.dtype, shape)
        elif (buffer.dtype, buffer.shape) != (tensor.dtype, shape):
            raise InputError(
                f"The output {tensor.name!r} is {describe(tensor.dtype, shape)} for these inputs, but its "
                f"buffer is {describe(buffer.dtype, buffer.shape)}."
            )
        return buffer

    def _copy(self, walk: Walk, target: Strided, source: Strided) -> None:
        if target.span.address != source.span.address:
            # Of an axis that the target broadcasts, one element is all there is to copy.
            shape = tuple(
                n if stride else min(n, 1) for n, stride in zip(target.shape, target.strides, strict=True)
            )
            for operation in copies(target._replace(shape=shape), source._replace(shape=shape)):
                walk.submit(operation)

    def begin(self, walk: Walk) -> None:
        """Put the inputs in place."""
        workspace = self.workspace
        if workspace.dirty:
            walk.clear_zeroed()
        workspace.dirty, layout = True, self.sized.layout
        if layout.undo_end > layout.inputs_end:
            walk.submit(
                Fill.flat(workspace.arena.at(layout.inputs_end, layout.undo_end - layout.inputs_end), 0xFF)
            )
        self.has_begun = True
        staged, on_device = [], []
        for tensor in self.sized.loaded.fed:
            value = self._inputs[tensor.name]
            if isinstance(value, Buffer):
                on_device.append((tensor, value.strided))
            elif tensor.buffer in self.bound:
                continue
            elif self._blocking and self.stages_inputs:
                staged.append((tensor, value))
            else:
                dense = value.astype(tensor.dtype, order="C", copy=False)
                on_device.append((tensor, Strided.of_array(dense)))
        if staged:
            self._stage(walk, staged)
        for tensor, source in on_device:
            self._copy(walk, walk.tensor(tensor), source)

    def _host_side(self) -> Span:
        """The start of the arena, or a pinned mirror of it."""
        if self.queue.driver.shares_host_memory:
            return self.workspace.arena
        return self.workspace.fit_staging(self.sized.layout.outputs_end)

    def _stage(self, walk: Walk, arrays: list[tuple[Tensor, np.ndarray]]) -> None:
        host, places = self._host_side(), self.sized.places
        block = host.bytes()
        for tensor, array in arrays:
            if array.size:
                strides = self.sized.geometries[id(tensor)].strides
                np.ndarray(array.shape, tensor.dtype, block, places[tensor.buffer][0], strides)[...] = array
        start = min(places[tensor.buffer][0] for tensor, _ in arrays)
        size = max(sum(places[tensor.buffer]) for tensor, _ in arrays) - start
        if size and host is not self.workspace.arena:
            walk.submit(Copy.flat(self.workspace.arena.at(start), host.at(start), size))

    def to_host(self, walk: Walk) -> dict[str, np.ndarray]:
        sized, context, host = self.sized, self.workspace.context, self._host_side()
        start, size = sized.layout.undo_end, sized.layout.outputs_end - sized.layout.undo_end
        if size and host is not self.workspace.arena:
            walk.submit(Copy.flat(host.at(start), self.workspace.arena.at(start), size))
        self.queue.finish()
        self.workspace.pending = None
        if self.status:
            self.status.check()
        results, block = {}, host.bytes()
        for tensor in self.sized.loaded.results:
            span, dtype, shape, strides = walk.tensor(tensor)
            place = None if tensor.buffer in self.bound else sized.places.get(tensor.buffer)
            if span.memory in self._given:
                self._given.remove(span.memory)  # Another output in the same buffer is a copy.
                results[tensor.name] = np.ndarray(shape, dtype, span.bytes(), 0, strides)
            elif place and span.size and self.plan.buffers[tensor.buffer].kind == "output":
                results[tensor.name] = np.ndarray(shape, dtype, block, place[0], strides).copy()
            else:
                results[tensor.name] = context.read(span).view(dtype).reshape(shape)
        self.workspace.dirty = False
        return results

    def to_buffers(self, walk: Walk) -> dict[str, Buffer]:
        results = {}
        for tensor in self.sized.loaded.results:
            source = walk.tensor(tensor)
            results[tensor.name] = buffer = self._output(tensor, source.shape)
            self._copy(walk, buffer.strided, source)
        self.workspace.dirty = False
        return results
