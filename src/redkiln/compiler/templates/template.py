"""What every template offers, and the launch shape that the simple ones share."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from redkiln.codegen import language as k
from redkiln.core import symbolic
from redkiln.core.dtypes import DType
from redkiln.core.symbolic import Dim, Shape, ShapeEnv, ceildiv
from redkiln.core.targets import Target

Config = TypeVar("Config")

CPU_CACHED_BYTES = 256 * 1024  # A larger tensor is fetched ahead of its use.
_TILE_COLUMNS = 2


@dataclass(frozen=True)
class Context:
    target: Target
    env: ShapeEnv
    # (dtype, count, zeroed) -> a buffer of the kernel's own. It must leave a zeroed one zero.
    workspace: Callable[[DType, Dim, bool], k.Array]


class Geometry(NamedTuple):
    blocks: Dim
    block_size: int


class Template(ABC, Generic[Config]):
    """One kernel, but for its config. Every config must be right for all sizes that pass the guards."""

    name: str
    flops: Dim = 0
    problem = ""  # what a tuning database knows it by; empty if there is nothing to tune
    rival: type | None = (
        None  # the config of another template, which a database may hold for the same problem
    )

    def __init__(self, context: Context) -> None:
        self.context, self.target, self.example = context, context.target, context.env.example

    @abstractmethod
    def configs(self) -> Sequence[Config]:
        """The valid configs, as NamedTuples of numbers, in the cost model's order: the best first."""

    @functools.cached_property
    def ranked(self) -> Sequence[Config]:
        """`configs`, worked out once."""
        return self.configs()

    def runners_up(self) -> Iterable[Config]:
        """What to try, in turn, if the best config spills."""
        return itertools.islice(self.ranked, 1, None)

    def adapted(self, stored: Config) -> Config | None:
        """A tuned config as this kernel can use it, or None. It need not be one of `configs`."""
        return stored if stored in self.ranked else None

    @abstractmethod
    def geometry(self, config: Config) -> Geometry: ...

    @abstractmethod
    def emit(self, config: Config) -> None:
        """Trace the kernel. It must call `begin`, or wait itself, before it touches anything but constants."""


def ever_leaner(configs: Sequence[Config], registers: Sequence[float]) -> Iterator[Config]:
    """The best configs are much alike, and would spill alike. So each of these needs fewer registers.

    Last come those that are said to need about as many, since the estimate errs more than they differ.
    """
    most, alike = registers[0], []
    for config, needed in zip(configs[1:], registers[1:], strict=True):
        if needed < 0.92 * most:
            most = needed
            yield config
        elif needed <= registers[0]:
            alike.append(config)
    yield from alike


def begin() -> None:
    k.wait_for_predecessors()
    k.release_successors()


def thread_index() -> Dim:
    return k.index(k.thread_id(), k.block_size())


def block_indices(*extents: Dim) -> Shape:
    """This block's place in a grid of these extents, of which the last runs fastest."""
    return indices_of(k.block_id(), *extents)


def indices_of(number: k.Value, *extents: Dim) -> Shape:
    flat = k.index(number, symbolic.product(extents))
    return tuple(k.index(at, n) for at, n in zip(symbolic.unravel(flat, extents), extents, strict=True))


def in_order(order: Sequence[int], positions: Sequence[Any]) -> tuple[Any, ...]:
    """`positions`, which follow `order`, sorted by axis."""
    return tuple(position for _, position in sorted(zip(order, positions, strict=True), key=lambda p: p[0]))


def power_of_two_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


class Items:
    """`outer` times `inner` independent pieces of work: one for each GPU thread, many for a CPU block."""

    def __init__(
        self, context: Context, outer: Dim, inner: Dim, cost: int = 1, in_tiles: bool = False
    ) -> None:
        """`in_tiles` is for work in which neighbouring rows share cache lines."""
        self.outer, self.inner, self.is_gpu = outer, inner, context.target.is_gpu
        rows, columns = (max(context.env.example(extent), 1) for extent in (outer, inner))
        units = context.target.compute_units
        if self.is_gpu:
            size = 256 if rows * columns >= 512 * units else 128 if rows * columns >= 128 * units else 64
            self.geometry = Geometry(ceildiv(outer * inner, size), size)
            return
        # Enough blocks to balance the threads, but none so small that handing it out costs more.
        share = max(min(rows * columns // (4 * units), 8192 // cost), 512 // cost, 1)
        widest = _TILE_COLUMNS if in_tiles else share
        self.columns: Dim = inner if columns <= widest and isinstance(inner, int) and inner else widest
        self.rows: Dim = max(share // min(columns, widest), 1)
        self.counts: Shape = ceildiv(outer, self.rows), ceildiv(inner, self.columns)
        self.geometry = Geometry(symbolic.product(self.counts), 1)

    def keep_in_order(self) -> None:
        """One CPU block does all, in row-major order."""
        assert not self.is_gpu
        self.rows, self.columns, self.counts, self.geometry = self.outer, self.inner, (1, 1), Geometry(1, 1)

    @k.function
    def each(self, work: Callable[[Dim, Dim], None]) -> None:
        if self.is_gpu:
            count = self.outer * self.inner
            item = block_indices(self.geometry.blocks)[0] * k.block_size() + thread_index()
            if k.below(item, count):
                work(*symbolic.unravel(k.index(item, count), (self.outer, self.inner)))
        else:
            down, across = block_indices(*self.counts)
            for row in share_of(self.outer, down * self.rows, self.rows):
                for column in share_of(self.inner, across * self.columns, self.columns):
                    work(row, column)


def share_of(extent: Dim, start: Dim, count: Dim) -> Any:
    """A loop over `count` indices from `start`, cut off at `extent`."""
    return [start] if count == 1 else k.steps(extent, symbolic.minimum(start + count, extent), start)


class NoConfig(NamedTuple):
    pass


class Untuned(Template[NoConfig]):
    def configs(self) -> list[NoConfig]:
        return [NoConfig()]


class Itemwise(Untuned):
    """Does `_work` for each of its `items`."""

    items: Items

    def geometry(self, config: NoConfig) -> Geometry:
        return self.items.geometry

    def emit(self, config: NoConfig) -> None:
        begin()
        self.items.each(self._work)

    @abstractmethod
    def _work(self, row: Dim, column: Dim, /) -> None: ...
