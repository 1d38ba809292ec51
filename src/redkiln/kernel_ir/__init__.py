"""The kernel IR as plain data: typed SSA with structured control flow, as one lane sees it."""

from redkiln.kernel_ir.ops import OPS, buffer_access
from redkiln.kernel_ir.structure import Block, Kernel, Memory, Op, Parameter, Type
from redkiln.kernel_ir.text import from_bytes, to_bytes, to_text

__all__ = [
    "OPS", "Block", "Kernel", "Memory", "Op", "Parameter", "Type", "buffer_access", "from_bytes", "to_bytes",
    "to_text",
]  # fmt: skip
