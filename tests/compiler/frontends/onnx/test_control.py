"""Branches, loops and recurrent layers."""

import itertools

import numpy as np
import pytest
from onnx_harness import DEVICES, Fed, agree, check, fed, noise, parse, runner

import redkiln

pytestmark = pytest.mark.parametrize("device", ["graph", *DEVICES])


def test_a_branch_on_data_with_results_of_different_shapes(device):
    text = """(float[3, 4] x) => (y) {
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater (total, zero)
        y = If (positive) <
            then_branch = a () => (float[?, 4] r) { r = Concat <axis = 0> (x, x) },
            else_branch = b () => (float[?, 4] r) { r = Neg (x) }
        >
    }"""
    x = abs(noise(3, 4))
    agree(parse(text, zero=np.float32(0)), {"x": x}, {"x": -x}, device=device)


def test_only_the_branch_that_is_taken_can_fail(device):
    text = """(int64[1, 1] i) => (y) {
        fits = Less (i, five)
        y = If (fits) <
            then_branch = a () => (float[1, 1] r) { r = Gather (table, i) },
            else_branch = b () => (float[1, 1] r) { r = Cast <to = 1> (i) }
        >
    }"""
    model = parse(text, five=5, table=noise(5))
    agree(model, {"i": np.int64([[3]])}, {"i": np.int64([[9]])}, device=device)
    with pytest.raises(redkiln.Error, match="out of range"):
        runner(model, device)({"i": np.int64([[-9]])})


def test_a_large_branch_runs_only_when_it_is_taken(device):
    text = """(float[4, 512] x) => (y) {
        shared = Relu (x)
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater (total, zero)
        y = If (positive) <
            then_branch = a () => (float[4, 2048] r) { [large] p = MatMul (shared, w) r = Softmax (p) },
            else_branch = b () => (float[4, 512] r) { r = Softmax (shared) }
        >
    }"""
    model, x = parse(text, zero=np.float32(0), w=noise(512, 2048) / 20), noise(4, 512)
    agree(model, {"x": x - 1}, {"x": x + 1}, {"x": x - 1}, device=device)
    if device == "cpu":
        program = redkiln.compile(model, device=device)
        for shift in 1, -1:
            program.run({"x": x + shift})
            assert any("large" in launch.sources for launch in program.kernels) == (shift > 0)


def test_equal_work_in_two_branches_need_not_fit_unless_one_is_taken(device):
    branches = """<
        then_branch = a () => (r) { square = Reshape (kept, four) p = MatMul (square, square) r = Neg (p) },
        else_branch = b () => (r) { r = Identity (other) }
    >"""
    text = f"""(float[20] x, bool[20] a) => (y, z) {{
        kept = Compress (x, a)
        size = Size (kept)
        fits = Equal (size, whole)
        is_long = GreaterOrEqual (size, whole)
        y = If (fits) {branches}
        z = If (is_long) {branches}
    }}"""
    feeds = [{"x": noise(20), "a": np.arange(20) < n} for n in (16, 3)]
    agree(parse(text, whole=16, four=[4, 4], other=noise(4, 4)), *feeds, device=device)


def test_branches_that_multiply_one_tensor_by_weights_of_two_depths(device):
    text = """(float[1, 20] x, bool[20] a) => (y) {
        kept = Compress <axis = 1> (x, a)
        size = Size (kept)
        is_long = Equal (size, whole)
        y = If (is_long) <
            then_branch = a () => (r) { p = MatMul (kept, deep) r = MatMul (p, last) },
            else_branch = b () => (r) { p = MatMul (kept, shallow) r = MatMul (p, last) }
        >
    }"""
    model = parse(text, whole=16, deep=noise(16, 8), shallow=noise(3, 8), last=noise(8, 2))
    agree(model, *({"x": noise(1, 20), "a": np.arange(20) < n} for n in (16, 3)), device=device)


def test_sizes_in_a_branch_that_is_not_taken_may_be_huge_or_not_fit(device):
    text = """(int64[1, 1] n, float[6] x) => (y) {
        length = Reshape (n, line)
        wanted = Greater (x, zero)
        kept = Compress (x, wanted)
        small = Less (n, ten)
        y = If (small) <
            then_branch = a () => (float[?] r) {
                zeros = ConstantOfShape (length)
                sums = CumSum (kept, axis)
                both = Concat <axis = 0> (zeros, sums)
                few = Less (n, three)
                r = If (few) <
                    then_branch = c () => (float[?] s) { pairs = Reshape (both, square) s = Reshape (pairs, line) },
                    else_branch = d () => (float[?] s) { t = Reshape (kept, four) s = Add (t, ramp) }
                >
            },
            else_branch = b () => (float[?] r) { r = Neg (kept) }
        >
    }"""
    constants = {"line": [-1], "square": [2, 2], "four": [4], "ten": 10, "three": 3, "axis": 0}
    model = parse(text, zero=np.float32(0), ramp=noise(4), **constants)

    def feed(n, positives):
        return {"n": np.int64([[n]]), "x": np.float32(positives - np.arange(6))}

    agree(model, feed(1 << 40, 5), feed(1, 3), feed(7, 4), feed(11, 0), feed(2, 2), device=device)
    if device != "graph":
        with pytest.raises(redkiln.Error, match="do not fit"):
            runner(model, device)(feed(7, 5))


