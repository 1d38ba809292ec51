"""Sum a vector with waves, shared memory and an atomic. Usage: python examples/reduction.py [DEVICE]"""

import sys

import numpy as np

from redkiln import kernel as k
from redkiln.runtime import open_device


@k.function
def block_sum(value):
    """The sum over the block, in the threads of its first wave."""
    sums = k.shared(value.dtype, k.block_size() // k.wave_size())
    sums.store(k.wave_id(), k.wave_reduce(value), mask=k.lane_id() == 0)
    k.barrier()
    if k.wave_id() == 0:
        value = k.wave_reduce(sums.load(k.lane_id(), mask=k.lane_id() < sums.size))
    return value


@k.jit(block_size=256)
def add_up(x, total):
    own = k.constant(0, total.dtype)
    for i in range(k.global_id(), x.size, k.grid_size() * k.block_size()):
        own += x[i]
    own = block_sum(own)
    if k.thread_id() == 0:
        total.atomic("add", 0, own)


def main(name="auto"):
    numbers = np.random.default_rng(0).integers(0, 1000, 200_001, np.int32)
    device = open_device(name)
    x, total = device.upload(numbers), device.upload(np.zeros(1, np.int64))
    add_up.launch(16, x, total)
    assert total.numpy()[0] == numbers.sum()
    print(f"The sum on {device} is right: {total.numpy()[0]}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
