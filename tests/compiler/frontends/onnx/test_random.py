"""Random operators."""

import numpy as np
import onnx
import pytest
from onnx_harness import DEVICES, noise, parse, runner
from typer.testing import CliRunner

import redkiln
from redkiln import onnx_backend
from redkiln.cli import app
from redkiln.runtime.errors import CaptureUnsupportedError

PAIR = """(float[64] x) => (float[64] free, float[64] seeded) {
    free = RandomNormalLike (x)
    seeded = RandomUniformLike <seed = 3.0> (x)
}"""


def test_random_numbers_have_their_distributions():
    text = """(float[n, 500] x) => (float[n, 500] u, float[n, 500] v, float[n, 500] w) {
        u = RandomUniformLike <low = -1.0, high = 3.0> (x)
        v = RandomNormalLike <mean = 2.0, scale = 3.0> (x)
        w = RandomNormalLike (x)
    }"""
    run, feed = runner(parse(text), "cpu"), {"x": noise(2000, 500)}
    (u, v, w), later = run(feed), run(feed)
    np.testing.assert_allclose(np.quantile(u, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.02)
    np.testing.assert_allclose(np.quantile(v, [0.02275, 0.5, 0.84134]), [-4, 2, 5], atol=0.06)
    streams = [x.ravel() for x in (u, v, w, np.roll(u, 1), np.roll(w, 1), *later)]
    np.testing.assert_allclose(np.corrcoef(streams), np.eye(8), atol=0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_runs_differ_and_only_a_seed_repeats_their_sequence(device, tmp_path):
    model, feed = parse(PAIR), {"x": noise(64)}
    programs = [redkiln.compile(model, device=device) for _ in range(2)]
    if device == "cpu":
        redkiln.build(model, "cpu").save(tmp_path / "m.rkb")
        programs[1] = redkiln.load(tmp_path / "m.rkb", "cpu")
    runs = [[program.run(feed) for _ in range(6)] for program in programs]
    assert len({run["free"].tobytes() for run in runs[0] + runs[1]}) == 12
    first, second = ([run["seeded"].tobytes() for run in own] for own in runs)
    assert first == second and len(set(first)) == 6


def test_a_capture_is_refused_as_its_replays_would_not_draw():
    program = redkiln.compile(parse(PAIR), "cpu")
    stream, x = program.device.stream(), program.device.upload(noise(64))
    with pytest.raises(CaptureUnsupportedError, match="random numbers"), stream.capture():
        program.run_async({"x": x}, stream)
    first, second = (program.run_async({"x": x}, stream)["free"].numpy() for _ in range(2))
    assert (first != second).all()


def test_each_turn_of_a_loop_draws_anew():
    text = """() => (float[5, 8] rows) {
        rows = Loop (five, "") <body = b (int64 i, bool c) => (bool d, float[8] row) {
            d = Identity (c)
            row = RandomUniform <shape = [8]> ()
        }>
    }"""
    assert len(np.unique(runner(parse(text, five=5), "cpu")({})[0], axis=0)) == 5


def test_choices_follow_their_probabilities():
    text = """(float[2, 3] p) => (float[100000, 2, 3] heads, int32[2, 100000] classes) {
        many = Expand (p, shape)
        heads = Bernoulli (many)
        logits = Log (p)
        classes = Multinomial <sample_size = 100000> (logits)
    }"""
    model, p = parse(text, shape=[100000, 2, 3]), np.float32([[0.1, 0.2, 0.7], [0, 1, 0]])
    heads, classes = runner(model, "cpu")({"p": p})
    np.testing.assert_allclose(heads.mean(0, np.float64), p, atol=0.01)
    np.testing.assert_allclose((classes[..., None] == np.arange(3)).mean(1), p, atol=0.01)
    with pytest.raises(redkiln.Error, match="random choice"):
        onnx_backend.prepare(model)


def test_verify_gives_its_reference_the_same_numbers(tmp_path):
    onnx.save(parse(PAIR), tmp_path / "m.onnx")
    assert CliRunner().invoke(app, ["verify", str(tmp_path / "m.onnx"), "--device", "cpu"]).exit_code == 0
