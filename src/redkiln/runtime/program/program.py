"""A compiled model on a device."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from redkiln.core.symbolic import evaluate
from redkiln.errors import Error, InputError, ModelError, PrecisionError
from redkiln.plan import Launch, Plan, Signature
from redkiln.plan.model import DRAW, SIZE_TABLE
from redkiln.runtime import dlpack
from redkiln.runtime.buffer import Buffer, Closeable, foreign_array
from redkiln.runtime.capture import check_unsafe, forbid_in_callback
from redkiln.runtime.device import Device
from redkiln.runtime.drivers.base import this_thread
from redkiln.runtime.errors import CaptureUnsupportedError, DriverError
from redkiln.runtime.program import replay_check, timing
from redkiln.runtime.program.execution import Execution
from redkiln.runtime.program.host_run import HostRun, suits
from redkiln.runtime.program.inputs import Value, check_inputs
from redkiln.runtime.program.interpreter import Recording, Walk
from redkiln.runtime.program.loading import LoadedPlan, SizedPlan
from redkiln.runtime.program.plan_cache import MakePlan, PlanCache
from redkiln.runtime.program.seeds import draws
from redkiln.runtime.program.simulation import SimulatedExecution
from redkiln.runtime.program.state import Held, State
from redkiln.runtime.program.status import Status
from redkiln.runtime.program.workspace import Workspace
from redkiln.runtime.queue import Queue
from redkiln.runtime.stream import Stream
from redkiln.runtime.work import Work, require, run_effects
from redkiln.system.forks import Lock

T = TypeVar("T")
_MOST_WIDENINGS = 64  # for one run. Each widens more, so this is only a guard against a fault of ours.


class Widening(Protocol):
    """Tells a Program's planner which nodes to keep in fp32."""

    nodes: tuple[str, ...]

    def widen(self, nodes: Sequence[str], failures: int) -> None: ...


