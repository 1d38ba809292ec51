import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import Model

pytestmark = pytest.mark.ci


def onnx_model():
    m = Model()
    image = m.MaxPool(m.Relu(m.conv(m.input(1, 3, 8, 8), 3, 16)), kernel_shape=[2, 2], strides=[2, 2])
    x = m.Reshape(m.Concat(image, m.conv(image, 16, 16, 1), axis=1), [32, 16])
    q, k, v = (m.linear(x, 16, 16) for _ in range(3))
    y = m.LayerNormalization(m.Add(x, m.MatMul(m.Softmax(m.MatMul(q, m.Transpose(k))), v)), m.noise(16))
    return m.proto(y, m.CumSum(y, 1), m.ArgMax(y)).SerializeToString()


def stablehlo_model():
    def loss(w, x):
        return jax.lax.scan(lambda s, r: (jnp.tanh(w @ s + r), s), x[0], x)[1].sum()

    arguments = np.ones((4, 4), np.float32), np.ones((3, 4), np.float32)
    return jax.jit(jax.grad(loss)).lower(*arguments).as_text().encode()


@pytest.mark.parametrize(
    ("make", "targets"), [(onnx_model, "gfx1030,gfx942,sm_90,cpu"), (stablehlo_model, "gfx1100")]
)
def test_two_cold_builds_are_the_same_bytes(tmp_path, make, targets):
    content, bundles = make(), []
    for name, workers, seed in (("a", "1", "1"), ("another folder", "3", "77"), ("a", "2", "5")):
        folder = tmp_path / name  # The last build finds everything in its cache.
        folder.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
        changed = {
            "REDKILN_WORKERS": workers,
            "PYTHONHASHSEED": seed,
            "REDKILN_CACHE_DIR": str(folder / "cache"),
        }
        command = [
            sys.executable,
            "-m",
            "redkiln",
            "build",
            folder / name,
            "--target",
            targets,
            "-o",
            "out.rkb",
        ]
        subprocess.run(command, cwd=folder, env=os.environ | changed, check=True)
        bundles.append((folder / "out.rkb").read_bytes())
    assert bundles[0] == bundles[1] == bundles[2]
