"""Memory for the large results that the CPU's kernels write in place."""

import weakref
from dataclasses import dataclass

import numpy as np

from redkiln.runtime.drivers.operations import ALIGNMENT

WORTH_BINDING = 1 << 17  # bytes. A smaller array is copied sooner than the launches learn its address.
_SPARE_TIMES, _MOST_SPARE = 3, 1 << 28


@dataclass(eq=False)
class _Block:
    memory: np.ndarray
    address: int
    size: int
    touched: int = 0


class _Loan:
    """The base of a result and of all its views. When the last of them goes, the block comes back."""

    def __init__(self, spare: dict[str, _Block], output: str, block: _Block, size: int) -> None:
        self._spare, self._output, self._block = spare, output, block
        data = block.address, False
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}

    def __del__(self) -> None:
        other = self._spare.get(self._output)
        if other is None or other.touched < self._block.touched:
            self._spare[self._output] = self._block


class ResultMemory:
    """Keeps one dropped block for each output, since new pages take longer than most kernels that fill them."""

    def __init__(self) -> None:
        self._spare: dict[str, _Block] = {}
        self._largest: dict[str, int] = {}
        # Small results that are kept must not each hold a large block, so one at a time may.
        self._oversized: weakref.WeakValueDictionary[str, _Loan] = weakref.WeakValueDictionary()

    def take(self, output: str, size: int, may_grow: bool) -> tuple[np.ndarray, int]:
        """Bytes that belong to the caller, and their address."""
        block = self._spare.pop(output, None)
        if block and size < block.touched // 2 and output in self._oversized:
            self._spare[output], block = block, None
        if block is None or block.size < size:
            is_largest = size > self._largest.get(output, 0)
            room = size + (min(_SPARE_TIMES * size, _MOST_SPARE) if may_grow and is_largest else 0)
            memory = np.empty(room + ALIGNMENT, np.uint8)
            block = _Block(memory, -(-memory.ctypes.data // ALIGNMENT) * ALIGNMENT, room)
        block.touched = max(block.touched, size)
        self._largest[output] = max(self._largest.get(output, 0), size)
        loan = _Loan(self._spare, output, block, size)
        if size < block.touched // 2:
            self._oversized[output] = loan
        return np.asarray(loan), block.address
