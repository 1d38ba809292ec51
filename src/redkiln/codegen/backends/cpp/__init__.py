"""The C++ backend: kernel IR becomes HIP C++ for hipRTC, or CUDA C++ for NVRTC."""

from __future__ import annotations

from pathlib import Path

from redkiln.codegen.backends.cpp.emitter import emit_file, hip_options
from redkiln.codegen.backends.cpp.libraries import (
    HIPRTC,
    NVRTC,
    Compiler,
    companions,
    find,
    find_disassembler,
)
from redkiln.codegen.backends.interface import Backend, KernelText, symbol_of
from redkiln.codegen.backends.workers import Workers
from redkiln.codegen.ir import Kernel, require_support
from redkiln.core.targets import Target
from redkiln.errors import CompileError
from redkiln.system import elf

_HANDLER = Path(__file__).with_name("handler.py")


def _compiler(target: Target) -> Compiler:
    if not target.is_gpu:
        raise CompileError(
            f"the cpp backend builds for GPUs only, not for {target.name}. Use the llvm backend."
        )
    return HIPRTC if target.kind == "amd" else NVRTC


class _Cpp:
    name = "cpp"

    def version(self, target: Target) -> str:
        if target.simulated:
            return "none"  # The simulator runs the kernel IR itself.
        # hiprtcVersion gives the same answer in every release, so the file has to tell them apart.
        library = find(_compiler(target))
        return f"{library.name}, {library.stat().st_size} bytes"

    def source(self, kernel: Kernel, target: Target) -> KernelText:
        symbol = f"{symbol_of(kernel).strip('_')}_kernel"  # The plain name may be a keyword, or HIP's.
        compiler = _compiler(target)
        require_support(kernel, target)
        text = emit_file(kernel, symbol, target)
        if compiler is HIPRTC:
            return KernelText(symbol, text, ".hip", "HIP C++", "hsaco", options=hip_options(kernel, target))
        return KernelText(symbol, text, ".cu", "CUDA C++", "cubin", kernel.shared_bytes)

    def compile(self, source: KernelText, target: Target, workers: Workers) -> bytes:
        return _run(source, target, workers, "Code" if target.kind == "amd" else "CUBIN")

    def assembly(self, source: KernelText, target: Target) -> str:
        with Workers() as workers:
            if target.kind == "nvidia":
                return _run(source, target, workers, "PTX").rstrip(b"\0").decode()
            sections = elf.read_sections(self.compile(source, target, workers))
            code = next(section.data for section in sections if section.name == ".text")
            request = {"libraries": [find_disassembler()], "processor": target.processor, "code": code}
            return workers.run(_HANDLER, request, [str(find(HIPRTC).parent)]).decode()


def _run(source: KernelText, target: Target, workers: Workers, product: str) -> bytes:
    compiler = _compiler(target)
    library = find(compiler)
    options = ["-std=c++17", f"--gpu-architecture={target.processor}"]
    if compiler is HIPRTC:
        options = ["-std=c++17", f"--offload-arch={target.processor}", "-O3", "-fwrapv", *source.options]
    request = {
        "libraries": [str(library), *companions(library)],
        "prefix": compiler.prefix,
        "options": options,
        "product": product,
    }
    try:
        # Naming the folder gives each installation workers of its own.
        return workers.run(_HANDLER, request | {"text": source.text}, [str(library.parent)])
    except CompileError as error:
        raise CompileError(
            f"{error}\nThe compiler was {compiler.title} ({library}). If it is older than {target.processor}, "
            "install a newer one. The llvm backend does not need it."
        ) from None


BACKEND: Backend = _Cpp()
