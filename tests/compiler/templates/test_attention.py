"""Fused attention: what is recognised, and that masked tiles are passed over without changing the answer."""

import numpy as np
import pytest
from models import Model, assert_close, check, reference, templates
from random_configs import compile_with

import redkiln
from redkiln.compiler.hooks import watching
from redkiln.compiler.templates.gpu import attention_space
from redkiln.tuning.choices import Choices

LOWEST = np.finfo(np.float32).min
QUERIES, KEYS = 70, 300
ROWS, COLUMNS = np.arange(QUERIES)[:, None] + KEYS - QUERIES, np.arange(KEYS)
VISIBLE = {
    "causal": COLUMNS <= ROWS,
    "window": (COLUMNS <= ROWS) & (COLUMNS > ROWS - 90),
    "length": np.broadcast_to(COLUMNS < 131, (1, KEYS)),
    "holes": (COLUMNS % 67 != 3) & (COLUMNS < ROWS - 100),
    "a blind row": (COLUMNS < 140) & (ROWS != 250),
}
DEVICES = [("cpu", "model"), ("sim:gfx1100", "fp16"), ("sim:sm_90", "fp16")]


def attention(m, mask, heads=4, queries=QUERIES, depth=16):
    q, keys, v = (
        m.input(1, heads, queries, depth),
        m.input(1, heads, depth, KEYS),
        m.input(1, heads, KEYS, depth),
    )
    return m.MatMul(m.Softmax(mask(m.Mul(m.MatMul(q, keys), depth**-0.5))), v), v


@pytest.mark.parametrize("device, precision", DEVICES)
@pytest.mark.parametrize("kind", VISIBLE)
@pytest.mark.parametrize("spelling", ["fed sum", "constant choice"])
def test_masks(device, precision, kind, spelling):
    m, visible = Model(), VISIBLE[kind]

    def mask(scores):
        if spelling == "fed sum":
            return m.Add(scores, m.input(value=np.where(visible, 0, LOWEST).astype(np.float32)))
        return m.Where(visible, scores, LOWEST)

    program = check(m.proto(attention(m, mask)[0]), m.feed, device, precision)
    assert templates(program)[-1] == "attention"


@pytest.mark.parametrize("device, precision", DEVICES)
def test_masked_tiles_are_not_read(device, precision):
    """A weight of 0 would still let NaN through."""
    m = Model()
    result, v = attention(m, lambda x: m.Where(m.input(value=COLUMNS < 20), x, -np.inf))
    expected = reference(m.proto(result), m.feed)
    m.feed[v][:, :, 256:] = np.nan
    program = redkiln.compile(m.proto(result), device, precision=precision)
    assert_close(program.run(m.feed), expected, 3e-3)


def test_two_finite_masks_tie_where_both_leave_nothing():
    m = Model()
    causal, padding = (np.where(x, 0, LOWEST).astype(np.float32) for x in (VISIBLE["causal"], COLUMNS > 260))
    result, _ = attention(m, lambda x: m.Add(m.Add(x, causal), m.input(value=padding)))
    check(m.proto(result), m.feed, "sim:gfx1030")


@pytest.mark.parametrize("spelling", ["for each head", "before the scale"])
def test_a_finite_mask_leaves_its_keys_a_weight_where_an_earlier_one_hides_the_others(spelling):
    m, is_real = Model(), COLUMNS > 260

    def mask(scores):
        if spelling == "for each head":
            padding = np.zeros((1, 4, QUERIES, 1)) + np.where(is_real, 0, -np.inf)
            scores = m.Add(scores, m.input(value=np.float32(padding)))
        else:
            scores = m.Mul(m.Where(m.input(value=is_real), scores, -np.inf), 0.5)
        return m.Where(VISIBLE["causal"], scores, LOWEST)

    assert templates(check(m.proto(attention(m, mask)[0]), m.feed, "cpu"))[-1] == "attention"


def test_a_mask_over_keys_and_values_that_a_batch_shares():
    m = Model()
    scores = m.MatMul(m.input(3, QUERIES, 16), m.noise(16, KEYS))
    weights = m.Softmax(m.Where(m.input(value=VISIBLE["causal"]), scores, -np.inf))
    assert templates(check(m.proto(m.MatMul(weights, m.noise(KEYS, 16))), m.feed, "cpu"))[-1] == "attention"


@pytest.mark.parametrize("device, precision", DEVICES)
def test_heads_that_share_keys_read_them_once(device, precision):
    m, seen = Model(opset=23), []
    q, keys, v = m.input(2, 6, 3, 16), m.input(2, 2, KEYS, 16), m.input(2, 2, KEYS, 16)
    visible = m.input(
        value=np.broadcast_to(np.array([40, 170])[:, None, None, None] > COLUMNS, (2, 1, 3, KEYS))
    )
    with watching(seen.append):
        check(m.proto(m.Attention(q, keys, v, visible)), m.feed, device, precision)
    assert any("-g 4 -seq_len_q 9 " in origin.problem for origin in seen[0].origins.values())


def test_scores_far_beyond_16_bits_keep_their_softmax():
    m = Model()
    result, _ = attention(m, lambda x: x, heads=1)
    for name in "x0", "x1":
        m.feed[name] = np.float32(np.float16(m.feed[name] * 9000))
    check(m.proto(result), m.feed, "sim:sm_90", "fp16")


