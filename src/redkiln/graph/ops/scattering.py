"""Writing at computed positions."""

from typing import Any, Literal

import numpy as np

from redkiln import dtypes
from redkiln.graph.ir import Node, Op, Type, require, same_shape
from redkiln.graph.ops.reductions import UFUNCS, Combiner
from redkiln.symbolic import ShapeEnv

Merge = Combiner | Literal["replace"]


def _scatter_type(env: ShapeEnv, x: Node, updates: Node, places: Node, merge: Merge, unique: bool) -> Type:
    fits = x.rank == updates.rank == 2 and x.dtype == updates.dtype and places.dtype == dtypes.I32
    fits = fits and same_shape(env, (*places.shape, x.shape[1]), updates.shape)
    require(fits, "expected [R, W], updates [U, W] and int32 places [U]", x, updates, places)
    require(x.dtype != dtypes.BOOL or merge not in ("add", "mul"), f"cannot {merge}", x)
    return x.dtype, x.shape


def _scatter(x: np.ndarray, updates: np.ndarray, places: np.ndarray, merge: Merge, unique: bool) -> Any:
    inside = (places >= 0) & (places < len(x))
    result = x.astype(dtypes.working(x.dtype))
    if merge == "replace":
        result[places[inside]] = updates[inside]
    else:
        UFUNCS[merge].at(result, places[inside], updates[inside].astype(result.dtype))
    return result


def _scatter_sizes(
    env: ShapeEnv, x: np.ndarray, updates: np.ndarray, places: np.ndarray, **attrs: Any
) -> Any:
    known = attrs["merge"] == "replace" and all(isinstance(place, int) for place in places)
    return _scatter(x, updates, places.astype(np.int64), **attrs) if known else None


# `x` with row `places[u]` merged with `updates[u]`, for each u in turn. A place outside `x` is skipped.
# `unique` promises that no place inside it comes twice.
SCATTER = Op("scatter", _scatter_type, _scatter, _scatter_sizes)


@SCATTER.rule
def scatter_nothing(x: Node, updates: Node, places: Node, **_: Any) -> Node | None:
    return x if 0 in updates.shape or 0 in x.shape else None