def test_branches_and_loops_inside_each_other(device):
    text = """(float[2, 3] x, int64[1, 1] n) => (y) {
        few = Less (n, ten)
        y = If (few) <
            then_branch = a () => (float[2, 3] r) {
                turns = Squeeze (n)
                r = Loop (turns, "", x) <body = c (int64 i, bool go, float[2, 3] v) => (bool on, float[2, 3] u) {
                    on = Identity (go)
                    top = ReduceMax <keepdims = 0> (v)
                    low = Less (top, bound)
                    u = If (low) <
                        then_branch = d () => (float[2, 3] s) {
                            places = NonZero (v)
                            count = Size (places)
                            step = Cast <to = 1> (count)
                            s = Add (v, step)
                        },
                        else_branch = e () => (float[2, 3] s) { s = Sin (v) }
                    >
                }>
            },
            else_branch = b () => (float[2, 3] r) { r = Neg (x) }
        >
    }"""
    feeds = [{"x": noise(2, 3), "n": np.int64([[n]])} for n in (1 << 40, 5, 0)]
    agree(parse(text, ten=10, bound=np.float32(20)), *feeds, device=device)


def test_a_loop_that_the_data_ends(device):
    text = """(float[2, 3] x, int64 most) => (last, all) {
        last, all = Loop (most, yes, x) <body = b
            (int64 i, bool c, float[2, 3] v) => (bool more, float[2, 3] next, float[2, 3] seen) {
            next = Add (v, v)
            seen = MatMul (v, w)
            top = ReduceMax <keepdims = 0> (next)
            more = Less (top, bound)
        }>
    }"""
    model = parse(text, yes=True, bound=np.float32(100), w=noise(3, 3))
    feeds = [
        {"x": noise(2, 3) * scale, "most": np.array(most)} for scale, most in ((1, 99), (30, 99), (1, 2))
    ]
    agree(model, *feeds, device=device)


def test_carried_values_that_swap_places(device):
    text = """(float[5] x, int64 turns) => (p, q) {
        ones = Sign (x)
        p, q = Loop (turns, "", x, ones) <body = b
            (int64 i, bool c, float[5] a, float[5] b) => (bool d, float[5] e, float[5] f) {
            d = Identity (c)
            e = Identity (b)
            f = Add (a, b)
        }>
    }"""
    agree(parse(text), *({"x": noise(5), "turns": np.array(turns)} for turns in (7, 0, 1)), device=device)


def test_a_loop_whose_values_grow(device):
    text = """(float[2] x) => (y, z) {
        empty = SequenceEmpty ()
        y, items = Loop (three, yes, x, empty) <body = b
            (int64 i, bool c, float[?] v, seq(float[?]) s) => (bool d, float[?] w, seq(float[?]) t) {
            d = Identity (c)
            w = Concat <axis = 0> (v, x)
            t = SequenceInsert (s, w)
        }>
        z = ConcatFromSequence <axis = 0> (items)
    }"""
    agree(parse(text, three=3, yes=True), {"x": noise(2)}, device=device)


def test_a_loop_that_appends_for_as_many_turns_as_the_data_says(device):
    text = """(float[3, 1] first, int64[n, 1] cuts) => (y) {
        places = NonZero (cuts)
        found = Shape <start = 1> (places)
        turns = Squeeze (found)
        y = Loop (turns, "", first) <body = b (int64 i, bool c, float[3, ?] v) => (bool d, float[3, ?] w) {
            d = Identity (c)
            cut = Gather (cuts, i)
            head = Slice (table, start, cut)
            tail = Slice (table, cut, end)
            rolled = Concat <axis = 0> (tail, head)
            same = Cast <to = 1> (v)
            w = Concat <axis = -1> (same, rolled)
        }>
    }"""
    feeds = [{"first": noise(3, 1), "cuts": np.int64(x)[:, None]} for x in ([1, 2, 3], [0, 0], [2, 0])]
    agree(parse(text, table=noise(3, 2), start=[0], end=[3]), *feeds, device=device)


def test_scan_backwards_along_an_open_axis(device):
    text = """(float[2] start, float[2, n] x) => (last, all) {
        last, all = Scan (start, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
            body = b (float[2] s, float[2] v) => (float[2] t, float[2] u) { p = Tanh (s) t = Add (p, v) u = Mul (t, v) }
        >
    }"""
    agree(parse(text), *({"start": noise(2), "x": noise(2, n)} for n in (5, 9, 1)), device=device)


@pytest.mark.parametrize(
    "op, gates, options",
    [
        ("RNN", 1, {"activations": ["LeakyRelu", "Tanh"], "activation_alpha": [0.2]}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {"clip": 0.8}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers(device, op, gates, options):
    weights = noise(2, gates * 5, 4) / 2, noise(2, gates * 5, 5) / 2, noise(2, gates * 10)
    states = [fed(2, 3, 5)] + [fed(2, 3, 5, seed=1), noise(2, 15)] * (op == "LSTM")
    options = {"hidden_size": 5, "direction": "bidirectional", "outputs": 2 + (op == "LSTM"), **options}
    for lengths in itertools.islice([Fed(np.int32([6, 0, 2])), None], None if device == "graph" else 1):
        check(op, fed(6, 3, 4, open_axes=(0,)), *weights, lengths, *states, device=device, **options)


def test_an_epilogue_that_reads_a_skipped_branch_does_not_check_its_indices(device):
    text = """(float[4, 512] x) => (y) {
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater (total, zero)
        picked = If (positive) <
            then_branch = a () => (float[4, 8] r) {
                wide = MatMul (x, large)
                some = MatMul (wide, narrow)
                signs = Sign (some)
                places = Cast <to = 7> (signs)
                r = Gather (table, places)
            },
            else_branch = b () => (float[4, 8] r) { r = MatMul (x, small) }
        >
        shifted = Add (x, total)
        product = MatMul (shifted, small)
        y = Add (product, picked)
    }"""
    weights = {"large": noise(512, 2048), "narrow": noise(2048, 8), "small": noise(512, 8), "table": noise(3)}
    x = abs(noise(4, 512))
    agree(parse(text, zero=np.float32(0), **weights), {"x": -x}, {"x": x}, device=device)
