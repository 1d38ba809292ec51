"""A small model with an open size, its right answers, and processes that compile it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from models import Model

import redkiln

WEIGHTS = np.random.default_rng(0).standard_normal((2, 24, 24)).astype(np.float32) / 5


def model(factor=1.0):
    m = Model()
    hidden = m.Relu(m.MatMul(m.input(3, 24, declared=["rows", 24]), WEIGHTS[0] * factor))
    return m.proto(m.Softmax(m.MatMul(hidden, WEIGHTS[1]))).SerializeToString()


def assert_right(program, rows=3, factor=1.0):
    x = np.random.default_rng(rows).standard_normal((rows, 24)).astype(np.float32)
    raised = np.exp(np.maximum(x @ WEIGHTS[0] * factor, 0) @ WEIGHTS[1])
    (result,) = program.run({"x0": x}).values()
    np.testing.assert_allclose(result, raised / raised.sum(1, keepdims=True), atol=1e-5)


def compile_and_check(factor=1.0, device="cpu"):
    assert_right(redkiln.compile(model(factor), device), factor=factor)


def start(code, **options):
    """A Python process that has this module's names."""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", f"from robustness.subject import *\n{code}"]
    environ = {**os.environ, "PYTHONPATH": paths}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environ, **options
    )


def finish(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output, errors
