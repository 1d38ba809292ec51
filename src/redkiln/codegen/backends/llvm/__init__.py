"""The LLVM backend: kernel IR becomes LLVM IR as text, which llvmlite compiles in worker processes."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import llvmlite

from redkiln.codegen.backends.amd_faults import PAIRING
from redkiln.codegen.backends.code_object import link_code_object
from redkiln.codegen.backends.dual_issue import CannotSplit, split_unsafe_pairs
from redkiln.codegen.backends.interface import Backend, KernelText, symbol_of
from redkiln.codegen.backends.llvm.amdgcn import Amdgcn
from redkiln.codegen.backends.llvm.dialect import Dialect
from redkiln.codegen.backends.llvm.emitter import emit_module
from redkiln.codegen.backends.llvm.host import Host
from redkiln.codegen.backends.llvm.nvptx import Nvptx
from redkiln.codegen.backends.llvm.ptx_stores import narrow_stores
from redkiln.codegen.backends.workers import Workers
from redkiln.codegen.ir import Kernel, require_support
from redkiln.core.targets import Target

_DIALECTS: dict[str, type[Dialect]] = {"amd": Amdgcn, "nvidia": Nvptx, "cpu": Host}
_HANDLER = Path(__file__).with_name("handler.py")
_UNSPLIT = "; In the code object, the v_dual pairs that this chip may get wrong are two instructions each.\n"


class _Llvm:
    name = "llvm"

    def version(self, target: Target) -> str:
        return f"llvmlite {llvmlite.__version__}"

    def source(self, kernel: Kernel, target: Target) -> KernelText:
        require_support(kernel, target)
        dialect = _DIALECTS[target.kind](kernel, target)
        dynamic = kernel.shared_bytes if dialect.has_dynamic_shared else 0
        text = emit_module(dialect)
        return KernelText(
            symbol_of(kernel), text, ".ll", "LLVM IR", dialect.format, dynamic, dialect.options()
        )

    def compile(self, source: KernelText, target: Target, workers: Workers) -> bytes:
        code = _run(source, target, workers, assembly=source.format == "ptx")
        if source.format != "hsaco":
            return code
        try:
            return link_code_object(code, split_unsafe_pairs if target.isa.pair_hazard else None)
        except CannotSplit:
            unpaired = replace(source, options=(*source.options, f"-{PAIRING}=0"))
            return link_code_object(_run(unpaired, target, workers, assembly=False))

    def assembly(self, source: KernelText, target: Target) -> str:
        with Workers() as workers:
            return _UNSPLIT * target.isa.pair_hazard + _run(source, target, workers, assembly=True).decode()


def _run(source: KernelText, target: Target, workers: Workers, assembly: bool) -> bytes:
    machine = _DIALECTS[target.kind].machine(target)
    request = {"text": source.text, "machine": machine, "options": source.options, "assembly": assembly}
    code = workers.run(_HANDLER, request, [str(Path(llvmlite.__file__).parents[1])])
    return narrow_stores(code.decode()).encode() if source.format == "ptx" else code


BACKEND: Backend = _Llvm()
