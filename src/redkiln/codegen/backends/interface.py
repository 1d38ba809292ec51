"""What every backend provides."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from redkiln.codegen.backends.workers import Workers
from redkiln.codegen.ir import Kernel
from redkiln.core.targets import Target


@dataclass(frozen=True)
class KernelText:
    """One kernel in a backend's language."""

    symbol: str
    text: str = field(repr=False)
    extension: str  # with its dot
    language: str
    format: str  # of the code that it compiles to: see `Binary`
    dynamic_shared_bytes: int = 0
    options: tuple[str, ...] = ()  # for the backend's compiler


class Backend(Protocol):
    name: str

    def version(self, target: Target) -> str:
        """Changes whenever the compiler behind it does. Cache keys hold it."""

    def source(self, kernel: Kernel, target: Target) -> KernelText: ...

    def compile(self, source: KernelText, target: Target, workers: Workers) -> bytes:
        """Called from several threads at once. The work itself belongs in `workers`."""

    def assembly(self, source: KernelText, target: Target) -> str: ...


def symbol_of(kernel: Kernel) -> str:
    """The kernel's name in a form that every assembler takes."""
    plain = "".join(c if c.isascii() and c.isalnum() else "_" for c in kernel.name)
    return plain if plain[:1].isalpha() else f"kernel_{plain}"
