"""Each test is a fault that random graphs, or reading the compiler, brought to light."""

import numpy as np
import pytest
from differential.compare import examine
from models import Model, check
from onnx_harness import agree, noise, parse

import redkiln


@pytest.mark.parametrize("keep_max, keep_sum", [(0, 1), (1, 0)])
def test_totals_that_broadcast_along_the_other_axis_are_no_softmax(device, keep_max, keep_sum):
    m = Model()
    logits = m.MatMul(m.input(5, 8), m.input(8, 5))
    raised = m.Exp(m.Sub(logits, m.ReduceMax(logits, [-1], keepdims=keep_max)))
    weights = m.Div(raised, m.ReduceSum(raised, [-1], keepdims=keep_sum))
    check(m.proto(m.MatMul(weights, m.input(5, 8))), m.feed, device)


def test_siblings_that_gate_each_other_keep_their_own_gates(device):
    m = Model()
    x = m.input(3, 4)
    a, b = (m.MatMul(x, m.noise(4, 8)) for _ in range(2))
    gated = m.Mul(a, m.Sigmoid(b)), m.Mul(b, m.Sigmoid(a))
    check(m.proto(*(m.ReduceMax(y, [0]) for y in gated)), m.feed, device)


@pytest.mark.parametrize("target", ["gfx1030", "gfx1100", "gfx942", "sm_90"])
def test_very_many_tiny_products_find_a_config(target):
    m = Model()
    check(m.proto(m.MatMul(m.input(2600, 3, 2), m.input(2600, 2, 1))), m.feed, f"sim:{target}")


@pytest.mark.parametrize("weighted", ["product", "batched product", "convolution"])
def test_an_open_depth_meets_a_weight(device, weighted):
    m = Model()
    x = m.input(2, 8, 5, 8, declared=["n", "c", "h", "w"])
    batch = (2, 8) if weighted == "batched product" else ()
    y = m.conv(x, 8, 24, 1) if weighted == "convolution" else m.MatMul(x, m.noise(*batch, 8, 24))
    check(m.proto(y), m.feed, device)


def test_the_deepest_head_in_fp32_fits_a_matrix_core():
    m = Model()
    weights = m.Softmax(m.Mul(m.MatMul(m.input(20, 256), m.input(256, 40)), 1 / 16))
    check(m.proto(m.MatMul(weights, m.input(40, 256))), m.feed, "sim:gfx942")


@pytest.mark.parametrize("op, width", [("LogSoftmax", 1), ("Softmax", 7), ("Softmax", 3000)])
def test_a_scaled_logit_less_its_own_maximum_is_zero(device, op, width):
    m = Model()
    check(m.proto(getattr(m, op)(m.Mul(m.input(6, width), 3.3e12))), m.feed, device)


def test_attention_with_huge_scaled_logits(device):
    m = Model()
    weights = m.Softmax(m.Mul(m.MatMul(m.input(16, 16), m.input(16, 64)), 3.3e12))
    check(m.proto(m.MatMul(weights, m.input(64, 16))), m.feed, device)


@pytest.mark.parametrize("kernel, strides, groups", [((3, 3), (2, 2), 1), ((1, 5), (2, 3), 2)])
def test_an_infinity_reaches_only_its_own_window_of_a_transposed_convolution(device, kernel, strides, groups):
    text = f"(float[1, 4, 5, 6] x) => (y) {{ y = ConvTranspose <strides = {[*strides]}, group = {groups}> (x, w) }}"
    x = noise(1, 4, 5, 6)
    x[0, 1, 2, 3] = np.inf
    agree(parse(text, w=noise(4, 3, *kernel, seed=1)), {"x": x}, device=device)


def test_no_indices_that_the_data_picks_from_an_empty_tensor(device):
    text = "(float[0] x, int64 n) => (y) { i = Range (zero, n, one) y = Gather (x, i) }"
    model, x = parse(text, zero=np.int64(0), one=np.int64(1)), np.zeros(0, np.float32)
    agree(model, {"x": x, "n": np.array(0)}, device=device)
    with pytest.raises(redkiln.Error, match=r"nothing to gather|out of range"):
        redkiln.compile(model, device).run({"x": x, "n": np.array(2)})


def test_boxes_whose_four_coordinates_are_an_open_size(device):
    text = (
        "(float[1, n, k] boxes, float[1, 2, n] scores) => (y) { y = NonMaxSuppression (boxes, scores, most) }"
    )
    agree(parse(text, most=np.int64([5])), {"boxes": noise(1, 9, 4), "scores": noise(1, 2, 9)}, device=device)


def test_a_symmetric_resize_picks_the_pixel_that_onnx_runtime_does(device):
    text = """(float[4, 33] x) => (y) {
        y = Resize <coordinate_transformation_mode = "half_pixel_symmetric", nearest_mode = "floor"> (x, "", "", sizes)
    }"""
    agree(parse(text, sizes=np.int64([17, 1])), {"x": noise(4, 33)}, device=device)


def test_a_few_rows_whose_one_element_the_data_picks():
    text = "(float[4, 1] x, bool[1] m) => (y) { c = Compress <axis = 1> (x, m) y = MatMul (c, w) }"
    agree(parse(text, w=noise(1, 9)), {"x": noise(4, 1), "m": np.ones(1, bool)}, device="sim:sm_90")


def test_rows_that_join_their_reductions_in_another_order_have_their_own_kernel():
    assert examine(101714, ["cpu"], 0) is None


def test_a_window_whose_only_position_lies_in_the_padding():
    assert examine(108685, ["cpu"], 0) is None


def test_a_loops_body_shares_no_kernel_that_reads_a_states_sizes():
    text = """(float[n] past, float[n] x, int64 count) => (float[n] present, float[n] y, float[n] z) {
        present = Add (past, x)
        y = Tanh (x)
        z = Loop <body = g (int64 i, bool go, float[n] a) => (bool on, float[n] b) {
            on = Identity (go)
            b = Tanh (x)
        }> (count, "", x)
    }"""
    program, x = redkiln.compile(parse(text), "cpu", state="auto"), noise(40)
    results = program.run({"x": x, "count": np.array(2)}, program.new_state())
    np.testing.assert_allclose(list(results.values()), np.tanh([x, x]), rtol=1e-6)


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_softmax_along_an_axis_of_one_element_or_none(is_kept):
    text = """(bool[1] keep, float[1, 2, n] x) => (float[?, 2, n] y) {
        found = NonZero (keep)
        places = Squeeze (found, zero)
        kept = Gather (x, places)
        y = LogSoftmax <axis = 0> (kept)
    }"""
    feed = {"keep": np.array([is_kept]), "x": noise(1, 2, 9)}
    results = redkiln.compile(parse(text, zero=np.int64([0])), "sim:gfx1100").run(feed)
    np.testing.assert_array_equal(results["y"], np.zeros((int(is_kept), 2, 9), np.float32), strict=True)


def test_a_wide_masked_load_whose_upper_half_is_never_read():
    assert examine(202477, ["cpu:x86-64-v3"], 0) is None
