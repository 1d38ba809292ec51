"""Factorisations, against NumPy in double precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import redkiln.jax

ci = pytest.mark.ci


def matrices(shape, dtype):
    """A random one, a tiny and a huge one, one of rank 1, and zeros."""
    rng = np.random.default_rng(0)
    a = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype == "complex64" else 0)
    return np.stack([a, a * 1e-30, a * 1e30, np.outer(a[:, 0], a[0]), a * 0]).astype(dtype)


def run(function, device, *arrays):
    results = redkiln.jax.jit(function, device)(*arrays)
    return [np.asarray(x).astype(complex) for x in jax.tree.leaves(results)]


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def assert_close(found, wanted):
    for own, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(own, other, rtol=0, atol=1e-5 * np.abs(other).max())


def assert_orthonormal(q):
    assert_close(adjoint(q) @ q, [np.eye(q.shape[-1])] * len(q))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((7, 4), "float32"), pytest.param((3, 5), "complex64", marks=ci)]
)
def test_qr_has_lapacks_signs(shape, dtype, device):
    q, r = run(jnp.linalg.qr, device, a := matrices(shape, dtype))
    assert_close(r[:3], np.linalg.qr(a[:3].astype(complex))[1])
    assert_close(q @ r, a)
    assert_orthonormal(q)


@pytest.mark.parametrize(("size", "dtype"), [(33, "float32"), pytest.param(4, "complex64", marks=ci)])
def test_eigh(size, dtype, device):
    a = matrices((size, size), dtype)
    values, vectors = run(jnp.linalg.eigh, device, a := a + adjoint(a))
    assert_close(values, np.linalg.eigvalsh(a.astype(complex)))
    assert_close(vectors * values[:, None] @ adjoint(vectors), a)
    assert_orthonormal(vectors)


@ci
@pytest.mark.parametrize(("shape", "dtype"), [((40, 21), "float32"), ((2, 5), "complex64")])
def test_svd(shape, dtype, device):
    a, rank = matrices(shape, dtype), min(shape)
    u, s, vh = run(jnp.linalg.svd, device, a)
    assert_close(s, np.linalg.svd(a.astype(complex), compute_uv=False))
    assert_close(u[..., :rank] * s[:, None] @ vh[:, :rank], a)
    assert_orthonormal(u)
    assert_orthonormal(vh)


@ci
def test_complex_cholesky_and_triangular_systems(device):
    a = matrices((4, 4), "complex64")[0]
    positive = a @ adjoint(a) + np.eye(4, dtype=np.float32)

    def both(positive, b):
        factor = jnp.linalg.cholesky(positive)
        return factor, jax.scipy.linalg.cho_solve((factor, True), b)

    wanted = scipy.linalg.cholesky(positive.astype(complex), lower=True), np.linalg.solve(positive, a)
    assert_close(run(both, device, positive, a), wanted)


@ci
@pytest.mark.skipif(jax.__version_info__ >= (0, 11, 2), reason="JAX itself refuses 16 bits")
def test_16_bits_lose_only_their_last_digit(device):
    a = matrices((6, 4), "float32")[0].astype(np.float16)
    (s,) = run(lambda a: jnp.linalg.svd(a, compute_uv=False), device, a)
    np.testing.assert_allclose(s, np.linalg.svd(a.astype(float), compute_uv=False), rtol=1e-3)
