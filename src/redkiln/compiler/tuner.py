"""Tuning a model for a planner's device."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from redkiln import cache
from redkiln.compiler.shapes import Open, Request
from redkiln.graph import Graph
from redkiln.plan import Plan
from redkiln.tuning.choices import Choices
from redkiln.tuning.database import Database
from redkiln.tuning.search import Memory, Outcome, problems_of, search
from redkiln.tuning.session import Notebook, Session, feeds_for, race

if TYPE_CHECKING:
    from redkiln.compiler.planner import Planner


class Tuner:
    """`explore` finds and stores each problem's winner; `conclude` holds them against the whole model."""

    def __init__(self, planner: "Planner", request: Request, values: Mapping[str, np.ndarray]):
        assert planner.device and planner.tuning
        self._planner, self._device, self._request, self._values = planner, planner.device, request, values
        self._graph: Graph = planner.graph(request, values)
        self._lowering = planner.lowering(self._graph, Choices())
        version = cache.key(*planner.machine(), planner.options.precision)
        notebook = Notebook(
            Database(), planner.target.name, planner.units, version, planner.choices().configs
        )
        self.session = Session(notebook, planner.tuning, problems_of(self._lowering))

    def search(self, advance: Callable[[], None], memory: Memory | None = None) -> Iterator[Outcome]:
        session, backend = self.session, self._planner.options.backend
        memory = memory or session.notebook
        return search(
            self._lowering, session.problems, self._device.name, backend, session.tuning, memory, advance
        )

    def explore(self) -> None:
        self.session.collect(self.search)

    def conclude(self) -> Plan:
        plans: dict[str, Plan] = {}

        def plan_with(configs: dict[str, str]) -> Plan:
            if (choices := Choices(configs)).digest not in plans:
                plans[choices.digest] = self._planner.assemble(self._graph, choices)
            return plans[choices.digest]

        def compare(configs: dict[str, str]) -> tuple[float, float] | None:
            signature = self._planner.source.signature
            types = {port.name: port.dtype for port in (*signature.inputs, *signature.optional_inputs)}
            inputs = {
                name: (types[name], tuple(n.example if isinstance(n, Open) else n for n in shape))
                for name, shape in self._request.items()
            }
            feeds = feeds_for(inputs, self._values)
            return race(signature, self._device, [plan_with({}), plan_with(configs)], feeds)

        self.session.judge(compare)
        # Problems for which time ran out keep what an earlier search chose.
        timed = {problem for problem, outcome in self.session.outcomes.items() if outcome.best is not None}
        earlier = self.session.notebook.earlier
        kept = {
            problem: earlier[problem]
            for problem in self.session.problems.keys() - timed
            if problem in earlier
        }
        return plan_with(kept | self.session.winners())

    @property
    def is_complete(self) -> bool:
        return all(outcome.is_complete for outcome in self.session.outcomes.values())
