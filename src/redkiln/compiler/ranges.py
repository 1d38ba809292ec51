"""Finds the plans that together serve ranges of shapes.

A plan's guards say which shapes it serves, and the guards up to a failure say which others the model
cannot take either. So each attempt strikes a region off a grid, until none of it is left.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from redkiln.compiler.graph import Graph
from redkiln.compiler.shapes import Open, Request, add_inputs, checked_shapes, dimension_key
from redkiln.compiler.sources import Source
from redkiln.core.symbolic import Applied, Dim, Guard, Var
from redkiln.core.symbolic.expr import terms_of
from redkiln.core.symbolic.reals import ON_ARRAYS
from redkiln.errors import InputError, ModelError
from redkiln.plan import Signature
from redkiln.plan.dimensions import by_input
from redkiln.plan.model import StatePair

Ranges = Mapping[str, tuple[int | range, ...]]

_MOST_PLANS = 16
_MOST_FAILURES = 400
_MOST_POINTS = 1 << 22
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "div": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    **ON_ARRAYS,
}


def checked_ranges(signature: Signature, shapes: Mapping[str, Any] | None) -> Ranges:
    """Like `checked_shapes`, but an extent may be a `range`."""
    shapes = by_input(signature, shapes)
    spans = {name: shape for name, shape in shapes.items() if _has_range(shape)}
    for name, shape in spans.items():
        if any(isinstance(n, range) and (n.step != 1 or not n or n[-1] >= 1 << 31) for n in shape):
            raise InputError(f"a range for {name!r} must run upwards in steps of 1, and end below 2**31.")
    for end in 0, -1:
        ends = {name: [n[end] if isinstance(n, range) else n for n in shape] for name, shape in spans.items()}
        fixed: dict[str, Any] = checked_shapes(signature, {**shapes, **ends})
    for name, shape in spans.items():
        fixed[name] = tuple(
            n if isinstance(n, range) and len(n) > 1 else end
            for n, end in zip(shape, fixed[name], strict=True)
        )
    return fixed


def _has_range(shape: Any) -> bool:
    return isinstance(shape, (list, tuple)) and any(isinstance(extent, range) for extent in shape)


def cover(
    source: Source,
    shapes: Ranges,
    guards_of: Callable[[Request], Sequence[Guard]],
    values: Mapping[str, np.ndarray] | None = None,
    state: Sequence[StatePair] = (),
    varying: frozenset[str] = frozenset(),
) -> list[Request]:
    """Requests whose plans serve every shape within `shapes` that the model can take."""
    if not any(map(_has_range, shapes.values())):
        return [cast(Request, shapes)]
    model, ports = source.model, source.signature.all_inputs
    keys = {
        (name, axis): (dimension_key(ports[name], axis), extent)
        for name, shape in shapes.items()
        for axis, extent in enumerate(shape)
        if isinstance(extent, range)
    }
    spans = list(dict.fromkeys(keys.values()))
    places = {position: spans.index(key) for position, key in keys.items()}
    grid = np.meshgrid(*_lines([span for _, span in spans]), indexing="ij", sparse=True)
    # How far each point is from the middle, for which a plan is the best compromise; infinite once it is dealt with.
    distance: Any = sum(
        np.abs(np.float32(line) / ((s[0] + s[-1]) / 2) - 1) for line, (_, s) in zip(grid, spans, strict=True)
    )
    requests: list[Request] = []
    failures: list[ModelError] = []
    while distance.flat[nearest := distance.argmin()] < math.inf:
        if len(requests) == _MOST_PLANS or len(failures) == _MOST_FAILURES:
            raise InputError(
                f"this model needs more than {_MOST_PLANS} plans for these ranges, since its sizes decide what it "
                "computes. Build it for single shapes, or use redkiln.compile."
            )
        point = [
            int(line.flat[at])
            for line, at in zip(grid, np.unravel_index(nearest, distance.shape), strict=True)
        ]
        request = {
            name: tuple(
                _extent(n, point[places[name, axis]]) if isinstance(n, range) else n
                for axis, n in enumerate(shape)
            )
            for name, shape in shapes.items()
        }
        graph = Graph()
        graph.varying = varying
        add_inputs(graph, model.signature, request, state)
        try:
            model.build(graph, values or {})
        except ModelError as error:
            failures.append(error)
            guards: Sequence[Guard] = graph.env.guards
        else:
            requests.append(request)
            guards = guards_of(request)
        dims = [(graph.inputs[name].shape[axis], grid[place]) for (name, axis), place in places.items()]
        distance[np.broadcast_to(_region(dims, guards), distance.shape)] = math.inf
        distance.flat[nearest] = math.inf
    if not requests:
        raise InputError(f"the model takes no shape within these ranges: {failures[0]}")
    return requests


def _extent(span: range, example: int) -> int | Open:
    return example if example < 2 else Open(example, max(span[0], 2), span[-1])


def _lines(spans: Sequence[range]) -> list[np.ndarray]:
    """All of each range; or if that makes too many points, runs at its ends and middle, and an even spread."""
    room = max(map(len, spans))
    while math.prod(min(len(span), room) for span in spans) > _MOST_POINTS:
        room = room * 9 // 10
    lines = []
    for span in spans:
        if len(span) <= room:
            lines.append(np.arange(span.start, span.stop))
        else:
            run = np.arange(max(room // 4, 1))
            spread = np.linspace(span[0], span[-1], run.size).astype(np.int64)
            lines.append(np.unique([span[0] + run, span[len(span) // 2] + run, span[-1] - run, spread]))
    return lines


def _region(dims: Sequence[tuple[Dim, np.ndarray]], guards: Sequence[Guard]) -> Any:
    """Where inputs with these dimensions, each beside its line of the grid, pass the guards."""
    sizes: dict[str, np.ndarray] = {}
    inside: Any = True
    for dim, line in dims:
        name = None if isinstance(dim, int) or not isinstance(dim.atom, Var) else dim.atom.name
        inside = inside & (line == (dim if name is None else sizes.setdefault(name, line)))
    for guard in guards:
        value = _values(guard.value, sizes)
        inside = inside & (value >= 0 if guard.relation == ">=" else (value == 0) == (guard.relation == "=="))
    return inside


def _values(dim: Dim, sizes: Mapping[str, np.ndarray]) -> Any:
    total: Any = 0
    for monomial, term in terms_of(dim).items():
        for atom in monomial:
            if isinstance(atom, Applied):
                with np.errstate(all="ignore"):
                    term = term * _FUNCTIONS[atom.function](*(_values(arg, sizes) for arg in atom.args))
            elif isinstance(atom, Var):
                term = term * sizes[atom.name]
        total = total + term
    return total
