"""Add two vectors. Usage: python examples/vector_add.py [DEVICE]"""

import sys

import numpy as np

from redkiln import kernel as k


@k.jit(block_size=256)
def add(x, y, out):
    i = k.global_id()
    if i < out.size:
        out[i] = x[i] + y[i]


def main(device="auto"):
    x, y = np.random.default_rng(0).standard_normal((2, 100_003), np.float32)
    out = np.empty_like(x)
    add.launch(-(-x.size // add.block_size), x, y, out, device=device)
    np.testing.assert_array_equal(out, x + y)
    print(f"All {x.size} sums are right.")


if __name__ == "__main__":
    main(*sys.argv[1:])
