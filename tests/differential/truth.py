"""A Case in float64, which settles who is right when redkiln and ONNX Runtime disagree.

The twins' errors are shares of each result, and so too small where a node's own terms cancel. A sound
fp32 evaluation of such a node gives the exact result of operands that are a few last bits off.
"""

import numpy as np
from differential.case import INEXACT
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

_BACKWARD_ERROR = 1024**0.5 * 2.0**-24  # The roundings of a running sum of 1,024 terms add as a random walk.
_DRAWS = 4


def _widen_operands(case, graph):
    nodes = []
    for node in graph.node:
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            _widen_operands(case, body)
        for place, name in enumerate(node.input):
            is_shaken = node.op_type in INEXACT and name not in case.constants
            node.input[place] = wide = name and f"{node.output[0]}_{place}"
            if name:
                nodes.append(helper.make_node("Widen", [name], [wide], domain="fuzzer", shaken=is_shaken))
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def truth_of(case, name, feed):
    """The tensor in float64, and how far from that a sound evaluation may be. None if ONNX's own code fails."""
    proto, inputs = case.model()
    numbers, error = np.random.default_rng(case.seed), 0.0

    class Widen(OpRun):
        op_domain = "fuzzer"

        def _run(self, x, shaken):
            if x.dtype.kind != "f":
                return (x,)
            return (np.asarray(x * (1 + shaken * error * numbers.standard_normal(x.shape)), np.float64),)

    _widen_operands(case, proto.graph)
    proto.opset_import.append(helper.make_opsetid("fuzzer", 1))
    values = {x.name: x.values[feed][0] for x in inputs}
    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(proto, new_ops=[Widen])
            (truth,) = evaluator.run([name], values)
            error = _BACKWARD_ERROR
            moves = np.stack([evaluator.run([name], values)[0] - truth for _ in range(_DRAWS)])
    except Exception:
        return None
    is_alike = truth.shape == case.tensors[name].values[feed][0].shape
    return (truth, np.abs(moves[np.isfinite(moves)]).max(initial=0)) if is_alike else None
