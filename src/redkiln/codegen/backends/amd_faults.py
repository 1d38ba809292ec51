"""The parts of LLVM's AMD backend that make wrong code up to version 22, and that a switch turns off."""

from redkiln.codegen.ir import Kernel
from redkiln.core.dtypes import I16, U16
from redkiln.core.targets import Target

# Features. With the first, sums of products of bytes become `v_dot4`, and lose what lies between a product
# and its sum. The dot products that we ask for belong to other features.
UNSIGNED_DOTS = "dot7-insts"
_TRUTH_TABLES = "bitop3-insts"  # It gets a wrong table or operand where an expression uses a value twice.

# Passes. The first folds a shuffle into a reversed subtraction or shift, whose other operand the chip shuffles.
_FOLDING_SHUFFLES = "amdgpu-dpp-combine"
# It takes a 16-bit arithmetic shift by 8 for a byte whose sign fills all 32 bits.
_SELECTING_BYTES = "amdgpu-sdwa-peephole"
PAIRING = "amdgpu-enable-vopd"  # see `dual_issue`


def faulty_features(target: Target) -> tuple[str, ...]:
    return UNSIGNED_DOTS, _TRUTH_TABLES, *target.isa.faulty_features


def pass_options(kernel: Kernel, pairs: bool) -> tuple[str, ...]:
    has_shorts = any(kind.dtype in (I16, U16) for kind in kernel.types)
    return f"-{_FOLDING_SHUFFLES}=0", f"-{_SELECTING_BYTES}={not has_shorts:d}", f"-{PAIRING}={pairs:d}"
