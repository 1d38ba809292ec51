"""Takes a model down through the stages to a plan, or finds that in the cache."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from redkiln.codegen import ir
from redkiln.codegen.backends import compile_kernels, get_backend
from redkiln.codegen.ir import Kernel
from redkiln.compiler import cache
from redkiln.compiler.graph import Graph
from redkiln.compiler.graph.loop_ops import LOOP
from redkiln.compiler.graph.passes import optimise
from redkiln.compiler.hooks import Compilation, watchers
from redkiln.compiler.lowering.analysis import Analysis
from redkiln.compiler.lowering.lower import lower
from redkiln.compiler.lowering.tasks import Choose
from redkiln.compiler.options import Options
from redkiln.compiler.shapes import Open, Request, Values, add_inputs, examples
from redkiln.compiler.sources import Source
from redkiln.compiler.state import close_state
from redkiln.compiler.templates.template import Template
from redkiln.core.targets import Target
from redkiln.errors import InputError
from redkiln.plan import Binary, Plan, matching
from redkiln.system.allocator import rare_collections
from redkiln.system.progress import progress


class Choices(Protocol):
    """Picks each kernel's config. Tuning hands these in, so the compiler never calls on it."""

    @property
    def digest(self) -> str:
        """Equal for choices that give equal plans."""

    @property
    def must_be_asked(self) -> bool:
        """Whether it notes what it is asked, which a plan from the cache would keep from it."""

    def __call__(self, template: Template[Any]) -> Any: ...


def _sources(graph: Graph) -> Iterator[str]:
    for node in graph.nodes():
        yield node.source
        if node.op is LOOP:
            yield from _sources(node.attrs["body"])


@dataclasses.dataclass(frozen=True)
class Planner:
    source: Source
    options: Options
    target: Target
    varying: frozenset[str] = frozenset()  # It is in no key, since a plan says which values it needs.

    def __post_init__(self) -> None:
        if self.options.backend == "cpp" and self.target.wgmma:  # C++ has no way to say those.
            object.__setattr__(self, "target", dataclasses.replace(self.target, wgmma=False))

    @rare_collections()
    def plan(self, request: Request, values: Values, choices: Choices, any_example: bool = False) -> Plan:
        plan = self.cached(request, values, choices, any_example)
        if plan is None:
            plan = self.assemble(self.graph(request, values), choices, not choices.must_be_asked)
            self.remember(request, choices, plan)
        return plan

    def cached(self, request: Request, values: Values, choices: Choices, any_example: bool) -> Plan | None:
        """With `any_example`, a plan that was made for other sizes will do if it serves these well."""
        key = self._key(request, choices)
        if not key or choices.must_be_asked or watchers():
            return None
        names = itertools.chain([key], self._neighbours(request, choices) if any_example else ())
        for plan in itertools.chain.from_iterable(map(cache.load_plans, names)):
            if plan.fixed_inputs.keys() <= values.keys() and matching.has_fixed_values(
                plan, values.__getitem__
            ):
                return plan
        return None

    def remember(self, request: Request, choices: Choices, plan: Plan) -> None:
        if key := self._key(request, choices):
            cache.save_plan(key, plan)
            if family := self._family(request, choices):
                cache.save_scope(family, key, plan)

    def _family(self, request: Request, choices: Choices) -> str | None:
        """The key that requests share if they differ only in the examples of their open sizes."""
        alike = {
            name: tuple(dataclasses.replace(n, example=0) if isinstance(n, Open) else n for n in shape)
            for name, shape in request.items()
        }
        return None if alike == request else self._key(alike, choices)

    def _neighbours(self, request: Request, choices: Choices) -> Iterator[str]:
        family, shapes = self._family(request, choices), examples(request)
        for name, scope in cache.load_scopes(family) if family else ():
            if isinstance(matching.bind(scope, shapes), dict):
                yield name

    def _key(self, request: Request, choices: Choices) -> str | None:
        return self.source.digest and cache.key(
            self.source.digest, self.options, *self.machine(), sorted(request.items()), choices.digest
        )

    def machine(self) -> tuple[Any, ...]:
        return _machine(self.target, self.options.backend)

    def imported(self, request: Request, values: Values) -> Graph:
        """As the importer gives it, before any pass."""
        graph = Graph()
        graph.for_cpu, graph.varying = not self.target.is_gpu, self.varying
        add_inputs(graph, self.source.signature, request, self.options.state)
        self.source.model.build(graph, values)
        return graph

    def graph(self, request: Request, values: Values) -> Graph:
        graph = self.imported(request, values)
        if unknown := set(self.options.keep_fp32) - set(_sources(graph)):
            raise InputError(
                f"cannot keep {', '.join(map(repr, sorted(unknown)))} in fp32: no such node computes anything. "
                "`redkiln inspect` lists the nodes of each kernel."
            )
        close_state(graph, self.options.state)
        optimise(graph)
        return graph

    def analyse(self, graph: Graph) -> Analysis:
        return Analysis(graph, self.target, self.options)

    def assemble(self, graph: Graph, choose: Choose, in_parallel: bool = False) -> Plan:
        compile = functools.partial(_compile, self.target, self.options.backend)
        plan, kernels, origins = lower(self.analyse(graph), choose, compile, in_parallel and not watchers())
        for watcher in watchers():
            watcher(Compilation(plan, self.target, self.options.backend, graph, kernels, origins))
        return plan


def _machine(target: Target, backend: str) -> tuple[Any, ...]:
    version = "" if target.simulated else get_backend(backend).version(target)
    return backend, version, dataclasses.replace(target, dot_types=frozenset())


def _compile(target: Target, backend: str, kernels: Iterable[Kernel]) -> list[Binary]:
    """Equal kernels compile once, whichever plan or model they come from."""
    if target.simulated:
        return compile_kernels(kernels, target, backend)
    machine, keys, fresh = cache.key(*_machine(target, backend)), [], []
    found: dict[str, Binary | None] = {}

    def missing() -> Iterator[Kernel]:
        for kernel in kernels:
            keys.append(key := cache.key(machine, hashlib.sha256(ir.to_bytes(kernel)).hexdigest()))
            if key not in found:
                found[key] = cache.load_binary(key)
                if found[key] is None:
                    fresh.append(key)
                    yield kernel

    report: Callable[[int, int], None]
    with progress(f"Compiling for {target.name}") as report:
        compiled = compile_kernels(missing(), target, backend, report)
    for key, made in zip(fresh, compiled, strict=True):
        found[key] = made
        cache.save_binary(key, made)
    return [binary for key in keys if (binary := found[key])]
