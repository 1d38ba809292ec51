"""A module with its sizes left open, so that one plan serves all the modules that differ from it only in those.

Every size becomes a symbol of its own. How they follow from each other is not assumed: the builders find that
out, and the plan's guards hold it. So two modules with one `digest` are the same function of their sizes.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from redkiln.compiler.frontends.stablehlo.ops.arithmetic import PLAIN
from redkiln.compiler.frontends.stablehlo.ops.reductions import combiner_of, extreme_of
from redkiln.compiler.frontends.stablehlo.ops.windows import running_axis
from redkiln.compiler.frontends.stablehlo.reading import Module
from redkiln.compiler.frontends.stablehlo.syntax import HloType, Operation, Region
from redkiln.core import dtypes

# The ops whose handlers take open sizes.
_GENERAL = {
    *PLAIN, "bitcast_convert", "broadcast_in_dim", "cbrt", "clamp", "compare", "complex", "composite",
    "concatenate", "constant", "convert", "convolution", "count_leading_zeros", "dot_general", "dynamic_slice",
    "dynamic_update_slice", "fft", "func.call", "gather", "imag", "iota", "is_finite", "log2", "pad", "popcnt",
    "real", "reduce", "reshape", "reverse", "round_nearest_afz", "scatter", "select", "select_and_scatter",
    "shift_right_arithmetic", "shift_right_logical", "sign", "slice", "sort", "tan", "transpose",
}  # fmt: skip
_SIZE_ATTRS = "slice_sizes", "start_indices", "limit_indices", "edge_padding_low", "edge_padding_high"
_MOST_OPS = 400
_MOST_AXES = 6
_LARGEST = (1 << 31) - 1  # of an open size
_LEAST_COUNT = 4  # A smaller constant is more likely part of a formula.
# From so many elements on, speed counts: kernels are told which extents are whole vectors.
_LARGE, _VECTOR = 1 << 18, 8


def _operations(region: Region) -> Iterator[Operation]:
    for op in region.operations:
        yield op
        for inner in op.regions:
            yield from _operations(inner)


def _is_general(op: Operation) -> bool:
    if op.name == "constant":
        value = op.attrs["value"]
        return isinstance(value, np.ndarray) and (
            not op.types[0].shape or value.size == 1 or not any(value.strides)
        )
    if any(kind.dtype is None for kind in op.types):
        return False
    if op.name == "reduce":
        return bool(
            combiner_of(op.regions[0]) or (extreme_of(op.regions[0]) and len(op.attrs["dimensions"]) == 1)
        )
    if op.name == "reduce_window":
        return bool(combiner_of(op.regions[0]))
    return op.name in _GENERAL or op.name.startswith("chlo.")


def _kept_sizes(op: Operation) -> Sequence[int]:
    """Those that shape its kernels, and so stay numbers."""
    if op.name == "convolution":
        return op.operand_types[1].shape
    if op.name == "fft":
        return [
            n for kind in (*op.operand_types, *op.types) for n in kind.shape[-len(op.attrs["fft_length"]) :]
        ]
    return ()


def family_of(module: Module) -> "Family | None":
    """None if the module is long, or has an op that needs to know its sizes."""
    names, operations = [module.entry], list[Operation]()
    for name in names:
        operations += (own := list(_operations(module.function(name))))
        if len(operations) > _MOST_OPS or not all(map(_is_general, own)):
            return None
        names += dict.fromkeys(op.callee for op in own if op.callee and op.callee not in names)
    kinds = [*module.function(module.entry).types, *(kind for op in operations for kind in op.types)]
    shapes = {kind.shape for kind in kinds}
    if any(len(shape) > _MOST_AXES or not all(0 <= n <= _LARGEST for n in shape) for shape in shapes):
        return None
    kept = {size for op in operations for size in _kept_sizes(op)}
    return Family({name: module.function(name) for name in names}, shapes, kept)


class Family:
    """`sizes` are this module's, in the order of their symbols. Each is its `unit` times an open size."""

    def __init__(self, functions: dict[str, Region], shapes: set[tuple[int, ...]], kept: set[int]) -> None:
        self._kept = kept | {0, 1}  # Those two change what broadcasts.
        self._functions, self._is_large = functions, max(map(math.prod, shapes), default=0) >= _LARGE
        # A constant that stands for a size: the divisor of a mean, or the last index of an axis.
        parts = (part for x in shapes for n in range(len(x)) for part in itertools.combinations(x, n + 1))
        counts = {count - less for count in map(math.prod, parts) for less in (0, 1)}
        self._counts = {count for count in counts if _LEAST_COUNT <= count <= _LARGEST} - kept
        numbers: dict[int, int] = {}

        def symbol(size: int) -> str:
            return f"{self.unit(size)}*s{numbers.setdefault(size, len(numbers))}"

        text = repr([(name, _spelled(region)) for name, region in self.functions(symbol).items()])
        self.sizes, self.digest = (
            list(numbers),
            hashlib.sha256(f"{self._is_large}{text}".encode()).hexdigest(),
        )

    def unit(self, size: int) -> int:
        is_whole = size > _VECTOR and size % _VECTOR == 0
        return _VECTOR if self._is_large and is_whole and size not in self._kept else 1

    def functions(self, symbol: Callable[[int], Any]) -> dict[str, Region]:
        """With `symbol(size)` for each size that is not kept."""

        def extents(sizes: Sequence[int]) -> tuple[Any, ...]:
            return tuple(
                symbol(size) if 0 <= size <= _LARGEST and size not in self._kept else size for size in sizes
            )

        def types(kinds: Sequence[HloType]) -> tuple[HloType, ...]:
            return tuple(kind._replace(shape=extents(kind.shape)) for kind in kinds)

        def attrs(op: Operation) -> dict[str, Any]:
            if op.name == "reduce_window" and (running := running_axis(op)):
                return {"running": running}  # Its window and its padding follow from a size.
            if op.name != "constant":
                return {name: extents(x) if name in _SIZE_ATTRS else x for name, x in op.attrs.items()}
            value, kind = op.attrs["value"], op.types[0]
            if value.size and (kind.shape or not kind.is_complex):
                value = np.asarray(value.flat[0])
                if not kind.is_complex and value.dtype in dtypes.NUMBERS and float(value) in self._counts:
                    return {"value": symbol(int(value))}
            return {"value": value if value.size else np.zeros((), value.dtype)}

        def operation(op: Operation) -> Operation:
            given, made, regions = types(op.operand_types), types(op.types), tuple(map(region, op.regions))
            return replace(op, operand_types=given, types=made, attrs=attrs(op), regions=regions)

        def region(x: Region) -> Region:
            return replace(x, types=types(x.types), operations=tuple(map(operation, x.operations)))

        return {name: region(x) for name, x in self._functions.items()}


def _spelled(region: Region) -> object:
    """All that decides what it computes: not names, nor places in the user's code."""

    def types(kinds: Sequence[HloType]) -> object:
        return [(str(kind.dtype), kind.shape, kind.is_complex) for kind in kinds]

    def attr(x: Any) -> object:
        return (x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x

    operations = [
        (
            op.name,
            op.operands,
            types(op.types),
            [(n, attr(x)) for n, x in op.attrs.items()],
            *map(_spelled, op.regions),
        )
        for op in region.operations
    ]
    return types(region.types), operations, region.returned
