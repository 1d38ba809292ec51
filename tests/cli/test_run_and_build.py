"""`redkiln run` and `redkiln build`, each time as a process of its own."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from models import Model, assert_close, reference

import redkiln


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, its inputs and outputs, its bundle for gfx1100, and a bad file of each kind."""
    path, m = tmp_path_factory.mktemp("my models ü"), Model()
    proto = m.proto(m.Relu(m.linear(m.input(5, 7, declared=["rows", 7]), 7, 3)))
    onnx.save(proto, path / "m.onnx")
    (path / "cut.onnx").write_bytes(proto.SerializeToString()[:150])
    x = m.feed["x0"]
    feeds = {"in": {"x0": x}, "name": {"image": x}, "rank": {"x0": x[0]}, "type": {"x0": x.astype(np.int64)}}
    for name, arrays in (feeds | {"expected": reference(proto, m.feed)}).items():
        np.savez(path / name, **arrays)

    m = Model()
    onnx.save(m.proto(m.RegexFullMatch(m.StringNormalizer(m.input(3)))), path / "unsupported.onnx")

    redkiln.build(proto, ["gfx1100"], shapes={"x0": (5, 7)}).save(path / "amd.rkb")
    (path / "cut.rkb").write_bytes((path / "amd.rkb").read_bytes()[:-100])
    with zipfile.ZipFile(path / "amd.rkb") as old, zipfile.ZipFile(path / "newer.rkb", "w") as new:
        new.writestr("manifest.json", json.dumps(json.loads(old.read("manifest.json")) | {"version": 99}))
    return path


def command(folder, line):
    words = [sys.executable, "-m", "redkiln", *line.split()]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True)


def assert_runs(folder, model, output):
    done = command(folder, f"run {model} --device cpu --inputs in.npz --output {output}")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Relu_2: float32[5, 3]")
    assert_close(dict(np.load(folder / output)), dict(np.load(folder / "expected.npz")), 1e-5)


def test_run_writes_the_models_outputs(folder):
    assert_runs(folder, "m.onnx", "model.npz")


def test_build_makes_one_bundle_for_several_targets(folder):
    done = command(folder, "build m.onnx --target gfx1030,gfx1100,cpu --shape x0=5x7")
    assert done.returncode == 0, done.stderr
    members = zipfile.ZipFile(folder / "m.rkb").namelist()
    assert {name.split("/")[1] for name in members if name.endswith(".hsaco")} == {"gfx1030", "gfx1100"}
    assert_runs(folder, "m.rkb", "bundle.npz")


REFUSED = {
    "run absent.onnx --device cpu": ["absent.onnx"],
    "run cut.onnx --device cpu": ["cut.onnx"],
    "run m.onnx --device tpu": ["tpu", "hip", "cpu"],
    "run m.onnx --device cpu --inputs name.npz": ["'image'", "'x0'"],
    "run m.onnx --device cpu --inputs rank.npz": ["'x0'", "[7]", "rows"],
    "run m.onnx --device cpu --inputs type.npz": ["'x0'", "int64", "float32"],
    "run unsupported.onnx --device cpu": [
        "StringNormalizer_0",
        "RegexFullMatch_1",
        "opset 20",
        "operators.md",
    ],
    "run cut.rkb --device cpu": ["cut.rkb", "damaged"],
    "run newer.rkb --device cpu": ["newer.rkb", "99"],
    "run amd.rkb --device cpu": ["gfx1100", "cpu"],
    "build m.onnx --target gfx9999 --shape x0=5x7": ["gfx9999", "gfx1100"],
    "build m.onnx --target gfx1100": ["'x0'", "--shape"],
}


@pytest.mark.ci
@pytest.mark.parametrize("line", REFUSED)
def test_bad_input_gives_one_message_and_leaves_the_output_alone(folder, line):
    (folder / "kept").write_text("earlier work")
    done = command(folder, f"{line} --output kept")
    assert done.returncode == 1 and not done.stdout
    assert done.stderr.startswith("redkiln: error: ") and done.stderr.count("redkiln: ") == 1
    assert "Traceback" not in done.stderr
    assert [word for word in REFUSED[line] if word not in done.stderr] == []
    assert (folder / "kept").read_text() == "earlier work"


def test_debug_shows_the_traceback(folder):
    done = command(folder, "run cut.rkb --device cpu --debug")
    assert done.returncode == 1 and "Traceback" in done.stderr