def test_the_safe_softmax_of_pytorch_is_fused():
    m = Model()
    q, keys, v = m.input(2, 9, 16), m.input(2, 16, 20), m.input(2, 20, 16)
    logits = m.Add(m.MatMul(q, keys), np.where(np.tri(9, 20, -2), 0, -np.inf))
    is_seen = m.ReduceMax(m.Cast(m.Not(m.Equal(logits, -np.inf)), to=6), [-1])
    weights = m.Where(m.Not(m.Cast(is_seen, to=9)), 0.0, m.Softmax(logits))
    assert templates(check(m.proto(m.MatMul(weights, v)), m.feed, "sim:gfx1100")) == ["attention"]


def test_products_that_einsum_has_turned_round_are_fused():
    m = Model()
    q, keys, v = m.input(2, 16, 9), m.input(2, 20, 16), m.input(2, 24, 20)
    weights = m.Softmax(m.Transpose(m.MatMul(keys, q), perm=[0, 2, 1]))
    result = m.MatMul(v, m.Transpose(weights, perm=[0, 2, 1]))
    assert templates(check(m.proto(result), m.feed, "sim:gfx1100")) == ["attention"]


@pytest.mark.parametrize("device", ["sim:gfx1030", "sim:gfx942", "sim:sm_90", "sim:sm_90:portable"])
def test_the_loop_for_long_attentions(device, monkeypatch):
    def choose(self, template):
        wanted = (c for c in template.configs() if getattr(c, "interleaved", 0) and c.tile_n == 48)
        return next(wanted, template.configs()[0])

    monkeypatch.setattr(attention_space, "_LONG", 0)
    monkeypatch.setattr(Choices, "__call__", choose)
    m = Model()
    result, _ = attention(m, lambda x: m.Where(VISIBLE["window"], x, -np.inf), heads=1)
    assert check(m.proto(result), m.feed, device, "fp16").kernels[-1].config["interleaved"]


@pytest.mark.parametrize("device, precision", [*DEVICES, ("sim:gfx942", "model"), ("sim:gfx1030", "fp16")])
@pytest.mark.parametrize("depth, value_depth", [(512, 512), (260, 24), (16, 300)])
def test_deep_heads_are_fused(device, precision, depth, value_depth):
    m = Model()
    q, keys, v = m.input(2, 19, depth), m.input(2, depth, 37), m.input(2, 37, value_depth)
    result = m.MatMul(m.Softmax(m.Mul(m.MatMul(q, keys), depth**-0.5)), v)
    assert templates(check(m.proto(result), m.feed, device, precision)) == ["attention"]


@pytest.mark.parametrize(
    "depth, warpgroups", [(40, 1), (64, 1), (72, 2), (128, 1), (160, 1), (384, 2), (512, 1), (512, 2)]
)
def test_long_attentions_on_hopper_use_wgmma(depth, warpgroups, monkeypatch):
    monkeypatch.setattr(attention_space, "_LONG", 0)
    m = Model(opset=23)
    q, keys, v = (m.input(value=np.float16(m.noise(1, 1, n, depth))) for n in (QUERIES, KEYS, KEYS))
    proto = m.proto(m.Attention(q, keys, v, VISIBLE["window"]))

    def choose(template):
        return next(x for x in template.ranked if getattr(x, "waves_m", 4 * warpgroups) == 4 * warpgroups)

    program = compile_with(choose, proto, "sim:sm_90")
    assert_close(program.run(m.feed), reference(proto, m.feed), 3e-3)
    assert program.kernels[-1].config["wgmma"]


COMPARISONS = {
    "length": lambda m, keys, end: m.Less(keys, end),
    "causal": lambda m, keys, end: m.LessOrEqual(keys, m.Add(np.arange(3)[:, None], end)),
    "window": lambda m, keys, end: m.Not(m.Or(m.Greater(keys, end), m.Less(keys, m.Sub(end, np.int64(70))))),
}


@pytest.mark.parametrize("device, precision", [*DEVICES, ("sim:gfx942", "model")])
@pytest.mark.parametrize("kind", COMPARISONS)
def test_a_length_on_the_device_bounds_the_keys_and_blocks_share_them(device, precision, kind):
    m, count = Model(), 4200 if kind == "length" else 520
    q, keys, v = m.input(2, 3, 16), m.input(2, 16, count), m.input(2, count, 16)
    end = m.input(value=np.array([[[5]], [[count - 130]]]))
    visible = COMPARISONS[kind](m, np.arange(count), end)
    proto = m.proto(m.MatMul(m.Softmax(m.Where(visible, m.MatMul(q, keys), LOWEST)), v))
    program = check(proto, m.feed, device, precision)
    assert "rows" not in templates(program)
    assert device == "cpu" or program.kernels[-1].config["split_kv"] > 1
    m.feed[end][0] = -9  # These rows see no key, and so weigh all alike.
    assert_close(program.run(m.feed), reference(proto, m.feed), 3e-3)


def test_more_stages_than_tiles_of_masked_keys():
    m = Model()
    shapes = (16, 16), (16, 256), (256, 16)
    q, keys, v = (m.input(value=m.noise(1, 1, *shape, scale=0.5).astype(np.float16)) for shape in shapes)
    scores = m.Where(m.input(value=np.tri(16, 256, 200, bool)), m.MatMul(q, keys), np.float16(-np.inf))
    proto = m.proto(m.MatMul(m.Softmax(scores), v))

    def choose(template):
        is_other = template.name != "attention"
        return next(x for x in template.ranked if is_other or (x.tile_n, x.stages) == (256, 3))

    program = compile_with(choose, proto, "sim:sm_90")
    assert_close(program.run(m.feed), reference(proto, m.feed), 3e-3)
