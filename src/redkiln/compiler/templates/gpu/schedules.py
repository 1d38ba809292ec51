"""Two main loops that keep the matrix units busy while tiles travel through registers.

Both say the order of their instructions, and hold the compiler to it with fences. The tile after the one in
use is on its way to shared memory, and those after that on their way to registers.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from redkiln.codegen import language as k
from redkiln.compiler.templates.gpu.engine import Engine
from redkiln.compiler.templates.gpu.epilogue_shared import WaveGrid
from redkiln.compiler.templates.gpu.matmul_config import MatmulConfig
from redkiln.compiler.templates.gpu.pipeline import Feed
from redkiln.compiler.templates.sites import clamped
from redkiln.core.dtypes import F32
from redkiln.core.symbolic import Dim
from redkiln.core.targets import Target

Sums = list[list[k.Value]]
Fetched = list[list[k.Value]]  # a thread's part of each operand's tile


class _Read(NamedTuple):
    """One of a wave's fragments."""

    side: int  # 0 for a, 1 for b
    step: int  # of the engine, along the tile
    row: int  # in fragments, from the wave's first


class _Batch(NamedTuple):
    """Products that are issued together: these fragments of a by these of b, into these rows and columns of sums."""

    reads: list[_Read]
    rows: range
    columns: range


Fragments = dict[_Read, k.Value]


def has_paired_fmas(target: Target, engine: Engine) -> bool:
    return target.dual_issue and engine.dtype == F32


def is_lean(target: Target, grid: Any) -> Any:
    """Whether a loop holds few fragments. On RDNA 128 sums then fit in 192 registers, and a SIMD gains a wave."""
    return (grid.sums >= 128) & target.dual_issue


def _batch_shape(engine: Engine) -> tuple[int, int]:
    """Swept by held fragments: as few as keep an instruction from waiting for an earlier one's sum."""
    if engine.instruction is None:
        return 2, 4
    return (2, 2) if k.target().matrix_load else (1, min(engine.parts, 2))  # A matrix load can take two.


def _chunks(count: int, size: int) -> list[range]:
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


