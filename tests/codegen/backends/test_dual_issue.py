"""Splitting RDNA 3's pairs, judged by LLVM's assembler and disassembler."""

import itertools
import re

import pytest
from codegen.backends.harness import build, disassemble, tool
from codegen.backends.test_code import everything

from redkiln.codegen import language as k
from redkiln.codegen.backends import dual_issue, llvm
from redkiln.codegen.backends.dual_issue import CannotSplit, split_unsafe_pairs
from redkiln.core.dtypes import BOOL, F32
from redkiln.system import elf

SECOND_ONLY = ["add_nc_u32", "lshlrev_b32", "and_b32"]
EITHER = [
    *(f"{name}_f32" for name in ("fmac", "fmaak", "fmamk", "mul", "add", "sub", "subrev", "max", "min")),
    *("mul_dx9_zero_f32", "mov_b32", "cndmask_b32", "dot2acc_f32_f16"),
]


@pytest.fixture
def assemble(tmp_path):
    def assemble(*lines):
        options = "-triple=amdgcn-amd-amdhsa", "-mcpu=gfx1150", "-filetype=obj", "-o", tmp_path / "k.o"
        tool("llvm-mc-22", *options, given="\n".join(lines).encode())
        return text_of((tmp_path / "k.o").read_bytes())

    return assemble


def text_of(code):
    return next(section.data for section in elf.read_sections(code) if section.name == ".text")


def half(name, result, first, second):
    operands = {
        "mov_b32": first,
        "fmaak_f32": f"{first}, {second}, 0x1234",
        "fmamk_f32": f"{first}, 0x1234, {second}",
    }
    return f"{name} {result}, {operands.get(name, f'{first}, {second}')}"


def paired(x, y):
    return f"v_dual_{x} :: v_dual_{y}"


def test_every_opcode_becomes_what_the_assembler_makes_of_it_alone(assemble):
    pairs = [
        (half(x, f"v{200 + odd}", "v1", "v130"), half(y, f"v{141 - odd}", "v255", "v7"))
        for x, y, odd in itertools.product(EITHER, EITHER + SECOND_ONLY, (0, 1))
        if "fmamk_f32" not in (x, y)
    ]
    pairs += [(half("fmamk_f32", "v8", "v1", "v2"), half("fmamk_f32", "v9", "v3", "v5"))]
    pairs += [
        (f"mul_f32 v8, {x}, v2", f"add_f32 v9, {y}, v4") for x in ("s3", "0x77") for y in ("1.0", "0x77")
    ]
    alone = [f"v_{one}" for pair in pairs for one in pair]
    assert split_unsafe_pairs(assemble(*itertools.starmap(paired, pairs))) == assemble(*alone)


def test_safe_pairs_stay(assemble):
    code = assemble(
        paired("fmac_f32 v8, v1, v2", "fmac_f32 v9, v4, v7"),
        paired("mul_f32 v8, s2, v2", "mul_f32 v9, s4, v7"),
        paired("mov_b32 v8, v9", "add_f32 v9, v4, v6"),
    )
    assert split_unsafe_pairs(code) == code


def test_a_half_reads_what_was_there_before_the_pair(assemble):
    x, y = "mul_f32 v8, v1, v2", "add_nc_u32 v9, v8, v7"
    assert split_unsafe_pairs(assemble(paired(x, y))) == assemble(f"v_{y}", f"v_{x}")
    with pytest.raises(CannotSplit):
        split_unsafe_pairs(assemble(paired("mov_b32 v8, v9", "mov_b32 v9, v8")))


@pytest.mark.parametrize("shuffle", ["v_mov_b32_dpp v1, v0 row_xmask:1", "v_permlanex16_b32 v1, v0, s0, s1"])
def test_no_pair_follows_a_shuffle_closely(assemble, shuffle):
    x, y = "add_f32 v8, v1, v2", "fmac_f32 v9, v4, v7"
    rest = [*["s_nop 0"] * 8, paired(x, y)]
    assert split_unsafe_pairs(assemble(shuffle, paired(x, y), *rest)) == assemble(
        shuffle, f"v_{x}", f"v_{y}", *rest
    )


