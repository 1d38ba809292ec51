"""Puts a plan together: the outline's tasks, their kernels, and the schedule."""

from dataclasses import replace
from typing import NamedTuple

from redkiln.codegen import ir
from redkiln.compiler.graph import Graph
from redkiln.compiler.lowering import watchdog
from redkiln.compiler.lowering.analysis import Analysis
from redkiln.compiler.lowering.kernels import build_kernels
from redkiln.compiler.lowering.outline import outline_of, steps_of, tasks_of
from redkiln.compiler.lowering.schedule import schedule
from redkiln.compiler.lowering.tasks import Choose, GroupTask, Task
from redkiln.compiler.lowering.tracers import Compile
from redkiln.core import symbolic
from redkiln.core.dtypes import I64
from redkiln.core.symbolic import Guard
from redkiln.plan import Launch, Plan, Segment, Tensor
from redkiln.plan.model import SIZE_TABLE

_OVERLAPPING_LAUNCHES = 12
_PREFERRED_RANGE = 6  # A plan is kept for inputs of up to this many times more or fewer elements.


class LaunchOrigin(NamedTuple):
    """What a launch was made from."""

    task: GroupTask
    problem: str


class LoweredPlan(NamedTuple):
    plan: Plan
    kernels: list[ir.Kernel]  # one for each of the plan's binaries
    origins: dict[str, LaunchOrigin]  # by the launch's name


def lower(analysis: Analysis, choose: Choose, compile: Compile, in_parallel: bool) -> LoweredPlan:
    graph, outline = analysis.graph, outline_of(analysis)
    tasks = list(tasks_of(outline))
    built = build_kernels(tasks, choose, compile, in_parallel)
    binaries = {traced: binary for kernels in built.values() for traced, binary in kernels}
    numbers = {traced: number for number, traced in enumerate(binaries)}

    launches: list[Launch] = []
    spans: dict[Task, range] = {}
    origins: dict[str, LaunchOrigin] = {}
    for task in tasks:
        start = len(launches)
        for traced, _ in built[task.key]:
            first = len(launches)
            for launch in watchdog.parts(task.launch(traced), traced.starts):
                launches.append(
                    replace(launch, binary=numbers[traced], name=f"{launch.name}_{len(launches)}")
                )
        spans[task] = range(start, len(launches))
        if isinstance(task, GroupTask):
            origins |= {launch.name: LaunchOrigin(task, traced.problem) for launch in launches[first:]}

    window = _OVERLAPPING_LAUNCHES if analysis.target.overlaps else 1
    launches, buffers = schedule(
        launches,
        [*binaries.values()],
        analysis.buffers.all,
        graph.env.example,
        window,
        analysis.lasting_buffers(),
        analysis.buffers.overwritten,
    )
    known = {var.name for x in graph.inputs.values() for var in symbolic.variables(*x.shape)}
    steps = tuple(steps_of(outline, launches, spans, list(graph.env.deferred_guards), known))
    inputs, table = analysis.placement.inputs, tuple(analysis.buffers.size_table)
    if table:
        inputs += (Tensor(SIZE_TABLE, I64, (len(table),), analysis.buffers.table()),)
    plan = Plan(
        target=analysis.target.name,
        inputs=inputs,
        outputs=analysis.placement.outputs,
        buffers=tuple(buffers),
        binaries=tuple(binaries.values()),
        steps=steps or (Segment(()),),
        weights=analysis.buffers.weights,
        guards=graph.env.guards,
        preferences=_preferences(graph) + watchdog.preferences(launches, analysis.target, graph.env),
        fixed_inputs=graph.fixed_inputs,
        checks=tuple(analysis.buffers.checks),
        watches=tuple(analysis.buffers.watches),
        size_table=table,
        undo=tuple(analysis.buffers.undo.values()),
    )
    return LoweredPlan(plan, [traced.kernel for traced in binaries], origins)


def _preferences(graph: Graph) -> tuple[Guard, ...]:
    elements = sum(symbolic.product(x.shape) for x in graph.inputs.values() if not x.is_static)
    if graph.state or not (
        usual := graph.env.example(elements)
    ):  # A conversation must not stall as it grows.
        return ()
    return Guard(elements * _PREFERRED_RANGE - usual, ">="), Guard(usual * _PREFERRED_RANGE - elements, ">=")
