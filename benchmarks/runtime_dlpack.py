"""Checks that PyTorch's and JAX's arrays go in and out of a Program with no copy, and times that.

python benchmarks/runtime_dlpack.py DEVICE torch|jax
"""

import os
import sys

import numpy as np
from runtime import add_one, chain, compile_for, median_seconds, report

from redkiln.runtime import open_device

STEPS = 3


def with_torch(device, program):
    import torch

    on_gpu = device.name != "cpu"
    place = f"cuda:{device.name.partition(':')[2]}" if on_gpu else "cpu"
    streams = {"its own stream": device.stream()}
    if on_gpu:
        streams["PyTorch's stream"] = device.stream(torch.cuda.current_stream(place).cuda_stream)
    for name, stream in streams.items():
        for turn in range(12):
            x = torch.zeros(1 << 20, device=place)
            for _ in range(50):  # The Program has to wait for these.
                x += turn
            y = program.run_async({"x": x}, stream)["y"]
            shared = torch.from_dlpack(y)
            assert (device.from_dlpack(x).address, y.address) == (x.data_ptr(), shared.data_ptr())
            assert shared.device == x.device and bool((shared == 50 * turn + STEPS).all())
        x, out = torch.ones(64, device=place), torch.zeros(64, device=place)
        seconds = median_seconds(
            lambda s=stream, x=x, out=out: program.run_async({"x": x}, s, {"y": out}), 200
        )
        stream.synchronize()
        assert bool((out == 1 + STEPS).all())
        report(f"Host time of run_async() on tensors, on {name}", seconds * 1e6, "us")
    for dtype in (torch.bfloat16, torch.bool, torch.int64):
        x = torch.arange(24, device=place).reshape(4, 6).to(dtype).T[1:]
        back = torch.from_dlpack(device.from_dlpack(x))
        assert (back.dtype, back.data_ptr()) == (dtype, x.data_ptr()) and torch.equal(back, x)
    assert (program.run({"x": torch.ones(5, device=place)})["y"] == 1 + STEPS).all()


def with_jax(device, program):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    place, stream = jax.devices("cpu" if device.name == "cpu" else "gpu")[0], device.stream()
    for turn in range(12):
        x = jax.device_put(np.full(1 << 20, turn, np.float32), place) * 2
        y = program.run_async({"x": x}, stream)["y"]
        shared = jax.dlpack.from_dlpack(y)
        assert device.from_dlpack(x).address == x.unsafe_buffer_pointer()
        assert y.address == shared.unsafe_buffer_pointer()
        assert (np.asarray(shared + 1) == 2 * turn + STEPS + 1).all()


def main():
    device, library = open_device(sys.argv[1]), sys.argv[2]
    with chain(device, compile_for(device, add_one), STEPS) as program:
        {"torch": with_torch, "jax": with_jax}[library](device, program)
    print(f"{library} on {device}: right results, and the same addresses on both sides")


if __name__ == "__main__":
    main()
