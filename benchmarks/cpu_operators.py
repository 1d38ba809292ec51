"""Single operators on the CPU, beside ONNX Runtime, in processor time on one thread each.

    python benchmarks/cpu_operators.py [PATTERN]

A ratio is our best time over ONNX Runtime's. The exit status is 1 if any is above 3, or a result differs.
"""

import argparse
import os
import re
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from harness import geometric_mean

import redkiln

LIMIT = 3
random = np.random.default_rng(0)


class Weight:
    def __init__(self, array):
        self.array = array


def noise(*shape, dtype="float32"):
    return random.standard_normal(shape).astype(dtype)


def whole(limit, *shape, dtype="int64"):
    return random.integers(0, limit, shape).astype(dtype)


def boxes(count, reach, size):
    corners = random.random((count, 2), "float32") * reach
    return np.concatenate([corners, corners + np.asarray(size, "float32")], 1)


# What an operand in cpu_operators.txt may use. Anything but an array becomes a constant.
NAMES = {
    "np": np,
    "x": noise,
    "n": whole,
    "boxes": boxes,
    "u": lambda *shape: random.random(shape, "float32"),
    "h": lambda *shape: noise(*shape, dtype="float16"),
    "d": lambda *shape: noise(*shape, dtype="float64"),
    "b": lambda *shape: whole(2, *shape, dtype="bool"),
    "u8": lambda *shape: whole(128, *shape, dtype="uint8"),
    "w": lambda *shape: Weight(noise(*shape) / 8),
    "w8": lambda *shape: Weight(whole(64, *shape, dtype="int8")),
    "const": Weight,
    "shuffled": random.permutation,
}


def model_of(line):
    """`Operator<attributes> | operands | number of results`."""
    head, operands, *count = line.split("|")
    feed, weights, names = {}, [], []
    for number, operand in enumerate(eval(f"[{operands}]", NAMES)):
        names.append("" if operand is None else f"a{number}")
        if isinstance(operand, np.ndarray):
            feed[names[-1]] = np.ascontiguousarray(operand)
        elif operand is not None:
            array = operand.array if isinstance(operand, Weight) else np.asarray(operand)
            is_plain_float = array.dtype == np.float64 and not isinstance(operand, Weight)
            weights.append(
                onnx.numpy_helper.from_array(array.astype("f") if is_plain_float else array, names[-1])
            )
    results = [f"y{number}" for number in range(int(count[0]) if count else 1)]
    node = onnx.parser.parse_node(f"{','.join(results)} = {head}()")
    node.input.extend(names)
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    outputs = list(map(onnx.helper.make_empty_tensor_value_info, results))
    if node.domain:  # ONNX cannot infer those.
        outputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in results]
    graph = onnx.helper.make_graph([node], "operator", inputs, outputs, weights)
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def best(run):
    times = []
    while len(times) < 3 or sum(times) < 0.1:  # A shared cache can slow a few runs several times.
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def agrees(ours, theirs):
    ours, theirs = np.float64(ours), np.float64(theirs)
    return ours.shape == theirs.shape and np.linalg.norm(ours - theirs) <= 1e-2 * np.linalg.norm(theirs)


def compare(line, device):
    model, feed = model_of(line)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    with redkiln.compile(model, device) as program:
        is_right = all(map(agrees, program.run(feed).values(), session.run(None, feed)))
        return best(lambda: program.run(feed)), best(lambda: session.run(None, feed)), is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    os.environ["REDKILN_THREADS"] = "1"
    ratios, failures = [], 0
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if line and not line.startswith("#") and re.search(args.pattern, line):
            ours, theirs, is_right = compare(line, args.device)
            ratios.append(ours / theirs)
            verdict = "WRONG" if not is_right else "SLOW" if ratios[-1] > LIMIT else ""
            failures += bool(verdict)
            print(
                f"{verdict:5} {ratios[-1]:6.2f} {ours * 1e3:8.2f} ms {theirs * 1e3:8.2f} ms  {line}",
                flush=True,
            )
    print(f"{len(ratios)} operators: geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
