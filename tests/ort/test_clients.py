"""Two unmodified libraries give on redkiln what they give on ONNX Runtime."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ort.clients import LINES


def run(*command):
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.ci
@pytest.mark.parametrize("library, tolerance", [("rapidocr", 1e-4), ("fastembed", 1e-5)])
def test_a_library_runs_unmodified(device, library, tolerance):
    program = Path(__file__).with_name("clients.py"), library
    theirs, ours = run(*program), run("-m", "redkiln", "ort", "--device", device, "--", *program)
    assert theirs.pop("engine").startswith("onnxruntime.") and ours.pop("engine").startswith("redkiln.")
    np.testing.assert_allclose(ours.pop("numbers"), theirs.pop("numbers"), rtol=0, atol=tolerance)
    assert ours == theirs
    assert ours.get("text", LINES) == LINES
