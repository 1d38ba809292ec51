"""Contractions on the CPU. A block packs its rows of a once, and runs every panel of b over them."""

import functools
import itertools
from typing import NamedTuple

from redkiln.codegen import language as k
from redkiln.compiler.templates.contraction import Contraction, Convolution
from redkiln.compiler.templates.cpu.tiles import (
    LINE_BYTES,
    RegisterTile,
    Scratch,
    Upcoming,
    block_counts,
    loop_length,
    makespan,
    most_rows,
    pack_columns,
    pack_pairs,
    pack_rows,
    panel_vectors,
    register_width,
    step_cost,
    transposed,
)
from redkiln.compiler.templates.sites import Site, clamped, element
from redkiln.compiler.templates.template import CPU_CACHED_BYTES, Context, Geometry, Template, block_indices
from redkiln.core import dtypes, symbolic
from redkiln.core.symbolic import Dim, Shape, ceildiv, minimum, product

_PANEL_BYTES = 32 * 1024  # of b, which should stay near the first-level cache
_BLOCK_BYTES = 256 * 1024  # of a, and of the sums, which should stay in the second
_WIDENED_STRIPS = 4  # From here on, 8-bit weights are widened once for all the strips that use them.
_LEAST_DEPTH = 128  # of a tile, so that loading and storing its sums is a small part of the work
# In the units of `step_cost`:
_PACK_A_COST, _PACK_B_COST = 8, 12  # for a vector
_FETCH_B_COST = 3  # to bring a vector of packed weights into the cache
_BLOCK_COST = 600


class CpuMatmulConfig(NamedTuple):
    rows: int  # of the register tile
    tile_m: int
    tile_n: int
    tile_k: int