class _Loop:
    def __init__(self, grid: WaveGrid, feeds: Sequence[Feed], steps: Dim, config: MatmulConfig) -> None:
        self.grid, self.feeds, self.steps, self.stages, self.ahead = (
            grid,
            feeds,
            steps,
            config.stages,
            config.ahead,
        )
        self.is_lean = bool(is_lean(k.target(), grid))
        self.is_halved = self.is_lean and has_paired_fmas(k.target(), grid.engine)
        self.engine = engine = grid.engine.halved() if self.is_halved else grid.engine
        taps = feeds[1].tile.rows // grid.tile_n
        self.engine_steps = config.tile_k // (engine.depth * grid.waves_k)
        # A wave holds the fragments of its shorter side, and sweeps those of the other side over them.
        tall, wide = (2, 2) if self.is_halved else _batch_shape(engine)
        if (grid.down + taps - 1) * engine.a.count >= taps * grid.across * engine.b.count:
            self.sweep = -(-grid.across // wide)  # in batches
            parts = [*itertools.product(range(taps), _chunks(grid.down, tall), _chunks(grid.across, wide))]
            parts.sort(key=lambda part: part[0] + part[1].start)
        else:
            self.sweep = -(-grid.down // wide)
            by_columns = itertools.product(range(taps), _chunks(grid.across, tall), _chunks(grid.down, wide))
            parts = [(tap, rows, columns) for tap, columns, rows in by_columns]
        self.batches = [self._batch(step, *part) for step in range(self.engine_steps) for part in parts]

    def _batch(self, step: int, tap: int, rows: range, columns: range) -> _Batch:
        first = tap * self.grid.across * self.grid.waves_n
        reads = [_Read(0, step, tap + i) for i in rows] + [_Read(1, step, first + j) for j in columns]
        return _Batch(reads, rows, columns)

    def corner(self, side: int, step: Dim) -> tuple[Dim, Dim, Dim]:
        """The last steps load the last tile again, which costs less than a branch or a mask."""
        return self.feeds[side].corner(clamped(step, self.steps))

    def fetch(self, step: Dim) -> Fetched:
        return [feed.tile.fetch(*self.corner(side, step)) for side, feed in enumerate(self.feeds)]

    def put(self, step: Dim, fetched: Fetched) -> None:
        for feed, values in zip(self.feeds, fetched, strict=True):
            feed.tile.put(step % self.stages, values)

    def begin(self, first: Callable[[], None]) -> list[Fetched]:
        """Fill the first tile, and give those that follow it. `first` starts any other loads."""
        k.wait_for_predecessors()
        fetched = [self.fetch(step) for step in range(1 + self.ahead)]
        first()
        self.put(0, fetched[0])
        k.barrier()
        return fetched[1:]

    def read(self, reads: Sequence[_Read], step: Dim) -> Fragments:
        """Neighbours are asked for together, as one instruction may take several."""
        grid, engine, found = self.grid, self.engine, Fragments()
        wave_k, *waves, _ = grid.place()
        for _, group in itertools.groupby(
            enumerate(reads), lambda x: (x[1].side, x[1].step, x[1].row - x[0])
        ):
            run = [read for _, read in group]
            side, engine_step, row = run[0]
            kind, count = ((engine.a, grid.down), (engine.b, grid.across))[side]
            # A wave keeps the terms that whole steps give it: in Winograd's form, they are its point.
            whole, part = divmod(engine_step * engine.depth, grid.engine.depth)
            corner = (
                (waves[side] * count + row) * kind.rows,
                (whole * grid.waves_k + wave_k) * grid.engine.depth + part,
            )
            found |= zip(
                run, self.feeds[side].tile.fragments(kind, len(run), step % self.stages, *corner), strict=True
            )
        return found

    def multiply(self, batch: _Batch, fragments: Fragments, sums: Sums) -> None:
        operands = [fragments[read] for read in batch.reads]
        old = [[sums[i][j] for j in batch.columns] for i in batch.rows]
        engine = self.engine
        multiply = engine.multiply_in_pairs if has_paired_fmas(k.target(), engine) else engine.multiply
        k.schedule_fence()
        new = multiply(operands[: len(batch.rows)], operands[len(batch.rows) :], old)
        k.schedule_fence()
        for i, line in zip(batch.rows, new, strict=True):
            for j, total in zip(batch.columns, line, strict=True):
                sums[i][j] = total


class Interleaved(_Loop):
    """Each wave reads its fragments ahead of their use, and spreads its loads and writes among its products.

    A read is issued about one sweep before its first use, so a tile's first reads are in the iteration before.
    """

    def __init__(self, grid: WaveGrid, feeds: Sequence[Feed], steps: Dim, config: MatmulConfig) -> None:
        super().__init__(grid, feeds, steps, config)
        # A time is the number of the batch before which something is issued.
        sweep, end, stages = self.sweep, len(self.batches), self.stages
        # A held fragment is read into the registers that its forerunner has just left.
        lead = max(sweep - 1, 1)
        # With one stage, the next tile can be written only once all of this one has been read.
        if k.target().ordered_loads:
            writing = sweep * (2 if grid.engine.instruction and end >= 16 * sweep else 1)
        elif stages == 1 and end > 16 * sweep:  # So long an iteration was timed faster with more slack.
            lead, writing = lead + 1, sweep * (2 if grid.engine.instruction else 3)
        else:
            writing = sweep
        self.handover = end - lead  # From here on, the next tile is whole.
        self.free = 0 if stages > 1 else max(self.handover - writing, 0)
        last_read = end if stages > 1 else max(self.free - (1 if self.is_lean else lead), 0)
        self.read_times: dict[_Read, int] = {}
        for time, batch in enumerate(self.batches):
            for read in batch.reads:
                self.read_times.setdefault(read, min(time - lead, last_read))
        self.pieces = [
            (side, number, slice(number * feed.tile.stack, (number + 1) * feed.tile.stack))
            for side, feed in enumerate(feeds)
            for number in range(feed.tile.piece_count)
        ]

    def _reads(self, time: int, step: Dim) -> Fragments:
        """Where accesses end in order, the one that is needed first is issued last, so one wait serves them all."""
        due = [read for read, at in self.read_times.items() if at == time]
        if not self.is_halved:
            return self.read(due[::-1] if k.target().ordered_loads else due, step)
        found = Fragments()
        for read in due:
            found |= self.read([read], step)
            k.schedule_fence()  # or LLVM joins two reads, with a register for their address
        return found

    def _refill(self, time: int, step: Dim, fetched: Fetched) -> None:
        """Write this time's share of the next tile, and reload those registers with the tile after it."""

        def due(end: int) -> list[tuple[int, int, slice]]:
            span, count = end - self.free, len(self.pieces)
            return [piece for n, piece in enumerate(self.pieces) if time == self.free + n * span // count]

        if k.target().ordered_loads:
            written, reloaded = due(self.handover), due(len(self.batches))
        elif self.stages > 1:
            # A wait for one load is also one for those started since, so all start together.
            written = reloaded = self.pieces * (time == 0)
        else:
            written, reloaded = due(self.handover), self.pieces * (time == self.handover)
        # The newest first, for the same reason.
        for side, number, own in reversed(written):
            self.feeds[side].tile.put_piece(number, (step + 1) % self.stages, fetched[side][own])
        for side, number, own in reloaded:
            corner = self.corner(side, step + 1 + self.ahead)
            fetched[side][own] = self.feeds[side].tile.fetch_piece(number, *corner)
        if reloaded and self.stages * self.ahead > 1:
            k.pin_loads()

    def _iterate(
        self, step: Dim, queue: list[Fetched], first: Fragments, sums: Sums
    ) -> tuple[list[Fetched], Fragments, Sums]:
        fetched, sums = [list(values) for values in queue[0]], [list(line) for line in sums]
        fragments, following = dict(first), Fragments()
        for time, batch in enumerate(self.batches):
            fragments |= self._reads(time, step)
            if time == self.free and self.stages == 1:
                k.barrier()
            self._refill(time, step, fetched)
            if time == self.handover:
                k.barrier()
            following |= self._reads(time - len(self.batches), step + 1)
            self.multiply(batch, fragments, sums)
        return [*queue[1:], fetched], following, sums

    @k.function
    def run(self, other_loads: Callable[[], None], sums: Sums) -> Sums:
        queue = self.begin(other_loads)
        first = self.read([read for read, time in self.read_times.items() if time < 0], 0)
        # After a whole turn of the queue each tile is in its own registers again. A move would wait for it.
        for iteration in k.steps(self.steps // self.ahead, unroll=1):
            for place in k.unroll(self.ahead):
                queue, first, sums = self._iterate(iteration * self.ahead + place, queue, first, sums)
        k.release_successors()
        return sums


class PingPong(_Loop):
    """Each SIMD has a wave of either half of the block: one multiplies, while the other is at memory.

    It needs two stages. The halves are a barrier apart, which is safe because two barriers lie between any two
    visits to shared memory.
    """

    def _iterate(self, step: Dim, fetched: Fetched, sums: Sums) -> tuple[Fetched, Sums]:
        sums = [list(line) for line in sums]
        reads = dict.fromkeys(read for batch in self.batches for read in batch.reads)
        fragments = self.read(list(reads), step)
        self.put(step + 1, fetched)
        fetched = self.fetch(step + 2)
        self._change_over(priority=1)
        for batch in self.batches:
            self.multiply(batch, fragments, sums)
        self._change_over(priority=0)
        return fetched, sums

    def _change_over(self, priority: int) -> None:
        k.schedule_fence()
        k.barrier()
        k.set_priority(priority)
        k.schedule_fence()

    @k.function
    def run(self, other_loads: Callable[[], None], sums: Sums) -> Sums:
        (fetched,) = self.begin(other_loads)
        k.ping_pong(1)
        for step in k.steps(self.steps, unroll=1):
            fetched, sums = self._iterate(step, fetched, sums)
        k.ping_pong(0)
        return sums
