"""A lock that a forked child finds open: the thread that held it is not there to release it."""

import os
import threading
import weakref


class Lock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        _all.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_all: weakref.WeakSet[Lock] = weakref.WeakSet()


def _reopen() -> None:
    for lock in _all:
        lock._lock = threading.RLock()


os.register_at_fork(after_in_child=_reopen)
