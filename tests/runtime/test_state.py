"""Programs whose outputs come back as inputs, against ONNX Runtime with those fed back by hand."""

import copy
import functools
import itertools
import sys

import numpy as np
import onnx
import pytest
from decoders import FORMS, WORDS, Reference, decoder, feed_for
from onnx_harness import assert_close, integers, noise, parse
from typer.testing import CliRunner

import redkiln
from redkiln.cli import app
from redkiln.core.symbolic import evaluate
from redkiln.errors import InputError, ModelError
from redkiln.plan import Segment
from redkiln.runtime.program.state import State


def in_turn(forms):
    """Every other one is left to CI."""
    return [pytest.param(form, marks=[pytest.mark.ci] * (number % 2)) for number, form in enumerate(forms)]


@functools.cache
def program_for(form, device):
    return redkiln.compile(decoder(form), device, state="auto")


def converse(program, model, turns, batch=1):
    """Each turn is the length of a prompt, and how many tokens are then chosen greedily."""
    state, reference, seen = program.new_state(), Reference(model, batch), 0
    for prompt, replies in turns:
        ids = integers(0, WORDS, batch, prompt)
        for _ in range(replies):
            feed = feed_for(ids, seen)
            outputs, expected = program.run(feed, state=state), reference.step(feed)
            assert list(outputs) == ["logits"]
            assert_close(outputs["logits"], expected, 1e-4)
            seen, ids = seen + ids.shape[1], expected[:, -1:].argmax(-1)
    for name, array in reference.cache.items():
        assert_close(state[name][:, :, :seen], array[:, :, :seen], 1e-4)
    return state, seen


@pytest.mark.parametrize("form", in_turn(FORMS))
def test_a_conversation_gives_onnx_runtimes_logits_and_writes_in_place(form, device):
    program = program_for(form, device)
    converse(program, decoder(form), [(5, 4), (9, 3), (2, 2)])
    assert len(program.plans) <= 3
    for plan in program.plans[1:]:
        assert len(plan.aliases) == 4 and [type(step) for step in plan.steps] == [Segment]


@pytest.mark.parametrize(("form", "target"), [("concat", "sm_90"), ("grouped_fixed", "gfx1100")])
def test_the_simulator_decodes(form, target):
    model = decoder(form, layers=1)
    converse(redkiln.compile(model, f"sim:{target}", state="auto"), model, [(3, 3)])


@pytest.mark.parametrize("form", in_turn(["concat", "grouped"]))
def test_a_long_conversation_compiles_three_times(form, device):
    program = program_for(form, device)
    _, seen = converse(program, decoder(form), [(5, 40), (230, 10), (1, 5), (17, 20), (400, 3)])
    assert seen > 700 and len(program.plans) == 3


@pytest.mark.parametrize("form", in_turn(FORMS))
def test_a_refused_run_leaves_the_state_as_it_was(form, device):
    program = program_for(form, device)
    state, seen = converse(program, decoder(form), [(5, 2)])
    before, twin = {name: state[name] for name in state}, state.copy()
    for ids, back in ([WORDS], 0), ([1, WORDS], 0), ([WORDS], 2 * (form != "concat")), ([[1], [2]], 0):
        with pytest.raises(InputError):
            program.run(feed_for(ids, seen - back), state)
        for name, array in before.items():
            np.testing.assert_array_equal(state[name], array)
    results = [program.run(feed_for([7], seen), x)["logits"] for x in (state, twin)]
    np.testing.assert_array_equal(*results)


def test_states_that_take_turns_are_independent(device):
    program, model = program_for("concat", device), decoder("concat")
    talks = [(program.new_state(), Reference(model), length) for length in (3, 7)]
    for step in range(4):
        for state, reference, length in talks:
            feed = feed_for([step], length + step - 1) if step else feed_for(integers(0, WORDS, length), 0)
            assert_close(program.run(feed, state)["logits"], reference.step(feed), 1e-4)


def test_a_step_moves_only_its_own_rows_at_any_capacity():
    def writes(capacity):
        shapes = {"batch": 1, "tokens": 1, "total": 9}
        (plan,) = redkiln.build(
            decoder("grouped_fixed", 1, capacity), "sim:gfx1100", shapes=shapes, state="auto"
        ).plans
        return [(evaluate(x.traffic, {}), x.grid) for x in plan.launches if x.template != "attention"]

    assert writes(256) == writes(256 * 256)


@pytest.mark.ci
@pytest.mark.parametrize("form", FORMS)
def test_a_layer_takes_six_kernels_on_a_gpu(form):
    def kernels(layers):
        program = redkiln.compile(decoder(form, layers), "sim:gfx1100", state="auto")
        state = program.new_state()
        for name in state if form in ("concat", "grouped") else ():
            state[name] = noise(1, 2, 3, 16)
        program.run(feed_for([1], 3), state)
        return len(program.kernels)

    assert kernels(2) - kernels(1) == 6


COUNTER = """(float[n, 3] x, float[n, 3] state_in, float[8, 3] old_ring, int64[1, 1] at)
    => (float[n, 3] y, float[n, 3] state_out, float[8, 3] new_ring) {
    state_out = Add(state_in, x)
    h = MatMul(state_out, w)
    y = MatMul(h, w)
    row = ReduceSum(x, zero)
    new_ring = ScatterND<reduction="add">(old_ring, at, row)
}"""


