"""Runs a Case on a device, and makes a failing one as small as it can."""

import dataclasses
import traceback

import numpy as np
from differential.generator import generate

import redkiln


def find_fault(case, device):
    """None, or what went wrong. The first line of it tells one kind of fault from another."""
    proto, inputs = case.model()
    try:
        program = redkiln.compile(proto, device, precision=case.precision)
        # The first feed comes again, so that nothing may be left over from the others.
        for feed in [*range(case.feeds), 0]:
            outputs = program.run({x.name: x.values[feed][0] for x in inputs})
            for name in case.outputs:
                if difference := _difference(case, case.tensors[name], feed, outputs[name]):
                    return f"wrong result\n{name} of feed {feed}: {difference}"
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-4:]
        return (
            f"{type(error).__name__} in {frames[-1].name}\n{error}\n{''.join(traceback.format_list(frames))}"
        )
    return None


def _difference(case, tensor, feed, actual):
    expected = tensor.values[feed][0]
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)} instead of {expected.dtype}{list(expected.shape)}"
    tolerance = 0 if tensor.exact else 2 * tensor.drift(feed) + case.epsilon * (tensor.largest(feed) + 1e-3)
    close = np.isclose(actual.astype(np.float64), expected.astype(np.float64), 0, tolerance, equal_nan=True)
    if close.all():
        return None
    at = tuple(map(int, np.argwhere(~close)[0]))
    return f"{(~close).sum()} of {close.size} differ by over {tolerance:.2g}; {actual[at]} for {expected[at]} at {at}"


def _smaller(case):
    """Without an output, with an earlier tensor in its place, or with a node's results as inputs."""
    nodes = case.live_nodes()
    makers = {name: node for node in nodes for name in node.output}
    for name in case.outputs:
        others = [other for other in case.outputs if other != name]
        if others:
            yield dataclasses.replace(case, outputs=[name])
    for name in case.outputs:
        others = [other for other in case.outputs if other != name]
        earlier = [x for x in dict.fromkeys(makers[name].input) if x in makers and x not in others]
        for outputs in [others] * (len(others) > 1) + [[*others, x] for x in earlier]:
            yield dataclasses.replace(case, outputs=outputs)
    for node in reversed(nodes):
        if not set(node.output).intersection(case.outputs):
            yield dataclasses.replace(case, nodes=[other for other in nodes if other is not node])


def shrink(case, device, fault):
    """A smaller case with the same kind of fault, and that fault."""
    for candidate in _smaller(case):
        found = find_fault(candidate, device)
        if found and found.partition("\n")[0] == fault.partition("\n")[0]:
            return shrink(candidate, device, found)
    return case, fault


def examine(seed, devices, shrinking=True):
    """None, or a report on the first device that disagrees."""
    case = generate(seed)
    for device in devices:
        if fault := find_fault(case, device):
            case, fault = shrink(case, device, fault) if shrinking else (case, fault)
            return f"FAILED on {device}: {fault}\n{case}\n"
    return None
