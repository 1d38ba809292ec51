"""Many requests over changing shapes. It fails unless memory, threads and file descriptors stay flat.

python benchmarks/soak.py --through ort --requests 100000
python benchmarks/soak.py --through serve --requests 100000
"""

import argparse
import contextlib
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from serve import Client, server_process

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import models

SAMPLES = 10
MOST_GROWTH = 8e6  # bytes, from the end of the warm-up on


def resources(pid):
    """Of a process: resident bytes, threads and open files."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE"), *(len(os.listdir(f"/proc/{pid}/{x}")) for x in ("task", "fd"))


@contextlib.contextmanager
def through_ort(device, chance):
    """A text encoder gets 512 shapes, a bad input now and then, and a new session every 5,000 requests."""
    from redkiln import ort

    os.environ["REDKILN_ORT_DEVICE"] = device
    proto = models.small_transformer()[0]
    session = None

    def request(number):
        nonlocal session
        if number % 5000 == 0:
            session = ort.InferenceSession(proto.SerializeToString())
        feed = models.tokens(chance.randint(1, 4), chance.randint(1, 128))
        if number % 100 == 50:
            with contextlib.suppress(ort.errors.InvalidArgument, ort.errors.InvalidGraph):
                session.run(None, feed | {"x0": feed["x0"] + 1000})
                sys.exit("A token out of range was accepted.")
        outputs = session.run(None, feed)
        if number % 500 == 0 and (feed["x1"].any(axis=1)).all():
            expected = models.reference(proto, feed)
            models.assert_close(dict(zip(expected, outputs, strict=True)), expected, 1e-4)

    yield os.getpid(), request


@contextlib.contextmanager
def through_serve(device, chance):
    """Frames of four sizes, a bad request now and then, and a new connection every 20 requests."""
    m = models.Model()
    top = m.ReduceMax(m.input(1, 3, 8, 8, declared=[1, 3, "h", "w"]), keepdims=0)
    data = m.proto(m.Mul(np.eye(6, 12, -4, np.float32)[None], top)).SerializeToString()
    with tempfile.TemporaryDirectory() as folder, server_process(folder, device) as (pid, endpoint):
        client = None

        def request(number):
            nonlocal client
            if number % 20 == 0:
                client = Client(endpoint, "soak.onnx", data)
            if number % 100 == 50:
                assert client.detect(np.zeros((1, 2, 3, 4), np.uint8)) is None
            size, score = chance.choice([32, 64, 96, 160]), np.float32(chance.uniform(0.5, 1))
            while (rows := client.detect(np.full((1, 3, size, size), score))) is None:
                time.sleep(0.1)  # This size is being compiled.
            assert rows[0, 1] == score

        yield pid, request


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--through", choices=["ort", "serve"], default="ort")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    step, samples = options.requests // SAMPLES, []
    subject = {"ort": through_ort, "serve": through_serve}[options.through]
    with subject(options.device, random.Random(0)) as (pid, request):
        print("requests  resident MB  threads  files")
        for number in range(step * SAMPLES):
            request(number)
            if (number + 1) % step == 0:
                samples.append(sample := resources(pid))
                print(f"{number + 1:8}  {sample[0] / 1e6:11.1f}  {sample[1]:7}  {sample[2]:5}", flush=True)
    memory, threads, files = np.max(samples[3:], axis=0) - np.max(samples[:3], axis=0)
    print(f"Growth after the warm-up: {memory / 1e6:.1f} MB, {threads} threads, {files} files")
    # A connection that is closing may still be open.
    return bool(memory > MOST_GROWTH or threads > 0 or files > 1)


if __name__ == "__main__":
    sys.exit(main())
