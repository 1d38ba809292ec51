"""Child processes that answer requests. One that crashes or hangs costs a single request."""

import contextlib
import gc
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from redkiln.errors import Error

Handler = Callable[[Any], Any]

# A fork in the middle of another thread's start would hold that one's pipes open.
_starting = threading.Lock()


class Failure(Exception):
    """A request went wrong. The text says how."""


class Stopped(Exception):
    """The search has been ended, so the request says nothing about its candidate."""


def serve(descriptor: int, parent: int, handle: Handler) -> None:
    """The life of a child."""

    def watch_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=watch_parent, daemon=True).start()
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = json.loads(connection.recv_bytes())
            try:
                reply = [True, handle(request)]
            except Exception as error:
                reply = [False, str(error) if isinstance(error, (Error, Failure)) else repr(error)]
            connection.send_bytes(json.dumps(reply).encode())


class Child:
    """Starts when it is first asked, and again after it has ended."""

    def __init__(self) -> None:
        self._connection: Connection | None = None
        self._process: Any = None
        self._lock, self._is_stopped = threading.Lock(), False

    def _create(self, descriptor: int) -> Any:
        """Something with `kill` and `wait`, as a Popen has them."""
        raise NotImplementedError

    @property
    def is_running(self) -> bool:
        return self._connection is not None

    def start(self) -> Connection:
        with self._lock:
            if self._is_stopped:
                raise Stopped
            if self._connection is None:
                with _starting:
                    ours, theirs = socket.socketpair()
                    with ours, theirs:
                        for end in (ours, theirs):
                            end.setblocking(True)  # whatever socket.setdefaulttimeout says
                        self._process = self._create(theirs.fileno())
                        self._connection = Connection(ours.detach())
            return self._connection

    def ask(self, request: Any, patience: float) -> Any:
        connection = self.start()
        try:
            connection.send_bytes(json.dumps(request).encode())
            reply = json.loads(connection.recv_bytes()) if connection.poll(patience) else None
        except (EOFError, OSError):
            status = self.end()
            if self._is_stopped:
                raise Stopped from None
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise Failure(f"crashed ({how})") from None
        if reply is None:
            self.end()
            raise Failure(f"gave no answer in {patience:.0f} s")
        if not reply[0]:
            raise Failure(reply[1])
        return reply[1]

    def end(self) -> int:
        with self._lock:
            if self._connection is None:
                return 0
            self._process.kill()
            self._connection.close()
            self._connection = None
            return self._process.wait()

    def stop(self) -> None:
        """From any thread: a request under way, and every later one, raises Stopped."""
        with self._lock:
            self._is_stopped = True
            if self._connection is not None:
                self._process.kill()


class Spawned(Child):
    """A new interpreter, whose `module` calls `serve` with the last two arguments."""

    def __init__(self, module: str, *arguments: str) -> None:
        super().__init__()
        self._command = [sys.executable, "-P", "-m", module, *arguments]

    def _create(self, descriptor: int) -> Any:
        # In a session of its own, Ctrl-C reaches only us.
        return subprocess.Popen(
            [*self._command, str(descriptor), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            pass_fds=[descriptor],
            start_new_session=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        )


class _Fork:
    def __init__(self, number: int) -> None:
        self._number = number

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._number, signal.SIGKILL)

    def wait(self) -> int:
        try:
            return os.waitstatus_to_exitcode(os.waitpid(self._number, 0)[1])
        except ChildProcessError:  # The application ignores SIGCHLD.
            return 0


class Forked(Child):
    """A copy of this process, which has the model at no cost. It must touch no device."""

    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self._handle = handle

    def _create(self, descriptor: int) -> Any:
        parent = os.getpid()
        with warnings.catch_warnings(action="ignore"):  # about other libraries' threads, which it never needs
            number = os.fork()
        if number:
            return _Fork(number)
        try:
            gc.freeze()  # The parent's garbage may own a device's memory.
            os.setsid()
            serve(descriptor, parent, self._handle)
        finally:
            os._exit(0)
