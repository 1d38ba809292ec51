"""`redkiln tune`."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from redkiln.cli import common
from redkiln.cli.rocm_text import say
from redkiln.errors import InputError

if TYPE_CHECKING:
    from redkiln.tuning.notation import Problem
    from redkiln.tuning.session import Session


def tune(
    source: Annotated[
        Path, typer.Argument(metavar="MODEL|PROBLEM_LIST", help="A model, or problems in rocMLIR's notation.")
    ],
    effort: Annotated[str, typer.Option("--effort", "--tune", help="quick, full or exhaustive.")] = "quick",
    limit: Annotated[int | None, typer.Option(min=1, help="The most candidates for one problem.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Start no new candidate after this time.")] = None,
    log: Annotated[Path | None, typer.Option(help="Append every measurement here, as JSON lines.")] = None,
    device: common.DeviceOption = "auto",
    precision: common.PrecisionOption = "model",
    backend: common.BackendOption = None,
    shape: common.ShapeOption = None,
    inputs: common.InputsOption = None,
    keep_fp32: common.KeepOption = None,
) -> None:
    """Time kernels' configs on a device, and keep the fastest for every later compile and build."""
    from redkiln.compiler.api import planner_for
    from redkiln.compiler.shapes import checked_shapes, request_for, require_all
    from redkiln.compiler.tuner import Tuner
    from redkiln.runtime import open_device
    from redkiln.runtime.program.inputs import check_inputs
    from redkiln.tuning import Tuning, lists, models

    start, tuning = time.perf_counter(), Tuning(effort, limit, seconds, log)
    if common.is_bundle(source):
        raise InputError(f"{source} is a bundle. Tune the model that it was built from, and build it again.")
    problems = _tunable(source) if lists.is_list(source) else None
    opened = open_device(device)
    say(f"Device: {opened.reason}", error=True)
    model = source if problems is None else models.problem_model(*problems)
    planner = planner_for(model, opened, precision, backend, keep_fp32 or (), tune=tuning)
    signature = planner.source.signature
    fixed, values = checked_shapes(signature, common.parse_shapes(shape)), {}
    if inputs:
        values = check_inputs(signature, common.read_arrays(inputs, signature), lambda array: array)
    else:
        require_all(signature, fixed)
    request = (
        request_for(signature, fixed, {name: x.shape for name, x in values.items()}) if values else fixed
    )
    tuner = Tuner(planner, request, values)
    try:
        tuner.explore()
        if problems is None:
            tuner.conclude()
        else:
            tuner.session.store_as_listed(problems)
    except KeyboardInterrupt:
        say("Interrupted. What was measured is kept: the same command goes on from here.", error=True)
        raise typer.Exit(130) from None
    _report(tuner.session)
    say(
        f"Tuned in {time.perf_counter() - start:.1f} s. The choices are in {tuner.session.notebook.database.path}."
    )
    if any(outcome.failure for outcome in tuner.session.outcomes.values()):
        sys.exit(1)


def _tunable(path: Path) -> list[Problem]:
    from redkiln.tuning import lists

    listed = lists.read(path)
    for number, problem in listed:
        if problem.obstacle:
            say(f"{path}, line {number}: skipped, as {problem.obstacle}.", error=True)
    if problems := {problem.key: problem for _, problem in listed if not problem.obstacle}:
        return list(problems.values())
    raise InputError(f"{path} holds no problem that can be tuned. docs/tuning.md describes the notation.")


def _report(session: Session) -> None:
    say(f"{'untuned':>10} {'tuned':>10} {'tried':>6} {'failed':>6}  problem (times in microseconds)")
    for problem in session.problems:
        outcome = session.outcomes[problem]
        results = outcome.measurements
        times = (
            ["-"] * 2
            if outcome.best is None
            else [f"{results[r].seconds * 1e6:.2f}" for r in (0, outcome.best)]
        )
        failed = sum(bool(result.failure) for result in results.values())
        say(f"{times[0]:>10} {times[1]:>10} {len(results):6} {failed:6}  {problem}")
    if late := sum(not (outcome.is_complete or outcome.failure) for outcome in session.outcomes.values()):
        say(
            f"Time ran out for {late} of {len(session.outcomes)} problems. The same command goes on from here."
        )
    if session.seconds:
        untuned, tuned = (f"{seconds * 1e3:.3f} ms" for seconds in session.seconds)
        verdict = f"{tuned} tuned" if session.winners() else "no faster tuned, so the untuned configs stay"
        say(f"Whole model: {untuned} untuned, {verdict}.")
