"""Attention as the GPU's and the CPU's templates see it."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from redkiln.codegen import language as k
from redkiln.codegen.language import math as km
from redkiln.compiler.templates.operands import Operand, Result
from redkiln.compiler.templates.sites import Mask, Site, clamped, element
from redkiln.core.dtypes import F32, I32, DType
from redkiln.core.symbolic import Dim, ceildiv, product


class Transform(ABC):
    """The elementwise work that turns scores into logits, or for a gradient into weights.

    Unless `masked`, it leaves out the masks.
    """

    scale: float
    only_scales: bool  # But for the masks, it is a product with `scale`.

    @abstractmethod
    def loads(self, masked: bool) -> int:
        """Of one logit."""

    @abstractmethod
    def prefetch(self, site: Site, masked: bool) -> None: ...

    @abstractmethod
    def apply(self, site: Site, *scores: k.Value, masked: bool) -> k.Value: ...


class KeyTiles(NamedTuple):
    """The tiles of keys that a block of queries visits, one in each step."""

    first: Dim
    steps: Dim
    total: Dim
    clear_first: Dim  # From this tile to before `clear_stop`, all keys exist and none is masked.
    clear_stop: Dim

    def at(self, step: Dim) -> Dim:
        return step if self.first == 0 else clamped(self.first + step, self.total)

    def is_clear(self, tile: Dim) -> Mask:
        return k.below(self.clear_first - 1, tile) & k.below(tile, self.clear_stop)


def finite(peak: k.Value) -> k.Value:
    """What to subtract from a row. If all of it is -inf so far, its weights must come out as 0, not NaN."""
    return k.where(peak == -math.inf, 0.0, peak)


class Statistics(NamedTuple):
    """The last four columns of a result, which take each row's peak and total."""

    result: Result

    def store_row(self, batch: Dim, query: Dim, peak: k.Value, total: k.Value, wanted: Mask) -> None:
        _, queries, columns = self.result.shape
        site = Site((batch, query, columns - 4 + element(4)), 4, wanted).within(query, queries)
        self.result.store(site, k.pack([peak, total, k.constant(0, F32, 2)]))


@dataclass(frozen=True)
class AttentionProblem:
    dtype: DType  # in which the factors are multiplied
    q: Operand  # [g, queries, depth]
    keys: Operand  # [g, keys, depth]
    v: Operand  # [g, value depth, keys]
    logits: Transform  # at [g, queries, keys]
    spans: Operand | None  # [g, queries / span_rows, 4], as the graph's op describes them
    span_rows: int
    result: Result  # [g, queries, value depth]
    blank: str  # which rows give zeros: "", "masked" or "nan"
    keys_grow: bool = False  # They are a state's, so the example says little of their number.
    statistics: Statistics | None = None  # With these, the result is not divided by the totals.
    second: tuple[Operand, Operand] | None = None  # a gradient's other product, shaped as `q` and `keys`

    @property
    def pairs(self) -> list[tuple[Operand, Operand]]:
        """The factors of each product that gives scores."""
        return [(self.q, self.keys), *([self.second] if self.second else [])]

    @property
    def flops(self) -> Dim:
        depths = sum(left.shape[2] for left, _ in self.pairs) + self.v.shape[1]
        return 2 * product(self.q.shape[:2]) * self.keys.shape[1] * depths

    def key_tiles(self, batch: Dim, row: Dim, tile_m: int, tile_n: int) -> KeyTiles:
        """For the queries from `row`, a multiple of `tile_m`, on."""
        count, spans = self.keys.shape[1], self.spans
        total = ceildiv(count, tile_n)
        if spans is None:
            return KeyTiles(0, total, total, 0, count // tile_n)
        entries = -(-tile_m // self.span_rows) + bool(tile_m % self.span_rows)
        sites = (
            Site((batch, clamped(row // self.span_rows + n, spans.shape[1]), element(4)), 4)
            for n in range(entries)
        )
        least = functools.reduce(km.minimum, (spans.load_or_zero(site, I32) for site in sites))
        first = k.index(least[0] // tile_n, total)
        stop, clear_first = (k.index((tile_n - 1 - least[e]) // tile_n, total + 1) for e in (3, 1))
        clear_stop = k.index(least[2] // tile_n, total + 1)
        return KeyTiles(first, k.index(stop - first, total + 1), total, clear_first, clear_stop)

    def weight(self, logit: k.Value, peak: k.Value) -> k.Value:
        """exp(logit - peak). Subtracting first keeps a mask of the most negative float finite."""
        return km.exp(logit - finite(peak), fast=self.dtype.itemsize == 2)

    def normalised(self, sums: k.Value, scale: k.Value, total: k.Value) -> k.Value:
        if self.statistics:
            return sums
        if not self.blank:
            return sums * scale
        return k.where(total > 0 if self.blank == "nan" else total != 0, sums * scale, 0.0)
