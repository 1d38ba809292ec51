"""Every template on random awkward sizes with random configs, on each kind of chip, with both index types."""

import random

import numpy as np
import onnx.parser
import onnx.reference
import pytest
from models import CPUS, TOLERANCES, Model, assert_close, reference
from random_configs import CoveringConfigs, RandomConfigs, compile_with
from template_cases import GPU_TEMPLATES, attention_gradients

import redkiln
from redkiln.codegen.language import Builder
from redkiln.compiler.lowering import analysis
from redkiln.core.dtypes import I64

AWKWARD = [
    1,
    2,
    3,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    23,
    24,
    31,
    33,
    40,
    47,
    63,
    64,
    65,
    72,
    97,
    127,
    129,
    136,
    200,
    257,
    520,
]
FAMILIES = {}


class Free(int):
    """A size that the model may leave open."""


class Drawn(Model):
    def __init__(self, seed):
        self.draw = random.Random(seed)
        super().__init__(seed=self.draw.getrandbits(32))
        self.pick, self.is_open = self.draw.choice, self.draw.random() < 0.3

    def size(self, most, least=1):
        return self.pick([n for n in AWKWARD if least <= n <= most])

    def free(self, most, least=1):
        return Free(self.size(most, least))

    def fed(self, *shape, value=None):
        declared = [f"n{n}" if self.is_open and isinstance(n, Free) else int(n) for n in shape]
        return self.input(*shape, value=value, declared=declared)

    def image(self, channels, least, most):
        """In the caller's layout, or in that of a convolution."""
        shape = self.pick([1, 2]), self.pick([4, channels]), self.free(most, least), self.free(most, least)
        return self.fed(*shape) if shape[1] == channels else self.conv(self.fed(*shape), 4, channels, 1)

    def window(self, sizes):
        pads = [self.draw.randrange(size) for size in sizes * 2]
        return {"strides": [self.pick([1, 2, 3]) for _ in sizes], "pads": pads}


def family(template, narrows=True):
    """The function gives a Drawn model's outputs. Unless it `narrows`, they depend on exact comparisons."""
    return lambda function: FAMILIES.setdefault(function.__name__, (template, narrows, function))


@family("elementwise")
def views(m):
    x = m.fed(m.size(3), m.free(65, 5), m.size(200, 5))
    stepped = m.Slice(x, [m.pick([0, 1])], [999], [2], [m.pick([2, 3, 4, 5])])
    mirrored = m.Pad(x, [0, 1, 3, 0, 2, 4], mode=m.pick(["reflect", "edge", "wrap"]))
    return m.Tanh(m.Transpose(x, perm=[0, 2, 1])), m.Neg(stepped), mirrored, m.Tile(x, [1, 1, 3])


@family("rows")
def reductions(m):
    x = m.fed(m.free(9, 2), m.free(65, 2), m.free(520, 2))
    return m.Softmax(x, axis=m.pick([0, 1, 2])), m.ReduceL1(x, m.draw.sample(range(3), m.pick([1, 2])))


@family("rows")
def columns(m):
    x = m.fed(m.size(2), m.free(257, 127), Free(m.size(257, 129) * 5))
    row = m.fed(1, m.feed[x].shape[1])
    return m.ReduceMax(x, [1]), m.ReduceSumSquare(x, [0, 1]), m.MatMul(row, x)


@family("pool")
def pools(m):
    sizes, pool = [m.pick([2, 3, 5]), m.pick([1, 2, 3, 7])], m.pick([m.MaxPool, m.AveragePool])
    return [pool(m.image(m.size(40), 15, 33), kernel_shape=sizes, **m.window(sizes))]


@family("depthwise")
def depthwise(m):
    channels, sizes = m.size(40, 2), [m.pick([1, 3, 5]), m.pick([2, 3, 7])]
    x = m.image(channels, 7, 24)
    return [m.conv(x, channels, channels * m.pick([1, 2]), sizes, channels, **m.window(sizes))]


def factor(m, batch, rows, columns):
    if m.pick([False, True]):
        return m.Transpose(m.fed(batch, columns, rows), perm=[0, 2, 1])
    return m.fed(batch, rows, columns)


@family("matmul")
def products(m):
    batch, depth = m.size(3), m.free(520, 2)
    return [m.MatMul(factor(m, batch, m.free(136, 3), depth), factor(m, batch, depth, m.free(136, 3)))]


@family("matmul")
def thin_products(m):
    batch, depth, sides = m.size(3), m.free(520, 9), m.draw.sample([m.size(2), m.free(257, 9)], 2)
    return [m.MatMul(factor(m, batch, sides[0], depth), factor(m, batch, depth, sides[1]))]


