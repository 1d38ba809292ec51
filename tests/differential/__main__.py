"""Compare redkiln with ONNX Runtime on random graphs.

PYTHONPATH=tests python -m differential --device cpu,sim:gfx1100 --seeds 0:3000 --jobs 8
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from differential.compare import examine


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--device", default="cpu", help="with commas between; of those joined by / one is taken in turn"
    )
    parser.add_argument("--seeds", default="0:100", help="FIRST:END, or numbers with commas between")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--no-shrink", action="store_true")
    options = parser.parse_args()
    numbers = list(map(int, options.seeds.replace(":", ",").split(",")))
    seeds = range(*numbers) if ":" in options.seeds else numbers
    pending, failed = iter(seeds), []

    def work(_):
        pool = None
        for seed in pending:
            turns = [choices.split("/") for choices in options.device.split(",")]
            devices = [choices[seed % len(choices)] for choices in turns]
            pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), faulthandler.enable)
            try:
                report = pool.submit(examine, seed, devices, not options.no_shrink).result()
            except BrokenProcessPool:
                report = "the process died"
            if report:  # A faulty kernel may have spoiled the process.
                failed.append(seed)
                pool.shutdown()
                pool = None
            print(f"seed {seed}: {report or 'ok'}", flush=True)
        if pool:
            pool.shutdown()

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as threads:
        os.environ["REDKILN_CACHE_DIR"] = folder
        os.environ.setdefault("REDKILN_WORKERS", "1")
        list(threads.map(work, range(options.jobs)))
    listed = ",".join(map(str, sorted(failed))) or "none"
    print(f"{len(seeds) - len(failed)} of {len(seeds)} graphs agree. Failed: {listed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
