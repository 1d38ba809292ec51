"""One plan serves an eager operation's shapes, and gives what XLA gives for each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from redkiln.compiler.planner import Planner

FILTERS, PLACES = np.cos(np.arange(36, dtype=np.float32)).reshape(4, 1, 3, 3), np.arange(50) * 7 % 29 - 2
OPERATIONS = {
    "broadcasting": lambda x: jnp.tanh(x) * x[0] + 2,
    "statistics": lambda x: (x.mean(0), x.var(), x.argmax(1), jax.nn.softmax(x)),
    "product": lambda x: x @ x.T,
    "views": lambda x: (jnp.concatenate([x, x[:2]])[::-1], x.reshape(-1)[3:], jnp.pad(x, 3), x[-1]),
    "making": lambda x: (jnp.zeros(x.shape), jnp.arange(x.size), jnp.tril(x)),
    "indexing": lambda x: (jnp.take(x, np.array([0, 99, -1]), 0), jax.lax.dynamic_slice(x, (2, 99), (2, 3))),
    "complex": lambda x: abs((x + 1j) * x.T.T),
    "convolution": lambda x: jax.lax.conv(x[None, None], FILTERS, (1, 1), "SAME"),
    "transposed convolution": lambda x: jax.lax.conv_transpose(x[None, ..., None], FILTERS.T, (2, 2), "SAME"),
    "pooling": lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, (2, 3), (2, 3), "VALID"),
    "pooling's gradient": jax.grad(
        lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, (3, 3), (2, 2), "SAME").sum()
    ),
    "running totals": lambda x: (jnp.cumsum(x, 0), jax.lax.cummax(x, 1, reverse=True), jnp.cumsum(x > 0)),
    "scatters": lambda x: (
        x.at[2].set(1.0),
        x.at[PLACES[: 2 * len(x)]].max(x[0]),
        x.at[PLACES].apply(jnp.sin),
    ),
    "sorting": lambda x: (jnp.sort(x), jnp.argsort(x > 0, 0, descending=True), jax.lax.top_k(x, 3)),
    "transforms": lambda x: (jnp.fft.fft(x, 12), jnp.fft.irfft(jnp.fft.rfft(x, 10))),
}


@pytest.fixture
def plans(monkeypatch):
    made, assemble = [], Planner.assemble
    monkeypatch.setattr(Planner, "assemble", lambda *given: made.append(1) or assemble(*given))
    return made


def compare(operation, shape, place):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    with jax.default_device(place):
        found = jax.tree.leaves(operation(jax.device_put(x, place)))
    with jax.default_device(jax.devices("cpu")[0]):
        for ours, theirs in zip(found, jax.tree.leaves(operation(jnp.asarray(x))), strict=True):
            assert ours.device == place
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-5, strict=True)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_new_shape_compiles_nothing(name, devices, plans):
    compare(OPERATIONS[name], (11, 23), devices[0])
    first = len(plans)
    for shape in (13, 17), (21, 37):
        compare(OPERATIONS[name], shape, devices[0])
    assert len(plans) == first > 0


def test_shapes_that_need_another_plan_get_one(place):
    for shape in (5, 7), (6, 6), (1, 4), (0, 3), (3, 300):
        compare(lambda x: (x.T * 3).sum(1), shape, place)


@pytest.mark.parametrize(
    "name",
    ["convolution", "pooling", "pooling's gradient", "running totals", "scatters", "sorting", "transforms"],
)
def test_sizes_that_equal_a_window_or_each_other_are_right(name, place):
    for shape in (3, 4), (6, 6), (12, 10), (14, 9):
        compare(OPERATIONS[name], shape, place)


def test_large_arrays_of_whole_vectors_share_a_plan_too(place, plans):
    compare(jnp.cos, (512, 520), place)
    compare(jnp.cos, (528, 512), place)
    assert len(plans) == 1
    compare(jnp.cos, (513, 520), place)


def test_a_users_function_is_compiled_for_its_sizes(devices, plans):
    own = jax.jit(lambda x: x * x)
    for shape in (11, 23), (13, 17):
        compare(own, shape, devices[0])
    assert len(plans) == 2
