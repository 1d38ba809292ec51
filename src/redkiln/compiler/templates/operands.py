"""How a template sees the tensors around it. Prologues and epilogues hide behind these two classes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from redkiln.codegen import language as k
from redkiln.compiler.templates.sites import Mask, Site, element, start_of, varies
from redkiln.core import symbolic
from redkiln.core.dtypes import DType
from redkiln.core.symbolic import Dim, Shape
from redkiln.plan import Packing

Bounds: TypeAlias = Sequence[tuple[Dim, Dim]]  # (position, extent) pairs, outside which lies zero
Locate: TypeAlias = Callable[..., tuple[Shape, Bounds]]


class Address(NamedTuple):
    array: k.Array
    offset: Dim
    mask: Mask


class Indexed(ABC):
    shape: Shape
    dtype: DType  # as it lies in memory, if it does

    @abstractmethod
    def offsets(self, index: Shape) -> list[Dim]:
        """The offsets in memory that an access at `index` touches. This emits no code."""

    def vector_along(self, axis: int, width: int) -> Shape:
        """The index of any one of them."""
        extents = (*self.shape[:axis], symbolic.ceildiv(self.shape[axis], width), *self.shape[axis + 1 :])
        index = [symbolic.index_var(f"p{place}", extent) for place, extent in enumerate(extents)]
        index[axis] = index[axis] * width + element(width)
        return tuple(index)

    def _probe(self, axis: int, width: int) -> list[Dim]:
        return self.offsets(self.vector_along(axis, width))

    def runs_along(self, axis: int, width: int = 2) -> bool:
        """Whether vectors of `width` along `axis` are neighbours in memory."""
        moving = [offset for offset in self._probe(axis, width) if varies(offset, width)]
        return bool(moving) and all(start_of(offset, width) is not None for offset in moving)

    def width_along(self, axis: int, limit: int) -> int:
        """The widest vector along `axis` that is always whole, aligned and contiguous."""
        width = limit
        while width > 1:
            if symbolic.alignment(self.shape[axis]) % width == 0:
                starts = [start_of(at, width) for at in self._probe(axis, width) if varies(at, width)]
                if all(start is not None and symbolic.alignment(start) % width == 0 for start in starts):
                    break
            width //= 2
        return width


class Operand(Indexed):
    is_plain = False  # Loading it is nothing but reading memory.
    has_windows = False  # Each element is computed from a whole window of others.
    is_constant = False  # It may be read before `wait_for_predecessors`.

    @abstractmethod
    def load(self, site: Site) -> k.Value:
        """The elements at `site`, or one scalar for all. Where masked they are zero if `is_plain`."""

    def address(self, site: Site) -> Address:
        """Where a plain operand's elements lie."""
        raise NotImplementedError

    def is_whole_at(self, index: Shape, width: int) -> bool:
        """Whether a plain vector's `address` has one mask for all of it, and an array that is aligned to it."""
        return True

    def packed(self, packing: Packing, shape: Shape) -> Operand | None:
        """A weight, rearranged once when the plan is loaded; None for any other operand."""
        return None

    def load_or_zero(self, site: Site, dtype: DType) -> k.Value:
        value = self.load(site).to(dtype)
        value = value if self.is_plain else k.where(site.mask, value, k.constant(0, dtype))
        return k.splat(value, site.width)


class Result(Indexed):
    """Where a template's values go."""

    can_be_summed = False

    def summed(self, part: Dim) -> Result:
        """If `can_be_summed`: where one part of each value goes, to be added to the others atomically."""
        raise NotImplementedError

    @abstractmethod
    def prefetch(self, site: Site) -> None:
        """Start the loads that `store` will need at `site`, so that other work hides their latency."""

    def warm(self, index: Shape) -> None:
        """Bring what `store` will touch at `index` into the cache. The index may lie outside."""

    @abstractmethod
    def store(self, site: Site, value: k.Value) -> None: ...


class OperandView(Operand):
    """`inner` under other indices: `locate(*index)` gives its own, and the bounds that they must keep."""

    def __init__(self, inner: Operand, shape: Shape, locate: Locate) -> None:
        self.inner, self.shape, self.locate, self.dtype = inner, shape, locate, inner.dtype
        self.is_plain, self.is_constant, self.has_windows = (
            inner.is_plain,
            inner.is_constant,
            inner.has_windows,
        )

    def _site(self, site: Site) -> Site:
        index, bounds = self.locate(*site.index)
        for position, extent in bounds:
            site = site.within(position, extent)
        return site.at(index)

    def offsets(self, index: Shape) -> list[Dim]:
        return self.inner.offsets(self.locate(*index)[0])

    def width_along(self, axis: int, limit: int) -> int:
        width = super().width_along(axis, limit)
        while width > 1 and self._bounds_cut(axis, width):
            width //= 2
        return width

    def _bounds_cut(self, axis: int, width: int) -> bool:
        index = [symbolic.index_var(f"p{place}", extent) for place, extent in enumerate(self.shape)]
        index[axis] = symbolic.index_var("chunk", self.shape[axis] // width) * width + element(width)
        bounds = self.locate(*index)[1]
        proved = symbolic.is_nonnegative
        return any(varies(at, width) and not (proved(at) and proved(n - at - 1)) for at, n in bounds)

    def load(self, site: Site) -> k.Value:
        inner = self._site(site)
        value = self.inner.load(inner)
        return value if self.is_plain else k.where(inner.mask, value, k.constant(0, value.dtype))

    def address(self, site: Site) -> Address:
        return self.inner.address(self._site(site))

    def is_whole_at(self, index: Shape, width: int) -> bool:
        return self.inner.is_whole_at(self.locate(*index)[0], width)


class ResultView(Result):
    """`inner` under other indices. Nothing is stored outside the `bounds` of an index."""

    def __init__(
        self,
        inner: Result,
        shape: Shape,
        locate: Callable[..., Shape],
        bounds: Callable[..., Bounds] = lambda *index: (),
    ) -> None:
        self.inner, self.shape, self.locate, self.dtype = inner, shape, locate, inner.dtype
        self.can_be_summed, self.bounds = inner.can_be_summed, bounds

    def _site(self, site: Site) -> Site:
        for position, extent in self.bounds(*site.index):
            site = site.within(position, extent)
        return site.at(self.locate(*site.index))

    def summed(self, part: Dim) -> Result:
        return ResultView(self.inner.summed(part), self.shape, self.locate, self.bounds)

    def offsets(self, index: Shape) -> list[Dim]:
        return self.inner.offsets(self.locate(*index))

    def prefetch(self, site: Site) -> None:
        self.inner.prefetch(self._site(site))

    def warm(self, index: Shape) -> None:
        self.inner.warm(self.locate(*index))

    def store(self, site: Site, value: k.Value) -> None:
        self.inner.store(self._site(site), value)
