"""Takes tasks, with the analysis behind them but without its weights, to another process."""

import io
import pickle
from typing import Any, NoReturn

import numpy as np

from redkiln.compiler.graph import Graph, Node

_LARGEST_ARRAY = 4096  # elements


class _Absent:
    """Stands for a weight. Whatever asks for more than its size fails."""

    def __init__(self, size: int, nbytes: int) -> None:
        self.size, self.nbytes = size, nbytes

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("the weight is in another process")


class _Packer(pickle.Pickler):
    """Nodes and graphs come empty, and are filled in turn: a model is deeper than recursion may go."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.empty: list[Node | Graph] = []

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, (Node, Graph)):
            self.empty.append(thing)
            return object.__new__, (type(thing),)
        if isinstance(thing, np.ndarray) and thing.size > _LARGEST_ARRAY:
            return _Absent, (thing.size, thing.nbytes)
        return NotImplemented


def _fields(thing: Node | Graph) -> dict[str, Any]:
    """Without a graph's private ones, which serve to add nodes."""
    names = Node.__slots__ if isinstance(thing, Node) else vars(thing)
    return {name: getattr(thing, name) for name in names if not name.startswith("_")}


def pack(root: Any) -> bytes:
    packer = _Packer(file := io.BytesIO())
    packer.dump(root)
    while packer.empty:
        things, packer.empty = packer.empty, []
        packer.dump([(thing, _fields(thing)) for thing in things])
    packer.dump(None)
    return file.getvalue()


def unpack(data: bytes) -> Any:
    load = pickle.Unpickler(io.BytesIO(data)).load
    root = load()
    for things in iter(load, None):
        for thing, fields in things:
            for name, value in fields.items():
                setattr(thing, name, value)
    return root
