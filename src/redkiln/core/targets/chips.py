"""The table of chips."""

from dataclasses import replace
from typing import Any

from redkiln.core.targets import matrix
from redkiln.core.targets.target import AmdIsa, Rates, Target

KB = 1024
_DOTS = frozenset({"float16", "int8"})


_GFX9 = AmdIsa(barrier_passes_stores=True)
_GFX10 = AmdIsa(0x31016000, row_xor=True)
# LLVM 22 leaves halves of registers unused here. Later versions use them, so turn that off for those.
_GFX12 = AmdIsa(0x31004000, row_xor=True, mixed_sign_dot=True)
# LLVM 22 is the first to use halves of registers, which gave AMD's Triton team wrong results on real cards.
_GFX11 = _GFX12._replace(pair_hazard=True, faulty_features=("real-true16",))
_FIRST_GFX11 = _GFX11._replace(start_hazard=True)
_CDNA = _GFX9._replace(wide_store_hazard=True)
# `v_pk_fma_f32` sometimes drops a term where it spreads an operand's high half, as AMD's rocMLIR team found.
_GFX950 = _CDNA._replace(faulty_features=("packed-fp32-ops",))

_AMD: dict[str, Any] = {
    "shared_bytes": 64 * KB,
    "shared_bytes_per_unit": 64 * KB,
    "shared_swizzle": True,
    "schedule_fences": True,
    "ordered_loads": True,
    "channel_period": 2 * KB,
}
_RDNA = {"wave_size": 32, "wgp": True}
_WMMA = {**_RDNA, "dual_issue": True, "dot_types": _DOTS | {"bfloat16"}, "register_granule": 16}
_FAMILIES: dict[str, dict[str, Any]] = {
    "vega": {"wave_size": 64, "isa": _GFX9, "register_granule": 4},
    "cdna": {
        "wave_size": 64,
        "isa": _CDNA,
        "registers": 512,  # Half of them only for matrix instructions, loads and stores.
        "registers_per_unit": 128 * KB,
        "dot_types": _DOTS,
        "ping_pong": True,
    },
    "rdna1": {**_RDNA, "isa": _GFX10},
    "rdna2": {**_RDNA, "isa": _GFX10, "dot_types": _DOTS, "register_granule": 16},
    "rdna3": {**_WMMA, "isa": _GFX11, "matrix": matrix.RDNA3},
    "rdna4": {**_WMMA, "isa": _GFX12, "matrix": matrix.RDNA4},
}
_LARGE_FILE = {"registers_per_unit": 96 * KB, "register_granule": 24}
_TWO_FILES = {"registers": 256, "registers_per_unit": 64 * KB, "register_granule": 4, "separate_sums": True}
_CHIPLETS = {"chiplets": 8, "channel_period": 512}
_LARGE_LDS = {"shared_bytes": 160 * KB, "shared_bytes_per_unit": 160 * KB, "shared_read_bytes": 256}


def _amd(chip: str, family: str, units: int, rates: Rates, **others: Any) -> Target:
    facts = _AMD | _FAMILIES[family] | others
    return Target(f"gfx{chip}", "amd", f"gfx{chip}", family, units, rates=rates, **facts)


def _nvidia(version: int, units: int, shared: int) -> Target:
    ampere = version >= 80
    return Target(
        f"sm_{version}",
        "nvidia",
        f"sm_{version}",
        "nvidia",
        units,
        wave_size=32,
        shared_bytes=shared * KB,
        shared_bytes_per_unit=shared * KB,
        registers=255,
        matrix=matrix.AMPERE if ampere else (),
        dot_types=frozenset({"int8"}),
        async_copy=ampere,
        matrix_load=ampere,
        wgmma=version == 90,
        pdl=version >= 90,
        overlaps=True,
        ptx_version={90: 80, 100: 86, 103: 88, 120: 87, 121: 88}.get(version, 78),
    )


def portable(target: Target) -> Target:
    """An NVIDIA target cut down to what a Radeon has, so that what is measured on it carries over."""
    name, shared = f"{target.name}:portable", min(target.shared_bytes, 64 * KB)
    return replace(
        target, name=name, shared_bytes=shared, async_copy=False, wgmma=False, pdl=False, overlaps=False
    )


def _cpu(name: str, vector_bytes: int, registers: int, **others: Any) -> Target:
    processor, family = ("generic", name) if name == "aarch64" else (name, "x86_64")
    return Target(name, "cpu", processor, family, 8, vector_bytes=vector_bytes, registers=registers, **others)


