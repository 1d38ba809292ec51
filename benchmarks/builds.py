"""What building costs, and what comes of it. Every build is `redkiln build` in fp16, with an empty cache.

    python benchmarks/builds.py FOLDER [cold layers memory load] [--iree BIN] [--device cuda]

cold    CPU seconds for gfx1100, workers included, and the peak memory of the largest process: medians of three.
        BIN holds iree-import-onnx and iree-compile (pip install iree-base-compiler).
layers  the same for one model at three depths, each ten times the last
memory  the plan's arena, over the most that its tensors hold at any one launch
load    from a ResNet-50 bundle to its first result, in a new process
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import redkiln
from redkiln.plan import Pointer
from redkiln.runtime import open_device

CHIP, WIDTH = "gfx1100", 64
PARTS = "cold", "layers", "memory", "load"
# A process inherits its parent's peak memory, so a small one must stand in between.
METER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
sys.exit(status)
"""
FIRST_RUN = """
import json, sys, time
marks = [time.perf_counter()]
import numpy, redkiln.runtime
marks.append(time.perf_counter())
device = redkiln.runtime.open_device(sys.argv[3])
marks.append(time.perf_counter())
redkiln.load(sys.argv[1], device).run(dict(numpy.load(sys.argv[2])))
marks.append(time.perf_counter())
print(json.dumps(numpy.diff(marks).tolist()))
"""


def cost(*command, **environment):
    """CPU seconds and peak megabytes. The kernel adds in those of every process that the command waited for."""
    meter = subprocess.run(
        [sys.executable, "-c", METER, *command], env=os.environ | environment, stdout=subprocess.PIPE
    )
    if meter.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed")
    return tuple(map(float, meter.stdout.split()))


def shapes_of(model):
    return {name: array.shape for name, array in np.load(model.with_suffix(".npz")).items()}


def build(model, bundle, target=CHIP):
    shapes = [f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in shapes_of(model).items()]
    with tempfile.TemporaryDirectory() as cache:
        options = "--target", target, "--precision", "fp16", "-o", bundle, *shapes
        return cost(sys.executable, "-m", "redkiln", "build", model, *options, REDKILN_CACHE_DIR=cache)


def build_with_iree(model, scratch, tools):
    proto, shapes = onnx.load(model), shapes_of(model)
    for port in proto.graph.input:
        for dim, length in zip(port.type.tensor_type.shape.dim, shapes[port.name], strict=True):
            dim.dim_value = length
    onnx.save(proto, fixed := scratch / "model.onnx")
    is_old = any(not opset.domain and opset.version < 17 for opset in proto.opset_import)
    text, upgrade = scratch / "model.mlir", ["--opset-version=17"] * is_old
    importing = cost(tools / "iree-import-onnx", fixed, *upgrade, "-o", text)
    # It stays in fp32, which it compiles far faster than it does with --iree-input-demote-f32-to-f16.
    options = "--iree-hal-target-device=hip", f"--iree-rocm-target={CHIP}"
    compiling = cost(tools / "iree-compile", text, *options, "-o", scratch / "model.vmfb")
    return importing[0] + compiling[0], max(importing[1], compiling[1])


def save_stack(path, layers):
    """Residual blocks of a LayerNorm and two products, each with weights of its own."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for i in range(layers):
        for name, shape in ("g", [WIDTH]), ("u", [WIDTH, WIDTH]), ("v", [WIDTH, WIDTH]):
            weights.append(numpy_helper.from_array(random.standard_normal(shape, np.float32), f"{name}{i}"))
        nodes += [
            helper.make_node("LayerNormalization", [f"x{i}", f"g{i}"], [f"a{i}"]),
            helper.make_node("MatMul", [f"a{i}", f"u{i}"], [f"b{i}"]),
            helper.make_node("Gelu", [f"b{i}"], [f"c{i}"]),
            helper.make_node("MatMul", [f"c{i}", f"v{i}"], [f"d{i}"]),
            helper.make_node("Add", [f"d{i}", f"x{i}"], [f"x{i + 1}"]),
        ]
    x, y = (helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [128, WIDTH]) for i in (0, layers))
    graph = helper.make_graph(nodes, "stack", [x], [y], weights)
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)]), path)
    np.savez(path.with_suffix(".npz"), x0=np.zeros((128, WIDTH), np.float32))


def arena_and_alive(plan):
    ends, uses = {}, {}

    def end(index):
        if index not in ends:
            buffer = plan.buffers[index]
            ends[index] = -(-max(map(end, buffer.above), default=0) // 256) * 256 + buffer.size
        return ends[index]

    for step, launch in enumerate(plan.launches):
        for argument in launch.arguments:
            if isinstance(argument, Pointer) and plan.buffers[argument.buffer].kind == "scratch":
                uses.setdefault(argument.buffer, []).append(step)
    alive = np.zeros(len(plan.launches), np.int64)
    for index, steps in uses.items():
        alive[steps[0] : steps[-1] + 1] += plan.buffers[index].size
    return max(map(end, uses)), alive.max()


def first_runs(model, bundle, device):
    build(model, bundle, open_device(device).target)
    # NVIDIA's driver compiles PTX the first time, and keeps the result.
    environment = os.environ | {"CUDA_CACHE_PATH": str(bundle.parent / "driver")}
    command = sys.executable, "-c", FIRST_RUN, bundle, model.with_suffix(".npz"), device
    for label in "the first time", "again":
        imports, driver, rest = json.loads(subprocess.check_output(command, env=environment))
        print(
            f"On {device}, {label}: imports {imports:.2f} s, driver {driver:.2f} s, load and run {rest:.2f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--models", nargs="+", default=["resnet50", "minilm", "bert"])
    parser.add_argument("--iree", type=Path, metavar="BIN")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    models = [args.folder / f"{name}.onnx" for name in args.models]
    sys.stdout.reconfigure(line_buffering=True)
    compileall.compile_dir(Path(redkiln.__file__).parent, quiet=1)  # as pip does, but not for a checkout
    with tempfile.TemporaryDirectory() as folder:
        scratch, bundle = Path(folder), Path(folder, "model.rkb")
        for model in models if "cold" in args.parts else ():
            sides = [partial(build, model, bundle)]
            sides += [partial(build_with_iree, model, scratch, args.iree)] if args.iree else []
            (seconds, peak), *others = np.median([[side() for side in sides] for _ in range(3)], axis=0)
            print(f"{model.stem}: redkiln {seconds:.1f} CPU s, {peak:.0f} MB")
            for theirs, peak in others:
                print(f"{model.stem}: IREE {theirs:.1f} CPU s, {peak:.0f} MB, ratio {theirs / seconds:.2f}")
        for layers in (10, 100, 1000) if "layers" in args.parts else ():
            save_stack(model := scratch / "stack.onnx", layers)
            print("{} layers: {:.1f} CPU s, {:.0f} MB".format(layers, *build(model, bundle)))
        for model in models if "memory" in args.parts else ():
            (plan,) = redkiln.build(model, CHIP, shapes=shapes_of(model), precision="fp16").plans
            arena, alive = arena_and_alive(plan)
            print(
                f"{model.stem}: arena {arena / 1e6:.2f} MB, alive {alive / 1e6:.2f} MB, {arena / alive:.2f} times"
            )
        if "load" in args.parts:
            first_runs(args.folder / "resnet50.onnx", bundle, args.device)


if __name__ == "__main__":
    main()
