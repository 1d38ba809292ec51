"""Running plans."""

from redkiln.runtime.program.program import Program

__all__ = ["Program"]