@family("matmul")
def layers(m):
    inner, outer = m.size(520, 2), m.size(200, 2)
    return [m.Tanh(m.linear(m.Relu(m.linear(m.fed(m.free(136), 8), 8, inner)), inner, outer))]


@family("matmul")
def layers_with_norms(m):
    inner, outer, rows = m.size(520, 2), m.size(200, 2), m.free(136, 5)
    x = m.Relu(m.linear(m.fed(rows, 8), 8, inner))
    return [m.layer_norm(m.Add(m.linear(x, inner, outer), m.fed(rows, outer)), outer)]


@family("matmul")
def gated_layers_of_few_rows(m):
    inner, outer = m.size(520, 2), m.size(200, 2)
    x = m.layer_norm(m.fed(m.free(3), inner), inner)
    gated = m.Mul(m.Sigmoid(m.linear(x, inner, outer)), m.linear(x, inner, outer))
    return [m.MatMul(gated, m.Transpose(m.fed(m.free(65, 2), outer)))]


@family("matmul")
def quantised_layers(m):
    inner, outer, zeros = m.size(520, 15), m.size(200, 2), m.pick([None, "packed"])
    x = m.Relu(m.fed(m.free(9), inner))
    return [m.Tanh(m.quantised_linear(x, inner, outer, m.pick([4, 8]), m.pick([16, 32, 128]), zeros))]


@family("matmul", narrows=False)
def integer_products(m):
    shape = m.free(72), m.size(520, 2)
    x = m.fed(*shape, value=m.random.integers(0, 128, shape, np.uint8))
    return [m.MatMulInteger(x, m.random.integers(-64, 64, (shape[1], m.size(136)), np.int8), np.uint8(3))]


@family("conv")
def convolutions(m):
    groups, sizes = m.pick([1, 1, 3]), [m.pick([1, 2, 3]), m.pick([1, 3, 5])]
    channels, filters = groups * m.size(24, 2), groups * m.size(40)
    x = m.image(channels, 9, 17)
    return [m.conv(x, channels, filters, sizes, groups, dilations=[m.pick([1, 2]), 1], **m.window(sizes))]


@family("conv")
def three_by_three(m):
    channels, filters = m.size(40, 16), m.size(72, 16)
    x = m.conv(m.fed(1, 4, m.free(17, 15), m.free(17, 7)), 4, channels, 1)
    return [m.conv(m.conv(x, channels, filters), filters, 3, 1)]


@family("conv")
def separable_blocks(m):
    channels, filters, size = m.size(136, 2), m.size(136, 2), m.pick([3, 5])
    x = m.Relu(m.conv(m.fed(1, 4, m.free(17, 7), m.free(24, 7)), 4, channels, 1))
    y = m.conv(m.Clip(m.conv(x, channels, channels, size, channels), 0.0, 6.0), channels, filters, 1)
    return [m.conv(m.Concat(y, x, axis=1), filters + channels, 3, 1)]


@family("conv")
def wide_convolutions(m):
    channels, filters, sizes = m.size(40, 8), m.size(136, 8), [m.pick([1, 3, 7]), m.pick([1, 3])]
    x = m.conv(m.fed(m.size(2), 4, m.free(17, 7), m.free(17, 7)), 4, channels, 1)
    return [
        m.conv(m.Relu(m.conv(x, channels, filters, sizes, strides=[m.pick([1, 1, 2])] * 2)), filters, 3, 1)
    ]


@family("elementwise")
def dilated_transposes(m):
    groups, sizes = m.pick([1, 2]), [m.pick([2, 3]), m.pick([1, 2, 4])]
    x, weight = m.image(3 * groups, 7, 17), m.noise(3 * groups, m.size(9), *sizes)
    return [
        m.ConvTranspose(
            x, weight, group=groups, dilations=[m.pick([2, 3]), m.pick([1, 4])], **m.window(sizes)
        )
    ]


@family("attention")
def attention(m):
    heads, queries, keys, depth = m.size(3), m.free(97), m.free(200, 8), m.size(72, 8)
    scores = m.MatMul(m.fed(heads, queries, depth), factor(m, heads, depth, keys))
    logits = m.Add(m.Mul(scores, depth**-0.5), m.fed(queries, keys))
    return [m.MatMul(m.Softmax(logits), factor(m, heads, keys, m.size(72, 8)))]


@family("attention")
def causal_attention(m):
    heads, queries, depth = m.size(2), m.pick([m.size(3), m.size(257, 9)]), m.pick([40, 64, 128, 160, 256])
    keys = max(queries, m.size(520, 8))
    q, key, v = (m.fed(heads, n, depth) for n in (queries, keys, keys))
    logits = m.Mul(m.MatMul(q, m.Transpose(key, perm=[0, 2, 1])), depth**-0.5)
    visible = np.arange(keys) - np.arange(queries)[:, None] <= keys - queries
    return [m.MatMul(m.Softmax(m.Where(visible, logits, -np.inf)), v)]


