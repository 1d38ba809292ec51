"""Each axis of each template with a size that is known only in the run, and may be 0.

With at most one element, every index along the axis folds to 0. The simulator sees a stray access.
"""

import itertools

import numpy as np
import pytest
from models import Model, assert_close, reference
from random_configs import RandomConfigs, compile_with

import redkiln
from redkiln.compiler.templates.gpu.matmul_config import INTERLEAVED

SIZES = {"a": 3, "b": 5, "c": 8, "d": 20, "e": 6}
CASES = {}


class Picked(Model):
    """Axes are named by letters. Along those named `letter`, the first input picks some of `most` elements."""

    def __init__(self, letter, most, by_data):
        super().__init__()
        self.letter, self.sizes = letter, SIZES | {letter: most}
        if by_data:
            self.picks = [np.arange(most) < count for count in (most, 0, 1)]
            self.places = self.Squeeze(self.NonZero(self.input(value=self.picks[0])), [0])
        else:  # The input is never shorter than 2, so one plan may serve all.
            self.picks = [np.arange(-2, count) for count in (most, 0, 1)]
            self.places = self.Slice(self.input(value=self.picks[0], declared=["n"]), [2], [2 + most])

    def fed(self, letters):
        x = self.input(*(self.sizes.get(letter) or int(letter) for letter in letters))
        for axis, letter in enumerate(letters):
            x = self.Gather(x, self.places, axis=axis) if letter == self.letter else x
        return x


def case(letters):
    return lambda function: CASES.update({(function.__name__, x): function for x in letters})


@case("abd")
def views(m):
    x = m.fed("abd")
    joined = [m.Concat(x, m.Tanh(x), x, axis=axis) for axis in range(3)]
    return m.Transpose(x), m.Pad(x, [1] * 6), m.Tile(x, [2, 2, 2]), m.Reshape(x, [-1]), *joined


@case("abd")
def totals(m):
    x = m.fed("abd")
    return [m.ReduceSum(x, axes, keepdims=0) for axes in ([0], [1], [2], [0, 2], [0, 1, 2])]


@case("abd")
def softmaxes(m):
    return [m.LogSoftmax(m.fed("abd"), axis=axis) for axis in range(3)]


@case("ad")
def totals_beside_elements(m):
    x = m.fed("ad")
    total = m.ReduceSum(x, [1])
    rest = m.Add(x, total)
    return m.Cos(total), m.Transpose(rest), m.Reshape(m.Neg(rest), [-1]), m.ReduceL1(rest, [1])


@case("a")
def squares(m):
    x = m.fed("aa")
    rest = m.Add(x, m.ReduceSum(x, [1]))
    return rest, m.Reshape(m.Transpose(rest), m.Shape(x), allowzero=1), m.MatMul(x, x)


@case("abcd")
def products(m):
    return m.Cos(m.MatMul(m.fed("adc"), m.fed("acb"))), m.MatMul(m.fed("dc"), m.Transpose(m.fed("bc")))


@case("cd")
def thin_products(m):
    return m.Cos(m.MatMul(m.fed("1c"), m.fed("cd"))), m.Cos(m.MatMul(m.fed("dc"), m.fed("c1")))


@case("a")
def layers(m):
    x = m.layer_norm(m.fed("ac"), 8)
    return m.layer_norm(m.linear(x, 8, 32), 32), m.linear(x, 8, 3)


@case("bcd")
def product_then_rows(m):
    y = m.MatMul(m.fed("bc"), m.fed("cd"))
    total = m.ReduceSum(y, [1])
    return m.Cos(total), m.Add(y, total)


@case("abcde")
def attention(m):
    return [m.Cos(m.MatMul(m.Softmax(m.MatMul(m.fed("abc"), m.fed("acd"))), m.fed("ade")))]


@case("abe")
def convolutions(m):
    x = m.Pad(m.fed("acbe"), [0, 0, 1, 1] * 2)
    return m.conv(x, 8, 16), m.conv(x, 8, 8, group=8), m.conv(m.conv(x, 8, 16, 1), 16, 16)


@case("be")
def windows_of_padding(m):
    x = m.fed("acbe")
    return m.conv(x, 8, 16, pads=[2] * 4), m.conv(x, 8, 8, group=8, pads=[2] * 4)


@case("abe")
def pools(m):
    x = m.Pad(m.fed("acbe"), [0, 0, 1, 1] * 2)
    return m.MaxPool(x, kernel_shape=[2, 2]), m.AveragePool(x, kernel_shape=[2, 2])


@case("abd")
def scans(m):
    return [m.CumSum(m.fed("abd"), axis) for axis in range(3)]


@case("ad")
def sorts(m):
    x = m.fed("ad")
    return m.TopK(x, m.Shape(x, start=1), outputs=2)


@case("a")
def peaks(m):
    return m.ArgMax(m.fed("ad"), axis=1), *m.TopK(m.fed("ad"), [2], outputs=2)


@case("ad")
def searches(m):
    x = m.fed("ad")
    return m.NonZero(m.Greater(x, 0.0)), *m.Unique(m.Reshape(x, [-1]), outputs=4)


@case("ad")
def suppression(m):
    return [m.NonMaxSuppression(m.fed("1d4"), m.fed("1ad"), [4], [0.5])]


@case("ad")
def scatters(m):
    updates = m.fed("ad")
    rows = m.Cast(m.Greater(updates, 0.0), to=7)
    return m.ScatterElements(m.fed("bd"), rows, updates, reduction="add"), m.GatherElements(m.fed("bd"), rows)


def assert_right(m, proto, program):
    for feed in (m.feed | {"x0": pick} for pick in m.picks):
        assert_close(program.run(feed), reference(proto, feed), 1e-5)


def samples():
    for (name, letter), (most, by_data) in itertools.product(CASES, [(1, True), (4, True), (4, False)]):
        yield pytest.param(name, letter, most, by_data, "sim:gfx1100", marks=[pytest.mark.ci] * (most > 1))
        if most == 1:
            yield pytest.param(name, letter, most, by_data, "cpu", marks=pytest.mark.ci)


@pytest.mark.parametrize("name, letter, most, by_data, where", list(samples()))
def test_an_axis_that_may_be_empty(name, letter, most, by_data, where):
    m = Picked(letter, most, by_data)
    proto = m.proto(*CASES[name, letter](m))
    assert_right(m, proto, redkiln.compile(proto, where))


def test_a_product_that_loads_ahead_of_a_depth_that_may_be_empty():
    m, choose = Picked("c", 200, True), RandomConfigs(0, lambda x: getattr(x, "schedule", 0) == INTERLEAVED)
    proto = m.proto(m.MatMul(m.fed("dc"), m.fed("cd")))
    assert_right(m, proto, compile_with(choose, proto, "sim:gfx1030"))
    assert any(map(choose.prefer, choose.chosen))
