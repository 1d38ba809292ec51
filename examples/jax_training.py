"""Trains a small CNN and a small transformer with Flax and Optax, on redkiln and on stock JAX.

pip install 'redkiln[jax]' flax optax
python examples/jax_training.py [DEVICE]
"""

import sys
from dataclasses import dataclass

import flax.linen as nn
import jax
import numpy as np
import optax

import redkiln.jax


class Cnn(nn.Module):
    widths: tuple[int, ...] = (16, 32)

    @nn.compact
    def __call__(self, x):
        for width in self.widths:
            x = nn.max_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(2 * self.widths[-1])(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


class Transformer(nn.Module):
    words: int = 32
    width: int = 32
    layers: int = 2

    @nn.compact
    def __call__(self, tokens):
        places = self.param("places", nn.initializers.normal(0.02), (tokens.shape[1], self.width))
        x, mask = nn.Embed(self.words, self.width)(tokens) + places, nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.words)(nn.LayerNorm()(x))


def noisy_patterns(count, side=16):
    """Batches of images, each one of ten patterns under noise, and their labels."""
    rng = np.random.default_rng(0)
    patterns = rng.standard_normal((10, side, side, 3), np.float32)
    while True:
        labels = rng.integers(0, 10, count, np.int32)
        yield 0.5 * patterns[labels] + rng.standard_normal((count, side, side, 3), np.float32), labels


def progressions(count, length=16, words=32):
    """Batches of sequences that count up in steps of 1, 2 or 3, and their next tokens."""
    rng = np.random.default_rng(0)
    while True:
        first, step = rng.integers(0, words, (count, 1)), rng.integers(1, 4, (count, 1))
        tokens = ((first + step * np.arange(length + 1)) % words).astype(np.int32)
        yield tokens[:, :-1], tokens[:, 1:]


@dataclass(frozen=True)
class Training:
    model: nn.Module
    optimiser: optax.GradientTransformation = optax.adam(1e-3)  # noqa: RUF009

    def start(self, inputs):
        parameters = self.model.init(jax.random.key(0), inputs)
        return parameters, self.optimiser.init(parameters)

    def step(self, state, inputs, labels):
        def loss_of(parameters):
            logits = self.model.apply(parameters, inputs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, gradients = jax.value_and_grad(loss_of)(state[0])
        updates, moments = self.optimiser.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss


def losses(step, state, batches):
    found = []
    for batch in batches:
        state, loss = step(state, *batch)  # The state stays on the device.
        found.append(loss)
    return np.array(found)


def compare(model, data, device, steps=50):
    """The losses on redkiln, and on stock JAX."""
    training, batches = Training(model), [next(data) for _ in range(steps)]
    state = jax.jit(training.start)(batches[0][0])
    with jax.default_matmul_precision("float32"):  # On a GPU, XLA would round the factors to 10 bits.
        stock = losses(jax.jit(training.step), state, batches)
    return losses(redkiln.jax.jit(training.step, device=device, donate_argnums=0), state, batches), stock


MODELS = {"cnn": (Cnn(), noisy_patterns), "transformer": (Transformer(), progressions)}

if __name__ == "__main__":
    for name, (model, data) in MODELS.items():
        ours, stock = compare(model, data(16), sys.argv[1] if sys.argv[1:] else "auto")
        for number in (0, 9, 24, 49):
            print(f"{name}, step {number + 1:2}: loss {ours[number]:.5f}, on stock JAX {stock[number]:.5f}")
        print(f"{name}: the greatest difference is {abs(ours - stock).max():.1e}")
