"""Give a model an operator of your own. Usage: python examples/custom_operator.py [DEVICE]"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import redkiln
from redkiln import kernel as k
from redkiln.runtime import open_device

MODEL = onnx.parser.parse_model("""
<ir_version: 9, opset_import: ["" : 20, "com.example" : 1]>
gated (float[rows, 16] x, float[16, 64] weights) => (float[rows, 32] y) {
    both = MatMul(x, weights)
    gated = com.example.SwiGlu<slope = 1.5>(both)
    y = Relu(gated)
}""")


@k.jit
def swiglu(x, out, slope=1.0):
    i, width = k.global_id(), out.shape[1]
    if i < out.size:
        row, column = i // width, i % width
        gate = x[row, column]
        out[i] = gate * k.math.sigmoid(slope * gate) * x[row, width + column]


def halve_columns(x, *, slope=1.0):
    return k.TensorType(x.dtype, (x.shape[0], x.shape[1] // 2))


SWIGLU = k.Operator("com.example", "SwiGlu", swiglu, halve_columns)


def main(name="auto"):
    rng, device = np.random.default_rng(0), open_device(name)
    feed = {
        "x": rng.standard_normal((10, 16), np.float32),
        "weights": rng.standard_normal((16, 64), np.float32),
    }
    gate, value = np.split(feed["x"].astype(np.float64) @ feed["weights"], 2, axis=1)
    expected = np.maximum(gate / (1 + np.exp(-1.5 * gate)) * value, 0)

    program = redkiln.compile(MODEL, device, operators=[SWIGLU])
    np.testing.assert_allclose(program.run(feed)["y"], expected, rtol=1e-4, atol=1e-4)

    # A bundle holds the compiled kernel, so loading it needs none of the Python above.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "gated.rkb")
        redkiln.build(MODEL, [device.target], shapes={"x": (10, 16)}, operators=[SWIGLU]).save(path)
        np.testing.assert_allclose(redkiln.load(path, device).run(feed)["y"], expected, rtol=1e-4, atol=1e-4)
    print(f"The model and its bundle are right on {device}: {[launch.name for launch in program.kernels]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
