"""Whole JAX programs: transformations, control flow and random numbers. Each takes `jax_cases.arrays`."""

import jax
import jax.numpy as jnp
from jax import grad, lax, random, vmap

NHWC = ("NHWC", "HWIO", "NHWC")


def _energy(v):
    return jnp.sum(jnp.tanh(jnp.outer(v, v)) ** 2) + jax.nn.logsumexp(v)


def _weighted(function):
    """A gradient whose cotangent differs from element to element."""
    return lambda *operands: grad(lambda *z: jnp.sin(function(*z)).sum(), range(len(operands)))(*operands)


def _conv(strides, padding, inputs=4, **more):
    def run(c, k, **_):
        return _weighted(lambda c, k: lax.conv_general_dilated(c, k, strides, padding, **more) / 4)(
            c, k[:, :inputs]
        )

    return run


def _pool(start, op, window, strides, padding):
    def pooled(c):
        return lax.reduce_window(c, start, op, window, strides, padding)

    # Rounding makes ties, of which the first must win.
    return lambda c, **_: (pooled(c), _weighted(pooled)(jnp.round(c)), jax.jvp(pooled, (jnp.round(c),), (c,)))


def _recurrence(a, x, **_):
    def loss(a):
        last, outputs = lax.scan(lambda s, r: (jnp.tanh(a @ s / 4 + r),) * 2, jnp.zeros(5), x.T)
        return last.sum() + (outputs**2).sum()

    return jax.value_and_grad(loss)(a)


def _collatz(n):
    return lax.while_loop(
        lambda s: s[0] > 1,
        lambda s: (lax.cond(s[0] % 2, lambda n: 3 * n + 1, lambda n: n // 2, s[0]), s[1] + 1),
        (n, 0),
    )


def _endless_if_not_taken(j, **_):
    return lax.cond(
        j[0, 0] > 9, lambda n: lax.while_loop(lambda n: n != -1, lambda n: n % 7 + 1, n), abs, j[0, 0]
    )


def _random_bits(j, **_):
    key = random.fold_in(random.key(7), j[0, 0])
    widths = [random.bits(key, (3, 5), f"uint{n}") for n in (8, 16, 32)]
    return widths, random.split(key, 3), random.randint(key, (9,), -5, 1000), random.permutation(key, 20)


def _samples(j, x, **_):
    key = random.PRNGKey(j[0, 0])
    plain = [way(key, (4, 3)) for way in (random.uniform, random.normal, random.exponential, random.gumbel)]
    return plain, random.bernoulli(key, 0.3, (9,)), random.categorical(key, x), random.choice(key, 9, (4,))


def _attention(c, **_):
    return _weighted(lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True))(c, c[::-1], c + 1)


def _long_sums(v, **_):
    tall = jnp.sin(jnp.arange(8192.0 * 8).reshape(8192, 8) % 97 * v[0])
    return tall.T @ jnp.cos(tall) / 999, tall.reshape(32, 256, 8).sum((0, 1)) / 99, tall.max(0), tall.mean()


def _filter_gradient(c, k, **_):
    images = jnp.sin(jnp.arange(8 * 32 * 32 * 4.0).reshape(8, 32, 32, 4) % 89 * c[0, 0, 0, 0])
    convolved = lambda k: lax.conv_general_dilated(images, k, (1, 1), "SAME", dimension_numbers=NHWC) / 99  # noqa: E731
    return _weighted(convolved)(k.transpose(2, 3, 1, 0))[0] / 9


PROGRAMS = {
    "exp": lambda **_: jnp.exp(jnp.array([1.2, 3.4, 5.6])),
    "vmap of grad": lambda x, **_: vmap(grad(_energy))(x),
    "grad of vmap of hessian": lambda x, **_: grad(lambda x: vmap(jax.hessian(_energy))(x).mean())(x / 2),
    "jacobians": lambda v, **_: jax.jacrev(jax.jacfwd(jnp.cumprod))(v),
    "dot gradients": lambda t, c, **_: _weighted(lambda t, c: jnp.einsum("ijk,abkc->cjbia", t, c))(
        t / 4, c / 4
    ),
    "attention gradients": _attention,
    "conv gradients": _conv((1, 1), "SAME"),
    "strided conv gradients": _conv((2, 3), ((2, 0), (1, 3)), rhs_dilation=(2, 1)),
    "transposed conv gradients": _conv((1, 1), ((2, 1), (0, 2)), lhs_dilation=(2, 3)),
    "grouped conv gradients": _conv((2, 1), "VALID", 2, feature_group_count=2),
    "filter gradient": _filter_gradient,
    "long sums": _long_sums,
    "max pool": _pool(-jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
    "overlapping max pool": _pool(-jnp.inf, lax.max, (1, 1, 3, 3), (1, 2, 2, 1), "SAME"),
    "wide min pool": _pool(jnp.inf, lax.min, (1, 1, 6, 7), (1, 1, 1, 1), "SAME"),
    "average pool": _pool(0.0, lax.add, (1, 1, 3, 2), (1, 1, 2, 1), "SAME"),
    "index gradients": lambda x, i, **_: _weighted(
        lambda x: x[i].sum(2) + jnp.take_along_axis(x, i[:, :1] // 2, 1, "clip")
    )(x),
    "order gradients": lambda x, **_: _weighted(lambda x: jnp.sort(x)[:, :2] * lax.top_k(x.cumsum(0), 2)[0])(
        x
    ),
    "batched slices": lambda t, i, x, **_: vmap(
        lambda t, i: (
            lax.dynamic_slice(t, i, (2, 3)),
            lax.dynamic_update_slice(t, x[:2, :3], i),
            t.at[i[0]].add(1),
        ),
        (0, 1),
    )(t, i[:2, :3]),
    "scan gradient": _recurrence,
    "nested scans": lambda t, **_: lax.scan(
        lambda s, x: lax.scan(lambda s, r: (s / 2 + r, s), s, x), t[0, 0], t
    ),
    "loop that reads what it wrote": lambda v, **_: lax.fori_loop(
        0, 6, lambda n, s: s.at[n].set(s[n - 1] + v[n]), v
    ),
    "loop that swaps": lambda x, y, j, **_: lax.fori_loop(
        0, j[0, 0] + 1, lambda n, s: (s[1], s[0].T.reshape(5, 6)), (x, y)
    ),
    "vmap of while": lambda j, **_: (_collatz(j[0, 0] + 5), vmap(_collatz)(j[0] + 5)),
    "loop in a branch not taken": _endless_if_not_taken,
    "switch gradient": lambda x, i, **_: vmap(
        grad(lambda v, n: lax.switch(n, [jnp.sum, _energy, jnp.prod], v))
    )(x, i[:, 0]),
    "remat": lambda v, **_: grad(jax.checkpoint(_energy))(v),
    "empty arrays": lambda x, **_: (
        x[:0].sum(0),
        x[:, :0] @ x.T[:0],
        jnp.sort(x[:0]),
        lax.scan(lambda s, r: (s, r), x, x[:0]),
    ),
    "random bits": _random_bits,
    "random samples": _samples,
    "rejection sampling": lambda j, p, **_: (
        random.gamma(key := random.key(j[0, 0]), p[0]),
        random.poisson(key, p[1] * 9),
    ),
}
