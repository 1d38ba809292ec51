"""Where each stored tensor lies: a buffer, an offset and strides."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from redkiln.compiler.graph import Graph, Node
from redkiln.compiler.graph.ir import CONSTANT
from redkiln.compiler.graph.ops.custom import CUSTOM
from redkiln.compiler.graph.ops.views import CONCAT
from redkiln.compiler.lowering.fusion import Fusion
from redkiln.compiler.lowering.groups import Group, is_read_in_place
from redkiln.compiler.lowering.layout import Layouts, order_of
from redkiln.compiler.lowering.overwriting import target_of
from redkiln.compiler.lowering.precision import Precision
from redkiln.core import symbolic
from redkiln.core.dtypes import I64, DType
from redkiln.core.symbolic import Dim, Shape
from redkiln.plan import Buffer, Packing, Pointer, Tensor
from redkiln.plan.model import SIZE_TABLE, Undo, Watch
from redkiln.plan.packing import in_row_order


@dataclass(frozen=True)
class Storage:
    buffer: int
    dtype: DType
    strides: Shape
    order: tuple[int, ...]  # the axes, from the outermost to the innermost
    offset: Dim = 0  # elements, like the strides
    is_constant: bool = False  # A kernel may then read it before the previous one has ended.

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.buffer, self.offset * self.dtype.itemsize)

    @property
    def alignment(self) -> int:
        return int(np.gcd(256, symbolic.alignment(self.pointer.offset)))

    def position(self, index: Shape) -> Dim:
        return symbolic.recombine(sum((i * stride for i, stride in zip(index, self.strides, strict=True)), 0))


def _row_major_order(shape: Shape) -> tuple[int, ...]:
    return tuple(sorted(range(len(shape)), key=lambda axis: shape[axis] != 1))


def dense(buffer: int, dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> Storage:
    order = _row_major_order(shape) if order is None else tuple(order)
    strides = {
        axis: symbolic.product(shape[a] for a in order[place + 1 :]) for place, axis in enumerate(order)
    }
    return Storage(buffer, dtype, tuple(strides[axis] for axis in range(len(shape))), order)


class Buffers:
    """The plan's buffers, weights and checks, as they are asked for."""

    def __init__(self) -> None:
        self.all: list[Buffer] = []
        self.weights: dict[str, np.ndarray] = {}
        self.checks: dict[str, int] = {}  # the status word's code for each message
        self.watches: dict[Watch, int] = {}  # the place of each one's flag, behind that word
        self.overwritten: set[int] = set()  # Some of their bytes are written more than once.
        self.size_table: dict[Dim, int] = {}  # the place of each
        self.undo: dict[Node, Undo] = {}
        self._names: dict[tuple[Node, DType], str] = {}
        self._shared: dict[Any, int] = {}

    def new(self, kind: Any, name: str, dtype: DType, count: Dim, packing: Packing = ()) -> int:
        self.all.append(Buffer(kind, name, count * dtype.itemsize, packing))
        return len(self.all) - 1

    def status(self) -> int:
        if "status" not in self._shared:
            self._shared["status"] = self.new("status", "", np.dtype(np.int32), 1)
        return self._shared["status"]

    def table(self) -> int:
        """CallPlaces it after a size has been added to `size_table`."""
        if SIZE_TABLE not in self._shared:
            self._shared[SIZE_TABLE] = self.new("input", SIZE_TABLE, I64, 0)
        index = self._shared[SIZE_TABLE]
        self.all[index] = replace(self.all[index], size=I64.itemsize * len(self.size_table))
        return index

    def flag(self, watch: Watch) -> Pointer:
        status, place = self.status(), self.watches.setdefault(watch, len(self.watches) + 1)
        self.all[status] = replace(self.all[status], size=4 * (len(self.watches) + 1))
        return Pointer(status, 4 * place)

    def code_for(self, message: str) -> int:
        return self.checks.setdefault(message, len(self.checks) + 1)

    def weight(self, node: Node, stored: DType, packing: Packing, dtype: DType, count: Dim) -> int:
        """A constant, kept as `stored`, which `packing` turns into `count` elements of `dtype`."""
        if (node, stored) not in self._names:
            array = in_row_order(np.asarray(node.attrs["value"]).astype(stored, copy=False))
            digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
            digest.update(array.reshape(-1).view(np.uint8).data)
            self._names[node, stored] = name = digest.hexdigest()[:32]
            self.weights.setdefault(name, array)
        key = self._names[node, stored], packing
        if key not in self._shared:
            self._shared[key] = self.new("weight", key[0], dtype, count, packing)
        return self._shared[key]


