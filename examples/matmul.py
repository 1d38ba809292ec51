"""Multiply fp16 matrices on the matrix cores. Usage: python examples/matmul.py [DEVICE]

The default device is a simulated Radeon RX 7900. The GPU must have matrix instructions.
"""

import sys

import numpy as np

from redkiln import kernel as k

TILE, DEPTH = 64, 32  # A block computes TILE x TILE results, DEPTH terms at a time.


@k.function
def fetch(tile, source, top, left):
    """The whole block copies a tile, with zeros beyond the source's edges."""
    for place in range(k.thread_id(), tile.size, k.block_size()):
        row, column = top + place // tile.shape[1], left + place % tile.shape[1]
        tile[place] = source.load((row, column), mask=(row < source.shape[0]) & (column < source.shape[1]))


@k.jit(block_size=256)
def matmul(a, b, c):
    matrix = k.Matrix(a.dtype)
    a_tile, b_tile = k.shared(a.dtype, (TILE, DEPTH)), k.shared(b.dtype, (DEPTH, TILE))
    top, left = k.block_id(1) * TILE, k.block_id(0) * TILE
    # Each wave takes a band of `matrix.m` rows, or a part of one.
    bands = TILE // matrix.m
    width = TILE * bands // (k.block_size() // k.wave_size())
    row, columns = k.wave_id() % bands * matrix.m, k.wave_id() // bands * width
    sums = [matrix.zeros() for _ in range(width // matrix.n)]
    for start in range(0, a.shape[1], DEPTH):
        fetch(a_tile, a, top, start)
        fetch(b_tile, b, start, left)
        k.barrier()
        for term in k.unroll(0, DEPTH, matrix.k):
            rows = matrix.load_a(a_tile, row, term)
            for j in k.unroll(len(sums)):
                sums[j] = matrix.multiply(rows, matrix.load_b(b_tile, term, columns + j * matrix.n), sums[j])
        k.barrier()
    for j, fragment in enumerate(sums):
        matrix.store(c, top + row, left + columns + j * matrix.n, fragment)


def main(device="sim:gfx1100"):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((100, 75), (75, 130)))
    c = np.empty((100, 130), np.float32)
    matmul.launch((-(-c.shape[1] // TILE), -(-c.shape[0] // TILE)), a, b, c, device=device)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)
    print(f"The product on {device} is right.")

    lowered = matmul.lower("gfx1100", a, b, c, backend="cpp")
    print(
        f"For gfx1100 it is {len(lowered.text.splitlines())} lines of {lowered.language}: {lowered.buffer_io}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
