"""The GPU matmul's configs. There are thousands for each problem, so they are columns of one table."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from redkiln.compiler.templates.gpu import matmul_cost
from redkiln.compiler.templates.gpu.engine import Engine
from redkiln.compiler.templates.gpu.epilogue_shared import WaveGrid
from redkiln.compiler.templates.gpu.matmul_config import INTERLEAVED, PLAIN, POINTS, MatmulConfig
from redkiln.compiler.templates.gpu.tiles import TileSource
from redkiln.compiler.templates.gpu.wgmma import PANEL
from redkiln.core.symbolic import Dim
from redkiln.core.targets import Target

Table: TypeAlias = Any  # a NumPy record array, with a row for each config

ROWS = 16, 32, 64, 128, 256
COLUMNS = 16, 32, 48, 64, 96, 128, 192, 256
LINE_BYTES = 32, 64, 128, 256, 512  # of a tile's row
AHEAD = 1, 2, 3, 4
SPLITS = 1, 2, 3, 4, 6, 8, 12, 16

_ODD_ROWS = 48, 96  # They leave less of the last tile empty, and wgmma has none of them.
_TALLEST = 512  # rows, for strips of few filters
_LONGEST_ITERATION = 2048  # scalar products, unrolled: more would strain the instruction cache
_MOST_PARTIAL_SUMS = 7168  # that waves along k hand to the first, through shared memory
_SPLIT_BLOCKS = 2.5  # for each unit: beyond that, split_k has no idle unit left to fill
_FIXED_REGISTERS = 36  # addresses and masks
_SPARE_REGISTERS = 16
_EPILOGUE_REGISTERS, _MOST_EARLY_VECTORS = 12, 8  # A vector's bias and residual take that many.
_FRAGMENT_REGISTERS = 56  # Beyond these, a lane's fragments are not all alive at once.
# A table has a config's fields, and these facts about its `WaveGrid`.
_FACTS = "threads", "sums", "edge", "staged", "down", "across"


class _Records(np.recarray):
    """A column is read many times, and arithmetic on a contiguous copy is several times quicker."""

    __getattribute__ = np.ndarray.__getattribute__

    def __getattr__(self, name: str) -> Any:
        if name not in (self.dtype.names or ()):
            raise AttributeError(name)
        column = vars(self)[name] = np.asarray(self)[name].copy()
        column.flags.writeable = False
        return column

    def __setitem__(self, where: Any, value: Any) -> None:
        vars(self).clear()
        np.asarray(self)[where] = value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (self.dtype.names or ()):
            self[name] = value
        else:
            super().__setattr__(name, value)


def wave_grids(
    engine: Engine, tiles: Iterable[Sequence[int]], wave_counts: Sequence[int], most_sums: int
) -> list[WaveGrid]:
    """For each tile and number of waves, the split that reads the least from shared memory."""
    best: dict[tuple[int, ...], WaveGrid] = {}
    splits = [waves for waves in itertools.product((1, 2, 4, 8), repeat=3) if math.prod(waves) in wave_counts]
    for (tile_m, tile_n), waves in itertools.product(tiles, splits):
        grid = WaveGrid(engine, tile_m, tile_n, *waves)
        if (
            grid.is_whole
            and grid.sums <= most_sums
            and tile_m * tile_n * (grid.waves_k - 1) <= _MOST_PARTIAL_SUMS
        ):
            key = tile_m, tile_n, grid.threads, grid.waves_k
            best[key] = min(best.get(key, grid), grid, key=lambda option: option.edge)
    return list(best.values())


def _wgmma_grids(engine: Engine) -> list[WaveGrid]:
    """Each warpgroup takes 64 rows. Two may share those, along n or along k."""
    stacked = [WaveGrid(engine, 64 * count, n, 4 * count, 1, 1) for count in (1, 2, 3, 4) for n in COLUMNS]
    beside = [WaveGrid(engine, 64, n, 4, 2, 1) for n in COLUMNS if n >= 64]
    return stacked + beside + [WaveGrid(engine, 64, n, 4, 1, 2) for n in COLUMNS if n <= 64]


def shapes_of(
    grids: Iterable[WaveGrid], line_bytes: Sequence[int], grouped: int = 0
) -> Iterator[MatmulConfig]:
    """Each grid at each depth, with one stage and no split."""
    for grid, line in itertools.product(grids, line_bytes):
        depth = line // grid.engine.dtype.itemsize
        if depth % max(grid.engine.depth * grid.waves_k, PANEL * grouped) == 0:
            yield MatmulConfig(  # type: ignore[call-arg]  # mypy takes SWITCHES for a field.
                grid.tile_m, grid.tile_n, depth, grid.waves_m, grid.waves_n, grid.waves_k, 1, 1, grouped
            )


def table_of(engine: Engine, configs: Iterable[MatmulConfig]) -> Table:
    def row(config: MatmulConfig) -> tuple[int, ...]:
        grid = config.grid(engine)
        return *config, grid.threads, grid.sums, grid.edge, grid.staged_bytes(1), grid.down, grid.across

    columns = [(name, np.int32) for name in (*MatmulConfig._fields, *_FACTS)]
    return np.array(list(map(row, configs)), columns).view(_Records)


def crossed(table: Table, **columns: Sequence[int]) -> Table:
    """Each row once for each place in `columns`, with the values from that place."""
    (count,) = set(map(len, columns.values()))
    result = np.repeat(table, count).view(_Records)
    for name, values in columns.items():
        result[name] = np.tile(values, len(table))
    return result


@functools.cache
def _unsplit(engine: Engine, async_copy: bool, wgmma: bool) -> Table:
    rows = (*ROWS, *_ODD_ROWS) if engine.instruction and not async_copy else ROWS
    tiles = [*itertools.product(rows, COLUMNS), *itertools.product([_TALLEST], COLUMNS[:4])]
    grids = wave_grids(engine, tiles, (4, 8), 128 if engine.instruction else 64)
    shapes = [*shapes_of(grids, LINE_BYTES), *shapes_of(_wgmma_grids(engine) if wgmma else [], LINE_BYTES, 1)]
    if async_copy:
        return crossed(table_of(engine, shapes), stages=(2, 3, 4, 5, 6, 8))
    loops = crossed(
        table_of(engine, shapes), schedule=(PLAIN, *[INTERLEAVED] * len(AHEAD)), ahead=(1, *AHEAD)
    )
    return crossed(loops, stages=(1, 2))


@functools.cache
def _pair_shapes(engine: Engine) -> Table:
    """For Winograd's form. Each point has its own waves, and each thread as many pieces of a's tile."""
    tiles = itertools.product(ROWS, COLUMNS, ((1, 1), (2, 1), (1, 2)))
    grids = (WaveGrid(engine, m, n, *waves, POINTS) for m, n, waves in tiles)
    t = table_of(
        engine, shapes_of((grid for grid in grids if grid.is_whole and grid.sums <= 128), LINE_BYTES)
    )
    t = t.compress(t.tile_m * t.tile_k % (POINTS * engine.depth * t.threads) == 0)
    return crossed(t, winograd=[1] * 4, schedule=(PLAIN, INTERLEAVED) * 2, stages=(1, 1, 2, 2))


class Configs(Sequence[MatmulConfig]):
    """The rows of a table, made one by one: most callers want only the first."""

    def __init__(self, table: np.ndarray, least_cycles: float = math.inf) -> None:
        self.least_cycles = least_cycles
        self._table = np.asarray(table)[list(MatmulConfig._fields)]

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, where: Any) -> Any:
        rows = self._table[where].tolist()
        return list(map(MatmulConfig._make, rows)) if isinstance(where, slice) else MatmulConfig(*rows)

    def __iter__(self) -> Iterator[MatmulConfig]:
        return iter(self[:])


class Strips(NamedTuple):
    """The example's sizes for a convolution that can have a `Halo`."""

    taps: int
    lines: int
    columns: int


