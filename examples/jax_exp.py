"""The smallest JAX program on redkiln: python examples/jax_exp.py [DEVICE]"""

import sys

import jax.numpy as jnp
import numpy as np

import redkiln.jax

exp = redkiln.jax.jit(jnp.exp, device=sys.argv[1] if sys.argv[1:] else "auto")
result = exp(jnp.array([1.2, 3.4, 5.6]))
np.testing.assert_allclose(result, np.exp([1.2, 3.4, 5.6]), rtol=1e-6)
print(result, "on", result.device)
