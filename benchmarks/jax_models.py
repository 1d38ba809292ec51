"""Training steps of Flax models through the plugin, beside XLA on the same device.

    python benchmarks/jax_models.py [gpt resnet cnn transformer] [--dtype float32] [--kernels]
    python benchmarks/jax_models.py --tiny --device cpu       # to try the script

Both sides run the same program, with another JAX_PLATFORMS. A time is the wall time of a step in a loop, with a
donated state and the batch on the device. "First" is the first step: tracing, compiling with empty caches, and
running. In float32, XLA multiplies in TF32 and redkiln does not. On a GPU, a 16-bit GPT has a second peer: XLA
with cuDNN's attention, which a program has to ask for.
"""

import argparse
import functools

import jax
import numpy as np
from harness import first_call, in_turn, kernel_times, require_close, wall_seconds
from jax_networks import NETWORKS, first_state, step

import redkiln.pjrt
from redkiln.pjrt import backend


def our_kernels(options):
    program = backend.device_for(redkiln.runtime.open_device(options.device)).last_run().pieces[0].program
    feed = {port.name: np.zeros(port.shape, port.dtype) for port in program.signature.inputs}
    return kernel_times(program.profile(feed, 3))


def prepare(name, side, options):
    redkiln.pjrt.initialize()  # An installed package's entry point does this.
    model, optimiser, *batch = NETWORKS[name](
        options.dtype, options.tiny, "cudnn" if side == "cuDNN" else None
    )
    state, batch = jax.block_until_ready(jax.device_put((first_state(model, optimiser, batch[0]), batch)))
    jitted, losses = jax.jit(functools.partial(step, model, optimiser), donate_argnums=0), []

    def call():
        nonlocal state
        state, loss = jitted(state, *batch)
        losses.append(loss)

    def wait():
        losses[-1].block_until_ready()

    _, first = first_call(lambda: (call(), wait()))
    wall_seconds(call, wait, 4)

    def measure():
        seconds = wall_seconds(call, wait, 2 if options.tiny else 20)
        kernels = our_kernels(options) if options.kernels and side == "redkiln" else []
        return seconds, first, np.array(losses[:3]), "\n".join([jax.devices()[0].device_kind, *kernels])

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["gpt", "resnet"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--tiny", action="store_true", help="one narrow layer")
    parser.add_argument("--kernels", action="store_true", help="also time each of our kernels")
    options = parser.parse_args()
    is_gpu, jobs = options.device == "cuda", {}
    xla = {"JAX_PLATFORMS": "cuda" if is_gpu else "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for name in options.names:
        jobs[name, "redkiln"] = {"JAX_PLATFORMS": "redkiln", "REDKILN_JAX_DEVICE": options.device}
        jobs[name, "XLA"] = xla
        if is_gpu and (name, options.dtype) == ("gpt", "bfloat16"):
            jobs[name, "cuDNN"] = xla
    results, pairs = in_turn(prepare, jobs, options), []
    for (name, side), (seconds, first, losses, facts) in results.items():
        print(
            f"{name} {side}: {seconds * 1e3:.3f} ms, first {first:.1f} s, losses {losses.round(3)}, on {facts}"
        )
        if side != "redkiln" and (ours := results.get((name, "redkiln"))):
            print(f"  ratio {seconds / ours[0]:.2f}, and of the first calls {first / ours[1]:.2f}")
            pairs.append((name, [ours[2]], [losses]))
    for pair in pairs:
        require_close(*pair, 1e-2)
    raise SystemExit(len(results) < len(jobs))


if __name__ == "__main__":
    main()