class Program(Closeable):
    """Runs whichever of its plans serves the inputs. Threads may share it; their runs take turns.

    `planner` makes a plan for inputs that none serves, or that none was made to serve well.
    """

    def __init__(
        self,
        signature: Signature,
        device: Device,
        plans: Iterable[Plan] = (),
        planner: MakePlan | None = None,
        widening: Widening | None = None,
    ) -> None:
        self.signature, self.device = signature, device
        self._context, self._widening = device.context, widening
        self._tried: weakref.WeakSet[LoadedPlan] = weakref.WeakSet()  # by `run_async`
        self._plan_cache: PlanCache | None = PlanCache(signature, device, plans, planner)
        self.workspace = Workspace(self._context)
        self._queue = self._context.private_queue()
        self._queues: weakref.WeakSet[Queue] = weakref.WeakSet()  # of callers' streams
        self._lock = Lock()
        self._event: Any = None
        self.draws = draws()
        self._kind = SimulatedExecution if self._context.driver.tracks_writes else Execution
        self._runs_on_host = self._kind is Execution and self._context.driver.shares_host_memory
        self._trust: weakref.WeakKeyDictionary[LoadedPlan, replay_check.Trust] = weakref.WeakKeyDictionary()
        self._ran: Sequence[Sequence[Launch]] | None = None

    def __repr__(self) -> str:
        return f"<Program on {self.device}>"

    def _require_open(self) -> PlanCache:
        if self._plan_cache is None:
            raise self.closed_error()
        return self._plan_cache

    @property
    def plans(self) -> tuple[Plan, ...]:
        return self._require_open().plans

    @property
    def kernels(self) -> tuple[Launch, ...]:
        """The launches of the last run, in order. Before any run, those of the first plan."""
        if self._ran is None:
            return self.plans[0].launches if self.plans else ()
        return tuple(itertools.chain.from_iterable(self._ran))

    @property
    def widened(self) -> tuple[str, ...]:
        """The nodes that runs have found not to fit `precision`. `build` takes them as `keep_fp32`."""
        return self._widening.nodes if self._widening else ()

    def _widen(self, error: PrecisionError, failures: int = 1) -> None:
        if self._widening is None or failures > _MOST_WIDENINGS:
            raise error
        try:
            self._widening.widen(error.nodes, failures)
        except Error as obstacle:
            raise error from obstacle
        self._require_open().clear()

    def _until_it_fits(self, attempt: Callable[..., T], *arguments: Any) -> T:
        failures = 0
        while True:
            try:
                return attempt(*arguments)
            except PrecisionError as error:
                self._widen(error, failures := failures + 1)

    def new_state(self) -> State:
        """For the outputs that come back as inputs: zeros, or no rows along an axis that grows."""
        self._require_open()
        return State(self.device, self.signature.state)

    def run(self, feed: Mapping[str, Any], state: State | None = None) -> dict[str, np.ndarray]:
        """The outputs by name, in the model's order. They belong to the caller.

        A run that fails leaves `state` as it was.
        """
        return self._until_it_fits(self._run, feed, self._checked_state(state))

    def _run(self, feed: Mapping[str, Any], state: State | None) -> dict[str, np.ndarray]:
        inputs, sized = self._checked_inputs(feed, None), None
        if self._runs_on_host and state is None and Buffer not in map(type, inputs.values()):
            sized = self._plan_for(inputs, None)
            with self._lock:
                if run := self._host_run(sized):
                    self._ran = run.ran
                    return run.run(sized, self._with_own_inputs(sized, inputs), self.workspace)
        with self._running(inputs, state, sized) as execution:
            execution.bind_arrays()
            return execution.to_host(self._execute(execution))

    def _host_run(self, sized: SizedPlan) -> HostRun | None:
        """None if the run has to take the general way. Call it with the lock held."""
        self._require_open()
        if self.workspace.pending:
            return None
        runs = self.workspace.host_runs
        if sized not in runs:
            runs[sized] = HostRun(sized, self.workspace, self._queue) if suits(sized) else None
        return runs[sized]

    def _checked_state(self, state: State | None) -> State | None:
        if state is None:
            if self.signature.state:
                raise InputError(
                    "This Program keeps state. Call run(feed, state=...) with one from new_state()."
                )
            return None
        require(self.device, state, State, "The state")
        if state.pairs is not self.signature.state and state.pairs != self.signature.state:
            raise InputError("The state holds other tensors than this Program keeps. Use its new_state().")
        return state

    @contextlib.contextmanager
    def _running(
        self, inputs: Mapping[str, Value], state: State | None, sized: SizedPlan | None = None
    ) -> Iterator[Execution]:
        """A run that the caller waits for. The state moves on only if the block succeeds."""
        with state.lock if state else contextlib.nullcontext():
            held = state.inputs(inputs) if state else {}
            try:
                sized = sized or self._plan_for({**inputs, **held}, None)
            except (InputError, ModelError):
                if state:
                    state.require_same_batch(inputs)
                raise
            with self._lock:
                execution = self._execution(sized, inputs, self._queue)
                execution.bound |= state.bind(held, sized, self._queue) if state else {}
                try:
                    yield execution
                    for value in inputs.values():
                        if isinstance(value, Buffer):
                            value.require_value()
                    if state:
                        state.commit(held, sized)
                except BaseException:
                    if state and execution.has_begun:
                        self._queue.drain()
                        state.roll_back(held, sized, execution.walk(Walk).span)
                    raise

    def run_async(
        self, feed: Mapping[str, Any], stream: Stream, outputs: Mapping[str, Any] | None = None
    ) -> dict[str, Buffer]:
        """Put a run on `stream`, or into its capture. Inputs and `outputs` are Buffers or DLPack arrays.

        An output that is not given is allocated. A failed check comes out of `stream.synchronize()`.
        """
        require(self.device, stream, Stream, "The stream")
        if self.signature.state:
            raise InputError(
                "A failed run has to put its state back, so a Program with state takes only `run`."
            )
        return self._until_it_fits(self._run_async, feed, stream, outputs)

    def _run_async(
        self, feed: Mapping[str, Any], stream: Stream, outputs: Mapping[str, Any] | None
    ) -> dict[str, Buffer]:
        inputs, sized = self.accept(feed, stream)
        given = self._accept_outputs(outputs or {}, stream)
        queue, driver = stream.queue, self._context.driver
        with self._lock:
            if stream.active_capture and sized.loaded.draws:
                raise CaptureUnsupportedError(
                    "This Program cannot be captured: every replay would repeat its random numbers. "
                    "Run it outside the capture."
                )
            if stream.active_capture:
                return self._record(sized, inputs, given, stream)
            queue.uses += 1  # From here on, the run before this one cannot be repeated.
            execution = self._execution(sized, inputs, queue)
            execution.bind_outputs(given)
            self._queues.add(queue)
            results = None
            try:
                results = execution.to_buffers(self._execute(execution))
                stream.account_for(inputs, results)
            finally:
                self._event = self._event or driver.create_event(timing=False)
                driver.record(self._event, queue.handle)
                self.workspace.pending = queue.handle, self._event
                queue.keep(self.workspace.arena)
                for span in execution.bound.values():
                    queue.keep(span.memory)
                if execution.status:
                    self._check_later(execution.status, queue, inputs, results)
        if self._widening and sized.loaded.plan.watches and sized.loaded not in self._tried:
            self._tried.add(sized.loaded)  # Most overflows are the model's own, and show at once.
            queue.drain()
        return results

    def _check_later(
        self, status: Status, queue: Queue, inputs: Mapping[str, Value], results: Mapping[str, Buffer] | None
    ) -> None:
        """A run can be repeated only if it alone set the status, and nothing queued since may have read it."""
        is_alone, uses = not queue.holds(status), queue.uses + 1

        def check() -> None:
            try:
                status.check()
            except PrecisionError as error:
                self._widen(error)
                if results is None or not is_alone or queue.uses != uses or queue.abandoned:
                    remedy = "This Program has now done that itself, so you can run it again."
                    raise PrecisionError(f"{error} {remedy}", error.nodes) from None
                self._until_it_fits(self._repeat, inputs, results)

        queue.keep(status, (check if self._widening and status.watches else status.check,))

    def _repeat(self, inputs: Mapping[str, Value], outputs: Mapping[str, Buffer]) -> None:
        sized = self._plan_for(inputs, None)
        with self._lock:
            execution = self._execution(sized, inputs, self._queue)
            execution.bind_outputs(outputs)
            execution.to_buffers(self._execute(execution))
            self._queue.finish()
            if execution.status:
                execution.status.check()

    def time(self, feed: Mapping[str, Any], repeats: int = 20, state: State | None = None) -> list[float]:
        """The seconds of each of `repeats` runs, on the device's clock and with the inputs already there.

        All are the step after `state`, or after a new one. They work on a copy of it.
        """
        return self._until_it_fits(self._time, feed, repeats, state)

    def _trial_state(self, state: State | None) -> State:
        return state.copy() if state is not None and self._checked_state(state) else self.new_state()

    def _time(self, feed: Mapping[str, Any], repeats: int, state: State | None) -> list[float]:
        with self._running(self._checked_inputs(feed, None), self._trial_state(state)) as execution:
            execution.to_host(self._execute(execution))

            def replay() -> None:
                walk = execution.walk(execution.walker)
                walk.patient = False
                walk.steps(walk.plan.steps)

            return timing.measure(self._queue, replay, repeats + 1)[1:]

    def profile(
        self, feed: Mapping[str, Any], repeats: int = 10, state: State | None = None
    ) -> list[tuple[Launch, float]]:
        """Each launch of a run, and the seconds that it takes alone."""
        return self._until_it_fits(self._profile, feed, repeats, state)

    def _profile(
        self, feed: Mapping[str, Any], repeats: int, state: State | None
    ) -> list[tuple[Launch, float]]:
        with self._running(self._checked_inputs(feed, None), self._trial_state(state)) as execution:
            walk = execution.walk(timing.Profiling)
            walk.repeats, walk.seconds = max(repeats, 1), []
            execution.begin(walk)
            walk.run()
            execution.to_host(walk)
            return list(zip(itertools.chain.from_iterable(walk.ran), walk.seconds, strict=True))

    def close(self) -> None:
        """Wait for its runs, and give back all device memory that no captured graph needs."""
        with self._lock:
            plan_cache, self._plan_cache, self._event = self._plan_cache, None, None
            # Emptied rather than dropped, because the traceback of a failed run still refers to them.
            self.workspace.clear()
            if plan_cache:
                plan_cache.unload()
        if not self._context.driver.captures and not this_thread.in_callback:
            for queue in (self._queue, *self._queues.intersection(self._context.busy.copy())):
                with contextlib.suppress(DriverError):  # A lost device must not stop a clean-up.
                    queue.drain()

    def _share(self, stream: Stream | None, value: Any) -> Value:
        if isinstance(value, Buffer):
            require(self.device, value, Buffer, "The buffer")
            if stream is None:
                self._context.order_after_all(self._queue.handle)
            return value
        on_host = int(value.__dlpack_device__()[0]) in dlpack.HOST_TYPES
        if on_host and (stream is None or not self._context.driver.shares_host_memory):
            return foreign_array(dlpack.take(value), on_host=True).as_array()
        return self.device.from_dlpack(value, stream)

    def accept(self, feed: Mapping[str, Any], stream: Stream | None) -> tuple[dict[str, Value], SizedPlan]:
        """The checked inputs, and the plan that serves them."""
        inputs = self._checked_inputs(feed, stream)
        return inputs, self._plan_for(inputs, stream)

    def _checked_inputs(self, feed: Mapping[str, Any], stream: Stream | None) -> dict[str, Value]:
        self._require_open()
        if stream is None:
            check_unsafe(self._context, "wait for a Program", waits=True)
        else:
            forbid_in_callback("run a Program")
        return check_inputs(self.signature, feed, partial(self._share, stream))

    def _plan_for(self, inputs: Mapping[str, Value | Held], stream: Stream | None) -> SizedPlan:
        def read(name: str) -> np.ndarray:
            if isinstance(value := inputs[name], np.ndarray):
                return value
            if stream and stream.active_capture:
                raise CaptureUnsupportedError(
                    f"The values of the input {name!r} decide a shape, so during a capture it must be a "
                    "NumPy array."
                )
            return value.read_on(stream.queue if stream else self._queue)

        return self._require_open().choose(inputs, read)

    def _accept_outputs(self, outputs: Mapping[str, Any], stream: Stream) -> dict[str, Buffer]:
        names, given = [port.name for port in self.signature.outputs], {}
        for name, value in outputs.items():
            if name not in names:
                raise InputError(
                    f"There is no output {name!r}. The model gives {', '.join(map(repr, names))}."
                )
            given[name] = value if isinstance(value, Buffer) else self.device.from_dlpack(value, stream)
            require(self.device, given[name], Buffer, f"The output {name!r}")
        return given

    def _execution(self, sized: SizedPlan, inputs: Mapping[str, Value], queue: Queue) -> Execution:
        """Call it with the lock held. There is one workspace, so a run waits for the one before it."""
        self._require_open()
        workspace, blocking = self.workspace, queue is self._queue
        if workspace.dirty:  # An interrupted run may still be going.
            self._queue.finish()
        if workspace.pending and workspace.pending[0] is not queue.handle:
            queue.driver.wait(queue.handle, workspace.pending[1])
        was_dirty = workspace.dirty
        execution = self._kind(
            self.device, sized, workspace, queue, self._with_own_inputs(sized, inputs), blocking
        )
        if was_dirty and blocking and execution.status:
            execution.status.reset()
        return execution

    def _with_own_inputs(self, sized: SizedPlan, inputs: Mapping[str, Value]) -> Mapping[str, Value]:
        if table := sized.loaded.plan.size_table:
            inputs = {
                **inputs,
                SIZE_TABLE: np.array([evaluate(size, sized.sizes) for size in table], np.int64),
            }
        return {**inputs, DRAW: next(self.draws)} if sized.loaded.draws else inputs

    def _execute(self, execution: Execution) -> Walk:
        walk = execution.walk(execution.walker)
        execution.begin(walk)
        if walk.graphs and self._context.driver.foreign_graphs:
            sized, addresses = execution.sized, [span.address for span in execution.bound.values()]
            trust = self._trust.setdefault(sized.loaded, replay_check.Trust())
            if trust.wants_check(sized.sizes, addresses):
                replay_check.check(partial(execution.walk, Walk))
                walk = execution.walk(execution.walker)
        walk.run()
        self._ran = walk.ran
        return walk

    def _record(
        self, sized: SizedPlan, inputs: Mapping[str, Value], given: Mapping[str, Buffer], stream: Stream
    ) -> dict[str, Buffer]:
        """The graph gets working memory of its own, since it may run at any time."""
        self._require_open()
        workspace = Workspace(self._context)
        inputs = self._with_own_inputs(sized, inputs)
        execution = self._kind(self.device, sized, workspace, stream.queue, inputs, blocking=False)
        execution.bind_outputs(given)
        walk = execution.walk(Recording)
        execution.begin(walk)
        walk.run()
        results = execution.to_buffers(walk)
        checks = (execution.status.check,) if execution.status else ()
        label = f"program of {sum(map(len, walk.ran))} kernels"
        stream.enqueue(
            Work("child", label, walk.schedule.items, checks, effects=run_effects(inputs, results))
        )
        self._ran = walk.ran
        return results
