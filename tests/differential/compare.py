"""Runs a Case on a device, and makes a failing one as small as it can."""

import contextlib
import dataclasses
import faulthandler
import gc
import logging
import time
import traceback
from unittest import mock

import numpy as np
from differential.aliasing import run_with_state, state_of
from differential.case import reads
from differential.generator import generate
from differential.thresholds import as_if_large
from differential.truth import truth_of
from random_configs import RandomConfigs, compile_with

import redkiln
from redkiln.compiler.graph import updates
from redkiln.errors import PrecisionError


def find_fault(case, device):
    """None, or what went wrong. The first line of it tells one kind of fault from another."""
    try:
        with as_if_large(case.seed) if case.seems_large else contextlib.nullcontext():
            return _compile_and_run(case, device)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-4:]
        return (
            f"{type(error).__name__} in {frames[-1].name}\n{error}\n{''.join(traceback.format_list(frames))}"
        )


def _compile_and_run(case, device):
    proto, options = case.model()[0], {"precision": case.precision}
    if case.origins:  # The fuzzer's tensors are too small to be worth writing in place.
        with mock.patch.object(updates, "_SMALL", 0):
            return _run(case, redkiln.compile(proto, device, state=state_of(case) or None, **options))
    if case.has_random_configs:
        with contextlib.suppress(PrecisionError):  # Such a Program cannot widen, so the usual one must.
            return _run(case, compile_with(RandomConfigs(case.seed), proto, device, **options))
    return _run(case, redkiln.compile(proto, device, **options))


def _run(case, program):
    inputs = case.model()[1]
    with program:
        # The first feed comes again, so that nothing may be left over from the others.
        for feed in [*range(case.feeds), 0]:
            outputs = run_with_state(program, {x.name: x.values[feed][0] for x in inputs}, state_of(case))
            for name in case.outputs:
                if found := difference(case, case.tensors[name], feed, outputs[name]):
                    return f"wrong result\n{name} of feed {feed}: {found}"
    return None


def difference(case, tensor, feed, actual):
    expected = tensor.values[feed][0]
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)} instead of {expected.dtype}{list(expected.shape)}"
    tolerance = 0 if tensor.exact else 2 * tensor.drift(feed) + case.epsilon * (tensor.largest(feed) + 1e-3)
    close = np.isclose(actual.astype(np.float64), expected.astype(np.float64), 0, tolerance, equal_nan=True)
    if not tensor.exact and not close.all() and (found := truth_of(case, tensor.name, feed)):
        truth, slack = found
        # It settles only how numbers were rounded, not where an infinity or a NaN belongs.
        close |= np.isfinite(expected) & np.isfinite(truth) & np.isclose(actual, truth, 0, tolerance + slack)
    if tensor.signed and expected.dtype.kind == "f":
        close &= (np.signbit(actual) == np.signbit(expected)) | (expected != 0)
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
        earlier = [x for x in reads(makers[name]) if x in makers and x not in others]
        for outputs in [others] * (len(others) > 1) + [[*others, x] for x in earlier]:
            yield dataclasses.replace(case, outputs=outputs)
    for node in reversed(nodes):
        if not set(node.output).intersection(case.outputs):
            yield dataclasses.replace(case, nodes=[other for other in nodes if other is not node])


def shrink(case, device, fault, deadline):
    """A smaller case with the same kind of fault, and that fault."""
    for candidate in _smaller(case):
        found = time.monotonic() < deadline and find_fault(candidate, device)
        if found and found.partition("\n")[0] == fault.partition("\n")[0]:
            return shrink(candidate, device, found, deadline)
    return case, fault


def examine(seed, devices, shrinking_seconds=20):
    """None, or a report on the first device that disagrees."""
    case = generate(seed)
    for device in devices:
        if fault := find_fault(case, device):
            case, fault = shrink(case, device, fault, time.monotonic() + shrinking_seconds)
            return f"FAILED on {device}: {fault}\n{case}\n"
    return None


def examine_patiently(seed, devices, shrinking_seconds, patience):
    """For a process of its own, which a crash or a hang ends with a traceback."""
    logging.getLogger("redkiln").setLevel(logging.ERROR)  # Random configs spill, and spikes are widened.
    faulthandler.enable()
    faulthandler.dump_traceback_later(patience + shrinking_seconds, exit=True)
    gc.disable()  # One collection for each seed, of only its own objects, costs far less than the usual.
    try:
        return examine(seed, devices, shrinking_seconds)
    finally:
        gc.collect()
        gc.freeze()
        faulthandler.cancel_dump_traceback_later()
