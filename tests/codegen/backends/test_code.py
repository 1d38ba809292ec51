"""What the code for other machines looks like, read with LLVM's and NVIDIA's own tools."""

import dataclasses
import itertools
import re
from collections import Counter

import pytest
from codegen.backends.harness import build, disassemble, tool, trace

from redkiln.codegen import backends
from redkiln.codegen import language as k
from redkiln.codegen.backends.code_object import link_code_object
from redkiln.codegen.language.values import unary
from redkiln.core import dtypes
from redkiln.core.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, U64
from redkiln.core.targets import get_target, target_names
from redkiln.system import elf

AMD, NVIDIA, HOSTS = (
    [name for name in target_names() if get_target(name).kind == kind] for kind in ("amd", "nvidia", "cpu")
)


def everything(flags):
    """Each op whose instructions depend on the target."""
    target, i = k.target(), k.index(k.thread_id() + k.block_id(), 1 << 20)
    k.wait_for_predecessors()
    mask = flags[i]
    for dtype in (I8, F16, BF16, F32, F64, U64):
        x, y = k.buffer_parameter("x", dtype), k.buffer_parameter("y", dtype)
        y.store(4 * i, k.shuffle_xor(x.load(4 * i, 4, mask), 16 % target.wave_size), flags.load(2 * i, 4))
        y[i + 1] = k.buffer_parameter("wide", F64)[i] + k.shuffle(x.load(i, coherent=True), 0) * 3
        if dtype.itemsize >= 4:
            y.atomic("add", i, y.atomic("max", i, 1), mask)
        if dtype.name in target.dot_types:
            sums = k.buffer_parameter("sums", I32 if dtype == I8 else F32)
            sums[i] = k.dot(x.load(4 * i, 4), y.load(4 * i, 4), sums[i])
    real = k.buffer_parameter("real", F32)
    value = real[i] + k.ballot(mask).to(F32)
    for name in (
        "sqrt",
        "round",
        "floor",
        "fast_rcp",
        "fast_rsqrt",
        *("fast_exp2", "fast_log2") * target.is_gpu,
    ):
        value = unary(name, value) + 1.5
    real[i] = k.dot(value, value, value)
    real.prefetch(i, mask)
    for it in target.matrix:
        x, c = k.buffer_parameter("x", it.dtype), k.buffer_parameter("c", it.accumulator)
        c.store(
            16 * i, k.mma(it, x.load(16 * i, it.a_count), x.load(i, it.b_count), c.load(16 * i, it.c_count))
        )
    if target.async_copy:
        tiles = k.shared(F32, 1024)
        tiles.copy_async(4 * i + 4, real, 4 * i - 4, 4, mask)
        real.store(4 * i, tiles.load_matrix(4 * i, 4))
    for ordering in (
        k.commit_copies,
        k.wait_copies,
        k.barrier,
        k.fence,
        k.schedule_fence,
        k.release_successors,
    ):
        ordering()


def staged_copy(x, y, count):
    i, tile = k.index(k.thread_id(), 64), k.shared(F16, 512)
    for step in (0, 1):
        values = x.load(8 * i + 512 * step, 8, mask=k.thread_id() < count[0])
        k.barrier()
        tile.store(8 * i, values)
    k.barrier()
    y.store(8 * i + 64, tile.load(504 - 8 * i, 8), mask=k.thread_id() < count[0])


def ptx(body, target, arguments, **options):
    return build(body, target, arguments, 64, **options).code.decode()


@pytest.mark.parametrize("chip", AMD)
def test_every_amd_chip_has_what_the_table_says(chip):
    target = get_target(chip)
    source = backends.get_backend("llvm").source(trace(everything, chip, [BOOL], 64), target)
    assembly = backends.get_backend("llvm").assembly(source, target)
    matrix = re.findall(r"v_(?:mfma|wmma)\w+", assembly)
    assert len(set(matrix)) == len(target.matrix)
    assert len(re.findall(r"\tv_(?:dual_)?dot[24]", assembly)) == sum(
        dtypes.DType(name).itemsize for name in target.dot_types
    )
    assert f".wavefront_size: {target.wave_size}" in assembly
    assert f'.amdgcn_target "amdgcn-amd-amdhsa--{chip}"' in assembly  # for any xnack and sramecc
    assert ".amdhsa_code_object_version 5" in assembly
    assert ".amdhsa_float_denorm_mode_32 3" in assembly


@pytest.mark.parametrize("chip", NVIDIA)
def test_every_nvidia_chip_has_what_the_table_says(chip):
    target, text = get_target(chip), ptx(everything, chip, [BOOL])
    assert text.count("mma.sync") == len(target.matrix)
    assert ("cp.async.cg" in text, "ldmatrix" in text) == (target.async_copy, target.matrix_load)
    assert ("griddepcontrol.wait" in text) == target.pdl
    assert f".target {chip}" in text
    assert ".reqntid 64" in text


