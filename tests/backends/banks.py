"""Counts LDS bank conflicts in the simulator, by the rules that AMD gives for its chips with 32 banks.

An instruction is served in phases, each for a fixed group of lanes. A phase takes as many cycles as
the most different words that it needs from one bank.
"""

from collections import Counter

import numpy as np

from redkiln.simulator.hazards import Hazards


def _phases(size, reads):
    """The phase of each of 32 lanes. 16-byte reads pair lanes 0-3 with 20-23, 4-7 with 16-19, and so on."""
    lanes = np.arange(32)
    if size == 16 and reads:
        return np.where(lanes < 16, lanes // 4, lanes // 4 ^ 5)
    return lanes // (128 // max(size, 4))


def count_cycles(monkeypatch):
    """Counters that the runs to come fill: cycles and phases, by (verb, bytes, name of the shared array)."""
    cycles, phases = Counter(), Counter()

    def observe(access):
        places = np.full(access.shape, -1)
        places[... if access.mask is None else access.mask] = access.starts.reshape(
            access.shape if access.mask is None else -1
        )
        size = min(access.size, access.unit, 16)
        key, groups = (access.verb, size, access.memory.name), _phases(size, access.verb == "reads")
        for half_wave in places[0, :, 0].reshape(-1, 32):
            for phase in set(groups[half_wave >= 0]):
                starts = half_wave[(groups == phase) & (half_wave >= 0)]
                words = np.unique(starts[:, None] // 4 + np.arange(max(size // 4, 1)))
                cycles[key] += int(np.bincount(words % 32).max()) * access.size // size
                phases[key] += access.size // size

    for name in ("read", "write"):
        original = getattr(Hazards, name)
        monkeypatch.setattr(
            Hazards,
            name,
            lambda self, access, *a, call=original, **kw: observe(access) or call(self, access, *a, **kw),
        )
    return cycles, phases
