"""A trial is one candidate's real kernel, with its prologue and epilogue, and what it needs to run alone."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from redkiln.backends import compile_kernels
from redkiln.files import atomic_write
from redkiln.lowering.lower import Variant
from redkiln.plan import Buffer, Pointer, codec
from redkiln.plan.packing import pack


def make_trial(variant: Variant, rank: int, backend: str, folder: Path) -> dict[str, Any]:
    """Plain data for `timer`. Code and weights go into `folder`."""
    lowering = variant.lowering

    def put(name: str, data: Any) -> str:
        path = folder / hashlib.sha256(name.encode()).hexdigest()
        if not path.exists():
            with atomic_write(path, durable=False) as file:
                file.write(data() if callable(data) else data)
        return str(path)

    def packed(buffer: Buffer) -> str:
        def data() -> Any:
            weight = pack(lowering.buffers.weights[buffer.name], buffer.packing)
            return np.ascontiguousarray(weight).reshape(-1).view(np.uint8).data

        return put(f"{buffer.name} {buffer.packing}", data)

    kernel, launch = lowering.alone(variant.group, variant.configs[rank])
    (binary,) = compile_kernels([kernel], lowering.target, backend)
    example, buffers, arguments = lowering.graph.env.example, dict[str, Any](), list[Any]()
    for argument, parameter, access in zip(launch.arguments, kernel.parameters, binary.access, strict=True):
        if not isinstance(argument, Pointer):
            arguments.append(argument if isinstance(argument, float) else example(argument))
            continue
        assert parameter.memory is not None
        buffer = lowering.buffers.all[argument.buffer]
        # A name that is the same for all candidates, if the content is.
        name, role = f"tensor {argument.buffer}", "tensor"
        if buffer.kind == "weight":
            name, role = packed(buffer), "weight"
        elif buffer.kind in ("zeroed", "status") or buffer.name == "workspace":
            name, role = f"own {len(buffers)}", buffer.kind
        dtype = kernel.memories[parameter.memory].dtype.name
        entry = buffers.setdefault(name, {"role": role, "size": example(buffer.size), "dtype": dtype})
        entry["read"] = entry.get("read") or "read" in access
        entry["written"] = entry.get("written") or "write" in access
        arguments.append([name, example(argument.offset)])
    return {
        "binary": codec.encode_binary(binary, "", put),
        "grid": [example(extent) for extent in launch.grid],
        "arguments": arguments,
        "buffers": buffers,
    }