@pytest.mark.parametrize("host", HOSTS)
def test_host_code_calls_no_library(host):
    symbols = elf.read_symbols(elf.read_sections(build(everything, host, [BOOL]).code))
    assert [symbol.name for symbol in symbols[1:] if not symbol.section] == []


@pytest.mark.parametrize(("host", "register"), [("x86-64-v3", "ymm"), ("x86-64-v4", "zmm")])
def test_host_vectors_fill_the_widest_registers(host, register):
    kernel = trace(lambda x, y: y.store(0, x.load(0, 16) * x.load(16, 16) + 1), host, [F32, F32])
    backend, target = backends.get_backend("llvm"), get_target(host)
    assert re.search(rf"vfmadd\w+ps.*%{register}", backend.assembly(backend.source(kernel, target), target))


def test_masked_ptx_accesses_are_wide_predicated_and_have_immediate_offsets():
    binary = build(staged_copy, "sm_90", [F16, F16, I32], 64)
    text = binary.code.decode()
    assert re.search(r"@%p\d+ ld\.global\.nc\.v4\.b32 .*\+1024\]", text)
    assert re.search(r"@%p\d+ st\.global\.v4\.b32 .*\+128\]", text)
    assert re.search(r"st\.shared\.v\d\.b\d+\s+\[%r\d", text)  # a 32-bit address
    assert "bra" not in text
    assert (binary.dynamic_shared_bytes, binary.starts_early) == (1024, False)


def test_only_constants_are_read_early_or_through_the_read_only_cache():
    def body(x, y):
        weights, i = k.buffer_parameter("w", F64, constant=True), k.thread_id()
        weight = weights[i]
        k.wait_for_predecessors()
        y[i] = weight + x[i] + x.load(i + 1, mask=i > 3)

    binary = build(body, "sm_90", [F32, F32], 64)
    order = re.findall(r"ld\.global\S*|griddepcontrol\.wait", binary.code.decode())
    assert [word for word in order if "64" not in word] == ["griddepcontrol.wait", *["ld.global.b32"] * 2]
    assert "ld.global.nc.b64" in order
    assert binary.starts_early


@pytest.mark.ci
@pytest.mark.parametrize("chip", ["gfx900", "gfx942", "gfx1030", "gfx1100", "gfx1201"])
def test_masked_amd_accesses_are_wide_buffer_instructions_with_no_branch(chip):
    binary = build(staged_copy, chip, [F16, F16, I32], 64)
    counts = Counter(re.sub("dwordx4", "b128", line.split()[0]) for line in disassemble(binary))
    assert (counts["buffer_load_b128"], counts["buffer_store_b128"]) == (2, 1)
    assert not [name for name in counts if "branch" in name or name.startswith("global")]
    used = backends.resources(binary)
    assert (used["shared_bytes"], used["spills"], used["scratch_bytes"]) == (1024, 0, 0)
    notes = tool("llvm-readelf-22", "--notes", "-", given=binary.code)
    assert used["registers"] == int(re.search(r"\.vgpr_count: +(\d+)", notes)[1])


@pytest.mark.ci
@pytest.mark.parametrize("chip", ["gfx90a", "gfx1030", "gfx1100", "gfx1201"])
def test_a_barrier_waits_for_buffers_only_after_a_store_to_one(chip):
    def waits_before_barrier(store):
        def body(x, y):
            i, tile = k.thread_id(), k.shared(F32, 256)
            tile[i] = 1.0
            if store:
                y[i] = 2.0
            value = x[i]
            k.schedule_fence()
            k.barrier()
            k.schedule_fence()
            y[255 - i] = value + tile[255 - i]

        return "\n".join(disassemble(build(body, chip, [F32, F32], 256))).partition("s_barrier")[0]

    assert not re.search(r"vmcnt|vscnt|loadcnt|storecnt", waits_before_barrier(store=False))
    assert re.search(r"lgkmcnt\(0\)|dscnt 0x0", waits_before_barrier(store=False))
    if chip != "gfx90a":  # There, a block's accesses reach one cache in order.
        assert re.search(r"vscnt|storecnt", waits_before_barrier(store=True))


