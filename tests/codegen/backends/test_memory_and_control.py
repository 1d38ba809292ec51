import numpy as np
import pytest

from redkiln.codegen import language as k
from redkiln.core.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, U32, U64


@pytest.mark.parametrize("small", [True, False], ids=["small", "large"])
@pytest.mark.parametrize("dtype", [BOOL, I8, F16, F32, F64], ids=str)
def test_masked_accesses_of_any_width_and_alignment(machine, dtype, small):
    rng, lanes = np.random.default_rng(0), machine.threads
    shapes = [(1, 0), (3, 1), (8, 0), (8, 2), (19, 0), (32, 0)]
    cases = [(width, start, kind) for width, start in shapes for kind in ("none", "one", "each")]
    x, masks = rng.integers(1, 100, (2, lanes, 32)).astype(dtype), rng.random((2, lanes, 32)) < 0.6
    masks[:, 0, 0] = True, False
    loaded, stored = np.ones((len(cases), *x.shape), dtype), np.zeros((len(cases), *x.shape), dtype)

    def body(x, masks, loaded, stored):
        row = k.index(k.block_id() * lanes + k.thread_id(), 2 * lanes) * 32
        for i, (width, start, kind) in enumerate(cases):
            mask = True if kind == "none" else masks.load(row, width if kind == "each" else 1)
            place = i * 64 * lanes + row + start
            loaded.store(place, x.load(row + start, width, mask, coherent=width == 8 and start == 2))
            stored.store(place, x.load(row + start, width), mask)
            x.prefetch(row, mask if kind == "one" else True)

    machine.run(body, x, masks, loaded, stored, grid=2, threads=lanes, small=small)
    for i, (width, start, kind) in enumerate(cases):
        mask = True if kind == "none" else masks[..., : width if kind == "each" else 1]
        part = np.s_[..., start : start + width]
        for got, untouched in ((loaded[i], 1), (stored[i], 0)):
            expected = np.full(x.shape, untouched, dtype)
            expected[part] = np.where(mask, x[part], dtype.type(0))
            np.testing.assert_array_equal(got, expected, f"{width} at {start}, mask {kind}")


