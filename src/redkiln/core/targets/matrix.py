"""Matrix instructions, and which lane holds which element of their operands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from redkiln.core.dtypes import BF16, F16, F32, I8, I32, DType

# (lane, element) -> a position in the operand. It works on numbers, arrays and index expressions.
Layout: TypeAlias = Callable[[Any, int], tuple[Any, Any]]


@dataclass(frozen=True)
class MatrixInstruction:
    """A whole wave computes c[m, n] += a[m, k] * b[n, k]. Each operand is a short vector in each lane.

    `a` gives (m, k), `b` gives (n, k), and `c` gives (m, n). Several lanes may hold the same element.
    """

    name: str
    dtype: DType
    accumulator: DType
    m: int
    n: int
    k: int
    a_count: int
    b_count: int
    c_count: int
    a: Layout = field(compare=False, repr=False)
    b: Layout = field(compare=False, repr=False)
    c: Layout = field(compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return matrix_instruction, (self.name,)

    @property
    def amd_intrinsic(self) -> str:
        """LLVM's name for it, after `amdgcn.`. Clang's builtin has the same parts."""
        shape = f"{'i32' if self.dtype == I8 else 'f32'}.{self.m}x{self.n}x{self.k}"
        kind = {F16: "f16", BF16: "bf16", F32: "f32", I8: "i8"}[self.dtype]
        if self.name.startswith("wmma"):
            return f"wmma.{shape}.{'iu8' if self.dtype == I8 else kind}"
        # Each generation that widened an instruction spelled it in a new way.
        if self.a_count * self.dtype.itemsize == 16 or (self.dtype, self.a_count) == (I8, 8):
            return f"mfma.{shape}.{kind}"
        return f"mfma.{shape}{kind}{'.1k' if (self.dtype, self.a_count) == (BF16, 4) else ''}"


_ALL: dict[str, MatrixInstruction] = {}


def matrix_instruction(name: str) -> MatrixInstruction:
    return _ALL[name]


def _define(family: str, dtype: DType, shape: tuple[int, int, int], *operands: Any) -> MatrixInstruction:
    name = f"{family}.{'x'.join(map(str, shape))}.{dtype}"
    _ALL[name] = MatrixInstruction(name, dtype, I32 if dtype == I8 else F32, *shape, *operands)
    return _ALL[name]


def _runs(size: int, count: int) -> Layout:
    """Each lane holds `count` neighbours along k; each further `size` lanes hold the next ones."""
    return lambda lane, e: (lane % size, count * (lane // size) + e)


def mfma(dtype: DType, size: int, k: int) -> MatrixInstruction:
    count, groups = size * k // 64, 64 // size

    def c(lane: Any, e: int) -> tuple[Any, Any]:
        return 4 * groups * (e // 4) + 4 * (lane // size) + e % 4, lane % size

    operand = _runs(size, count)
    return _define("mfma", dtype, (size, size, k), count, count, size * size // 64, operand, operand, c)


def wmma11(dtype: DType) -> MatrixInstruction:
    def operand(lane: Any, e: int) -> tuple[Any, Any]:
        return lane % 16, e  # Both halves of the wave must hold the same values.

    def c(lane: Any, e: int) -> tuple[Any, Any]:
        return 2 * e + lane // 16, lane % 16

    return _define("wmma11", dtype, (16, 16, 16), 16, 16, 8, operand, operand, c)


def wmma12(dtype: DType) -> MatrixInstruction:
    def c(lane: Any, e: int) -> tuple[Any, Any]:
        return 8 * (lane // 16) + e, lane % 16

    return _define("wmma12", dtype, (16, 16, 16), 8, 8, 8, _runs(16, 8), _runs(16, 8), c)


def mma(dtype: DType) -> MatrixInstruction:
    word = 4 // dtype.itemsize  # elements in one register

    def a(lane: Any, e: int) -> tuple[Any, Any]:
        return lane // 4 + 8 * (e // word % 2), word * (lane % 4 + 4 * (e // (2 * word))) + e % word

    def b(lane: Any, e: int) -> tuple[Any, Any]:
        return lane // 4, word * (lane % 4 + 4 * (e // word)) + e % word

    def c(lane: Any, e: int) -> tuple[Any, Any]:
        return lane // 4 + 8 * (e // 2), 2 * (lane % 4) + e % 2

    return _define("mma", dtype, (16, 8, 8 * word), 4 * word, 2 * word, 4, a, b, c)


def _both_sizes(dtype: DType, k: int) -> tuple[MatrixInstruction, ...]:
    return mfma(dtype, 16, k), mfma(dtype, 32, k // 2)


CDNA1 = (*_both_sizes(F16, 16), *_both_sizes(BF16, 8), *_both_sizes(F32, 4), *_both_sizes(I8, 16))
CDNA2 = (*_both_sizes(F16, 16), *_both_sizes(BF16, 16), *_both_sizes(F32, 4), *_both_sizes(I8, 16))
CDNA3 = (*_both_sizes(F16, 16), *_both_sizes(BF16, 16), *_both_sizes(F32, 4), *_both_sizes(I8, 32))
CDNA4 = (*_both_sizes(F16, 32), *_both_sizes(BF16, 32), *_both_sizes(F32, 4), *_both_sizes(I8, 64))
RDNA3 = tuple(map(wmma11, (F16, BF16, I8)))
RDNA4 = tuple(map(wmma12, (F16, BF16, I8)))
AMPERE = tuple(map(mma, (F16, BF16, I8)))
