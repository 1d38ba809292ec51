"""Updates cost what they touch, and never overwrite what is still to be read."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx_harness import Fed, agree, integers, noise, parse, single

import redkiln
from redkiln.core.symbolic import evaluate

DEVICES = ["cpu", "sim:sm_90"]


def exported(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().encode()


def run_like_jax(function, device, *arguments):
    program = redkiln.compile(exported(function, *arguments), device)
    feed = dict(zip((port.name for port in program.signature.inputs), arguments, strict=True))
    expected = jax.tree.leaves(jax.jit(function)(*arguments))
    for actual, wanted in zip(program.run(feed).values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5)
    return program


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_a_few_rows_with_repeats_are_scattered_into_many(device, reduction):
    rows = np.array([[7], [299], [7], [0], [-1], [7]])
    operands = Fed(noise(300, 20)), Fed(rows), Fed(noise(6, 20))
    agree(*single("ScatterND", *operands, reduction=reduction), device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_single_elements_are_scattered_into_many(device):
    operands = Fed(noise(9, 600)), Fed(integers(0, 5, 9, 4)), Fed(noise(9, 4))
    agree(*single("ScatterElements", *operands, axis=1, reduction="add"), device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_spares_what_is_read_later(device):
    model = parse(
        """(float[300,20] x, int64[1,1] i, int64[1,1] j, float[1,20] u) => (float[300,20] y, float[300,20] z) {
            a = ScatterND(x, i, u)
            b = ScatterND(a, j, u)
            turned = Slice(a, last, before, axis, back)
            z = ScatterND(turned, i, u)
            row = GatherND(b, i)
            doubled = Add(row, row)
            c = ScatterND(b, j, doubled)
            y = Add(c, b)
        }""",
        last=[-1], before=[-301], axis=[0], back=[-1],
    )  # fmt: skip
    feed = {"x": noise(300, 20), "i": np.array([[3]]), "j": np.array([[200]]), "u": noise(1, 20)}
    agree(model, feed, device=device)


def running_rows(table, steps):
    def turn(i, carried):
        table, total = carried
        old = table[i]
        table = jax.lax.dynamic_update_slice(table, (old + total)[None], (i + 1, 0))
        return table.at[steps + i % 2].add(1.0), total + old

    return jax.lax.fori_loop(0, 5, turn, (table, jnp.zeros(16)))


@pytest.mark.parametrize("device", DEVICES)
def test_an_iteration_moves_the_same_bytes_at_any_capacity(device):
    def moved(capacity):
        program = run_like_jax(running_rows, device, noise(capacity, 16), np.array([9, 40, 9], np.int32))
        (loop,) = (step for step in program.plans[0].steps if isinstance(step, redkiln.plan.Loop))
        launches = [launch for segment in loop.body for launch in segment.launches]
        return [(evaluate(launch.traffic, {}), launch.grid) for launch in launches]

    assert moved(300) == moved(2400)


@pytest.mark.parametrize("device", DEVICES)
def test_a_carried_value_that_is_read_after_its_update_is_copied(device):
    def function(table):
        def turn(i, carried):
            new = carried[0].at[i].set(carried[0][i + 1] * 2)
            return new, carried[1] + (new * carried[0]).sum(0)

        return jax.lax.fori_loop(0, 4, turn, (table, jnp.zeros(16)))

    run_like_jax(function, device, noise(300, 16) / 8)


@pytest.mark.parametrize("device", DEVICES)
def test_an_onnx_loop_carries_its_table_in_place(device):
    model = parse(
        """(float[300,20] x, int64 n, bool go) => (float[300,20] y) {
            y = Loop <body = turn (int64 i, bool c, float[300,20] table) => (bool d, float[300,20] after) {
                d = Less(i, five)
                at = Reshape(i, corner)
                row = GatherND(table, at)
                next = Add(at, five)
                after = ScatterND <reduction = "add"> (table, next, row)
            }> (n, go, x)
        }""",
        five=5, corner=[1, 1],
    )  # fmt: skip
    feed = {"x": noise(300, 20), "n": np.array(9), "go": np.array(True)}
    agree(model, feed, device=device)
    (program := redkiln.compile(model, device)).run(feed)
    assert sum(evaluate(launch.traffic, {}) >= 300 * 20 * 4 for launch in program.kernels) == 2


def test_appending_a_states_own_row_shares_no_kernel_with_appending_anothers():
    model = parse(
        """(float[n,4] a, float[n,4] b) => (float[m,4] longer_a, float[m,4] longer_b, float[1,4] y) {
            row = Slice(a, last, end, axis)
            new = Neg(row)
            longer_a = Concat<axis = 0>(a, new)
            longer_b = Concat<axis = 0>(b, new)
            y = ReduceSum(b, axis)
        }""",
        last=[-1], end=[1 << 30], axis=[0],
    )  # fmt: skip
    program = redkiln.compile(model, "cpu", state={"longer_a": "a", "longer_b": "b"})
    state, (a, b) = program.new_state(), noise(2, 3, 4)
    state["a"], state["b"] = a, b
    program.run({}, state=state)
    np.testing.assert_array_equal(state["b"], np.concatenate([b, -a[-1:]]))


def test_an_update_that_two_states_take_stays_in_its_own():
    model = parse(
        """(float[6,4] a, float[6,4] b, int64[1,1] i, float[1,4] row) => (float[6,4] c, float[6,4] d) {
            c = ScatterND(a, i, row)
            d = Identity(c)
        }"""
    )
    program, rows = redkiln.compile(model, "cpu", state={"c": "a", "d": "b"}), noise(6, 4)
    state = program.new_state()
    for i in range(6):
        program.run({"i": np.array([[i]]), "row": rows[i : i + 1]}, state=state)
    np.testing.assert_array_equal([state["a"], state["b"]], [rows, rows])
