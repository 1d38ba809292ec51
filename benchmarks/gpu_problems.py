"""Thirty of rocMLIR's forward problems in fp16, beside cuBLAS, cuDNN and PyTorch's fused attention.

    python benchmarks/gpu_problems.py FOLDER [--tune quick [--seconds 60]] [--json FILE]

FOLDER holds the lists tier1-{gemm,conv,attention}-configs. Ten evenly spaced problems come from each,
once every type is fp16 and repeats are gone. Both sides get the problem's own layouts, except that
redkiln may rearrange a convolution's filter beforehand. Both are checked against PyTorch in fp32.
Many problems take less time than a launch from Python, so each side is timed as a graph of 20 runs
in a row, the best of three. A ratio is the peer's time over ours.
"""

import argparse
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import numpy as np
from harness import geometric_mean, require_close, torch_seconds
from onnx import numpy_helper

import redkiln
from redkiln.tuning import Tuning, lists, notation
from redkiln.tuning.models import problem_model

DEVICE, PER_LIST, CHAIN, PROCESSES = "cuda", 10, 20, 12


def choose(folder):
    for kind in "gemm", "conv", "attention":
        keys = {}
        for _, problem in lists.read(min(Path(folder).glob(f"tier1-{kind}-configs*"))):
            if problem.kind == kind and problem.flags.get("F", 1) == 1:
                key = re.sub(
                    r"(-t|-out_datatype) \S+", r"\1 f16", re.sub(r"^conv\S*", "convfp16", problem.key)
                )
                keys[key] = notation.parse(key)
        problems = list(keys.values())
        yield from (problems[i] for i in np.linspace(0, len(problems) - 1, PER_LIST).round().astype(int))


def model_of(*problems):
    return problem_model(*problems, constant_weights=False)


def fill_caches(problem):
    """Ours and the driver's. A failure here comes again, and is reported, when the problem is measured."""
    with redkiln.compile(model_of(problem), DEVICE) as program:
        program.run({port.name: np.zeros(port.shape, port.dtype) for port in program.signature.inputs})


def gemm(flags, a, b):
    return (a.mT if flags["transA"] else a) @ (b.mT if flags["transB"] else b)


def conv(flags, x, w):
    from torch.nn.functional import conv2d

    x = x.permute([flags["I"].index(axis) for axis in "NGC01"]).flatten(1, 2)
    strides, pads, dilations = ([flags[name] for name in pair] for pair in ("uv", "pq", "lj"))
    y = conv2d(x, w, None, strides, pads, dilations, flags["g"]).unflatten(1, (flags["g"], -1))
    return y.permute(["NGC01".index(axis) for axis in flags["O"]]).contiguous()


def attention(flags, q, k, v, *bias):
    from torch.nn.functional import scaled_dot_product_attention

    if flags["with-attn-scale"]:
        raise ValueError("PyTorch's fused attention has no scale for each score")
    # Its fused kernels need four axes, the last of them dense.
    swaps = flags["transQ"], not flags["transK"], flags["transV"]
    q, k, v = ((x.mT if swap else x).contiguous()[None] for x, swap in zip((q, k, v), swaps, strict=True))
    options = {"is_causal": flags["causal"], "scale": 1.0, "enable_gqa": q.shape[1] != k.shape[1]}
    y = scaled_dot_product_attention(q, k, v, *(x[None] for x in bias), **options)[0]
    return y.mT.contiguous() if flags["transO"] else y


def measure(problem, peer_seconds=None):
    import torch

    torch.manual_seed(0)
    proto, flags = model_of(problem), problem.flags
    peer = {"gemm": gemm, "conv": conv, "attention": attention}[problem.kind]
    with redkiln.compile(proto, DEVICE) as program:
        ports = program.signature.inputs
        inputs = [torch.randn(port.shape, dtype=torch.float16, device=DEVICE) for port in ports]
        if problem.kind == "attention":
            inputs[0] *= flags["head_dim_qk"] ** -0.5
        feed = {port.name: x.cpu().numpy() for port, x in zip(ports, inputs, strict=True)}
        if problem.kind == "conv":
            w = next(x for x in map(numpy_helper.to_array, proto.graph.initializer) if x.ndim == 4)
            order = torch.channels_last if flags["f"].endswith("C") else torch.contiguous_format
            inputs.append(torch.tensor(w, device=DEVICE).contiguous(memory_format=order))
        torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = False
        expected = [peer(flags, *(x.float() for x in inputs)).cpu().numpy()]
        error = require_close("redkiln", program.run(feed).values(), expected, 3e-3)
        times = [seconds for _, seconds in program.profile(feed, CHAIN)]
    if peer_seconds is None:
        torch.backends.cudnn.benchmark = True
        chain, results = torch_seconds(
            lambda: [peer(flags, *inputs) for _ in range(CHAIN)], repeats=3, pick=min
        )
        require_close("PyTorch", [results[-1].cpu().numpy()], expected, 1e-2)
        peer_seconds = chain / CHAIN
    return {"peer": peer_seconds, "ours": sum(times), "kernels": len(times), "error": float(error)}


def measure_all(label, problems, pool, earlier):
    filling = [pool.submit(fill_caches, problem) for problem in problems]
    import torch  # Only now that the pool has forked.

    wait(filling)
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__, label)
    rows, ratios = {}, {}
    for problem in problems:
        try:
            rows[problem.key] = row = measure(problem, earlier.get(problem.key, {}).get("peer"))
            ratios.setdefault(problem.kind, []).append(ratio := row["peer"] / row["ours"])
            text = f"{ratio:5.2f}  peer {row['peer'] * 1e6:7.1f} us, ours {row['ours'] * 1e6:7.1f} us"
            text += f" in {row['kernels']}"
        except (Exception, SystemExit) as error:
            text = f"FAILED ({type(error).__name__}: {str(error)[:300]})"
        print(f"{text}  {re.sub(r' -[^ ]+ false', '', problem.key)}", flush=True)
    groups = ratios | {"all": [ratio for values in ratios.values() for ratio in values]}
    means = ", ".join(f"{kind} {geometric_mean(values):.2f}" for kind, values in groups.items() if values)
    print(f"Geometric means, {label}: {means}. Failed, and left out: {len(problems) - len(rows)}", flush=True)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--tune", help="also time after tuning at this level; use an empty tuning database")
    parser.add_argument("--seconds", type=float, help="the most that tuning may take")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    problems, results = list(choose(args.folder)), {}
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("fork")) as pool:
        for label in ("untuned", "tuned") if args.tune else ("untuned",):
            if label == "tuned":
                working = [problem for problem in problems if problem.key in results["untuned"]]
                redkiln.compile(
                    model_of(*working), DEVICE, tune=Tuning(args.tune, seconds=args.seconds)
                ).close()
            results[label] = measure_all(label, problems, pool, results.get("untuned", {}))
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
    raise SystemExit(any(len(rows) < len(problems) for rows in results.values()))


if __name__ == "__main__":
    main()
