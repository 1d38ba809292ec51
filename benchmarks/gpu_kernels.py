"""Single large kernels in fp16 on an NVIDIA GPU: products beside cuBLAS, and the rest beside a plain copy.

python benchmarks/gpu_kernels.py [--tune quick]
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from harness import our_seconds, require_close, torch_seconds
from onnx import TensorProto, helper, numpy_helper

import redkiln

ROWS, COLUMNS = 32768, 2048  # 128 MB in and 128 MB out, several times the largest cache


def one_node(op, shapes, constants=(), **attributes):
    random = np.random.default_rng(0)
    feed = {
        f"x{i}": random.standard_normal(shape, np.float32).astype(np.float16)
        for i, shape in enumerate(shapes)
    }
    weights = [numpy_helper.from_array(array, f"w{i}") for i, array in enumerate(constants)]
    node = helper.make_node(op, [*feed, *(weight.name for weight in weights)], ["y"], **attributes)
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, x.shape) for name, x in feed.items()]
    graph = helper.make_graph(
        [node], op, inputs, [helper.make_tensor_value_info("y", TensorProto.FLOAT16, None)], weights
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)]), feed


def measure(proto, feed, reference, **options):
    """Our time, once the result has matched `reference` in fp32, and the inputs as PyTorch's."""
    inputs = [torch.from_numpy(array).cuda() for array in feed.values()]
    with redkiln.compile(proto, "cuda", **options) as program:
        actual, expected = program.run(feed)["y"], reference(*(x.float() for x in inputs)).cpu().numpy()
        require_close("redkiln", [actual[::7]], [expected[::7]], 2e-3)
        return our_seconds(program, feed, 40), inputs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tune", help="tune at this level first")
    options = {"tune": level} if (level := parser.parse_args().tune) else {}
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    for m, n, k in (4096, 4096, 4096), (4096, 3072, 768):
        ours, inputs = measure(*one_node("Gemm", [(m, k), (n, k)], transB=1), F.linear, **options)
        theirs, _ = torch_seconds(F.linear, *inputs, repeats=40)
        print(
            f"{m}x{n}x{k}: cuBLAS {theirs * 1e6:.1f} us, redkiln {ours * 1e6:.1f} us, ratio {theirs / ours:.2f}"
        )
    ones = np.ones(COLUMNS, np.float16)
    for op, constants, reference in (
        ("Gelu", [], F.gelu),
        ("Softmax", [], lambda x: x.softmax(-1)),
        ("LayerNormalization", [ones, ones], lambda x: F.layer_norm(x, (COLUMNS,)) + 1),
    ):
        ours, (x,) = measure(*one_node(op, [(ROWS, COLUMNS)], constants), reference)
        copy, _ = torch_seconds(torch.empty_like(x).copy_, x, repeats=40)
        print(f"{op}: copy {copy * 1e6:.1f} us, redkiln {ours * 1e6:.1f} us, ratio {copy / ours:.2f}")


if __name__ == "__main__":
    main()
