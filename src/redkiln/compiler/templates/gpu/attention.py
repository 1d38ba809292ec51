"""softmax(transform(q k^T)) v on a GPU, a tile of keys at a time, so that the scores never reach memory."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from redkiln.codegen import language as k
from redkiln.codegen.language import math as km
from redkiln.compiler.templates.attention import AttentionProblem, KeyTiles, finite
from redkiln.compiler.templates.gpu.amd_attention_space import AmdAttentionSpace
from redkiln.compiler.templates.gpu.attention_space import AttentionConfig, AttentionSpace
from redkiln.compiler.templates.gpu.attention_split import Parts, parts_for
from redkiln.compiler.templates.gpu.engine import Engine, engine_for
from redkiln.compiler.templates.gpu.epilogue_shared import SharedEpilogue, WaveGrid
from redkiln.compiler.templates.gpu.pipeline import Feed, copy_ahead, interleave, load_ahead
from redkiln.compiler.templates.gpu.tiles import LoadedTile, SharedTile, TileSource
from redkiln.compiler.templates.operands import Result
from redkiln.compiler.templates.sites import Mask, Site, clamped, element
from redkiln.compiler.templates.template import Context, Geometry, Template, block_indices, ever_leaner
from redkiln.core.dtypes import F32
from redkiln.core.symbolic import Dim, Shape, alignment, ceildiv

Fragments = list[list[k.Value]]
_PREFETCHED = 32  # logits of one lane, whose masks and biases it can hold in registers
_DEEPEST = 256  # of a head whose queries stay in shared memory, and whose sums fit a wave's registers
_SLICE_BYTES = 128
_CACHED_KEYS = 8 << 20  # bytes, with their values
_GROWN_KEYS = 2048  # for which a kernel is chosen, if a cache that grows has fewer so far


class Running(NamedTuple):
    """For each of a lane's rows the greatest logit so far and its share of the weights, and the sums."""

    peaks: Fragments
    totals: Fragments
    sums: Fragments


class Logits(NamedTuple):
    """`values` times `factor`, which is positive. That product costs nothing as a part of the exponential."""

    values: Fragments
    factor: k.Value


