"""A fed position decides shapes, and must not cost a plan at each step."""

import numpy as np
import pytest
from onnx_harness import assert_close, noise, parse, reference

import redkiln
from redkiln.errors import InputError

STEP = """(float[1, 8] x, float[24, 8] old_cache, int64[1] old_count) => (y, new_cache, new_count) {
    new_count = Add (old_count, one)
    place = Slice (table, old_count, new_count)
    q = Add (x, place)
    row = Unsqueeze (old_count, one)
    new_cache = ScatterND (old_cache, row, q)
    keys = Slice (new_cache, zero, new_count)
    scores = Gemm <transB = 1> (q, keys)
    weights = Softmax (scores)
    y = MatMul (weights, keys)
}"""


def steps(count):
    """The model, then each feed with ONNX Runtime's outputs."""
    model, cache, found = (
        parse(STEP, one=[1], zero=[0], table=noise(24, 8)),
        np.zeros((24, 8), np.float32),
        [],
    )
    for number in range(count):
        feed = {"x": noise(1, 8, seed=number), "old_cache": cache, "old_count": np.int64([number])}
        (expected,) = reference(model, feed)
        found.append((feed, expected))
        cache = expected[1]
    return model, found


def test_a_fed_position_stops_making_plans(device):
    model, found = steps(9)
    program = redkiln.compile(model, device)
    for feed, expected in found:
        assert_close(program.run(feed)["y"], expected[0])
    assert len(program.plans) == 4


@pytest.mark.parametrize("where", ["cpu", "sim:gfx1100"])
def test_a_position_in_the_state_needs_one_plan(where):
    model, found = steps(6)
    program = redkiln.compile(model, where, state={"new_cache": "old_cache", "new_count": "old_count"})
    state = program.new_state()
    for feed, expected in found:
        assert_close(program.run({"x": feed["x"]}, state)["y"], expected[0])
    assert len(program.plans) == 1


def test_a_bundle_reads_a_fed_position(tmp_path):
    model, found = steps(3)
    redkiln.build(model, "cpu").save(tmp_path / "step.rkb")
    program = redkiln.load(tmp_path / "step.rkb", "cpu")
    for feed, expected in found:
        assert_close(program.run(feed)["y"], expected[0])


def test_what_must_be_known_keeps_a_plan_for_each_value():
    model = parse("(float[2, 3, 2, 3, 2] x, int64[1] axes) => (float y) { y = ReduceSum (x, axes) }")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    program, x = redkiln.compile(model, "cpu"), noise(2, 3, 2, 3, 2)
    for axis in range(5):
        assert_close(program.run({"x": x, "axes": np.int64([axis])})["y"], x.sum(axis, keepdims=True))
    with pytest.raises(InputError, match="'axes' decides a shape"):
        redkiln.build(model, "cpu")


def test_a_size_that_no_kernel_can_read_keeps_a_plan_for_each_value():
    model = parse(
        """(float[1, 2, 12] x, float[3, 2, 8] w, int64[1] width) => (y) {
            part = Slice (w, zero, width, two)
            y = Conv (x, part)
        }""",
        zero=[0],
        two=[2],
    )
    feeds = [{"x": noise(1, 2, 12), "w": noise(3, 2, 8), "width": np.int64([n])} for n in range(1, 7)]
    expected, program = reference(model, *feeds), redkiln.compile(model, "cpu")
    for feed, wanted in zip(feeds, expected, strict=True):
        assert_close(program.run(feed)["y"], wanted[0])
