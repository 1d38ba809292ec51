"""Finds the matrices that elementwise work transposes."""

from collections.abc import Iterator, Sequence
from typing import Self

from redkiln.compiler.templates.operands import Indexed
from redkiln.compiler.templates.sites import element, start_of, varies
from redkiln.compiler.templates.template import in_order
from redkiln.core import symbolic
from redkiln.core.symbolic import Dim, Shape, product


class Transposition:
    """`count` matrices. The axes `down` their rows are one run in the source, and those `across` one in the result."""

    def __init__(self, shape: Shape, down: tuple[int, ...], across: tuple[int, ...]) -> None:
        self.down, self.across = down, across
        outer = [axis for axis in range(len(shape)) if axis not in (*down, *across)]
        self._order = *outer, *down, *across
        self._extents = [[shape[axis] for axis in part] for part in (outer, down, across)]
        self.count, self.rows, self.columns = map(product, self._extents)

    @classmethod
    def all(cls, source: Indexed, result: Indexed, order: Sequence[int]) -> Iterator[Self]:
        axes = tuple(axis for axis in order if result.shape[axis] != 1)
        if axes and not source.runs_along(axes[-1]):
            for cut in range(len(axes) - 1, 0, -1):
                if source.runs_along(axes[cut - 1]):
                    yield cls(result.shape, run_of(source, axes[:cut]), run_of(result, axes[cut:]))

    def index(self, matrix: Dim, row: Dim, column: Dim) -> Shape:
        return in_order(self._order, sum(map(symbolic.unravel, (matrix, row, column), self._extents), ()))


def run_of(tensor: Indexed, axes: tuple[int, ...]) -> tuple[int, ...]:
    """As many of the last of `axes` as lie in memory like one axis."""
    for first in range(len(axes)):
        extents = [tensor.shape[axis] for axis in axes[first:]]
        along = symbolic.index_var("along", product(extents) // 2) * 2 + element(2)
        places = dict(zip(axes[first:], symbolic.unravel(along, extents), strict=True))
        index = (places.get(axis, symbolic.index_var(f"p{axis}", n)) for axis, n in enumerate(tensor.shape))
        moving = [at for at in tensor.offsets(tuple(index)) if varies(at, 2)]
        if moving and all(start_of(at, 2) is not None for at in moving):
            return axes[first:]
    return ()
