"""A quick batch of random graphs. `python -m differential` runs any number."""

import pytest
from differential.compare import examine

GPUS = ["gfx1100", "gfx942", "gfx1030", "sm_90"]


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.ci] * (seed >= 8)) for seed in range(60)]
)
def test_a_random_graph_agrees_with_onnx_runtime(device, seed):
    assert examine(seed, [device, f"sim:{GPUS[seed % len(GPUS)]}"]) is None
