"""Compiled work that is used again: from the cache, and from bundles."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from models import Model, assert_close, check, reference

import redkiln
from redkiln.compiler.planner import Planner


def layer(seed=0):
    m = Model(seed=seed)
    return m.proto(m.Softmax(m.linear(m.input(5, 24, declared=["rows", 24]), 24, 9))), m.feed


@pytest.fixture
def made(tmp_path, monkeypatch):
    """The plans that did not come from the cache, which starts empty."""
    monkeypatch.setenv("REDKILN_CACHE_DIR", str(tmp_path / "cache"))
    plans, assemble = [], Planner.assemble

    def spy(*arguments):
        plans.append(assemble(*arguments))
        return plans[-1]

    monkeypatch.setattr(Planner, "assemble", spy)
    return plans


def test_a_warm_compile_comes_from_the_cache_with_the_same_bits(made, tmp_path, device):
    proto, feed = layer()
    onnx.save(proto, tmp_path / "m.onnx")
    cold = redkiln.compile(proto, device).run(feed)
    for model in (proto, proto.SerializeToString(), tmp_path / "m.onnx"):
        assert_close(redkiln.compile(model, device).run(feed), cold, 0)
    assert len(made) == 1


def test_a_restart_with_other_sizes_finds_a_plan_by_its_guards(made, device):
    proto, random = layer()[0], np.random.default_rng(0)
    # One row broadcasts, and 200 are too far from 5 for its plan to be quick.
    for rows, plans in ((5, 1), (7, 1), (3, 1), (1, 2), (200, 3), (150, 3), (6, 3)):
        feed = {"x0": random.standard_normal((rows, 24), np.float32)}
        assert_close(redkiln.compile(proto, device).run(feed), reference(proto, feed), 1e-5)
        assert len(made) == plans


def test_a_cached_plan_is_not_used_against_its_guards(made):
    m = Model()
    proto = m.proto(m.Add(m.input(4, 6, declared=["a", "b"]), m.input(4, 6, declared=["c", "d"])))
    redkiln.compile(proto, "sim:gfx1100").run(m.feed)
    with pytest.raises(redkiln.Error, match="Add"):
        redkiln.compile(proto, "sim:gfx1100").run(m.feed | {"x1": np.ones((5, 6), np.float32)})


def test_a_bundle_does_not_depend_on_what_was_cached_for_other_sizes(made):
    proto, feed = layer()
    redkiln.compile(proto, "sim:gfx1100").run(feed)
    redkiln.build(proto, ["sim:gfx1100"], shapes={"x0": (range(2, 12), 24)})
    assert len(made) == 2


def test_everything_that_changes_a_plan_changes_its_key(made, monkeypatch):
    usual = {"model": layer()[0], "device": "sim:gfx1100", "shapes": {"x0": (5, 24)}, "precision": "fp16"}
    changes = [
        {},
        {"model": layer(seed=1)[0]},
        {"device": "sim:gfx1030"},
        {"shapes": {"x0": (6, 24)}},
        {"precision": "model"},
        {"precision": "bf16"},
        {"keep_fp32": ["MatMul_0"]},
        {"backend": "cpp"},
    ]
    for change in changes * 2:
        redkiln.compile(**usual | change)
    assert len(made) == len(changes)
    monkeypatch.setenv("MIGRAPHX_MLIR_ENABLE_SPLITK", "1")
    redkiln.compile(**usual)
    assert len(made) == len(changes) + 1


def test_new_external_weights_are_not_served_from_the_cache(made, tmp_path, device):
    for seed in (0, 1):
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(
            layer(seed)[0],
            tmp_path / "m.onnx",
            save_as_external_data=True,
            location="weights",
            size_threshold=0,
        )
        proto, feed = layer(seed)
        assert_close(redkiln.compile(tmp_path / "m.onnx", device).run(feed), reference(proto, feed), 1e-5)


@pytest.mark.parametrize("where, precision", [("cpu", "model"), ("sim:gfx1100", "fp16")])
def test_a_bundle_gives_the_same_bits_as_compile(made, tmp_path, monkeypatch, where, precision):
    m = Model()
    x = m.Relu(m.conv(m.input(1, 5, 11, 9), 5, 24))
    proto = m.proto(m.Softmax(m.linear(m.Flatten(x), 24 * 11 * 9, 10)))
    expected = check(proto, m.feed, where, precision).run(m.feed)
    monkeypatch.setenv("REDKILN_CACHE_DIR", str(tmp_path / "another"))
    redkiln.build(proto, [where], precision=precision).save(tmp_path / "m.rkb")
    assert len(made) == 2
    assert_close(redkiln.load(tmp_path / "m.rkb", where).run(m.feed), expected, 0)


def test_running_a_bundle_imports_no_compiler(tmp_path):
    proto, feed = layer()
    redkiln.build(proto, ["sim:gfx1100"], shapes={"x0": (5, 24)}).save(tmp_path / "m.rkb")
    np.savez(tmp_path / "in.npz", **feed)
    script = """
import sys, numpy, redkiln
numpy.savez("out.npz", **redkiln.load("m.rkb", "sim:gfx1100").run(dict(numpy.load("in.npz"))))
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert {"onnx", "llvmlite", "redkiln.compiler"}.isdisjoint(modules)
    assert_close(dict(np.load(tmp_path / "out.npz")), reference(proto, feed), 1e-5)
