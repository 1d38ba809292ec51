"""A kernel's parameters, and what to pass for them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from redkiln.codegen import language as k
from redkiln.codegen.language.builder import current
from redkiln.compiler.graph import Node
from redkiln.compiler.graph.ir import CONSTANT, INPUT
from redkiln.compiler.lowering.precision import Precision
from redkiln.compiler.lowering.storage import Buffers, Storage
from redkiln.core.dtypes import I32, I64, DType
from redkiln.core.symbolic import Dim, Shape, product
from redkiln.plan import Packing, Pointer
from redkiln.plan.model import Hazard, Undo, Watch


@dataclass
class Instance:
    """One use of a kernel. `nodes` are in the order of `reuse.describe`, which is the same for all its uses."""

    nodes: list[Node]
    stores: list[tuple[Node, Storage]]
    home: Mapping[Node, Storage]
    buffers: Buffers
    precision: Precision

    def source(self, number: int) -> Pointer:
        return self.home[self.nodes[number]].pointer

    def weight(self, number: int, stored: DType, packing: Packing, dtype: DType, count: Dim) -> Pointer:
        return Pointer(self.buffers.weight(self.nodes[number], stored, packing, dtype, count))

    def store(self, number: int) -> Pointer:
        return self.stores[number][1].pointer

    def workspace(self, number: int, kind: str, dtype: DType, count: Dim) -> Pointer:
        return Pointer(self.buffers.new(kind, "workspace", dtype, count))

    def undo(self, number: int, is_values: bool) -> Pointer:
        node, storage = self.stores[number]
        if node not in self.buffers.undo:
            count = product(node.inputs[-1].shape)
            places, values = (
                self.buffers.new("undo", node.source, kind, count) for kind in (I64, node.dtype)
            )
            self.buffers.undo[node] = Undo(storage.buffer, places, values, node.dtype.itemsize)
        return Pointer(self.buffers.undo[node].values if is_values else self.buffers.undo[node].places)

    def table(self) -> Pointer:
        return Pointer(self.buffers.table())

    def status(self) -> Pointer:
        return Pointer(self.buffers.status())

    def flag(self, number: int, hazard: Hazard) -> Pointer:
        nodes = () if hazard == "pole" else self.precision.to_widen(self.nodes[number])
        return self.buffers.flag(Watch(hazard, nodes))


class Recipe(NamedTuple):
    """How any use of a kernel finds an argument: a method of `Instance`, and what to ask it."""

    method: Callable[..., Pointer]
    details: tuple[Any, ...] = ()

    def pointer(self, use: Instance) -> Pointer:
        return self.method(use, *self.details)


class Arguments:
    """Adds a buffer parameter when a template first touches it."""

    def __init__(self, instance: Instance, small: bool, is_small: Callable[[Dim], bool]) -> None:
        """`small` says whether 32 bits reach all of each tensor, and `is_small` asks that of a count of bytes."""
        self._numbers = {node: number for number, node in enumerate(instance.nodes)}
        self._buffers, self.small, self._is_small = instance.buffers, small, is_small
        self.is_outgrown = False  # A workspace has more elements than a 32-bit index reaches.
        self._stores = instance.stores
        self._arrays: dict[Recipe, k.Array] = {}
        self.recipes: dict[int, Recipe] = {}  # by the parameter's place
        self.prefills: dict[int, float] = {}  # likewise

    def _array(
        self,
        name: str,
        recipe: Recipe,
        dtype: DType,
        alignment: int = 256,
        small: bool = True,
        constant: bool = False,
    ) -> k.Array:
        if recipe not in self._arrays:
            place = len(current().kernel.parameters)
            is_constant = constant or recipe.method in (Instance.weight, Instance.table)
            self.recipes[place] = recipe
            self._arrays[recipe] = k.buffer_parameter(
                f"{name}{place}", dtype, alignment, self.small and small, is_constant
            )
        return self._arrays[recipe]

    def source(self, node: Node, storage: Storage) -> k.Array:
        if node.op is CONSTANT:
            return self.weight(node, node.dtype, (), node.dtype, node.shape)
        if (node, storage) in self._stores:  # A tail reads what the kernel's other blocks have written.
            array = self.store(self._stores.index((node, storage)), storage)
            array.is_coherent = True
            return array
        if node.op is INPUT and storage in (places := [place for _, place in self._stores]):
            # The backends take two parameters to lie apart.
            return self.store(places.index(storage), storage)
        recipe = Recipe(Instance.source, (self._numbers[node],))
        return self._array("in", recipe, storage.dtype, storage.alignment, constant=storage.is_constant)

    def weight(self, node: Node, stored: DType, packing: Packing, dtype: DType, shape: Shape) -> k.Array:
        details = self._numbers[node], stored, packing, dtype, product(shape)
        return self._array("weight", Recipe(Instance.weight, details), dtype)

    def store(self, number: int, storage: Storage) -> k.Array:
        return self._array("out", Recipe(Instance.store, (number,)), storage.dtype, storage.alignment)

    def summed_store(self, number: int, storage: Storage) -> k.Array:
        """A store to which the kernel adds atomically, and which must therefore be prefilled with zeros."""
        if Recipe(Instance.store, (number,)) not in self._arrays:
            self.prefills[len(current().kernel.parameters)] = 0.0
        return self.store(number, storage)

    def workspace(self, dtype: DType, count: Dim, zeroed: bool) -> k.Array:
        details = len(self._arrays), "zeroed" if zeroed else "scratch", dtype, count
        small = self.small and self._is_small(count * dtype.itemsize)  # It can be larger than any tensor.
        self.is_outgrown |= self.small and not small and not self._is_small(count)
        return self._array("work", Recipe(Instance.workspace, details), dtype, small=small)

    def undo(self, number: int, dtype: DType) -> tuple[k.Array, k.Array]:
        """Where a store notes the places that it overwrites, and what they held."""
        return (
            self._array("places", Recipe(Instance.undo, (number, False)), I64, small=False),
            self._array("values", Recipe(Instance.undo, (number, True)), dtype),
        )

    def load_size(self, size: Dim) -> k.Value:
        place = self._buffers.size_table.setdefault(size, len(self._buffers.size_table))
        return self._array("sizes", Recipe(Instance.table), I64).load(place)

    def flag(self, node: Node, hazard: Hazard) -> k.Array:
        return self._array("flag", Recipe(Instance.flag, (self._numbers[node], hazard)), I32, alignment=4)

    def check(self, node: Node) -> tuple[k.Array, int]:
        """The status word, and the code that stands for this check's failure."""
        return self._array("status", Recipe(Instance.status), I32), self._buffers.code_for(
            node.attrs["message"]
        )
