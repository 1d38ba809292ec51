"""What the rest of the program may know about a chip."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from redkiln.core.targets.matrix import MatrixInstruction


class AmdIsa(NamedTuple):
    """Where the generations of AMD's instruction set differ."""

    buffer_format: int = 0x00020000  # word 3 of a descriptor: 32-bit data, range-checked on the plain offset
    row_xor: bool = False  # DPP's row_xmask, and permlanex16
    mixed_sign_dot: bool = False  # which replaces the signed one
    barrier_passes_stores: bool = False  # A wave passes a barrier with its stores under way.
    wide_store_hazard: bool = False  # The next instruction must not overwrite what a wide store reads.
    pair_hazard: bool = False  # Some paired instructions (VOPD) do not wait for an operand.
    start_hazard: bool = False  # A wave must start with at least 16 scalar registers set.
    faulty_features: tuple[str, ...] = ()  # LLVM's names for what must not be used


class Rates(NamedTuple):
    """How fast a typical card with the chip is: as others have measured it, or else its nominal figures."""

    megahertz: int
    launch_us: float  # for each kernel of a chain in a graph
    memory_gbs: int
    last_cache_mb: int  # the Infinity Cache, or L2 where there is none
    last_cache_gbs: int
    # Multiply-adds of one compute unit in one cycle, at its peak:
    int8: int
    fp16: int
    fp32: int


@dataclass(frozen=True)
class Target:
    name: str
    kind: Literal["amd", "nvidia", "cpu"]
    processor: str  # LLVM's name for it
    family: str
    compute_units: int  # of a typical product: only the cost model uses it
    wave_size: int = 1
    shared_bytes: int = 0  # the most that one block may use
    shared_bytes_per_unit: int = 0  # what the blocks on one compute unit share
    shared_read_bytes: int = 128  # what its banks give in one cycle
    shared_swizzle: bool = (
        False  # Its lanes are so grouped that only a swizzle spreads a column over the banks.
    )
    registers: int = 256  # the most for one lane; on a CPU, the number of vector registers
    registers_per_unit: int = 65536  # 32-bit registers, over all the lanes on one compute unit
    separate_sums: bool = False  # Those of matrix instructions lie in a second file as large.
    register_granule: int = 8  # A lane is given a multiple of this.
    vector_bytes: int = 16  # the widest load of one lane
    matrix: tuple[MatrixInstruction, ...] = ()
    dot_types: frozenset[str] = frozenset()  # types with a dot product of 32 bits' worth of elements
    async_copy: bool = False  # from a buffer straight to shared memory
    matrix_load: bool = False  # 8x8 tiles from shared memory, plain or transposed
    wgmma: bool = False  # A warpgroup of four waves multiplies tiles straight from shared memory.
    pdl: bool = False  # programmatic dependent launch: a kernel may start before its predecessor ends
    overlaps: bool = False  # Independent launches run side by side. Elsewhere a model is a chain.
    ordered_loads: bool = False  # Loads arrive in order, and a wave can wait for just the oldest.
    wgp: bool = False  # Compute units are paired into workgroup processors, which a block may span.
    dual_issue: bool = False  # Two FMAs on different banks of registers are one instruction (VOPD).
    ping_pong: bool = False  # Two waves on a SIMD can take turns at memory and at its matrix unit.
    schedule_fences: bool = False  # They hold in the machine code, which no second compiler reorders.
    chiplets: int = 1  # Each has its own L2, and blocks are dealt to them in turn.
    channel_period: int = 0  # Rows that lie a multiple of these bytes apart queue for a few cache channels.
    half_conversions: bool = True  # instructions between fp16 and fp32
    masked_load_bytes: int = 0  # the narrowest element that a CPU loads under a mask; 0 if none
    masked_stores: bool = False  # They are quick. AVX2 has some, but AMD's take 40 micro-operations.
    ptx_version: int = 0  # ten times the version of PTX to write
    isa: AmdIsa = AmdIsa()  # noqa: RUF009  It is immutable.
    rates: Rates | None = None  # Without them, cost models use constants fitted to our own timings.
    simulated: bool = False

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"
