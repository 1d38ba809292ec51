"""Several reductions over the same rows, and the elementwise work between and after them.

Softmax and all the norms are this one template. Short rows stay in registers; long ones are read again.
Where rows are too few to fill a GPU, and one pass is all the work, several blocks share each.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from redkiln.codegen import language as k
from redkiln.compiler.templates.elementwise import vector_width
from redkiln.compiler.templates.sites import Mask, Site, both, clamped, element, fold, inside
from redkiln.compiler.templates.split_k import arrives_last
from redkiln.compiler.templates.template import (
    CPU_CACHED_BYTES,
    Context,
    Geometry,
    Items,
    Template,
    begin,
    block_indices,
    in_order,
    power_of_two_above,
    thread_index,
)
from redkiln.core import symbolic
from redkiln.core.dtypes import I32, DType
from redkiln.core.symbolic import Dim, Shape, ceildiv, product

REGISTER_ELEMENTS = 32  # of one row, in one GPU thread
LONG_SUM = 1024  # terms that one accumulator adds before rounding errors call for a second level
_LONG_ROW = 128  # elements
_LINE_BYTES = 128
_SPLIT_LOADS = 24  # loads of one thread, which take as long as it does for blocks to meet
_KEPT_TERMS = 1 << 18  # of one row, which stay in a CPU's caches
_SHARED_TOTALS = 4096  # of up to 8 bytes, in shared memory
# Latencies, in the time that a compute unit spends on one thread's load.
_HELD_LOAD, _LOOPED_LOAD, _PART_LOAD = 40, 150, 300
_SHUFFLE, _BARRIER, _MEETING = 10, 80, 4800


@dataclass(frozen=True)
class Reduction:
    combine: Callable[[k.Value, k.Value], k.Value]
    identity: float
    dtype: DType

    def start(self, width: int) -> k.Value:
        return k.constant(self.identity, self.dtype, width)


class RowWork(ABC):
    """The reductions come in passes: each needs only the totals of earlier passes."""

    passes: Sequence[Sequence[Reduction]]
    has_elements: bool  # whether `store_elements` stores anything

    # Which terms of the last pass `store_elements` needs too, and would take long to compute again.
    dear_terms: Sequence[int] = ()

    def set_terms(self, terms: Sequence[k.Value]) -> None:  # noqa: B027
        """The `dear_terms` at the site that `store_elements` gets next."""

    def warm(self, index: Shape) -> None:  # noqa: B027
        """Bring what `store_elements` will touch at `index` into a CPU's cache. The index may lie outside."""

    def prefetch(self, site: Site, constants_only: bool) -> None:  # noqa: B027
        """Start the loads that `store_elements` will need."""

    @abstractmethod
    def terms(self, number: int, site: Site) -> list[k.Value]: ...

    @abstractmethod
    def set_totals(self, number: int, totals: Sequence[k.Value]) -> None: ...

    @abstractmethod
    def store_rows(self, site: Site, wanted: Mask) -> None:
        """Store what has one value for each row. The reduced axes' indices are 0."""

    def store_elements(self, site: Site, wanted: Mask) -> None:  # noqa: B027
        """`wanted` masks only the stores, so that what was loaded at `site` serves again."""


class RowsConfig(NamedTuple):
    threads: int  # that share a row
    rows: int  # in a block; a vector of rows counts as one


