"""Ops whose results depend on the order of elements: running totals, sorting, searching and greedy selection."""

from typing import Any, Literal

import numpy as np

from redkiln.compiler.graph.ir import Node, Op, Type, require, same_shape
from redkiln.compiler.graph.limits import require_positions
from redkiln.compiler.graph.ops.reductions import UFUNCS, Combiner
from redkiln.core import dtypes
from redkiln.core.symbolic import Dim, ShapeEnv

Merge = Combiner | Literal["replace"]


def _scan_type(env: ShapeEnv, x: Node, axis: int, combiner: Combiner, reverse: bool) -> Type:
    require(0 <= axis < x.rank and x.dtype in dtypes.NUMBERS, f"cannot scan along axis {axis}", x)
    return x.dtype, x.shape


def _scan(x: np.ndarray, axis: int, combiner: Combiner, reverse: bool) -> Any:
    wide = dtypes.F64 if x.dtype in dtypes.FLOATS else x.dtype
    flipped = (axis,) if reverse else ()
    return np.flip(UFUNCS[combiner].accumulate(np.flip(x, flipped).astype(wide), axis, wide), flipped)


def _argsort_type(env: ShapeEnv, keys: Node, count: Dim) -> Type:
    require(
        keys.rank > 0 and keys.dtype in (dtypes.U32, dtypes.U64), "expected rows of uint32 or uint64", keys
    )
    require_positions(env, keys.shape[-1])
    return dtypes.I32, (*keys.shape[:-1], count)


def _argsort(keys: np.ndarray, count: int) -> Any:
    return np.argsort(keys, -1, kind="stable")[..., :count]


def _search_type(env: ShapeEnv, table: Node, values: Node) -> Type:
    fits = table.rank == values.rank == 1 and table.dtype == values.dtype and table.dtype in dtypes.INTEGERS
    require(fits, "expected two vectors of one integer type", table, values)
    require_positions(env, table.shape[0])
    return dtypes.I32, values.shape


def _fold_type(env: ShapeEnv, x: Node, terms: Node, owners: Node, merge: Merge) -> Type:
    fits = x.rank == terms.rank >= 2 and x.dtype == terms.dtype and owners.dtype == dtypes.I32
    fits = fits and same_shape(env, terms.shape, (*owners.shape, *x.shape[1:]))
    require(fits, "expected [R, ...], terms [U, ...] and int32 owners [U]", x, terms, owners)
    require(x.dtype != dtypes.BOOL or merge not in ("add", "mul"), f"cannot {merge}", x)
    return x.dtype, x.shape


def _fold(x: np.ndarray, terms: np.ndarray, owners: np.ndarray, merge: Merge) -> Any:
    result, counts = x.astype(dtypes.working(x.dtype)), (owners >= 0) & (owners < len(x))
    if merge == "replace":
        counts[:-1] &= owners[:-1] != owners[1:]
        result[owners[counts]] = terms[counts]
    else:
        UFUNCS[merge].at(result, owners[counts], terms[counts].astype(result.dtype))
    return result


def _suppress_type(env: ShapeEnv, boxes: Node, candidates: Node, threshold: Node, most: Node) -> Type:
    fits = boxes.rank == 3 and same_shape(env, boxes.shape[::2], (*candidates.shape, 4))
    require(
        fits and threshold.shape == most.shape == (),
        "expected [R, N, 4], [R] and two scalars",
        boxes,
        candidates,
    )
    types = tuple(x.dtype for x in (boxes, threshold, candidates, most))
    require(
        types == (dtypes.F32, dtypes.F32, dtypes.I32, dtypes.I32), "expected float32 boxes and int32 counts"
    )
    return dtypes.BOOL, boxes.shape[:2]


def _suppress(boxes: np.ndarray, candidates: np.ndarray, threshold: np.ndarray, most: np.ndarray) -> Any:
    kept = np.zeros(boxes.shape[:2], bool)
    areas = np.prod(boxes[..., 2:] - boxes[..., :2], -1)
    for row, (line, area) in enumerate(zip(boxes, areas, strict=True)):
        chosen: list[int] = []
        for box in range(candidates[row]):
            sides = np.minimum(line[chosen, 2:], line[box, 2:]) - np.maximum(line[chosen, :2], line[box, :2])
            shared = np.prod(np.maximum(sides, 0), -1)
            if len(chosen) < most and not (shared / (area[chosen] + area[box] - shared) > threshold).any():
                chosen.append(box)
        kept[row, chosen] = True
    return kept


def _inverse_type(env: ShapeEnv, x: Node) -> Type:
    fits = x.rank == 3 and env.equal(*x.shape[1:]) and x.dtype in (dtypes.F32, dtypes.F64)
    require(fits, "expected square matrices of fp32 or fp64", x)
    return x.dtype, x.shape


def _inverse(x: np.ndarray) -> Any:
    # The determinant itself underflows for a large matrix of small numbers.
    is_singular = (np.linalg.slogdet(x.astype(dtypes.F64))[0] == 0)[:, None, None]
    return np.where(is_singular, np.nan, np.linalg.inv(np.where(is_singular, np.eye(x.shape[1]), x)))


# Each element combined with all before it along `axis`, or in `reverse` with all after it.
SCAN = Op("scan", _scan_type, _scan)
# The positions of the `count` least keys of each row (the last axis), in order. Equal keys keep theirs.
ARGSORT = Op("argsort", _argsort_type, _argsort)
# For each of the sorted `values`, how many entries of the sorted `table` are less.
SEARCH = Op("search", _search_type, np.searchsorted)
# Row r of `x`, combined in turn with each row of `terms` whose entry in the sorted `owners` is r.
FOLD = Op("fold", _fold_type, _fold)
# Of each matrix. No element of a singular one's inverse means anything.
INVERSE = Op("inverse", _inverse_type, _inverse)
DETERMINANT = Op("determinant", lambda env, x: (_inverse_type(env, x)[0], x.shape[:1]), np.linalg.det)
# Goes through the first `candidates[r]` boxes (low, low, high, high) of row r, and keeps at most `most`:
# each whose intersection over union with every one kept so far is not above `threshold`.
SUPPRESS = Op("suppress", _suppress_type, _suppress)


@SCAN.rule
def scan_one(x: Node, axis: int, combiner: Combiner, reverse: bool) -> Node | None:
    return x if x.shape[axis] in (0, 1) else None


@FOLD.rule
def fold_nothing(x: Node, terms: Node, owners: Node, merge: Merge) -> Node | None:
    return x if owners.shape == (0,) else None
