"""What becomes one kernel, and what one plan serves."""

import numpy as np
import pytest
from models import (
    TOLERANCES,
    Model,
    assert_close,
    check,
    reference,
    small_cnn,
    small_detector,
    small_transformer,
    small_vision_transformer,
    templates,
    tokens,
)

import redkiln
from redkiln.compiler.lowering import fusion

DEVICES = pytest.mark.parametrize("where", ["cpu", "sim:gfx1100"])


def count(launches):
    """A split sum's second pass is a choice of speed, and no failure to fuse."""
    return len(launches) - sum(launch.config.get("split_k", 1) > 1 for launch in launches)


def launches(proto, feed):
    shapes = {name: x.shape for name, x in feed.items()}
    return redkiln.compile(proto, "sim:gfx1100", shapes=shapes, precision="fp16").kernels


def narrow_resnet50():
    """ResNet-50's 53 convolutions and their norms, with an eighth of the channels."""
    m = Model()

    def layer(x, channels, filters, size, stride=1):
        y = m.conv(x, channels, filters, size, strides=[stride] * 2)
        shift, mean = m.noise(2, filters, scale=0.1)
        return m.BatchNormalization(y, 1 + shift, shift, mean, 1 + mean**2)

    x, channels = m.Relu(layer(m.input(1, 3, 64, 64), 3, 8, 7, 2)), 8
    x = m.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks, stride in [(8, 3, 1), (16, 4, 2), (32, 6, 2), (64, 3, 2)]:
        for block in range(blocks):
            y = m.Relu(layer(x, channels, width, 1))
            y = m.Relu(layer(y, width, width, 3, 1 if block else stride))
            shortcut = x if block else layer(x, channels, 4 * width, 1, stride)
            x, channels = m.Relu(m.Add(layer(y, width, 4 * width, 1), shortcut)), 4 * width
    return m.proto(m.Gemm(m.Flatten(m.GlobalAveragePool(x)), m.noise(10, channels), transB=1)), m.feed


@pytest.mark.parametrize(
    "make, most",
    [(small_cnn, 13), (small_detector, 18), (small_vision_transformer, 8), (narrow_resnet50, 57)],
)
def test_whole_models_take_few_kernels(make, most):
    assert count(launches(*make())) <= most


def test_an_encoder_of_six_layers_takes_at_most_48_kernels():
    found = launches(*small_transformer(layers=6))
    assert count(found) <= 48
    assert sum("attention" in launch.template for launch in found) == 6


@DEVICES
def test_a_product_takes_its_bias_activation_and_residual(where):
    m = Model()
    x = m.input(19, 24)
    assert len(check(m.proto(m.Add(m.Gelu(m.linear(x, 24, 24)), x)), m.feed, where).kernels) == 1


@DEVICES
@pytest.mark.parametrize("newest_first", [False, True])
def test_the_concats_of_a_dense_block_share_one_buffer(where, newest_first):
    m = Model()
    parts = [m.conv(m.input(1, 4, 6, 5), 4, 16, 1)]
    for count in range(4):
        joined = m.Concat(*(parts[::-1] if newest_first else parts), axis=1)
        parts.append(m.Relu(m.conv(joined, 16 + 8 * count, 8)))
    first = check(m.proto(parts[-1]), m.feed, where).kernels[0]
    assert first.traffic == 4 * (30 * (4 + 16) + 16 * 5)


@DEVICES
def test_producers_write_into_a_concat(where):
    m = Model()
    left, right = (m.Relu(m.linear(m.input(19, n), n, n + 8)) for n in (16, 24))
    kernels = check(m.proto(m.Concat(left, right, axis=1)), m.feed, where).kernels
    assert len(kernels) == 2 and all(any("MatMul" in node for node in x.sources) for x in kernels)


@DEVICES
def test_products_of_one_input_merge(where):
    m = Model()
    x = m.input(19, 32)
    left, right = (m.Tanh(m.linear(x, 32, 16)) for _ in range(2))
    assert len(check(m.proto(m.MatMul(left, m.Transpose(right))), m.feed, where).kernels) == 2


@DEVICES
def test_spelled_out_attention_is_one_kernel(where):
    m = Model()
    q, keys, v = (m.input(2, 3, n, 16) for n in (19, 27, 27))
    scores = m.Mul(m.MatMul(q, m.Transpose(keys, perm=[0, 1, 3, 2])), 0.25)
    y = m.MatMul(m.Softmax(m.Add(scores, m.input(2, 1, 1, 27))), v)
    (template,) = templates(check(m.proto(y), m.feed, where))
    assert "attention" in template


@DEVICES
def test_a_spelled_out_norm_is_one_kernel(where):
    m = Model()
    x = m.Add(m.input(7, 45), m.input(7, 45))
    centred = m.Sub(x, m.ReduceMean(x, [-1]))
    y = m.Div(centred, m.Sqrt(m.Add(m.ReduceMean(m.Mul(centred, centred), [-1]), 1e-5)))
    assert len(check(m.proto(y), m.feed, where).kernels) == 1


@DEVICES
def test_views_cost_no_kernel(where):
    m = Model()
    x = m.Transpose(m.Reshape(m.input(6, 35), [6, 5, 7]), perm=[2, 0, 1])
    x = m.Pad(m.Slice(x, [5], [0], [0], [-2]), [0, 1, 0, 0, 0, 2])
    y = m.Flatten(m.Add(m.Expand(m.Unsqueeze(x, [0]), [2, 1, 1, 1]), m.input(2, 1, 7, 1)), axis=2)
    assert len(check(m.proto(y), m.feed, where).kernels) == 1


@pytest.mark.parametrize("where, precision", [("cpu", "model"), ("sim:gfx1100", "fp16")])
def test_one_plan_serves_several_sequence_lengths(where, precision):
    proto, _ = small_transformer()
    program = redkiln.compile(proto, where, precision=precision)
    for length in (24, 40, 56):
        feed = tokens(1, length)
        assert_close(program.run(feed), reference(proto, feed), TOLERANCES[precision])
    assert len(program.plans) == 1


@DEVICES
def test_fp16_keeps_the_declared_types_and_exact_integers(where):
    m = Model()
    y = m.linear(m.input(5, 16), 16, 8)
    large = m.Add(m.input(value=np.int64([2**40 + 1, 4097])), 2)
    half = m.Neg(m.input(value=np.float16([1.5, -2])))
    program = check(m.proto(y, large, half, m.Greater(large, 4099)), m.feed, where, "fp16")
    kinds = [x.dtype.name for x in program.run(m.feed).values()]
    assert kinds == ["float32", "int64", "float16", "bool"]


def test_a_dense_block_with_more_concats_than_a_kernel_writes_to(monkeypatch):
    monkeypatch.setattr(fusion, "_MOST_DELIVERIES", 2)
    m = Model()
    parts = [m.Relu(m.linear(m.input(2, 8), 8, 8))]
    for count in range(1, 6):
        parts.append(m.Tanh(m.linear(m.Concat(*parts, axis=1), 8 * count, 8)))
    check(m.proto(parts[-1]), m.feed, "cpu")


def test_a_rows_value_that_only_another_kernel_works_out():
    m = Model()
    x = m.input(8200, 4)
    totals = m.ReduceSum(x, [1])
    scaled = m.Mul(m.linear(m.Mul(x, x), 4, 4), m.Add(totals, m.input(1)))
    check(m.proto(scaled, m.ReduceMax(totals)), m.feed, "sim:gfx1100")