def test_branches_follow_code_that_grows(assemble):
    x, y = "mul_f32 v8, 0x1234, v2", "mul_f32 v9, 0x1234, v4"

    def around(*middle):
        return assemble("s_cbranch_execz end", "again:", *middle, "s_cbranch_scc1 again", "end:", "s_endpgm")

    assert split_unsafe_pairs(around(paired(x, y))) == around(f"v_{x}", f"v_{y}")
    for far in (around(".rept 9000", paired(x, y), ".endr"), assemble("s_getpc_b64 s[0:1]")):
        with pytest.raises(CannotSplit):
            split_unsafe_pairs(far)


def test_a_constant_that_looks_like_a_pair_is_left_alone(assemble):
    pair = "0xc8c60501"
    lines = [
        *(f"{start} {pair}" for start in ("s_mov_b32 s0,", "s_add_i32 s0, s1,", "s_cmp_eq_u32 s0,")),
        *(f"{start} {pair}" for start in ("s_fmaak_f32 s0, s1, s2,", "s_setreg_imm32_b32 hwreg(1),")),
        *(
            f"{start} {pair}"
            for start in ("v_mov_b32 v0,", "v_fmaak_f32 v0, v1, v2,", "v_fma_f32 v0, v1, v2,")
        ),
        f"s_fmamk_f32 s0, s1, {pair}, s2",
        f"v_cmp_eq_u32 vcc_lo, {pair}, v0",
        f"v_dot2_f32_f16 v0, v1, v2, {pair}",
        "v_fmaak_f16 v0, v1, v2, 0x1234",
        "v_mov_b32_dpp v1, v0 dpp8:[7,6,5,4,3,2,1,0]",
        "v_fma_f32_e64_dpp v0, v1, v2, v3 row_xmask:1",
        "s_movk_i32 s0, 0xffff",
        "s_waitcnt 0xffff",
        "ds_load_b32 v200, v255",
    ]
    assert len(list(dual_issue.instructions(code := assemble(*lines)))) == len(lines)
    assert split_unsafe_pairs(code) == code


def test_the_decoder_agrees_with_the_disassembler():
    binary = build(everything, "gfx1150", [BOOL], 64)
    assert len(list(dual_issue.instructions(text_of(binary.code)))) == len(disassemble(binary))


def unsafe_and_all_pairs(chip, backend="llvm"):
    def body(x, y):
        at = k.index(k.thread_id(), 64) * 16
        y.store(at, k.math.erf(x.load(at, 16), fast=True))

    def is_unsafe(line):
        x, y = (part.split(", ")[1:] for part in re.sub(r"(fmamk\S+ \S+ \S+) \S+", r"\1", line).split(" :: "))
        return any(
            a[0] == b[0] == "v" and int(a[1:]) % 2 == int(b[1:]) % 2 for a, b in zip(x, y, strict=False)
        )

    pairs = [line for line in disassemble(build(body, chip, [F32, F32], 64, backend)) if "::" in line]
    return sum(map(is_unsafe, pairs)), len(pairs)


@pytest.mark.parametrize("chip", ["gfx1100", "gfx1151", "gfx1201"])
def test_only_rdna_4_keeps_pairs_of_one_parity(chip):
    unsafe, pairs = unsafe_and_all_pairs(chip)
    assert pairs and bool(unsafe) == (chip == "gfx1201")


def test_a_kernel_that_cannot_be_split_has_no_pairs(monkeypatch):
    def refuse(code):
        raise CannotSplit

    with monkeypatch.context() as patch:
        patch.setattr(llvm, "split_unsafe_pairs", refuse)
        assert unsafe_and_all_pairs("gfx1100") == (0, 0)
    assert unsafe_and_all_pairs("gfx1100")[1]


@pytest.mark.ci
def test_neither_has_one_from_cpp():
    assert unsafe_and_all_pairs("gfx1100", "cpp") == (0, 0)
