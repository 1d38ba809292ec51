"""Whole models in fp16 on an NVIDIA GPU, beside PyTorch, each side as one graph with its inputs on the device.

    python benchmarks/gpu_models.py FOLDER resnet50 bert bert:32 [--eager-only] [--tune quick] [--json FILE]

Both sides' outputs are checked against ONNX Runtime before they are timed. A ratio is the faster
peer's time over ours.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
from harness import geometric_mean, load_model, our_seconds, require_close, torch_seconds
from peers import peer_for, to_device

import redkiln


def time_peers(proto, feed, expected, eager_only):
    torch.backends.cudnn.benchmark = True
    module, inputs = peer_for(proto), [to_device(feed[port.name], "cuda") for port in proto.graph.input]
    peers = {"eager": module}
    if not eager_only:
        torch.compiler.reset()
        peers["torch.compile"] = torch.compile(module, options={"freezing": True}, dynamic=False)
    seconds = {}
    for label, function in peers.items():
        seconds[label], outputs = torch_seconds(function, *inputs)
        require_close(label, [x.cpu().numpy() for x in outputs], expected, 2e-2)
    return seconds


def time_ours(proto, feed, expected, portable=False, **options):
    os.environ["REDKILN_PORTABLE"] = str(int(portable))
    database = tempfile.TemporaryDirectory()  # so that no run profits from another's tuning
    os.environ["REDKILN_TUNING_DB"] = os.path.join(database.name, "tuning.sqlite")
    start, shapes = time.perf_counter(), {name: array.shape for name, array in feed.items()}
    with database, redkiln.compile(proto, "cuda", shapes=shapes, precision="fp16", **options) as program:
        compiling = time.perf_counter() - start
        error = require_close("redkiln", program.run(feed).values(), expected, 1e-2)
        seconds = our_seconds(program, feed)
        return {"seconds": seconds, "error": error, "kernels": len(program.kernels), "compile": compiling}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument("--portable", action="store_true", help="also time the portable profile, untuned")
    parser.add_argument("--tune", help="also time after tuning at this level")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    variants = {"untuned": {}} | ({"tuned": {"tune": args.tune}} if args.tune else {})
    variants |= {"portable": {"portable": True}} if args.portable else {}
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    rows = {}
    for name in args.names:
        proto, feed = load_model(args.folder, name)
        expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)
        peers = time_peers(proto, feed, expected, args.eager_only)
        ours = {label: time_ours(proto, feed, expected, **options) for label, options in variants.items()}
        print(name, ", ".join(f"{label} {seconds * 1e3:.3f} ms" for label, seconds in peers.items()))
        for label, result in ours.items():
            result["ratio"] = min(peers.values()) / result["seconds"]
            text = "{kernels} kernels, error {error:.1e}, compiled in {compile:.1f} s, ratio {ratio:.2f}"
            print(f"  redkiln {label}: {result['seconds'] * 1e3:.3f} ms,", text.format(**result), flush=True)
        rows[name] = {"peers": peers, "redkiln": ours}
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
    single = [row["redkiln"] for name, row in rows.items() if ":" not in name]
    for label in variants if single else ():
        print(
            f"Geometric mean at batch 1, {label}: {geometric_mean(row[label]['ratio'] for row in single):.2f}"
        )


if __name__ == "__main__":
    main()
