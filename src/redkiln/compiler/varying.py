"""Fed integers that decide a shape get a plan for each value, until they prove to be counters."""

import collections
import dataclasses
from collections.abc import Callable

from redkiln.compiler.planner import Planner
from redkiln.errors import ModelError, UnsupportedError
from redkiln.plan import Plan

_MOST_VALUES = 3


def reading(planner: Planner, *names: str) -> Planner:
    """One whose plans read the sizes that these inputs decide in each run."""
    return dataclasses.replace(planner, varying=planner.varying.union(names))


class Varying:
    def __init__(self) -> None:
        self._values = collections.defaultdict[str, set[bytes]](set)  # for which there has been a plan
        self._has_failed = False

    def plan(self, planner: Planner, make: Callable[[Planner], Plan]) -> Plan:
        counters = [name for name, values in self._values.items() if len(values) >= _MOST_VALUES]
        counters += [pair.input.name for pair in planner.options.state if pair.input.dtype.kind in "iu"]
        plan = None
        if counters and not self._has_failed:
            try:
                plan = make(reading(planner, *counters))
            except (
                ModelError,
                UnsupportedError,
            ):  # An operator needs to know such a size, or all is invalid.
                plan, self._has_failed = make(planner), True
        plan = plan or make(planner)
        for name, value in plan.fixed_inputs.items():
            self._values[name].add(value.tobytes())
        return plan
