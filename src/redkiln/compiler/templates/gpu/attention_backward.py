"""transform(q k^T, a b^T) v on a GPU: the forward pass's loop, with a second product and no running softmax.

A block owns its rows of the result, which are queries for their gradient and keys for the other two. So nothing is
added across blocks, and every run gives the same bits.
"""

import dataclasses
import itertools
import math

from redkiln.codegen import language as k
from redkiln.compiler.templates.attention import AttentionProblem, KeyTiles
from redkiln.compiler.templates.gpu.attention import Attention, Fragments
from redkiln.compiler.templates.gpu.attention_space import AttentionConfig
from redkiln.compiler.templates.gpu.attention_split import Parts
from redkiln.compiler.templates.gpu.pipeline import Feed, copy_ahead, load_ahead
from redkiln.compiler.templates.gpu.tiles import LoadedTile, SharedTile, TileSource
from redkiln.compiler.templates.sites import Mask, Site, clamped, element
from redkiln.compiler.templates.template import Context
from redkiln.core.dtypes import F32
from redkiln.core.symbolic import Dim, Shape, alignment


class _SideBySide(TileSource):
    """For the cost model, which knows one product: the factors of two as one deeper factor."""

    def __init__(self, sources: list[TileSource], depths: list[int]) -> None:
        self._parts, self.pad = list(zip(sources, depths, strict=True)), sources[0].pad
        self.can_copy, self.width = all(x.can_copy for x in sources), min(x.width for x in sources)
        self.across = any(x.across for x in sources)

    def elements(self, rows: int, depth: int) -> int:
        return sum(source.elements(rows, own) for source, own in self._parts)


class AttentionBackward(Attention):
    name = "attention_backward"

    def __init__(self, context: Context, problem: AttentionProblem) -> None:
        super().__init__(context, problem)
        engine, pairs = self.first, problem.pairs
        self.lefts, self.rights = (
            [TileSource(pair[n], engine, self.target) for pair in pairs] for n in (0, 1)
        )
        self.depths = [
            math.ceil(context.env.specialise(x.shape[2]) / engine.depth) * engine.depth for x, _ in pairs
        ]
        self.space = dataclasses.replace(
            self.space,
            q=_SideBySide(self.lefts, self.depths),
            keys=_SideBySide(self.rights, self.depths),
            depth=sum(self.depths),
            sizes=tuple(map(self.example, (*problem.q.shape[:2], self.key_count))),
            products=len(pairs),
            may_interleave=False,
        )

    def configs(self) -> list[AttentionConfig]:
        return self.space.ordered()

    def _heads_together(self) -> int:
        """Where the rows are keys, the longest blocks lie at the other end."""
        return 1

    def _attend(
        self, config: AttentionConfig, corner: Shape, tiles: KeyTiles, parts: Parts | None = None
    ) -> None:
        problem, grid, (batch, row, _) = self.attention, self.space.grid(config), corner
        copies = self.space.copies(config)[1]
        lefts, rights = (
            [
                LoadedTile(x, self.first, rows, depth, count)
                for x, depth in zip(sources, self.depths, strict=True)
            ]
            for sources, rows, count in ((self.lefts, config.tile_m, 1), (self.rights, config.tile_n, copies))
        )
        v = LoadedTile(self.v, self.second, self.value_depth, config.tile_n, copies)
        staged = None if self.direct else SharedTile(self.second, config.tile_m, config.tile_n)
        feeds = [Feed(x, lambda step: (batch, tiles.at(step) * config.tile_n, 0)) for x in rights]
        feeds.append(Feed(v, lambda step: (batch, 0, tiles.at(step) * config.tile_n)))

        def prefetch(sites: list[list[Site]]) -> None:
            for site in itertools.chain(*sites):
                problem.logits.prefetch(self._held_inside(site), masked=False)

        def first() -> None:
            for tile in lefts:
                if self.space.async_copy and tile.source.can_copy:
                    tile.copy(0, batch, row, 0)
                else:
                    tile.put(0, tile.fetch(batch, row, 0))
            prefetch(
                self._logit_sites(config, batch, row, 0)
            )  # What is the same for all tiles is loaded once.

        def work(sums: Fragments, step: Dim, copy: Dim) -> Fragments:
            tile = tiles.at(step)
            sites = self._logit_sites(config, batch, row, tile)
            prefetch(sites)
            k.schedule_fence()  # Otherwise each load is put just before its use, and waited for.
            scores = [
                self._scores(config, left, right, (0, copy), self._no_scores(config))
                for left, right in zip(lefts, rights, strict=True)
            ]
            return self._accumulate(
                config, self._weights(scores, sites, tiles.is_clear(tile)), staged, v, copy, sums
            )

        loader = copy_ahead if self.space.async_copy else load_ahead
        sums = loader(
            feeds, tiles.steps, config.stages, first, work, self.second.zeros(grid.down, grid.across)
        )
        self._store(config, sums, problem.result, corner)

    def _held_inside(self, site: Site) -> Site:
        """With no mask, the runs of a row share the loads of its statistics."""
        (batch, query, key), width, count = site.index, site.width, self.key_count
        if alignment(count) % width:
            return site
        start = clamped((key - element(width)) // width, count // width) * width
        return Site((batch, query, start + element(width)), width)

    @k.function
    def _weights(self, scores: list[Fragments], sites: list[list[Site]], is_clear: Mask) -> Fragments:
        weights = scores[0]
        if is_clear:
            weights = self._transformed(scores, sites, masked=False)
        else:
            weights = self._transformed(scores, sites, masked=True)
        return weights

    def _transformed(self, scores: list[Fragments], sites: list[list[Site]], masked: bool) -> Fragments:
        run = self.first.c_run
        others = (x[e : e + run] for line in scores[-1] for x in line for e in range(0, x.width, run))

        def weigh(site: Site, first: k.Value) -> k.Value:
            both = (first, next(others))[: len(scores)]
            weight = self.attention.logits.apply(self._held_inside(site), *both, masked=masked).to(F32)
            return k.where(site.mask, weight, 0.0) if masked else weight

        prefetch = self._prefetcher(masked, has_clear=True)
        return self._each_run(
            scores[0], sites, weigh, prefetch and (lambda site: prefetch(self._held_inside(site)))
        )
