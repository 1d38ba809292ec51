"""The two loaders of a main loop: asynchronous copies where the chip has them, and registers elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from redkiln.codegen import language as k
from redkiln.compiler.templates.gpu.tiles import LoadedTile
from redkiln.compiler.templates.sites import clamped
from redkiln.core.symbolic import Dim, bounds

State = TypeVar("State")
Middle = TypeVar("Middle")


@dataclass(frozen=True)
class Feed:
    """A tile that is filled anew for each step, from `corner(step)`: a batch, a row and a column."""

    tile: LoadedTile
    corner: Callable[[Dim], tuple[Dim, Dim, Dim]]


def copies_needed(steps: Dim, stages: int) -> int:
    return max(min(stages, steps), 1) if isinstance(steps, int) else stages


@dataclass(frozen=True)
class Copying:
    """A loop of `steps`, with up to `stages - 1` later tiles under way.

    With `lag`, its work only starts wgmmas, and those of that many steps may still be under way.
    """

    steps: Dim
    stages: int
    lag: int | None = None

    @property
    def all_fit(self) -> bool:
        return isinstance(self.steps, int) and self.steps <= self.stages

    @property
    def ahead(self) -> list[int]:
        if self.all_fit:
            return k.unroll(self.steps)  # type: ignore[arg-type]
        # A tile has no more copies than there can be steps.
        return k.unroll(min(self.stages - 1 - (self.lag or 0), max(bounds(self.steps)[1], 1)))

    def begin(self, feeds: Sequence[Feed], first: Callable[[], None]) -> None:
        """`first` starts any other loads. Copies that it starts have arrived by the first step."""
        # Weights do not depend on the previous kernel, so they travel while it ends.
        for feed in (feed for feed in feeds if feed.tile.operand.is_constant):
            for step in self.ahead:
                feed.tile.copy(step, *feed.corner(step))
        k.wait_for_predecessors()
        self.fill([feed for feed in feeds if not feed.tile.operand.is_constant], first)

    def fill(self, feeds: Sequence[Feed], first: Callable[[], None] = lambda: None) -> None:
        for step in self.ahead:
            for feed in feeds:
                feed.tile.copy(step, *feed.corner(step))
            if step == 0:
                first()
            k.commit_copies()

    @k.function
    def run(self, feeds: Sequence[Feed], work: Callable[[State, Dim, Dim], State], state: State) -> State:
        steps, stages, lag, ahead = self.steps, self.stages, self.lag, len(self.ahead)
        for step in k.steps(steps, unroll=1):
            k.wait_copies(max(ahead - 1, 0))
            if lag is not None:
                k.wgmma_wait(lag)
            feeds[0].tile.publish()
            k.barrier()
            if lag is not None:
                state = work(state, step, step % stages)
            if not self.all_fit and k.below(step + ahead, steps):
                later = k.index(step + ahead, steps)
                for feed in feeds:
                    feed.tile.copy(later % stages, *feed.corner(later))
            k.commit_copies()
            if lag is None:
                state = work(state, step, step % stages)
        k.wait_copies(0)
        return state


def copy_ahead(
    feeds: Sequence[Feed],
    steps: Dim,
    stages: int,
    first: Callable[[], None],
    work: Callable[[State, Dim, Dim], State],
    state: State,
    lag: int | None = None,
) -> State:
    """Run `work(state, step, copy)` for each step, as `Copying` says."""
    loop = Copying(steps, stages, lag)
    loop.begin(feeds, first)
    state = loop.run(feeds, work, state)
    k.release_successors()  # Any sooner, and their waiting blocks crowd this kernel's.
    return state


@k.function
def load_ahead(
    feeds: Sequence[Feed],
    steps: Dim,
    stages: int,
    first: Callable[[], None],
    work: Callable[[State, Dim, Dim], State],
    state: State,
) -> State:
    """The same, with the next tile waiting in registers. A second stage saves a barrier in each step."""
    k.wait_for_predecessors()
    fetched = [feed.tile.fetch(*feed.corner(0)) for feed in feeds]
    first()
    for step in k.steps(steps, unroll=1):
        if stages == 1 and steps != 1:
            k.barrier()
        for feed, values in zip(feeds, fetched, strict=True):
            feed.tile.put(step % stages, values)
        if steps != 1:
            # The last step loads its own tile again, which costs less than a branch or a mask.
            fetched = [feed.tile.fetch(*feed.corner(clamped(step + 1, steps))) for feed in feeds]
        k.barrier()
        state = work(state, step, step % stages)
    k.release_successors()
    return state


@k.function
def interleave(
    feeds: Sequence[Feed],
    steps: Dim,
    async_copy: bool,
    first: Callable[[], None],
    early: Callable[[Dim, Dim], Middle],
    late: Callable[[State, Middle, Dim], State],
    state: State,
) -> State:
    """Two halves of a step, `early(step, copy)` and `late(state, its result, copy)`, each use one of two feeds.

    Each tile is filled while the other is in use. So one copy of each does, and registers hold only one.
    """

    def start(feed: Feed, step: Dim) -> list[k.Value]:
        if not async_copy:
            return feed.tile.fetch(*feed.corner(step))
        feed.tile.copy(0, *feed.corner(step))
        k.commit_copies()
        return []

    def finish(feed: Feed, fetched: list[k.Value]) -> None:
        if async_copy:
            k.wait_copies(0)
            feed.tile.publish()
        else:
            feed.tile.put(0, fetched)

    k.wait_for_predecessors()
    first()
    finish(feeds[0], start(feeds[0], 0))
    for step in k.steps(steps, unroll=1):
        k.barrier()
        fetched = start(feeds[1], step)
        middle = early(step, 0)
        finish(feeds[1], fetched)
        k.barrier()
        fetched = start(feeds[0], clamped(step + 1, steps))
        state = late(state, middle, 0)
        finish(feeds[0], fetched)
    k.release_successors()
    return state
