"""Draws what `gpu_models.py --json` measured. It needs matplotlib.

python benchmarks/plot.py RESULTS.json... docs/performance.png
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def main(*paths):
    rows = {
        name: row["redkiln"]
        for path in paths[:-1]
        for name, row in json.loads(Path(path).read_text()).items()
    }
    labels, places = list(next(iter(rows.values()))), np.arange(len(rows))
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(labels)
    for number, label in enumerate(labels):
        ratios = [row[label]["ratio"] for row in rows.values()]
        axes.bar_label(axes.bar(places + number * width, ratios, width, label=label), fmt="%.2f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(places + 0.4 - width / 2, [name.replace(":", "\nbatch ") for name in rows])
    axes.set_ylabel("PyTorch's time over redkiln's")
    axes.margins(x=0.01, y=0.1)
    axes.legend(frameon=False, ncols=len(labels))
    figure.savefig(paths[-1], dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
