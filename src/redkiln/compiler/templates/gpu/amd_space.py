"""The matmul's configs on AMD chips, where more kinds of tile win and each main loop has its own needs."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from redkiln.compiler.templates.gpu import amd_cost, amd_registers
from redkiln.compiler.templates.gpu.engine import Engine
from redkiln.compiler.templates.gpu.matmul_config import INTERLEAVED, PING_PONG, PLAIN, POINTS, MatmulConfig
from redkiln.compiler.templates.gpu.matmul_space import (
    AHEAD,
    COLUMNS,
    LINE_BYTES,
    SPLITS,
    Configs,
    MatmulSpace,
    Table,
    crossed,
    shapes_of,
    table_of,
    wave_grids,
)  # fmt: skip

CACHE_LINE = 128  # bytes
_SIDES = 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 240, 256  # They let the tiles fill the chip evenly.
_LINE_BYTES = 16, *LINE_BYTES
_LOOPS = (PLAIN, 1), (PLAIN, 2), (INTERLEAVED, 1), (INTERLEAVED, 2), (PING_PONG, 2)  # with their stages
_MOST_SUMS = 256  # for a lane that has 512 registers
_SPARE_REGISTERS = 6
_FEW_FRAGMENTS = 64  # registers, for all of an iteration
_SWITCHED = 256  # The best so many configs are also offered with each switch the other way.


@functools.cache
def _unsplit(engine: Engine, most_sums: int, ping_pong: bool) -> Table:
    common = list(itertools.product(COLUMNS, repeat=2))
    grids = wave_grids(
        engine, itertools.product(_SIDES, repeat=2) if engine.instruction else common, [4], most_sums
    )
    grids += wave_grids(engine, common, [8], 128) + wave_grids(engine, common, [1, 2], 64)
    schedules, stages = zip(*(_LOOPS if ping_pong else _LOOPS[:-1]), strict=True)
    return crossed(table_of(engine, shapes_of(grids, _LINE_BYTES)), schedule=schedules, stages=stages)


@dataclass
class AmdMatmulSpace(MatmulSpace):
    kind: str  # matmul or conv
    can_pad: bool  # b is a weight whose rows crowd a few channels.

    def unsplit(self) -> Table:
        t = _unsplit(
            self.engine, _MOST_SUMS if self.target.registers > _MOST_SUMS else 128, self.target.ping_pong
        )
        return t.compress(self.tile_bytes(t) <= self.target.shared_bytes)

    def candidates(self) -> Table:
        t = super().candidates()
        # A loop of a step or two gains nothing from running ahead, and any other nearly always does.
        runs_ahead = self.can_schedule(t) & (self.steps(t) > 2)
        # A plain loop of single scalar steps waits for all its reads, so it is only for converted operands.
        has_rivals = (self.steps(t) > 2) & self.a.is_raw & self.b.is_raw
        is_bare = amd_registers.is_straight(self, t) & has_rivals
        return t.compress(((t.schedule != PLAIN) == runs_ahead) & ~is_bare)

    def can_schedule(self, t: Table) -> np.ndarray:
        possible = super().can_schedule(t)
        if self.engine.instruction is None:
            # A write that only some threads make is a branch, past which LLVM sinks scalar products. Their
            # fragments then stay in registers.
            a_rows, b_rows = self.tile_rows(t)
            is_even = self.a.is_even(a_rows, t) & self.b.is_even(b_rows, t)
            possible &= is_even | (
                self.edge(t) * t.tile_k // (4 * self.engine.depth * t.waves_k) <= _FEW_FRAGMENTS
            )
        has_halves = (t.threads == 8 * self.engine.wave_size) & self.target.ping_pong
        return possible & ((t.schedule != PING_PONG) | has_halves)

    def registers(self, table: Table) -> np.ndarray:
        return amd_registers.registers(self, table)

    def register_limit(self, table: Table) -> np.ndarray:
        most = np.minimum(self.target.registers, self.target.registers_per_unit // table.threads)
        # Only matrix instructions can use the second half of 512.
        return np.minimum(most, 256 + (table.sums if self.engine.instruction else 0)) - _SPARE_REGISTERS

    def switches(self, t: Table) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each field that the cost model cannot weigh: where it may be 1, and where it is unless tuned."""
        everywhere, steps = np.ones(len(t), bool), self.steps(t)
        cu_mode = (t.split_k == 1) & self.target.wgp
        is_crowded = self.a.crowds_channels or (self.b.crowds_channels and not self.can_pad)
        stagger = (steps >= 8) & (isinstance(self.depth, int) and (is_crowded or self.can_pad))
        return {
            # It makes the most of LDS, but leaves compute units idle where blocks are few.
            "cu_mode": (cu_mode, cu_mode & (self.tiles(t) >= self.target.compute_units)),
            "padded": (everywhere & self.can_pad, everywhere & self.can_pad),
            "stagger": (stagger, stagger & is_crowded),
        }

    @property
    def costs(self) -> amd_cost.Costs:
        return amd_cost.costs_for(self.kind, self.target, self.engine)

    def _unused_bytes(self, t: Table) -> np.ndarray:
        """Of the cache lines that a step loads. An operand's lines run along k, or else across its tile."""
        total, size = 0, self.engine.dtype.itemsize
        for source, rows, side in zip((self.a, self.b), self.loaded_rows(t), self.tile_rows(t), strict=True):
            lines, length = (t.tile_k, side) if source.across else (rows, t.tile_k)
            total = total + lines * np.maximum(CACHE_LINE - length * size, 0)
        return np.asarray(total)

    def work(self, t: Table) -> amd_cost.Work:
        target, engine, (g, m, n, k) = self.target, self.engine, (float(max(size, 1)) for size in self.sizes)
        waves, steps, blocks = t.threads // engine.wave_size, self.steps(t), self.tiles(t) * t.split_k
        place = amd_cost.placed(target, blocks, waves, self.registers(t), self.shared_bytes(t))
        engine_steps, line = t.tile_k // (engine.depth * t.waves_k), t.tile_k * engine.dtype.itemsize
        taps, sides = self.taps(t), self.tile_rows(t)
        loads = [
            side * t.tile_k / (x.width * t.threads) for x, side in zip((self.a, self.b), sides, strict=True)
        ]
        down, across = self.row_tiles(t), np.ceil(n / t.tile_n)
        a_rows, b_rows = self.loaded_rows(t)
        rows, results = a_rows + b_rows, t.tile_m * t.tile_n / t.threads
        # The blocks that run together on a chiplet cover a square, and its L2 fetches each of their rows once.
        together = np.minimum(blocks, amd_cost.units(target) * place["resident"]) / target.chiplets
        side = np.sqrt(np.maximum(together, 1))
        missed = a_rows / np.minimum(across, side) + b_rows / np.minimum(down, side)
        written = t.tile_m * t.tile_n * np.where(t.split_k > 1, 4, engine.dtype.itemsize)
        footprint = g * (m + n) * k * engine.dtype.itemsize
        return amd_cost.Work(
            **place,
            steps=steps,
            fills=1 + np.where(t.schedule == PLAIN, steps > 1, 2) / steps,
            taps=taps,
            math=results * taps * t.tile_k * engine.wave_size / amd_cost.peak(target, engine),
            reads=engine_steps * self.edge(t) / 16,
            loads=sum(loads),
            gathers=loads[0] * (self.gathers or self.a.across) + loads[1] * self.b.across,
            scores=0,
            rescales=0,
            spans=0,
            barriers=(3 - t.stages) * np.log2(waves),
            exposed=np.where(
                t.schedule == PLAIN, 1 + taps * engine_steps / (2 if engine.instruction else 1), 0
            ),
            shared=amd_cost.shared_cycles(
                target, engine_steps * self.edge(t) * t.threads + sum(sides) * line
            ),
            cache=amd_cost.cache_cycles(target, rows * line),
            short_line=amd_cost.cache_cycles(target, self._unused_bytes(t)),
            far=amd_cost.far_cycles(target, missed * line + written / steps, blocks, footprint),
            stored=results,
            staged=np.where(self.is_direct(t), 0, t.sums),
            parts=np.where(t.split_k > 1, results * t.split_k, 0),
        )

    @functools.cached_property
    def ordered(self) -> Configs:
        t = self.candidates()
        cycles = amd_cost.cycles(self.costs, self.work(t))
        t = t.take(np.argsort(np.round(cycles), kind="stable"))
        switches, others = self.switches(t), []
        for name, (_, usual) in switches.items():
            t[name] = usual
        for name, (possible, _) in switches.items():
            others.append(t[:_SWITCHED][possible[:_SWITCHED]])
            others[-1][name] ^= 1
        interleaved = t[:_SWITCHED][t.schedule[:_SWITCHED] == INTERLEAVED]
        further = crossed(interleaved, ahead=[2])  # No winner shows what that gains, so only tuning picks it.
        fits = self.can_schedule(further) & (self.registers(further) <= self.register_limit(further))
        others += [crossed(interleaved, schedule=[PLAIN]), further[fits]]
        return Configs(np.concatenate([t, *others]), cycles.min(initial=math.inf))

    def _is_well_formed(self, config: MatmulConfig) -> bool:
        waves = config.waves_m, config.waves_n, config.waves_k
        return (
            {config.tile_m, config.tile_n} <= set(_SIDES)
            and set(waves) | {math.prod(waves)} <= {1, 2, 4, 8}
            and config.grid(self.engine).is_whole
            and config.tile_k * self.engine.dtype.itemsize in _LINE_BYTES
            and config.tile_k % (self.engine.depth * config.waves_k) == 0
            and (config.schedule, config.stages) in _LOOPS
            and config.split_k in SPLITS
            and {config.cu_mode, config.padded, config.stagger} <= {0, 1}
            and not config.grouped
            and config.ahead in (AHEAD if config.schedule == INTERLEAVED else (1,))
            and config.halo in range(1 + bool(self.strips))
            and config.winograd == self.winograd
            and (not self.winograd or (config.waves_k, config.split_k) == (POINTS, 1))
        )

    def adapted(self, stored: MatmulConfig) -> MatmulConfig | None:
        """Any that is right and has room, proposed or not: a card has timed it.

        Kernels of one problem differ in their operands, so a switch that does not apply here is turned off.
        """
        if not self._is_well_formed(stored):
            return None
        t = table_of(self.engine, [stored])
        for name, (possible, _) in self.switches(t).items():
            t[name] *= possible
        if stored.schedule != PLAIN and not self.can_schedule(t):
            t.schedule, t.ahead = PLAIN, 1
            if self.registers(t) > self.register_limit(t):
                return None
        return Configs(t)[0] if self.has_room(t) else None