@dataclass
class MatmulSpace:
    """Methods that take `config` work alike on one config and on a whole table."""

    target: Target
    engine: Engine
    a: TileSource
    b: TileSource
    sizes: tuple[int, ...]  # the example's g, m, n and k
    depth: Dim  # k
    result_width: int  # of the vectors that the result takes along n
    gathers: bool  # a is the windows of a convolution.
    strips: Strips | None
    winograd: bool = field(default=False, kw_only=True)  # The problem is in that form.
    through_registers: bool = field(default=False, kw_only=True)  # even where the chip could copy

    @property
    def async_copy(self) -> bool:
        return self.a.can_copy and self.b.can_copy and not self.winograd and not self.through_registers

    def taps(self, config: Any) -> Any:
        """That one tile of a serves."""
        return 1 + config.halo * (self.strips.taps - 1) if self.strips else 1

    def tile_rows(self, config: Any) -> tuple[Any, Any]:
        """Of a and of b, in shared memory."""
        taps = self.taps(config)
        return config.tile_m + (taps - 1) * self.engine.a.rows, taps * config.tile_n

    def loads(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Of one thread, for a tile of a and for one of b."""
        a_rows, b_rows = self.tile_rows(table)
        return self.a.loads(a_rows, table), self.b.loads(b_rows, table)

    def edge(self, table: Table) -> np.ndarray:
        """Bytes that a lane reads for one step of the engine, with all taps."""
        more = self.engine.a.count + table.across * self.engine.b.count
        return table.edge + (self.taps(table) - 1) * more * self.engine.dtype.itemsize

    def steps(self, config: Any) -> Any:
        each = config.tile_k * config.split_k * config.ahead * self.taps(config)
        return -(-max(self.sizes[3], 1) // each) * config.ahead

    def row_tiles(self, config: Any) -> Any:
        plain, width = -(-np.int64(max(self.sizes[1], 1)) // config.tile_m), self.engine.a.rows
        if not self.strips:
            return plain
        down = -(-np.int64(max(self.strips.lines, 1)) * width // config.tile_m)
        return np.where(config.halo, down * -(-max(self.strips.columns, 1) // width), plain)

    def tiles(self, config: Any) -> Any:
        g, _, n, _ = (np.int64(max(size, 1)) for size in self.sizes)
        return g * self.row_tiles(config) * -(-n // config.tile_n)

    def tile_bytes(self, config: Any) -> Any:
        copies = (
            np.minimum(config.stages, self.steps(config)) if isinstance(self.depth, int) else config.stages
        )
        a_rows, b_rows = self.tile_rows(config)
        padded = self.a.elements(a_rows, config.tile_k) + self.b.elements(b_rows, config.tile_k)
        elements = np.where(config.grouped, (a_rows + b_rows) * config.tile_k, padded)
        return copies * elements * self.engine.dtype.itemsize

    def staging_room(self, config: Any) -> Any:
        most = self.target.shared_bytes - 64
        # What the epilogue may take without keeping other blocks off the compute unit.
        spare = 40 * 1024 if self.target.shared_bytes_per_unit > 64 * 1024 else 21 * 1024
        return np.where(config.grouped, most, np.maximum(self.tile_bytes(config), min(spare, most)))

    def is_direct(self, table: Table) -> np.ndarray:
        """Whether lanes store their own sums."""
        return (table.waves_k == 1) & (table.split_k == 1) & (self.result_width >= 4 and not self.b.across)

    def shared_bytes(self, table: Table) -> np.ndarray:
        staged = np.minimum(table.staged * table.down, self.staging_room(table))
        return np.maximum(self.tile_bytes(table), np.where(self.is_direct(table), 0, staged))

    def is_alone(self, config: MatmulConfig) -> bool:
        """Whether a second block would find no room on the unit."""
        grid = config.grid(self.engine)
        crowded = 2 * grid.threads * (grid.sums + _FIXED_REGISTERS) > self.target.registers_per_unit
        return crowded or 2 * int(self.tile_bytes(config)) > self.target.shared_bytes_per_unit

    def registers(self, table: Table) -> np.ndarray:
        """An estimate, for each lane: its sums, its fragments, and its loads."""
        loads = self.loads(table)
        if self.async_copy:
            return (
                _FIXED_REGISTERS
                + table.sums
                + np.where(table.grouped, 0, table.edge * 3 // 8)
                + 2 * sum(loads)
            )
        total = _SPARE_REGISTERS + table.sums + np.minimum(table.edge // 4, _FRAGMENT_REGISTERS)
        for source, count in zip((self.a, self.b), loads, strict=True):
            each = 1 + source.words * table.ahead if source.operand.is_plain else 4 + 2 * source.words
            total = total + count * each
        return total

    def register_limit(self, table: Table) -> np.ndarray:
        most = np.minimum(self.target.registers, self.target.registers_per_unit // table.threads)
        return most - _SPARE_REGISTERS * self.async_copy

    def early_vectors(self, config: MatmulConfig) -> int:
        """For how many of a lane's vectors of results the epilogue's loads can wait in registers that are left over.

        Where all blocks run at once, nothing else would hide those loads.
        """
        t = table_of(self.engine, [config])
        blocks = -(-self.tiles(t) * t.split_k // self.target.compute_units) + self.target.pdl
        most = np.minimum(self.register_limit(t), self.target.registers_per_unit // (blocks * t.threads))
        spare = int((most - self.registers(t))[0]) - _SPARE_REGISTERS
        return min(max(spare // _EPILOGUE_REGISTERS, 0), _MOST_EARLY_VECTORS)

    def unsplit(self) -> Table:
        wgmma = self.target.wgmma and self.async_copy and self.engine.dtype.itemsize == 2
        return _unsplit(self.engine, self.async_copy, wgmma)

    def _suited(self) -> Table:
        """The configs that are not plainly too large for the problem."""
        t, (_, m, n, k) = _pair_shapes(self.engine) if self.winograd else self.unsplit(), self.sizes
        least_depth = np.maximum(self.engine.depth * t.waves_k, PANEL * t.grouped)
        # Half of a tile is never empty, unless it is among the smallest.
        is_filled = (t.tile_m < np.maximum(2 * m, 64 + t.grouped)) & (t.tile_n < max(2 * n, 64))
        t = t.compress(is_filled & ((t.tile_k < 2 * k) | (t.tile_k <= least_depth)))
        if self.strips:
            t = crossed(t, halo=(0, 1))
        has_lines = t.tile_k * self.engine.dtype.itemsize >= LINE_BYTES[0]  # Memory gives no less at a time.
        t = t.compress(np.where(t.halo, has_lines, t.tile_m < _TALLEST))

        splits = np.array(SPLITS[:1] if self.winograd else SPLITS)
        fills_units = self.tiles(t)[:, None] * splits <= _SPLIT_BLOCKS * self.target.compute_units
        rows, columns = np.nonzero((splits == 1) | fills_units)
        t = t.take(rows)
        t.split_k = splits[columns]

        steps = self.steps(t)
        all_parts_work = (t.split_k == 1) | ((t.split_k - 1) * steps * t.tile_k * self.taps(t) < k)
        all_stages_fill = t.stages <= np.maximum(steps + (steps > 4), 1 + self.async_copy)
        return t.compress(all_parts_work & all_stages_fill)

    def has_room(self, t: Table) -> np.ndarray:
        """In shared memory, for the operands' tiles and then for the epilogue."""
        # That passes the sums through in slices, but the parts of a split_k all at once.
        staged = t.staged * np.where(t.split_k > 1, t.down, 1)
        return (self.tile_bytes(t) <= self.target.shared_bytes) & (staged <= self.staging_room(t))

    def can_schedule(self, t: Table) -> np.ndarray:
        # In a fixed order, arithmetic on a loaded value would stand right behind its load, and wait for it.
        possible = (self.steps(t) > t.ahead) & self.a.is_raw & self.b.is_raw
        if self.engine.instruction is None:
            products = t.sums * t.tile_k * self.taps(t) * t.ahead // (t.waves_k * self.engine.dot_size)
            possible &= products <= _LONGEST_ITERATION
        return possible

    def _possible(self) -> Table:
        t = self._suited()
        fits = self.has_room(t) & ((t.schedule == PLAIN) | self.can_schedule(t))
        if self.b.transposed:  # wgmma takes such a tile in whole panels.
            fits &= (t.grouped == 0) | (t.tile_n % (PANEL * t.waves_n) == 0)
        return t.compress(fits)

    def candidates(self) -> Table:
        t = self._possible()
        is_queued = (
            self.tiles(t) * t.split_k > 2 * self.target.compute_units
        )  # Such blocks hide each other's waits.
        return t.compress((self.registers(t) <= self.register_limit(t)) & ((t.ahead == 1) | ~is_queued))

    def loaded_rows(self, t: Table) -> tuple[np.ndarray, np.ndarray]:
        """Of a tile of a and of one of b, on average and without those past the edge."""
        _, m, n, _ = (max(size, 1) for size in self.sizes)
        a_rows, b_rows = self.tile_rows(t)
        return a_rows * (m / (self.row_tiles(t) * t.tile_m)), b_rows * (n / (-(-n // t.tile_n) * t.tile_n))

    def work(self, t: Table) -> Any:
        (a_rows, b_rows), depth = self.tile_rows(t), t.tile_k / t.threads
        return matmul_cost.Work(
            async_copy=self.async_copy,
            blocks=self.tiles(t) * t.split_k,
            steps=self.steps(t),
            taps=self.taps(t),
            shared_bytes=self.shared_bytes(t),
            registers=self.registers(t),
            direct=self.is_direct(t),
            rows=a_rows + b_rows,
            loaded_rows=sum(self.loaded_rows(t)),
            loads=(a_rows / self.a.width + b_rows / self.b.width) * depth,
            gathers=a_rows / self.a.width * depth * self.gathers,
            edge=self.edge(t),
        )

    @functools.cached_property
    def ordered(self) -> Configs:
        t = self.candidates()
        cycles = matmul_cost.cycles(self.target, self.engine, t, self.work(t))
        return Configs(t.take(np.argsort(np.round(cycles), kind="stable")), cycles.min(initial=math.inf))

    def adapted(self, stored: MatmulConfig) -> MatmulConfig | None:
        """A card has timed it, so the estimate of its registers does not matter.

        Another kernel of this problem may have had operands that only registers can load. Those serve any kernel.
        """
        space = replace(self, through_registers=stored.stages == 1 or stored.schedule != PLAIN)
        return stored if stored in Configs(space._possible()) else None
