"""Reductions down the columns of a large matrix. Each row is another page, so a block reads long runs of a few."""

from redkiln.codegen import language as k
from redkiln.compiler.templates.rows import LONG_SUM, Rows, RowsConfig
from redkiln.compiler.templates.template import Geometry, Template, block_indices, share_of
from redkiln.core.symbolic import ceildiv

_TOGETHER = 8  # rows whose terms meet in registers
_SHORTEST_RUN, _LONGEST_RUN, _LARGE = 512, 8192, 1 << 18  # bytes


class Columns(Template[RowsConfig]):
    def __init__(self, rows: Rows) -> None:
        super().__init__(rows.context)
        self.rows, self.name, self.flops = rows, rows.name, rows.flops
        share = -(-self.example(rows.row_count) // self.target.compute_units)
        self.run = min(max(share, _SHORTEST_RUN // rows.vector_bytes), _LONGEST_RUN // rows.vector_bytes)

    def configs(self) -> list[RowsConfig]:
        return self.rows.configs()

    def geometry(self, config: RowsConfig) -> Geometry:
        return Geometry(ceildiv(self.rows.row_count, self.run), 1)

    @k.function
    def emit(self, config: RowsConfig) -> None:
        rows, width, (reductions,) = self.rows, self.rows.width, self.rows.work.passes
        first = block_indices(self.geometry(config).blocks)[0] * self.run
        stores = [k.shared(reduction.dtype, self.run * width) for reduction in reductions]
        for place in k.steps(self.run):
            for array, reduction in zip(stores, reductions, strict=True):
                array.store(place * width, reduction.start(width))
        for group in k.steps(ceildiv(rows.chunks, _TOGETHER), unroll=1):
            for row in share_of(rows.row_count, first, self.run):
                parts, offset = [reduction.start(width) for reduction in reductions], (row - first) * width
                for chunk in k.unroll(_TOGETHER):
                    parts = rows.add(0, parts, row, group * _TOGETHER + chunk)
                for array, reduction, part in zip(stores, reductions, parts, strict=True):
                    array.store(offset, reduction.combine(array.load(offset, width), part))
        for row in share_of(rows.row_count, first, self.run):
            rows.work.set_totals(0, [array.load((row - first) * width, width) for array in stores])
            rows.work.store_rows(rows.site(row, None), True)


def template_for(rows: Rows) -> Template[RowsConfig]:
    if rows.target.is_gpu or not rows.across or len(rows.work.passes) > 1 or rows.work.has_elements:
        return rows
    line, terms = rows.example(rows.kept_extents[-1]) * rows.vector_bytes, rows.example(rows.chunks)
    is_large = line >= 2 * _SHORTEST_RUN and line * terms >= _LARGE
    return Columns(rows) if is_large and 2 * _TOGETHER <= terms <= _TOGETHER * LONG_SUM else rows
