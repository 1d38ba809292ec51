"""Values at the edge: integers that overflow, signed zeros, infinities, and operands that must fail a run."""

import numpy as np
import pytest
from onnx_harness import DEVICES, Fed, agree, check, fed, integers, noise, parse, reference, runner, single
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import redkiln
from redkiln.compiler.graph.ir import ShapeMismatch

SPECIAL = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan])


def assert_same_bits(model, feed, device):
    expected = reference(model, feed)[0]
    for actual, wanted in zip(runner(model, device)(feed), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-6)
        np.testing.assert_array_equal(np.signbit(actual[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("device", DEVICES)
def test_totals_of_int32_do_not_wrap(device):
    names = "Mean", "Sum", "L1", "L2", "SumSquare", "Prod"
    nodes = " ".join(f"{name} = Reduce{name} (x, axes)" for name in names)
    x = np.int32([[2**30] * 6, [-(2**30)] * 6, [2**30] * 3 + [-(2**30)] * 3, [-3, -4, 1, 1, 1, -3]])
    agree(parse(f"(int32[4, 6] x) => ({', '.join(names)}) {{ {nodes} }}", axes=[1]), {"x": x}, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_the_mean_of_int64_is_exact(device):
    x = np.concatenate(
        [integers(-(2**63), 2**63, 20, 7), integers(2**62, 2**63, 4, 7), integers(-9, 9, 40, 7)]
    )
    totals = [sum(row) for row in x.tolist()]
    model = parse("(int64[64, 7] x) => (int64[64] y) { y = ReduceMean <keepdims = 0> (x, axes) }", axes=[1])
    assert runner(model, device)({"x": x})[0].tolist() == [n // 7 if n > 0 else -(-n // 7) for n in totals]


def test_means_of_nothing():
    check("ReduceMean", Fed(np.zeros(0, "i4")))
    check("ReduceMean", Fed(np.zeros(0, "f4")))
    check("AveragePool", fed(1, 1, 2), kernel_shape=[2], pads=[1, 1], dilations=[3], opset=19)


def test_powers_of_mixed_types():
    check("Pow", Fed(np.float32([-1, -1, 2])), Fed(np.int64([2**24 + 1, 2**40 + 1, -2])), device="cpu")
    check("Pow", Fed(np.int32([1, -1, 0])), Fed(np.int64([2**32, 2**32 + 1, 2**32])))
    bases, exponents = np.int32([range(1, 21)]).T, np.float32([0, 0.5, 1, 2, 3, 5, 7])
    check("Pow", Fed(bases), Fed(exponents), device="cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_padding_keeps_the_sign_of_zero(device):
    text = "(float[70] x) => (a, b, c) { a = Pad (x, n, minus) b = Pad (x, n, plus) c = Reciprocal (a) }"
    model = parse(text, n=[1, 1], minus=np.float32(-0.0), plus=np.float32(0))
    assert_same_bits(model, {"x": noise(70)}, device)
    assert_same_bits(*single("Pad", fed(3), pads=[1, 1], value=-0.0, opset=10), "graph")


@pytest.mark.parametrize("device", DEVICES)
def test_zeros_and_infinities_in_functions(device):
    nodes = "a = Sign (x) b = Sinh (x) c = Asinh (x) d = Clip (x, low) e = Clip (x, , low)"
    model = parse(f"(float[7] x) => (a, b, c, d, e) {{ {nodes} }}", low=np.float32(0.5))
    assert_same_bits(model, {"x": SPECIAL}, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_only_an_integer_divisor_of_0_fails(op, device):
    """The zeros that a kernel loads beyond a tensor's end are no divisors."""
    text = f"(int32[n] a, int32[n] b) => (y, z) {{ q = {op} (a, b) y = Pad (q, pads) z = ReduceSum (q) }}"
    model, feed = (
        parse(text, pads=[2, 3]),
        {"a": integers(-99, 99, 37, dtype="i4"), "b": np.full(37, -7, "i4")},
    )
    expected, run = reference(model, feed)[0], runner(model, device)
    for actual, wanted in zip(run(feed), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)
    feed["b"][20] = 0
    with pytest.raises(redkiln.Error, match="divisor of 0"):
        run(feed)


@pytest.mark.parametrize(
    "node", ["ArgMax (kept)", "ArgMin (kept)", 'Pad <mode = "edge"> (kept, pads)', "Resize (kept, , , size)"]
)
def test_an_operand_that_the_data_leaves_empty_fails(node):
    model = parse(
        f"(float[9] x, bool[9] c) => (y) {{ kept = Compress (x, c) y = {node} }}", pads=[1, 1], size=[4]
    )
    feed = {"x": noise(9), "c": noise(9, seed=1) > 0}
    expected, run = reference(model, feed)[0][0], runner(model, "cpu")
    np.testing.assert_array_equal(run(feed)[0], expected)
    with pytest.raises(redkiln.Error):
        run(feed | {"c": np.zeros(9, bool)})


GROUPED = *(fed(1, 1, 16),) * 3, *(fed(1, 1, 3, 16),) * 2
TABLES = noise(9, 8), noise(6, 8), None, noise(8), noise(8)


@pytest.mark.parametrize(
    "op, good, bad, operands, options",
    [
        (
            "com.microsoft.RotaryEmbedding",
            [[1, 0]],
            [[-1, 0]],
            (fed(1, 2, 4), ..., noise(5, 2), noise(5, 2)),
            {},
        ),
        (
            "com.microsoft.EmbedLayerNormalization",
            np.int32([[1]]),
            [[-1]],
            (..., None, *TABLES),
            {"outputs": 2},
        ),
        ("RoiAlign", [0], [-1], (fed(1, 1, 4, 4), Fed(np.float32([[0, 0, 3, 3]])), ...), {}),
        ("NonMaxSuppression", np.float32([0.5]), [1.5], (fed(1, 3, 4), fed(1, 1, 3), [5], ...), {}),
        (
            "com.microsoft.GroupQueryAttention",
            np.int32([2]),
            [9],
            (*GROUPED, ..., np.int32(3)),
            {"num_heads": 1, "kv_num_heads": 1, "outputs": 3},
        ),
        (
            "com.microsoft.MultiHeadAttention",
            np.int32([2]),
            [3],
            (*GROUPED[:3], None, None, None, *GROUPED[3:], ...),
            {"num_heads": 1, "outputs": 3},
        ),
    ],
)
def test_what_is_out_of_range_for_onnx_runtime_fails(op, good, bad, operands, options):
    model, feed = single(op, *(Fed(good) if x is ... else x for x in operands), **options)
    agree(model, feed)
    name = f"x{[x is ... for x in operands].index(True)}"
    feed[name] = np.array(bad, feed[name].dtype)
    with pytest.raises((Fail, InvalidArgument, RuntimeException)):
        reference(model, feed)
    with pytest.raises(ShapeMismatch, match="node 'tested' got"):
        runner(model, "graph")(feed)


def test_an_old_split_needs_equal_parts():
    model = parse("(float[4] x) => (float a, float b, float c) { a, b, c = Split (x) }", 13)
    with pytest.raises(redkiln.Error, match="no 3 equal parts"):
        runner(model, "graph")({"x": noise(4)})


@pytest.mark.parametrize("upper", [0, 1])
def test_diagonals_beyond_32_bits(upper):
    run, x = runner(single("Trilu", fed(3, 5), Fed(np.int64(0)), upper=upper)[0], "cpu"), noise(3, 5)
    for k in 1, 2**31, 2**32 + 1, -(2**32), -(2**31) - 1:
        (actual,) = run({"x0": x, "x1": np.array(k)})
        np.testing.assert_array_equal(actual, (np.triu if upper else np.tril)(x, np.clip(k, -9, 9)))
