"""What `redkiln serve` adds to a frame, how long a cold handshake takes, and whether a compile stalls others.

python benchmarks/serve.py [--device cuda] [yolo.onnx:yologeneric rtdetr.onnx:dfine ...]
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zmq

from redkiln.serve.detector import Inputs

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import models


class Client:
    """Does what Frigate does, but with patience."""

    def __init__(self, endpoint, name, data, model_type="yologeneric"):
        self.socket, self.model_type = zmq.Context.instance().socket(zmq.REQ), model_type
        self.socket.rcvtimeo, self.socket.linger = 60_000, 0
        self.socket.connect(endpoint)
        reply = json.loads(self._ask({"model_request": True, "model_name": name})[0])
        if not reply["model_available"]:
            reply = json.loads(self._ask({"model_data": True, "model_name": name}, data)[0])
        assert reply["model_loaded"], reply

    def __del__(self):
        self.socket.close()

    def _ask(self, header, *frames):
        self.socket.send_multipart([json.dumps(header).encode(), *frames], copy=False)
        return self.socket.recv_multipart()

    def detect(self, frame):
        """None for an error."""
        reply = self._ask(
            {"shape": frame.shape, "dtype": frame.dtype.name, "model_type": self.model_type}, frame
        )
        return np.frombuffer(reply[0], np.float32).reshape(20, 6) if len(reply) == 1 else None


@contextlib.contextmanager
def server_process(folder, device):
    """With an empty cache. Gives its process's number and its endpoint."""
    endpoint = f"ipc://{folder}/socket"
    options = ["--endpoint", endpoint, "--models", f"{folder}/models", "--device", device]
    environ = {**os.environ, "REDKILN_CACHE_DIR": f"{folder}/cache"}
    with subprocess.Popen(
        [sys.executable, "-m", "redkiln", "serve", *options], stdout=subprocess.PIPE, env=environ
    ) as process:
        try:
            process.stdout.readline()
            yield process.pid, endpoint
        finally:
            process.terminate()


def idle_model(frame):
    """It reads one pixel and gives what a YOLO gives, so all of a request's time counts as added."""
    m = models.Model()
    pixel = m.Cast(m.Slice(m.input(value=frame), [0] * 4, [1] * 4), to=1)
    return m.proto(m.Add(m.Reshape(pixel, [1]), np.zeros((1, 84, 2100), np.float32))).SerializeToString()


def round_trips(clients, frame, until, pause):
    """Milliseconds. Each client rests for `pause` on average, as one does that waits for its cameras."""

    def work(client):
        times = []
        while not until():
            time.sleep(random.uniform(0, 2 * pause))
            start = time.perf_counter()
            assert client.detect(frame) is not None
            times.append((time.perf_counter() - start) * 1000)
        return times

    with ThreadPoolExecutor(len(clients)) as pool:
        return np.concatenate(list(pool.map(work, clients)))


def summary(times):
    return (
        f"median {np.median(times):.2f} ms, 99% {np.percentile(times, 99):.1f} ms, most {times.max():.0f} ms"
    )


def after(seconds):
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def first_detection(endpoint, path, model_type):
    inputs, start = Inputs.of(path), time.monotonic()
    client, frame = (
        Client(endpoint, path.name, path.read_bytes(), model_type),
        np.zeros(inputs.shape, inputs.image.dtype),
    )
    answered = time.monotonic() - start
    for _ in range(6000):
        if client.detect(frame) is not None:
            return f"{path.name}: handshake after {answered:.1f} s, first result after {time.monotonic() - start:.1f} s"
        time.sleep(0.1)
    raise TimeoutError(f"{path} is never served")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", help="PATH:MODEL_TYPE")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, server_process(folder, options.device) as (_, endpoint):
        for frame in (np.zeros((1, 320, 320, 3), np.uint8), np.zeros((1, 3, 320, 320), np.float32)):
            clients = [Client(endpoint, f"{frame.dtype}.onnx", idle_model(frame)) for _ in range(8)]
            print(
                f"{frame.dtype}, 8 clients at 30 frames/s: {summary(round_trips(clients, frame, after(4), 1 / 30))}"
            )
            times = round_trips(clients, frame, after(2), 0)
            print(f"{frame.dtype}, 8 clients with no rest: {len(times) / 2:.0f} frames/s, {summary(times)}")
        for path, _, model_type in (text.rpartition(":") for text in options.models):
            with ThreadPoolExecutor(1) as pool:
                cold = pool.submit(first_detection, endpoint, Path(path), model_type)
                times = round_trips(clients, frame, cold.done, 1 / 5)
            print(f"{cold.result()}; the other clients meanwhile: {summary(times)}")


if __name__ == "__main__":
    main()
