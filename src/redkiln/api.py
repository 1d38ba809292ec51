"""`compile` and `build`."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from redkiln.codegen.backends import default_backend
from redkiln.compiler.frontends import NeedsValue
from redkiln.compiler.graph.ops.custom import CustomOperator
from redkiln.compiler.lowering.outline import outline_of, tasks_of
from redkiln.compiler.options import Options, names
from redkiln.compiler.planner import Planner
from redkiln.compiler.ranges import Ranges, checked_ranges, cover
from redkiln.compiler.shapes import Request, Values, checked_shapes, request_for, require_all
from redkiln.compiler.sources import Source
from redkiln.compiler.state import Pairs, state_pairs, without_state
from redkiln.compiler.varying import Varying, reading
from redkiln.compiler.widening import Widening
from redkiln.core.symbolic import Guard
from redkiln.core.targets import Target
from redkiln.core.targets.lists import TargetChoice, choose_targets
from redkiln.errors import InputError, ModelError, UnsupportedError
from redkiln.plan import Bundle, Plan
from redkiln.plan.model import StatePair
from redkiln.runtime import Device, Program, open_device
from redkiln.runtime.discovery import present_chips
from redkiln.runtime.targets import target_of
from redkiln.system import settings
from redkiln.tuning.choices import Choices
from redkiln.tuning.options import Tuning, tuning_for


def compile(
    model: Any,
    device: str | Device = "auto",
    *,
    shapes: Mapping[str, Sequence[int] | int] | None = None,
    precision: str = "model",
    backend: str | None = None,
    keep_fp32: Iterable[str] = (),
    operators: Iterable[CustomOperator] = (),
    tune: str | Tuning = "off",
    state: Pairs = None,
) -> Program:
    """Compile `model` (a path, bytes or an onnx.ModelProto) for `device`.

    With open dimensions that `shapes` does not fix, the work is done at the first run, and the
    plan then serves other sizes too. `keep_fp32` names nodes that `precision` must not narrow.
    `operators` implement the model's operators of other domains: see `redkiln.kernel.Operator`.
    `tune` (quick, full or exhaustive) times configs on the device first, and keeps the winners for later.
    `state` maps outputs to the inputs as which they come back, or is "auto": see `Program.new_state`.
    """
    opened, tuning = open_device(device), tuning_for(tune)
    first = planner_for(model, opened, precision, backend, keep_fp32, operators)
    source, signature = first.source, first.source.signature
    fixed, plans = checked_shapes(signature, shapes), []
    pairs = state_pairs(signature, state, shapes)
    widening, varying = Widening(_with_state(first, pairs)), Varying()

    def plan(request: Request, values: Values, any_example: bool = False) -> Plan:
        return varying.plan(widening.planner, functools.partial(make, request, values, any_example))

    def make(request: Request, values: Values, any_example: bool, planner: Planner) -> Plan:
        if tuning:
            from redkiln.tuning.tuner import tuned_plan  # Most programs never need its import.

            # Kernels are timed on fed inputs. The plan with state then finds their winners in the database.
            tuned = tuned_plan(_with_state(planner, ()), opened, tuning, request, values, any_example)
            if not pairs:
                return tuned
        return planner.plan(request, values, Choices.for_device(planner.target, opened), any_example)

    if all(port.name in fixed for port in signature.inputs):
        with contextlib.suppress(NeedsValue):
            plans.append(plan(fixed, {}))
    if (
        not plans
        or plans[0].fixed_inputs
        or signature.optional_inputs
        or fixed != checked_shapes(signature, None)
    ):
        source.model  # noqa: B018  (Later plans must not depend on the file's still being there.)

    def plan_for(inputs: Values) -> Plan:
        seen = {name: x.shape for name, x in inputs.items()}
        request = request_for(signature, fixed, seen, pairs)
        return plan(request, inputs, any_example=True)

    return Program(without_state(signature, pairs), opened, plans, plan_for, widening)


def _with_state(planner: Planner, pairs: tuple[StatePair, ...]) -> Planner:
    return replace(planner, options=replace(planner.options, state=pairs))


def build(
    model: Any,
    targets: str | Iterable[str] | None = None,
    *,
    shapes: Mapping[str, Sequence[int | range] | int | range] | None = None,
    precision: str = "model",
    backend: str | None = None,
    keep_fp32: Iterable[str] = (),
    operators: Iterable[CustomOperator] = (),
    cluster: str | None = None,
    state: Pairs = None,
) -> Bundle:
    """Compile `model` for each of `targets`, with no device. `shapes` gives each open dimension a size or a range.

    `cluster` is the address of a Dask scheduler, whose workers then share the targets among them.
    The bundle keeps `state`, which is as for `compile`.
    """
    chosen = {target.name: target for target in targets_for(targets).targets}
    keep_fp32 = names(keep_fp32)
    options = {name: options_for(precision, backend, keep_fp32, target) for name, target in chosen.items()}
    source = Source(model, operators)
    spans = checked_ranges(source.signature, shapes)
    require_all(source.signature, spans)
    pairs = state_pairs(source.signature, state, shapes)
    signature = without_state(source.signature, pairs)
    planners = [
        Planner(source, replace(options[name], state=pairs, guess=True), x) for name, x in chosen.items()
    ]
    if cluster is None:
        return Bundle(signature, tuple(plan for planner in planners for plan in _plans(planner, spans, {})))
    if operators:
        raise InputError("a cluster's workers do not have your operators. Build this model without it.")
    from redkiln.cluster import remote  # It needs Dask, which is an extra.

    wanted = [
        (p, request)
        for p in planners
        for request in cover(source, spans, functools.partial(_guards, p), state=pairs)
    ]
    return Bundle(signature, remote.build(cluster, model, wanted))


def _plans(planner: Planner, shapes: Ranges, values: Values) -> list[Plan]:
    """A switch among the inputs, such as a decoder's `use_cache_branch`, gets plans for both positions.

    The sizes that other inputs decide are read in each run, if the operators allow that.
    """
    try:
        return _covering(planner, shapes, values)
    except NeedsValue as need:
        name = need.name
        switches = {port.name for port in planner.source.signature.inputs if port.dtype == np.bool_}
        if name not in switches and name not in planner.varying:
            with contextlib.suppress(ModelError, UnsupportedError):
                return _plans(reading(planner, name), shapes, values)
        if name not in switches or set(shapes[name]) - {1}:
            raise
    return [
        plan
        for position in (False, True)
        for plan in _plans(planner, shapes, {**values, name: np.full((1,) * len(shapes[name]), position)})
    ]


def _covering(planner: Planner, shapes: Ranges, values: Values) -> list[Plan]:
    made: dict[str, Plan] = {}
    choices = Choices.for_target(planner.target)

    def plan(request: Request) -> Plan:
        if repr(request) not in made:
            made[repr(request)] = planner.plan(request, values, choices)
        return made[repr(request)]

    state, varying = planner.options.state, planner.varying
    requests = cover(planner.source, shapes, lambda request: plan(request).guards, values, state, varying)
    return list(map(plan, requests))


def _guards(planner: Planner, request: Request) -> tuple[Guard, ...]:
    """Those of the plan that a worker will make. Tracing its kernels finds them, with nothing compiled."""
    graph, choices = planner.graph(request, {}), Choices.for_target(planner.target)
    for task in {task.key: task for task in tasks_of(outline_of(planner.analyse(graph)))}.values():
        task.trace(choices)
    return graph.env.guards


def targets_for(given: str | Iterable[str] | None) -> TargetChoice:
    choice = choose_targets(given, present_chips)
    logging.getLogger("redkiln").info("%s", choice)
    return choice


def planner_for(
    model: Any,
    device: Device,
    precision: str = "model",
    backend: str | None = None,
    keep_fp32: Iterable[str] = (),
    operators: Iterable[CustomOperator] = (),
) -> Planner:
    target = target_of(device)
    options = options_for(precision, backend, keep_fp32, target)
    return Planner(Source(model, operators), options, target)


def options_for(precision: str, backend: str | None, keep_fp32: Iterable[str], target: Target) -> Options:
    kept = tuple(sorted(names(keep_fp32)))
    return Options(precision, backend or default_backend(target), kept, settings.MLIR_ENABLE_SPLITK.get())