@family("attention_backward")
def gradients_of_attention(m):
    heads, queries, keys = m.size(2), m.free(136, 129), Free(m.pick([257, 264]))
    depth, value_depth = m.size(40, 8), m.size(40, 8)
    q, of_result = m.fed(heads, queries, depth), m.fed(heads, queries, value_depth)
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    visible = m.fed(queries, keys, value=(ahead <= m.size(136)) & (ahead > -m.size(200, 9)))
    factors = factor(m, heads, depth, keys), factor(m, heads, keys, value_depth)
    return attention_gradients(m, q, *factors, of_result, lambda x: m.Where(visible, x, -np.inf))


@family("scan")
def scans(m):
    return [m.CumSum(m.fed(m.size(3), m.free(97, 2), m.free(136, 2)), m.pick([1, 2]), reverse=m.pick([0, 1]))]


@family("sort", narrows=False)
def sorts(m):
    shape, dtype = (m.size(3), Free(m.size(520) * 3)), m.pick([np.float32, np.int64])
    values = (m.noise(*shape) * m.pick([3, 1e9])).round().astype(dtype)
    values[0, ::5] = np.finfo(dtype).max if dtype == np.float32 else np.iinfo(dtype).max
    count = m.pick([1, m.size(shape[1]), shape[1]])
    return m.TopK(m.fed(*shape, value=values + 0), [count], largest=m.pick([0, 1]), outputs=2)


@family("elementwise", narrows=False)  # A GPU folds the updates first, and the CPU merges them in order.
def scatters(m):
    rows, count, rest = m.free(520), m.free(257), m.pick([(), (m.size(520),), (3, m.size(17))])
    places = m.fed(count, 1, value=m.random.integers(-rows, rows, (count, 1)))
    merge = m.pick(["none", "add", "max"])
    return [m.ScatterND(m.fed(rows, *rest), places, m.fed(count, *rest), reduction=merge)]


@family("fold", narrows=False)
def regions(m):
    count, x = m.free(9), m.fed(2, m.size(5), 17, 23)
    corners = m.random.uniform(0, 12, (count, 2))
    boxes = np.float32(np.hstack([corners, corners + m.random.uniform(0.5, 14, (count, 2))]))
    operands = x, m.fed(count, 4, value=boxes), m.fed(count, value=m.random.integers(0, 2, count))
    bins = {"output_height": m.size(3), "output_width": m.size(9)}
    return [m.RoiAlign(*operands, mode=m.pick(["avg", "max"]), sampling_ratio=m.pick([0, 0, 2]), **bins)]


@family("search", narrows=False)
def positions(m):
    return [m.NonZero(m.Less(m.fed(m.free(9, 2), m.free(520, 64)), m.pick([-2.0, 0.0, 2.0])))]


@family("suppress", narrows=False)
def suppression(m):
    count = m.free(200, 5)
    boxes, scores = m.fed(2, count, 4), m.fed(2, m.size(3), count)
    return [m.NonMaxSuppression(boxes, scores, [m.size(40)], [0.3], m.pick(["", [0.5], [9.0]]))]


@family("elimination", narrows=False)
def determinants(m):
    shape = m.free(3), *[m.free(72, 2)] * 2
    return [m.Det(m.fed(*shape, value=np.linalg.qr(m.noise(*shape)).Q * np.float32(1.1)))]


@family("matmul", narrows=False)
def long_transforms(m):
    x = m.fed(m.free(3), m.pick([100, 128]), m.pick([1, 2]))
    is_real = m.feed[x].shape[-1] == 1
    return [m.DFT(x, m.pick(["", 128, 256]), 1, **{"onesided" if is_real else "inverse": m.pick([0, 1])})]


@family("copies", narrows=False)
def loops(m):
    hidden, inner = m.size(17), m.size(17)
    weights = (m.noise(1, hidden, n, scale=0.2) for n in (inner, hidden))
    return m.RNN(m.fed(m.free(5, 2), m.free(3), inner), *weights, hidden_size=hidden, outputs=2)


class Large(Drawn):
    """Mostly with the largest sizes, since only those are offered the tiles that real models get."""

    def size(self, most, least=1):
        return most if self.draw.random() < 0.8 else super().size(most, max(least, most // 2))


def expected_of(proto, feed):
    if proto.graph.node[0].op_type != "DFT":
        return reference(proto, feed)
    # ONNX Runtime's transform of 100 points is itself 1e-5 from exact. This one is NumPy's.
    evaluator = onnx.reference.ReferenceEvaluator(proto)
    return dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))