class CallPlaces(NamedTuple):
    """The places of a loop or a user's kernel. A loop overwrites its operands, so they are no node's home."""

    operands: list[Storage]
    results: list[Storage]


class Placement:
    """`home` is where other kernels read a node; `stores` has all that each group writes."""

    def __init__(
        self,
        graph: Graph,
        fusion: Fusion,
        layouts: Layouts,
        precision: Precision,
        buffers: Buffers,
        given: Mapping[str, Storage] | None = None,
    ) -> None:
        """A loop's body is `given` the places of its inputs."""
        self._fusion, self._layouts, self._precision, self._buffers = fusion, layouts, precision, buffers
        self.stores: dict[Group, list[tuple[Node, Storage]]] = defaultdict(list)
        self._places: dict[Node, list[Storage]] = defaultdict(list)  # to which each node is written
        self._copies = {group.destination: group for group in fusion.groups if group.destination is not None}
        self.home = {
            node: given[name] if given else self._port("input", name, node)
            for name, node in graph.inputs.items()
        }
        for name in graph.constant_inputs:
            self.home[graph.inputs[name]] = replace(self.home[graph.inputs[name]], is_constant=True)
        self.inputs = tuple(_tensor(name, x, self.home[x]) for name, x in graph.inputs.items())
        self._donor_at = {self.home[x]: x for x in fusion.donors.values()}
        kind = "scratch" if given else "output"
        self._place_updates(kind)
        self.outputs = tuple(self._place_output(kind, name, x) for name, x in graph.outputs.items())
        self._assembled: set[Node] = set()  # concats to which their parts are sent
        for concat in reversed(fusion.assembled):  # A concat may be a part of a later one.
            self._place_parts(concat)
        for node, group in fusion.group_of.items():
            if node in fusion.stored:
                self._settle(node)
            self.stores[group] += [(node, storage) for storage in self._places[node]]
        self.calls = {call: self._place_call(call) for call in fusion.calls}

    def written_by(self, group: Group) -> list[tuple[Node, Storage]]:
        """By its kernel: its own stores, then its tail's."""
        return self.stores[group] + (self.stores[group.tail] if group.tail else [])

    def overwritten_by(self, group: Group) -> dict[Node, int]:
        """The inputs that its kernel writes an output over, each with that store's number."""
        stores = enumerate(self.written_by(group))
        return {
            self._donor_at[storage]: number for number, (_, storage) in stores if storage in self._donor_at
        }

    def _send(self, node: Node, destination: Any, storage: Storage) -> None:
        if destination in self._copies:
            self.stores[self._copies[destination]].append((node, storage))
        else:
            self._places[node].append(storage)

    def _settle(self, node: Node, anywhere: bool = False) -> None:
        """Let readers use a place that the node must go to in any case, if it suits them."""
        dtype, order, places = self._precision.stored(node), self._layouts.order(node), self._places[node]
        suitable = (s for s in places if anywhere or (s.dtype, s.order[-1:]) == (dtype, order[-1:]))
        self.home[node] = next(suitable, None) or self._new("scratch", node.source, node, dtype, order)
        if self.home[node] not in places:
            places.insert(0, self.home[node])

    def _place_output(self, kind: str, name: str, node: Node) -> Tensor:
        graph = node.graph
        if self._fusion.output_of.get(node) == name or node is graph.inputs.get(graph.aliases.get(name, "")):
            return _tensor(name, node, self.home[node])
        if donor := self._fusion.donors.get(name):
            storage = self.home[donor]
            self._buffers.overwritten.add(storage.buffer)
        else:
            storage = self._port(kind, name, node)
        self._send(node, name, storage)
        return _tensor(name, node, storage)

    def _place_updates(self, kind: str) -> None:
        """Updates that overwrite each other share a place: that of an input, of an output, or their own."""
        fusion = self._fusion
        for last in reversed(fusion.updates):
            if last in self.home:
                continue
            chain = [last]
            while chain[-1] in fusion.in_place and target_of(chain[-1]) in fusion.updates:
                chain.append(target_of(chain[-1]))
            first, x = chain[-1], chain[-1].inputs[0]
            if first in fusion.in_place:
                storage = self.home[target_of(first)]
                if target_of(first) is not x:  # It grows.
                    size = symbolic.product(x.shape) * x.dtype.itemsize
                    self._buffers.all[storage.buffer] = replace(self._buffers.all[storage.buffer], size=size)
            else:
                if last in fusion.output_of:
                    storage = self._port(kind, fusion.output_of[last], last)
                else:
                    storage = self._new("scratch", last.source, last, last.dtype)
                self.stores[self._copies.get((first, 0)) or fusion.group_of[x]].append((x, storage))
            self._buffers.overwritten.add(storage.buffer)
            for update in chain:
                self.home[update] = storage
                self.stores[fusion.updates[update]].insert(0, (update, storage))

    def _place_within_another(self, concat: Node) -> Storage | None:
        """Each concat of a dense block has the last one's parts and one more, so the longest holds them all."""
        axis, parts, groups = concat.attrs["axis"], concat.inputs, self._fusion.group_of
        if self._places[concat] or not all(part in groups for part in parts):
            return None
        wanted = self._precision.stored(concat), self._layouts.order(concat)
        for whole in self._fusion.users[parts[0]]:
            if whole.op is not CONCAT or whole.attrs["axis"] != axis or whole not in self._assembled:
                continue
            home, first = self.home[whole], whole.inputs.index(parts[0])
            keeps_vectors = all(symbolic.alignment(part.shape[axis]) % 8 == 0 for part in whole.inputs)
            holds_parts = whole.inputs[first : first + len(parts)] == parts
            # A part that is copied there comes only just before the whole is read.
            holds_parts &= not any((whole, first + number) in self._copies for number in range(len(parts)))
            if holds_parts and keeps_vectors and (home.dtype, home.order) == wanted:
                before = sum(part.shape[axis] for part in whole.inputs[:first])
                return replace(home, offset=home.offset + before * home.strides[axis])
        return None

    def _place_parts(self, concat: Node) -> None:
        if storage := self._place_within_another(concat):
            self.home[concat] = storage
            return
        self._assembled.add(concat)
        self._settle(concat, anywhere=all(user is concat for user in self._fusion.users[concat]))
        axis = concat.attrs["axis"]
        for whole in self._places[concat]:
            offset = whole.offset
            for number, part in enumerate(concat.inputs):
                self._send(part, (concat, number), replace(whole, offset=offset))
                offset += part.shape[axis] * whole.strides[axis]

    def _place_call(self, call: Node) -> CallPlaces:
        operands = [self._place_operand(call, number) for number in range(len(call.inputs))]
        if call.op is CUSTOM:
            results, kinds = [], call.attrs["implementation"].outputs
        else:
            results, rows = operands[: call.attrs["carried"]], list(call.attrs["body"].outputs.values())
            kinds = zip((row.dtype for row in rows[len(results) :]), call.attrs["stacks"], strict=True)
        for dtype, shape in kinds:
            buffer = self._buffers.new("scratch", call.source, dtype, symbolic.product(shape))
            results.append(dense(buffer, dtype, shape))
        self.home |= {x: results[x.attrs["number"]] for x in self._fusion.users[call]}
        return CallPlaces(operands, results)

    def _place_operand(self, call: Node, number: int) -> Storage:
        x = call.inputs[number]
        if not is_read_in_place(x, call):
            storage = self._new("scratch", call.source, x, x.dtype)
            self.stores[self._copies.get((call, number)) or self._fusion.group_of[x]].append((x, storage))
            return storage
        if x.op is CONSTANT:
            return dense(
                self._buffers.weight(x, x.dtype, (), x.dtype, symbolic.product(x.shape)), x.dtype, x.shape
            )
        return self.home[x]

    def _port(self, kind: str, name: str, node: Node) -> Storage:
        if name in node.graph.state:
            # The axis that grows is the outermost, so that no address depends on the capacity.
            axis = node.graph.state[name]
            order = sorted(range(node.rank), key=lambda other: other != axis)
            storage = self._new("state", name, node, node.dtype, order)
            return replace(storage, order=tuple(sorted(order, key=lambda other: node.shape[other] != 1)))
        if (strides := node.graph.port_strides.get(name)) is None:
            return self._new(kind, name, node, node.dtype)
        reach = 1 + sum((extent - 1) * stride for extent, stride in zip(node.shape, strides, strict=True))
        buffer = self._buffers.new(kind, name, node.dtype, reach)
        return Storage(buffer, node.dtype, strides, order_of(node.shape, strides))

    def _new(
        self, kind: str, name: str, node: Node, dtype: DType, order: Sequence[int] | None = None
    ) -> Storage:
        return dense(
            self._buffers.new(kind, name, dtype, symbolic.product(node.shape)), dtype, node.shape, order
        )


def _tensor(name: str, node: Node, storage: Storage) -> Tensor:
    dtype = node.graph.port_types.get(name, node.dtype)
    return Tensor(
        name, dtype, node.shape, storage.buffer, node.graph.port_strides.get(name), node.attrs.get("rank")
    )
