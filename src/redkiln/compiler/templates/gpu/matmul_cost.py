"""Estimates the time of each of the matmul's configs on an NVIDIA GPU.

The form is a block's latency against the throughput of what blocks share. The constants are fitted to
kernels timed on an H100 and an H200; those for loads through registers to their portable profile.
"""

from typing import Any, NamedTuple

import numpy as np

from redkiln.compiler.templates.gpu.engine import Engine
from redkiln.compiler.templates.gpu.matmul_config import PLAIN
from redkiln.core.targets import Target


class Work(NamedTuple):
    """What each config asks of the chip, whatever the costs are."""

    async_copy: bool
    blocks: Any
    steps: Any
    taps: Any
    shared_bytes: Any
    registers: Any
    direct: Any  # whether lanes store their own sums
    # Of one step
    rows: Any  # of both tiles
    loaded_rows: Any  # without those past the edge
    loads: Any  # of one thread
    gathers: Any  # those of them that take a convolution's windows
    edge: Any  # bytes that a lane reads for one step of the engine


class Costs(NamedTuple):
    """In cycles, each for one of what its name says. A line is 128 bytes."""

    launch: float
    block: float
    step: float
    latency: float  # of a load
    travel: float  # added to that by each line of the tile
    first_tile: float  # the share of `travel` that the first tile takes
    load: float  # of one thread
    engine_step: float
    math: float  # a cycle of the matrix units at their peak
    wgmma_math: float
    shared_line: float
    cache_line: float
    short_line: float  # in addition, where a row of the tile is under a line
    wave_load: float
    store: float  # 128 results
    staged: float  # 128 partial sums
    thread_store: float  # a thread's vector in the epilogue
    split: float
    split_line: float
    overlap: float  # the share of a neighbour's work that a block still waits for
    crowding: float  # blocks that fill a unit keep the next kernel from starting
    prologue_load: float
    lane_store: float  # 128 results, direct
    lane_vector: float  # a thread's vector of them
    doubling: float  # with PDL, blocks may share a unit while another is free
    fma: float = 1.25  # a cycle of the scalar units at their peak
    scalar_read: float = 0.25  # the share of a line that it takes, where lanes read the same 16 bytes
    scalar_load: float = 0  # added to `wave_load`, where it takes the place of products
    gather: float = 0  # the address and mask of a wave's load
    halo: float = 0  # a line of its first tiles, where no other block on the unit hides them
    refill: float = 0  # a line of a single stage, which is written between two barriers
    second_stage: float = 1 / 16  # the share of a step by which it lets loads run further ahead
    sharpness: float = 3  # The lower, the more do units that are equally busy hinder each other.
    solo: float = 0  # the share of its products for which a wave waits, where it has a scheduler to itself
    last_round: float = 0.7  # the share of their time that blocks missing from it still take
    pairs: float = 0  # 128 pairs of Winograd's results
    drain: float = 0  # a step that waits for all its wgmmas, where no other block on the unit fills the gap


_COPYING = Costs(
    launch=998, block=1070, step=80, latency=418, travel=2.03, first_tile=0.07, load=0.5, engine_step=120,
    math=2.31, wgmma_math=1.39, shared_line=0.72, cache_line=0.68, short_line=1.38, wave_load=1.14, store=3.55,
    staged=16, thread_store=10.5, split=2180, split_line=6.5, overlap=0.94, crowding=104, prologue_load=0.48,
    lane_store=12, lane_vector=60, doubling=0.1, halo=3, drain=80,
)  # fmt: skip
_PLAIN = Costs(
    launch=2570, block=154, step=83.1, latency=643, travel=3.39, first_tile=0.0836, load=1.7, engine_step=27.7,
    math=1.44, wgmma_math=1, shared_line=0.915, cache_line=2.09, short_line=1.17, wave_load=0.134, store=10.9,
    staged=7.5, thread_store=19.7, split=2120, split_line=5.24, overlap=0.924, crowding=290, prologue_load=18.2,
    lane_store=9.83, lane_vector=0.669, doubling=0, fma=1.03, scalar_read=0.422, scalar_load=1.57, gather=2.86,
    halo=5.94, refill=0.104, second_stage=0.00763, sharpness=3.53, solo=0.0185, last_round=0.0441, pairs=179,
)  # fmt: skip
_INTERLEAVED = _PLAIN._replace(
    block=617, step=83.2, latency=492, travel=0.521, load=8.17, engine_step=1.85, math=1.17, overlap=0.986,
    prologue_load=1.44, fma=0.887, scalar_read=0.403, scalar_load=1.2, refill=0.497, second_stage=0.00521,
    sharpness=2.84, solo=0.00532,
)  # fmt: skip