class Attention(Template[AttentionConfig]):
    name = "attention"

    def __init__(self, context: Context, problem: AttentionProblem) -> None:
        super().__init__(context)
        self.attention, self.flops = problem, problem.flops
        self.first = engine_for(self.target, problem.dtype)
        self.second = engine = engine_for(self.target, problem.dtype, wide_reads=False)
        self.q, self.keys = (TileSource(x, self.first, self.target) for x in (problem.q, problem.keys))
        self.v = TileSource(problem.v, engine, self.target)
        depth, value_depth = map(context.env.specialise, (problem.q.shape[2], problem.v.shape[1]))
        # Deeper queries pass through shared memory in slices, and each slice of deeper values has its own blocks.
        self.value_slices = math.ceil(value_depth / _DEEPEST)
        self.value_depth = math.ceil(value_depth / self.value_slices / 16) * 16
        slices = math.ceil(depth * problem.dtype.itemsize / _SLICE_BYTES)
        self.depth_slices = 1 if self._holds_queries(depth) else slices
        self.depth = math.ceil(depth / self.depth_slices / self.first.depth) * self.first.depth
        self.key_count = problem.keys.shape[1]
        self.direct = _weights_in_place(engine)
        heads, queries, keys = map(self.example, (*problem.q.shape[:2], self.key_count))
        keys = max(keys, _GROWN_KEYS) if problem.keys_grow else keys
        is_sliced = self.depth_slices > 1 or self.value_slices > 1
        self.parts = 1 if is_sliced or problem.statistics else parts_for(self.target, heads, queries, keys)
        self.space = (AmdAttentionSpace if self.target.rates else AttentionSpace)(
            self.target, self.first, engine, self.q, self.keys, self.v, self.depth, self.value_depth, self.key_count,
            sizes=(heads * self.value_slices * self.parts, queries, -(-keys // self.parts)),
            depth_slices=self.depth_slices,
            weights_in_place=bool(self.direct),
            only_scales=problem.logits.only_scales,
            has_spans=problem.spans is not None,
        )  # fmt: skip
        # Elements of a fragment by their row, and the lanes that hold the rest of a row.
        rows = [engine.c_layout(0, e)[0] for e in range(engine.c_count)]
        self.row_of = [sorted(set(rows)).index(row) for row in rows]
        masks = (1 << bit for bit in range(engine.wave_size.bit_length() - 1))
        self.partners = [mask for mask in masks if engine.c_layout(mask, 0)[0] == rows[0]]

    def _holds_queries(self, depth: int) -> bool:
        return depth <= _DEEPEST

    def configs(self) -> list[AttentionConfig]:
        whole = self.space.ordered()
        return [config._replace(split_kv=self.parts) for config in whole if self.parts > 1] + whole

    def runners_up(self) -> Iterator[AttentionConfig]:
        return ever_leaner(self.ranked, list(map(self.space.registers, self.ranked)))

    def geometry(self, config: AttentionConfig) -> Geometry:
        g, queries, _ = self.attention.q.shape
        return Geometry(
            g * self.value_slices * config.split_kv * ceildiv(queries, config.tile_m),
            self.space.grid(config).threads,
        )

    def _tiles(self, config: AttentionConfig, kind: type[LoadedTile] = LoadedTile) -> list[LoadedTile]:
        q_copies, key_copies, v_copies = self.space.copies(config)
        return [
            kind(self.q, self.first, config.tile_m, self.depth, q_copies),
            kind(self.keys, self.first, config.tile_n, self.depth, key_copies),
            kind(self.v, self.second, self.value_depth, config.tile_n, v_copies),
        ]

    def _heads_together(self) -> int:
        """Their longest blocks all start first, so that none of those ends the launch alone. Their keys stay cached."""
        problem = self.attention
        each = max(self.example(self.key_count), 1) * (self.depth + self.value_depth) * problem.dtype.itemsize
        most, heads = _CACHED_KEYS // each if problem.spans else 0, alignment(problem.q.shape[0])
        return max((n for n in range(1, min(most, heads) + 1) if heads % n == 0), default=1)

    def emit(self, config: AttentionConfig) -> None:
        problem = self.attention
        downs = ceildiv(problem.q.shape[1], config.tile_m)
        together = self._heads_together()
        bunch, down, head, value_slice, part = block_indices(
            problem.q.shape[0] // together, downs, together, self.value_slices, config.split_kv
        )
        batch = bunch * together + head
        if problem.spans:
            down = k.index(downs - 1 - down, downs)  # A causal mask leaves the last queries the most work.
        if problem.spans or self.depth_slices > 1:  # These read before their loaders do.
            k.wait_for_predecessors()
        corner = batch, down * config.tile_m, value_slice * self.value_depth
        tiles = problem.key_tiles(*corner[:2], config.tile_m, config.tile_n)
        if config.split_kv == 1:
            self._attend(config, corner, tiles)
        else:
            self._attend_to_part(
                config, corner, down, Parts(self.context, problem, tiles, config.split_kv, part)
            )

    @k.function
    def _attend_to_part(self, config: AttentionConfig, corner: Shape, down: Dim, parts: Parts) -> None:
        if parts.exists:
            self._attend(config, corner, parts.tiles, parts)
            k.barrier()
            k.reuse_shared()
            parts.join(corner[0], down, config.tile_m)

    def _attend(
        self, config: AttentionConfig, corner: Shape, tiles: KeyTiles, parts: Parts | None = None
    ) -> None:
        problem, grid, (batch, row, column) = self.attention, self.space.grid(config), corner
        q, keys, v = self._tiles(config)
        weights = None if self.direct else SharedTile(self.second, config.tile_m, config.tile_n)
        feeds = [
            Feed(keys, lambda step: (batch, tiles.at(step) * config.tile_n, 0)),
            Feed(v, lambda step: (batch, column, tiles.at(step) * config.tile_n)),
        ]

        def first() -> None:
            if self.space.async_copy and self.q.can_copy:
                q.copy(0, batch, row, 0)
            else:
                q.put(0, q.fetch(batch, row, 0))
            for site in (
                itertools.chain(*self._logit_sites(config, batch, row, 0)) if tiles.steps == 1 else ()
            ):
                problem.logits.prefetch(site, masked=False)

        def score(step: Dim, copy: Dim) -> Logits:
            tile = tiles.at(step)
            sites = self._logit_sites(config, batch, row, tile)
            is_short = sum(site.width for runs in sites for site in runs) <= _PREFETCHED
            if tiles.steps != 1 and is_short and not problem.logits.only_scales:
                for site in itertools.chain(*sites):
                    problem.logits.prefetch(site, masked=False)
                k.schedule_fence()  # Otherwise each load is put just before its use, and waited for.
            if self.depth_slices == 1:
                scores = self._scores(config, q, keys, (0, copy), self._no_scores(config))
            else:
                scores = self._sliced_scores(config, q, keys, (batch, row, tile * config.tile_n))
            return self._logits(scores, sites, tiles.is_clear(tile), is_short or tiles.steps == 1)

        def weigh(state: Running, logits: Logits, copy: Dim) -> Running:
            state, shares = self._rescale(state, logits)
            return state._replace(sums=self._accumulate(config, shares, weights, v, copy, state.sums))

        def work(state: Running, step: Dim, copy: Dim) -> Running:
            return weigh(state, score(step, copy), copy)

        def per_row(start: float) -> Fragments:
            return [[k.constant(start, F32)] * (max(self.row_of) + 1)] * grid.down

        state = Running(per_row(-math.inf), per_row(0), self.second.zeros(grid.down, grid.across))
        if self.depth_slices > 1:
            state = self._one_by_one(feeds[1], tiles.steps, score, weigh, state)
        elif config.interleaved:
            state = interleave(feeds, tiles.steps, self.space.async_copy, first, score, weigh, state)
        else:
            loader = copy_ahead if self.space.async_copy else load_ahead
            state = loader(feeds, tiles.steps, config.stages, first, work, state)
        self._store(config, self._normalise(grid, state, corner, parts), parts or problem.result, corner)

    def _store(self, config: AttentionConfig, sums: Fragments, result: Result, corner: Shape) -> None:
        grid = self.space.grid(config)
        room = max(self.space.shared_bytes(config), grid.staged_bytes(1))
        if room <= self.target.shared_bytes:
            SharedEpilogue(grid, room, result, corner[0], corner[1], corner[2]).store(sums)
        else:
            self._store_fragments(grid, sums, result, corner)

    @k.function
    def _one_by_one(
        self,
        values: Feed,
        steps: Dim,
        score: Callable[..., Logits],
        weigh: Callable[..., Running],
        state: Running,
    ) -> Running:
        """The main loop for sliced queries, whose scores have a loader of their own."""
        for step in k.steps(steps, unroll=1):
            logits = score(step, 0)
            values.tile.put(0, values.tile.fetch(*values.corner(step)))
            k.barrier()
            state = weigh(state, logits, 0)
        return state

    def _sliced_scores(
        self, config: AttentionConfig, q: LoadedTile, keys: LoadedTile, corner: Shape
    ) -> Fragments:
        batch, row, key = corner
        feeds = [
            Feed(q, lambda step: (batch, row, step * self.depth)),
            Feed(keys, lambda step: (batch, key, step * self.depth)),
        ]

        def work(scores: Fragments, step: Dim, copy: Dim) -> Fragments:
            return self._scores(config, q, keys, (copy, copy), scores)

        loader = copy_ahead if self.space.async_copy else load_ahead
        return loader(feeds, self.depth_slices, config.stages, lambda: None, work, self._no_scores(config))

    def _store_fragments(self, grid: WaveGrid, sums: Fragments, result: Result, corner: Shape) -> None:
        """Narrow stores, for a tile that is too large to go through shared memory."""
        engine, (_, wave_m, _, own) = self.second, grid.place()
        runs = range(0, engine.c_count, engine.c_run)
        for i, j, e in itertools.product(range(grid.down), range(grid.across), runs):
            down, along = engine.c_layout(own, e)
            row = corner[1] + (wave_m * grid.down + i) * engine.a.rows + down
            column = corner[2] + j * engine.b.rows + along + element(engine.c_run)
            site = Site((corner[0], row, column), engine.c_run).within(row, result.shape[1])
            result.store(site.within(column, result.shape[2]), sums[i][j][e : e + engine.c_run])

    def _logit_sites(self, config: AttentionConfig, batch: Dim, row: Dim, tile: Dim) -> list[list[Site]]:
        """For each fragment of scores, in row-major order, the site of each run of its elements."""
        engine, grid, run = self.first, self.space.grid(config), self.first.c_run
        wave_n, wave_m, _, own = grid.place()
        count, sites = config.tile_n // config.waves_n, []
        for i, first in itertools.product(range(grid.down), range(0, count, engine.b.rows)):
            runs = []
            for down, along in (engine.c_layout(own, e) for e in range(0, engine.c_count, run)):
                query = clamped(
                    row + (wave_m * grid.down + i) * engine.a.rows + down, self.attention.q.shape[1]
                )
                key = tile * config.tile_n + wave_n * count + first + along + element(run)
                runs.append(Site((batch, query, key), run).within(key, self.key_count))
            sites.append(runs)
        return sites

    def _no_scores(self, config: AttentionConfig) -> Fragments:
        return self.first.zeros(
            self.space.grid(config).down, config.tile_n // config.waves_n // self.first.b.rows
        )

    @k.function
    def _scores(
        self, config: AttentionConfig, q: LoadedTile, keys: LoadedTile, copies: Shape, scores: Fragments
    ) -> Fragments:
        engine, grid, count = self.first, self.space.grid(config), config.tile_n // config.waves_n
        wave_n, wave_m, _, _ = grid.place()
        top, across, turns = (
            wave_m * grid.down * engine.a.rows,
            count // engine.b.rows,
            q.depth // engine.depth,
        )
        for turn in k.unroll(turns) if engine.instruction else k.steps(turns, unroll=1):
            left = q.fragments(engine.a, grid.down, copies[0], top, turn * engine.depth)
            right = keys.fragments(engine.b, across, copies[1], wave_n * count, turn * engine.depth)
            scores = engine.multiply(left, right, scores)
        return scores

    def _each_run(
        self,
        fragments: Fragments,
        sites: list[list[Site]],
        change: Callable[[Site, k.Value], k.Value],
        prefetch: Callable[[Site], None] | None = None,
    ) -> Fragments:
        """With `prefetch`, many loads start together. A compiler would save registers, and wait for each in turn."""
        run, numbers, together = (
            self.first.c_run,
            itertools.count(),
            max(_PREFETCHED // self.first.c_count, 1),
        )

        def changed(fragment: k.Value) -> k.Value:
            number = next(numbers)
            if prefetch and number % together == 0:
                for site in itertools.chain(*sites[number : number + together]):
                    prefetch(site)
                k.schedule_fence()
                k.pin_loads()
            parts = (change(site, fragment[e * run : (e + 1) * run]) for e, site in enumerate(sites[number]))
            return k.pack([k.splat(part.to(F32), run) for part in parts])

        return [list(map(changed, line)) for line in fragments]

    def _prefetcher(self, masked: bool, has_clear: bool) -> Callable[[Site], None] | None:
        """None if there is nothing to load, given whether it `has_clear`: all that a clear tile needs."""
        transform = self.attention.logits
        is_needed = transform.loads(masked) > has_clear * transform.loads(False)
        return functools.partial(transform.prefetch, masked=masked) if is_needed else None

    def _transform(self, scores: Fragments, sites: list[list[Site]], masked: bool, has_clear: bool) -> Logits:
        apply = functools.partial(self.attention.logits.apply, masked=masked)
        return Logits(
            self._each_run(scores, sites, apply, self._prefetcher(masked, has_clear)), k.constant(1, F32)
        )

    @k.function
    def _logits(self, scores: Fragments, sites: list[list[Site]], is_clear: Mask, has_clear: bool) -> Logits:
        """Most tiles are clear: no mask touches them, and they do not pass the end of the keys."""
        transform, has_masks = self.attention.logits, self.attention.spans is not None
        if transform.only_scales and transform.scale > 0:
            logits = Logits(scores, k.constant(transform.scale, F32))
        else:
            logits = self._transform(scores, sites, False, has_clear)
        if not is_clear:
            if has_masks:
                logits = self._transform(scores, sites, True, True)
            cut = self._each_run(logits.values, sites, lambda site, x: k.where(site.mask, x, -math.inf))
            logits = Logits(cut, logits.factor)
        return logits

    def _by_row(self, line: list[k.Value], row: int) -> list[k.Value]:
        return [fragment[e] for fragment in line for e, own in enumerate(self.row_of) if own == row]

    def _spread(self, per_row: list[k.Value]) -> k.Value:
        return k.pack([per_row[row] for row in self.row_of])

    def _rescale(self, state: Running, logits: Logits) -> tuple[Running, Fragments]:
        """Move the running sums to the new peaks, and give the weights of this tile."""
        updated, shares = Running([], [], []), []
        for old, totals, sums, line in zip(*state, logits.values, strict=True):
            tops = [functools.reduce(km.fmax, self._by_row(line, row)) for row in range(len(old))]
            for mask in self.partners:
                tops = [km.fmax(top, k.shuffle_xor(top, mask)) for top in tops]
            # Adding 0 rounds the product, which would else merge with the subtraction of its own rounding.
            highest = [top * logits.factor + 0.0 for top in tops]
            peaks = [km.fmax(a, b) for a, b in zip(old, highest, strict=True)]
            drops = self._spread([a - finite(b) for a, b in zip(highest, peaks, strict=True)])
            below = self._spread(list(map(finite, tops)))
            shares.append([self._exp(fragment - below, logits.factor, drops) for fragment in line])
            shrink = [self.attention.weight(before, after) for before, after in zip(old, peaks, strict=True)]
            added = [functools.reduce(operator.add, self._by_row(shares[-1], row)) for row in range(len(old))]
            updated.peaks.append(peaks)
            updated.totals.append([a * b + c for a, b, c in zip(totals, shrink, added, strict=True)])
            updated.sums.append([fragment * self._spread(shrink) for fragment in sums])
        return updated, shares

    def _exp(self, x: k.Value, factor: k.Value, offset: k.Value) -> k.Value:
        """exp(x * factor + offset): two instructions, where the result is rounded to 16 bits."""
        if self.attention.dtype == F32:
            return km.exp(km.fma(x, factor, offset))
        return km.exp2(km.fma(x, factor * km.LOG2_E, offset * km.LOG2_E), fast=True)

    @k.function
    def _accumulate(
        self,
        config: AttentionConfig,
        shares: Fragments,
        weights: SharedTile | None,
        v: LoadedTile,
        copy: Dim,
        sums: Fragments,
    ) -> Fragments:
        engine, grid, count = self.second, self.space.grid(config), config.tile_n // config.waves_n
        wave_n, wave_m, _, own = grid.place()
        top, turns = wave_m * grid.down * engine.a.rows, count // engine.depth
        if weights is not None:
            for i, j, e in itertools.product(
                range(grid.down), range(len(shares[0])), range(0, engine.c_count, engine.c_run)
            ):
                down, along = engine.c_layout(own, e)
                row, column = top + i * engine.a.rows + down, wave_n * count + j * engine.b.rows + along
                weights.store(0, row, column, shares[i][j][e : e + engine.c_run])
            k.barrier()
        for turn in k.unroll(turns) if engine.instruction else k.steps(turns, unroll=1):
            column = wave_n * count + turn * engine.depth
            if weights is None:
                first = turn * engine.depth // engine.b.rows
                left = [
                    k.pack([line[first + j][e] for j, e in self.direct]).to(engine.dtype) for line in shares
                ]
            else:
                left = weights.fragments(engine.a, grid.down, 0, top, column)
            sums = engine.multiply(left, v.fragments(engine.b, grid.across, copy, 0, column), sums)
        return sums

    def _normalise(self, grid: WaveGrid, state: Running, corner: Shape, parts: Parts | None) -> Fragments:
        """Divide by the rows' total weights, over all the waves that have shared the keys, unless those are stored."""
        engine, weight = self.second, self.attention.weight
        wave_n, wave_m, _, own = grid.place()
        totals = state.totals
        for mask in self.partners:
            totals = [[total + k.shuffle_xor(total, mask) for total in line] for line in totals]
        shares = [[k.constant(1, F32)] * len(line) for line in totals]
        peaks, leads = [list(line) for line in state.peaks], (k.as_value(own) & sum(self.partners)) == 0
        queries = {
            (i, row): (wave_m * grid.down + i) * engine.a.rows
            + engine.c_layout(own, self.row_of.index(row))[0]
            for i, row in itertools.product(range(grid.down), range(len(totals[0])))
        }
        if grid.waves_k > 1:
            table, pitch = k.shared(F32, grid.tile_m * grid.waves_k * 2), grid.waves_k * 2
            for (i, row), query in queries.items():
                table.store(query * pitch + wave_n * 2, k.pack([peaks[i][row], totals[i][row]]), leads)
            k.barrier()
            for (i, row), query in queries.items():
                pairs = table.load(query * pitch, pitch)
                peaks[i][row] = peak = functools.reduce(km.fmax, pairs[::2])
                totals[i][row] = functools.reduce(operator.add, pairs[1::2] * weight(pairs[::2], peak))
                shares[i][row] = weight(state.peaks[i][row], peak)
        if rows := parts or self.attention.statistics:
            for (i, row), query in queries.items():
                rows.store_row(
                    corner[0], corner[1] + query, peaks[i][row], totals[i][row], leads & k.below(wave_n, 1)
                )
            return [
                [x * self._spread(share) for x in sums]
                for sums, share in zip(state.sums, shares, strict=True)
            ]
        normalised = []
        for sums, share, total in zip(state.sums, shares, totals, strict=True):
            scale = self._spread([a / b for a, b in zip(share, total, strict=True)])
            normalised.append([self.attention.normalised(part, scale, self._spread(total)) for part in sums])
        return normalised


@functools.cache
def _weights_in_place(engine: Engine) -> list[tuple[int, int]]:
    """Where in its own results a lane finds each element of its next left operand; empty if it cannot."""
    if engine.instruction is None or engine.depth % engine.b.rows:
        return []

    def holds(j: int, e: int, wanted: int) -> bool:
        pairs = ((engine.c_layout(own, e), engine.a.layout(own, wanted)) for own in range(engine.wave_size))
        return all((row, column + j * engine.b.rows) == place for (row, column), place in pairs)

    places = list(itertools.product(range(engine.depth // engine.b.rows), range(engine.c_count)))
    found = [[place for place in places if holds(*place, wanted)] for wanted in range(engine.a.count)]
    return [choices[0] for choices in found] if all(found) else []
