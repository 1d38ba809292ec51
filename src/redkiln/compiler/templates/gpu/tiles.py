"""Tiles of an operand in shared memory: how a block fills them, and how a wave reads fragments."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

from redkiln.codegen import language as k
from redkiln.compiler.templates.gpu.engine import Engine, Fragment
from redkiln.compiler.templates.operands import Operand
from redkiln.compiler.templates.sites import Mask, Site, clamped, element, start_of
from redkiln.compiler.templates.template import thread_index
from redkiln.core import symbolic
from redkiln.core.symbolic import Dim
from redkiln.core.targets import Target

_BANK_BYTES = 128  # what shared memory gives in one cycle


def _padding(engine: Engine, target: Target) -> int:
    """One more access in each line spreads a column over the banks, where a swizzle is not needed for it."""
    return 0 if target.shared_swizzle else 16 // engine.dtype.itemsize


class TileSource:
    """An operand indexed (batch, row, k), and the way in which it is best read."""

    def __init__(self, operand: Operand, engine: Engine, target: Target) -> None:
        self.operand, size = operand, engine.dtype.itemsize
        along_rows, along_k = (operand.width_along(axis, 16 // size) for axis in (1, 2))
        self.across = along_rows > along_k or (along_k == 1 and operand.runs_along(1))
        self.width = along_rows if self.across else along_k
        self.uses_matrix_load = target.matrix_load and engine.instruction is not None
        # Shared memory has k innermost, unless the fragment loads can transpose.
        self.transposed = self.across and self.uses_matrix_load and size == 2
        self.words = max(self.width * max(size, operand.dtype.itemsize) // 4, 1)  # of one load
        # Whole words go from memory to the tile as they are.
        self.is_raw = operand.is_plain and operand.dtype == engine.dtype and self.width * size >= 4
        self.can_copy = (
            target.async_copy
            and self.is_raw
            and self.across == self.transposed
            and operand.runs_along(1 if self.across else 2, self.width)
            and operand.is_whole_at(operand.vector_along(1 if self.across else 2, self.width), self.width)
        )
        self.pad = _padding(engine, target)
        self._period = target.channel_period

    def viewed_as(self, operand: Operand) -> "TileSource":
        """The same way to read another view of the same memory."""
        source = copy.copy(self)
        source.operand = operand
        return source

    @property
    def crowds_channels(self) -> bool:
        """Whether the rows of a tile lie so far apart that they all queue for a few channels of the cache."""
        if not self.operand.is_plain:
            return False
        first, second = (self.operand.offsets((0, row, 0)) for row in (0, 1))
        strides = [(b - a) * self.operand.dtype.itemsize for a, b in zip(first, second, strict=False)]
        return any(isinstance(stride, int) and stride and stride % self._period == 0 for stride in strides)

    def loads(self, rows: Any, config: Any) -> Any:
        """Of one thread, for a tile."""
        return -(-rows * config.tile_k // (self.width * config.threads))

    def is_even(self, rows: Any, config: Any) -> Any:
        """Whether all threads have as many pieces of a tile. To transpose, a piece is up to four loads."""
        loads = self.loads(rows, config)
        fills_pieces = (loads <= 2) | (loads % 4 == 0) | (not self.across)
        return fills_pieces & (loads * self.width * config.threads == rows * config.tile_k)

    def elements(self, rows: int, depth: int) -> int:
        return depth * (rows + self.pad) if self.transposed else rows * (depth + self.pad)


class SharedTile:
    """`copies` matrices of `rows` by `depth` elements."""

    def __init__(
        self,
        engine: Engine,
        rows: int,
        depth: int,
        copies: int = 1,
        source: TileSource | None = None,
        padded: bool = True,
    ) -> None:
        self.engine, self.rows, self.depth = engine, rows, depth
        self.transposed = source is not None and source.transposed
        self.pitch = (rows if self.transposed else depth) + padded * _padding(engine, k.target())
        # Without padding, a row's runs of this many elements are swizzled by its number instead.
        self.run = 0 if _padding(engine, k.target()) else min(engine.a.count, 16 // engine.dtype.itemsize)
        self.size = self.pitch * (depth if self.transposed else rows)
        self.array = k.shared(engine.dtype, copies * self.size)

    def _swizzled(self, row: Dim, column: Dim) -> Dim:
        """Xor the number of the run with that of the row, within groups of runs that cover the banks once."""
        size, widest = self.engine.dtype.itemsize, k.target().shared_read_bytes
        span = _BANK_BYTES if self.depth * size % widest else widest  # Shorter rows reach all banks anyway.
        slots, runs = span // (self.run * size), self.depth // self.run
        group = min(runs & -runs, slots)
        # Where the halves of a wave each read one of a row's two runs, they cover the banks as it is.
        if group == 1 or (runs == 2 and self.engine.depth == 2 * self.engine.a.count == self.depth):
            return column
        place = k.as_value(column // self.run % group) ^ k.as_value(row // (slots // group) % group)
        return (column // (self.run * group) * group + k.index(place, group)) * self.run + column % self.run

    def load(self, copy: Dim, row: Dim, column: Dim, count: int) -> k.Value:
        step = min(self.run or count, count)
        return k.pack(
            [self.array.load(self.offset(copy, row, column + e), step) for e in range(0, count, step)]
        )

    def store(self, copy: Dim, row: Dim, column: Dim, value: k.Value, mask: Mask = True) -> None:
        step = self.run or value.width
        for e in range(0, value.width, step):
            self.array.store(self.offset(copy, row, column + e), value[e : e + step], mask)

    def offset(self, copy: Dim, row: Dim, column: Dim) -> Dim:
        column = self._swizzled(row, column) if self.run else column
        return copy * self.size + (
            column * self.pitch + row if self.transposed else row * self.pitch + column
        )

    def fragments(self, kind: Fragment, count: int, copy: Dim, row: Dim, column: Dim) -> list[k.Value]:
        """`count` fragments, one below the other from (row, column) on."""
        own, word = thread_index() % self.engine.wave_size, 4 // self.engine.dtype.itemsize
        starts = [row + number * kind.rows for number in range(count)]
        if not (k.target().matrix_load and self.engine.instruction):
            down, along = kind.layout(own, 0)
            return [self.load(copy, at + down, column + along, kind.count) for at in starts]
        corners = [kind.layout(0, e) for e in range(0, kind.count, word)]
        joined = 4 // len(corners) if count % (4 // len(corners)) == 0 else 1
        corners = [(down + n * kind.rows, along) for n in range(joined) for down, along in corners]
        # Each eight lanes address one tile, whose corner is linear in the bits of its number.
        bits = [(own // 8 % 2, corners[1]), (own // 16, corners[2] if len(corners) > 2 else (0, 0))]
        down, along = (sum(bit * corner[side] for bit, corner in bits) for side in (0, 1))
        down, along = (down, along + own % 8) if self.transposed else (down + own % 8, along)
        offsets = [self.offset(copy, at + down, column + along) for at in starts[::joined]]
        loaded = [self.array.load_matrix(offset, len(corners), self.transposed) for offset in offsets]
        return [value[n * kind.count : (n + 1) * kind.count] for value in loaded for n in range(joined)]


class LoadedTile(SharedTile):
    """A tile that the block fills from `source`. Columns past the end are zero; rows past it, anything finite."""

    order: Callable[[Dim], Dim] | None = None  # which of the operand's rows each row holds; not if `across`

    def __init__(
        self, source: TileSource, engine: Engine, rows: int, depth: int, copies: int = 1, padded: bool = True
    ) -> None:
        super().__init__(engine, rows, depth, copies, source, padded)
        self.source, self.operand = source, source.operand
        self.width = min(source.width, rows & -rows) if source.across else source.width
        # When threads transpose, each takes a few vectors that are neighbours along k, to store them wide.
        self.transposing = source.across and not source.transposed
        *self._piece_shape, self.stack = self._shape_of_piece()
        self._counts = rows // self._piece_shape[0], depth // self._piece_shape[1]
        self.piece_count = -(-math.prod(self._counts) // k.block_size())  # for each thread

    def _shape_of_piece(self) -> tuple[int, int, int]:
        """Its rows and columns, and the loads that it takes."""
        share = max(self.rows * self.depth // (self.width * k.block_size()), 1)
        stack = (
            min(1 << share.bit_length() - 1, 16 // self.engine.dtype.itemsize, 4) if self.transposing else 1
        )
        return (self.width, stack, stack) if self.source.across else (1, self.width, 1)

    def _piece(self, number: int) -> tuple[Dim, Dim, Mask]:
        """Its row and column in the tile, and whether this thread has it."""
        place, counts = number * k.block_size() + thread_index(), self._counts
        if self.transposed:
            column, row = symbolic.unravel(place, counts[::-1])
        else:
            row, column = symbolic.unravel(place, counts)
            row = self._spread(row)
        return row * self._piece_shape[0], column * self._piece_shape[1], k.below(place, math.prod(counts))

    def _spread(self, row: Dim) -> Dim:
        """Short padded rows that are written together fill the banks only if they lie apart."""
        line = self.depth * self.engine.dtype.itemsize
        together = _BANK_BYTES // line
        if self.run or self.source.across or together not in (2, 4) or self.rows % 8:
            return row
        return row // 8 * 8 + row % together * (8 // together) + row % 8 // together

    def _row(self, first: Dim, down: Dim) -> Dim:
        return first + (self.order(down) if self.order else down)

    def _site(self, batch: Dim, row: Dim, column: Dim, mask: Mask) -> Site:
        _, rows, depth = self.operand.shape
        if self.source.across:
            row = clamped(row // self.width, rows // self.width) * self.width + element(self.width)
        else:
            row, column = clamped(row, rows), column + element(self.width)
        return Site((batch, row, column), self.width, mask).within(column, depth)

    def publish(self) -> None:
        """This thread's copies have arrived, and a barrier follows."""

    def copy(self, copy: Dim, batch: Dim, row: Dim, column: Dim) -> None:
        """Start to fill a copy from (row, column) of the operand, with no registers in between."""
        start, (_, rows, _) = copy * self.size, self.operand.shape
        for down, along, offset, exists in self._copied_pieces:
            # These copies bypass the first cache, where repeats of the last row would queue for one line.
            site = self._site(batch, row + down, column + along, k.below(row + down, rows))
            self._copy_piece(start + offset, site, exists)

    @functools.cached_property
    def _copied_pieces(self) -> list[tuple[Dim, Dim, Dim, Mask]]:
        """Each one's row and column in the operand's tile, its offset in the first copy, and whether it exists."""
        pieces = map(self._piece, range(self.piece_count))
        return [(self._row(0, down), along, self.offset(0, down, along), x) for down, along, x in pieces]

    @k.function
    def _copy_piece(self, offset: Dim, site: Site, exists: Mask) -> None:
        if exists:
            array, position, mask = self.operand.address(site)
            self.array.copy_async(offset, array, start_of(position, self.width), self.width, mask)

    @k.function
    def prefetch(self, batch: Dim, row: Dim, column: Dim, depth: int, share: Dim, shares: int) -> None:
        """Bring this block's `share` of `depth` columns of a weight, from (row, column) on, into the cache."""
        line = 128 // self.operand.dtype.itemsize
        counts = self.rows, -(-depth // line)
        for iteration in k.steps(-(-counts[0] * counts[1] // (k.block_size() * shares)), unroll=1):
            down, along = symbolic.unravel(
                (iteration * shares + share) * k.block_size() + thread_index(), counts
            )
            site = Site((batch, row + down, column + along * line), 1, k.below(down, self.rows))
            site = site.within(site.index[1], self.operand.shape[1]).within(
                site.index[2], self.operand.shape[2]
            )
            array, position, mask = self.operand.address(site)
            array.prefetch(position, mask)

    def fetch_piece(self, number: int, batch: Dim, row: Dim, column: Dim) -> list[k.Value]:
        return [self._load(site) for site in self._sites(number, batch, row, column)]

    def _sites(self, number: int, batch: Dim, row: Dim, column: Dim) -> list[Site]:
        down, along, exists = self._piece(number)
        return [
            self._site(batch, self._row(row, down), column + along + e, exists) for e in range(self.stack)
        ]

    def _load(self, site: Site) -> k.Value:
        return self.operand.load_or_zero(site, self.engine.dtype)

    def fetch(self, batch: Dim, row: Dim, column: Dim) -> list[k.Value]:
        """Load this thread's part of the tile at (row, column) into registers."""
        sites = [
            site for number in range(self.piece_count) for site in self._sites(number, batch, row, column)
        ]
        return list(map(self._load, sites))

    def put_piece(self, number: int, copy: Dim, stack: list[k.Value]) -> None:
        down, along, exists = self._piece(number)
        lines = [k.pack([v[e] for v in stack]) for e in range(self.width)] if self.transposing else stack
        for step, line in enumerate(lines):
            self.store(copy, down + step, along, line, exists)

    def put(self, copy: Dim, values: list[k.Value]) -> None:
        for number in range(self.piece_count):
            self.put_piece(number, copy, values[number * self.stack : (number + 1) * self.stack])
