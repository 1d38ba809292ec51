"""Choosing kernels' configs by measurement, and keeping the choices."""

from redkiln.tuning.options import Tuning

__all__ = ["Tuning"]