def test_a_run_that_is_repeated_in_fp32_counts_once(device):
    w = np.eye(3, dtype=np.float32) * 300
    program = redkiln.compile(parse(COUNTER, w=w, zero=[0]), device, precision="fp16", state="auto")
    state, x = program.new_state(), np.abs(noise(2, 3))
    for scale in 1, 1000:
        y = program.run({"x": x * scale, "at": [[2]]}, state)["y"]
    assert program.widened
    assert_close(y, x * 1001 @ w @ w, 1e-2)
    assert_close(state["state_in"], x * 1001)
    assert_close(state["old_ring"][2], x.sum(0) * 1001)
    assert len(program.time({"x": x, "at": [[2]]}, 2, state)) == 2
    assert_close(state["old_ring"][2], x.sum(0) * 1001)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_pythons_copies_are_independent(copier, device):
    program = redkiln.compile(parse(COUNTER, w=noise(3, 3), zero=[0]), device, state="auto")
    state = program.new_state()
    program.run({"x": noise(2, 3), "at": [[2]]}, copier(state))
    assert not state["old_ring"].any()


def test_an_interrupt_as_the_state_moves_on_leaves_all_of_it_as_it_was(device):
    model = parse(
        """(float[1, 3] x, float[3] old_sum, float[p, 3] old_rows, float[2, 3] old_ring)
        => (float[3] y, float[3] new_sum, float[q, 3] new_rows, float[2, 3] new_ring) {
        y = ReduceSum<keepdims=0>(x, zero)
        new_sum = Add(old_sum, y)
        new_rows = Concat<axis=0>(old_rows, x)
        new_ring = ScatterND<reduction="add">(old_ring, at, x)
    }""",
        zero=[0],
        at=[[1]],
    )
    program, feed = redkiln.compile(model, device, state="auto"), {"x": np.ones((1, 3), np.float32)}
    program.run(feed, state := program.new_state())

    def interrupt(frame, event, argument):
        if frame.f_code is not State.commit.__code__:
            return None
        if event == "line" and next(lines) == fatal:
            raise KeyboardInterrupt
        return interrupt

    for fatal in itertools.count():
        lines, former = itertools.count(), sys.gettrace()
        sys.settrace(interrupt)
        try:
            program.run(feed, state)
            break
        except KeyboardInterrupt:
            assert [state[name].sum() for name in state] == [3, 3, 3], fatal
        finally:
            sys.settrace(former)
    assert fatal > 3 and [state[name].sum() for name in state] == [6, 6, 6]


def test_a_bundle_keeps_its_state_and_takes_dimensions_by_name(tmp_path):
    shapes = {"batch": 1, "tokens": 1, "past": range(40), "total": range(1, 41)}
    model = decoder("concat", layers=1)
    redkiln.build(model, "cpu", shapes=shapes, state="auto").save(tmp_path / "decoder.rkb")
    converse(redkiln.load(tmp_path / "decoder.rkb", "cpu"), model, [(1, 6)])


def test_misuse_is_explained(device):
    model, program = decoder("concat", layers=1), program_for("concat", device)
    for state, words in [
        ({"past_0_key": "present_0_key"}, "maps outputs to inputs"),
        ({"logits": "ids"}, "one type"),
        (["present_0_key"], "'auto' or a dict"),
    ]:
        with pytest.raises(InputError, match=words):
            redkiln.compile(model, device, state=state)
    with pytest.raises(ModelError, match="leave that dimension open"):
        redkiln.compile(model, device, state="auto", shapes={"batch": 1, "tokens": 1, "past": 4, "total": 5})
    with pytest.raises(InputError, match="new_state"):
        program.run(feed_for([1], 0))
    with pytest.raises(InputError, match="state holds 'past_0_key'"):
        program.run(feed_for([1], 0) | {"past_0_key": noise(1, 2, 0, 16)}, program.new_state())
    with pytest.raises(InputError, match="other tensors"):
        program.run(feed_for([1], 0), redkiln.compile(model, device, state="auto").new_state())
    with pytest.raises(InputError, match="cannot hold"):
        program.new_state()["past_0_key"] = noise(1, 3, 4, 16)


def test_the_commands_take_state_and_named_dimensions(tmp_path):
    model, bundle, saved = (str(tmp_path / name) for name in ("counter.onnx", "counter.rkb", "out.npz"))
    onnx.save(parse(COUNTER, w=noise(3, 3), zero=[0]), model)
    pairs = ["--state", "state_out=state_in", "--state", "new_ring=old_ring"]
    for arguments in (
        ["build", model, "--target", "cpu", "--shape", "n=2", "-o", bundle, *pairs],
        ["run", bundle, "--device", "cpu", "-o", saved],
        ["bench", model, "--device", "cpu", "--shape", "n=2", "--state", "auto", "--runs", "2"],
        ["inspect", model, "--target", "gfx1100", "--shape", "n=2", "--state", "auto", "--why"],
    ):
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert list(np.load(saved)) == ["y"]
