"""The Case for a seed."""

import contextlib
import random

import numpy as np
from differential import aliasing, layers, numerics  # noqa: F401  (They add their steps.)
from differential.case import Case, Refused, reads
from differential.nesting import take
from differential.steps import EXTENTS, STEPS


def generate(seed):
    chance = random.Random(f"kind {seed}")
    kinds = [("float32", "model"), ("float16", "model"), ("float32", "fp16"), ("float32", "bf16")]
    float_type, precision = chance.choices(kinds, [13, 3, 3, 1])[0]
    c = Case(seed, chance.choice([1, 1, 3]), np.dtype(float_type), precision)
    c.has_specials, c.has_random_configs = chance.random() < 0.25, chance.random() < 0.5
    c.seems_large = random.Random(f"size {seed}").random() < 0.5
    pool, history = [_first_input(c)], []
    wanted, steps = c.random.randint(3, 12), STEPS
    if c.random.random() < 0.5:  # With only a few kinds of step, those meet each other far more often.
        steps = dict.fromkeys(c.random.choices(list(STEPS), STEPS.values(), k=c.random.randint(3, 7)), 1)
    if seed % 4 == 3:
        share = sum(steps.values()) / 2
        steps = steps | dict.fromkeys(
            [aliasing.overwrite, aliasing.overwrite_an_input, aliasing.combine], share
        )
    for _ in range(20 * wanted):
        x = pool[-1] if c.random.random() < 0.65 else c.random.choice(pool)
        # The same step with the same choices gives equal kernels, which are compiled once.
        again = history and c.random.random() < 0.12
        fresh = c.random.choices(list(steps), steps.values())[0], c.random.getrandbits(32)
        step, choices = c.random.choice(history) if again else fresh
        outer, count, c.random = c.random, len(c.nodes), random.Random(choices)
        results = take(c, step, x)
        if results and (all(y.values[0][0].size for y in results) or outer.random() < 0.2):
            pool += results
            history.append((step, choices))
        else:
            del c.nodes[count:]
        c.random = outer
        if len(history) == wanted:
            break
    # Any inner value may be an output too, which stores it and so changes what is fused.
    used, share = {name for node in c.nodes for name in reads(node)}, chance.choice([0, 0, 0.1, 0.1, 0.4, 1])
    ends, made = {x.name for x in pool} - used | c.pinned, (name for node in c.nodes for name in node.output)
    c.outputs = [name for name in made if name in ends or c.random.random() < share]
    for _ in range(c.random.choice([0, 0, 0, 0, 1, 2]) if c.outputs else 1):
        with contextlib.suppress(Refused):  # The errors of one more node may be too many.
            c.outputs.append(c.Identity(c.random.choice(pool), wild=True).name)
    return c


def _first_input(c):
    dtype = c.random.choice([None] * 12 + ["int64", "int32", "int8", "uint8", "bool"])
    while True:
        dims = c.random.choices(EXTENTS, k=c.random.choice([1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5]))
        if c.random.random() < 0.2:
            dims[c.random.randrange(len(dims))] = c.random.choice([64, 65, 100, 128, 257, 1100, 5000])
        if c.random.random() < 0.25:  # Wide loads and matrix instructions need these.
            dims = [-(-d // 8) * 8 * c.random.choice([1, 1, 4]) if axis else d for axis, d in enumerate(dims)]
        if c.random.random() < 0.3:
            dims[-1] = dims[-2:][0]
        for _ in range(c.random.randint(1, 2) * (c.feeds > 1)):
            sizes = [
                c.random.choice([4, 5, 8, 13, 16, 32]),
                *c.random.choices([0, 1, 2, 2, 3, 3, *range(4, 41, 3)], k=2),
            ]
            dims[c.random.choice([0, -1, -len(dims[-2:])])] = tuple(sizes)
        if np.prod([d if isinstance(d, int) else max(d) for d in dims]) <= 24_000:
            return c.input(dims, dtype)
