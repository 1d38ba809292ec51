"""Eager operations. JAX lowers one anew for each shape, but all its shapes share a Program and so its plans."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, primitives

from redkiln.compiler.frontends.stablehlo.families import Family, family_of
from redkiln.compiler.frontends.stablehlo.reading import Module
from redkiln.compiler.graph import Graph
from redkiln.core import dtypes
from redkiln.core.symbolic import Dim
from redkiln.pjrt.memory import ArrayType, Device
from redkiln.pjrt.piece import PieceModel
from redkiln.plan import Port, Signature
from redkiln.runtime import Program

_programs: weakref.WeakValueDictionary[tuple[Device, str], Program] = weakref.WeakValueDictionary()


@functools.cache
def _library_names() -> set[str]:
    spaces = jax.numpy, jax.numpy.linalg, jax.lax, jax.nn, jax.random
    own = (x.name for x in (*vars(primitives).values(), *vars(jax.lax).values()) if isinstance(x, Primitive))
    return {*own, *(name for space in spaces for name in dir(space))}


def eager_model(module: Module) -> "FamilyModel | None":
    """PJRT does not say whose function it is, so the name decides. A user's gets kernels for its very sizes."""
    family = family_of(module) if module.name.removeprefix("jit_").strip("_") in _library_names() else None
    return FamilyModel(module, family) if family else None


class FamilyModel(PieceModel):
    """An extent that is a multiple of a unit comes as two axes. A size that no argument has gets an empty input."""

    def __init__(self, module: Module, family: Family) -> None:
        main = module.function(module.entry)
        super().__init__(module, main, module.result_types(), f"pjrt-{family.digest}", {})
        self._family, self._labels = family, {size: f"s{number}" for number, size in enumerate(family.sizes)}
        shapes = [kind.shape for kind in main.types]
        carried = [size for size in family.sizes if not any(size in shape for shape in shapes)]
        self._inputs: list[Port] = []
        self.fed = []
        for kind in (*self.arguments, *(ArrayType(dtypes.U8, (0, size)) for size in carried)):
            axes = [axis for extent in kind.shape for axis in self._axes(extent)]
            axes += [(2, 2)] * (kind.dtype.kind == "c")
            self._inputs.append(
                Port(f"arg{len(self.fed)}", kind.stored.dtype, tuple(label for label, _ in axes))
            )
            self.fed.append(ArrayType(kind.stored.dtype, tuple(extent for _, extent in axes)))

    def _axes(self, extent: int) -> list[tuple[int | str, int]]:
        """Each as the signature has it, and as this module does."""
        unit = self._family.unit(extent)
        first = self._labels.get(extent, extent), extent // unit
        return [first] if unit == 1 else [first, (unit, unit)]

    @property
    def signature(self) -> Signature:
        outputs = (
            Port(f"result{number}", kind.stored.dtype, None) for number, kind in enumerate(self.results)
        )
        return Signature(tuple(self._inputs), tuple(outputs))

    def build(self, graph: Graph, values: Mapping[str, np.ndarray]) -> None:
        sizes: dict[Any, Dim] = {}
        for port in self._inputs:
            sizes.update(zip(port.shape or (), graph.inputs[port.name].shape, strict=True))
        functions = self._family.functions(lambda size: self._family.unit(size) * sizes[self._labels[size]])
        self._import(graph, functions.__getitem__, functions[self._module.entry])

    def compile(self, device: Device, options: Mapping[str, Any]) -> Program:
        program = _programs.get((device, self.digest)) or super().compile(device, options)
        return _programs.setdefault((device, self.digest), program)
