"""Finds the factors that are `(codes - zero) * scale` of constants, however a format spells and lays them out."""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from redkiln.compiler.graph.evaluate import evaluate
from redkiln.compiler.graph.index_maps import (
    gathered_position,
    generic_index,
    is_tangled,
    source_index,
)
from redkiln.compiler.graph.ir import CONSTANT, IOTA, Graph, Node, sizes_of, uniform_value
from redkiln.compiler.graph.ops import elementwise as ew
from redkiln.compiler.graph.ops.contractions import DOT
from redkiln.compiler.graph.ops.indexing import GATHER
from redkiln.compiler.graph.ops.quantised import DEQUANTISE
from redkiln.compiler.graph.ops.views import PLAIN_VIEWS, VIEWS, unbroadcast
from redkiln.core import dtypes, symbolic
from redkiln.core.dtypes import F32, U8, U32
from redkiln.core.symbolic import Shape

_FLOATS = dtypes.HALVES | {F32}
_LEAST_BLOCK = 8  # and its multiples: kernels take this many codes with one scale
_ROW_BYTES = 16
_MOST_PADDING = 1 / 3  # of a row. One so short gains little speed for the memory.


class _Matrix(NamedTuple):
    """Its element [k, n] is the one at `start + k // block * down + n * across` in the flattened `table`."""

    table: Node
    start: int
    block: int
    down: int
    across: int

    def rows(self, shape: Any) -> np.ndarray:
        """As [n, blocks]."""
        flat, (depth, count) = _value(self.table).ravel(), shape
        strides = self.across * flat.itemsize, self.down * flat.itemsize
        return np.lib.stride_tricks.as_strided(flat[self.start :], (count, -(-depth // self.block)), strides)


def find_quantised_weights(graph: Graph) -> None:
    nodes = graph.nodes()
    fixed = _fixed(nodes)
    factors = dict.fromkeys(x.inputs[1] for x in nodes if x.op is DOT and x.rank == 2)
    found = {x: weight for x in factors if x in fixed and (weight := _recognised(x))}

    def replace(node: Node, new: Callable[[Node], Node]) -> Node | None:
        if node.op is not DOT or node.inputs[1] not in found:
            return None
        arrays, attrs = found[node.inputs[1]]
        return DOT(new(node.inputs[0]), DEQUANTISE(*map(graph.constant, arrays), **attrs))

    if found:
        graph.rewrite(replace)


def _recognised(factor: Node) -> tuple[list[np.ndarray], dict[str, Any]] | None:
    """The operands and attributes of an equal DEQUANTISE."""
    shape: Any = factor.shape
    if factor.dtype not in _FLOATS or min(shape) < 2:
        return None
    product, index = _source(factor, generic_index(shape))
    if product.op is ew.CONVERT and product.dtype in _FLOATS:
        product, index = _source(product.inputs[0], index)
    if product.op is not ew.MUL or product.dtype not in _FLOATS:
        return None
    for centred, scale in product.inputs, product.inputs[::-1]:
        terms = centred.inputs if centred.op is ew.SUB else (centred,)
        codes, *parameters = (_matrix(x, index, shape) for x in (terms[0], scale, *terms[1:]))
        if codes and codes.block == 1 and codes.table.dtype in dtypes.INTEGERS and all(parameters):
            return _repacked(factor, codes, *filter(None, parameters))
    return None


def _repacked(
    factor: Node, codes: _Matrix, scales: _Matrix, zeros: _Matrix | None = None
) -> tuple[list[np.ndarray], dict[str, Any]] | None:
    shape: Any = factor.shape
    block = min(scales.block, (zeros or scales).block)
    has_one_size = {scales.block, (zeros or scales).block} <= {block, shape[0]}
    if not has_one_size or (block < shape[0] and block % _LEAST_BLOCK):
        return None
    if not (packed := _packed_already(codes, shape) or _packed(codes.rows(shape))):
        return None
    data, bits, shift = packed
    missing = -data.shape[1] % _ROW_BYTES
    if missing > _MOST_PADDING * data.shape[1]:
        return None
    data = np.pad(data, ((0, 0), (0, missing))) if missing else data
    words, extents = np.ascontiguousarray(data).view(U32), (shape[1], -(-shape[0] // block))
    sizes = np.broadcast_to(scales.rows(shape), extents)
    arrays = [words, np.ascontiguousarray(sizes, sizes.dtype if sizes.dtype in _FLOATS else F32)]
    points = (zeros.rows(shape).astype(F32) if zeros else np.zeros((1, 1), F32)) + shift
    is_bytes = (points == points.clip(0, 255).round()).all()
    zero = int(points[0, 0]) if is_bytes and (points == points[0, 0]).all() else None
    if zero is None:
        arrays.append(np.ascontiguousarray(np.broadcast_to(points, extents), U8 if is_bytes else F32))
    block = block if block < shape[0] else words.shape[1] * 32 // bits
    return arrays, {"dtype": factor.dtype, "depth": shape[0], "bits": bits, "block": block, "zero": zero}


def _packed(codes: np.ndarray) -> tuple[np.ndarray, int, int] | None:
    """The rows as bytes, the bits of a code, and what was added to each to make it positive."""
    low, high = int(codes.min()), int(codes.max())
    for bits in 4, 8:
        shift = 1 << (bits - 1) if low < 0 else 0
        if low + shift >= 0 and high + shift < 1 << bits:
            data = codes.astype(U8) + np.uint8(shift)
            if bits == 4:
                data = np.pad(data, ((0, 0), (0, data.shape[1] % 2)))
                data = data[:, ::2] | data[:, 1::2] << 4
            return data, bits, shift
    return None


def _packed_already(codes: _Matrix, shape: Any) -> tuple[np.ndarray, int, int] | None:
    """The same with no pass over the data, where `narrow.unpack` takes the codes from such rows."""
    masked = codes.table
    if masked.op is not ew.AND or masked.dtype != U8 or masked.inputs[0].op is not ew.SHIFT_RIGHT:
        return None
    data, shifts = (unbroadcast(x) for x in masked.inputs[0].inputs)
    count: Any = masked.shape[-1]
    if count not in (2, 4) or data.shape != (*masked.shape[:-1], 1) or set(shifts.shape[:-1]) - {1}:
        return None
    bits, table = 8 // count, _value(data).ravel()
    are_fields = uniform_value(masked.inputs[1]) == (1 << bits) - 1
    are_fields = are_fields and _value(shifts).ravel().tolist() == list(range(0, 8, bits))
    if not are_fields or (codes.start, codes.down, codes.across * shape[1]) != (0, 1, table.size * count):
        return None
    if codes.across % count or codes.across < shape[0]:
        return None
    return table.reshape(shape[1], -1)[:, : -(-shape[0] // count)], bits, 0


def _source(node: Node, index: Shape) -> tuple[Node, Shape]:
    """Past all that only moves or widens elements."""
    while not is_tangled(index):
        if node.op in PLAIN_VIEWS:
            index = source_index(node, index)
        elif node.op is GATHER:
            positions: Any = tuple(gathered_position(node, a, index) for a in range(len(node.inputs) - 1))
            if None in positions:
                return node, index
            index = positions
        elif node.op is not ew.CONVERT or not _keeps_values(node):
            return node, index
        node = node.inputs[0]
    return node, index


def _keeps_values(conversion: Node) -> bool:
    before, after = conversion.inputs[0].dtype, conversion.dtype
    # Kernels convert integers to fp32 in any case.
    return np.can_cast(before, after) or (before in dtypes.INTEGERS and after == F32)


def _matrix(node: Node, index: Shape, shape: Any) -> _Matrix | None:
    table, index = _source(node, index)
    offset, (depth, column) = symbolic.recombine(symbolic.ravel(index, table.shape)), generic_index(shape)

    def at(k: int, n: int) -> int:
        return symbolic.evaluate(offset, {"i0": k, "i1": n})

    start = at(0, 0)
    block = bisect.bisect_left(range(shape[0]), True, key=lambda k: at(k, 0) != start)
    down, across = at(block, 0) - start if block < shape[0] else 0, at(0, 1) - start
    is_regular = offset == start + depth // block * down + column * across and min(down, across) >= 0
    return _Matrix(table, start, block, down, across) if is_regular else None


def _fixed(nodes: list[Node]) -> set[Node]:
    """Those that follow from constants by views and arithmetic."""
    found: set[Node] = set()
    for x in nodes:
        is_arithmetic = isinstance(x.op, ew.Elementwise) and x.op is not ew.CHECK
        is_plain = is_arithmetic or x.op in VIEWS or x.op in (CONSTANT, IOTA, GATHER)
        if is_plain and found.issuperset(x.inputs) and not sizes_of(x):
            found.add(x)
    return found


def _value(node: Node) -> np.ndarray:
    return evaluate([node], {}, {})[node]
