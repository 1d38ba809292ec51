"""Traces and compiles one kernel for each distinct task."""

import itertools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from redkiln.codegen import ir
from redkiln.codegen.backends import resources
from redkiln.compiler.lowering.tasks import Choose, GroupTask, Task, Traced
from redkiln.compiler.lowering.tracers import Built, Compile, tracing
from redkiln.system import settings

_RUNNERS_UP = 6  # configs that a kernel may try after one that spills


def build_kernels(
    tasks: Sequence[Task], choose: Choose, compile: Compile, in_parallel: bool
) -> dict[Hashable, Built]:
    """By the tasks' keys. `in_parallel` lets other processes call `choose`, and then kernels lack their bodies."""
    first: dict[Hashable, Task] = {}
    distinct = [task for task in tasks if first.setdefault(task.key, task) is task]
    elsewhere: dict[Hashable, Built] = {}

    def own(take: Callable[[Task], Built | None]) -> Iterator[tuple[Task, Choose]]:
        for task in distinct:
            if kernels := take(task):
                elsewhere[task.key] = kernels
            else:
                yield task, choose

    with tracing(distinct if in_parallel else [], choose, compile) as take:
        here = _build(own(take), compile)
    built = {key: here.get(key) or elsewhere[key] for key in first}
    if settings.CHECK.get():
        for task in tasks:
            if first[task.key] is not task or task.key in elsewhere:
                _require_same(task.trace(choose), built[task.key])
    _replace_spilling(built, first, compile)
    return built


def _build(wanted: Iterable[tuple[Task, Choose]], compile: Compile) -> dict[Hashable, Built]:
    traced: dict[Hashable, list[Traced]] = {}

    def kernels() -> Iterator[ir.Kernel]:
        """One at a time, so that workers compile the first while the later ones are traced."""
        for task, choose in wanted:
            traced[task.key] = task.trace(choose)
            yield from (x.kernel for x in traced[task.key])

    binaries = iter(compile(kernels()))
    return {key: [(x, next(binaries)) for x in kernels] for key, kernels in traced.items()}


def _require_same(own: list[Traced], shared: Built) -> None:
    def facts(traced: Traced) -> tuple[Any, ...]:
        return ir.to_bytes(traced.kernel), traced.arguments, traced.launch

    if list(map(facts, own)) != [facts(traced) for traced, _ in shared]:
        raise AssertionError(f"two {own[-1].launch.name} kernels have one reuse key, but they differ")


def _spilled(built: Built) -> int:
    """Bytes for each lane."""
    used = resources(built[-1][1])
    return max(used.get("scratch_bytes", 0), 4 * used.get("spills", 0))


def _always(config: Any) -> Choose:
    return lambda template: config


def _replace_spilling(built: dict[Hashable, Built], tasks: Mapping[Hashable, Task], compile: Compile) -> None:
    """Registers are an estimate until the code exists, so a kernel that spills tries its next configs.

    A tuned config has no runners-up: it was measured, with its spills.
    """
    spilling: dict[Hashable, list[Any]] = {}
    for key, kernels in built.items():
        if _spilled(kernels):
            task, is_untuned = tasks[key], kernels[-1][0].is_untuned
            others = task.template().runners_up() if is_untuned and isinstance(task, GroupTask) else ()
            spilling[key] = list(itertools.islice(others, _RUNNERS_UP))
    for rank in range(_RUNNERS_UP):
        wanted = [(tasks[key], _always(configs[rank])) for key, configs in spilling.items() if configs[rank:]]
        for key, kernels in _build(wanted, compile).items() if wanted else ():
            built[key] = min(built[key], kernels, key=_spilled)
            if not _spilled(kernels):
                del spilling[key]
    for key in spilling:
        traced = built[key][-1][0]
        logging.getLogger("redkiln").warning(
            "The kernel `%s` keeps %d bytes a lane in memory for want of registers, which slows it. %s",
            f"{traced.launch.name} {traced.problem}".strip(),
            _spilled(built[key]),
            "`redkiln inspect` lists each kernel's registers.",
        )
