"""Turning a stored weight into the layout that a target's kernels read."""

import numpy as np

from redkiln.core import dtypes
from redkiln.plan.model import Packing

_TYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_STRIP, _FAR = 16, 1024  # columns, and bytes between a row's neighbours


def copy_into(result: np.ndarray, array: np.ndarray) -> np.ndarray:
    """NumPy transposes row by row, which misses the cache at every element and takes four times as long."""
    if array.ndim < 2 or array.strides[-1] < _FAR:
        result[...] = array
    else:
        for first in range(0, array.shape[-1], _STRIP):
            result[..., first : first + _STRIP] = array[..., first : first + _STRIP]
    return result


def in_row_order(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else copy_into(np.empty(array.shape, array.dtype), array)


def pack(weight: np.ndarray, packing: Packing) -> np.ndarray:
    """The result may be a strided view of `weight`."""
    for step, argument in packing:
        if step == "transpose":
            weight = weight.transpose(argument)
        elif step == "reshape":
            weight = weight.reshape(argument)
        elif step == "pad":
            if any(argument):
                padded = np.zeros([a + b for a, b in zip(weight.shape, argument, strict=True)], weight.dtype)
                padded[tuple(map(slice, weight.shape))] = weight
                weight = padded
        elif step == "multiply":
            with np.errstate(over="ignore", invalid="ignore"):
                weight = weight @ np.array(argument, weight.dtype)
        elif step == "convert":
            with np.errstate(over="ignore"):
                weight = weight.astype(_TYPES[argument], copy=False)
        else:
            raise ValueError(f"unknown packing step {step!r}")
    return weight


def packed_type(weight: np.ndarray, packing: Packing) -> tuple[np.dtype, tuple[int, ...]]:
    """The type and shape that `pack` would give, without the work. Raises what that would raise."""
    dtype, ghost = weight.dtype, np.broadcast_to(np.False_, weight.shape)
    for step, argument in packing:
        if step == "pad":
            if min(argument, default=0) < 0:
                raise ValueError(f"cannot pad by {argument}")
            ghost = np.broadcast_to(np.False_, [a + b for a, b in zip(ghost.shape, argument, strict=True)])
        elif step == "multiply":
            rows, columns = np.array(argument, float).shape
            if ghost.shape[-1:] != (rows,):
                raise ValueError(f"cannot multiply {ghost.shape} by a matrix of {rows} rows")
            ghost = np.broadcast_to(np.False_, (*ghost.shape[:-1], columns))
        elif step == "convert":
            dtype = _TYPES[argument]
        else:
            ghost = pack(ghost, ((step, argument),))
    return dtype, ghost.shape
