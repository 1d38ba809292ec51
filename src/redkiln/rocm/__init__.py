"""MIOpen's settings, profiles and databases, for any program that uses ROCm."""

from redkiln.rocm.launch import apply, environment

__all__ = ["apply", "environment"]
