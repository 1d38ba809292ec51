"""One token of a decoder of Llama-3.2-1B's shape in fp16 on an NVIDIA GPU, with `state=`, beside PyTorch.

    python benchmarks/decoding.py [CACHED_TOKENS...] [--no-compile] [--kernels]
    python benchmarks/decoding.py 16 --tiny --device cpu      # to try the script

The default is 256 and 4096 tokens. Both sides write the new row of each cache in place, and are timed as replays
of a graph. A ratio is the faster peer's time over ours. "From Python" is a whole call of `run`.
"""

import argparse

import torch
from harness import (
    PROFILES,
    in_turn,
    kernel_times,
    our_seconds,
    replay_seconds,
    require_close,
    torch_graph,
    wall_seconds,
)
from torch import nn

import redkiln

DEPTH = 64
REPLAYS = 100


def normed(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def decoder(layers=16, heads=32, shared=8, inner=8192, words=128_256):
    """It is exported without `in_place`: `state=` finds the rows that change."""
    width = heads * DEPTH

    class Decoder(nn.Module):
        in_place, sizes = False, (layers, width, shared)

        def __init__(self):
            super().__init__()
            sizes = [
                (width, (heads + 2 * shared) * DEPTH),
                (width, width),
                (width, 2 * inner),
                (inner, width),
            ]
            self.layers = nn.ModuleList(
                nn.ModuleList(nn.Linear(*size, bias=False) for size in sizes) for _ in range(layers)
            )
            self.head = nn.Linear(width, words, bias=False)

        def store(self, cache, row):
            if not self.in_place:
                return torch.cat([cache[:, :, :-1], row], 2)
            cache[:, :, -1:] = row
            return cache

        def forward(self, x, cos, sin, *past):
            present = []
            for number, (qkv, out, up, down) in enumerate(self.layers):
                q, k, v = qkv(normed(x)).view(1, -1, 1, DEPTH).split([heads, shared, shared], 1)
                present += map(self.store, past[2 * number : 2 * number + 2], (rotated(k, cos, sin), v))
                mixed = nn.functional.scaled_dot_product_attention(
                    rotated(q, cos, sin), *present[-2:], enable_gqa=True
                )
                x = x + out(mixed.reshape(1, 1, width))
                gate, gated = up(normed(x)).chunk(2, -1)
                x = x + down(nn.functional.silu(gate) * gated)
            logits = self.head(normed(x))
            return logits if self.in_place else (logits, *present)

    return Decoder().eval().requires_grad_(False)


def problem(tokens, options):
    """The module and its inputs in fp16, and its logits in fp32."""
    torch.manual_seed(0)
    with torch.device("cuda" if options.device == "cuda" else "cpu"):
        module, angles = decoder(2, 4, 2, 96, 50) if options.tiny else decoder(), torch.rand(DEPTH)
        layers, width, shared = module.sizes
        caches = (torch.randn(1, shared, tokens, DEPTH) for _ in range(2 * layers))
        inputs = torch.randn(1, 1, width), angles.cos(), angles.sin(), *caches
    expected = [module(*inputs)[0].cpu().numpy()]
    return module.half(), tuple(x.half() for x in inputs), expected


def ours(module, inputs, expected, options):
    exported, names = torch.export.export(module, inputs), ["x", "cos", "sin"]
    pairs = {f"output_{n + 1}": f"past_{n}" for n in range(len(inputs) - len(names))}
    arrays = {name: x.cpu().numpy() for name, x in zip([*names, *pairs.values()], inputs, strict=True)}
    program = redkiln.compile(exported, options.device, state=pairs)
    state, feed = program.new_state(), {name: arrays[name] for name in names}
    for name in state:
        state[name] = arrays[name]
    error = require_close("redkiln", program.run(feed, state).values(), expected, 1e-2)

    def measure():
        seconds = our_seconds(program, feed, REPLAYS, state)
        wall = wall_seconds(lambda: program.run(feed, state), program.device.synchronize, REPLAYS // 5)
        facts = f"{len(program.kernels)} kernels, error {error:.1e}; from Python {wall * 1e3:.3f} ms"
        kernels = kernel_times(program.profile(feed, 5, state)) if options.kernels else []
        return seconds, "\n".join([f"{facts}; on {program.device}", *kernels])

    return measure


def peer(function, inputs, expected):
    if not inputs[0].is_cuda:
        require_close("PyTorch", [function(*inputs).numpy()], expected, 1e-2)
        return lambda: (wall_seconds(lambda: function(*inputs), lambda: None, 3), "with no graph")
    graph, logits = torch_graph(function, *inputs)
    graph.replay()
    error = require_close("PyTorch", [logits.cpu().numpy()], expected, 1e-2)
    # A graph does not keep its memory's owners alive.
    return lambda owners=(function, inputs): (replay_seconds(graph, REPLAYS), f"error {error:.1e}")


def prepare(tokens, side, options):
    torch.set_grad_enabled(False)
    module, inputs, expected = problem(tokens, options)
    if side in PROFILES:
        return ours(module, inputs, expected, options)
    module.in_place, tuned = True, {"freezing": True, "coordinate_descent_tuning": True}
    return peer(
        module if side == "eager" else torch.compile(module, options=tuned, dynamic=False), inputs, expected
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokens", type=int, nargs="*", default=[256, 4096])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="two narrow layers")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--kernels", action="store_true", help="also time each of our kernels")
    options = parser.parse_args()
    peers = ["eager"] if options.no_compile else ["eager", "torch.compile"]
    sides = {name: {} for name in peers}
    # With this limit, the cache does not write the weights once more.
    sides |= {name: {"REDKILN_PORTABLE": x, "REDKILN_CACHE_LIMIT": "1GB"} for name, x in PROFILES.items()}
    jobs = {(tokens, side): variables for tokens in options.tokens for side, variables in sides.items()}
    results = in_turn(prepare, jobs, options)
    for (tokens, side), (seconds, facts) in results.items():
        theirs = [results[tokens, name][0] for name in peers if (tokens, name) in results]
        ratio = (
            f"ratio {min(theirs) / seconds:.2f}, " if side in PROFILES and len(theirs) == len(peers) else ""
        )
        print(f"decode{tokens} {side}: {seconds * 1e3:.3f} ms, {ratio}{facts}")
    raise SystemExit(len(results) < len(jobs))


if __name__ == "__main__":
    main()