class CpuMatmul(Template[CpuMatmulConfig]):
    def __init__(self, context: Context, contraction: Contraction) -> None:
        super().__init__(context)
        self.name, self.sizes, self.result = contraction.name, contraction.sizes, contraction.result
        self.a, self.b, self.flops = contraction.a, contraction.b, 2 * product(self.sizes)
        self.dtype = dtypes.accumulator(contraction.dtype)
        self.width = register_width(self.target, self.dtype)
        g, _, n, depth = self.sizes
        # This depends on n alone, so that all plans of a model share their packed weights.
        self.vectors = panel_vectors(self.target, -(-self.example(n) // self.width))
        self.columns = self.vectors * self.width
        panels = ceildiv(n, self.columns)
        # 8-bit factors go in pairs along k: one instruction multiplies two 16-bit pairs and adds them.
        self.group = (
            2 if contraction.dtype == dtypes.I8 and (contraction.packed_b() or self.b.runs_along(1)) else 1
        )
        steps = ceildiv(depth, self.group)
        packing = (
            ("pad", (0, panels * self.columns - n, steps * self.group - depth)),
            ("reshape", (g, panels, self.columns, steps, self.group)),
            ("transpose", (0, 1, 3, 2, 4)),
            ("convert", (self.dtype if self.group == 1 else contraction.dtype).name),
        )
        self.packed = contraction.packed_b(packing, (g, panels, steps, self.columns * self.group))
        results = self.example(product(self.sizes[:3])) * self.result.dtype.itemsize
        self.is_far = results > CPU_CACHED_BYTES
        self.warms_result = self.is_far and self.result.runs_along(2)
        self.by_columns = not self.result.runs_along(2) and self.result.runs_along(1)
        # A convolution's windows overlap, so most of what it reads is in the cache already.
        has_windows = isinstance(contraction, Convolution) and product(contraction.window.sizes) != 1
        self.reads_rows = not has_windows and self.a.is_plain and self.a.runs_along(2)

    def configs(self) -> list[CpuMatmulConfig]:
        g, m, n, depth = (max(self.example(size), 1) for size in self.sizes)
        size = self.dtype.itemsize // self.group
        parts = -(-depth // max(_PANEL_BYTES // (self.columns * size), _LEAST_DEPTH))
        if depth <= 2 * _LEAST_DEPTH and self.a.width_along(2, self.width) < self.width:
            parts = 1  # Then `pack_rows` can unroll a convolution's short taps.
        tile_k = -(-depth // (parts * self.width * self.group)) * self.width * self.group
        if not isinstance(self.sizes[3], int):
            tile_k = max(tile_k, _LEAST_DEPTH)

        panels = -(-n // self.columns)

        def cost(config: CpuMatmulConfig) -> float:
            down, across, strips = -(-m // config.tile_m), -(-n // config.tile_n), -(-m // config.rows)
            overhead = 1 + 1 / (config.rows * self.vectors)  # for the loop's own instructions
            products = strips * panels * step_cost(config.rows, self.vectors) * overhead
            packing = across * strips * config.rows / self.width * _PACK_A_COST
            packing += down * panels * self.vectors * (_FETCH_B_COST if self.packed else _PACK_B_COST)
            total, blocks = depth * (products + packing), g * down * across
            largest = total * min(config.tile_m / m, 1) * min(config.tile_n / n, 1)
            return makespan(self.target, g * total + blocks * _BLOCK_COST, largest, blocks)

        options = set()
        for rows in range(min(most_rows(self.target, self.vectors), m), 0, -1)[:4]:
            for down, across in itertools.product(block_counts(-(-m // rows)), block_counts(panels)):
                tile_m, tile_n = -(-m // (rows * down)) * rows, -(-panels // across) * self.columns
                is_least = (tile_m, tile_n) == (rows, self.columns)
                if is_least or tile_m * max(tile_n, tile_k) * size <= _BLOCK_BYTES:
                    options.add(CpuMatmulConfig(rows, tile_m, tile_n, tile_k))
        return sorted(options, key=lambda config: (cost(config), config))

    def _blocks(self, config: CpuMatmulConfig) -> Shape:
        g, m, n, _ = self.sizes
        return g, ceildiv(m, config.tile_m), ceildiv(n, config.tile_n)

    def geometry(self, config: CpuMatmulConfig) -> Geometry:
        return Geometry(product(self._blocks(config)), 1)

    @k.function
    def emit(self, config: CpuMatmulConfig) -> None:
        _, m, n, depth = self.sizes
        tile = RegisterTile(self.dtype, config.rows, self.vectors, self.width)
        batch, down, across = block_indices(*self._blocks(config))
        row, column = down * config.tile_m, across * config.tile_n
        strips = loop_length(minimum(ceildiv(m - row, config.rows), config.tile_m // config.rows))
        panels = loop_length(minimum(ceildiv(n - column, self.columns), config.tile_n // self.columns))
        a = Scratch(self.dtype if self.group == 1 else dtypes.I16, config.tile_m, config.tile_k)
        widens = (
            self.packed is not None and self.group == 2 and config.tile_m >= _WIDENED_STRIPS * config.rows
        )
        b = None if self.packed and not widens else k.shared(a.array.dtype, config.tile_k * self.columns)
        sums = Scratch(self.dtype, config.tile_m, config.tile_n)
        parts = symbolic.maximum(ceildiv(depth, config.tile_k), 1)
        for part in k.steps(parts):
            start = part * config.tile_k
            length = loop_length(minimum(depth - start, config.tile_k))
            pack_rows(self.a, a.array, a.pitch, batch, row, strips * config.rows, start, length)
            for panel in k.steps(panels):
                if b is not None and widens:
                    self._widen(b, batch, column // self.columns + panel, start, length)
                elif b is not None:
                    pack = pack_columns if self.group == 1 else pack_pairs
                    pack(self.b, b, self.columns, batch, column + panel * self.columns, start, length)
                ahead = self._next_panel(config, batch, column, panel, panels, start)
                for strip in k.steps(strips):
                    top = strip * config.rows
                    tile.update(
                        sums.array,
                        sums.offset(top, panel * self.columns),
                        sums.pitch,
                        k.below(0, part),
                        ceildiv(length, self.group),
                        lambda i, step: a.load(top + i, step * self.group, width=self.group),  # noqa: B023
                        lambda step, j: self._b(b, batch, column // self.columns + panel, start, step, j),  # noqa: B023
                        ahead and Upcoming(*ahead, strip, config.tile_m // config.rows),
                        functools.partial(self._warm, config, batch, row + top, column, panel, start)
                        if self._warms_a(config) or self.warms_result
                        else None,
                    )
        self._finish(config, sums, batch, row, column)

    def _warms_a(self, config: CpuMatmulConfig) -> bool:
        g, m, _, depth = map(self.example, self.sizes)
        is_far = g * m * depth * self.a.dtype.itemsize > CPU_CACHED_BYTES
        return is_far and self.reads_rows and depth > config.tile_k

    @k.function
    def _warm(
        self, config: CpuMatmulConfig, batch: Dim, top: Dim, column: Dim, panel: Dim, start: Dim, line: Dim
    ) -> None:
        """Fetch a row of what comes after this part of the sum: the next part of a, or the result."""
        if k.below(start + config.tile_k, self.sizes[3]):
            if self._warms_a(config):
                step = LINE_BYTES // self.a.dtype.itemsize
                share = -(-config.tile_k * self.columns // (step * config.tile_n))  # lines for each panel
                first = start + config.tile_k + panel * share * step
                array, offset, _ = self.a.address(Site((batch, top + line, first)))
                for number in k.unroll(share):
                    array.prefetch(offset + number * step)
        elif self.warms_result:
            for along in k.unroll(0, self.columns, LINE_BYTES // self.dtype.itemsize):
                self.result.warm((batch, top + line, column + panel * self.columns + along))

    def _next_panel(
        self, config: CpuMatmulConfig, batch: Dim, column: Dim, panel: Dim, panels: Dim, start: Dim
    ) -> tuple[k.Array, Dim] | None:
        """The block's next panel, else the first of its next part, else the next block's first."""
        if self.packed is None:
            return None
        first, depth = column // self.columns, self.sizes[3]
        places = (first + panel + 1, start), (first, start + config.tile_k), (first + panels, 0)
        addresses = [self.packed.address(Site((batch, n, at // self.group, 0))) for n, at in places]
        beside, below, beyond = (k.as_value(address.offset) for address in addresses)
        later = k.where(k.below(start + config.tile_k, depth), below, beyond)
        offset = k.where(k.below(panel + 1, panels), beside, later)
        return addresses[0].array, k.index(offset, 2 * product(self.packed.shape))

    @k.function
    def _widen(self, b: k.Array, batch: Dim, panel: Dim, start: Dim, length: Dim) -> None:
        for step in k.steps(ceildiv(length, 2)):
            for vector in k.unroll(self.vectors):
                pairs = self._b(None, batch, panel, start, step, vector)
                b.store((step * self.vectors + vector) * pairs.width, pairs)

    def _b(
        self, scratch: k.Array | None, batch: Dim, panel: Dim, start: Dim, step: Dim, vector: int
    ) -> k.Value:
        length = self.width * self.group
        if scratch is not None:
            return scratch.load((step * self.vectors + vector) * length, length)
        assert self.packed is not None
        return self.packed.load(
            Site((batch, panel, start // self.group + step, vector * length + element(length)), length)
        )

    @k.function
    def _finish(self, config: CpuMatmulConfig, sums: Scratch, batch: Dim, row: Dim, column: Dim) -> None:
        _, m, n, _ = self.sizes
        rows = loop_length(minimum(m - row, config.tile_m))
        columns = loop_length(minimum(n - column, config.tile_n))
        width = self.width
        if not self.by_columns:
            for line in k.steps(rows):
                at = k.index(row + line, m)
                for chunk in k.steps(ceildiv(columns, width)):
                    along = column + chunk * width + element(width)
                    site = Site((batch, at, along), width).within(along, n)
                    self.result.store(site, sums.load(line, chunk * width, width=width))
            return
        turned = Scratch(self.dtype, width, -(-config.tile_m // width) * width)
        for group in k.steps(ceildiv(columns, width)):
            for chunk in k.steps(ceildiv(rows, width)):
                lines = [k.index(clamped(chunk * width + i, rows), config.tile_m) for i in range(width)]
                square = [sums.load(line, group * width, width=width) for line in lines]
                for number, vector in enumerate(transposed(square)):
                    turned.store(number, chunk * width, value=vector)
            for line in k.steps(loop_length(minimum(columns - group * width, width))):
                at = k.index(column + group * width + line, n)
                for chunk in k.steps(ceildiv(rows, width)):
                    along = chunk * width + element(width)
                    site = Site((batch, row + along, at), width).within(along, rows)
                    if self.is_far:
                        self.result.warm((batch, row + chunk * width, at + width))
                    self.result.store(site, turned.load(line, chunk * width, width=width))