@pytest.mark.parametrize("offset", [5, 1023, 1024, 70_000, 3_000_000])
def test_a_negative_index_plus_an_offset_and_a_wild_masked_index(machine, offset):
    x, out, lanes = np.arange(1, 65, dtype=I32), np.zeros((3, 64), I32), machine.threads

    def body(x, y, shift):
        lane = k.block_id() * lanes + k.thread_id()
        place = k.index(lane - shift, 1 << 30) + offset
        y.store(place, x.load(place))
        y.store(place + 64, x.load(place, mask=lane < 40), mask=lane > 3)
        y.store(place + 128, x.load(k.where(lane < 9, lane, lane * 33_000_000 - 2**30), mask=lane < 9))

    machine.run(body, x, out, np.int32(offset), grid=64 // lanes, threads=lanes)
    np.testing.assert_array_equal(out, [x, x * (x > 4) * (x <= 40), x * (x <= 9)])


def test_shared_arrays_lie_apart_until_they_are_reused(machine):
    lanes = 256 if machine.target.is_gpu else 1
    out = np.zeros((3, lanes), F32)

    def body(y):
        own = k.thread_id()
        first, second = k.shared(BF16, lanes + 3), k.shared(F32, lanes)
        first[own], second[own] = own % 100, own + k.block_id()
        k.barrier()
        total = first[lanes - 1 - own] + second.load(lanes - 1 - own, mask=own % 2 == 0)
        k.barrier()
        k.reuse_shared()
        third = k.shared(F32, lanes)
        third[own] = total
        k.barrier()
        y[k.block_id() * lanes + own] = third[lanes - 1 - own]

    machine.run(body, out, grid=3, threads=lanes)
    own = np.arange(lanes)
    np.testing.assert_array_equal(out, own % 100 + (own + np.arange(3)[:, None]) * (own[::-1] % 2 == 0))


@pytest.mark.parametrize("dtype", [I32, U32, I64, U64, F32, F64], ids=str)
def test_atomics(machine, dtype):
    x = np.random.default_rng(0).integers(-500, 500, 128).astype(dtype)
    reducers = {"add": np.add, "min": np.fmin, "max": np.fmax}
    if dtype.kind != "f":
        reducers |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    totals, old, lanes = np.full(len(reducers) + 1, 7, dtype), np.zeros(128, dtype), machine.threads

    def body(x, totals, old):
        i = k.block_id() * lanes + k.thread_id()
        for place, kind in enumerate(reducers):
            totals.atomic(kind, place, x[i], mask=i % 3 != 0)
        old[i] = totals.atomic("exchange", len(reducers), x[i])

    machine.run(body, x, totals, old, grid=128 // lanes, threads=lanes)
    chosen = x[np.arange(128) % 3 != 0]
    assert totals[:-1].tolist() == [f.reduce(chosen, dtype=dtype, initial=7) for f in reducers.values()]
    assert sorted([*old, totals[-1]]) == sorted([*x, 7])


def test_the_last_block_to_arrive_sees_what_the_others_wrote(machine):
    @k.function
    def body(parts, counter, y):
        parts[k.block_id()] = k.block_id() + 1
        k.fence()
        seen = counter.load(0, coherent=True)
        while counter.compare_exchange(0, seen, seen + 1) != seen:
            seen = counter.load(0, coherent=True)
        if seen == k.grid_size() - 1:
            k.fence()
            y.store(0, parts.load(0, 16, coherent=True))

    out = np.zeros(16, I32)
    machine.run(body, np.zeros(16, I32), np.zeros(1, I32), out, grid=16)
    assert out.tolist() == list(range(1, 17))


def test_the_grid_has_three_axes(machine):
    def body(y):
        place = (k.block_id(2) * k.grid_size(1) + k.block_id(1)) * k.grid_size(0) + k.block_id(0)
        y[place] = place + 100 * k.grid_size(2)

    out = np.zeros(24, I32)
    machine.run(body, out, grid=(2, 3, 4))
    assert out.tolist() == list(range(400, 424))


@pytest.mark.parametrize("step", [1, 7, -1, -5, 1 << 30])
def test_counted_loops_follow_python_even_next_to_overflow(machine, step):
    bounds = np.array(
        [[0, 0], [3, 40], [40, 3], [-9, 9], [2**31 - 30, 2**31 - 1], [20 - 2**31, -(2**31)]], I32
    )

    @k.function
    def body(bounds, y):
        total, count = k.constant(0, I64), 0
        for i in range(bounds[2 * k.block_id()], bounds[2 * k.block_id() + 1], step):
            total, count = total + i, count + 1
        y.store(2 * k.block_id(), k.pack([total, count.to(I64)]))

    out = np.ones(bounds.shape, I64)
    machine.run(body, bounds, out, grid=len(bounds))
    assert out.tolist() == [[sum(range(a, b, step)), len(range(a, b, step))] for a, b in bounds.tolist()]


@pytest.mark.parametrize("unroll", [0, 1, 4])
def test_nested_loops_and_branches_that_differ_by_lane(machine, unroll):
    def collatz(n):
        steps = 0
        while n != 1:
            if n % 2 == 0:  # noqa: SIM108  (the branch is what is tested)
                n = n // 2
            else:
                n = 3 * n + 1
            steps += 1
        return steps

    traced, lanes = k.function(collatz), machine.threads

    @k.function
    def body(y, count):
        i, a, b = k.block_id() * lanes + k.thread_id(), 0, 1
        for j in k.steps(100, stop=count, unroll=unroll):
            a, b = b, a + traced(i + k.as_value(j) + 1)
        y[i] = a - 2 * b

    def expected(i):
        a, b = 0, 1
        for j in range(6):
            a, b = b, a + collatz(i + j + 1)
        return a - 2 * b

    out = np.zeros(64, I32)
    machine.run(body, out, np.int32(6), grid=64 // lanes, threads=lanes)
    assert out.tolist() == [expected(i) for i in range(64)]


@pytest.mark.parametrize("small", [True, False], ids=["small", "large"])
def test_dividing_by_a_masked_load_leaves_the_mask_alone(machine, small):
    def body(x, y):
        i = k.block_id() * machine.threads + k.thread_id()
        y.store(i + 64, 1, mask=i < 5)
        y[i] = k.where(i < 5, 60 // x.load(i, mask=i < 5), 0)

    out = np.zeros((2, 64), U32)
    machine.run(
        body,
        np.arange(1, 65, dtype=U32),
        out,
        grid=64 // machine.threads,
        threads=machine.threads,
        small=small,
    )
    assert out.tolist() == [[60, 30, 20, 15, 12] + [0] * 59, [1] * 5 + [0] * 59]


@pytest.mark.parametrize("dtype", [I8, F32, F64], ids=str)
@pytest.mark.parametrize("width", [4, 8, 16, 32])
def test_masks_that_are_partly_known_when_compiling(machine, dtype, width):
    """LLVM 22 crashed, or loaded regardless, where it split a vector and one part's mask was all false."""
    rng, places = np.random.default_rng(width), np.arange(width)
    spans = np.sort(rng.integers(0, width + 1, (12, 2)))
    spans[:3] = (0, width // 3), (width - width // 3, width), (0, 1)
    known, used = (places >= spans[:, :1]) & (places < spans[:, 1:]), rng.integers(1, width + 1, len(spans))
    used[:3] = width // 2 + 1, width, width
    x, flags = rng.integers(1, 100, width).astype(dtype), np.array([True, False])
    loaded, stored = np.zeros((2, 2, len(spans), width), dtype)

    def body(x, flags, loaded, stored):
        for number, (turn, case) in enumerate(np.ndindex(2, len(spans))):
            mask = k.pack(known[case].tolist()) & flags.load(turn)
            value = k.where(mask, x.load(0, mask=mask), x.load(0))
            loaded.store(number * width, value[: used[case]])
            stored.store(number * width, x.load(0, width), mask)

    machine.run(body, x, flags, loaded, stored)
    masks = known & flags[:, None, None]
    np.testing.assert_array_equal(loaded, np.where(masks, x, x[0]) * (places < used[:, None]))
    np.testing.assert_array_equal(stored, masks * x)


def test_a_masked_load_stays_before_a_store_to_its_place(machine):
    x, y, masks = np.arange(4, dtype=F32), np.arange(10, 18, dtype=F32), np.array([True, False, True, True])

    def body(x, y, masks):
        mask = masks.load(0, 4)
        old = x.load(0, 4, mask)
        x.store(0, y.load(0, 4), mask)
        y.store(0, k.where(mask, old, y.load(4, 4)))

    machine.run(body, x, y, masks)
    assert (x.tolist(), y[:4].tolist()) == ([10, 1, 12, 13], [0, 15, 2, 3])
