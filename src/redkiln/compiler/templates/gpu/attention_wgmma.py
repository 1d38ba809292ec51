"""Long attentions on Hopper. Both products are wgmma's, and the weights go into the second from registers."""

import dataclasses
from typing import Any

from redkiln.codegen import language as k
from redkiln.compiler.templates.attention import AttentionProblem
from redkiln.compiler.templates.gpu.attention import Attention, Fragments
from redkiln.compiler.templates.gpu.attention_space import AttentionConfig
from redkiln.compiler.templates.gpu.tiles import LoadedTile
from redkiln.compiler.templates.gpu.wgmma import PANEL, WgmmaTile
from redkiln.compiler.templates.template import Context
from redkiln.core.symbolic import Dim

_ROWS = 64  # of one instruction


class WgmmaAttention(Attention):
    def __init__(self, context: Context, problem: AttentionProblem) -> None:
        super().__init__(context, problem)
        self._used_depth = self.depth
        depth, value_depth = (-(-n // PANEL) * PANEL for n in (self.depth, self.value_depth))
        # Heads of 40 or 72 are quicker in whole panels, with the rest zero, than without wgmma.
        is_full_enough = 2 * (self.depth + self.value_depth) > depth + value_depth
        if self._pays and self._can_copy and is_full_enough and self.depth_slices == self.value_slices == 1:
            self.depth, self.value_depth = depth, value_depth
            self.space = dataclasses.replace(self.space, depth=depth, value_depth=value_depth)

    @property
    def _pays(self) -> bool:
        return self.space.is_long and self.space.sizes[1] >= _ROWS

    @property
    def _can_copy(self) -> bool:
        return all(x.can_copy for x in (self.q, self.keys, self.v)) and self.attention.dtype.itemsize == 2

    def _suits(self, depth: int) -> bool:
        return self._can_copy and depth % PANEL == self.value_depth % PANEL == 0

    def _holds_queries(self, depth: int) -> bool:
        """Hopper's shared memory has room for those of any head."""
        return super()._holds_queries(depth) or self._suits(depth)

    def configs(self) -> list[AttentionConfig]:
        others = super().configs()
        if not self._suits(self.depth) or self.depth_slices > 1:
            return others
        # On an H200 the fastest are small blocks, three or four to a unit: one's softmax hides the others' products.
        loops = (
            [(128, 2, 0), (64, 1, 1)]
            if self.depth + self.value_depth <= 2 * PANEL
            else [(64, 1, 1), (64, 2, 0)]
        )
        own = [
            AttentionConfig(warpgroups * _ROWS, keys, 4 * warpgroups, 1, stages, interleaved, wgmma=1)
            for warpgroups in (1, 2)
            for keys, stages, interleaved in loops
        ]
        own = [x for x in own if self._shared_bytes(x) <= self.target.shared_bytes]
        heads, queries, _ = self.space.sizes
        # Where one block fills a unit, a second warpgroup has to do the hiding.
        if 2 * self._shared_bytes(own[0]) > self.target.shared_bytes_per_unit:
            own.sort(key=lambda x: x.tile_m, reverse=heads * queries > _ROWS * self.target.compute_units)
        return own + others if self._pays else others + own

    def _shared_bytes(self, config: AttentionConfig) -> int:
        """Its tiles have no padding."""
        return 2 * (
            config.tile_m * self.depth + config.stages * config.tile_n * (self.depth + self.value_depth)
        )

    def _tiles(self, config: AttentionConfig, kind: type[LoadedTile] = LoadedTile) -> list[LoadedTile]:
        return super()._tiles(config, WgmmaTile if config.wgmma else kind)

    def _scores(
        self, config: AttentionConfig, q: Any, keys: Any, copies: Any, scores: Fragments
    ) -> Fragments:
        if not config.wgmma:
            return super()._scores(config, q, keys, copies, scores)
        top = self.space.grid(config).place()[1] // 4 * _ROWS
        columns = range(0, self._used_depth, self.first.depth)
        return self._products(
            [(q.operand_at(0, top, x), keys.operand_at(copies[1], 0, x)) for x in columns], scores
        )

    def _accumulate(
        self, config: AttentionConfig, shares: Fragments, weights: Any, v: Any, copy: Dim, sums: Fragments
    ) -> Fragments:
        if not config.wgmma:
            return super()._accumulate(config, shares, weights, v, copy, sums)
        (line,), depth = shares, self.second.depth
        lefts = (k.pack(line[j : j + 2]).to(self.second.dtype) for j in range(0, len(line), 2))
        return self._products(
            [(x, v.operand_at(copy, 0, turn * depth)) for turn, x in enumerate(lefts)], sums
        )

    def _products(self, factors: list[tuple[Any, k.SharedMatrix]], sums: Fragments) -> Fragments:
        total, count = k.pack(sums[0]), self.second.c_count
        k.wgmma_fence()
        for left, right in factors:
            total = k.wgmma(left, right, total)
        k.wgmma_commit()
        total = k.wgmma_wait(0, total)
        return [[total[e : e + count] for e in range(0, total.width, count)]]
