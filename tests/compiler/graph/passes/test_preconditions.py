"""Models that come close to what a rewrite or a folding assumes."""

import numpy as np
from models import Model, check, templates


def test_siblings_that_read_one_of_earlier_siblings():
    m = Model()
    x = m.input(4, 16)
    trunk, first = (m.Relu(m.linear(x, 16, 16)) for _ in range(2))
    second, third = (m.Relu(m.linear(trunk, 16, 16)) for _ in range(2))
    heads = [m.linear(y, 16, 3) for y in (first, second, third)]
    assert len(templates(check(m.proto(*heads), m.feed, "cpu"))) == 5


def test_dequantised_weights_that_are_truncated():
    m = Model()
    weights = m.DequantizeLinear(m.random.integers(-100, 100, (128, 64), np.int8), 0.03)
    check(m.proto(m.MatMul(m.input(4, 128), m.Cast(m.Cast(weights, to=6), to=1))), m.feed, "cpu")


def test_a_fixed_image_with_open_padding():
    m = Model()
    pads = m.Concat(np.zeros(7, np.int64), m.Shape(m.input(5, declared=["n"])), axis=0)
    check(m.proto(m.Conv(m.Pad(m.input(1, 3, 8, 8), pads), m.input(8, 3, 3, 3))), m.feed, "cpu")


def test_the_inverse_of_a_constant_whose_determinant_underflows():
    m = Model()
    inverse = m.Inverse(np.eye(128) / 1000, domain="com.microsoft")
    check(m.proto(m.Add(m.input(128, 128), inverse)), m.feed, "cpu")


def test_many_tiny_matrices_take_no_block_each():
    m = Model()
    program = check(m.proto(m.MatMul(m.input(2803, 3, 5), m.input(2803, 5, 2))), m.feed, "sim:gfx1100")
    assert [launch.template for launch in program.kernels] == ["elementwise"]