class Rows(Template[RowsConfig]):
    name = "rows"

    def __init__(
        self,
        context: Context,
        work: RowWork,
        shape: Shape,
        axes: Sequence[int],
        order: Sequence[int],
        itemsize: int,
    ) -> None:
        super().__init__(context)
        self.work, self.flops = work, product(shape) * sum(map(len, work.passes))
        order = sorted(order, key=lambda axis: shape[axis] != 1)
        self.kept, self.reduced = (
            [axis for axis in order if (axis in axes) == side] for side in (False, True)
        )
        self.kept_extents, self.reduced_extents = (
            [shape[a] for a in part] for part in (self.kept, self.reduced)
        )
        # Vectors follow memory: along each row, or across neighbouring rows.
        self.across = order[-1] not in axes
        # Each step across rows goes to another page, so a CPU takes several cache lines of it.
        # Along a long row it takes two registers, whose chains of arithmetic hide each other's latency.
        registers = 4 if self.across else 1 + (self.example(shape[order[-1]]) >= _LONG_ROW)
        self.width = vector_width(context, shape[order[-1]], itemsize, registers)
        extents = self.kept_extents if self.across else self.reduced_extents
        self.length, extents[-1] = extents[-1], ceildiv(extents[-1], self.width)
        self.row_count, self.chunks = product(self.kept_extents), product(self.reduced_extents)
        self.row_width = self.width if self.across else 1
        # Lanes follow memory too. Where rows alternate in short pieces, neighbours take different rows.
        tail = len(list(itertools.takewhile(axes.__contains__, reversed(order))))
        outer, self.vector_bytes = len(self.reduced) - tail, self.width * itemsize
        self.piece_bytes = max(self.example(product(self.reduced_extents[outer:])), 1) * self.vector_bytes
        alternates = any(shape[axis] != 1 for axis in self.reduced[:outer])
        self.side_by_side = self.across or (alternates and self.piece_bytes < _LINE_BYTES)
        # A CPU's later passes find their row in the cache, and leave memory idle.
        rows, length = self.example(self.row_count), self.example(self.chunks) * self.vector_bytes
        is_far = _LINE_BYTES < length <= CPU_CACHED_BYTES < rows * length
        self.warms_next_row = is_far and not self.target.is_gpu and not self.across and len(work.passes) > 1

    def configs(self) -> list[RowsConfig]:
        if not self.target.is_gpu:
            return [RowsConfig(1, 1)]
        most = power_of_two_above(self.example(self.chunks))
        sizes = [size for size in (64, 128, 256, 512, 1024) if size * self.row_width <= _SHARED_TOTALS]
        options = [
            RowsConfig(1 << shift, size >> shift) for size in sizes for shift in range(size.bit_length())
        ]
        fitting = (
            x for x in options if x.threads <= most and self._shared_bytes(x) < self.target.shared_bytes
        )
        return sorted(fitting, key=self._cost)

    def _lanes(self, config: RowsConfig) -> int:
        """Of one wave, that share a row."""
        return min(config.threads, max(self.target.wave_size // (config.rows if self.side_by_side else 1), 1))

    def _shared_bytes(self, config: RowsConfig) -> int:
        """Where several waves share a row, each reduction has a place for the total of each."""
        waves = config.threads // self._lanes(config)
        rounds = 1 if self._parts(config) == 1 else 2  # The last block then totals the parts.
        sizes = (reduction.dtype.itemsize for reductions in self.work.passes for reduction in reductions)
        return (
            rounds * sum(-(-waves * config.rows * self.row_width * size // 128) * 128 for size in sizes)
            if waves > 1
            else 0
        )

    def _cost(self, config: RowsConfig) -> float:
        """The latency of one block, plus the work of all the blocks that queue for a compute unit."""
        rows, chunks = max(self.example(self.row_count), 1), max(self.example(self.chunks), 1)
        parts, size = self._parts(config), config.threads * config.rows
        loads = -(-chunks // (config.threads * parts))
        is_held = loads * self.width <= REGISTER_ELEMENTS
        passes = 1 if is_held else len(self.work.passes) + 1
        crosses_waves = (size if self.side_by_side else config.threads) > self.target.wave_size
        latency = loads * (_HELD_LOAD if is_held else _LOOPED_LOAD * passes) + _BARRIER * crosses_waves
        latency += _SHUFFLE * config.threads.bit_length()
        if parts > 1:
            latency += _MEETING + _PART_LOAD * -(-parts // config.threads)
        # Neighbouring lanes that read less than half a cache line (two lines, if blocks share rows) waste the rest.
        if self.side_by_side:
            together = config.rows * self.piece_bytes
        else:
            together = config.threads * (1 if loads > 1 else config.rows) * self.vector_bytes
        waste = max(1, _LINE_BYTES * (2 if parts > 1 else 0.5) / together)
        queued = -(-rows * parts // (config.rows * self.target.compute_units))
        work = queued * size * (loads * passes * waste + 1 + crosses_waves)
        return latency + work + abs(size - 256) / 100  # Among equals, the usual block size wins.

    def _parts(self, config: RowsConfig) -> int:
        """How many blocks share a row."""
        loads = -(-self.example(self.chunks) // config.threads)
        if (
            not self.target.is_gpu
            or len(self.work.passes) > 1
            or self.work.has_elements
            or loads < _SPLIT_LOADS
        ):
            return 1
        threads = -(-max(self.example(self.row_count), 1) // config.rows) * config.rows * config.threads
        return max(min(self.target.compute_units * 1024 // threads, loads // 4, 4 * config.threads), 1)

    def _items(self) -> Items:
        return Items(
            self.context, self.row_count, 1, max(self.example(self.chunks), 1) * len(self.work.passes)
        )

    def geometry(self, config: RowsConfig) -> Geometry:
        if not self.target.is_gpu:
            return self._items().geometry
        return Geometry(
            ceildiv(self.row_count, config.rows) * self._parts(config), config.threads * config.rows
        )

    def emit(self, config: RowsConfig) -> None:
        if not self.target.is_gpu:
            self._items().each(lambda row, _: self.row(config, row, 0, 0))
            return
        if self.side_by_side:
            thread, place = symbolic.unravel(thread_index(), (config.threads, config.rows))
        else:
            place, thread = symbolic.unravel(thread_index(), (config.rows, config.threads))
        part, block = block_indices(self._parts(config), ceildiv(self.row_count, config.rows))
        if self._parts(config) == 1:
            self.row(config, block * config.rows + place, place, thread)
        else:
            self._part_of_row(config, part, block, place, thread)

    def site(self, row: Dim, chunk: Dim | None) -> Site:
        """The vector of this number in the row, or with None the row itself."""
        kept = list(symbolic.unravel(row, self.kept_extents))
        reduced = list(symbolic.unravel(0 if chunk is None else chunk, self.reduced_extents))
        mask = True if chunk is None else k.below(chunk, self.chunks)
        width = self.row_width if chunk is None else self.width
        if self.across or chunk is not None:
            vectors = kept if self.across else reduced
            vectors[-1] = vectors[-1] * width + element(width)
            if symbolic.alignment(self.length) % width:
                mask = both(mask, inside(vectors[-1], self.length, width))
        return Site(in_order(self.kept + self.reduced, kept + reduced), width, mask)

    def prefetch(self, config: RowsConfig, row: Dim, thread: Dim, constants_only: bool) -> None:
        for load in range(self._held_vectors(ceildiv(self.chunks, config.threads))):
            site = self.site(clamped(row, self.row_count), load * config.threads + thread)
            self.work.prefetch(site, constants_only)

    @k.function
    def row(self, config: RowsConfig, row: Dim, place: Dim, thread: Dim) -> None:
        """One thread's part. Past the last row it repeats that, since all must reach the barriers."""
        exists, row = k.below(row, self.row_count), clamped(row, self.row_count)
        loads = ceildiv(self.chunks, config.threads)
        held = self._held_vectors(loads)
        self.prefetch(config, row, thread, constants_only=True)
        begin()
        self.prefetch(config, row, thread, constants_only=False)
        kept = [] if held else self._room_for_terms()
        for number, reductions in enumerate(self.work.passes):
            is_last = number == len(self.work.passes) - 1
            totals = self._pass(number, row, thread, config.threads, held, kept if is_last else ())
            self.work.set_totals(number, self._share(config, reductions, totals, place, thread))
        self.work.store_rows(self.site(row, None), both(exists, k.below(thread, 1)))
        if held and self.work.has_elements:
            for load in k.unroll(held):
                self.work.store_elements(self.site(row, load * config.threads + thread), exists)
        elif kept or self.work.has_elements:
            whole = self._unmasked(loads)
            first = symbolic.minimum(whole, self._kept_vectors) if kept else 0
            if first != whole:
                for load in k.steps(whole, whole, first) if kept else k.steps(whole):
                    self.work.store_elements(self.site(row, load * config.threads + thread), exists)
            if whole != loads:
                self.work.store_elements(self.site(row, whole), exists)
            if kept:
                for load in k.steps(whole, first):
                    self.work.set_terms([array.load(load * self.width, self.width) for array in kept])
                    self.work.store_elements(self.site(row, load), exists)

    def _unmasked(self, loads: Dim) -> Dim:
        """A CPU takes a row's last, partial vector after the loop, which then needs no mask."""
        is_ragged = isinstance(self.length, int) and self.length % self.width and not self.across
        is_line = isinstance(loads, int) and 1 < loads == self.reduced_extents[-1]
        return loads - 1 if is_ragged and is_line and not self.target.is_gpu else loads

    @property
    def _kept_vectors(self) -> int:
        """Those of a longer row that do not fit are computed again."""
        room = self.chunks if isinstance(self.chunks, int) else 8 * self.example(self.chunks)
        return max(min(room, _KEPT_TERMS // self.width), 1)

    def _room_for_terms(self) -> list[k.Array]:
        dear = () if self.target.is_gpu else self.work.dear_terms
        return [k.shared(self.work.passes[-1][n].dtype, self._kept_vectors * self.width) for n in dear]

    @k.function
    def _part_of_row(self, config: RowsConfig, part: Dim, block: Dim, place: Dim, thread: Dim) -> None:
        (reductions,), parts, width = self.work.passes, self._parts(config), self.row_width
        blocks, row = ceildiv(self.row_count, config.rows), block * config.rows + place
        stores = [
            self.context.workspace(r.dtype, blocks * parts * config.rows * width, False) for r in reductions
        ]
        counters = self.context.workspace(I32, blocks, True)
        exists, row = k.below(row, self.row_count), clamped(row, self.row_count)

        def slot(part: Dim) -> Dim:
            return ((block * parts + part) * config.rows + place) * width

        begin()
        totals = self._pass(0, row, part * config.threads + thread, parts * config.threads, 0)
        for array, total in zip(stores, self._share(config, reductions, totals, place, thread), strict=True):
            array.store(slot(part), total, k.below(thread, 1))
        if arrives_last(counters, block, parts):
            totals = [reduction.start(width) for reduction in reductions]
            for first in k.unroll(0, parts, config.threads):
                inside = k.below(first + thread, parts)
                found = [array.load(slot(first + thread), width, inside, coherent=True) for array in stores]
                totals = [
                    r.combine(total, k.where(inside, x, r.start(1)))
                    for r, total, x in zip(reductions, totals, found, strict=True)
                ]
            self.work.set_totals(0, self._share(config, reductions, totals, place, thread))
            self.work.store_rows(self.site(row, None), both(exists, k.below(thread, 1)))

    @k.function
    def _pass(
        self, number: int, row: Dim, thread: Dim, threads: int, held: int, kept: Sequence[k.Array] = ()
    ) -> list[k.Value]:
        """This thread's totals, where `threads` share the row."""
        reductions, loads = self.work.passes[number], ceildiv(self.chunks, threads)
        totals = [reduction.start(self.width) for reduction in reductions]
        whole = loads if held else self._unmasked(loads)
        if held or self.example(loads) <= LONG_SUM:
            for load in k.unroll(held) if held else k.steps(whole, unroll=4):
                totals = self.add(number, totals, row, load * threads + thread, kept)
        else:
            for stretch in k.steps(ceildiv(whole, LONG_SUM)):
                parts = [reduction.start(self.width) for reduction in reductions]
                for load in k.steps(
                    whole, symbolic.minimum((stretch + 1) * LONG_SUM, whole), stretch * LONG_SUM
                ):
                    parts = self.add(number, parts, row, load * threads + thread, kept)
                totals = [r.combine(a, b) for r, a, b in zip(reductions, totals, parts, strict=True)]
        return totals if whole == loads else self.add(number, totals, row, whole)

    def _held_vectors(self, loads: Dim) -> int:
        """How many vectors each thread keeps in registers; 0 if it loops instead."""
        limit = max(REGISTER_ELEMENTS // self.width, 1) if self.target.is_gpu else 4
        return loads if isinstance(loads, int) and loads <= min(limit, 16) else 0

    def add(
        self, number: int, totals: list[k.Value], row: Dim, chunk: Dim, kept: Sequence[k.Array] = ()
    ) -> list[k.Value]:
        site = self.site(row, chunk)
        terms = self.work.terms(number, site)
        if self.warms_next_row and number == len(self.work.passes) - 1:
            first = {f"element{self.width}": 0}
            self.work.warm(tuple(symbolic.substitute(at, first) for at in self.site(row + 1, chunk).index))
        for array, place in zip(kept, self.work.dear_terms, strict=False):
            term = k.splat(terms[place].to(array.dtype), self.width)
            array.store(chunk * self.width, term, k.below(chunk, self._kept_vectors))
        parts = zip(self.work.passes[number], totals, terms, strict=True)
        return [
            r.combine(total, k.where(site.mask, term.to(r.dtype), r.start(1))) for r, total, term in parts
        ]

    def _share(
        self,
        config: RowsConfig,
        reductions: Sequence[Reduction],
        totals: list[k.Value],
        place: Dim,
        thread: Dim,
    ) -> list[k.Value]:
        """Combine over the vector and over the row's threads, so that each of them has the totals."""
        stride = config.rows if self.side_by_side else 1
        lanes = self._lanes(config)
        waves, width = config.threads // lanes, self.row_width
        pairs = zip(reductions, totals, strict=True)
        partial = [
            k.wave_reduce(fold(total, r.combine, width), r.combine, lanes, stride) for r, total in pairs
        ]
        if waves == 1:
            return partial
        slots = [k.shared(total.dtype, waves * config.rows * width) for total in partial]
        for array, total in zip(slots, partial, strict=True):
            array.store((thread // lanes * config.rows + place) * width, total, k.below(thread % lanes, 1))
        k.barrier()
        shared = []
        for reduction, array in zip(reductions, slots, strict=True):
            total = reduction.start(width)
            for first in range(0, waves, min(lanes, waves)):
                wave = first + thread % min(lanes, waves)
                total = reduction.combine(total, array.load((wave * config.rows + place) * width, width))
            shared.append(k.wave_reduce(total, reduction.combine, min(lanes, waves), stride))
        return shared
