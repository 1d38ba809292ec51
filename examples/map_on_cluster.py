"""Run a bundle on many inputs on a Dask cluster. Each worker loads it once.

    python examples/map_on_cluster.py HOST:8786 model.rkb INPUTS OUTPUTS

INPUTS is a folder of .npz files, each with an array for every input of the model. OUTPUTS gets a file
of the same name for each. The workers need redkiln, but no access to these files.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
from distributed import Client, WorkerPlugin, as_completed, get_worker

import redkiln

IN_FLIGHT = 64  # inputs in the cluster's memory at once


class Model(WorkerPlugin):
    """Dask sets a plugin up on every worker, also on one that joins later."""

    def __init__(self, bundle: bytes, device: str) -> None:
        self.bundle, self.device = bundle, device

    def setup(self, worker):
        with tempfile.NamedTemporaryFile(suffix=".rkb") as file:
            file.write(self.bundle)
            file.flush()
            self.program = redkiln.load(file.name, self.device)
        worker.log_event("redkiln", "loaded")

    def teardown(self, worker):
        self.program.close()


def infer(plugin: str, name: str, feed: dict) -> tuple[str, dict]:
    return name, get_worker().plugins[plugin].program.run(feed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scheduler")
    for name in ("bundle", "inputs", "outputs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    paths = sorted(arguments.inputs.glob("*.npz"))
    if not paths or arguments.outputs.resolve() == arguments.inputs.resolve():
        parser.error("INPUTS must hold .npz files, and OUTPUTS must be another folder")
    arguments.outputs.mkdir(parents=True, exist_ok=True)

    with Client(arguments.scheduler) as client:
        plugin = f"redkiln-{client.id}"
        client.register_plugin(Model(arguments.bundle.read_bytes(), arguments.device), plugin)
        try:
            tasks = (
                client.submit(infer, plugin, path.name, dict(np.load(path)), pure=False) for path in paths
            )
            running = as_completed(itertools.islice(tasks, IN_FLIGHT))
            for task in running:
                name, outputs = task.result()
                np.savez(arguments.outputs / name, **outputs)
                running.update(itertools.islice(tasks, 1))
        finally:
            client.unregister_worker_plugin(plugin)
    print(f"Wrote {len(paths)} files to {arguments.outputs}.")


if __name__ == "__main__":
    main()
