"""The GPU matmul's configs, and the cost model that orders them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from redkiln.symbolic import Dim
from redkiln.targets import Target
from redkiln.templates.engine import Engine
from redkiln.templates.staging import WaveGrid
from redkiln.templates.tiles import Source


class MatmulConfig(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int
    waves_m: int
    waves_n: int
    waves_k: int
    stages: int
    split_k: int

    def grid(self, engine: Engine) -> WaveGrid:
        return WaveGrid(engine, self.tile_m, self.tile_n, self.waves_m, self.waves_n, self.waves_k)


@functools.cache
def _wave_grids(engine: Engine) -> list[WaveGrid]:
    """For each tile and number of waves, the split that reads the least from shared memory."""
    best: dict[tuple[int, ...], WaveGrid] = {}
    sides = (16, 32, 64, 128, 256)
    for tile_m, tile_n, waves_m, waves_n, waves_k in itertools.product(sides, sides, *[(1, 2, 4, 8)] * 3):
        grid, waves = WaveGrid(engine, tile_m, tile_n, waves_m, waves_n, waves_k), waves_m * waves_n * waves_k
        sums = grid.down * grid.across * engine.c_count * engine.accumulator.itemsize // 4
        if waves not in (4, 8) or not 0 < sums <= (128 if engine.instruction else 64):
            continue
        if waves_k > 1 and tile_m * tile_n * waves_k > 8192:
            continue
        key = tile_m, tile_n, waves, waves_k
        if key not in best or _edge(grid) < _edge(best[key]):
            best[key] = grid
    return list(best.values())


def _edge(grid: WaveGrid) -> int:
    return grid.down * grid.engine.a.count + grid.across * grid.engine.b.count


@dataclass
class Space:
    target: Target
    engine: Engine
    a: Source
    b: Source
    sizes: tuple[int, ...]  # the example's g, m, n and k
    depth: Dim  # k

    @property
    def copies(self) -> bool:
        return self.a.can_copy and self.b.can_copy

    def _steps(self, config: MatmulConfig) -> int:
        return max(-(-self.sizes[3] // (config.tile_k * config.split_k)), 1)

    def tile_bytes(self, config: MatmulConfig) -> int:
        copies = min(config.stages, self._steps(config)) if isinstance(self.depth, int) else config.stages
        elements = self.a.elements(config.tile_m, config.tile_k) + self.b.elements(
            config.tile_n, config.tile_k
        )
        return copies * elements * self.engine.dtype.itemsize

    def staging_room(self, config: MatmulConfig) -> int:
        return max(self.tile_bytes(config), min(40 * 1024, self.target.shared_bytes - 64))

    def registers(self, config: MatmulConfig, grid: WaveGrid) -> int:
        """An estimate, for each lane."""
        engine, size = self.engine, self.engine.dtype.itemsize
        sums = grid.down * grid.across * engine.c_count * engine.accumulator.itemsize // 4
        total = 36 + sums + _edge(grid) * size // 4 * 3 // 2
        for source, rows in ((self.a, config.tile_m), (self.b, config.tile_n)):
            loads = -(-rows * config.tile_k // (source.width * grid.threads))
            held = max(source.width * max(size, source.operand.dtype.itemsize) // 4, 1)
            total += loads * (2 if self.copies else 2 + held * (1 if source.operand.is_plain else 2))
        return total

    def _candidates(self) -> Iterator[tuple[MatmulConfig, WaveGrid]]:
        g, m, n, k = self.sizes
        size, units = self.engine.dtype.itemsize, self.target.compute_units
        for grid in _wave_grids(self.engine):
            if grid.tile_m >= max(2 * m, 64) or grid.tile_n >= max(2 * n, 64):
                continue
            tiles, least = g * -(-m // grid.tile_m) * -(-n // grid.tile_n), self.engine.depth * grid.waves_k
            if tiles > 8 * units and grid.waves_k > 1:
                continue
            for tile_k in (width // size for width in (32, 64, 128, 256, 512)):
                if tile_k % least or (tile_k >= 2 * k and tile_k > least):
                    continue
                for split in (1, 2, 3, 4, 6, 8, 12, 16):
                    steps = -(-k // (tile_k * split))
                    if split > 1 and (tiles * split > 2.5 * units or (split - 1) * steps * tile_k >= k):
                        continue
                    depths = (2, 3, 4, 6, 8) if self.copies else (1, 2)
                    for stages in {max(min(depth, steps), depths[0]) for depth in depths}:
                        shape = grid.tile_m, grid.tile_n, tile_k, grid.waves_m, grid.waves_n, grid.waves_k
                        yield MatmulConfig(*shape, stages, split), grid

    def ordered(self) -> list[MatmulConfig]:
        timed = ((self.cycles(config, grid), config) for config, grid in self._candidates())
        return [config for cycles, config in sorted(timed) if cycles < float("inf")]

    def cycles(self, config: MatmulConfig, grid: WaveGrid) -> float:
        """The estimated time, or infinity if the config does not fit the chip."""
        target, engine, (g, m, n, _) = self.target, self.engine, self.sizes
        shared, registers = self.tile_bytes(config), self.registers(config, grid)
        staged = grid.staged_down(self.staging_room(config))
        limit = min(target.registers, 256, target.registers_per_unit // grid.threads) - 16
        if (
            shared > target.shared_bytes
            or registers > limit
            or staged < (1 if config.split_k == 1 else grid.down)
        ):
            return float("inf")
        shared = max(shared, grid.staged_bytes(staged))
        blocks = g * -(-m // config.tile_m) * -(-n // config.tile_n) * config.split_k
        queued = max(-(-blocks // target.compute_units), 1)
        fit = min(
            target.shared_bytes_per_unit // shared, target.registers_per_unit // (registers * grid.threads), 8
        )
        resident, steps, size = min(queued, fit), self._steps(config), engine.dtype.itemsize
        waves, area = grid.threads // engine.wave_size, config.tile_m * config.tile_n

        loaded = (config.tile_m + config.tile_n) * config.tile_k * size
        loads = (config.tile_m / self.a.width + config.tile_n / self.b.width) * config.tile_k / grid.threads
        engine_steps = config.tile_k // (engine.depth * config.waves_k)
        from_shared = engine_steps * _edge(grid) * size * grid.threads / (1 if engine.instruction else 4)
        math = area * config.tile_k / _rate(target, engine)
        busy = max(math + loads * waves * 2, (from_shared + loaded) / 128, loaded / 36)
        alone = 60 + busy + loads * 12 + 30 * engine_steps**0.5
        waiting = 700 / min(config.stages - 1, steps) if self.copies else 700 + 40 * (config.stages == 1)
        waiting = 0 if self.copies and steps <= config.stages else waiting
        ending = 400 + area * (config.waves_k + 2) / 24
        if config.split_k > 1:
            ending += 2200 + area * config.split_k * 4 / 40
        latency = 900 + steps * max(alone, waiting) + ending
        throughput = steps * busy + area * (config.waves_k + 2) / 32 + 100
        return queued / resident * max(latency + (resident - 1) * throughput * 0.6, resident * throughput)


def _rate(target: Target, engine: Engine) -> float:
    """Multiply-adds of one compute unit in one cycle."""
    lanes, size = (128 if target.kind == "nvidia" else 64), engine.dtype.itemsize
    if engine.instruction is None:
        return lanes * 0.8 * (4 / size if engine.dtype.name in target.dot_types or size > 4 else 1)
    return {"nvidia": 2400, "cdna": 768, "rdna4": 512}.get(target.family, 256) * {1: 2, 2: 1}.get(size, 1 / 8)
