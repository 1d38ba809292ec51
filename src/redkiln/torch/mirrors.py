"""Copies on a GPU of weights that PyTorch has on the host, which are never stale.

PyTorch knows nothing of a write through NumPy, a kept address or a mapped file. So each call compares the bytes'
hashes with those of what was sent, while the GPU is at work, and runs again if one differs. It need not read
pages that the operating system knows to be untouched.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from xxhash import xxh3_128_digest

from redkiln.errors import InputError
from redkiln.runtime.drivers.operations import Allocation, Copy, Span
from redkiln.runtime.queue import Queue
from redkiln.system import settings
from redkiln.system.watches import PAGE_BYTES, Watch

_PIECE_BYTES = 1 << 22  # that share a hash. Also the least that is worth a thread.
_LEAST_WATCHED = 1 << 16  # Fewer bytes are read as quickly as the system answers.


def host_span(tensor: torch.Tensor, size: int) -> Span:
    return Span.whole(Allocation(tensor.data_ptr(), size, True, tensor))


@dataclass(eq=False)
class _Piece:
    source: np.ndarray
    target: Span
    sent: bytes | None = None  # the hash of what `target` holds

    def is_stale(self) -> bool:
        return self.sent is None or self.sent != xxh3_128_digest(self.source.data)

    def send(self, queue: Queue) -> None:
        """From a snapshot, so that the hash is that of the copy, whatever another thread writes meanwhile."""
        self.sent, snapshot = None, self.source.copy()
        queue.run(Copy.flat(self.target, Span.of_array(snapshot), snapshot.size))
        self.sent = xxh3_128_digest(snapshot.data)


class Mirror:
    """It does not keep `source` alive, and so is read only in a call that has the tensor."""

    def __init__(self, source: Span, target: Span, can_watch: bool) -> None:
        self.span, self.start, self.end = target, source.address, source.address + source.size
        self._pages = self.start + -self.start % PAGE_BYTES, self.end - self.end % PAGE_BYTES
        is_large = self._pages[1] - self._pages[0] >= _LEAST_WATCHED
        self._can_watch = can_watch and is_large
        # The first and the last page hold other things too, so the two ends are pieces of their own.
        inner = (*range(*self._pages, _PIECE_BYTES), self._pages[1]) if is_large else ()
        cuts = itertools.pairwise(address - self.start for address in (self.start, *inner, self.end))
        host = source.borrowed().bytes()
        self.pieces = [_Piece(host[low:high], target.at(low, high - low)) for low, high in cuts if low < high]
        self.ends = [x for x in (self.pieces[0], self.pieces[-1]) if x.source.size < PAGE_BYTES]
        self.is_new = True
        self.has_changed = False  # before the last call
        self.watch: Watch | None = None  # that began before all pieces were last found right

    def is_untouched(self) -> bool:
        if self.watch and not self.watch.is_untouched():
            self.watch, self.has_changed = None, True
        return self.watch is not None

    def new_watch(self) -> Watch | None:
        try:
            return Watch(*self._pages) if self._can_watch else None
        except OSError:
            self._can_watch = False
            return None


class Mirrors:
    """A copy goes when its tensor's storage does."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._copies = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, int], Mirror]]()

    def of(self, tensor: torch.Tensor, size: int) -> Mirror:
        """For `size` bytes from the tensor's start."""
        copies, start = self._copies.setdefault(tensor.untyped_storage(), {}), tensor.data_ptr()
        if (start, size) not in copies:
            first = tensor.untyped_storage().data_ptr()
            last = first + tensor.untyped_storage().nbytes()
            if start + size > last:
                raise InputError("A weight's storage has been freed or shrunk. Restore it before the call.")
            for key, old in list(
                copies.items()
            ):  # Those go that it replaces, or from which the storage moved.
                if max(old.start, start) < min(old.end, start + size) or not first <= old.start < last:
                    del copies[key]
            # A device's write to pinned memory leaves no trace in the page tables.
            target, can_watch = self._queue.context.allocate(size), not tensor.is_pinned()
            copies[start, size] = Mirror(host_span(tensor, size), target, can_watch)
        return copies[start, size]

    def run(self, mirrors: Sequence[Mirror], work: Callable[[], None]) -> None:
        """Calls `work`, which must bear repeating. The last time, `mirrors` hold their tensors' values."""
        doubts, restless = list[_Piece](), list[Mirror]()
        watches: dict[Mirror, Watch | None] = {}
        for mirror in dict.fromkeys(mirrors):
            if mirror.is_untouched():
                doubts += mirror.ends
            elif mirror.is_new or mirror.has_changed:  # As in training. A run before the check would be lost.
                restless.append(mirror)
            else:
                watches[mirror] = mirror.new_watch()
                doubts += mirror.pieces
        with _finding_stale([piece for mirror in restless for piece in mirror.pieces]) as stale:
            self._send(stale(), restless)
        with _finding_stale(doubts) as stale:
            try:
                work()
            except InputError:  # The bad index may be a stale one.
                if not stale():
                    raise
            if found := stale():
                self._send(found, [x for x in mirrors if not found.isdisjoint(x.pieces)])
                work()
        for mirror, watch in watches.items():
            mirror.watch = None if mirror.has_changed else watch

    def _send(self, stale: set[_Piece], mirrors: Sequence[Mirror]) -> None:
        for mirror in dict.fromkeys(mirrors):
            pieces = [piece for piece in mirror.pieces if piece in stale]
            mirror.watch, mirror.has_changed = None, bool(pieces) and not mirror.is_new
            for piece in pieces:
                piece.send(self._queue)
            mirror.is_new = False


@contextlib.contextmanager
def _finding_stale(pieces: Sequence[_Piece]) -> Iterator[Callable[[], set[_Piece]]]:
    """Gives a function that waits for the result. Many bytes are read in the background, on all cores."""
    count = sum(piece.source.size for piece in pieces) // _PIECE_BYTES
    if not count:
        found = set(filter(_Piece.is_stale, pieces))
        yield lambda: found
        return
    count = min(count, settings.THREADS.get())
    with ThreadPoolExecutor(count) as pool:
        shares = [pool.submit(list, filter(_Piece.is_stale, pieces[n::count])) for n in range(count)]
        yield lambda: {piece for share in shares for piece in share.result()}
