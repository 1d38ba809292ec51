"""Plans: everything that a run needs, as plain data."""

from redkiln.plan.bundle import Bundle, read_bundle
from redkiln.plan.model import (
    Binary,
    Buffer,
    If,
    Launch,
    Loop,
    Packing,
    Plan,
    Pointer,
    Port,
    ReadBack,
    Segment,
    Signature,
    Step,
    Tensor,
)

__all__ = [
    "Binary", "Buffer", "Bundle", "If", "Launch", "Loop", "Packing", "Plan", "Pointer", "Port", "ReadBack",
    "Segment", "Signature", "Step", "Tensor", "read_bundle",
]  # fmt: skip
