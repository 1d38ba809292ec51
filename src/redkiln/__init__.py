"""Compile ONNX models into fused kernels for AMD GPUs, NVIDIA GPUs and the CPU."""

from redkiln.errors import Error
from redkiln.version import __version__

__all__ = ["Error", "__version__"]
