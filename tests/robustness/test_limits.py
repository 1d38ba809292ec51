"""Small files that ask for endless work are refused, or cost no more than they seem to."""

import itertools
import os

import numpy as np
import onnx
import pytest
from models import Model, check
from onnx import helper, numpy_helper

import redkiln


def model_of(nodes, shape=(2,), functions=(), sparse=(), **constants):
    graph = helper.make_graph(
        nodes,
        "hostile",
        [helper.make_tensor_value_info("x", 1, shape)],
        [helper.make_tensor_value_info("y", 1, None)],
        [
            x if isinstance(x, onnx.TensorProto) else numpy_helper.from_array(np.array(x), name)
            for name, x in constants.items()
        ],
        sparse_initializer=sparse,
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("own", 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions)


def one(op, *inputs, **attributes):
    return [helper.make_node(op, inputs, ["y"], **attributes)]


def nested(depth, calls):
    """Each function calls the next `calls` times."""
    names, bodies = ["x", *map(str, range(calls - 1)), "y"], [one("Sin", "x")]
    for level in range(depth):
        bodies.append(
            [helper.make_node(f"f{level}", [a], [b], domain="own") for a, b in itertools.pairwise(names)]
        )
    functions = [
        helper.make_function("own", f"f{n}", ["x"], ["y"], body, []) for n, body in enumerate(bodies[:-1])
    ]
    return model_of(bodies[-1], functions=functions)


def sparse(count):
    values, positions = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
    return model_of(one("Identity", "w"), sparse=[helper.make_sparse_tensor(values, positions, [count])])


REFUSED = {
    "nodes, counting": lambda: nested(40, 2),
    "levels of functions": lambda: nested(2000, 1),
    "5,000 axes": lambda: model_of(one("Relu", "x"), [1] * 5000),
    "71 axes": lambda: model_of(one("Reshape", "x", "s"), s=[1] * 70 + [2]),
    "elements in a tensor": lambda: model_of(one("Expand", "x", "s"), s=[1 << 40, 1 << 30, 2]),
    "elements in a sparse tensor": lambda: sparse(1 << 40),
    "34,359,738,368 pieces": lambda: model_of(one("Split", "x", num_outputs=1 << 35)),
    "268,435,456 pieces": lambda: model_of(one("SplitToSequence", "x"), [1 << 28]),
    "does not fit": lambda: model_of(
        one("Neg", "w"), w=onnx.TensorProto(name="w", data_type=1, dims=[1 << 40])
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_model_beyond_a_limit_is_refused(words):
    with pytest.raises(redkiln.Error, match=words):
        redkiln.build(REFUSED[words]().SerializeToString(), "sim:gfx1100")


def test_nesting_within_the_limit_works(device):
    x = np.float32([1, 2])
    np.testing.assert_allclose(redkiln.compile(nested(60, 1), device).run({"x": x})["y"], np.sin(x), 1e-6)


def test_a_huge_broadcast_is_not_folded():
    nodes = [helper.make_node("ConstantOfShape", ["s"], ["a"]), *one("ReduceSum", "a")]
    (plan,) = redkiln.build(model_of(nodes, s=[1 << 37]), "sim:gfx1100").plans
    assert plan.launches and not plan.weights


def test_concats_that_double_a_tensor_are_not_flattened_for_ever(device):
    m = Model()
    x = m.input(3)
    for _ in range(14):
        x = m.Concat(x, x, axis=0)
    assert len(check(m.proto(x), m.feed, device).kernels) < 1000


def test_weights_in_a_pipe_are_not_waited_for(tmp_path):
    weight = onnx.TensorProto(name="w", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value="pipe")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "m.onnx").write_bytes(model_of(one("Neg", "w"), w=weight).SerializeToString())
    with pytest.raises(redkiln.Error, match="not a file"):
        redkiln.build(tmp_path / "m.onnx", "cpu")


@pytest.mark.parametrize("name", [b"x" * 5000, b"\xff\xfe", b"a\0b"], ids=["long", "not UTF-8", "NUL"])
def test_weights_under_an_impossible_name_are_refused(tmp_path, name):
    weight = onnx.TensorProto(name="w", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value="?" * len(name))
    data = model_of(one("Neg", "w"), w=weight).SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data.replace(b"?" * len(name), name))
    with pytest.raises(redkiln.Error):
        redkiln.build(tmp_path / "m.onnx", "cpu")


def test_an_output_too_large_for_memory_says_its_size_and_leaves_the_program_usable(device):
    m = Model()
    x = m.input(4, declared=["n"])
    cube = m.Mul(m.Mul(x, m.Unsqueeze(x, [1])), m.Unsqueeze(x, [1, 2]))
    program = check(m.proto(cube), m.feed, device)
    with pytest.raises(redkiln.runtime.errors.OutOfMemoryError, match=r"864,000,\d{3},\d{3},\d{3} bytes"):
        program.run({"x0": np.ones(60_000, np.float32)})
    assert program.run({"x0": np.float32([1, 2, 3, 4])})[cube].sum() == 1000