@pytest.mark.ci
@pytest.mark.parametrize("backend", ["llvm", "cpp"])
@pytest.mark.parametrize(
    "chip, in_cu_mode",
    [
        *((x, False) for x in ("gfx900", "gfx90a", "gfx942")),
        *itertools.product(("gfx1030", "gfx1100", "gfx1201"), (False, True)),
    ],
)
def test_one_threads_fence_publishes_the_stores_of_every_wave(chip, in_cu_mode, backend):
    """The sequences are those of the memory model in LLVM's AMDGPU guide. No emulator can tell them apart."""

    def body(parts, arrivals):
        if in_cu_mode:
            k.cu_mode()
        parts[k.thread_id()] = 1.0
        k.barrier()
        if k.thread_id() == 0:
            k.fence()
            arrivals.atomic("add", 0, 1)

    code = "\n".join(disassemble(build(k.function(body), chip, [F32, I32], 256, backend)))
    stored, after_barrier = code.partition("_store_")[2].partition("global_atomic")[0].split("s_barrier", 1)
    assert re.search(r"vmcnt\(0\)" if chip.startswith("gfx9") else r"vscnt null, 0x0|storecnt 0x0", stored)
    if chip == "gfx942":  # It has several L2 caches.
        assert re.search(r"(?s)buffer_wbl2 sc1.*vmcnt\(0\)", after_barrier)


@pytest.mark.ci
@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_wide_stores_on_cdna_have_no_scalar_offset(chip):
    """With one, LLVM 22 lets the next instruction overwrite the data before the chip has read it."""

    def body(x, y):
        at = k.index(k.thread_id(), 64) * 4
        value = x.load(at, 4)
        for row in range(4):
            y.store(at + 5000 * row, value := value * value)

    stores = [line for line in disassemble(build(body, chip, [F32, F32], 64)) if "store_dwordx4" in line]
    assert len(stores) == 4
    assert all(", 0 offen" in line for line in stores)


@pytest.mark.ci
@pytest.mark.parametrize("chip", ["gfx900", "gfx942", "gfx1100", "gfx1201"])
def test_our_linker_agrees_with_lld(chip, tmp_path):
    backend, target = backends.get_backend("llvm"), get_target(chip)
    source = backend.source(trace(staged_copy, chip, [F16, F16, I32], 64), target)
    (tmp_path / "k.s").write_text(backend.assembly(source, target))
    tool(
        "llvm-mc-22",
        "-triple=amdgcn-amd-amdhsa",
        f"-mcpu={chip}",
        "-filetype=obj",
        tmp_path / "k.s",
        "-o",
        tmp_path / "k.o",
    )
    tool("ld.lld-22", "-shared", tmp_path / "k.o", "-o", tmp_path / "k.so")

    def facts(code):
        """All that a loader uses, free of the addresses that each linker chose."""
        (tmp_path / "any.so").write_bytes(code)
        text = tool("llvm-readelf-22", "--wide", "--all", "--dyn-syms", tmp_path / "any.so")
        sections = {section.name: section for section in elf.read_sections(code)}
        symbols = {s.name: s for s in elf.read_symbols(list(sections.values())) if s.info >> 4}
        descriptor = sections[".rodata"].data
        entry = symbols["probe.kd"].value + int.from_bytes(descriptor[16:24], "little", signed=True)
        assert entry == symbols["probe"].value == sections[".text"].address
        assert entry % 256 == 0
        return {
            "header": re.findall(r"(?:OS/ABI|ABI Version|Type|Machine|Flags): +.*", text),
            "segments": re.findall(r"(LOAD|DYNAMIC|NOTE) +(?:0x\w+ +){5}([RWE ]{3})", text),
            "tags": set(re.findall(r"\((SYMTAB|SYMENT|STRTAB|STRSZ|HASH)\)", text)),
            "symbols": sorted(re.findall(r"(\d+) (FUNC|OBJECT) +GLOBAL (\w+) +\d+ (\S+)", text)),
            "content": (sections[".text"].data, sections[".note"].data, descriptor[:16], descriptor[24:]),
        }

    ours = facts(link_code_object((tmp_path / "k.o").read_bytes()))
    assert ours == facts((tmp_path / "k.so").read_bytes())
    assert len(ours["symbols"]) == 4  # the code and its descriptor, in both tables
    assert (
        tool(
            "llvm-readelf-22", "--hash-symbols", "-", given=build(staged_copy, chip, [F16, F16, I32], 64).code
        ).count("probe")
        == 2
    )


def test_a_chip_that_poses_as_a_larger_one_gets_only_the_registers_that_it_has():
    def body(x, y):
        values = [x.load(k.thread_id() * 4 + 4096 * i, 4) for i in range(40)]
        k.schedule_fence()
        y.store(k.thread_id() * 4, sum(values))

    large, kernel = get_target("gfx1100"), trace(body, "gfx1100", [F32, F32], 1024)
    posing = dataclasses.replace(large, registers_per_unit=get_target("gfx1103").registers_per_unit)
    own, limited = (backends.resources(*backends.compile_kernels([kernel], t)) for t in (large, posing))
    assert limited["registers"] <= 128 < own["registers"]