def _peak(target: Target, engine: Engine) -> float:
    """Multiply-adds of one compute unit in one cycle."""
    size = engine.dtype.itemsize
    if engine.instruction is None:
        return 128 * (4 / size if engine.dtype.name in target.dot_types or size > 4 else 1)
    return 2400 * 2 / size


def cycles(target: Target, engine: Engine, t: np.recarray, work: Work) -> np.ndarray:
    if work.async_copy:
        return _cycles(_COPYING, target, engine, t, work)
    each = (_cycles(costs, target, engine, t, work) for costs in (_PLAIN, _INTERLEAVED))
    return np.where(t.schedule == PLAIN, *each)


def _cycles(c: Costs, target: Target, engine: Engine, t: np.recarray, work: Work) -> np.ndarray:
    def slowest(*times: np.ndarray) -> np.ndarray:
        return sum(time**c.sharpness for time in times) ** (1 / c.sharpness)

    steps, area, row_bytes = work.steps, t.tile_m * t.tile_n, t.tile_k * engine.dtype.itemsize
    queued = -(-work.blocks // target.compute_units)
    by_registers = target.registers_per_unit // (work.registers * t.threads)
    fit = np.clip(
        np.minimum(target.shared_bytes_per_unit // work.shared_bytes, by_registers), 1, 2048 // t.threads
    )
    resident, waves = np.minimum(queued, fit), t.threads / engine.wave_size

    # One step
    engine_steps, lines = t.tile_k // (engine.depth * t.waves_k), work.rows * row_bytes / 128
    fragments = engine_steps * work.edge * t.threads * (1 if engine.instruction else c.scalar_read)
    panels = (64 * t.waves_n + t.tile_n) * t.tile_m // 64 * row_bytes * work.taps
    product = (c.math if engine.instruction else c.fma) / _peak(target, engine)
    math = area * t.tile_k * work.taps * np.where(t.grouped, c.wgmma_math / 4096, product)
    math = math * (1 + c.solo * 4 / (waves * resident))
    wave_load = c.wave_load + (0 if engine.instruction else c.scalar_load)
    line = c.cache_line + c.short_line * np.maximum(128 / row_bytes - 1, 0)
    busy = slowest(
        math + waves * (work.loads * wave_load + work.gathers * c.gather),
        (np.where(t.grouped, panels, fragments) / 128 + lines) * c.shared_line,
        work.loaded_rows * row_bytes / 128 * line,
    )
    issue = c.step + work.loads * c.load + np.where(t.grouped, 0, engine_steps * work.taps * c.engine_step)
    lag = t.grouped & (t.stages >= 4)
    issue = issue + (t.stages == 1) * lines * c.refill + (t.grouped - lag) * (resident == 1) * c.drain

    # One block
    ahead = (
        np.maximum(t.stages - 1 - lag, 1) if work.async_copy else t.ahead + (t.stages - 1) * c.second_stage
    )
    waits = np.where(work.async_copy & (steps <= t.stages), 0, np.maximum(steps - ahead, 0) / ahead)
    travel, first_tiles = lines * c.travel, np.where(t.schedule == PLAIN, t.stages, 1 + t.ahead)
    stored = (
        area
        / 128
        * np.where(work.direct, c.lane_store, c.store + c.staged * t.waves_k + c.pairs * t.winograd)
    )
    ending = stored + np.maximum(area / (8 * t.threads), 1) * np.where(
        work.direct, c.lane_vector, c.thread_store
    )
    ending += np.where(t.split_k > 1, c.split + area / 32 * t.split_k * c.split_line, 0)
    starting = c.block + c.halo * t.halo * lines * (resident == 1) * (queued > 1) + travel * c.first_tile
    starting = starting + work.loads * np.minimum(first_tiles, steps) * c.prologue_load
    alone = starting + slowest(steps * (issue + busy), waits * (c.latency + travel)) + ending

    # All the blocks of a unit
    shared = steps * busy + stored
    rounds = queued / resident + (-queued % resident) / resident * c.last_round
    crowded = c.crowding * (resident == fit) * (queued == resident)
    crowded = crowded + c.doubling * target.pdl * shared * (queued < fit)
    return (
        c.launch + crowded + rounds * slowest(alone + (resident - 1) * shared * c.overlap, resident * shared)
    )
