"""Elementwise work whose source lies across its result. Squares of vectors are turned in registers."""

from collections.abc import Sequence

from redkiln.codegen import language as k
from redkiln.compiler.templates.cpu.tiles import transposed
from redkiln.compiler.templates.elementwise import ElementwiseTemplate
from redkiln.compiler.templates.operands import Operand, Result
from redkiln.compiler.templates.sites import Site, clamped, element
from redkiln.compiler.templates.template import Context, Items, Itemwise, share_of
from redkiln.compiler.templates.transposition import Transposition
from redkiln.core import dtypes, symbolic
from redkiln.core.symbolic import Dim, ceildiv, product


class CpuTranspose(Itemwise):
    name = "elementwise"

    def __init__(self, context: Context, source: Operand, result: Result, form: Transposition) -> None:
        super().__init__(context)
        self.source, self.result = source, result
        self.dtype = source.dtype if source.is_plain else dtypes.working(source.dtype)
        self.width = self.target.vector_bytes // max(self.dtype.itemsize, 4)
        self._index, self.rows, self.columns = form.index, form.rows, form.columns
        self.counts = form.count, ceildiv(self.rows, self.width)
        self.items = Items(
            context, product(self.counts), ceildiv(self.columns, self.width), self.width, in_tiles=True
        )

    @k.function
    def _work(self, line: Dim, chunk: Dim) -> None:
        (outer, strip), width = symbolic.unravel(line, self.counts), self.width
        top, left, square = strip * width, chunk * width, k.shared(self.dtype, width * width)
        # The last strip starts early, since a masked load of bytes takes a branch for each.
        is_ragged = isinstance(self.rows, int) and self.rows > width and self.rows % width
        start = clamped(top, self.rows - width + 1) if is_ragged else top
        for column in k.steps(width):
            site = Site(
                self._index(outer, start + element(width), clamped(left + column, self.columns)), width
            )
            value = self.source.load(site.within(start + element(width), self.rows))
            square.store(column * width, k.splat(value.to(self.dtype), width))
        for number, vector in enumerate(transposed([square.load(n * width, width) for n in range(width)])):
            square.store(number * width, vector)
        for row in share_of(self.rows, top, width):
            site = Site(self._index(outer, row, left + element(width)), width)
            self.result.store(
                site.within(left + element(width), self.columns), square.load((row - start) * width, width)
            )


def template_for(context: Context, source: Operand, result: Result, order: Sequence[int]) -> Itemwise:
    plain = ElementwiseTemplate(context, source, result, order)
    for form in () if plain.vectors.follow(source) else Transposition.all(source, result, order):
        if min(map(context.env.example, (form.rows, form.columns))) >= 8:
            return CpuTranspose(context, source, result, form)
    return plain
