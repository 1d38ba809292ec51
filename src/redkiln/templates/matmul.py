"""Contractions on a GPU: a loader, a main loop and an epilogue, each chosen by what the chip can do."""

from collections.abc import Sequence
from typing import Any

from redkiln import language as k
from redkiln.dtypes import I32
from redkiln.symbolic import Dim, Shape, ceildiv, product, ravel
from redkiln.templates import matmul_space
from redkiln.templates.contraction import Contraction
from redkiln.templates.engine import engine_for
from redkiln.templates.group_matmul import SwizzledTile, start_products
from redkiln.templates.matmul_space import MatmulConfig
from redkiln.templates.pipeline import Stream, copies_needed, copy_ahead, load_ahead
from redkiln.templates.staging import Split, Staging
from redkiln.templates.template import Context, Geometry, Template, block_indices
from redkiln.templates.tiles import LoadedTile, Source

Sums = list[list[k.Value]]


class Matmul(Template[MatmulConfig]):
    def __init__(self, context: Context, contraction: Contraction) -> None:
        super().__init__(context)
        self.name, self.sizes, self.result = contraction.name, contraction.sizes, contraction.result
        self.flops = 2 * product(self.sizes)
        self.engine = engine_for(self.target, contraction.dtype)
        self.a = Source(contraction.a, self.engine, self.target)
        self.b = Source(contraction.packed_b() or contraction.b, self.engine, self.target)
        self.space = matmul_space.Space(
            self.target, self.engine, self.a, self.b, tuple(map(self.example, self.sizes)), self.sizes[3]
        )

    def configs(self) -> Sequence[MatmulConfig]:
        configs = self.space.ordered()
        if not self.result.can_be_summed:
            return configs
        return [c._replace(atomic=atomic) for c in configs for atomic in ((1, 0) if c.split_k > 1 else (0,))]

    def _blocks(self, config: MatmulConfig) -> Shape:
        g, m, n, _ = self.sizes
        return g, ceildiv(m, config.tile_m), ceildiv(n, config.tile_n), config.split_k

    def geometry(self, config: MatmulConfig) -> Geometry:
        return Geometry(product(self._blocks(config)), config.grid(self.engine).threads)

    def _prefetches(self, config: MatmulConfig, steps: Dim) -> bool:
        """Whether all blocks wait together for the previous kernel, with more weights than they can hold."""
        waiting = (
            self.target.early_launch
            and self.example(product(self._blocks(config))) <= 2 * self.target.compute_units
        )
        deep = isinstance(steps, int) and steps > config.stages
        return waiting and deep and self.b.operand.is_constant and not self.b.across

    def emit(self, config: MatmulConfig) -> None:
        engine, grid, blocks = self.engine, config.grid(self.engine), self._blocks(config)
        batch, down, across, part = block_indices(*blocks)
        row, column = down * config.tile_m, across * config.tile_n
        steps = ceildiv(self.sizes[3], config.tile_k * config.split_k)
        copies = copies_needed(steps, config.stages)
        tile = SwizzledTile if config.grouped else LoadedTile
        a: Any = tile(self.a, engine, config.tile_m, config.tile_k, copies)
        b: Any = tile(self.b, engine, config.tile_n, config.tile_k, copies)
        streams = [
            Stream(a, lambda step: (batch, row, (part * steps + step) * config.tile_k)),
            Stream(b, lambda step: (batch, column, (part * steps + step) * config.tile_k)),
        ]
        if self._prefetches(config, steps):
            b.prefetch(*streams[1].corner(0), steps * config.tile_k, down, max(self.example(blocks[1]), 1))
        result = self.result.summed(part) if config.atomic else self.result
        staging = Staging(grid, int(self.space.staging_room(config)), result, batch, row, column)
        loop = streams, steps, config.stages, staging.prefetch
        if config.grouped:
            total = k.constant(0, engine.accumulator, grid.across * engine.c_count)
            total = copy_ahead(
                *loop, lambda c, _, copy: start_products(grid, a, b, copy, c), total, config.lag
            )
            total = k.wait_products(0, total)
            sums = [
                [total[first : first + engine.c_count] for first in range(0, total.width, engine.c_count)]
            ]
        else:
            sums = (copy_ahead if self.space.copies else load_ahead)(
                *loop,
                lambda c, _, copy: self._multiply(config, a, b, copy, c),
                engine.zeros(grid.down, grid.across),
            )
        split = None
        if config.split_k > 1 and not config.atomic:
            tiles, area = product(blocks[:3]), config.tile_m * config.tile_n
            partial_sums = self.context.workspace(engine.accumulator, tiles * config.split_k * area, False)
            arrivals = self.context.workspace(I32, tiles, True)
            split = Split(
                config.split_k, part, ravel((batch, down, across), blocks[:3]), partial_sums, arrivals
            )
        staging.store(sums, split)

    @k.function
    def _multiply(self, config: MatmulConfig, a: LoadedTile, b: LoadedTile, copy: Dim, sums: Sums) -> Sums:
        engine, grid = self.engine, config.grid(self.engine)
        wave_k, wave_m, wave_n, _ = grid.place()
        count = config.tile_k // (engine.depth * config.waves_k)
        # A step of scalar instructions is long enough to be a loop body by itself.
        for step in k.unroll(count) if engine.instruction else k.steps(count, unroll=1):
            column = (wave_k * count + step) * engine.depth
            left = a.fragments(engine.a, grid.down, copy, wave_m * grid.down * engine.a.rows, column)
            right = b.fragments(engine.b, grid.across, copy, wave_n * grid.across * engine.b.rows, column)
            sums = engine.multiply(left, right, sums)
        return sums
