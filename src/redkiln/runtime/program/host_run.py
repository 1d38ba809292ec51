"""The short way through `Program.run` on the CPU, where a general run takes longer than a small model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from redkiln.plan import Segment, Tensor
from redkiln.runtime.drivers.base import Relauncher
from redkiln.runtime.program.interpreter import Walk
from redkiln.runtime.program.loading import SizedPlan
from redkiln.runtime.program.results import ResultMemory
from redkiln.runtime.program.workspace import Workspace
from redkiln.runtime.queue import Queue


def large_arrays(
    sized: SizedPlan, inputs: Mapping[str, Any], results: ResultMemory
) -> dict[int, tuple[np.ndarray, int]]:
    """By buffer, each array that kernels use where it lies, and its address. An output's is new bytes."""
    found = {}
    for buffer, tensor in sized.large_ports.items():
        if sized.loaded.plan.buffers[buffer].kind == "output":
            found[buffer] = results.take(tensor.name, sized.places[buffer][1], may_grow=bool(sized.sizes))
        elif (
            isinstance(x := inputs[tensor.name], np.ndarray)
            and x.dtype == tensor.dtype
            and x.flags.c_contiguous
            and x.flags.aligned
        ):
            found[buffer] = x, x.ctypes.data
    return found


def suits(sized: SizedPlan) -> bool:
    """Whether the plan is one list of launches, whose results each have a buffer of their own."""
    loaded, plan = sized.loaded, sized.loaded.plan
    is_flat = len(plan.steps) == 1 and isinstance(plan.steps[0], Segment) and not loaded.late
    own = {x.buffer for x in plan.outputs if plan.buffers[x.buffer].kind == "output"}
    are_known = all(id(x) in sized.geometries for x in (*plan.inputs, *plan.outputs))
    return is_flat and are_known and len(own) == len(plan.outputs) and not loaded.state


class HostRun:
    """For one sized plan and one arena. Only the addresses of large arrays change from run to run."""

    def __init__(self, sized: SizedPlan, workspace: Workspace, queue: Queue) -> None:
        loaded, (segment,) = sized.loaded, sized.loaded.plan.steps
        assert isinstance(segment, Segment)
        workspace.fit(sized)
        self._status = None if loaded.status is None else workspace.status(loaded.reports, queue)
        fetch = self._status.fetch if self._status else ()
        self._fetch = [(copy.target.bytes(), copy.source.bytes()) for copy in fetch]
        walk = Walk(sized, workspace, queue, {}, self._status)
        bound = walk.bind(segment)
        self.ran, self._stream = [bound.launches], queue.handle
        relauncher, slots = walk.relauncher(bound)
        self._slots, self._launch = relauncher or Relauncher(memoryview(b""), lambda stream: None)
        self._moves = [(*x, self._slots[x[0]]) for x in slots if x[1] in sized.large_ports]

        def in_arena(tensor: Tensor) -> tuple[str, int, np.ndarray]:
            span, dtype, shape, strides = walk.tensor(tensor)
            return (
                tensor.name,
                tensor.buffer,
                np.ndarray(shape, dtype, span.bytes() if span.size else None, 0, strides),
            )

        self._inputs = [in_arena(x) for x in loaded.fed if x.buffer in loaded.movable(segment)]
        self._outputs = list(map(in_arena, loaded.results))

    def run(self, sized: SizedPlan, inputs: Mapping[str, Any], workspace: Workspace) -> dict[str, np.ndarray]:
        """The inputs are NumPy arrays, and no other run is under way."""
        if workspace.dirty:
            workspace.zeroed.bytes()[:] = 0
            if self._status:
                self._status.reset()
        workspace.dirty = True
        large = large_arrays(sized, inputs, workspace.results) if self._moves else {}
        for name, buffer, place in self._inputs:
            if buffer not in large:
                place[...] = inputs[name]
        for slot, buffer, offset, in_arena in self._moves:
            self._slots[slot] = large[buffer][1] + offset if buffer in large else in_arena
        self._launch(self._stream)
        if self._status:
            for mirror, word in self._fetch:
                mirror[...] = word
            self._status.check()
        workspace.dirty = False
        return {
            name: np.ndarray(place.shape, place.dtype, large[buffer][0]) if buffer in large else place.copy()
            for name, buffer, place in self._outputs
        }
