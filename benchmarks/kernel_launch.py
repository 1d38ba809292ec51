"""The host's time for one cached launch of a small kernel on device buffers, beside Triton's if it is installed.

python benchmarks/kernel_launch.py [DEVICE]
"""

import importlib.util
import statistics
import sys
import time

import numpy as np

from redkiln import kernel as k
from redkiln.runtime import open_device

COUNT, BLOCK = 1024, 256
LAUNCHES, ROUNDS = 500, 41  # Few enough in a round that the driver's queue never fills.


@k.jit(block_size=BLOCK)
def add(x, y, out, count):
    i = k.global_id()
    if i < count:
        out[i] = x[i] + y[i]


def report(label, launch, synchronize):
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(LAUNCHES):
            launch()
        times.append((time.perf_counter() - start) / LAUNCHES * 1e6)
        synchronize()
    print(f"{label:24}{statistics.median(times):6.2f} us (least {min(times):.2f})")


def time_triton():
    import torch
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # Triton looks names up in the module.

    @triton.jit
    def triton_add(x, y, out, count, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(x + i, i < count) + tl.load(y + i, i < count), i < count)

    x, y, out = (torch.ones(COUNT, device="cuda") for _ in range(3))
    grid = (COUNT // BLOCK,)
    report(
        f"Triton {triton.__version__}",
        lambda: triton_add[grid](x, y, out, COUNT, BLOCK),
        torch.cuda.synchronize,
    )
    assert (out == 2).all()


def main(name="auto"):
    device = open_device(name)
    print(f"{device}: the median of {ROUNDS} rounds of {LAUNCHES} launches")
    x, y, out = (device.upload(np.ones(COUNT, np.float32)) for _ in range(3))
    blocks = COUNT // BLOCK
    report("redkiln", lambda: add.launch(blocks, x, y, out, COUNT), device.synchronize)
    report(
        "redkiln, unchecked", lambda: add.launch(blocks, x, y, out, COUNT, checked=False), device.synchronize
    )
    assert (out.numpy() == 2).all()
    if device.name.startswith(("cuda", "hip")) and all(map(importlib.util.find_spec, ("torch", "triton"))):
        time_triton()


if __name__ == "__main__":
    main(*sys.argv[1:])
