"""Every template against ONNX Runtime, on the test device and on simulated chips of each kind."""

import numpy as np
import pytest
from models import WHOLE_MODELS, Model, check, templates
from template_cases import CASES

import redkiln

CI = pytest.mark.ci
CHIPS = ["gfx1100", "gfx942", "gfx1030", "sm_90"]
CHIPS += [pytest.param(chip, marks=CI) for chip in ("gfx900", "gfx90a", "gfx1201", "gfx950", "gfx908")]


def check_case(name, device, precision):
    template, make = CASES[name]
    assert template in templates(check(*make(), device, precision))


@pytest.mark.parametrize("precision", ["model", "fp16", pytest.param("bf16", marks=CI)])
@pytest.mark.parametrize("name", CASES)
def test_on_the_device(name, device, precision):
    check_case(name, device, precision)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("precision", [pytest.param("model", marks=CI), "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_on_the_simulator(name, chip, precision):
    check_case(name, f"sim:{chip}", precision)


@pytest.mark.parametrize("chip", ["gfx1100", "gfx1030", "gfx908", "gfx942"])
@pytest.mark.parametrize("name", ["matmul_weights", "conv_residual", "attention_masked"])
def test_bf16_on_the_simulator(name, chip):
    check_case(name, f"sim:{chip}", "bf16")


@pytest.mark.parametrize("precision", ["model", "fp16"])
@pytest.mark.parametrize("make", WHOLE_MODELS)
def test_whole_models_on_the_device(make, device, precision):
    check(*make(), device, precision)


@pytest.mark.parametrize("chip", CHIPS[:4])
@pytest.mark.parametrize("precision", [pytest.param("model", marks=CI), "fp16"])
@pytest.mark.parametrize("make", WHOLE_MODELS)
def test_whole_models_on_the_simulator(make, chip, precision):
    check(*make(), f"sim:{chip}", precision)


@pytest.mark.parametrize("where", [None, "sim:gfx1100"])
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int64, np.float64])
def test_blocks_share_a_row_of_any_type_and_open_length(dtype, where, device):
    m, random = Model(), np.random.default_rng(0)

    def values(length):
        x = random.integers(-100, 1, (3, length)) * (dtype != np.bool_)
        x[[0, 2], [length - 1, 0]] = 100, 7
        return x.astype(dtype)

    x = m.input(3, 200_003, value=values(200_003), declared=(3, "n"))
    program = check(m.proto(m.ReduceMax(x, [1])), m.feed, where or device)
    assert program.device.name == "cpu" or program.kernels[0].grid[0] > 3
    for length in 50_001, 900_000:
        (actual,) = program.run({x: (given := values(length))}).values()
        np.testing.assert_array_equal(actual, given.max(1, keepdims=True))
    assert len(program.plans) == 1


def test_blocks_that_share_many_sums_fit_shared_memory():
    m = Model()
    tall = [m.input(value=np.zeros((), np.float16), declared=(8191, 1024)) for _ in range(8)]
    program = redkiln.compile(m.proto(*(m.ReduceSum(x, [0]) for x in tall)), "sim:gfx1100")
    assert templates(program) == ["rows"]


def test_a_factor_whose_padding_starts_within_a_vector():
    m = Model()
    padded = m.Pad(m.Slice(m.input(40, 32), [0], [29], [1]), [0, 0, 0, 3])
    check(m.proto(m.linear(padded, 32, 24)), m.feed, "sim:sm_90")


def test_a_factor_that_lies_at_an_odd_place_in_a_concat():
    m = Model()
    parts = [m.Relu(m.linear(m.input(40, 16), 16, width)) for width in (3, 32, 5)]
    check(m.proto(m.Concat(*parts, axis=1), m.linear(parts[1], 32, 24)), m.feed, "sim:sm_90")
