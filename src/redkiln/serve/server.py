"""The socket and its loop. Only a quick model runs here: other threads hand their replies back."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from pathlib import Path

import zmq

from redkiln.errors import Error, InputError
from redkiln.runtime.errors import DriverError, OutOfMemoryError
from redkiln.serve import protocol
from redkiln.serve.detector import Detector
from redkiln.serve.models import Load, Loader, Models
from redkiln.serve.protocol import BadHandshake, Detection, Handshake

HANDSHAKE_SECONDS = 25.0  # Frigate waits 30, and never asks again.
# An answer to a client that we do not know comes after Frigate has stopped waiting, so that it names its model.
_STRANGER_SECONDS = 2.0
_MOST_CLIENTS = 4096
_MOST_QUEUED = 64  # frames, for one model
_QUIET_SECONDS = 60
# Handing a frame to a thread and back costs about 0.2 ms, which only a slower model does not feel.
_QUICK_SECONDS = 0.01
_MORE = int(zmq.SNDMORE)
_log = logging.getLogger("redkiln")

Address = tuple[bytes, ...]  # the frames before a request, which lead its reply back


@dataclass
class _Deferred:
    """`reply` is sent at `deadline`, or once `load` has ended well."""

    address: Address
    deadline: float
    reply: list[bytes]
    load: Load | None = None
    request: Handshake | None = None


class Server:
    def __init__(
        self,
        endpoint: str,
        folder: Path,
        *,
        device: str = "auto",
        precision: str = "model",
        model: Path | None = None,
        refresh: bool = False,
        handshake_seconds: float = HANDSHAKE_SECONDS,
    ) -> None:
        """`model` serves clients that send no handshake. With `refresh`, every handshake asks for the file."""
        self._refresh, self._patience = refresh, handshake_seconds
        self._models = Models(folder, Loader(device, precision), self._wake)
        self._socket = _bound(endpoint)
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._clients: OrderedDict[Address, str] = OrderedDict()
        self._deferred: list[_Deferred] = []
        self._finished: deque[tuple[Address, str, list[bytes]]] = deque()
        self._queued: Counter[str] = Counter()
        self._reported: dict[str, float] = {}
        self._reporting, self._stopping = threading.Lock(), False
        self._failure: DriverError | None = None
        self._default = model and self._models.adopt(model)
        if first := self._default or self._models.only_name():
            self._models.ask_for(first)

    def stop(self) -> None:
        """For any thread, or a signal's handler."""
        self._stopping = True
        self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"!")

    def run(self) -> None:
        """A failure of the GPU's driver ends it, since only a new process gets the GPU back."""
        poller, wakeups = zmq.Poller(), self._wakeups.fileno()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(wakeups, zmq.POLLIN)
        try:
            while not self._stopping:
                # A signal that reaches another thread does not end the wait, so it is never long.
                ready = dict(poller.poll(50 if self._deferred else 500))
                if wakeups in ready:
                    self._wakeups.recv(4096)
                while self._finished:
                    address, name, reply = self._finished.popleft()
                    self._queued[name] -= 1
                    self._send(address, reply)
                if self._socket in ready:
                    self._receive()
                if self._deferred:
                    self._deferred = [item for item in self._deferred if not self._settle(item)]
        finally:
            self._socket.close(linger=0)
            self._socket.context.term()
            if path := _ipc_path(self.endpoint):
                path.unlink(missing_ok=True)
            self._models.close()
            self._wakeups.close()
            self._waker.close()
        if self._failure:
            raise self._failure

    def _send(self, address: Address, reply: list[bytes]) -> None:
        # pyzmq's calls for whole messages take several times as long as these.
        for frame in (*address, *reply[:-1]):
            self._socket.send(frame, _MORE)
        self._socket.send(reply[-1])

    def _receive(self) -> None:
        frames = [(frame := self._socket.recv(copy=False)).buffer]
        while frame.more:
            frames.append((frame := self._socket.recv(copy=False)).buffer)
        start = next((place + 1 for place, frame in enumerate(frames[:8]) if not len(frame)), 1)
        address, request = tuple(map(bytes, frames[:start])), None
        try:
            request = protocol.parse(frames[start:])
            if isinstance(request, Handshake):
                self._handshake(address, request)
            else:
                self._detect(address, request)
        except (Error, OSError) as error:
            self._report(str(error))
            if isinstance(error, BadHandshake) or isinstance(request, Handshake):
                self._send(address, protocol.handshake_reply("model_available", str(error)))
            else:
                self._send(address, protocol.error_reply(str(error)))

    def _handshake(self, address: Address, request: Handshake) -> None:
        self._clients.pop(address[:1], None)
        if request.data is not None:
            load: Load | None = self._models.receive(request.name, request.data)
        else:
            load = None if self._refresh else self._models.ask_for(request.name)
        self._clients[address[:1]] = request.name
        if len(self._clients) > _MOST_CLIENTS:
            self._clients.popitem(last=False)
        if load is None:
            self._send(address, protocol.handshake_reply(request.flag, "Send the model's file."))
        else:
            # A model that is not ready in time is reported as loaded, and finds nothing until it is.
            reply = protocol.handshake_reply(request.flag)
            self._defer(_Deferred(address, load.started + self._patience, reply, load, request))

    def _defer(self, item: _Deferred) -> None:
        if len(self._deferred) >= _MOST_CLIENTS:
            raise InputError("Too many requests are waiting. Ask again later.")
        self._deferred.append(item)

    def _settle(self, item: _Deferred) -> bool:
        if item.load and item.request and item.load.future.done():
            if error := item.load.future.exception():
                # Frigate takes "not available" for a reason to send the file, which replaces a damaged one.
                item.reply = protocol.handshake_reply(item.request.flag, str(error))
                self._models.recover(item.request.name, item.load)
        elif time.monotonic() < item.deadline:
            return False
        self._send(item.address, item.reply)
        return True

    def _detect(self, address: Address, request: Detection) -> None:
        name = self._clients.pop(address[:1], None)
        if name:
            self._clients[address[:1]] = name
        elif not (name := self._default or self._models.only_name()):
            problem = (
                "It is not known which model is meant. Send a handshake, or start the server with --model."
            )
            self._report(problem)
            self._defer(
                _Deferred(address, time.monotonic() + _STRANGER_SECONDS, protocol.error_reply(problem))
            )
            return
        load = self._models.for_frames(name)
        if loaded := load.result:
            loaded.inputs.check(request.tensor)
            if loaded.detector is None or request.tensor.shape != loaded.inputs.shape:
                loaded = (load := self._models.for_frames(name, request.tensor.shape)).result
        if not (loaded and loaded.detector):
            failure = load.future.done() and load.future.exception()
            raise InputError(
                f"{name} cannot be loaded: {failure}" if failure else f"{name} is being compiled."
            )
        if self._queued[name] >= _MOST_QUEUED:
            raise InputError(f"Frames for {name} come faster than it runs. Use a smaller model, or fp16.")
        if loaded.detector.seconds < _QUICK_SECONDS and not self._queued[name]:
            self._send(address, self._answer(loaded.detector, request))
        else:
            self._queued[name] += 1
            loaded.thread.submit(self._work, address, name, loaded.detector, request)

    def _work(self, address: Address, name: str, detector: Detector, request: Detection) -> None:
        self._finished.append((address, name, self._answer(detector, request)))
        self._wake()

    def _answer(self, detector: Detector, request: Detection) -> list[bytes]:
        try:
            return [detector.detect(request.tensor, request.model_type).tobytes()]
        except Exception as error:  # Whatever it is, the client must get an answer.
            problem = str(error) if isinstance(error, Error) else f"Internal error: {error!r}"
            self._report(problem)
            if isinstance(error, DriverError) and not isinstance(error, OutOfMemoryError):
                self._failure = error
                self.stop()
            return protocol.error_reply(problem)

    def _report(self, problem: str) -> None:
        """A fault that comes with every frame must not fill the disk."""
        with self._reporting:
            now = time.monotonic()
            self._reported = {text: at for text, at in self._reported.items() if at > now - _QUIET_SECONDS}
            if problem not in self._reported and len(self._reported) < 20:
                self._reported[problem] = now
                _log.warning("%s", problem)


def _ipc_path(endpoint: str) -> Path | None:
    kind, _, place = endpoint.partition("://")
    return Path(place) if kind == "ipc" and place[:1] not in ("", "@", "*") else None


def _bound(endpoint: str) -> zmq.Socket:
    if path := _ipc_path(endpoint):
        # ZMQ would remove whatever is there.
        if os.path.lexists(path) and not path.is_socket():
            raise InputError(f"{path} is there already, and is not a socket. Choose another --endpoint.")
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
            probe.connect(str(path))
            raise InputError(f"Another server listens on {endpoint}. Stop it, or choose another --endpoint.")
        path.parent.mkdir(parents=True, exist_ok=True)
    router = zmq.Context().socket(zmq.ROUTER)
    router.setsockopt(zmq.MAXMSGSIZE, protocol.MOST_MODEL_BYTES)
    router.setsockopt(zmq.RCVHWM, 4)
    router.setsockopt(zmq.IPV6, "[" in endpoint)
    try:
        router.bind(endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:"))
    except zmq.ZMQError as error:
        router.context.destroy(linger=0)
        raise InputError(
            f"Cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}. "
            "An endpoint looks like ipc:///tmp/cache/zmq_detector or tcp://127.0.0.1:5555."
        ) from None
    return router