CHIPS = [
    _amd("900", "vega", 64, Rates(1500, 3.0, 400, 4, 1500, 64, 64, 64)),
    _amd("902", "vega", 11, Rates(1300, 3.0, 40, 1, 300, 64, 64, 64)),
    _amd("904", "vega", 20, Rates(1300, 3.0, 160, 1, 600, 64, 64, 64)),
    _amd("909", "vega", 3, Rates(1100, 3.0, 30, 1, 150, 64, 64, 64)),
    _amd("90c", "vega", 8, Rates(1900, 3.0, 45, 1, 400, 64, 64, 64)),
    _amd("906", "vega", 60, Rates(1700, 3.0, 830, 4, 1700, 256, 128, 64), dot_types=_DOTS),
    _amd("908", "cdna", 120, Rates(1500, 2.05, 969, 8, 2680, 512, 512, 128), matrix=matrix.CDNA1, **_TWO_FILES),
    _amd("90a", "cdna", 104, Rates(1700, 2.05, 1412, 8, 5100, 512, 512, 128), matrix=matrix.CDNA2),
    _amd("942", "cdna", 304, Rates(2100, 4.5, 4199, 256, 7310, 2048, 1024, 128), matrix=matrix.CDNA3, **_CHIPLETS),
    _amd("950", "cdna", 256, Rates(2400, 4.5, 6000, 256, 8530, 4096, 2048, 128), matrix=matrix.CDNA4, **_CHIPLETS,
         **_LARGE_LDS, isa=_GFX950),
    _amd("1010", "rdna1", 40, Rates(1900, 3.15, 400, 4, 1900, 64, 64, 64)),
    _amd("1011", "rdna1", 40, Rates(1600, 3.15, 400, 4, 1600, 256, 128, 64), dot_types=_DOTS),
    _amd("1012", "rdna1", 22, Rates(1800, 3.15, 200, 2, 900, 256, 128, 64), dot_types=_DOTS),
    _amd("1013", "rdna1", 24, Rates(2000, 3.15, 400, 4, 1200, 64, 64, 64)),
    _amd("1030", "rdna2", 72, Rates(2250, 3.15, 508, 128, 1920, 256, 128, 64)),
    _amd("1031", "rdna2", 40, Rates(2500, 3.15, 380, 96, 1400, 256, 128, 64)),
    _amd("1032", "rdna2", 28, Rates(2500, 3.15, 220, 32, 900, 256, 128, 64)),
    _amd("1033", "rdna2", 8, Rates(1600, 3.15, 70, 1, 400, 256, 128, 64)),
    _amd("1034", "rdna2", 16, Rates(2700, 3.15, 140, 16, 450, 256, 128, 64)),
    _amd("1035", "rdna2", 12, Rates(2200, 3.15, 70, 2, 600, 256, 128, 64)),
    _amd("1036", "rdna2", 2, Rates(2200, 3.15, 60, 0, 60, 256, 128, 64)),
    _amd("1100", "rdna3", 96, Rates(2500, 2.82, 732, 96, 4240, 256, 256, 128), **_LARGE_FILE, isa=_FIRST_GFX11),
    _amd("1101", "rdna3", 60, Rates(2400, 2.82, 480, 64, 2700, 256, 256, 128), **_LARGE_FILE),
    _amd("1151", "rdna3", 40, Rates(2800, 1.75, 215, 32, 1130, 256, 256, 128), **_LARGE_FILE),
    _amd("1102", "rdna3", 32, Rates(2650, 2.82, 250, 32, 1400, 256, 256, 128), isa=_FIRST_GFX11),
    _amd("1103", "rdna3", 12, Rates(2700, 1.75, 75, 2, 1000, 256, 256, 128)),
    _amd("1150", "rdna3", 16, Rates(2900, 1.75, 77, 2, 1497, 256, 256, 128)),
    _amd("1152", "rdna3", 8, Rates(2900, 1.75, 96, 1, 849, 256, 256, 128)),
    _amd("1153", "rdna3", 4, Rates(2800, 1.75, 66, 0, 66, 256, 256, 128)),
    _amd("1200", "rdna4", 32, Rates(3130, 2.15, 280, 32, 1770, 1024, 512, 128), **_LARGE_FILE),
    _amd("1201", "rdna4", 64, Rates(2970, 2.15, 464, 64, 2940, 1024, 512, 128), **_LARGE_FILE),
    _nvidia(61, 20, 48),
    _nvidia(70, 80, 96),
    _nvidia(75, 40, 64),
    _nvidia(80, 108, 163),
    _nvidia(86, 68, 99),
    _nvidia(87, 16, 163),
    _nvidia(89, 76, 99),
    _nvidia(90, 132, 227),
    _nvidia(100, 148, 227),
    _nvidia(103, 160, 227),
    _nvidia(120, 84, 99),
    _nvidia(121, 48, 99),
    _cpu("x86-64-v2", 16, 16, half_conversions=False),
    _cpu("x86-64-v3", 32, 16, masked_load_bytes=4),
    _cpu("x86-64-v4", 64, 32, masked_load_bytes=1, masked_stores=True),
    _cpu("aarch64", 16, 32),
]  # fmt: skip
