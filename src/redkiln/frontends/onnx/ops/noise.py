"""Random numbers. Each is a hash of its position and its node's seed, so every run draws the same ones."""

import math
import zlib
from collections.abc import Sequence

from redkiln.dtypes import F32, U32
from redkiln.frontends.onnx.registry import Call, Ints, operator
from redkiln.frontends.onnx.tensors import dtype_of
from redkiln.graph import Node
from redkiln.graph import build as b
from redkiln.graph.ops import elementwise as ew
from redkiln.symbolic import Dim, product

_LIMITS = "the same numbers in every run"


def _mix(x: Node) -> Node:
    """MurmurHash3's finaliser: each bit of the result depends on all of `x`."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        x = b.mul(b.apply(ew.XOR, x, b.apply(ew.SHIFT_RIGHT, x, shift)), factor)
    return x


def _unit(call: Call, shape: Sequence[Dim], seed: float | None, stream: int) -> Node:
    """Uniform between 0 and 1, and never either."""
    key = zlib.crc32(repr((stream, (call.graph.source, call.outputs) if seed is None else seed)).encode())
    bits = _mix(b.add(_mix(b.iota(call.graph, [product(shape)], 0, U32)), key))
    return b.reshape(b.mul(b.add(b.convert(b.apply(ew.SHIFT_RIGHT, bits, 9), F32), 0.5), 2.0**-23), shape)


def _typed(x: Node, like: Node | None, dtype: int) -> Node:
    return b.convert(x, dtype_of(dtype) if dtype else like.dtype if like else F32)


@operator("RandomUniform", "RandomUniformLike", limits=f"{_LIMITS}, so no comparison may decide by them")
def uniform(
    call: Call,
    like: Node | None = None,
    *,
    dtype: int = 0,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Ints = (),
) -> Node:
    return _typed(
        b.add(b.mul(_unit(call, like.shape if like else shape, seed, 0), high - low), low), like, dtype
    )


@operator("RandomNormal", "RandomNormalLike", limits=_LIMITS)
def normal(
    call: Call,
    like: Node | None = None,
    *,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Ints = (),
) -> Node:
    first, second = (_unit(call, like.shape if like else shape, seed, stream) for stream in (1, 2))
    standard = b.mul(ew.SQRT(b.mul(ew.LOG(first), -2)), ew.COS(b.mul(second, 2 * math.pi)))
    return _typed(b.add(b.mul(standard, scale), mean), like, dtype)
