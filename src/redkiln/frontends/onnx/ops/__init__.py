"""The operators, a file for each family. Each is a composition of the graph's primitives."""

from redkiln.frontends.onnx.ops import (  # noqa: F401  (each registers its operators)
    activations,
    arithmetic,
    casts,
    convolution,
    creation,
    gathering,
    linear,
    normalisation,
    pooling,
    reduction,
    resize,
    shapes,
    slicing,
)
from redkiln.frontends.onnx.registry import OPERATORS

__all__ = ["OPERATORS"]
