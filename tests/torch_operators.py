"""PyTorch's operator database through the backend, against eager PyTorch.

    python tests/torch_operators.py [--kernels] [--gradients] [--samples N] [--dtypes float32 float16] [NAME ...]

Without --kernels the graph's NumPy evaluator stands in for them, which is quick but checks less.
"""

import argparse
import collections
import contextlib
import random
import warnings
from unittest import mock

import numpy as np
import torch
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as trees

from redkiln.compiler.frontends.aten import decompositions, overrides
from redkiln.compiler.frontends.aten.model import AtenModel
from redkiln.compiler.frontends.aten.reading import as_array
from redkiln.compiler.graph import Graph
from redkiln.compiler.graph.evaluate import evaluate
from redkiln.compiler.graph.passes import optimise
from redkiln.torch import assembly, backend

# What they give is whatever the memory held, or is not determined in another way.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_", "nn.functional.max_unpool")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Evaluated:
    def __init__(self, module, symbols, inputs, outputs, *others, **named):
        self.module, self.outputs = module, outputs
        self.inputs = [slot.layout({}) for slot in inputs]

    def run(self, sizes, inputs):
        graph, feed = Graph(), {}
        for (name, kind), layout, x in zip(self.module.inputs.items(), self.inputs, inputs, strict=True):
            graph.input(name, kind.dtype, kind.shape)
            feed[name] = as_array(self.memory(layout.holding(x), kind.shape)).reshape(kind.shape)
        AtenModel(self.module).build(graph, {})
        optimise(graph)
        values, results = evaluate(graph.outputs.values(), feed, {}), []
        for slot, node in zip(self.outputs, graph.outputs.values(), strict=True):
            layout, data = slot.layout({}), np.array(values[node], order="C").reshape(-1).view(np.uint8)
            flat = torch.from_numpy(data).view(layout.dtype) if data.size else layout.new().flatten()
            strided = flat.view(layout.shape) if slot.order is None else flat.as_strided(*layout[:2])
            results.append(layout.copy_of(strided))
        return results

    @staticmethod
    def memory(x, shape):
        x = torch.view_as_real(x) if x.is_complex() else x
        return x.as_strided((int(np.prod(shape)),), (1,))


def outcome(op, sample, gradients, tolerance):
    """One of "right", "left to PyTorch", "not traced" and "wrong", with the details."""
    leaves, structure = trees.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    refused = {}

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = trees.tree_unflatten([given.get(n, x) for n, x in enumerate(leaves)], structure)
        found = op.op(first, *args, **kwargs)
        if op.name == "topk":  # Which of equal values it names is not defined.
            return found.values, first.gather((*args, kwargs.get("dim", -1))[1], found.indices)
        return found

    def results(run, widen=False):
        torch.manual_seed(42)  # The database's random operators set this seed, which a trace leaves out.
        tensors = [leaves[n].detach().clone().requires_grad_(leaves[n].requires_grad) for n in places]
        found = trees.tree_leaves(
            run(*(x.float() if widen and x.is_floating_point() else x for x in tensors))
        )
        if gradients and (ends := [y for y in found if getattr(y, "requires_grad", False)]):
            seeds = [torch.arange(y.numel()).cos().view(y.shape).to(y) for y in ends]
            found += torch.autograd.grad(
                ends, [x for x in tensors if x.requires_grad], seeds, materialize_grads=True
            )
        return found, tensors

    def compiler(module, examples):
        with mock.patch.object(backend, "_named", set()) as named:
            made = backend.compile_graph(backend.BackendOptions(), False, module, examples)
        refused.update(dict.fromkeys(named))
        return made

    def traced(compiler):
        cut = min_cut_rematerialization_partition
        return aot_function(function, compiler, partition_fn=cut, decompositions=decompositions.table())

    try:
        expected = results(function)
    except Exception as error:
        return "not traced", repr(error)
    try:
        found = results(traced(compiler))
    except Exception as error:
        try:  # Is it PyTorch that cannot?
            results(traced(lambda module, examples: module))
        except Exception:
            return "not traced", repr(error)
        return "wrong", repr(error)
    if difference := compared(found, expected, tolerance):
        with contextlib.suppress(Exception):  # In 16 bits, eager PyTorch may be the one that is further off.
            if not compared(found, results(function, widen=True), tolerance, check_dtype=False):
                difference = None
    return (
        ("wrong", difference) if difference else ("left to PyTorch", [*refused]) if refused else ("right", "")
    )


def compared(found, expected, tolerance, check_dtype=True):
    try:
        torch.testing.assert_close(
            found, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_dtype=check_dtype
        )
    except AssertionError as error:
        return str(error)


def verdict(op, dtype, count, kernels=False, gradients=False, device="cpu", seed=0):
    """The worst outcome of `count` samples."""
    torch.manual_seed(seed)
    samples = list(op.sample_inputs(device, dtype, requires_grad=gradients))
    chosen = random.Random(seed).sample(samples, min(count, len(samples)))
    with (
        warnings.catch_warnings(),
        overrides.kept_whole(),
        mock.patch.object(assembly, "Part", assembly.Part if kernels else Evaluated),
    ):
        warnings.simplefilter("ignore")
        outcomes = [outcome(op, sample, gradients, TOLERANCES.get(dtype, 1e-4)) for sample in chosen]
    order = "wrong", "left to PyTorch", "right", "not traced"
    return min(outcomes, key=lambda found: order.index(found[0]), default=("not traced", "no samples"))


def entries(dtype, gradients=False):
    suitable = (
        op for op in op_db if op.supports_dtype(dtype, "cpu") and (op.supports_autograd or not gradients)
    )
    return {op.full_name: op for op in suitable if not op.name.startswith(UNDEFINED)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--kernels", action="store_true")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16"])
    options = parser.parse_args()
    for dtype in (getattr(torch, name) for name in options.dtypes):
        counts = collections.Counter()
        for name, op in entries(dtype, options.gradients).items():
            if name in (options.names or [name]):
                kind, details = verdict(op, dtype, options.samples, options.kernels, options.gradients)
                counts[kind] += 1
                if kind != "right":
                    print(dtype, name, kind, " ".join(str(details).split())[:200], sep=" | ", flush=True)
        print(dtype, dict(counts))


if __name__ == "__main__":
    main()
