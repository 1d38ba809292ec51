"""Products with so few rows or columns that packing a factor would take as long as multiplying it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from redkiln.codegen import language as k
from redkiln.compiler.templates.contraction import Contraction, batched
from redkiln.compiler.templates.cpu import columns
from redkiln.compiler.templates.cpu.matmul import CpuMatmul
from redkiln.compiler.templates.operands import OperandView, ResultView
from redkiln.compiler.templates.quantised import QuantisedWeight
from redkiln.compiler.templates.rows import Reduction, Rows, RowWork
from redkiln.compiler.templates.sites import Mask, Site, clamped, element
from redkiln.compiler.templates.template import Context, Geometry, NoConfig, Template, Untuned, block_indices
from redkiln.core import dtypes
from redkiln.core.symbolic import Shape, ceildiv, product

_FEW = 2
_AHEAD = 4  # chunks of a panel. The hardware's own prefetcher stops at each page's end.
_FEW_QUANTISED, _TILE_ROWS = 8, 4


class _Products(RowWork):
    """Over [g, m, n, k], summed along k."""

    has_elements = False

    def __init__(self, problem: Contraction) -> None:
        self.problem, self.b = problem, problem.packed_b() or problem.b
        self.passes = [[Reduction(lambda a, b: a + b, 0, dtypes.accumulator(problem.dtype))]]

    def terms(self, number: int, site: Site) -> list[k.Value]:
        (g, m, n, step), dtype = site.index, self.passes[0][0].dtype
        a, b = self.problem.a.load(site.at((g, m, step))), self.b.load(site.at((g, n, step)))
        return [a.to(dtype) * b.to(dtype)]

    def set_totals(self, number: int, totals: Sequence[k.Value]) -> None:
        (self.total,) = totals

    def store_rows(self, site: Site, wanted: Mask) -> None:
        self.problem.result.store(site.at(site.index[:3]).where(wanted), self.total)


class QuantisedGemv(Untuned):
    """A block dequantises one panel in registers, with a column in each lane."""

    def __init__(self, context: Context, problem: Contraction, b: QuantisedWeight, columns: int) -> None:
        super().__init__(context)
        self.name, self.sizes, self.flops = problem.name, problem.sizes, 2 * product(problem.sizes)
        self.a, self.result, self.b, self.columns = problem.a, problem.result, b, columns
        rows = max(self.example(self.sizes[1]), 1)
        self.rows = math.ceil(rows / math.ceil(rows / _TILE_ROWS))

    def _blocks(self) -> Shape:
        return ceildiv(self.sizes[2], self.columns), ceildiv(self.sizes[1], self.rows)

    def geometry(self, config: NoConfig) -> Geometry:
        return Geometry(product(self._blocks()), 1)

    @k.function
    def emit(self, config: NoConfig) -> None:
        (_, m, n, depth), (panel, down), b = self.sizes, block_indices(*self._blocks()), self.b
        chunks, column = ceildiv(depth, b.width), panel * self.columns + element(self.columns)
        pitch, width = self.example(chunks) * b.width, self.target.vector_bytes // 4
        x = k.shared(dtypes.F32, self.rows * pitch)
        for row in k.steps(self.rows):
            for step in k.steps(pitch // width):
                at = step * width + element(width)
                site = Site((0, clamped(down * self.rows + row, m), at), width).within(at, depth)
                x.store(row * pitch + step * width, self.a.load_or_zero(site, dtypes.F32))
        sums = [k.constant(0, dtypes.F32, self.columns)] * self.rows
        for number in k.steps(chunks, unroll=1):
            b.prefetch(panel * self.columns, number + _AHEAD, self.columns)
            chunk = b.chunk(column, number, Site((), self.columns))
            (sums,) = b.multiply([chunk], lambda row, at: x[row * pitch + number * b.width + at], [sums])  # noqa: B023
        for row in k.unroll(self.rows):
            site = Site((0, down * self.rows + row, column), self.columns)
            self.result.store(site.within(site.index[1], m).within(column, n), sums[row])


def _lies_along_rows(problem: Contraction) -> bool:
    """As where channels are outermost before and after a convolution. Swapped, nothing has to be turned."""
    a, result = problem.a, problem.result
    is_turned = result.runs_along(1) and not result.runs_along(2) and not a.runs_along(2)
    return is_turned and (problem.dtype != dtypes.I8 or a.runs_along(1))


def _swapped(problem: Contraction) -> Contraction:
    g, m, n = problem.result.shape
    result = ResultView(problem.result, (g, n, m), lambda g, n, m: (g, m, n))
    a = OperandView(problem.a, (g, m, problem.sizes[3]), lambda *index: (index, ()))
    return Contraction(problem.name, problem.dtype, problem.b, a, result, a, ())


def template_for(context: Context, problem: Contraction) -> Template[Any]:
    """Sums over rows, with vectors along whichever axis of the large factor lies in memory; or the matmul."""
    _, m, n, _ = map(context.env.example, problem.sizes)
    if isinstance(problem.weight, QuantisedWeight):
        # An eighth of the registers hides the latency of the sums. All plans share this packing.
        panel = context.target.registers // 8 * context.target.vector_bytes // 4
        b = problem.weight.in_panels(panel)
        if m <= _FEW_QUANTISED:
            return QuantisedGemv(context, problem, b, panel)
        return CpuMatmul(context, replace(problem, b=batched(b, transposed=True), weight=b))
    if m <= _FEW and not problem.packed_b():
        order = (0, 1, 2, 3) if problem.b.runs_along(2) else (0, 1, 3, 2)
    elif n <= _FEW and problem.a.runs_along(1):
        order = 0, 2, 3, 1
    elif n <= _FEW and problem.a.runs_along(2):
        order = 0, 1, 2, 3
    else:
        return CpuMatmul(context, _swapped(problem) if _lies_along_rows(problem) and m >= 4 * n else problem)
    work = _Products(problem)
    template = Rows(context, work, problem.sizes, (3,), order, work.passes[0][0].dtype.itemsize)
    template.name, template.flops = problem.name, 2 * template.flops
    return columns.template_for(template)
