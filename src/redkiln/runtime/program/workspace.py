"""The working memory that all of a Program's plans and shapes share, and the graphs that point into it."""

import contextlib
import warnings
import weakref
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from redkiln.plan import Launch
from redkiln.runtime.drivers.operations import NO_BYTES, Item, Span
from redkiln.runtime.errors import OutOfMemoryError
from redkiln.runtime.program.loading import SizedPlan
from redkiln.runtime.program.results import ResultMemory
from redkiln.runtime.program.status import Status
from redkiln.runtime.queue import DeviceContext, Replay
from redkiln.system import settings

MOST_GRAPHS = 64
_SPARE_TIMES, _MOST_SPARE = 15, 1 << 30


@dataclass(eq=False)
class BoundSegment:
    """A segment with its sizes and addresses filled in."""

    items: list[Item]
    launches: list[Launch]  # one for each item
    positions: list[int]  # of each in its segment
    replay: Replay | None = None
    uses: int = 0


class Workspace:
    def __init__(self, context: DeviceContext) -> None:
        self.context, self.trusts_graphs = context, True
        # The one cache of graphs. Each key has a dict, which its user fills: see `Walk.known`.
        self.graphs = lru_cache(MOST_GRAPHS)(lambda *key: dict[tuple[int, ...], BoundSegment]())
        # Each queue has its own word, so that a failure reaches whoever gave the input.
        self.status = lru_cache(MOST_GRAPHS)(lambda reports, queue: Status(context, reports))
        # Each sized plan's `HostRun`, or None if it suits none, for as long as the plan cache keeps that.
        self.host_runs = weakref.WeakKeyDictionary[SizedPlan, Any]()
        self.clear()

    def clear(self) -> None:
        self.arena = self.zeroed = self.staging = self.word = NO_BYTES
        self.late: dict[int, Span] = {}
        self.results = ResultMemory()
        self._forget_addresses()
        self.status.cache_clear()
        self.dirty = True  # A run that did not end may have left anything in `zeroed`.
        self.pending: tuple[object, Any] | None = None  # the queue and the event of an asynchronous run

    def _forget_addresses(self) -> None:
        self.graphs.cache_clear()
        self.host_runs.clear()

    def _grown(self, old: int, needed: int, pinned: bool = False, may_grow: bool = False) -> Span:
        """With room to spare, so that slowly growing shapes do not move everything at each run."""
        roomy = old + old // 4
        if may_grow and self.context.driver.pages_on_demand:
            # A larger shape then pays only for its new pages.
            roomy = needed + min(_SPARE_TIMES * needed, _MOST_SPARE)
        if roomy > needed:
            with contextlib.suppress(OutOfMemoryError):
                return self.context.allocate(roomy, pinned)
        return self.context.allocate(needed, pinned)

    def fit(self, sized: SizedPlan) -> None:
        for name, needed in (("arena", sized.layout.arena_bytes), ("zeroed", sized.layout.zeroed_bytes)):
            old = getattr(self, name).size
            if needed > old:
                self._forget_addresses()
                self.dirty = True
                setattr(self, name, NO_BYTES)  # The old block goes first, to make room.
                setattr(self, name, self._grown(old, needed, may_grow=bool(sized.sizes)))

    def use_arena(self, arena: Span) -> None:
        """Another Program's, whose runs take turns with this one's."""
        self._forget_addresses()
        self.arena = arena

    def fit_staging(self, needed: int) -> Span:
        if needed > (old := self.staging.size):
            self.staging = NO_BYTES
            self.staging = self._grown(old, needed, pinned=True)
        return self.staging

    def fit_word(self) -> Span:
        if not self.word.size:
            self.word = self.context.allocate(8, pinned=True)
        return self.word

    def grow_late(self, index: int, needed: int) -> Span:
        old = self.late.get(index, NO_BYTES).size
        self.late[index] = self._grown(old, max(needed, 1))
        return self.late[index]

    def forgo_graphs(self) -> None:
        self.trusts_graphs = False
        self.graphs.cache_clear()

    def distrust_graphs(self, fault: str) -> None:
        self.forgo_graphs()
        warnings.warn(
            f"Graph replay on {self.context.driver.name} {fault}, so this Program launches each kernel directly. "
            f"Results are right, but slower. Update the driver, or set {settings.GRAPHS.variable}=0.",
            RuntimeWarning,
            stacklevel=7,
        )
