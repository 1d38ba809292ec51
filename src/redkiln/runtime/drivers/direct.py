"""The shortest way from Python to a GPU's launch call, for a kernel that is launched again and again."""

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from redkiln.runtime.drivers.api import P
from redkiln.runtime.drivers.base import Driver
from redkiln.runtime.drivers.gpu import GpuDriver
from redkiln.runtime.drivers.operations import Function

# Takes a stream, a grid, and the arguments with buffers as addresses. After False, nothing was launched.
Launcher: TypeAlias = Callable[[Any, int, int, int, Sequence[Any]], bool]

_CODES = {
    "buffer": "Q", "bool": "?7x", "float16": "e6x", "float32": "f4x", "float64": "d", "int8": "b7x", "uint8": "B7x",
    "int16": "h6x", "uint16": "H6x", "int32": "i4x", "uint32": "I4x", "int64": "q", "uint64": "Q",
}  # fmt: skip
_forks: list[None] = []
os.register_at_fork(after_in_child=lambda: _forks.append(None))


class _Scratch(threading.local):
    def __init__(self, count: int) -> None:
        slots, context = (ctypes.c_uint64 * count)(), ctypes.c_uint64()
        pointers = (P * count)(*(ctypes.addressof(slots) + 8 * i for i in range(count)))
        self.parts = slots, pointers, context, ctypes.byref(context)


def direct_launcher(driver: Driver, function: Function) -> Launcher | None:
    """It makes no checks and explains no failure: `Driver.submit` does that."""
    binary = function.binary
    if not isinstance(driver, GpuDriver) or not _CODES.keys() >= set(binary.parameters):
        return None
    # Without declared argument types, ctypes converts less.
    call = ctypes.cast(driver.api.launch, type(driver.api.launch))
    # This one never blocks, so it may keep the interpreter's lock.
    get_current = ctypes.cast(driver.api.get_current, ctypes.PYFUNCTYPE(ctypes.c_int))
    pack = struct.Struct("<" + "".join(_CODES[name] for name in binary.parameters)).pack_into
    scratch, handle, own_context = _Scratch(len(binary.parameters) + 1), P(function.handle), driver._context
    threads, shared, forks = binary.block_size, binary.dynamic_shared_bytes, len(_forks)

    def launch(stream: Any, x: int, y: int, z: int, arguments: Sequence[Any]) -> bool:
        slots, pointers, context, context_pointer = scratch.parts
        if len(_forks) != forks or get_current(context_pointer) or context.value != own_context:
            return False
        try:
            pack(slots, 0, *arguments)
        except (struct.error, OverflowError):
            return False
        return not call(handle, x, y, z, threads, 1, 1, shared, stream.pointer, pointers, None)

    return launch
