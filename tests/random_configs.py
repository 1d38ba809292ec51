"""Programs whose kernels take any of their valid configs, not only the cost model's first."""

import itertools
import random

import numpy as np

from redkiln.api import planner_for
from redkiln.compiler.shapes import checked_shapes, request_for
from redkiln.compiler.templates.gpu.matmul import Matmul
from redkiln.runtime import Program, open_device


class RandomConfigs:
    """A `choose` for the planner. Equal templates get equal configs, as they share a kernel."""

    def __init__(self, seed, prefer=lambda config: True):
        self.seed, self.prefer, self.chosen = seed, prefer, []

    def __call__(self, template):
        options = [config for config in template.ranked if self.prefer(config)] or template.ranked
        self.chosen.append(random.Random(f"{self.seed}{template.problem}{options[0]}").choice(options))
        return self.chosen[-1]


def compile_with(choose, model, device, precision="model", **options):
    """Like `redkiln.compile`, with `choose(template)` for each kernel's config. No plan is cached."""
    opened = open_device(device)
    planner = planner_for(model, opened, precision, **options)
    signature = planner.source.signature

    def plan_for(inputs):
        shapes = {name: x.shape for name, x in inputs.items()}
        request = request_for(signature, checked_shapes(signature, None), shapes)
        return planner.assemble(planner.graph(request, inputs), choose)

    return Program(signature, opened, [], plan_for)


def _traits(template, configs):
    """A row for each config: whether each of its numbers is the least on offer, the most, or between."""
    columns = list(np.array(configs).T)
    if isinstance(template, Matmul):  # Loops and epilogues also turn on a wave's share of the tile.
        grids = [config.grid(template.engine) for config in configs]
        columns += np.array(
            [(x.sums >= 128, x.down >= x.across, x.tile_m % 32 > 0) for x in grids]
        ).T.tolist()
    return np.array([np.add(x > np.min(x), x == np.max(x), dtype=int) for x in map(np.array, columns)]).T


def covering(template, seed, strength):
    """A few configs among which any `strength` traits that occur together do so."""
    offered = template.ranked
    configs = [offered[n] for n in random.Random(seed).sample(range(len(offered)), min(len(offered), 4000))]
    if len(configs) == 1:
        return configs
    traits = _traits(template, configs)
    traits = traits[:, np.ptp(traits, axis=0) > 0]
    groups = list(itertools.combinations(range(traits.shape[1]), min(strength, traits.shape[1])))
    shown = np.array([traits[:, group] @ 3 ** np.arange(len(group)) for group in groups]).T
    shown += np.arange(len(groups)) * 3**strength
    is_missing, chosen = np.ones(shown.max() + 1, bool), []
    while (gains := is_missing[shown].sum(axis=1)).any():
        chosen.append(configs[gains.argmax()])
        is_missing[shown[gains.argmax()]] = False
    return chosen


class CoveringConfigs:
    """A `choose` that gives each kernel of one template the config of its `covering` for this `turn`."""

    def __init__(self, name, seed, strength):
        self.name, self.seed, self.strength, self.turn, self.covers = name, seed, strength, 0, {}

    def __call__(self, template):
        if template.name != self.name:
            return template.ranked[0]
        key = template.problem, len(template.ranked), template.ranked[0]
        if key not in self.covers:
            self.covers[key] = covering(template, self.seed, self.strength)
        return self.covers[key][self.turn % len(self.covers[key])]

    def turns(self):
        while not self.turn or self.turn < max(map(len, self.covers.values())):
            yield self.turn
            self.turn += 1