def run_sample(name, seed, device, is_wide, monkeypatch):
    template, narrows, build = FAMILIES[name]
    m, index_types, enter = Drawn(f"{name}{seed}{device}"), set(), Builder.__enter__
    proto = m.proto(*build(m))
    monkeypatch.setattr(Builder, "__enter__", lambda self: index_types.add(self.index_type) or enter(self))
    if is_wide:
        monkeypatch.setattr(analysis, "_REACH_OF_32_BITS", 0)
    precision = m.pick(["model", "fp16", "fp16"]) if narrows else "model"
    program = compile_with(RandomConfigs(seed), proto, device, precision)
    assert_close(program.run(m.feed), expected_of(proto, m.feed), TOLERANCES[precision])
    assert template in {launch.template for launch in program.plans[0].launches}
    assert not is_wide or index_types == {I64}


CHIPS = [f"sim:{chip}" for chip in ("gfx1100", "gfx942", "sm_90", "gfx1030", "gfx1201", "gfx900", "gfx950")]


def coverings():
    """Each kind of main loop, with the tiles that large problems get."""
    for name, chips in {
        "wide_convolutions": ["gfx1100 fp16", "gfx1030 fp16", "gfx942 model"],
        "three_by_three": ["gfx1201 model"],
        "layers_with_norms": ["gfx1201 fp16", "gfx942 fp16", "gfx900 model", "sm_90 fp16"],
        "attention": ["gfx1100 fp16", "gfx942 fp16"],
    }.items():
        yield from (pytest.param(name, *chip.split(), marks=pytest.mark.ci) for chip in chips)


@pytest.mark.parametrize("name, chip, precision", list(coverings()))
def test_any_two_traits_of_a_config_work_together(name, chip, precision):
    """One config among thousands seldom has the two that clash."""
    template, _, build = FAMILIES[name]
    m = Large(f"{name}0sim:{chip}{precision}")
    proto, choose = m.proto(*build(m)), CoveringConfigs(template, seed=0, strength=2)
    expected = expected_of(proto, m.feed)
    for _ in choose.turns():
        with compile_with(choose, proto, f"sim:{chip}", precision) as program:
            assert_close(program.run(m.feed), expected, TOLERANCES[precision])


def samples():
    """Each family meets 4, 8 and 16 lanes, three kinds of GPU, and both index types on either."""
    for number, name in enumerate(FAMILIES):
        for turn in range(3):
            marks, is_wide = [pytest.mark.ci] * (turn > 0), (number + turn) % 2 == 1
            yield pytest.param(name, CPUS[(number + turn) % 3], is_wide, marks=marks)
            yield pytest.param(name, CHIPS[(number + 2 * turn) % len(CHIPS)], not is_wide, marks=marks)


@pytest.mark.parametrize("name, where, is_wide", list(samples()))
def test_any_size_and_config(name, where, is_wide, monkeypatch):
    run_sample(name, 0, where, is_wide, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_any_size_and_config_on_a_gpu(name, is_wide, device, monkeypatch):
    run_sample(name, int(is_wide), device, is_wide, monkeypatch)


@pytest.mark.parametrize(
    "name",
    [
        "thin_products",
        "sorts",
        "scans",
        *(pytest.param(x, marks=pytest.mark.ci) for x in ("products", "three_by_three")),
    ],
)
def test_cpu_kernels_stay_inside_their_scratch(name, monkeypatch):
    """The simulator checks each access against its own array, which native code does not."""
    monkeypatch.setattr(
        Drawn, "size", lambda self, most, least=1: self.pick([n for n in AWKWARD if n >= least][:4])
    )
    run_sample(name, 0, "sim:x86-64-v3", False, monkeypatch)


def test_no_template_is_left_out():
    assert {template for template, _, _ in FAMILIES.values()} >= GPU_TEMPLATES


@pytest.mark.parametrize("where", [CPUS[0], CHIPS[0]])
def test_inverses_of_any_size(where):
    text = "g (float[2, n, n] x) => (float[2, n, n] y) { y = com.microsoft.Inverse (x) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]> {text}')
    program = redkiln.compile(model, where)
    for size in 9, 5, 33:
        x = np.linalg.qr(Model().noise(2, size, size)).Q
        np.testing.assert_allclose(program.run({"x": x})["y"], np.linalg.inv(np.float64(x)), atol=1e-5)


@pytest.mark.parametrize("count, is_fed", [(0, True), (2, True), (2, False)])
def test_regions_with_no_samples(count, is_fed):
    m, boxes = Model(), np.zeros((count, 4), np.float32)
    y = m.RoiAlign(
        m.input(1, 2, 5, 5), m.input(value=boxes) if is_fed else boxes, np.zeros(count, int), output_height=2
    )
    (actual,) = redkiln.compile(m.proto(y), "cpu").run(m.feed).values()
    np.testing.assert_array_equal(actual, np.zeros((count, 2, 2, 1), np.float32), strict=True)
